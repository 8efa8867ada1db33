"""What ``snn train`` adds to bare training steps of VGG9-BNTT on CIFAR-10: batches, augmentation, checks and logs."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from dataclasses import replace
from statistics import geometric_mean
from typing import Any
from unittest import mock

import torch

from benchmarks import options, tables
from benchmarks.cases import SNN, Case
from benchmarks.processes import Remote
from benchmarks.ratios import paired_ratio
from benchmarks.worker import PAUSE, now
from snn import cli
from snn.cli import keep_freed_memory
from snn.errors import InputError
from snn.train.step import TrainingStep

CASE = Case("trainer", "train", 4, 64, 1, rounds=40)


def _arguments(case: Case, root: str, folder: str, steps: int, epochs: int) -> list[str]:
    model = [f"model.width={case.width}", f"timesteps={case.timesteps}", "optimizer=sgd", "optimizer.lr=1e-3"]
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
    turns = (case.rounds + 4) // 2
    with closing(Remote(SNN.name, case, tuned=True)) as worker, tempfile.TemporaryDirectory() as folder:
        worker("first_step")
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
    parser = options.parser("benchmarks.trainer", __doc__)
    parser.add_argument("--data", default="data", help="as data.root")
    flags = parser.parse_args(arguments)
    with options.short_errors():
        device, precisions = options.set_up(flags)
        keep_freed_memory()  # as the command line does, and the bare steps too
        case = replace(CASE, device=device, rounds=flags.rounds or CASE.rounds)
        lines = [line(replace(case, precision=precision), flags.data) for precision in precisions]
    header = ["", "Bare step, ms", "In `snn train`, ms", "Added (95% interval)"]
    print(tables.table([*header, "An epoch's end, s", "Command to first step, s"], lines))


if __name__ == "__main__":
    main()
