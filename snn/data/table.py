"""A CSV file with a row for each step, as spreadsheets save it: its header, its cells, and the sequences in it.

Training and prediction both come through here.
"""

import csv
import io
import itertools
import logging
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

import numpy as np

from snn.errors import InputError, suggest

Decimal = Literal["auto", "point", "comma"]

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows
MISSING = ("", "nan", "na", "n/a", "#n/a", "null")
NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)

AMOUNT = re.compile(r"\W{0,3}[0-9][0-9.,'\s]*\D{0,5}")  # such as $1,200.50 or 12 kg

Names = str | int | tuple[str | int, ...] | None  # pandas numbers the columns that have no name.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    """``rows`` are those under the header that are not empty, and ``lines`` their numbers in the file."""

    path: Path
    separator: str
    header: list[str]
    rows: list[list[str]]
    lines: list[int]

    def texts(self, column: str) -> list[str]:
        if self.header.count(name := clean(column)) > 1:
            raise InputError(f"{self.path} has several columns called {name!r}: rename all but one.")
        index = self.header.index(name)
        return [row[index] for row in self.rows]

    def refuse(self, row: int, column: str, cause: str) -> InputError:
        value = f"{cell!r:.60}" if (cell := self.texts(column)[row]) else "empty"
        return InputError(f"{self.path}, line {self.lines[row]}: {column} is {value}, {cause}.")

    def mark(self, columns: Collection[str], decimal: Decimal) -> str:
        """The decimal mark of these columns. Where it could as well part thousands, the user must say."""
        if decimal != "auto":
            return "," if decimal == "comma" else "."
        marked: dict[str, list[tuple[int, str, str]]] = {".": [], ",": []}
        for column in columns:
            for row, cell in enumerate(self.texts(column)):
                if ("." in cell or "," in cell) and NUMBER.fullmatch(cell):
                    marked["," if "," in cell else "."].append((row, column, cell))
        mark, cells = max(marked.items(), key=lambda pair: len(pair[1]))
        if cells and (mark == "," or self.separator == ";") and all(THOUSANDS.fullmatch(cell) for *_, cell in cells):
            name = "comma" if mark == "," else "point"
            cure = f"give data.decimal={name} for the first, or save the file without thousands separators"
            raise self.refuse(*cells[0][:2], f"whose {name} may mark decimals or thousands: {cure}")
        return mark

    def numbers(self, column: str, mark: str, cure: str, *, gaps: bool = False) -> np.ndarray:
        """float64. With ``gaps``, a missing value is NaN. ``cure`` is for a cell of text."""
        values, other = np.full(len(self.rows), np.nan), "." if mark == "," else ","
        for row, cell in enumerate(self.texts(column)):
            if NUMBER.fullmatch(cell) and other not in cell:
                values[row] = float(cell.replace(",", "."))
            elif cell.lower() in MISSING:
                if not gaps:
                    raise self.refuse(row, column, "but every step needs a number: fill it in, or remove the row")
            elif NUMBER.fullmatch(re.sub(r"[.,'\s]", "", cell)):
                raise self.refuse(
                    row,
                    column,
                    f"but the decimal mark is taken to be {mark!r}, and no other separator may be in a number: "
                    f"save plain numbers with one kind of mark, or {cure}",
                )
            else:
                raise self.refuse(row, column, f"which is no number: save it as a plain one, or {cure}")
        if len(huge := np.flatnonzero(np.abs(values) > np.finfo(np.float32).max)):
            raise self.refuse(huge[0], column, "which is too large for float32: scale the column down")
        return values

    def times(self, column: str, mark: str) -> np.ndarray:
        """Numbers, or ISO 8601 dates as seconds. Other ways to write a date leave open which number is the month."""
        cure, cells = "leave data.time out to take the rows in the file's order", self.texts(column)
        if NUMBER.fullmatch(cells[0]):
            return self.numbers(column, mark, cure)
        seconds = np.empty(len(cells))
        for row, cell in enumerate(cells):
            try:
                moment = datetime.fromisoformat(cell.replace("Z", "+00:00"))
            except ValueError:
                cause = f"which is no number, and no date as in 2024-01-31 13:05:00: write it so, or {cure}"
                raise self.refuse(row, column, cause) from None
            seconds[row] = moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
        return seconds


def read_table(path: Path, columns: Collection[str], encoding: str) -> Table:
    """The header is the row, near the top, that has most of ``columns``. The separator is the one that shows them."""
    text, wanted = _text(path, encoding), {clean(column) for column in columns}
    candidates = [
        (separator, line, cells)
        for separator in SEPARATORS
        for line, cells in itertools.islice(_rows(path, text, separator, strict=False), HEADER_WITHIN)
    ]
    if not candidates:
        raise InputError(f"{path} is empty: give a header with the columns' names, then a row for each step.")
    spelling = {name.casefold(): name for name in wanted}

    def likeness(cells: list[str]) -> tuple[int, int]:
        return len(spelling.keys() & map(str.casefold, cells)), sum(cell[:1].isalpha() for cell in cells)

    separator, start, written = max(candidates, key=lambda candidate: likeness(candidate[2]))
    # Case counts only where it tells two columns apart.
    header = [name if (asked := spelling.get(name.casefold(), name)) in written else asked for name in written]
    if missing := sorted(wanted - set(header)):
        names = [name for name in header if name]
        raise InputError(
            f"{path} has no column {missing[0]!r}. Its header seems to be line {start}: {', '.join(names):.200}. "
            + (suggest(missing[0], names, list_all=False) or "Name one of those, or add a header.")
        )

    width = max(index for index, name in enumerate(header, 1) if name)
    rows, lines = [], []
    for line, cells in _rows(path, text, separator, strict=True, after=start):
        if cells == written:  # as where files were joined
            continue
        if len(cells) < width or any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cell(s), but the header on line {start} has {len(header)}. "
                f"Complete or remove the line, and put quotes around a cell that holds {separator!r}."
            )
        rows.append(cells)
        lines.append(line)
    if not rows:
        raise InputError(f"{path} has no rows under its header on line {start}: add a row for each step.")
    _refuse_total(path, rows, lines[-1])
    return Table(path, separator, header[:width], rows, lines)


def clean(cell: str) -> str:
    """Without the spaces around it, and with one spelling of accents and of the minus sign."""
    return cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell).strip().replace("\u2212", "-")


def _text(path: Path, encoding: str) -> str:
    cure = "Save it as CSV UTF-8, or name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16."
    try:
        text = path.read_text(encoding)
    except UnicodeError as error:
        line = f", at line {error.object[: error.start].count(10) + 1}" if isinstance(error, UnicodeDecodeError) else ""
        raise InputError(f"{path} is not text in {encoding}{line}. {cure}") from None
    except LookupError:
        raise InputError(f"data.encoding={encoding} is no encoding: give one such as utf-8, cp1252, utf-16.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}): check the path.") from None
    if "\0" in text:
        raise InputError(f"{path} is not text in {encoding}, since it holds zero bytes. {cure}")
    return text.replace("\ufeff", "")


def _rows(path: Path, text: str, separator: str, *, strict: bool, after: int = 0) -> Iterator[tuple[int, list[str]]]:
    """The rows that start after line ``after`` and are not empty, with their lines. A guess is not ``strict``."""
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            if line > after and any(cells := [clean(cell) for cell in row]):
                if strict and reader.line_num > line and _swallows_rows(row, separator):
                    raise csv.Error("a quote is not closed")
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"{path}, line {line} cannot be read ({error}): close or remove its quote.") from None


def _swallows_rows(row: Sequence[str], separator: str) -> bool:
    """Whether a cell of several lines has one that looks like a whole row."""
    return any(line.count(separator) >= max(1, len(row) - 1) for cell in row for line in cell.split("\n")[1:])


def _refuse_total(path: Path, rows: Sequence[list[str]], line: int) -> None:
    """A spreadsheet's row of sums would pass for a step."""
    word = next(cell for cell in rows[-1] if cell)
    if TOTAL.fullmatch(word) and not any(word in row for row in rows[:-1]):
        raise InputError(f"{path}, line {line} begins with {word!r}, and so seems to be no step: remove it.")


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
