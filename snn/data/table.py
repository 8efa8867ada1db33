"""The cells of a CSV file as spreadsheets save it, and its columns as text, numbers or times.

pandas reads the numbers and the dates. What could be read in two ways is refused, with its line.
"""

import csv
import io
import itertools
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Literal

import numpy as np

from snn.errors import InputError, suggest

Decimal = Literal["auto", "point", "comma"]

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows
MISSING = ("", "nan", "na", "n/a", "#n/a", "null")
TRUTH = {"true": "1", "false": "0"}
THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
UNDER_A_THOUSAND = re.compile(r"[+-]?([1-9][0-9]{0,2})")
TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
MONTH = re.compile(r"(0?[1-9]|1[0-2])[./]((?:19|20)[0-9]{2})")  # 01.2020 would pass for a number.
WEEK = re.compile(r"([0-9]{4})-?W(0[1-9]|[1-4][0-9]|5[0-3])-?([1-7]?)")
CLOCK = re.compile(r"[0-9]{1,2}:[0-9]{2}")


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
        for column, mark in itertools.product(columns, marked):
            found = [(row, column, cell) for row, cell in enumerate(self.texts(column)) if mark in cell]
            marked[mark] += itertools.compress(found, ~np.isnan(as_numbers([cell for *_, cell in found], mark)))
        mark, cells = max(marked.items(), key=lambda pair: len(pair[1]))
        if not cells or not all(THOUSANDS.fullmatch(cell) for *_, cell in cells):
            return mark
        if mark == "." and self.separator != ";":  # Here three decimal places are ordinary.
            grouped = [name for name in columns if self.separator != "," and _groups_thousands(self.texts(name))]
            cells = [cell for cell in cells if cell[1] in grouped]
        if cells:
            name = "comma" if mark == "," else "point"
            cure = f"give data.decimal={name} for the first, or save the file without thousands separators"
            raise self.refuse(*cells[0][:2], f"whose {name} may mark decimals or thousands: {cure}")
        return mark

    def numbers(self, column: str, mark: str, cure: str, *, gaps: bool = False) -> np.ndarray:
        """float64, with True as 1. With ``gaps``, a missing value is NaN. ``cure`` is for a cell of text."""
        cells = [cell.lower() for cell in self.texts(column)]
        values = as_numbers([TRUTH.get(cell, cell) for cell in cells], mark)
        for row in np.flatnonzero(np.isnan(values)):
            if gaps and cells[row] in MISSING:
                continue
            if cells[row] in MISSING:
                cause = "but every step needs a number: fill it in, or remove the row"
            elif is_number([re.sub(r"[.,'\s]", "", cells[row])])[0]:
                cause = (
                    f"but the decimal mark is taken to be {mark!r}, and no other separator may be in a number: "
                    f"save plain numbers with one kind of mark, or {cure}"
                )
            else:
                cause = f"which is no number: save it as a plain one, or {cure}"
            raise self.refuse(int(row), column, cause)
        if len(huge := np.flatnonzero(np.abs(values) > np.finfo(np.float32).max)):
            raise self.refuse(huge[0], column, "which is too large for float32: scale the column down")
        return values

    def has_dates(self, column: str) -> bool:
        return not is_number((cells := self.texts(column))[:1])[0] or all(map(MONTH.fullmatch, cells))

    def seconds(self, column: str, cure: str) -> np.ndarray:
        """Of dates, or of times of day. The whole column must show which of a date's numbers is the month."""
        import pandas as pd
        from pandas.tseries.api import guess_datetime_format

        cells = [_as_iso(cell) for cell in self.texts(column)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that a date does not suit dayfirst
            guesses = {guess_datetime_format(cells[0], dayfirst) for dayfirst in (False, True)} - {None}
        forms = ["ISO8601"] if cells[0][:4].isdigit() or not guesses else sorted(guesses)
        readings = [pd.to_datetime(cells, format=form, utc=True, errors="coerce") for form in forms]
        best, *others = sorted(readings, key=lambda reading: reading.isna().sum())
        cure = f"write every date as in 2024-01-31 13:05:00, or {cure}"
        if best.hasnans:
            row = best.isna().argmax()
            kind = f"date like that on line {self.lines[0]}" if row else "number, and no date in a known form"
            raise self.refuse(row, column, f"which is no {kind}: {cure}")
        for other in others:
            if not other.hasnans and (differs := other != best).any():
                raise self.refuse(differs.argmax(), column, f"in which either number may be the month: {cure}")
        return best.as_unit("us").asi8 / 1e6


def as_numbers(cells: Sequence[str], mark: str) -> np.ndarray:
    """float64, and NaN for all but a finite number with this decimal mark and no other separator."""
    import pandas as pd

    texts = np.array([cell if mark == "." else cell.replace(".", "?").replace(",", ".") for cell in cells], object)
    # Before version 3, pandas's own values can be off in their last digit.
    return np.where(np.isfinite(pd.to_numeric(texts, errors="coerce").astype(float)), texts, "nan").astype(float)


def is_number(cells: Sequence[str]) -> np.ndarray:
    """With either decimal mark."""
    return ~np.isnan(as_numbers([cell.replace(",", ".") for cell in cells], "."))


def _groups_thousands(cells: Sequence[str]) -> bool:
    """Whether bare numbers lie beside the others as 950 does beside 1.253, or 7 beside 1.250."""
    digits = max((len(bare[1]) for cell in cells if (bare := UNDER_A_THOUSAND.fullmatch(cell))), default=0)
    return digits == 3 or (digits > 0 and any("." in cell and cell.endswith("0") for cell in cells))


def _as_iso(cell: str) -> str:
    """Spell out what pandas does not take: a time of day, 01.2020, and ISO 8601's weeks and looser punctuation."""
    if month := MONTH.fullmatch(cell):
        return f"{month[2]}-{month[1]}"
    if week := WEEK.match(cell):
        days = 7 * (int(week[2]) - 1) + int(week[3] or 1) - 1
        cell = f"{date.fromisocalendar(int(week[1]) or 1, 1, 1) + timedelta(days)}{cell[week.end() :]}"
    cell = f"1970-01-01 {cell}" if CLOCK.match(cell) else cell
    return (
        re.sub(r"^([0-9-]{10}|[0-9]{8})[^0-9](?=[0-9])", r"\1 ", cell).replace(",", ".") if cell[:4].isdigit() else cell
    )


def read_table(path: Path, columns: Collection[str], encoding: str) -> Table:
    """The header is the row, near the top, that has most of ``columns``. The separator is the one that shows them."""
    text, wanted = _text(path, encoding), {clean(column) for column in columns}
    numbered = bool(wanted) and all(is_number(list(wanted)))
    candidates = [
        (separator, line, cells)
        for separator in SEPARATORS
        for line, cells in _possible_headers(_rows(path, text, separator, strict=False), numbered)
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

    # Where files were joined, the header comes again.
    body = {line: cells for line, cells in _rows(path, text, separator, strict=True, after=start) if cells != written}
    if not body:
        raise InputError(f"{path} has no rows under its header on line {start}: add a row for each step.")
    rows, width, count = list(body.values()), _width(header), len(header)
    # A cell too many pushes the last one out. Where that may be empty, only the row's length shows it.
    most = math.inf if all(any(cells[count - 1 :]) for cells in rows) else max(count, min(map(len, rows)))
    for line, cells in body.items():
        if not width <= len(cells) <= most or any(cells[count:]):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cell(s), but the header on line {start} has {count}. "
                f"Complete or remove the line, and put quotes around a cell that holds {separator!r}."
            )
    _refuse_total(path, rows, max(body))
    return Table(path, separator, header[:width], rows, list(body))


def _possible_headers(rows: Iterator[tuple[int, list[str]]], numbered: bool) -> Iterator[tuple[int, list[str]]]:
    """Any row may hold the numbers that name ``numbered`` columns, so their header is the first row of its width."""
    widest = 0
    for line, cells in itertools.islice(rows, HEADER_WITHIN):
        if not numbered or _width(cells) > widest:
            widest = _width(cells)
            yield line, cells


def _width(cells: Sequence[str]) -> int:
    return max(index for index, cell in enumerate(cells, 1) if cell)


def clean(cell: str) -> str:
    """Without the spaces around it, and with one spelling of accents and of the minus sign."""
    return cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell).strip().replace("\u2212", "-")


def _text(path: Path, encoding: str) -> str:
    """Under the default ``encoding``, a file may also be in UTF-16 or UTF-32, which its first bytes show."""
    cure = "Save it as CSV UTF-8, or name its encoding, as in data.encoding=cp1252."
    try:
        content = path.read_bytes()
        encoding = json.detect_encoding(content) if encoding == "utf-8" else encoding
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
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
    """Whether several of a row's lines look like whole rows, as they do between two ditto marks."""
    return sum(line.count(separator) >= max(1, len(row) - 1) for line in separator.join(row).split("\n")) > 1


def _refuse_total(path: Path, rows: Sequence[list[str]], line: int) -> None:
    """A spreadsheet's row of sums would pass for a step."""
    word = next(cell for cell in rows[-1] if cell)
    if TOTAL.fullmatch(word) and not any(word in row for row in rows[:-1]):
        raise InputError(f"{path}, line {line} begins with {word!r}, and so seems to be no step: remove it.")
