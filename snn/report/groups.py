"""Sorting runs into groups that differ only in their seed, and choosing groups for ``--row`` and ``--baseline``."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev

import yaml
from scipy.special import stdtrit

from snn.config.options import TARGET
from snn.errors import InputError, suggest
from snn.report.runs import CONDITIONS, DATA, FINISHED, Run, with_versions
from snn.report.settings import OPTIONS, Settings, label, natural_order, short_spellings, spell, varying_keys
from snn.tasks.base import Metric
from snn.tasks.classification import Classification

CONFIDENCE = 0.95

BySeed = Mapping[int | None, float]


@dataclass(frozen=True)
class Estimate:
    n: int
    mean: float | None
    std: float | None
    """The sample standard deviation, which takes two values or more."""

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's t-interval for the mean."""
        if self.mean is None or self.std is None:
            return None
        half = float(stdtrit(self.n - 1, (1 + CONFIDENCE) / 2)) * self.std / math.sqrt(self.n)
        return self.mean - half, self.mean + half

    @property
    def excludes_zero(self) -> bool:
        """Never for values that are all alike: accuracies tie by chance, and then say nothing of the noise."""
        low, high = self.interval or (0, 0)
        return (low > 0 or high < 0) and not math.isclose(low, high, rel_tol=1e-6)


def estimate(values: BySeed) -> Estimate:
    n = len(values)
    return Estimate(n, fmean(values.values()) if n else None, stdev(values.values()) if n > 1 else None)


def paired_difference(values: BySeed, baseline: BySeed) -> Estimate:
    return estimate({seed: value - baseline[seed] for seed, value in values.items() if seed in baseline})


_WHICH_DATA = ("data", "data.root", "data.dataset", "data.target", DATA)


@dataclass(frozen=True, eq=False)
class Group:
    number: int
    """Names it in every table and figure, unless the rows have names."""
    runs: list[Run]
    """Finished, and one for each seed."""
    name: str = ""
    """Of its row, which other rows may share."""
    full_name: str = ""
    """With the settings that tell it from those."""

    @property
    def title(self) -> str:
        return self.full_name or f"Group {self.number}"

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
        stopped = ["stopped early"] if any(run.stopped_early for run in self.runs) else []
        return ", ".join([*mixed, *(["energy too low"] if self.uncounted else []), *stopped])


@dataclass(frozen=True)
class Sweep:
    keys: list[str]
    """Those that vary."""
    groups: list[Group]
    left_out: list[Run]
    named_keys: frozenset[str] = frozenset()
    """Those by which the user chose every row's name."""
    hidden_keys: frozenset[str] = frozenset()
    """Those that vary, but need no column to tell the named rows apart."""

    @property
    def named(self) -> bool:
        return any(group.name for group in self.groups)

    @cached_property
    def all_keys(self) -> list[str]:
        return list(dict.fromkeys([*self.keys, *(key for group in self.groups for key in group.settings)]))

    @cached_property
    def metrics(self) -> tuple[Metric, ...]:
        """Those of the runs' tasks. The first ranks the groups."""
        found = {metric.name: metric for group in self.groups for run in group.runs for metric in run.metrics}
        return tuple(found.values()) or Classification.metrics

    @property
    def shows_resources(self) -> bool:
        """Whether some run has measured its memory, as one does that is there to compare the cost of training."""
        return any(group.values("step_bytes") for group in self.groups)

    @cached_property
    def merits(self) -> dict[Group, float]:
        """What ranks the groups: the mean of the first metric on the validation split, and never the test score."""
        metric = self.metrics[0]
        means = {group: estimate(group.values(f"val_{metric.name}")).mean for group in self.groups}
        return {group: metric.merit(mean) for group, mean in means.items() if mean is not None}

    @cached_property
    def best(self) -> list[Group]:
        """One group, or those that tie. None among runs of different data or tasks."""
        runs = [run for group in self.groups for run in group.runs]
        if len({(run.metrics, *map(run.settings.get, _WHICH_DATA)) for run in runs}) > 1:
            return []
        merits = self.merits
        return [group for group, merit in merits.items() if math.isclose(merit, max(merits.values()), rel_tol=1e-12)]

    def shown(self, settings: Settings) -> Settings:
        """``settings`` with long numbers rounded, for people."""
        return {key: self._spellings.get(key, {}).get(value, value) for key, value in settings.items()}

    @cached_property
    def _spellings(self) -> dict[str, dict[str, str]]:
        return short_spellings([*(g.settings for g in self.groups), *(run.settings for run in self.left_out)])


def mention(groups: Sequence[Group]) -> str:
    """Within a sentence."""
    if groups[0].name:
        return ", ".join(group.full_name for group in groups)
    return f"group {', '.join(str(group.number) for group in groups)}"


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


def select(sweep: Sweep, flag: str, arguments: Sequence[str], keys: Collection[str]) -> tuple[Settings, list[Group]]:
    """The settings that the arguments name, and the groups that have them all. ``keys`` are those allowed."""
    fixed: Settings = {}
    for argument in arguments:
        key, text = _split(sweep, flag, argument, keys)
        value = _value(sweep, flag, key, text)
        if fixed.setdefault(key, value) != value:
            raise InputError(f"{flag} gives {key} two values, {fixed[key]} and {value}. Give one.")
    groups = [group for group in sweep.groups if fixed.items() <= group.settings.items()]
    if not groups:
        raise InputError(f"No finished run has all of {flag} {label(fixed, fixed)}. Give the values of one group.")
    return fixed, groups


def _split(sweep: Sweep, flag: str, argument: str, keys: Collection[str]) -> tuple[str, str]:
    key, equals, text = argument.partition("=")
    option = flag.split()[0]
    if not equals:
        raise InputError(f"{flag} {argument} is not KEY=VALUE. Put the folders before {option}.")
    plain = key.lstrip("+").removesuffix(".name").removesuffix(f".{TARGET}")
    key = plain if plain in keys else key
    if key not in keys:
        hint = suggest(key, keys, list_all=False) or suggest(key, sweep.keys) or f"No key does, so leave {option} out."
        raise InputError(f"{flag} {key} is not one of the keys that vary among these runs. {hint}")
    return key, text


def _value(sweep: Sweep, flag: str, key: str, text: str) -> str:
    values = {group.settings[key] for group in sweep.groups if key in group.settings}
    exact = {sweep.shown({key: value})[key]: value for value in values} | {value: value for value in values}
    for spelling in _spellings(text):  # As the table rounds it, too.
        if spelling in exact:
            return exact[spelling]
    # A user's class needs no module, which in a script or a notebook has no name that the user would know.
    classes = [value for value in values if key in OPTIONS and value.rpartition(".")[2].lower() == text.lower()]
    if len(classes) == 1:
        return classes[0]
    listed = ", ".join(sorted(classes or values, key=natural_order)) or "none"
    cause = "Several classes answer to" if classes else "No finished run has"
    raise InputError(f"{cause} {flag} {key}={text}. Give one of their values: {listed}.")


def _spellings(text: str) -> list[str]:
    """As typed, and as a config would hold it: ``1e-3`` is ``0.001``, and ``False`` is ``false``."""
    spellings = [text]
    with suppress(ValueError):
        spellings.append(spell(float(text)))
    with suppress(yaml.YAMLError, ValueError):
        spellings.append(spell(yaml.safe_load(text)))
    return spellings


def name_rows(sweep: Sweep, rows: Sequence[Sequence[str]]) -> Sweep:
    """Each row is a name and its ``KEY=VALUE`` arguments. The groups that none selects follow, under their settings."""
    for name, *arguments in rows:
        if not name.strip() or not arguments:
            raise InputError(f"--row {name!r} needs a name and then KEY=VALUE, as in --row LIF neuron=lif.")
    if not rows or not sweep.groups:
        return sweep
    names: dict[Group, str] = {}
    named_keys = set(sweep.all_keys)
    for name, *arguments in rows:
        settings, groups = select(sweep, f"--row {name}", arguments, sweep.all_keys)
        named_keys &= settings.keys()
        for group in groups:
            if names.setdefault(group, name) != name:
                which = label(group.settings, sweep.keys) or "the only group"
                raise InputError(f"--row {names[group]} and --row {name} both select {which}. Give them more keys.")
    names |= {group: label(sweep.shown(group.settings), sweep.keys) for group in sweep.groups if group not in names}

    namesakes = {name: [group for group in names if names[group] == name] for name in names.values()}
    telling = {
        name: [key for key in sweep.keys if len({group.settings.get(key) for group in groups}) > 1]
        for name, groups in namesakes.items()
    }
    groups = []
    for number, (group, name) in enumerate(names.items(), 1):
        detail = label(sweep.shown(group.settings), telling[name])
        groups.append(Group(number, group.runs, name, f"{name} ({detail})" if detail else name))
    shown = {key for keys in telling.values() for key in keys}
    return dataclasses.replace(
        sweep, groups=groups, named_keys=frozenset(named_keys), hidden_keys=frozenset(sweep.keys) - shown
    )


@dataclass(frozen=True)
class Baseline:
    settings: Settings = field(default_factory=dict)
    counterparts: dict[Group, Group] = field(default_factory=dict)
    unmatched: list[Group] = field(default_factory=list)
    """The groups with no counterpart, or with several."""


def find_baseline(sweep: Sweep, arguments: Sequence[str]) -> Baseline:
    """Pair each group with the one that has the ``KEY=VALUE`` arguments and agrees with it on the other keys."""
    if not arguments or not sweep.groups:
        return Baseline()
    fixed, bases = select(sweep, "--baseline", arguments, sweep.keys)
    rest = [key for key in sweep.keys if key not in fixed]
    counterparts, unmatched = {}, []
    for group in (group for group in sweep.groups if group not in bases):
        matches = [base for base in bases if _agree(group.settings, base.settings, rest)]
        if len(matches) == 1:
            counterparts[group] = matches[0]
        else:
            unmatched.append(group)
    return Baseline(fixed, counterparts, unmatched)


def _agree(one: Settings, other: Settings, keys: Sequence[str]) -> bool:
    return all(one[key] == other[key] for key in keys if key in one and key in other)
