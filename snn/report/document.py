"""What a report says, as plain text: its tables, and what could make them mislead. Each format escapes it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from snn.report.columns import SEEDS, Columns, Quantity
from snn.report.groups import CONFIDENCE, Baseline, Estimate, Group, Sweep, estimate, mention, paired_difference
from snn.report.runs import CODE, CONDITIONS, DATA, OF_SPEED, OF_SPIKES, SETUP, Run
from snn.report.settings import OPTIONS, implied, label
from snn.runs.folder import RESULTS

MISSING = "\N{EN DASH}"
_TIMES = "\N{MULTIPLICATION SIGN}"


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


def compose(title: str, sweep: Sweep, baseline: Baseline, columns: Columns, notes: Sequence[str]) -> Document:
    tables = [_results(sweep, columns)] if sweep.groups else []
    if baseline.counterparts:
        tables.append(_differences(sweep, baseline, columns))
    lists = {
        "Best group": list(_best(sweep)),
        "Runs left out": [_left_out(run, sweep) for run in sweep.left_out],
        "Warnings": [*warnings(sweep, baseline, columns), *notes],
        "Other settings that differ": list(other_settings(sweep, columns)),
    }
    return Document(title, _summary(sweep), tables, {heading: items for heading, items in lists.items() if items})


def _summary(sweep: Sweep) -> str:
    runs = sum(len(group.runs) for group in sweep.groups)
    text = f"{_count(runs, 'finished run')} in {_count(len(sweep.groups), 'group')}; {len(sweep.left_out)} left out."
    main = [*OPTIONS, "timesteps", "trainer.epochs"]
    shared = [key for key in main if len({group.settings.get(key) for group in sweep.groups}) == 1]
    common = label(sweep.groups[0].settings, shared) if shared else ""
    return f"{text} In common: {common}." if common else text


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _best(sweep: Sweep) -> Iterator[str]:
    metric = sweep.metrics[0]
    if len(sweep.groups) < 2:
        return
    if not sweep.best:
        yield "None is named: that takes runs of one task on one dataset, with a validation split."
        return
    group, *tied = sweep.best
    scores = [metric.format(fmean(group.values(f"{split}_{metric.name}").values())) for split in ("val", "test")]
    ties = f" It ties with {mention(tied)}." if tied else ""
    which = "" if sweep.named else f" ({label(sweep.shown(group.settings), sweep.keys)})"
    yield (
        f"{group.title}{which} has the "
        f"{'highest' if metric.maximize else 'lowest'} validation {metric.name}, {scores[0]} over "
        f"{_count(len(group.runs), 'seed')}. Its test {metric.name} is {scores[1]}.{ties}"
    )
    yield f"Its {'first ' if group.runs[1:] else ''}run is {group.runs[0].folder}."


def _names(groups: Sequence[Group], sweep: Sweep, columns: Columns) -> list[Column]:
    """The columns that tell the rows apart, but for those that the user has placed."""
    keys = [key for key in sweep.keys if key not in sweep.hidden_keys and not columns.has(key)]
    numbers = Column("Group", [str(group.number) for group in groups], numeric=True)
    first = Column("Method", [group.name for group in groups]) if sweep.named else numbers
    return [first, *(_setting(key, groups, sweep, columns) for key in keys)]


def _setting(key: str, groups: Sequence[Group], sweep: Sweep, columns: Columns) -> Column:
    cells = [sweep.shown(group.settings).get(key, MISSING) for group in groups]
    steps = key == "timesteps" and (columns.chosen or sweep.named)
    if steps:  # One step of integer spikes stands for several binary ones.
        most = [group.settings.get("neuron.max_spikes") for group in groups]
        cells = [f"{cell} {_TIMES} {spikes}" if spikes else cell for cell, spikes in zip(cells, most, strict=True)]
    return Column("T" if steps else key, cells, numeric=steps)


def _results(sweep: Sweep, columns: Columns) -> Table:
    groups, counts = sweep.groups, {len(group.runs) for group in sweep.groups}
    entries = columns.entries if columns.has(SEEDS) or len(counts) == 1 else [SEEDS, *columns.entries]
    table = _names(groups, sweep, columns)
    for entry in entries:
        if isinstance(entry, Quantity):
            cells = [_spread(estimate(group.values(entry.key)), entry, len(group.runs)) for group in groups]
            table.append(Column(entry.heading(), cells, numeric=True))
        elif entry == SEEDS:
            table.append(Column(SEEDS, [str(len(group.runs)) for group in groups], numeric=True))
        else:
            table.append(_setting(entry, groups, sweep, columns))
    if any(group.flags for group in groups):
        table.append(Column("Flags", [group.flags for group in groups]))
    seeds = "n seeds" if SEEDS in entries else _count(min(counts), "seed")
    caption = [f"Mean ± sample standard deviation over {seeds}." if counts != {1} else "Each row is of one seed."]
    for steps in (column for column in table if column.name == "T"):
        integer = any(_TIMES in cell for cell in steps.cells)
        caption.append(f"T is the number of time steps{', times the most spikes in one step' * integer}.")
    caption += [quantity.meaning for quantity in columns.quantities if quantity.meaning]
    if any(MISSING in column.cells for column in table):
        unspiking = any(map(columns.has, OF_SPIKES)) and not all(run.spiking for g in groups for run in g.runs)
        caption.append(f"A dash marks a missing value{', or one that only a spiking network has' * unspiking}.")
    return Table("Results", " ".join(caption) + _also(sweep, columns), table)


def _also(sweep: Sweep, columns: Columns) -> str:
    """A table travels with its caption, and without the warnings."""
    keys = unseen_keys(sweep, columns)
    return f" The rows also differ in {', '.join(keys)}." if keys else ""


def _differences(sweep: Sweep, baseline: Baseline, columns: Columns) -> Table:
    groups, pairs = list(baseline.counterparts), baseline.counterparts.items()
    shared = [len({run.seed for run in group.runs} & {run.seed for run in base.runs}) for group, base in pairs]
    table = [
        *_names(groups, sweep, columns),
        Column("Baseline", [base.full_name or str(base.number) for _, base in pairs], numeric=not sweep.named),
        Column(SEEDS, list(map(str, shared)), numeric=True),
    ]
    for entry in columns.entries:
        if not isinstance(entry, Quantity):
            table += [_setting(entry, groups, sweep, columns)] if entry != SEEDS else []
        elif columns.chosen or entry.key != "energy_without_spikes_pj":
            differences = [paired_difference(group.values(entry.key), base.values(entry.key)) for group, base in pairs]
            cells = [_interval(difference, entry, n) for difference, n in zip(differences, shared, strict=True)]
            table.append(Column(entry.heading("points"), cells, numeric=True))
    fixed = label(sweep.shown(baseline.settings), baseline.settings)
    caption = (
        f"Each group minus its baseline group, which has {fixed}: the mean and "
        f"its {CONFIDENCE:.0%} paired t-interval, over the n seeds that both have. † marks an interval that excludes "
        "zero, with no correction for the number of comparisons. Any other difference may be noise."
    )
    return Table("Differences from the baseline", caption + _also(sweep, columns), table)


def _spread(value: Estimate, quantity: Quantity, n: int) -> str:
    if value.mean is None:
        return MISSING
    spread = "" if value.std is None or (quantity.exact and not value.std) else f" ± {quantity.format(value.std)}"
    return f"{quantity.format(value.mean)}{spread}{'' if value.n == n else f' (n={value.n})'}"


def _interval(value: Estimate, quantity: Quantity, n: int) -> str:
    if value.mean is None:
        return MISSING
    if quantity.exact and not value.std:
        return quantity.format(value.mean, "+")
    ends = ", ".join(quantity.format(end, "+") for end in value.interval or ()) or "no interval"
    mark = "† " if value.excludes_zero else ""
    return f"{mark}{quantity.format(value.mean, '+')} ({ends}{'' if value.n == n else f'; n={value.n}'})"


def _left_out(run: Run, sweep: Sweep) -> str:
    settings = sweep.shown(run.settings) | {"seed": str(run.seed)}
    which = f" ({label(settings, [*sweep.keys, 'seed'])})" if run.settings else ""
    return f"{run.status.capitalize()}: {run.folder}{which}. {run.reason}"


def warnings(sweep: Sweep, baseline: Baseline, columns: Columns) -> list[str]:
    return [
        *_concealed(sweep, columns),
        *_versions(sweep),
        *_mixtures(sweep),
        *_conditions(sweep, columns),
        *_uncounted(sweep),
        *_unmatched(sweep, baseline),
        *_unrecorded(sweep, columns),
    ]


def other_settings(sweep: Sweep, columns: Columns) -> Iterator[str]:
    """Every setting in which two rows differ, and which has no column."""
    hidden = [key for key in sweep.keys if key in sweep.hidden_keys and not columns.has(key)]
    for group in sweep.groups:
        if (values := label(sweep.shown(group.settings), hidden)) and values != group.name:
            yield f"{group.title}: {values}."
    shown = [sweep.shown(group.settings) for group in sweep.groups]
    for option, brought in implied(shown, sweep.keys).items():
        if values := label(brought, (key for key in brought if not columns.has(key))):
            yield f"With {option}: {values}."


def unseen_keys(sweep: Sweep, columns: Columns) -> list[str]:
    """Those in which rows differ though neither a column nor a name says so. An option's own keys go without saying."""
    seen = sweep.named_keys | {key for key in sweep.keys if key not in sweep.hidden_keys}
    return [
        key
        for key in sorted(sweep.all_keys)
        if key not in seen
        and not columns.has(key)
        and len({group.settings.get(key) for group in sweep.groups if key in group.settings or key in sweep.keys}) > 1
    ]


def _concealed(sweep: Sweep, columns: Columns) -> Iterator[str]:
    for key in (key for key in unseen_keys(sweep, columns) if key in sweep.keys):
        values = {group: sweep.shown(group.settings).get(key, "not set") for group in sweep.groups}
        yield f"The rows differ in {key}, which their names do not say: {_by_value(values)}. Add it to --columns."


def _versions(sweep: Sweep) -> Iterator[str]:
    for key, what in ((CODE, "versions of your code"), (DATA, "data under the same name")):
        if key in sweep.keys:
            yield f"Runs made from different {what} are not averaged as seeds: {key} tells them apart."


def _mixtures(sweep: Sweep) -> Iterator[str]:
    for group in sweep.groups:
        for key, name in CONDITIONS.items():
            if len(values := group.conditions(key)) > 1:
                seeds = {v: ", ".join(str(run.seed) for run in group.runs if run.conditions[key] == v) for v in values}
                yield f"{group.title} mixes {name}: {'; '.join(f'{v} (seed {s})' for v, s in seeds.items())}."


def _conditions(sweep: Sweep, columns: Columns) -> Iterator[str]:
    seeds = {group: " ".join(str(run.seed) for run in group.runs) for group in sweep.groups}
    if len(set(seeds.values())) > 1:
        yield f"The rows differ in seeds: {_by_value(seeds)}."
    for key, name in CONDITIONS.items():
        values = {group: " and ".join(group.conditions(key)) for group in sweep.groups}
        asked = [group.settings.get(key) for group in sweep.groups]  # A sweep over precision means it.
        if len(set(zip(asked, values.values(), strict=True))) > len(set(asked)):
            yield f"The rows differ in {name}: {_by_value(values)}."
    timed = columns.has("train_seconds") or columns.has("step_bytes")
    for key, name in (SETUP | (OF_SPEED if timed else {})).items():
        found = {group: {run.setup[key] for run in group.runs if key in run.setup} for group in sweep.groups}
        if len(set().union(*found.values())) > 1:
            values = {group: " and ".join(sorted(each)) for group, each in found.items() if each}
            effect = ", which affects time and memory" if key in OF_SPEED else ""
            yield f"The runs differ in {name}{effect}: {_by_value(values)}."


def _uncounted(sweep: Sweep) -> Iterator[str]:
    for work, groups in _grouped({group: ", ".join(group.uncounted) for group in sweep.groups}).items():
        if work:
            yield (
                f"Both energies of {mention(groups)} are too low, since this work is not counted: {work}. So are the "
                f"counts of operations. cost_left_out in each run's {RESULTS} names the modules."
            )


def _unmatched(sweep: Sweep, baseline: Baseline) -> Iterator[str]:
    if baseline.unmatched:
        rest = ", ".join(key for key in sweep.keys if key not in baseline.settings)
        yield (
            f"Not compared: {mention(baseline.unmatched)}. No baseline group agrees with it on {rest}, or several do. "
            "Give --baseline more keys to choose one."
        )


def _unrecorded(sweep: Sweep, columns: Columns) -> Iterator[str]:
    for quantity in columns.quantities if columns.chosen else ():
        cures = {}
        for group in sweep.groups:
            for run in group.runs:
                if quantity.key in run.scores or (quantity.key in OF_SPIKES and not run.spiking):
                    continue
                if quantity.key.startswith("test_"):
                    cures[group] = "Its task has other metrics: add those to --columns."
                else:
                    cures[group] = quantity.cure if run.trained else "It was converted, and so not trained."
        for cure, groups in _grouped(cures).items():
            yield f"{quantity.words} was not recorded by runs of {mention(groups)}. {cure}"


def _by_value(values: Mapping[Group, str]) -> str:
    return "; ".join(f"{value} ({mention(groups)})" for value, groups in _grouped(values).items())


def _grouped(values: Mapping[Group, str]) -> Mapping[str, Sequence[Group]]:
    groups = defaultdict(list)
    for group, value in values.items():
        groups[value].append(group)
    return groups
