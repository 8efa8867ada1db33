"""``python -m tests.standin.step_cost [KEY=VALUE ...]`` prints what one step of ``snn train`` asks of the host.

Triton's kernels are counted and not run, so a batch of 8 and a quarter of the width are enough to take seconds.
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import torch

from tests.standin.card import Card
from tests.standin.library import Unavailable
from tests.standin.runtime import install

_OWN = f"{Path(__file__).parent}/"
_STEP = 4  # by which all is set up and captured, and which does not log


@dataclass
class Cost:
    """From fetching a batch to the end of its update."""

    launches: Counter[tuple[str, str]] = field(default_factory=Counter)
    syncs: Counter[tuple[str, str]] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)
    """Of functions written in Python, by file. The stand-in's own, and all under them, are left out."""


class _Measured(BaseException):
    """Ends the run."""


def step_cost(card: Card, overrides: Sequence[str]) -> Cost:
    from snn.cli import main  # only once the stand-in is there
    from snn.train.step import TrainingStep

    if "cuda_graphs=true" not in overrides:
        overrides = [*overrides, "cuda_graphs=false"]
    cost, original = Cost(), TrainingStep.run

    def run(step: TrainingStep, batches: Any, count: int, number: int, factor: float) -> None:
        if number < _STEP:
            return original(step, batches, count, number, factor)
        card.clear()
        # Backward then runs on this thread, where its calls are counted.
        with torch.autograd.set_multithreading_enabled(False), _counting(cost.calls):
            original(step, batches, count, number, factor)
        cost.launches, cost.syncs = card.launches.copy(), card.syncs.copy()
        raise _Measured

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(TrainingStep, "run", run),
        mock.patch.object(card, "skips_triton", True),
        mock.patch("snn.ops.backend.disagreement", return_value=""),  # Skipped kernels would fail it.
        suppress(_Measured),
    ):
        main(["train", "device=cuda", f"run_dir={folder}/run", *overrides])
        raise ValueError(f"The run ended before step {_STEP}: give it more data.")
    return cost


@contextmanager
def _counting(calls: Counter[str]) -> Iterator[None]:
    inside: list[FrameType] = []

    def see(frame: FrameType, event: str, argument: object) -> None:
        if inside:
            if event == "return" and frame is inside[0]:
                inside.clear()
        elif event == "call" and frame.f_code.co_filename.startswith(_OWN):
            inside.append(frame)
        elif event == "call":
            calls["/".join(Path(frame.f_code.co_filename).parts[-3:])] += 1

    sys.setprofile(see)
    try:
        yield
    finally:
        sys.setprofile(None)


def _show(title: str, counts: Counter[str]) -> None:
    print(f"\n{counts.total():6} {title}")
    for name, count in counts.most_common():
        print(f"{count:6}   {name}")


def _by_line(counts: Counter[tuple[str, str]]) -> Counter[str]:
    return Counter({f"{site} {name}": count for (name, site), count in counts.items()})


if __name__ == "__main__":
    try:
        found = step_cost(install(), sys.argv[1:])
    except Unavailable as reason:
        sys.exit(str(reason))
    _show("launches", _by_line(found.launches))
    _show("synchronisations", _by_line(found.syncs))
    _show("Python calls", found.calls)
