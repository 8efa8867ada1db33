"""Where a run stands."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from snn.tasks.base import Task

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Totals:
    """Sums over samples, which add up over batches and over processes."""

    loss: float = 0.0
    tallies: tuple[float, ...] = ()
    """The task's."""
    samples: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Totals") -> "Totals":
        return self._plus(other, 1)

    def __sub__(self, other: "Totals") -> "Totals":
        return self._plus(other, -1)

    def means(self, task: Task) -> dict[str, float]:
        """The loss and the task's metrics, by name."""
        return {"loss": self.loss / self.samples, **task.scores(self.tallies, self.samples)}

    def _plus(self, other: "Totals", sign: int) -> "Totals":
        tallies = tuple(a + sign * b for a, b in zip_longest(self.tallies, other.tallies, fillvalue=0))
        samples, seconds = self.samples + sign * other.samples, self.seconds + sign * other.seconds
        return Totals(self.loss + sign * other.loss, tallies, samples, seconds)


@dataclass
class Progress:
    """With the weights and the optimiser, it is all that resuming needs."""

    step: int = 0
    epochs: list[dict[str, float]] = field(default_factory=list)
    """The CSV's row for each finished epoch."""
    best_epoch: int = 0
    sums: Totals = Totals()
    """Of the epoch under way."""
    logged: Totals = Totals()
    """The same when they were last logged."""
    warnings: list[str] = field(default_factory=list)
    without_gradient: dict[str, list[str]] | None = None
    """By a trainable neuron parameter's name, the layers where it has had no gradient. ``None`` before any look."""
    step_bytes: int | None = None
    """What an update adds at its peak, once that is measured."""

    def warn(self, text: str) -> None:
        """Once in a run, in its log and in its results."""
        if text not in self.warnings:
            self.warnings.append(text)
            _log.warning(text)

    def state_dict(self) -> dict[str, Any]:
        totals = {"sums": self.sums, "logged": self.logged}
        return dataclasses.asdict(self) | {key: [t.loss, *t.tallies, t.samples, t.seconds] for key, t in totals.items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Progress":
        values = dict(state)
        for key in ("sums", "logged"):
            loss, *tallies, samples, seconds = state[key]
            values[key] = Totals(loss, tuple(tallies), samples, seconds)
        return cls(**values)
