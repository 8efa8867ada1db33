"""A CSV file with a row for each step, or a folder with a ``train.csv`` and a ``test.csv``."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from snn.data.arrays import from_sequences
from snn.data.dataset import Dataset
from snn.data.readers import found_by_path
from snn.data.sources.folder import TRAIN, entries
from snn.data.splits import check_test_fraction, choose_test, parted, possible_classes
from snn.data.table import Columns, Decimal, Names, Table, as_names, windows
from snn.errors import InputError
from snn.registry import register

TEST = ("test", "testing")

Pair = tuple[np.ndarray, np.ndarray]
"""A sequence's inputs and targets."""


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
) -> Dataset:
    check_test_fraction(test_fraction)
    columns, files = Columns(sequence, features, target, time, split, decimal, encoding), find_files(root)
    if split and files[1:]:
        raise InputError(f"data.split={split} and {files[1]} both give a test split: leave one out.")
    columns = columns.completed(table := columns.read(files[0]))
    parts = _parts(table, columns, timesteps)
    if files[1:]:
        parts += _parts(columns.read(files[1]), columns, timesteps)
    if len(parts) == 2:
        (train, test), note = parts, f"The test split is {f'marked by {split}' if split else files[1]}."
    else:
        train, test, note = (_hold_out if sequence else _hold_out_end)(parts[0], test_fraction)
    if not sequence:
        train, test = (_windows(*pairs[0], timesteps) for pairs in (train, test))
        note = f"With no data.sequence the rows are one series, cut into windows of {timesteps} steps. {note}"
    if (train[0][1].dtype.kind == "U") != (test[0][1].dtype.kind == "U"):
        raise InputError(f"In {root}, {target} holds names in one file and numbers in the other: write both alike.")
    x_train, y_train, x_test, y_test = ([pair[side] for pair in pairs] for pairs in (train, test) for side in (0, 1))
    dataset = from_sequences(x_train, y_train, x_test, y_test, timesteps=timesteps, columns=as_names(target))
    preprocess = replace(dataset.preprocess, features=(names := tuple(as_names(columns.features))))
    return replace(dataset, preprocess=preprocess, note=f"The features are {', '.join(names):.300}. {note}")


def find_files(root: Path) -> list[Path]:
    """The training file, then the test file if there is one."""
    if root.is_file():
        return [root]
    found = {path.name.lower(): path for path in entries(root)} if root.is_dir() else {}
    if "train.csv" not in found:
        raise InputError(
            f"data.root={root} is no file, and no folder with a train.csv: "
            "give data.root=FILE.csv, or a folder with train.csv and test.csv."
        )
    return [found[name] for name in ("train.csv", "test.csv") if name in found]


def _parts(table: Table, columns: Columns, timesteps: int) -> list[list[Pair]]:
    """The table's sequences: all in one list, or those to train on and those to test on."""
    mark, parts = columns.mark(table), []
    x, y = columns.inputs(table, mark), columns.targets(table, mark)
    for rows in _split_rows(table, columns.split) if columns.split else [range(len(x))]:
        parts.append(columns.sequences(table, mark, rows))
    if columns.sequence:
        columns.check_lengths(table, max(parts, key=lambda part: max(map(len, part.values()))), timesteps)
    return [[(x[rows], y[rows]) for rows in part.values()] for part in parts]


def _split_rows(table: Table, column: str) -> list[Sequence[int]]:
    train: list[int] = []
    test: list[int] = []
    for row, cell in enumerate(table.texts(column)):
        if cell.lower() not in TRAIN + TEST:
            raise table.refuse(row, column, "but must be train or test. Validation is cut from the training rows")
        (test if cell.lower() in TEST else train).append(row)
    if not (train and test):
        lacking = "test" if train else "train"
        raise InputError(f"{table.path} has no row whose {column} is {lacking}: mark some, or leave data.split out.")
    return [train, test]


def _hold_out(pairs: list[Pair], test_fraction: float) -> tuple[list[Pair], list[Pair], str]:
    if len(pairs) < 2:
        raise InputError("The data has one sequence, and no test split: leave data.sequence out to cut it in windows.")
    train, test = parted(pairs, choose_test(possible_classes([y for _, y in pairs]), test_fraction))
    return train, test, f"The data has no test split, so {len(test):,} of its {len(pairs):,} sequences are held out."


def _hold_out_end(pairs: list[Pair], test_fraction: float) -> tuple[list[Pair], list[Pair], str]:
    [(x, y)] = pairs
    cut = len(x) - max(1, round(test_fraction * len(x)))
    if cut < 1:
        raise InputError(f"The data has {len(x)} row(s), which is too few to hold a test split out: add rows.")
    return [(x[:cut], y[:cut])], [(x[cut:], y[cut:])], f"The last {len(x) - cut:,} rows are the test split."


def _windows(x: np.ndarray, y: np.ndarray, timesteps: int) -> list[Pair]:
    return list(zip(windows(x, timesteps), windows(y, timesteps), strict=True))
