"""Sorting runs into groups that differ only in their seed."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from snn.report.runs import CONDITIONS, FINISHED, Run
from snn.report.settings import Settings, natural_order, varying_keys
from snn.report.statistics import BySeed
from snn.report.versions import with_versions
from snn.tasks.base import Metric
from snn.tasks.classification import Classification


@dataclass(frozen=True, eq=False)
class Group:
    number: int
    """Names it in every table and figure."""
    runs: list[Run]
    """Finished, and one for each seed."""

    @property
    def settings(self) -> Settings:
        return self.runs[0].settings

    def values(self, key: str) -> BySeed:
        return {run.seed: run.scores[key] for run in self.runs if key in run.scores}

    def conditions(self, key: str) -> list[str]:
        return sorted({run.conditions[key] for run in self.runs})

    @property
    def uncounted(self) -> list[str]:
        return sorted({work for run in self.runs for work in run.uncounted})

    @property
    def flags(self) -> str:
        mixed = [f"mixed {name}" for key, name in CONDITIONS.items() if len(self.conditions(key)) > 1]
        return ", ".join([*mixed, *(["energy too low"] if self.uncounted else [])])


@dataclass(frozen=True)
class Sweep:
    keys: list[str]
    """Those that vary."""
    groups: list[Group]
    left_out: list[Run]

    @cached_property
    def metrics(self) -> tuple[Metric, ...]:
        """Those of the runs' tasks. The first ranks the groups."""
        found = {metric.name: metric for group in self.groups for run in group.runs for metric in run.metrics}
        return tuple(found.values()) or Classification.metrics


def group_runs(runs: Sequence[Run]) -> Sweep:
    cells: dict[frozenset[tuple[str, str]], dict[int | None, Run]] = defaultdict(dict)
    runs, left_out = with_versions(runs), []
    for run in runs:
        if run.status != FINISHED:
            left_out.append(run)
        elif (first := cells[frozenset(run.settings.items())].setdefault(run.seed, run)) is not run:
            reason = f"It has the settings and the seed of {first.folder}, which counts in its place."
            left_out.append(dataclasses.replace(run, status="repeated", reason=reason))
    # The runs left out count here, or a sweep in which only one value has finished would not say which.
    keys = varying_keys([run.settings for run in runs if run.settings])
    members = [sorted(cell.values(), key=lambda run: run.seed or 0) for cell in cells.values()]
    members.sort(key=lambda cell: [natural_order(cell[0].settings.get(key, "")) for key in keys])
    return Sweep(keys, [Group(number, cell) for number, cell in enumerate(members, 1)], left_out)
