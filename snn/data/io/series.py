"""The sequences in a table that has a row for each step. Training and prediction both come through here."""

import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from snn.data.io.table import MISSING, NUMBER, Decimal, Table, clean, read_table
from snn.errors import InputError

AMOUNT = re.compile(r"\W{0,3}[0-9][0-9.,'\s]*\D{0,5}")  # such as $1,200.50 or 12 kg

Names = str | int | tuple[str | int, ...] | None  # pandas numbers the columns that have no name.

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
        return table.mark([*as_names(self.features), *as_names(self.target), *as_names(self.time)], self.decimal)

    def inputs(self, table: Table, mark: str) -> np.ndarray:
        """float32 ``[rows, features]``."""
        cure = "leave the column out of data.features, which by default has all that no other key names"
        return np.stack([table.numbers(name, mark, cure) for name in as_names(self.features)], 1).astype(np.float32)

    def targets(self, table: Table, mark: str) -> np.ndarray:
        """``[rows]`` or ``[rows, targets]``: numbers with NaN for none, or else names with "" for none."""
        first, *others = names = as_names(self.target)
        cells = set(table.texts(first))
        numbers = {cell for cell in cells if NUMBER.fullmatch(cell)}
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
        if self.time:
            times = table.times(self.time, mark)
            for name, own in sequences.items():
                sequences[name] = own = own[times[own].argsort(kind="stable")]
                if len(same := np.flatnonzero(np.diff(times[own]) == 0)):
                    cure = "remove one of the two rows, or name the column that tells sequences apart in data.sequence"
                    raise table.refuse(own[same[0] + 1], self.time, f"as on line {table.lines[own[same[0]]]}: {cure}")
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
