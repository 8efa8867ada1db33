"""A CSV file with a row for each step, or a folder with a ``train.csv`` and a ``test.csv``.

Training and prediction both read a table's sequences through ``Columns``.
"""

import itertools
import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from snn.data.arrays import from_sequences
from snn.data.dataset import Dataset
from snn.data.readers import found_by_path
from snn.data.sources.folder import TRAIN, entries
from snn.data.splits import check_test_fraction, choose_test, parted, possible_classes
from snn.data.table import CLOCK, MISSING, Decimal, Table, clean, is_number, read_table
from snn.errors import InputError
from snn.registry import register

TEST = ("test", "testing")
AMOUNT = re.compile(r"\W{0,3}[0-9][0-9.,'\s]*\D{0,5}")  # such as $1,200.50 or 12 kg
HALF_A_DAY = 12 * 3600

Names = str | int | tuple[str | int, ...] | None  # pandas numbers the columns that have no name.
Pair = tuple[np.ndarray, np.ndarray]
"""A sequence's inputs and targets."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Columns:
    """The fields are the keys under ``data``."""

    sequence: str | None
    features: Names
    target: Names
    time: str | None
    split: str | None
    decimal: Decimal
    encoding: str

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Columns":
        """From the reader's keys."""
        return cls(**{field.name: options[field.name] for field in fields(cls)})

    @property
    def named(self) -> list[str]:
        keys = (self.sequence, self.time, self.split, self.features, self.target)
        return [name for key in keys for name in as_names(key)]

    def read(self, path: Path) -> Table:
        return read_table(path, self.named, self.encoding)

    def completed(self, table: Table) -> "Columns":
        """With every other named column of ``table`` as the features, unless they are given."""
        others = tuple(name for name in table.header if name and name not in self.named)
        if not as_names(self.target):
            example = shlex.quote(f"data.target={others[-1] if others else 'NAME'}")
            raise InputError(
                f"data.target must name the column to predict, as in {example}, and data.sequence the one that tells "
                f"sequences apart, if there is one. {table.path} has the columns {', '.join(table.header):.200}."
            )
        if not (as_names(self.features) or others):
            raise InputError(f"{table.path} has no column left for the features: add one, or give data.features.")
        return replace(self, features=tuple(as_names(self.features)) or others)

    def mark(self, table: Table) -> str:
        times = [name for name in as_names(self.time) if not table.has_dates(name)]
        return table.mark([*as_names(self.features), *as_names(self.target), *times], self.decimal)

    def inputs(self, table: Table, mark: str) -> np.ndarray:
        """float32 ``[rows, features]``."""
        cure = "leave the column out of data.features, which by default has all that no other key names"
        return np.stack([table.numbers(name, mark, cure) for name in as_names(self.features)], 1).astype(np.float32)

    def targets(self, table: Table, mark: str) -> np.ndarray:
        """``[rows]`` or ``[rows, targets]``: numbers with NaN for none, or else names with "" for none."""
        first, *others = names = as_names(self.target)
        cells = set(table.texts(first))
        numbers = set(itertools.compress(cells, is_number(list(cells))))
        words = {cell for cell in cells - numbers if cell.lower() not in MISSING}
        # Among fractions, a word is a slip. Among whole numbers it may be one more class.
        slips = len(words) < len(numbers) and not all(number.lstrip("+-").isdigit() for number in numbers)
        amounts = all(map(AMOUNT.fullmatch, words)) and len(cells) > min(50, len(table.rows) / 2)
        if words and not (others or slips or amounts):
            if gaps := sorted(cells - numbers - words - {""}):
                _log.warning(
                    "In %s, %s in %s is read as no label. If it is a class, rename it.", table.path, gaps[0], first
                )
            return np.array(["" if cell in gaps else cell for cell in table.texts(first)])
        cure = "leave the cell empty for a step that has no target"
        values = np.stack([table.numbers(name, mark, cure, gaps=True) for name in names], 1)
        return values if others else values[:, 0]

    def sequences(self, table: Table, mark: str, rows: Sequence[int]) -> dict[str, np.ndarray]:
        """Each sequence's ``rows`` in the order of time, by its name. Without a sequence column there is one, ""."""
        names = table.texts(self.sequence) if self.sequence else [""] * len(table.rows)
        found = defaultdict(list)
        for row in rows:
            if self.sequence and not names[row]:
                raise table.refuse(
                    row, self.sequence, "but every row needs its sequence: fill it in, or remove the row"
                )
            found[names[row]].append(row)
        sequences = {name: np.array(own) for name, own in found.items()}
        return self._sorted(table, self.time, mark, sequences) if self.time else sequences

    def _sorted(self, table: Table, time: str, mark: str, sequences: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        cure = "leave data.time out to take the rows in the file's order"
        times = table.seconds(time, cure) if table.has_dates(time) else table.numbers(time, mark, cure)
        undated = CLOCK.match(table.texts(time)[0])
        for name, own in sequences.items():
            steps = np.diff(times[own])
            if undated and (steps < 0).any() and len(jumps := np.flatnonzero(np.abs(steps) > HALF_A_DAY)):
                raise table.refuse(own[jumps[0] + 1], time, f"which may lie beyond midnight: add the date, or {cure}")
            sequences[name] = own = own[times[own].argsort(kind="stable")]
            if len(same := np.flatnonzero(np.diff(times[own]) == 0)):
                cure = "remove one of the two rows, or name the column that tells sequences apart in data.sequence"
                raise table.refuse(own[same[0] + 1], time, f"as on line {table.lines[own[same[0]]]}: {cure}")
        return sequences

    def check_lengths(self, table: Table, sequences: Mapping[str, np.ndarray], timesteps: int) -> None:
        name, rows = max(sequences.items(), key=lambda pair: len(pair[1]))
        if len(rows) > timesteps:
            raise InputError(
                f"{table.path}: the longest sequence, {self.sequence} {name!r} from line {table.lines[rows.min()]}, "
                f"has {len(rows)} rows, and is over timesteps={timesteps}. Train with timesteps={len(rows)}."
            )


def as_names(key: Names) -> list[str]:
    return [clean(str(name)) for name in ([key] if isinstance(key, str | int) else key or ())]


def windows(rows: np.ndarray, timesteps: int) -> list[np.ndarray]:
    """The last may be shorter."""
    return [rows[first : first + timesteps] for first in range(0, len(rows), timesteps)]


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
