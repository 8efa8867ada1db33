"""What a report says, as plain text. Each format escapes it and lays it out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from snn.analysis.cost import energy_unit
from snn.report.baseline import Baseline
from snn.report.groups import Group, Sweep
from snn.report.runs import CONDITIONS, Run
from snn.report.settings import OPTIONS, implied, label
from snn.report.statistics import CONFIDENCE, Estimate, estimate, paired_difference
from snn.report.versions import CODE, DATA
from snn.runs.folder import RESULTS

MISSING = "\N{EN DASH}"


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[str]
    numeric: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    columns: list[Column]


@dataclass(frozen=True)
class Document:
    title: str
    summary: str
    tables: list[Table]
    lists: dict[str, list[str]]
    """Items by heading."""


@dataclass(frozen=True)
class _Quantity:
    key: str
    heading: str
    factor: float
    digits: str

    def format(self, value: float, sign: str = "") -> str:
        return f"{value * self.factor:{sign}{self.digits}}"


def compose(title: str, sweep: Sweep, baseline: Baseline, notes: Sequence[str]) -> Document:
    tables = [_results(sweep)] if sweep.groups else []
    if baseline.counterparts:
        tables.append(_differences(sweep, baseline))
    lists = {
        "Best group": list(_best(sweep)),
        "Runs left out": [_left_out(run, sweep) for run in sweep.left_out],
        "Warnings": [*_versions(sweep), *_mixtures(sweep), *_uncounted(sweep), *_unfair(sweep, baseline), *notes],
        "What the options bring": [
            f"With {option}: {label(values, values)}."
            for option, values in implied([sweep.shown(group.settings) for group in sweep.groups], sweep.keys).items()
        ],
    }
    return Document(title, _summary(sweep), tables, {heading: items for heading, items in lists.items() if items})


def energy_scale(sweep: Sweep) -> tuple[str, float]:
    """The largest unit in which every energy is 0.1 or more, and the factor from picojoules."""
    least = min((value for group in sweep.groups for value in group.values("energy_pj").values() if value), default=1e6)
    unit, picojoules = energy_unit(10 * least)
    return unit, 1 / picojoules


def _summary(sweep: Sweep) -> str:
    runs = sum(len(group.runs) for group in sweep.groups)
    text = f"{_count(runs, 'finished run')} in {_count(len(sweep.groups), 'group')}; {len(sweep.left_out)} left out."
    main = [*OPTIONS, "timesteps", "trainer.epochs"]
    shared = [key for key in main if len({group.settings.get(key) for group in sweep.groups} - {None}) == 1]
    return f"{text} In common: {label(sweep.groups[0].settings, shared)}." if shared else text


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _quantities(sweep: Sweep, percent: str) -> list[_Quantity]:
    """Those that both tables show."""
    unit, factor = energy_scale(sweep)
    scores = []
    for metric in sweep.metrics:
        for split, word in (("test", "Test"), ("val", "Val.")):
            key, heading = f"{split}_{metric.name}", f"{word} {metric.name}"
            scores.append(
                _Quantity(key, f"{heading} ({percent})", 100, ".2f")
                if metric.fraction
                else _Quantity(key, heading, 1, "#.4g")
            )
    rate = _Quantity("firing_rate", f"Firing rate ({percent})", 100, ".2f")
    resources = [_Quantity("train_seconds", "Time (s)", 1, ".1f"), _Quantity("step_bytes", "Memory (MB)", 1e-6, ".1f")]
    energy = _Quantity("energy_pj", f"Energy ({unit})", factor, ".3f")
    return [*scores, *(resources if sweep.shows_resources else []), rate, energy]


def _best(sweep: Sweep) -> Iterator[str]:
    metric = sweep.metrics[0]
    if len(sweep.groups) < 2:
        return
    if not sweep.best:
        yield "None is named: that takes runs of one task on one dataset, with a validation split."
        return
    group, *tied = sweep.best
    scores = [metric.format(fmean(group.values(f"{split}_{metric.name}").values())) for split in ("val", "test")]
    ties = f" It ties with group {', '.join(str(other.number) for other in tied)}." if tied else ""
    yield (
        f"Group {group.number} ({label(sweep.shown(group.settings), sweep.keys)}) has the "
        f"{'highest' if metric.maximize else 'lowest'} validation {metric.name}, {scores[0]} over "
        f"{_count(len(group.runs), 'seed')}. Its test {metric.name} is {scores[1]}.{ties}"
    )
    yield f"Its {'first ' if group.runs[1:] else ''}run is {group.runs[0].folder}."


def _names(groups: Sequence[Group], sweep: Sweep) -> list[Column]:
    shown = [sweep.shown(group.settings) for group in groups]
    settings = [Column(key, [values.get(key, MISSING) for values in shown]) for key in sweep.keys]
    return [Column("Group", [str(group.number) for group in groups], numeric=True), *settings]


def _results(sweep: Sweep) -> Table:
    groups, (unit, factor) = sweep.groups, energy_scale(sweep)
    columns = [*_names(groups, sweep), Column("n", [str(len(group.runs)) for group in groups], numeric=True)]
    for quantity in [
        *_quantities(sweep, "%"),
        _Quantity("energy_without_spikes_pj", f"Non-spiking ({unit})", factor, ".3f"),
    ]:
        cells = [_spread(estimate(group.values(quantity.key)), quantity, len(group.runs)) for group in groups]
        columns.append(Column(quantity.heading, cells, numeric=True))
    if any(group.flags for group in groups):
        columns.append(Column("Flags", [group.flags for group in groups]))
    caption = (
        "Mean ± sample standard deviation over n seeds. Energy is an estimate for one sample, "
        "beside that of the same network with no spikes. A dash marks a missing value."
    )
    if sweep.shows_resources:
        caption += " Time is that of all training steps, and memory the tensors that one adds at its peak."
    return Table("Results", caption, columns)


def _differences(sweep: Sweep, baseline: Baseline) -> Table:
    pairs = baseline.counterparts.items()
    shared = [len({run.seed for run in group.runs} & {run.seed for run in base.runs}) for group, base in pairs]
    columns = [
        *_names(list(baseline.counterparts), sweep),
        Column("Baseline", [str(base.number) for _, base in pairs], numeric=True),
        Column("n", list(map(str, shared)), numeric=True),
    ]
    for quantity in _quantities(sweep, "points"):
        differences = [
            paired_difference(group.values(quantity.key), base.values(quantity.key)) for group, base in pairs
        ]
        cells = [_interval(difference, quantity, n) for difference, n in zip(differences, shared, strict=True)]
        columns.append(Column(quantity.heading, cells, numeric=True))
    fixed = label(sweep.shown(baseline.settings), baseline.settings)
    caption = (
        f"Each group minus its baseline group, which has {fixed}: the mean and "
        f"its {CONFIDENCE:.0%} paired t-interval, over the n seeds that both have. † marks an interval that excludes "
        "zero, with no correction for the number of comparisons. Any other difference may be noise."
    )
    return Table("Differences from the baseline", caption, columns)


def _spread(value: Estimate, quantity: _Quantity, n: int) -> str:
    if value.mean is None:
        return MISSING
    spread = "" if value.std is None else f" ± {quantity.format(value.std)}"
    return f"{quantity.format(value.mean)}{spread}{'' if value.n == n else f' (n={value.n})'}"


def _interval(value: Estimate, quantity: _Quantity, n: int) -> str:
    if value.mean is None:
        return MISSING
    ends = ", ".join(quantity.format(end, "+") for end in value.interval or ()) or "no interval"
    mark = "† " if value.excludes_zero else ""
    return f"{mark}{quantity.format(value.mean, '+')} ({ends}{'' if value.n == n else f'; n={value.n}'})"


def _left_out(run: Run, sweep: Sweep) -> str:
    settings = sweep.shown(run.settings) | {"seed": str(run.seed)}
    which = f" ({label(settings, [*sweep.keys, 'seed'])})" if run.settings else ""
    return f"{run.status.capitalize()}: {run.folder}{which}. {run.reason}"


def _versions(sweep: Sweep) -> Iterator[str]:
    for key, what in ((CODE, "versions of your code"), (DATA, "data under the same name")):
        if key in sweep.keys:
            yield f"Runs made from different {what} are not averaged as seeds: {key} tells them apart."


def _mixtures(sweep: Sweep) -> Iterator[str]:
    for group in sweep.groups:
        for key, name in CONDITIONS.items():
            if len(values := group.conditions(key)) > 1:
                seeds = {v: ", ".join(str(run.seed) for run in group.runs if run.conditions[key] == v) for v in values}
                yield f"Group {group.number} mixes {name}: {'; '.join(f'{v} (seed {s})' for v, s in seeds.items())}."


def _uncounted(sweep: Sweep) -> Iterator[str]:
    numbers = defaultdict(list)
    for group in sweep.groups:
        if group.uncounted:
            numbers[", ".join(group.uncounted)].append(str(group.number))
    for work, groups in numbers.items():
        yield (
            f"Both energies of group {', '.join(groups)} are too low, since this work is not counted: {work}. "
            f"cost_left_out in each run's {RESULTS} names the modules."
        )


def _unfair(sweep: Sweep, baseline: Baseline) -> Iterator[str]:
    for group, base in baseline.counterparts.items():
        for key, name in CONDITIONS.items():
            ours, theirs = group.conditions(key), base.conditions(key)
            meant = group.settings.get(key) != base.settings.get(key)
            if len(ours) == len(theirs) == 1 and ours != theirs and not meant:  # A mixture has its own warning.
                yield f"Group {group.number} and its baseline have different {name}: {ours[0]} and {theirs[0]}."
    if baseline.unmatched:
        numbers = ", ".join(str(group.number) for group in baseline.unmatched)
        rest = ", ".join(key for key in sweep.keys if key not in baseline.settings)
        yield (
            f"Not compared: group {numbers}. No baseline group agrees with it on {rest}, or several do. "
            "Give --baseline more keys to choose one."
        )
