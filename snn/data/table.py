"""A table with a row for each step, as features, targets and sequences, for training and prediction alike."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from snn.data.cells import CLOCK, MISSING, Column, clean, decimal_mark, read_columns
from snn.errors import InputError

AMOUNT = re.compile(r"\W{0,3}[0-9][0-9.,'\s]*\D{0,5}")  # such as $1,200.50 or 12 kg
HALF_A_DAY = 12 * 3600
COUNTER = 10  # So many values in order are no accident.
INPUT_KEYS = ("sequence", "features", "time", "decimal", "encoding", "missing")  # those that a prediction needs
_UNSORTED = "leave data.time out to take the rows in the file's order"

Decimal = Literal["auto", "point", "comma"]
Names = str | int | tuple[str | int, ...] | None  # pandas numbers the columns that have no name.
Codes = str | float | tuple[str | float, ...] | None


@dataclass
class Table:
    """A file, and the keys under ``data`` that say how to read it."""

    path: Path
    sequence: str | None
    features: Names
    time: str | None
    decimal: Decimal
    encoding: str
    missing: Codes = None
    target: Names = None
    split: str | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        named = as_names(self.sequence, self.time, self.split, self.group, self.features, self.target)
        self.columns, self.separator = read_columns(self.path, named, self.encoding)
        self.lines = self.columns[0].cells.index.to_numpy()
        if self.missing is not None:
            codes = as_names(*(self.missing if isinstance(self.missing, tuple | list) else [self.missing]))
            keys = as_names(self.sequence, self.time, self.split, self.group)
            self.columns = [column if column.name in keys else column.without(codes) for column in self.columns]
        self.features = as_names(self.features) or tuple(each.name for each in self.columns if each.name not in named)

    def named(self, *keys: Names) -> list[Column]:
        names, header = as_names(*keys), [column.name for column in self.columns]
        if twice := [name for name in names if header.count(name) > 1]:
            raise InputError(f"{self.path} has several columns called {twice[0]!r}: rename all but one.")
        return [self.columns[header.index(name)] for name in names]

    @cached_property
    def mark(self) -> str:
        if self.decimal != "auto":
            return "," if self.decimal == "comma" else "."
        times = [column for column in self.named(self.time) if not column.has_dates()]
        return decimal_mark(self.named(self.features, self.target) + times, self.separator)

    def inputs(self) -> np.ndarray:
        """float64 ``[rows, features]``. With ``missing``, a gap is NaN."""
        if not self.features:
            raise InputError(f"{self.path} has no column left for the features: add one, or give data.features.")
        cure = "name it in data.missing, or leave the column out of data.features, which by default has all others"
        gaps = self.missing is not None
        return np.stack([column.numbers(self.mark, cure, gaps=gaps) for column in self.named(self.features)], 1)

    def refuse_counters(self) -> None:
        """A feature that only rises or falls through the file has no value in the test split that training has."""
        rows = np.arange(len(self.lines))
        order, x = rows if self.split else np.concatenate(list(self.sequences(rows).values())), self.inputs()
        for name, values in zip(as_names(self.features), x.T, strict=True):
            for steps in (np.diff(own[~np.isnan(own)]) for own in (values, values[order])):
                if np.count_nonzero(steps) >= COUNTER and ((steps >= 0).all() or (steps <= 0).all()):
                    others = ",".join(other for other in as_names(self.features) if other != name)
                    raise InputError(
                        f"In {self.path}, {name} only counts {'up' if steps.sum() > 0 else 'down'}, as a time or a "
                        f"row's number does, and would be a feature. If it is the time, give data.time={name}. Else "
                        f"name the features, with or without it, as in data.features=[{others or name:.200}]."
                    )

    def targets(self, strict: bool = True) -> np.ndarray:
        """``[rows]`` or ``[rows, targets]``: numbers with NaN for none, or else names with "" for none."""
        first, *others = columns = self.named(self.target)
        cells, numbers = set(first.cells.unique()), set(first.cells[first.values.notna()].unique())
        words = {cell for cell in cells - numbers if cell.lower() not in MISSING}
        # Among fractions, a word is a slip. Among whole numbers it may be one more class.
        slips = len(words) < len(numbers) and not all(number.lstrip("+-").isdigit() for number in numbers)
        amounts = all(map(AMOUNT.fullmatch, words)) and len(cells) > min(50, len(self.lines) / 2)
        if words and not (others or slips or amounts):
            gaps = cells - numbers - words
            doubtful = {gap for gap in gaps if gap.lower() in ("na", "null")}
            if self.missing is not None:  # It has named those that are none.
                gaps -= doubtful
            elif strict:  # NA is what R writes for none, and beside EU it is a continent.
                coded = all(word.isupper() and len(word) <= 3 for word in words)
                first.refuse(
                    first.cells[first.cells.isin([gap for gap in doubtful if coded or gap != "NA"])],
                    "which may be a class or none: name it in data.missing, or give data.missing=[] for a class",
                )
            return first.cells.mask(first.cells.isin(gaps), "").to_numpy(str)
        cure = "for a step that has no target leave the cell empty, or name its code in data.missing"
        values = np.stack([column.numbers(self.mark, cure, gaps=True) for column in columns], 1)
        return values if others else values[:, 0]

    def sequences(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Each sequence's ``rows`` in the order of time, by its name. With no column for that there is one, ""."""
        labels = []
        for column in self.named(self.group, None if self.sequence == self.group else self.sequence):
            names = column.cells.iloc[rows]
            kind = "sequence" if column.name in as_names(self.sequence) else "group"
            column.refuse(names[names == ""], f"but every row needs its {kind}: fill it in, or remove the row")
            labels.append(f"{column.name} " + names)
        sequences = {"": rows}
        if labels:  # Groups may share the names of their sequences.
            names = labels[0] + ", " + labels[1] if labels[1:] else labels[0]
            places = names.groupby(names).indices
            sequences = {name: rows[places[name]] for name in names.unique()}
        return self._sorted(sequences) if self.time else sequences

    @cached_property
    def _times(self) -> np.ndarray:
        [column] = self.named(self.time)
        return column.seconds(_UNSORTED) if column.has_dates() else column.numbers(self.mark, _UNSORTED)

    def _sorted(self, sequences: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        [column], times = self.named(self.time), self._times
        undated = CLOCK.match(column.cells.iloc[0])
        for name, rows in sequences.items():
            if undated and ((steps := np.diff(times[rows])) < 0).any():
                jumps = column.cells.iloc[rows[1:][np.abs(steps) > HALF_A_DAY]]
                column.refuse(jumps, f"which may lie beyond midnight: add the date, or {_UNSORTED}")
            sequences[name] = rows = rows[times[rows].argsort(kind="stable")]
            if len(same := np.flatnonzero(np.diff(times[rows]) == 0)):
                cure = "remove one of the two rows, or name the column that tells sequences apart in data.sequence"
                column.refuse(column.cells.iloc[rows[same + 1]], f"as on line {self.lines[rows[same[0]]]}: {cure}")
        return sequences


def carried(x: np.ndarray) -> np.ndarray:
    """A sequence with its last known value in each gap, so that no later row is seen. Before any, the gaps stay."""
    return np.take_along_axis(x, np.maximum.accumulate(np.where(np.isnan(x), 0, np.arange(len(x))[:, None])), 0)


def as_names(*keys: Names | Codes) -> tuple[str, ...]:
    listed = ([key] if isinstance(key, str | int | float) else key or () for key in keys)
    return tuple(clean(str(name)).strip() for names in listed for name in names)


def windows(rows: np.ndarray, timesteps: int) -> list[np.ndarray]:
    """The last may be shorter."""
    return [rows[first : first + timesteps] for first in range(0, len(rows), timesteps)]
