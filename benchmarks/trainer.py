"""What ``snn train`` adds to bare training steps of VGG9-BNTT on CIFAR-10: batches, augmentation, checks and logs."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from statistics import geometric_mean
from typing import Any
from unittest import mock

import torch

from benchmarks import tables
from benchmarks.cases import OURS, Case
from benchmarks.race import paired_ratio
from benchmarks.worker import PAUSE, Contender, Remote, WorkerDied, now
from snn import cli, hardware
from snn.cli import keep_freed_memory
from snn.errors import InputError
from snn.train.step import TrainingStep

ROUNDS = 40


def _arguments(case: Case, root: str, folder: str, steps: int, epochs: int) -> list[str]:
    model = ["timesteps=4", "optimizer=sgd", "optimizer.lr=1e-3"]
    data = ["data=cifar10", f'data.root="{root}"', f"data.batch_size={case.batch}", "data.val_fraction=0"]
    sizes = [f"data.train_limit={case.batch * steps}", f"data.test_limit={case.batch}", f"trainer.epochs={epochs}"]
    return [
        "train",
        *model,
        *data,
        *sizes,
        f'run_dir="{folder}"',
        f"device={case.device}",
        f"precision={case.precision}",
    ]


def time_to_first_step(case: Case, root: str) -> float:
    """From the command, with what the caches on disk hold."""
    with tempfile.TemporaryDirectory() as folder:
        command, start = [sys.executable, "-m", "snn", *_arguments(case, root, folder, 1, 1)], time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            lines = [(line, time.perf_counter() - start) for line in process.stdout or ()]
    if process.returncode:
        raise InputError(f"snn train failed: {lines[-1][0].strip() if lines else process.returncode}")
    return next(seconds for line, seconds in lines if ", step 1/" in line)


def take_turns(case: Case, root: str) -> tuple[list[float], list[float], float]:
    """A step's seconds in the trainer and bare, for each round, and the seconds that an epoch's end adds.

    The trainer is held between two of its steps while the bare ones run, so its turn has all that it does in between.
    """
    device, original = torch.device(case.device), TrainingStep.run
    length = 1 if device.type == "cpu" else 20  # A card needs several steps in a row to overlap with the host.
    starts: list[float] = []
    ends: list[float] = []
    bare: list[float] = []

    def run(self: TrainingStep, batches: Any, count: int, number: int, factor: float) -> None:
        if (number - 1) % length == 0:
            ends.append(now(device))
            bare.append(worker("turn"))
            time.sleep(PAUSE)
            starts.append(now(device))
        original(self, batches, count, number, factor)

    # In two epochs, less the turn that warms up, the one with the first epoch's end, and the last, which has no end.
    turns = (ROUNDS + 4) // 2
    with closing(Remote(Contender(OURS, tuned=True), case)) as worker, tempfile.TemporaryDirectory() as folder:
        worker("start")
        with mock.patch.object(TrainingStep, "run", run), redirect_stdout(sys.stderr):
            cli.main(_arguments(case, root, folder, turns * length, 2))
    trainer = [(end - start) / length for start, end in zip(starts, ends[1:], strict=False)]
    last = trainer[turns - 1]
    trainer, bare = (times[1 : turns - 1] + times[turns : 2 * turns - 1] for times in (trainer, bare))
    return trainer, bare, (last - geometric_mean(trainer)) * length


def line(case: Case, root: str) -> list[str]:
    first = time_to_first_step(case, root)
    trainer, bare, epoch_end = take_turns(case, root)
    added = "{:+.1%} ({:+.1%} to {:+.1%})".format(*(value - 1 for value in paired_ratio(trainer, bare)))
    steps = (tables.number(1e3 * geometric_mean(times)) for times in (bare, trainer))
    return [case.precision, *steps, added, f"{epoch_end:.1f}", f"{first:.1f}"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.trainer", description=__doc__)
    parser.add_argument("--data", default="data", help="as data.root")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--precision", nargs="+", choices=["fp32", "bf16"], default=["fp32"])
    flags = parser.parse_args(arguments)
    keep_freed_memory()  # as the command line does, and the bare steps too
    try:
        device = str(hardware.choose_device(flags.device))
        lines = [line(Case("vgg4", 0, precision, device, batch=64), flags.data) for precision in flags.precision]
    except (InputError, WorkerDied) as error:
        raise SystemExit(f"error: {error}") from None
    header = ["", "Bare step, ms", "In `snn train`, ms", "Added (95% interval)"]
    print(tables.table([*header, "An epoch's end, s", "Command to first step, s"], lines))


if __name__ == "__main__":
    main()
