"""Sorting runs into groups that differ only in seed and fold, and choosing groups for ``--row`` and ``--baseline``."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, TypeVar

import yaml
from scipy.special import stdtrit

from snn.config.options import TARGET
from snn.config.schema import Settings, spell
from snn.errors import InputError, suggest
from snn.registry import PARTS
from snn.report.runs import CONDITIONS, FINISHED, FOLDS, SUPERSEDED, Run
from snn.runs.provenance import digest
from snn.tasks.base import LOSS, to_show
from snn.tasks.classification import Classification

CONFIDENCE = 0.95
CODE, DATA = "code_version", "data_version"
OPTIONS = ("data", *(group for group in PARTS if group != "data"))
"""The keys whose value is an option of a config group."""
_WHICH_DATA = ("data", "data.root", "data.dataset", "data.target", DATA)
_SET_FROM_OUTSIDE = {"timesteps": "neuron", "trainer.epochs": "data"}
_DIGITS, _TYPED_DIGITS = 3, 6
_ROUNDING = 1e-6  # of a score that was summed in float32, relative to its size

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def collect(pairs: Iterable[tuple[_Key, _Value]]) -> dict[_Key, list[_Value]]:
    """By key, its different values, in their order."""
    found: dict[_Key, dict[_Value, None]] = defaultdict(dict)
    for key, value in pairs:
        found[key][value] = None
    return {key: list(values) for key, values in found.items()}


class Estimate:
    """A mean with the sample standard deviation and Student's t-interval, which take two values or more.

    Values that are all alike give no interval: accuracies tie by chance, and then say nothing of the noise. For
    differences, ``size`` is that of the scores which they were taken of.
    """

    def __init__(self, values: Collection[float], size: float = 0) -> None:
        self.n, self.mean = len(values), fmean(values) if values else None
        self.std, self.interval = stdev(values) if self.n > 1 else None, None
        if self.mean is not None and self.std and self.std > _ROUNDING * max(size, abs(self.mean)):
            half = float(stdtrit(self.n - 1, (1 + CONFIDENCE) / 2)) * self.std / math.sqrt(self.n)
            self.interval = self.mean - half, self.mean + half


def by_unit(runs: Sequence[Run]) -> list[list[Run]]:
    """What a deviation is taken over: the folds if there are several, each with its seeds, and else the runs."""
    folds: dict[int | None, list[Run]] = defaultdict(list)
    for run in runs:
        folds[run.fold].append(run)
    return list(folds.values()) if len(folds) > 1 else [[run] for run in runs]


@dataclass(eq=False)
class Group:
    runs: list[Run]
    """Finished, and one for each fold and seed."""
    number: int = 0
    """Names it in every table and figure, unless the rows have names."""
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

    @property
    def seeds(self) -> list[str]:
        return [str(seed) for seed in sorted({run.seed or 0 for run in self.runs})]

    @property
    def folds(self) -> list[str]:
        return [str(fold) for fold in sorted({run.fold for run in self.runs if run.fold is not None})]

    @property
    def n(self) -> int:
        return len(by_unit(self.runs))

    @property
    def unit(self) -> str:
        return "fold" if self.folds[1:] else "seed"

    @property
    def missing(self) -> dict[int, list[str]]:
        """The folds that lack a run, with the seeds that they lack."""
        there = {(run.fold, str(run.seed)) for run in self.runs}
        folds, seeds = range(int(self.settings[FOLDS]) if self.folds else 0), self.seeds
        return collect((fold, seed) for fold in folds for seed in seeds if (fold, seed) not in there)

    @property
    def outdated(self) -> bool:
        return any(run.outdated for run in self.runs)

    def values(self, key: str) -> list[float]:
        units = by_unit([run for run in self.runs if key in run.scores])
        return [fmean(run.scores[key] for run in unit) for unit in units]

    def shared(self, base: "Group") -> int:
        """The ``n`` of the runs that both have."""
        theirs = {run.draw for run in base.runs}
        return len(by_unit([run for run in self.runs if run.draw in theirs]))

    def minus(self, base: "Group", key: str) -> Estimate:
        """The runs pair by fold and seed."""
        theirs = {run.draw: run.scores[key] for run in base.runs if key in run.scores}
        units = by_unit([run for run in self.runs if key in run.scores and run.draw in theirs])
        differences = [fmean(run.scores[key] - theirs[run.draw] for run in unit) for unit in units]
        return Estimate(differences, max(map(abs, theirs.values()), default=0))

    def conditions(self, key: str) -> list[str]:
        return sorted({run.conditions[key] for run in self.runs})

    @property
    def uncounted(self) -> list[str]:
        """The kinds of work that could not be counted in its runs, such as ``TorchScript``."""
        return sorted({work for run in self.runs for works in run.cost_left_out.values() for work in works})

    @property
    def flags(self) -> str:
        mixed = [f"mixed {name}" for key, name in CONDITIONS.items() if len(self.conditions(key)) > 1]
        others = {
            "stopped early": any(run.stopped_early for run in self.runs),
            "missing folds": self.missing,
            "old code or data": self.outdated,
        }
        return ", ".join([*mixed, *(flag for flag, raised in others.items() if raised)])


class Sweep:
    """Runs in their groups. Each of ``rows`` is a name and its ``KEY=VALUE`` arguments, which ``baseline`` has too."""

    def __init__(self, runs: Sequence[Run], rows: Sequence[Sequence[str]], baseline: Sequence[str]) -> None:
        _add_defaults(runs)
        current = [run for run in runs if run.status != SUPERSEDED]
        _add_versions(current)
        # The runs left out count here, or a sweep in which only one value has finished would not say which.
        self.keys = _varying_keys([run.settings for run in current if run.settings])
        self._short = short_spellings([run.settings for run in runs])
        self.groups = sorted(_group(runs), key=lambda g: [_natural(g.settings.get(key, "")) for key in self.keys])
        self.left_out = [run for run in runs if run.status != FINISHED]
        self.all_keys = list(dict.fromkeys([*self.keys, *(key for group in self.groups for key in group.settings)]))

        self.telling_keys = self.keys  # Those that need a column to tell the rows apart.
        self.named_keys: set[str] = set()  # Those by which the user chose every row's name.
        for name, *arguments in rows:
            if not name.strip() or not arguments:
                raise InputError(f"--row {name!r} needs a name and then KEY=VALUE, as in --row LIF neuron=lif.")
        self.named = bool(rows and self.groups)
        if self.named:
            self._name_rows(rows)
        for number, group in enumerate(self.groups, 1):
            group.number = number

        self.runs = [run for group in self.groups for run in group.runs]
        recorded = [metric for run in self.runs for metric in run.metrics] or Classification.metrics[:1]
        self.metrics = tuple({metric.name: metric for metric in recorded}.values())
        # What picked every run's epoch ranks the groups, by its mean on the validation split and never by the test's.
        keys = {run.settings.get("trainer.select") for run in self.runs}
        # Where a class is rare, accuracy would name a group that ignores it.
        fair = [m for m in recorded if m.name == "balanced_accuracy" and m.shown]
        fair = fair if fair and all(fair[0] in run.metrics for run in self.runs) else []
        self.selected = [*(m for m in (*self.metrics, LOSS) if keys == {f"val_{m.name}"}), *fair, *self.metrics][0]
        self.shown_metrics = to_show(recorded, self.selected)
        scores = {group: group.values(f"val_{self.selected.name}") for group in self.groups}
        self.merits = {group: self.selected.merit(fmean(values)) for group, values in scores.items() if values}
        comparable = len({(run.metrics[0], *map(run.settings.get, _WHICH_DATA)) for run in self.runs}) == 1
        # A group may lack just the hard folds, or owe its score to a fault that has been mended.
        rivals = {g: merit for g, merit in self.merits.items() if not (g.missing or g.outdated)} or self.merits
        top = max(rivals.values(), default=0)
        self.best = [g for g, merit in rivals.items() if comparable and math.isclose(merit, top, rel_tol=1e-12)]

        self.baseline: Settings = {}
        self.counterparts: dict[Group, Group] = {}
        self.unmatched: list[Group] = []  # The groups with no counterpart, or with several.
        if baseline and self.groups:
            self._pair(baseline)

    @property
    def units(self) -> str:
        """What its deviations are taken over."""
        return " or ".join(sorted({f"{group.unit}s" for group in self.groups})) or "seeds"

    def shown(self, settings: Settings) -> Settings:
        """``settings`` with long numbers rounded, for people."""
        return {key: self._short[key][value] for key, value in settings.items()}

    def label(self, settings: Settings, keys: Iterable[str]) -> str:
        return label(self.shown(settings), keys)

    def _name_rows(self, rows: Sequence[Sequence[str]]) -> None:
        """The groups that no row selects follow the others, under their settings."""
        names: dict[Group, str] = {}
        self.named_keys = set(self.all_keys)
        for name, *arguments in rows:
            settings, groups = self._select(f"--row {name}", arguments, self.all_keys)
            self.named_keys &= settings.keys()
            for group in groups:
                if names.setdefault(group, name) != name:
                    which = label(group.settings, self.keys) or "the only group"
                    raise InputError(f"--row {names[group]} and --row {name} both select {which}. Give them more keys.")
        names |= {group: self.label(group.settings, self.keys) for group in self.groups if group not in names}
        telling = []
        for name, namesakes in collect((name, group) for group, name in names.items()).items():
            keys = [key for key in self.keys if len({group.settings.get(key) for group in namesakes}) > 1]
            telling += keys
            for group in namesakes:
                detail = self.label(group.settings, keys)
                group.name, group.full_name = name, f"{name} ({detail})" if detail else name
        self.groups, self.telling_keys = list(names), [key for key in self.keys if key in telling]

    def _pair(self, arguments: Sequence[str]) -> None:
        """Pair each group with the one that has the arguments' values, and agrees with it on the other keys."""
        self.baseline, bases = self._select("--baseline", arguments, self.keys)
        for group in (group for group in self.groups if group not in bases):
            rest = {key: group.settings[key] for key in self.keys if key in group.settings.keys() - self.baseline}
            matches = [base for base in bases if rest.items() <= (rest | base.settings).items()]
            if len(matches) == 1:
                self.counterparts[group] = matches[0]
            else:
                self.unmatched.append(group)

    def _select(self, flag: str, arguments: Sequence[str], keys: Collection[str]) -> tuple[Settings, list[Group]]:
        """The settings that the arguments name, and the groups that have them all. ``keys`` are those allowed."""
        fixed: Settings = {}
        option = flag.split()[0]
        for argument in arguments:
            key, equals, text = argument.partition("=")
            if not equals:
                raise InputError(f"{flag} {argument} is not KEY=VALUE. Put the folders before {option}.")
            plain = key.lstrip("+").removesuffix(".name").removesuffix(f".{TARGET}")
            key = plain if plain in keys else key
            if key not in keys:
                hint = suggest(key, keys, list_all=False) or suggest(key, self.keys) or f"Leave {option} out."
                raise InputError(f"{flag} {key} is not one of the keys that vary among these runs. {hint}")
            value = self._value(flag, key, text)
            if fixed.setdefault(key, value) != value:
                raise InputError(f"{flag} gives {key} two values, {fixed[key]} and {value}. Give one.")
        groups = [group for group in self.groups if fixed.items() <= group.settings.items()]
        if not groups:
            raise InputError(f"No finished run has all of {flag} {label(fixed, fixed)}. Give the values of one group.")
        return fixed, groups

    def _value(self, flag: str, key: str, text: str) -> str:
        values = {group.settings[key] for group in self.groups if key in group.settings}
        exact = {self._short[key][value]: value for value in values} | {value: value for value in values}
        spellings = [text]  # And as a config would hold it: 1e-3 is 0.001, and False is false.
        for read in (float, yaml.safe_load):
            with suppress(yaml.YAMLError, ValueError):
                spellings.append(spell(read(text)))
        if found := [exact[spelling] for spelling in spellings if spelling in exact]:
            return found[0]
        # A user's class needs no module, which in a script or a notebook has no name that the user would know.
        classes = [value for value in values if key in OPTIONS and value.rpartition(".")[2].lower() == text.lower()]
        if len(classes) == 1:
            return classes[0]
        listed = ", ".join(sorted(classes or values, key=_natural)) or "none"
        cause = "Several classes answer to" if classes else "No finished run has"
        raise InputError(f"{cause} {flag} {key}={text}. Give one of their values: {listed}.")


def _group(runs: Sequence[Run]) -> list[Group]:
    """A seed counts once in a fold: a later run of it is marked as repeated."""
    cells: dict[frozenset[tuple[str, str]], dict[object, Run]] = defaultdict(dict)
    for run in (run for run in runs if run.status == FINISHED):
        if (first := cells[frozenset(run.settings.items())].setdefault(run.draw, run)) is not run:
            run.status = "repeated"
            run.reason = f"It has the settings and the seed of {first.folder}, which counts in its place."
    groups = [Group(sorted(cell.values(), key=lambda run: (run.fold or 0, run.seed or 0))) for cell in cells.values()]
    for group in groups:  # Folds differ in size, and together they are the test set.
        sizes = collect((run.fold, run.conditions["test_samples"]) for run in group.runs).values()
        if len(sizes) > 1 and all(len(size) == 1 and size[0].isdecimal() for size in sizes):
            for run in group.runs:
                run.conditions["test_samples"] = str(sum(int(size) for (size,) in sizes))
    return groups


def _add_defaults(runs: Sequence[Run]) -> None:
    """Complete a config that lacks the defaults of a user's part with those on which the other runs agree."""
    for target in dict.fromkeys(target for run in runs for target in run.provenance.defaults):
        records = (run.provenance.defaults.get(target, {}) for run in runs)
        defaults = collect((key, spell(value)) for record in records for key, value in record.items())
        for run in (run for run in runs if target in run.settings.values()):
            run.settings |= {key: seen[0] for key, seen in defaults.items() if not seen[1:] and key not in run.settings}


def _add_versions(runs: Sequence[Run]) -> None:
    """Add a setting for the version of each module or dataset that occurs in several."""
    # An old run has only its files' checksums. A newer one with the same files says what its parts use of them.
    logic = {_files(run): run.provenance.versions() for run in runs if run.provenance.logic}
    code: list[dict[Any, str]] = [logic.get(_files(run)) or run.provenance.versions() for run in runs]
    for key, records in ((CODE, code), (DATA, [run.provenance.data for run in runs])):
        versions = collect(pair for record in records for pair in record.items())
        for run, record in zip(runs, records, strict=True):
            if checksums := [record[name] for name in sorted(record) if len(versions[name]) > 1]:
                run.settings[key] = digest(checksums)


def _files(run: Run) -> object:
    return frozenset(run.provenance.code.items()), frozenset(run.provenance.defaults)


def _varying_keys(runs: Sequence[Settings]) -> list[str]:
    """The keys that tell the runs apart. One that changes only along with its group's option is not among them."""
    keys = []
    for key in dict.fromkeys([*OPTIONS, *(key for settings in runs for key in settings)]):
        owner = _owner(key)
        by_option = collect((settings.get(owner), settings.get(key)) for settings in runs)
        if any(len(values) > 1 for values in by_option.values()):
            keys.append(key)
    return keys


def implied(runs: Sequence[Settings], keys: Sequence[str]) -> dict[str, Settings]:
    """By option, the values that have no column and that another option changes or lacks, as SGD has a momentum."""
    brought: dict[str, Settings] = defaultdict(dict)
    for key in dict.fromkeys(key for settings in runs for key in settings if key not in keys):
        owner = _owner(key)
        values = {f"{owner}={settings.get(owner, 'none')}": settings[key] for settings in runs if key in settings}
        if len({settings.get(key) for settings in runs}) > 1:
            for option, value in values.items():
                brought[option][key] = value
    return brought


def _owner(key: str) -> str:
    """The config group whose option gives the key its value, or nothing."""
    return _SET_FROM_OUTSIDE.get(key, key.partition(".")[0] if "." in key else "")


def short_spellings(runs: Sequence[Settings]) -> dict[str, dict[str, str]]:
    """By key, its long numbers with the fewest digits, from three on, that keep all of its values apart."""
    spellings = {}
    for key, values in collect(pair for settings in runs for pair in settings.items()).items():
        for digits in range(_DIGITS, 18):
            spellings[key] = {value: _rounded(value, digits) for value in values}
            if len(set(spellings[key].values())) == len(values):
                break
    return spellings


def _rounded(value: str, digits: int) -> str:
    """What a person has typed, such as 0.9995, stays as it is."""
    if value.startswith("[") and value.endswith("]"):
        return f"[{','.join(_rounded(item, digits) for item in value[1:-1].split(','))}]"
    number = re.fullmatch(r"-?(\d+)\.(\d+)(e[-+]\d+)?", value)
    if number is None or len((number[1] + number[2]).lstrip("0")) <= _TYPED_DIGITS:
        return value
    return spell(float(f"{float(value):.{digits}g}"))


def label(settings: Settings, keys: Iterable[str]) -> str:
    return ", ".join(f"{key}={settings[key]}" for key in keys if key in settings)


def mention(groups: Sequence[Group]) -> str:
    """Within a sentence."""
    if groups[0].name:
        return ", ".join(group.full_name for group in groups)
    return f"group {', '.join(str(group.number) for group in groups)}"


def _natural(value: str) -> tuple[float, str]:
    """Numbers by size, and then text."""
    try:
        number = float(value)
    except ValueError:
        return math.inf, value
    return number if math.isfinite(number) else math.inf, value
