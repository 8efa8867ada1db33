"""Contenders take short turns, so that a machine's moods fall on all of them alike.

Two heats come first, after which only the fastest peers stay. Their times go into no ratio, since whatever is chosen
for being fast was also lucky.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.cases import OTHER_PEERS, PEERS, Case
from benchmarks.worker import Contender, Remote, WorkerDied
from snn.report.groups import Estimate

WITHIN = 1.3  # A peer whose best heat takes over so many times the fastest peer's leaves.


class Ratio(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        digits = 2 if self.value < 10 else 1
        return f"{self.value:.{digits}f} ({self.low:.{digits}f} to {self.high:.{digits}f})"


def paired_ratio(above: Sequence[float], below: Sequence[float]) -> Ratio:
    """The geometric mean of the rounds' ratios, with Student's 95% interval on their logarithms.

    A slow spell of the machine lengthens both times of a round by one factor, which the ratio cancels.
    """
    logs = Estimate([math.log(a / b) for a, b in zip(above, below, strict=True)])
    if logs.mean is None or len(above) < 2:
        raise ValueError("An interval takes two rounds or more.")
    return Ratio(math.exp(logs.mean), *map(math.exp, logs.interval or (logs.mean, logs.mean)))


@dataclass
class Row:
    """One contender in one case. Times are the seconds of a step."""

    name: str
    heats: list[float] = field(default_factory=list)
    turns: list[float] = field(default_factory=list)
    """One for each round, or none if it left after the heats."""
    tensors: int | None = None
    start: float = 0.0
    """The seconds until it had compiled, and measured its memory."""
    error: str | None = None

    @property
    def seconds(self) -> float:
        return geometric_mean(self.turns) if self.turns else min(self.heats)

    @property
    def is_peer(self) -> bool:
        return self.name in (*PEERS, *OTHER_PEERS)


@dataclass
class Race:
    case: Case
    sizes: str
    rows: list[Row]
    """Ours is the first."""
    setting: str
    """The machine, the commit and the versions."""


def take_turns(players: Sequence[Callable[[], float]], rounds: int) -> list[list[float]]:
    """Each player's times. The order rotates, and is reversed in every other round so that neighbours change too."""
    times: list[list[float]] = [[] for _ in players]
    for number in range(rounds):
        order = [(number // 2 + place) % len(players) for place in range(len(players))]
        for index in reversed(order) if number % 2 else order:
            times[index].append(players[index]())
    return times


def race(case: Case, contenders: Sequence[Contender], rounds: int, limit: float | None, setting: str) -> Race:
    """One that fails to start, or a peer that takes over ``limit`` seconds to, is reported in its row."""
    result, players = Race(case, "", [Row(one.name) for one in contenders], setting), []
    with ExitStack() as stack:
        for contender, row in zip(contenders, result.rows, strict=True):
            worker, start = stack.enter_context(closing(Remote(contender, case))), time.perf_counter()
            try:
                sizes, row.tensors = worker("start", limit if row.is_peer else None)
                result.sizes, row.start = result.sizes or sizes, time.perf_counter() - start
                players.append((row, partial(worker, "turn")))
            except WorkerDied as error:
                row.error = str(error)
                worker.close()
        rivals = [(row, turn) for row, turn in players if row.is_peer and row.name != "memopt"]  # It saves memory.
        for (row, _), times in zip(rivals, take_turns([turn for _, turn in rivals], 2), strict=True):
            row.heats = times
        fastest = min((row.seconds for row, _ in rivals), default=0)
        players = [(row, turn) for row, turn in players if not row.heats or row.seconds <= WITHIN * fastest]
        for (row, _), times in zip(players, take_turns([turn for _, turn in players], rounds), strict=True):
            row.turns = times
    return result
