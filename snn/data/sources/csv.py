"""A CSV file with a row for each step, or a folder with a ``train.csv`` and a ``test.csv``, as a dataset."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snn.data.arrays import from_sequences
from snn.data.dataset import Dataset
from snn.data.readers import found_by_path
from snn.data.sources.folder import SPLIT_NAMES, entries
from snn.data.splits import marks
from snn.data.splits.making import SPLITS, check_test_fraction, known_means
from snn.data.table import Codes, Decimal, Names, Table, as_names, carried, windows
from snn.errors import InputError, check_count
from snn.files import shell_word
from snn.registry import register


class Rows(NamedTuple):
    """Those of a sequence, or of a stretch of one series."""

    x: np.ndarray
    y: np.ndarray
    group: str
    marks: np.ndarray

    def cut(self, rows: slice | np.ndarray) -> "Rows":
        return Rows(self.x[rows], self.y[rows], self.group, self.marks[rows])


@register("data", "csv")
@found_by_path
def load_csv(
    root: Path,
    timesteps: int,
    sequence: str | None = None,
    features: Names = None,
    target: Names = None,
    time: str | None = None,
    split: str | None = None,
    test_fraction: float = 0.2,
    decimal: Decimal = "auto",
    encoding: str = "utf-8",
    horizon: int | None = None,
    missing: Codes = None,
    strict: bool = True,
    group: str | None = None,
) -> Dataset:
    check_test_fraction(test_fraction)
    if horizon is not None:
        check_count("data.horizon", horizon)
    files = find_files(root)
    file = files.pop("train")
    if split and files:
        raise InputError(f"data.split={split} and {[*files.values()][-1]} both give a split: leave one out.")
    table = Table(file, sequence, features, time, decimal, encoding, missing, target, split, group)
    if not as_names(target):
        header = [column.name for column in table.columns]
        raise InputError(
            f"data.target must name the column to predict, as in {shell_word(f'data.target={header[-1]}')}, and "
            f"data.sequence any that tells sequences apart. {file} has the columns {', '.join(header):.200}."
        )
    _choose_features(table, bool(as_names(features)), horizon, strict)
    parts = _sequences(table, timesteps, horizon, strict)
    for name, path in files.items():
        parts[name] = _sequences(replace(table, path=path), timesteps, horizon, strict)["train"]
    note = "" if (drawn := "test" not in parts) else f"The test split is {files.get('test') or f'marked by {split}'}."
    parted = drawn and test_fraction < 1
    if parted and sequence and len(parts["train"]) == 1:
        raise InputError("The data has one sequence, and no test split: leave data.sequence out to cut it in windows.")
    if parted and not (sequence or group):
        [series] = parts["train"]
        if (cut := len(series.x) - max(1, round(test_fraction * len(series.x)))) < 1:
            raise InputError(f"The data has {len(series.x)} row(s), too few to hold a test split out: add rows.")
        parts |= {"train": [series.cut(slice(cut))], "test": [series.cut(slice(cut, None))]}
    if not sequence:
        parts = {
            name: [each.cut(rows) for each in part for rows in windows(np.arange(len(each.x)), timesteps)]
            for name, part in parts.items()
        }
        note = f"With no data.sequence the rows are one series, cut into windows of {timesteps} steps. {note}"
    every = [rows for name in SPLITS for rows in parts.get(name, ())]
    if len({rows.y.dtype.kind for rows in every}) > 1:
        raise InputError(f"In {root}, {target} holds names in one file and numbers in the other: write both alike.")
    names, parts = as_names(table.features), {name: parts[name] for name in SPLITS if name in parts}
    usual: Any = known_means([rows.x for rows in parts["train"]], names)  # until the splits are known
    width = max(len(rows.marks) for rows in every)
    dataset = from_sequences(
        {name: [np.nan_to_num(rows.x, nan=usual) for rows in part] for name, part in parts.items()},
        {name: [rows.y for rows in part] for name, part in parts.items()},
        timesteps,
        test_fraction=test_fraction,
        groups=[rows.group for rows in every] if group else None,
        known_by=np.stack([np.pad(rows.marks, (0, width - len(rows.marks))) for rows in every]),
    )
    note += f" Each target is that of {horizon} row(s) later." * bool(horizon)
    return replace(
        dataset,
        preprocess=replace(dataset.preprocess, features=names),
        columns=list(as_names(target)),
        note=f"The features are {', '.join(names):.300}. {note}".strip(),
        test_fraction=test_fraction if drawn else None,
        series=not sequence,
        unfilled=[rows.x for rows in every] * any(np.isnan(rows.x[0]).any() for rows in every),
    )


def find_files(root: Path) -> dict[str, Path]:
    """The file of each split that has one."""
    if root.is_file():
        return {"train": root}
    found = {path.name.lower(): path for path in entries(root)}
    files = {
        name: found[file] for name in SPLITS for word in SPLIT_NAMES[name][::-1] if (file := f"{word}.csv") in found
    }
    if "train" not in files:
        raise InputError(f"data.root={root} is no file, and no folder with a train.csv: give one of the two.")
    return files


def _sequences(table: Table, timesteps: int | None, horizon: int | None, strict: bool) -> dict[str, list[Rows]]:
    """Those of each split that the file marks, or all as the training split."""
    x, y = table.inputs(), table.targets(strict)
    for column in table.named(table.sequence, table.group, table.target if y.dtype.kind == "U" else None) * strict:
        column.refuse_twins()
    by_name = np.argsort(as_names(table.features))  # so that the marks hold when the columns move
    groups = [column.cells.to_numpy(str) for column in table.named(table.group)]
    parts: dict[str, list[Rows]] = {}
    for split, own in _split_rows(table).items():
        sequences = table.sequences(own)
        name, longest = max(sequences.items(), key=lambda pair: len(pair[1]))
        if table.sequence and timesteps and len(longest) > timesteps:
            raise InputError(
                f"{table.path}: the longest sequence, {name} from line {table.lines[longest.min()]}, has "
                f"{len(longest)} rows, and is over timesteps={timesteps}. Train with timesteps={len(longest)}."
            )
        if horizon and len(longest) <= horizon:
            raise InputError(
                f"data.horizon={horizon} leaves no target in {table.path}, whose longest run has {len(longest)} rows."
            )
        parts[split] = []
        for rows in sequences.values():
            given, targets = np.nan_to_num(x[rows][:, by_name]), y[rows]
            known_by = np.array([marks.mark(given)]) if table.sequence else marks.of_rows(given)
            if horizon:  # The last rows have no target.
                none = np.full_like(targets[:horizon], "" if y.dtype.kind == "U" else np.nan)
                targets = np.concatenate([targets[horizon:], none])
            parts[split].append(Rows(carried(x[rows]), targets, groups[0][rows[0]] if groups else "", known_by))
    return parts


def _split_rows(table: Table) -> dict[str, np.ndarray]:
    if not table.split:
        return {"train": np.arange(len(table.lines))}
    [column] = table.named(table.split)
    splits = column.cells.str.lower().map({word: name for name in SPLITS for word in SPLIT_NAMES[name]})
    column.refuse(splits[splits.isna()], "but must be train, val or test")
    parts = {name: rows for name in SPLITS if len(rows := np.flatnonzero(splits == name))}
    if "train" not in parts or len(parts) == 1:
        lacking = "test" if "train" in parts else "train"
        raise InputError(f"{table.path} has no row whose {table.split} is {lacking}: mark some as that.")
    return parts


def _choose_features(table: Table, chosen: bool, horizon: int | None, strict: bool) -> None:
    """A forecast also sees its target's past, unless the user has ``chosen`` the features. Nothing else may."""
    targets = as_names(table.target)
    if strict and not horizon and (both := [name for name in targets if name in as_names(table.features)]):
        raise InputError(
            f"{both[0]} is both data.target and in data.features, so each row would hold its own answer. To forecast "
            "it from its past, give data.horizon=1 for one row ahead. Otherwise leave it out of data.features."
        )
    if strict and not chosen and table.features:
        table.refuse_counters()
    if horizon and not chosen and table.targets(strict).dtype.kind == "f":
        table.features = (*as_names(table.features), *targets)
