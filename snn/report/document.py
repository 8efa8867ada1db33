"""What a report says, as plain text: its tables, and what could make them mislead. Each format escapes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from snn.config.follow import usual_values
from snn.config.schema import read_settings
from snn.report.columns import SEEDS, Columns, Quantity
from snn.report.groups import CODE, CONFIDENCE, DATA, OPTIONS, Estimate, Group, Sweep, collect, implied, label, mention
from snn.report.runs import CONDITIONS, FOLD, OF_COST, OF_SPEED, OF_SPIKES, RESOURCES, SETUP, Run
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


def compose(title: str, sweep: Sweep, columns: Columns, notes: Sequence[str]) -> Document:
    summary = f"{_count(len(sweep.runs), 'finished run')} in {_count(len(sweep.groups), 'group')}; "
    summary += f"{len(sweep.left_out)} left out."
    if common := sweep.groups and _in_common(sweep.groups):
        summary += f" In common: {common}."

    # A table travels with its caption, and without the warnings.
    unseen = _unseen_keys(sweep, columns)
    also = f" The rows also differ in {', '.join(unseen)}." if unseen else ""
    tables = [_results(sweep, columns, also)] if sweep.groups else []
    tables += [_differences(sweep, columns, also)] if sweep.counterparts else []
    lists = {
        "Best group": list(_best(sweep)) if len(sweep.groups) > 1 else [],
        "Runs left out": [_left_out(run, sweep) for run in sweep.left_out],
        "Warnings": [*_unfair(sweep, columns, unseen), *_incomplete(sweep, columns), *notes],
        "Other settings that differ": list(_other_settings(sweep, columns)),
    }
    return Document(title, summary, tables, {heading: items for heading, items in lists.items() if items})


def _in_common(groups: Sequence[Group]) -> str:
    """What a command must give to repeat the runs: the options, and each value that those would not bring."""
    each = [g.settings | ({FOLD: ",".join(g.folds)} if g.folds else {}) | {"seed": ",".join(g.seeds)} for g in groups]
    options = {frozenset((key, settings[key]) for key in OPTIONS if key in settings) for settings in each}
    usual = [read_settings(usual_values(dict(chosen))) for chosen in options]
    unusual = (key for key, value in each[0].items() if any(settings.get(key) != value for settings in usual))
    keys = dict.fromkeys([*OPTIONS, "timesteps", "trainer.epochs", *unusual])
    return label(each[0], (key for key in keys if len({settings.get(key) for settings in each}) == 1))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _best(sweep: Sweep) -> Iterator[str]:
    metric = sweep.selected
    if not sweep.best:
        yield "None is named: that takes runs of one task on one dataset, with a validation split."
        return
    group, *tied = sweep.best
    values = (group.values(f"{split}_{metric.name}") for split in ("val", "test"))
    scores = [metric.format(fmean(each)) if each else "undefined" for each in values]
    ties = f" It ties with {mention(tied)}." if tied else ""
    which = "" if sweep.named else f" ({sweep.label(group.settings, sweep.keys)})"
    yield (
        f"{group.title}{which} has the "
        f"{'highest' if metric.maximize else 'lowest'} validation {metric.words}, {scores[0]} over "
        f"{_count(group.n, group.unit)}. Its test {metric.words} is {scores[1]}.{ties}"
    )
    yield f"Its {'first ' if group.runs[1:] else ''}run is {group.runs[0].folder}."


def _names(groups: Sequence[Group], sweep: Sweep, columns: Columns) -> list[Column]:
    """The columns that tell the rows apart, but for those that the user has placed."""
    keys = [key for key in sweep.telling_keys if key not in columns.keys]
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


def _results(sweep: Sweep, columns: Columns, also: str) -> Table:
    groups, counts = sweep.groups, {group.n for group in sweep.groups}
    keys = columns.keys if SEEDS in columns.keys or len(counts) == 1 else [SEEDS, *columns.keys]
    table = _names(groups, sweep, columns)
    for key in keys:
        if quantity := columns.quantities.get(key):
            table.append(Column(quantity.heading(), [_spread(group, quantity) for group in groups], numeric=True))
        elif key == SEEDS:
            table.append(Column(SEEDS, [str(group.n) for group in groups], numeric=True))
        else:
            table.append(_setting(key, groups, sweep, columns))
    if any(group.flags for group in groups):
        table.append(Column("Flags", [group.flags for group in groups]))
    over = f"{SEEDS if SEEDS in keys else min(counts)} {sweep.units}"
    caption = [f"Mean ± sample standard deviation over {over}." if counts != {1} else "Each row is of one seed."]
    if several := {len(group.seeds) for group in groups if group.folds[1:]} - {1}:
        caption.append(f"A fold's value is the mean of its {' or '.join(map(str, sorted(several)))} seeds.")
    for steps in (column for column in table if column.name == "T"):
        integer = any(_TIMES in cell for cell in steps.cells)
        caption.append(f"T is the number of time steps{', times the most spikes in one step' * integer}.")
    caption += [quantity.meaning for quantity in columns.quantities.values() if quantity.meaning]
    if any(MISSING in column.cells for column in table):
        unspiking = any(key in keys for key in OF_SPIKES) and not all(run.spiking for run in sweep.runs)
        caption.append(f"A dash marks a missing value{', or one that only a spiking network has' * unspiking}.")
    return Table("Results", " ".join(caption) + also, table)


def _differences(sweep: Sweep, columns: Columns, also: str) -> Table:
    groups, pairs = list(sweep.counterparts), sweep.counterparts.items()
    table = [
        *_names(groups, sweep, columns),
        Column("Baseline", [base.full_name or str(base.number) for _, base in pairs], numeric=not sweep.named),
        Column(SEEDS, [str(group.shared(base)) for group, base in pairs], numeric=True),
    ]
    for key in columns.keys:
        if key not in columns.quantities:
            table += [_setting(key, groups, sweep, columns)] if key != SEEDS else []
        elif columns.chosen or key != "energy_without_spikes_pj":
            cells = [_interval(group, base, columns.quantities[key]) for group, base in pairs]
            table.append(Column(columns.quantities[key].heading("points"), cells, numeric=True))
    fixed = sweep.label(sweep.baseline, sweep.baseline)
    caption = (
        f"Each group minus its baseline group, which has {fixed}: the mean and "
        f"its {CONFIDENCE:.0%} paired t-interval, over the n {sweep.units} that both have. † marks an interval that "
        "excludes zero, with no correction for the number of comparisons. Any other difference may be noise."
    )
    if any(group.folds[1:] and group.seeds[1:] for group in groups):
        caption += " Runs pair by fold and seed, and a fold's difference is the mean over its seeds."
    return Table("Differences from the baseline", caption + also, table)


def _spread(group: Group, quantity: Quantity) -> str:
    value = Estimate(group.values(quantity.key))
    if value.mean is None:
        return MISSING
    spread = "" if value.std is None or (quantity.exact and not value.std) else f" ± {quantity.format(value.std)}"
    return f"{quantity.format(value.mean)}{spread}{'' if value.n == group.n else f' (n={value.n})'}"


def _interval(group: Group, base: Group, quantity: Quantity) -> str:
    value = group.minus(base, quantity.key)
    if value.mean is None:
        return MISSING
    if quantity.exact and not value.interval:
        return quantity.format(value.mean, "+")
    low, high = value.interval or (0, 0)
    ends = [quantity.format(end, "+") for end in value.interval or ()]
    if len(set(ends)) == 1:  # It would seem to have no width.
        ends = [f"{end * quantity.factor:+.7g}" for end in (low, high)]
    n = "" if value.n == group.shared(base) else f"; n={value.n}"
    return f"{'† ' * (low > 0 or high < 0)}{quantity.format(value.mean, '+')} ({', '.join(ends) or 'no interval'}{n})"


def _left_out(run: Run, sweep: Sweep) -> str:
    settings = sweep.shown(run.settings) | {"seed": str(run.seed)} | ({} if run.fold is None else {FOLD: str(run.fold)})
    which = f" ({label(settings, [*sweep.keys, FOLD, 'seed'])})" if run.settings else ""
    return f"{run.status.capitalize()}: {run.folder}{which}. {run.reason}"


def _other_settings(sweep: Sweep, columns: Columns) -> Iterator[str]:
    """Every setting in which two rows differ, and which has no column."""
    hidden = [key for key in sweep.keys if key not in (*sweep.telling_keys, *columns.keys)]
    for group in sweep.groups:
        if (values := sweep.label(group.settings, hidden)) and values != group.name:
            yield f"{group.title}: {values}."
    shown = [sweep.shown(group.settings) for group in sweep.groups]
    for option, brought in implied(shown, [*sweep.keys, *columns.keys]).items():
        yield f"With {option}: {label(brought, brought)}."


def _unseen_keys(sweep: Sweep, columns: Columns) -> list[str]:
    """Those in which rows differ though neither a column nor a name says so. An option's own keys go without saying."""
    return [
        key
        for key in sorted({*sweep.all_keys} - {*sweep.named_keys, *sweep.telling_keys, *columns.keys})
        if len({group.settings.get(key) for group in sweep.groups if key in group.settings or key in sweep.keys}) > 1
    ]


def _unfair(sweep: Sweep, columns: Columns, unseen: Sequence[str]) -> Iterator[str]:
    """Warnings of what differs among the runs, and does not show in the tables."""
    groups = sweep.groups
    for key in (key for key in unseen if key in sweep.keys):
        values = {group: sweep.shown(group.settings).get(key, "not set") for group in groups}
        yield f"The rows differ in {key}, which their names do not say: {_by_value(values)}. Add it to --columns."
    for key, what in (
        (CODE, "versions of your code, a teacher or initial weights"),
        (DATA, "data under the same name"),
    ):
        if key in sweep.keys:
            yield f"Runs made from different {what} are not averaged as seeds: {key} tells them apart."
    for group in groups:
        for key, name in CONDITIONS.items():
            if len(seeds := collect((run.conditions[key], str(run.seed)) for run in group.runs)) > 1:
                mixture = "; ".join(f"{value} (seed {', '.join(seeds[value])})" for value in sorted(seeds))
                yield f"{group.title} mixes {name}: {mixture}."
    values = {group: " ".join(group.seeds) for group in groups}
    if len(set(values.values())) > 1:
        yield f"The rows differ in seeds: {_by_value(values)}."
    for key, name in CONDITIONS.items():
        values = {group: " and ".join(group.conditions(key)) for group in groups}
        by_request = collect((group.settings.get(key), values[group]) for group in groups)
        if any(len(used) > 1 for used in by_request.values()):  # A sweep over precision means to differ in it.
            yield f"The rows differ in {name}: {_by_value(values)}."
    timed = any(key in columns.keys for key in RESOURCES)
    for key, name in (SETUP | (OF_SPEED if timed else {})).items():
        found = collect((group, run.setup[key]) for group in groups for run in group.runs if key in run.setup)
        if len(set().union(*found.values())) > 1:
            values = {group: " and ".join(sorted(each)) for group, each in found.items()}
            effect = ", which affects time and memory" if key in OF_SPEED else ""
            yield f"The runs differ in {name}{effect}: {_by_value(values)}."


def _incomplete(sweep: Sweep, columns: Columns) -> Iterator[str]:
    """Warnings of what the tables and figures lack."""
    for work, groups in collect((", ".join(g.uncounted), g) for g in sweep.groups if g.uncounted).items():
        yield (
            f"Runs of {mention(groups)} have no energies or counts of operations, since this work was not counted: "
            f"{work}. cost_left_out in each run's {RESULTS} names the modules."
        )
    for group in (group for group in sweep.groups if group.missing):
        lacks = {fold: f" (seed {' '.join(seeds)})" * (seeds != group.seeds) for fold, seeds in group.missing.items()}
        folds = ", ".join(f"{fold}{seeds}" for fold, seeds in lacks.items())
        yield f"{group.title} has no finished run of fold {folds}, so its mean is not that of the cross-validation."
    if sweep.unmatched:
        rest = ", ".join(key for key in sweep.keys if key not in sweep.baseline)
        yield (
            f"Not compared: {mention(sweep.unmatched)}. No baseline group agrees with it on {rest}, or several do. "
            "Give --baseline more keys to choose one."
        )
    for quantity in columns.quantities.values() if columns.chosen else ():
        cures = ((_cure(run, quantity), group) for group in sweep.groups for run in group.runs)
        for cure, groups in collect(pair for pair in cures if pair[0]).items():
            yield f"{quantity.words} was not recorded by runs of {mention(groups)}. {cure}"
    for run in sweep.runs:
        if run.reason:
            yield f"The curves leave out {run.reason} The run's results still count."


def _cure(run: Run, quantity: Quantity) -> str:
    """Empty if the run has the quantity, or cannot have it."""
    if quantity.key in run.scores or (quantity.key in OF_SPIKES and not run.spiking):
        return ""
    if quantity.key in OF_COST and run.cost_left_out:  # That has a warning of its own.
        return ""
    if f"{quantity.key.partition('_')[0]}_{run.metrics[0].name}" in run.scores:  # That split was scored.
        return "Its task has other metrics: add those to --columns. Or the run is older, or the score undefined on it."
    return "It was converted or given, and so not trained." if run.epochs == 0 else quantity.cure


def _by_value(values: dict[Group, str]) -> str:
    groups = collect((value, group) for group, value in values.items())
    return "; ".join(f"{value} ({mention(each)})" for value, each in groups.items())
