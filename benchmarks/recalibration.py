"""What measuring the norms' statistics anew adds to the average epoch, from some of a real run's steps."""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from statistics import fmean
from unittest.mock import patch

import torch

from benchmarks.worker import now
from snn import cli
from snn.train.calibration import batches_to_join, calibrate
from snn.train.loop import Loop


class MeasuredError(Exception):
    """The run need not go on."""


def measure(loop: Loop, steps: int, clock: Callable[[torch.device], float]) -> str:
    """In the place of the run's epochs. Each part runs once before it is timed, which compiles its kernels."""
    step, train, device = loop.step, loop.train, loop.train.device
    batches, starts = itertools.islice(loop._batches(0, 0), steps + 1), []
    with step.watching():
        for number, batch in enumerate(batches, 1):
            step.run([batch], 1, number, 0.01)
            starts.append(clock(device))
        epoch, seconds = (starts[-1] - starts[0]) / (len(starts) - 1) * train.steps, {}
        counts = [batches_to_join(step, train, number) for number in range(loop.config.trainer.epochs)]
        for count in 2 * [*set(counts)]:
            start = clock(device)
            calibrate(step.model, train, count, step.precision, loop.config)
            seconds[count] = clock(device) - start
    added, joined = fmean(seconds[count] for count in counts), " or ".join(map(str, sorted(seconds)))
    return f"{joined} of {train.steps} batches: {added:.3g} s, beside an epoch of {epoch:.3g} s: {added / epoch:.1%}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.recalibration", description=__doc__)
    parser.add_argument("keys", nargs="*", help="as for snn train")
    parser.add_argument("--steps", type=int, default=20, help="how many to time")
    parser.add_argument("--cpu-time", action="store_true", help="the process's own, for a machine that is busy")
    flags = parser.parse_args(arguments)

    def fit(loop: Loop) -> None:
        print(measure(loop, flags.steps, partial(now, cpu_time=flags.cpu_time)))
        raise MeasuredError

    with tempfile.TemporaryDirectory() as folder, patch.object(Loop, "fit", fit), suppress(MeasuredError):
        cli.main(["train", *flags.keys, f'run_dir="{folder}"'])


if __name__ == "__main__":
    main()
