"""Contenders take short turns, so that a machine's moods fall on all of them alike.

Heats come first, one contender at a time. They measure its memory, and choose a peer's malloc. Their times go into no
ratio, since whatever is chosen for being fast was also lucky.
"""

import importlib.metadata
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from benchmarks.cases import Case, Contender
from benchmarks.processes import Remote, WorkerDied
from benchmarks.results import Race, Row
from snn import hardware


def take_turns(players: Sequence[Callable[[], float]], rounds: int) -> list[list[float]]:
    """Each player's times. The order rotates, and is reversed in every other round so that neighbours change too."""
    times: list[list[float]] = [[] for _ in players]
    for number in range(rounds):
        order = [(number // 2 + place) % len(players) for place in range(len(players))]
        for index in reversed(order) if number % 2 else order:
            times[index].append(players[index]())
    return times


def _heats(contender: Contender, case: Case, row: Row, stack: ExitStack) -> Remote:
    """Fill in ``row``, and return the worker with the better malloc."""
    workers: dict[bool, Remote] = {}
    with ExitStack() as losers:
        for tuned in contender.mallocs:
            workers[tuned] = Remote(contender.name, case, tuned)
            losers.callback(workers[tuned].close)
            seconds = workers[tuned]("first_step")
            row.first_step = row.first_step or seconds
        if case.is_vgg:
            # The same with either malloc. A tuned heap may still grow in its second step, so that one takes it.
            row.tensors = workers[max(workers)]("peak_tensors")
        if case.is_vgg and case.device == "cpu" and False in workers:
            row.resident_before = workers[False]("start_resident")
        times = take_turns([partial(worker, "turn") for worker in workers.values()], case.heats)
        if row.resident_before is not None:
            row.resident = workers[False]("peak_resident") - row.resident_before
        losers.pop_all()
    row.heats = {"tuned" if tuned else "default": own for tuned, own in zip(workers, times, strict=True)}
    row.tuned = min(row.heats, key=lambda malloc: min(row.heats[malloc])) == "tuned"
    winner = workers.pop(row.tuned)
    stack.callback(winner.close)
    for worker in workers.values():
        worker.close()
    return winner


def _environment(case: Case, contenders: Sequence[Contender]) -> dict[str, Any]:
    environment = hardware.environment(torch.device(case.device), 1)
    for contender in contenders:
        with suppress(importlib.metadata.PackageNotFoundError):
            environment["versions"].setdefault(contender.package, importlib.metadata.version(contender.package))
    return environment


def race(case: Case, contenders: Sequence[Contender]) -> Race:
    """A peer that fails in its heats is reported in its row, and the others go on."""
    start, rows = time.perf_counter(), [Row(contender.name, contender.group) for contender in contenders]
    finalists: list[tuple[Row, Remote]] = []
    with ExitStack() as stack:
        for contender, row in zip(contenders, rows, strict=True):
            print(f"{case.title}: {row.name}", flush=True)
            try:
                finalists.append((row, _heats(contender, case, row, stack)))
            except WorkerDied as error:
                if row.group == "ours":
                    raise
                row.error = str(error)
            rivals = [entry for entry in finalists if entry[0].group == row.group != "ours"]
            if len(rivals) > case.finalists:  # At once, so that its memory is free for the next.
                finalists.remove(slowest := max(rivals, key=lambda entry: entry[0].seconds))
                slowest[1].close()
        print(f"{case.title}: {case.rounds} rounds", flush=True)
        times = take_turns([partial(worker, "turn") for _, worker in finalists], case.rounds)
    for (row, _), own in zip(finalists, times, strict=True):
        row.turns = own
    return Race(case, rows, _environment(case, contenders), time.perf_counter() - start)
