"""``snn doctor``: prove an installation, or one neuron's kernels, on each device."""

import copy
import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snn import hardware
from snn.cli.arguments import new_parser, read_override
from snn.config.build import build_neuron
from snn.config.defaults import current_defaults
from snn.config.options import TARGET
from snn.config.resolve import changed, resolve
from snn.data import Augment, Batches
from snn.data.sources.mnist import load_fashion_sample
from snn.errors import InputError, suggest
from snn.layers.batch_norms import BNTT
from snn.layers.norms import Norm
from snn.models import Network, vgg9_bntt
from snn.neurons.base import backend_in_use
from snn.neurons.lif import LIF
from snn.neurons.recording import record
from snn.neurons.recurrent import Recurrent
from snn.neurons.step import StepNeuron
from snn.ops.backend import Backend, CannotServe
from snn.ops.codegen.noise import Keyed, key_tables
from snn.ops.comparison import TOLERANCES, Results, Verdict, compare, with_gradients
from snn.ops.convolution import convolve, winograd_wins
from snn.optim.optimizers import muon
from snn.private import CONVOLVE
from snn.registry import PARTS
from snn.seeds import fork_rng
from snn.surrogate import Triangle

_TYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_STEPS, _BATCH = 30, 32
_RECOMPUTED = 2e-2  # cuDNN may choose another algorithm the second time, and TF32 then rounds otherwise.
_KERNELS: dict[str, Backend] = {"cpu": "cpu", "cuda": "triton"}
_VECTORS, _MAPS, _TIMED = (8, 8, 48), (4, 4, 24, 6, 6), (250, 64, 256)
_GAINS = (1, 4, 16, 64, 256, 1024)  # on the input, in turn, until the neuron fires
_NEURON_TOLERANCE, _TURNS = 1e-10, 3

Check = Callable[[], Verdict]
_Layer = StepNeuron | Recurrent


def main(arguments: Sequence[str]) -> None:
    parser = new_parser("doctor", "Check the kernels against the reference, and train a few steps.")
    parser.add_argument("--device", help="check only this one, such as cpu or cuda:1")
    about = "check and time this neuron instead, as in: my_file.Mine neuron.leak=0.5"
    parser.add_argument("--neuron", nargs="+", metavar=("NAME", "KEY=VALUE"), help=about)
    flags = parser.parse_args(arguments)
    only, neuron = flags.device, flags.neuron and NeuronUnderTest(flags.neuron[0], flags.neuron[1:])
    names = [only] if only else ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    devices = [hardware.choose_device(name) for name in names]
    facts = hardware.environment(torch.device("cpu"), 1)
    print(", ".join(f"{package} {version}" for package, version in facts["versions"].items()))
    print(f"CUDA {torch.version.cuda or 'is not in this PyTorch'}, GPUs: {torch.cuda.device_count()}")
    print("A kernel is compiled at its first use, so the first run takes longer.")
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
    unfused = neuron and neuron.unfused
    print("\nNothing failed, but the neuron is not fused everywhere." if unfused else "\nAll is well.")


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return "{cpu}, threads: {threads}".format(**hardware.environment(device, 1)["hardware"])
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, compute capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB"


def _checks(device: torch.device) -> dict[str, Check]:
    checks: dict[str, Check] = {}
    if backend := _KERNELS.get(device.type):
        old_card = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        for name, dtype in _TYPES.items():
            if not (old_card and name == "bf16"):
                checks[f"{backend} neuron, {name}"] = partial(_neuron, backend, device, dtype)
        checks[f"{backend} network, fp64"] = partial(_network, backend, device)
        for name in ("fp32", "fp16" if old_card else "bf16") if device.type == "cuda" else ():
            checks[f"recomputing, {name}"] = partial(_recompute, "triton", device, name)
    for name in ("fp32", "bf16") if device.type == "cpu" else ():
        checks[f"convolution, {name}"] = partial(_convolution, device, _TYPES[name])
    return checks | {"training": partial(_train, device)}


def _report(title: str, check: Check) -> bool:
    try:
        passed, text = check()
    except Exception as error:  # Whatever broke, the other checks still tell something.
        passed, text = False, f"{type(error).__name__}: {error}"
    verdict = {True: "ok", False: "FAILED", None: "unused"}[passed]
    print(f"  {verdict:7}{title:22}{text}", flush=True)
    return passed is not False


def _results(module: nn.Module, x: Tensor, kept: Tensor | int = 1, precision: str = "fp32") -> Results:
    leaves = {"the input": x.clone().requires_grad_(), **dict(module.named_parameters())}
    with hardware.autocast(x.device, precision):
        y = module(leaves["the input"]) * kept
    return with_gradients({"the output": y, **dict(module.named_buffers())}, leaves)


def _neuron(backend: Backend, device: torch.device, dtype: torch.dtype) -> Verdict:
    """One layer with its norm, without the neurons that come so near the threshold that rounding may flip them."""
    torch.manual_seed(0)
    x = torch.randn(4, 8, 48, 12, 12).to(device, dtype)
    plain = LIF(0.6, 0.9, norm=BNTT(48, 4), channels=48, learn_leak=True, backend="reference")
    plain.to(device, torch.promote_types(dtype, torch.float32))
    with torch.no_grad(), record(watched := copy.deepcopy(plain), membrane=True) as trace:
        watched(x)
    clear = (trace.membranes[""] - 0.6).abs().amin(0) > 1e-4
    ours = copy.deepcopy(plain)
    ours.backend = backend
    return compare(_results(ours, x, clear), _results(plain, x, clear), TOLERANCES[dtype])


def _two_networks(backend: Backend, device: torch.device, dtype: torch.dtype) -> tuple[Network, Network, Tensor]:
    """One that recomputes, a copy that does not, and an input."""
    torch.manual_seed(0)
    ours = vgg9_bntt(3, 16, width=0.25, neuron=partial(LIF, backend=backend)).to(device, dtype)
    plain, ours.recompute = copy.deepcopy(ours), True
    return ours, plain, torch.randn(16, 3, 16, 16).to(device, dtype)


def _network(backend: Backend, device: torch.device) -> Verdict:
    """With pools in the kernels, packed spikes and recomputing. Only float64 flips no spike."""
    ours, plain, x = _two_networks(backend, device, torch.float64)
    plain.use_reference()
    return compare(_results(ours, x), _results(plain, x), TOLERANCES[x.dtype])


def _recompute(backend: Backend, device: torch.device, precision: str) -> Verdict:
    """Both take the same kernels, so forward flips no spike. In float64 cuDNN's layout lets little be recomputed."""
    (ours, plain, x), calls = _two_networks(backend, device, torch.float32), Counter[str]()

    def counted(name: str, function: Callable[..., Tensor], *arguments: Tensor | None) -> Tensor:
        calls[name] += 1
        return function(*arguments)

    for name, layer in ours.named_modules():
        if isinstance(layer, nn.Conv2d):  # A hook would turn recomputing off.
            vars(layer)[CONVOLVE] = partial(counted, name, getattr(layer, CONVOLVE))
    found, expected = (_results(network, x, precision=precision) for network in (ours, plain))
    if kept := ", ".join(name for name, count in calls.items() if count < 2):
        return Verdict(False, f"{kept} did not run again in backward, so recompute=true saves less than it should")
    return compare(found, expected, _RECOMPUTED, "a pass without it")


def _convolution(device: torch.device, dtype: torch.dtype) -> Verdict:
    """Against PyTorch's in float32. Without instructions for bfloat16 it sums in that, and is the less exact."""
    torch.manual_seed(0)
    weight = nn.Conv2d(128, 128, 3).to(device, dtype).weight
    x = torch.randn(64, 128, 14, 16).to(device, dtype).requires_grad_()
    if not winograd_wins(x, weight):
        return Verdict(None, "PyTorch's own runs on this processor, so there is nothing to compare")
    outputs = convolve(x, weight), F.conv2d(x.float(), weight.float(), padding=1).to(dtype)
    found, expected = (with_gradients({"the output": y}, {"the input": x, "weight": weight}) for y in outputs)
    return compare(found, expected, TOLERANCES[dtype])


def _train(device: torch.device) -> Verdict:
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
    return Verdict(learnt, f"loss {losses[0]:.2f} to {last:.2f} in {_STEPS} steps, {speed:.0f} images/s ({setup})")


class NeuronUnderTest:
    """The neuron at an import path, or a built-in one, built as the trainer would from these ``KEY=VALUE``."""

    def __init__(self, name: str, keys: Sequence[str]) -> None:
        if "." not in name and name not in PARTS["neuron"]:
            raise InputError(
                f"--neuron {name} is neither a built-in neuron nor an import path such as my_file.Mine. "
                f"{suggest(name, PARTS['neuron'], list_all=False)}".strip()
            )
        overrides = [read_override(key, sweeping=False) for key in keys]
        node = {override.key_or_group.removeprefix("neuron."): override.value() for override in overrides}
        node |= {TARGET if "." in name else "name": name}
        try:
            config = resolve(changed(current_defaults().compose({}), {"neuron": node}, {}, trust=False))
        except InputError as error:
            raise InputError(str(error).replace(f"neuron.{TARGET}=", "--neuron ")) from None
        for key in config.neuron_lists:
            raise InputError(f"neuron.{key} is a list, but only one layer is checked: give one number.")
        self._part, self.unfused = config.neuron, False
        self._layer(_VECTORS, Norm, torch.device("cpu"))  # Bad keys are refused before any check.

    def checks(self, device: torch.device) -> dict[str, Check]:
        backend = "triton" if device.type == "cuda" else "cpu"
        return {
            "vectors, fp64": partial(self._compare, backend, device, _VECTORS, Norm),
            "maps with BNTT, fp64": partial(self._compare, backend, device, _MAPS, BNTT),
            "time, fp32": partial(self._time, backend, device),
        }

    def _layer(self, shape: tuple[int, ...], norm: type[Norm], device: torch.device) -> _Layer:
        torch.manual_seed(0)
        layer = None
        if self._part.takes("norm"):
            layer = build_neuron(self._part, norm(shape[2], shape[0]), shape[0], Triangle(), "auto")
        if not isinstance(layer, _Layer):
            raise InputError(
                f"--neuron {self._part.name} has no kernels to check. Give a subclass of snn.StepNeuron that takes "
                "**options, and passes them to its parent."
            )
        layer.backend = "reference"
        return layer.to(device)

    def _fused(self, plain: _Layer, backend: str, x: Tensor) -> _Layer | str:
        """A copy on the kernels, or the reason why there is none."""
        fused = copy.deepcopy(plain)
        fused.backend = backend
        try:
            if fused.backend_for(x) == backend:
                return fused
            reason = "see the warning above"
        except CannotServe as error:
            reason = error.obstacle
        self.unfused = True
        return f"not fused, so it runs on the slower reference: {reason}"

    def _compare(self, backend: str, device: torch.device, shape: tuple[int, ...], norm: type[Norm]) -> Verdict:
        plain = self._layer(shape, norm, device).double()
        try:
            x, spikes = _excite(plain, torch.randn(shape, dtype=torch.float64).to(device))
        except (RuntimeError, ValueError) as error:
            if shape is _VECTORS:
                raise
            return Verdict(None, f"the reference cannot run on the shape {list(shape)}: {error}")
        if not spikes.isfinite().all():
            bounds = getattr(plain, "neuron", plain).spike_range
            cause = f", as any output does that is no whole number in spike_range={bounds}" if bounds else ""
            return Verdict(False, f"the reference itself gives values that are not finite{cause}")
        if isinstance(fused := self._fused(plain, backend, x), str):
            return Verdict(None, fused)
        if not spikes.any():
            return Verdict(False, f"it never fired on noise of up to {_GAINS[-1]} times the usual size: no proof")
        passed, text = compare(_layer_results(fused, x, fused), _layer_results(plain, x, fused), _NEURON_TOLERANCE)
        firing = f" on the {backend} back end, with {spikes.ne(0).double().mean():.0%} firing"
        return Verdict(passed, text + firing * bool(passed))

    def _time(self, backend: str, device: torch.device) -> Verdict:
        plain, x = self._layer(_TIMED, Norm, device), torch.randn(_TIMED).to(device)
        work = "for forward and backward at T={}, batch {}, {} channels".format(*_TIMED)
        if isinstance(fused := self._fused(plain, backend, x), str):
            slow = 1000 * min(_seconds(plain, x) for _ in range(_TURNS))
            return Verdict(None, f"not fused; reference {slow:.0f} ms {work}")
        # In turns, so that both meet the same load. The first one compiles.
        turns = [(_seconds(fused, x), _seconds(plain, x)) for _ in range(1 + _TURNS)]
        fast, slow = (1000 * min(each) for each in zip(*turns, strict=True))
        times = f"{backend} {fast:.1f} ms, reference {slow:.1f} ms ({slow / fast:.1f} times as long)"
        return Verdict(True, f"{times} {work}")


@torch.no_grad()
def _excite(layer: _Layer, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An input at which ``layer`` fires, and its spikes. A norm would undo a gain, so its scale takes that."""
    for gain in _GAINS:
        x = noise if isinstance(layer.norm, BNTT) else gain * noise
        if isinstance(layer.norm, BNTT):
            layer.norm.weight.fill_(gain)
        spikes = layer(x)
        if spikes.ne(0).double().mean() > 0.01:
            break
    return x, spikes


def _layer_results(layer: _Layer, x: Tensor, fused: _Layer) -> Results:
    def spikes(training: bool) -> Tensor:
        """With the noise that ``fused`` would draw."""
        draws = fused.train(training)._plan(x).traced.draws if layer is not fused else 0
        with fork_rng(x.device):
            halves = [table.tensor for table in key_tables(draws, x).values()]
            with Keyed(torch.stack(halves, 1).flatten()) if halves else nullcontext():
                return layer.train(training)(x)

    x = x.clone().requires_grad_()
    results = with_gradients({"the spikes": spikes(True)}, {"the input": x, **dict(layer.named_parameters())})
    with torch.no_grad():
        return results | {"the spikes in eval mode": spikes(False)}


def _seconds(layer: _Layer, x: Tensor) -> float:
    x, ones = x.detach().requires_grad_(), torch.ones_like(x)
    ones.sum().item()  # Reading a value waits for the device.
    start = time.perf_counter()
    layer(x).backward(ones)
    ones[0, 0, 0].item()
    return time.perf_counter() - start
