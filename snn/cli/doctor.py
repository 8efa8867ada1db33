"""``snn doctor``: prove an installation, on each of its devices."""

import argparse
import itertools
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from snn import hardware
from snn.cli import kernel_checks
from snn.cli.neuron_check import NeuronUnderTest
from snn.data import Augment, Batches
from snn.data.sources.mnist import load_fashion_sample
from snn.models import vgg9_bntt
from snn.neurons.base import backend_in_use
from snn.ops.backend import Backend
from snn.optim.optimizers import muon

_TYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_STEPS, _BATCH = 30, 32

Check = Callable[[], tuple[bool | None, str]]
"""Whether it passed, or ``None`` where there is nothing to check, and what to say."""


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "snn doctor", description="Check the kernels against the reference, and train a few steps.", allow_abbrev=False
    )
    parser.add_argument("--device", help="check only this one, such as cpu or cuda:1")
    parser.add_argument(
        "--neuron",
        nargs="+",
        metavar=("NAME", "KEY=VALUE"),
        help="check and time this neuron instead, as in: my_file.Mine neuron.leak=0.5",
    )
    flags = parser.parse_args(arguments)
    only, neuron = flags.device, flags.neuron and NeuronUnderTest(flags.neuron[0], flags.neuron[1:])
    names = [only] if only else ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    devices = [hardware.choose_device(name) for name in names]
    facts = hardware.environment(torch.device("cpu"), 1)
    print(", ".join(f"{package} {version}" for package, version in facts["versions"].items()))
    print(f"CUDA {torch.version.cuda or 'is not in this PyTorch'}, GPUs: {torch.cuda.device_count()}")
    print("A kernel is compiled at its first use, so the first run takes a minute or two.")
    failures = 0
    for device in devices:
        print(f"\n{device}: {_describe(device)}")
        if advice := hardware.precision_advice("auto", device):
            print(advice)
        with hardware.algorithms(device, deterministic=False):
            checks = _checks(device) if neuron is None else neuron.checks(device)
            failures += sum(not _report(title, check) for title, check in checks.items())
    if failures:
        raise SystemExit(f"\nerror: {failures} of the checks failed. backend=reference trains without the kernels.")
    print(
        "\nNothing failed, but the neuron is not fused everywhere." if neuron and neuron.unfused else "\nAll is well."
    )


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return "{cpu}, threads: {threads}".format(**hardware.environment(device, 1)["hardware"])
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, compute capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB"


def _checks(device: torch.device) -> dict[str, Check]:
    checks: dict[str, Check] = {}
    if backend := {"cpu": "cpu", "cuda": "triton"}.get(device.type):
        old_card = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        for name, dtype in _TYPES.items():
            if not (old_card and name == "bf16"):
                checks[f"{backend} neuron, {name}"] = partial(_compare, kernel_checks.neuron, backend, device, dtype)
        checks[f"{backend} network, fp64"] = partial(_compare, kernel_checks.network, backend, device, torch.float64)
        for name in ("fp32", "fp16" if old_card else "bf16") if device.type == "cuda" else ():
            checks[f"recomputing, {name}"] = partial(_recompute, "triton", device, name)
    for name in ("fp32", "bf16") if device.type == "cpu" else ():
        checks[f"convolution, {name}"] = partial(_compare, kernel_checks.convolution, "auto", device, _TYPES[name])
    return checks | {"training": partial(_train, device)}


def _report(title: str, check: Check) -> bool:
    try:
        passed, text = check()
    except Exception as error:  # Whatever broke, the other checks still tell something.
        passed, text = False, f"{type(error).__name__}: {error}"
    verdict = {True: "ok", False: "FAILED", None: "unused"}[passed]
    print(f"  {verdict:7}{title:22}{text}", flush=True)
    return passed is not False


def _compare(
    measure: Callable[..., dict[str, float]], backend: str, device: torch.device, dtype: torch.dtype
) -> tuple[bool | None, str]:
    errors, tolerance = measure(backend, device, dtype), kernel_checks.TOLERANCES[dtype]
    if not errors:
        return None, "PyTorch's own runs on this processor, so there is nothing to compare"
    return _judge(errors, tolerance)


def _recompute(backend: Backend, device: torch.device, precision: str) -> tuple[bool, str]:
    errors, kept = kernel_checks.recomputation(backend, device, precision)
    if kept:
        return False, f"{', '.join(kept)} did not run again in backward, so recompute=true saves less than it should"
    return _judge(errors, kernel_checks.RECOMPUTED, "a pass without it")


def _judge(errors: dict[str, float], tolerance: float, against: str = "the reference") -> tuple[bool, str]:
    if wrong := [f"{name} by {error:.0e}" for name, error in errors.items() if not error <= tolerance]:
        return False, f"differs from {against} in {', '.join(wrong)} ({tolerance:.0e} allowed)"
    return True, f"outputs and gradients within {max(errors.values()):.0e} ({tolerance:.0e} allowed)"


def _train(device: torch.device) -> tuple[bool, str]:
    torch.manual_seed(0)
    dataset, precision = load_fashion_sample(Path()), hardware.choose_precision("auto", device)
    batches = Batches(dataset.train, dataset.preprocess, batch_size=_BATCH, device=device).train(0, 0, Augment())
    model = vgg9_bntt(1, 28, width=0.25).to(device)
    optimizer, losses, clock = muon(model, precision=precision), [], []
    for images, labels in itertools.islice(batches, _STEPS):
        with hardware.autocast(device, precision):
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        clock.append(time.perf_counter())
    last, speed = sum(losses[-5:]) / 5, _BATCH * (_STEPS - 2) / (clock[-1] - clock[1])
    setup = f"VGG9 at a quarter width, {precision}, {backend_in_use(model, device)} back end"
    learnt = last < 0.75 * losses[0]
    return learnt, f"loss {losses[0]:.2f} to {last:.2f} in {_STEPS} steps, {speed:.0f} images/s ({setup})"
