"""Run everything that a GPU can prove, the most important first, and write one report of it."""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.cases import TITLES
from snn import hardware
from snn.errors import InputError

ROOT = Path(__file__).parents[1]
LIMIT = 530  # seconds for a stage
HEADLINE = ("vgg4", "long", "vgg25")
KINDS_IN_A_STAGE = 3  # of the benchmark, where torch.compile may take two minutes for each
TAIL = 80  # lines of a stage's output in the report; its log has all

# The stand-in runs Triton in its interpreter, where the doctor's training and all tests would take an hour.
_FEW_TESTS = "test_packing_is_exact or test_muons_batches or cannot_repeat"
_SMALL_RUN = "model.width=0.0625 timesteps=2 data.batch_size=8 data.train_limit=30 data.test_limit=8 trainer.epochs=1"
_CIFAR = ("cifar-10-batches-bin", "cifar-10-batches-py", "cifar-10-binary.tar.gz", "cifar-10-python.tar.gz")


class Stage(NamedTuple):
    name: str
    arguments: list[str]
    """Of ``python -m``."""
    missing: str = ""
    """Why it cannot run."""
    limit: float = LIMIT


class Outcome(NamedTuple):
    stage: Stage
    result: str
    seconds: float = 0.0
    output: str = ""


def stages(folder: Path, data: Path, rehearsal: bool, precision: str = "bf16") -> list[Stage]:
    def module(*words: str) -> list[str]:
        return ["tests.standin.run", *words] if rehearsal else [*words]

    def train(name: str, *overrides: str, short: Sequence[str] = ()) -> list[str]:
        sizes = _SMALL_RUN.split() if rehearsal else short
        return module("snn", "train", "device=cuda", *overrides, *sizes, f'run_dir="{folder / name}"')

    def tests(*words: str) -> list[str]:
        plugin = ["-p", "tests.standin.plugin", "-k", _FEW_TESTS] if rehearsal else []
        workers = str(min(os.cpu_count() or 1, 8))  # Most of the time goes to compiling kernels.
        return ["pytest", *plugin, "-q", "--tb=short", "--disable-warnings", "-m", "gpu", "-n", workers, *words]

    def benchmark(name: str, kinds: Sequence[str], flags: str, limit: float = LIMIT) -> Stage:
        words = ["--device", "cuda", "--output", str(folder / name), "--precision", precision, *flags.split()]
        small = ["--tiny", "--rounds", "2", "--kinds", kinds[0]]
        return Stage(name, module("benchmarks", *words, *(small if rehearsal else ["--kinds", *kinds])), limit=limit)

    graphs, kinds = "tests/train/test_cuda_graphs.py", [*TITLES]
    groups = [kinds[first : first + KINDS_IN_A_STAGE] for first in range(0, len(kinds), KINDS_IN_A_STAGE)]
    peers = "--peers loop SpikingJelly snnTorch" + " compiled" * (not rehearsal)  # The stand-in has no Inductor.
    cifar = train("cifar10", "experiment=cifar10", f'data.root="{data}"', short=["trainer.epochs=3"])
    return [
        benchmark("headline", HEADLINE, "--peers SpikingJelly", limit=300),
        Stage("doctor", module("snn", "doctor", "--device", "cpu" if rehearsal else "cuda")),
        Stage("main-job", train("main-job", "model=vgg9_bntt", "cuda_graphs=false")),
        Stage("tuning", module("benchmarks.tuning", "--precision", precision, *["--tiny"] * rehearsal)),
        Stage("kernel-tests", tests("tests/ops")),
        Stage("other-tests", tests("tests", "--ignore=tests/ops", f"--ignore={graphs}")),
        Stage("graph-tests", tests(graphs)),
        Stage("main-job-graphs", train("main-job-graphs", "model=vgg9_bntt", "cuda_graphs=true")),
        benchmark("memory", ["vgg4", "vgg25"], "--peers SpikingJelly memopt --variants recompute"),
        benchmark("fp32", HEADLINE, "--peers SpikingJelly --precision fp32"),
        Stage(
            "cifar10",
            cifar,
            "" if any((data / name).exists() for name in _CIFAR) else f"there is no CIFAR-10 in {data}",
        ),
        *(benchmark(f"wide-{number}", group, peers) for number, group in enumerate(groups, 1)),
    ]


def run(stage: Stage, log: Path) -> Outcome:
    if stage.missing:
        return Outcome(stage, f"skipped: {stage.missing}")
    command, start = [sys.executable, "-u", "-m", *stage.arguments], time.monotonic()
    with log.open("wb") as output:
        # A session of its own, so that its workers end with it, and leave the card to the next stage.
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            result = f"failed with status {status}" if (status := process.wait(stage.limit)) else "passed"
        except subprocess.TimeoutExpired:
            result = f"failed: stopped after {stage.limit:g} s"
        finally:
            if hasattr(os, "killpg"):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            elif process.poll() is None:  # Windows has no sessions, but ends a whole tree.
                subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
            process.wait()
    return Outcome(stage, result, time.monotonic() - start, log.read_text("utf-8", errors="replace"))


def heading(rehearsal: bool) -> str:
    device = torch.device("cpu") if rehearsal else hardware.choose_device("cuda")
    facts = hardware.environment(device, 1)
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    card = "the stand-in, which is no GPU"
    if not rehearsal:
        it = torch.cuda.get_device_properties(device)
        card = f"{it.name} (compute capability {it.major}.{it.minor}, {it.total_memory / 2**30:.0f} GiB)"
    libraries = f"CUDA {torch.version.cuda}, {facts['hardware']['cpu']}"
    return f"# snn on {card}\n\n{versions}, {libraries}; commit {facts['git_commit']}."


def report(head: str, outcomes: Sequence[Outcome]) -> str:
    rows = [f"| {it.stage.name} | {it.result} | {it.seconds:.0f} |" for it in outcomes]
    parts = [head, "\n".join(["| Stage | Result | Seconds |", "|---|---|--:|", *rows])]
    for outcome in (it for it in outcomes if not it.stage.missing):
        lines = [f"$ python -m {shlex.join(outcome.stage.arguments)}", *outcome.output.splitlines()[-TAIL:]]
        text = "\n".join(line[:240] for line in lines)
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
        parts.append(f"## {outcome.stage.name}\n\n{fence}\n{text}\n{fence}")
    return "\n\n".join(parts).replace(f"{ROOT}/", "").replace(f"{Path.home()}/", "~/") + "\n"  # It is to be pasted.


def check(head: str, chosen: Sequence[Stage], folder: Path) -> bool:
    """Whether none failed. The report is whole after each stage."""
    outcomes = []
    for stage in chosen:
        print(f"{stage.name}: ", end="", flush=True)
        outcomes.append(run(stage, folder / f"{stage.name}.log"))
        print(f"{outcomes[-1].result} ({outcomes[-1].seconds:.0f} s)", flush=True)
        (folder / "report.md").write_text(report(head, outcomes), encoding="utf-8")
    print(f"The report is {folder / 'report.md'}")
    return not any(outcome.result.startswith("failed") for outcome in outcomes)


def main() -> None:
    names = [stage.name for stage in stages(Path(), Path(), False)]
    parser = argparse.ArgumentParser("make check-cuda ARGS=", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="STAGE", help=", ".join(names))
    parser.add_argument("--data", type=Path, default=Path("data"), help="as data.root; nothing is downloaded")
    parser.add_argument("--output", type=Path, default=Path("checkpoints/check-cuda"), help="gets a new folder")
    parser.add_argument("--rehearse", action="store_true", help="at small sizes, on the stand-in for a GPU")
    flags = parser.parse_args()
    folder = flags.output.resolve() / time.strftime("%Y-%m-%d_%H-%M-%S")
    try:
        head = heading(flags.rehearse)
        folder.mkdir(parents=True)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    precision = "bf16" if flags.rehearse else hardware.choose_precision("auto", torch.device("cuda"))
    chosen = [it for it in stages(folder, flags.data.resolve(), flags.rehearse, precision) if it.name in flags.only]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The stage under way then ends too.
    try:
        sys.exit(0 if check(head, chosen, folder) else 1)
    except KeyboardInterrupt:
        sys.exit(f"stopped. What had ended is in {folder}")


if __name__ == "__main__":
    main()
