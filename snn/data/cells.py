"""A CSV file as spreadsheets save it: from its bytes to columns of text, numbers and times.

What could be read in two ways is refused, with its line.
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
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from snn.errors import InputError, suggest
from snn.files import reading

Series = Any  # of pandas, which takes too long to import for every command
Row = tuple[str, ...]  # The garbage collector would visit a list for each row again and again.

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows
MISSING = ("", "nan", "na", "n/a", "#n/a", "null")
TRUTH = {"true": 1.0, "false": 0.0}
THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
UNDER_A_THOUSAND = re.compile(r"[+-]?([1-9][0-9]{0,2})")
TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
MONTH = re.compile(r"(0?[1-9]|1[0-2])[./]((?:19|20)[0-9]{2})")  # 01.2020 would pass for a number.
WEEK = re.compile(r"([0-9]{4})-?W(0[1-9]|[1-4][0-9]|5[0-3])-?([1-7]?)")
DAY = re.compile(r"^([0-9-]{10}|[0-9]{8})[^0-9 ](?=[0-9])")  # with what parts it from the time, such as T
CLOCK = re.compile(r"[0-9]{1,2}:[0-9]{2}")


@dataclass(frozen=True)
class Column:
    """``cells`` has the text of each row, indexed by its line in the file."""

    path: Path
    name: str
    cells: Series

    def without(self, codes: Collection[str]) -> "Column":
        """With empty cells for the ``codes``, in any case. A number is the same however it is written."""
        coded = self.cells.str.lower().isin([code.lower() for code in codes])
        return replace(self, cells=self.cells.mask(coded | self.values.isin(as_numbers(codes).dropna()), ""))

    @cached_property
    def values(self) -> Series:
        return as_numbers(self.cells)

    @cached_property
    def marked(self) -> dict[str, Series]:
        """The cells that are numbers with each decimal mark."""
        numbers = self.cells[self.values.notna()]
        texts = numbers.to_numpy(str)
        return {mark: numbers[np.char.find(texts, mark) >= 0] for mark in ".,"}

    def refuse(self, wrong: Series, cause: str) -> None:
        """Name the first of the ``wrong`` cells, if there are any."""
        if len(wrong):
            value = f"{cell!r:.60}" if (cell := self.cells[wrong.index[0]]) else "empty"
            raise InputError(f"{self.path}, line {wrong.index[0]}: {self.name} is {value}, {cause}.")

    def refuse_twins(self) -> None:
        """Two spellings of one name would pass for two classes or subjects. Single letters may differ by case."""
        spellings: dict[str, str] = {}
        for cell in self.cells[self.values.isna()].unique():
            plain = unicodedata.normalize("NFKC", cell).rstrip(". ")
            if (first := spellings.setdefault(plain.casefold() if plain[1:] else plain, cell)) != cell and plain:
                cure = "write both alike, or give data.strict=false if they differ"
                self.refuse(self.cells[self.cells == cell], f"and elsewhere {first!r:.60}: {cure}")

    def numbers(self, mark: str, cure: str, *, gaps: bool = False) -> np.ndarray:
        """float64, with True as 1. With ``gaps``, a missing value is NaN. ``cure`` is for a cell of text."""
        words = self.cells[self.values.isna()].str.lower()
        values = self.values.fillna(words.map(TRUTH))
        plain = f"save plain numbers with one decimal mark and no thousands separators, or {cure}"
        self.refuse(words[~words.isin([*MISSING, *TRUTH])], f"which is no number: {plain}")
        self.refuse(self.marked["," if mark == "." else "."], f"but the decimal mark is taken to be {mark!r}: {plain}")
        if not gaps:
            cure = "but every step needs a number: fill it in, or give data.missing=NA to carry the last one forward"
            self.refuse(values[values.isna()], cure)
        self.refuse(values[values.abs() > np.finfo(np.float32).max], "which is too large for float32: scale it down")
        return values.to_numpy()

    def has_dates(self) -> bool:
        return as_numbers(self.cells.iloc[:1]).hasnans or all(map(MONTH.fullmatch, self.cells))

    def seconds(self, cure: str) -> np.ndarray:
        """Of dates, or of times of day. The whole column must show which of a date's numbers is the month."""
        import pandas as pd

        cells = [_as_iso(cell) for cell in self.cells.tolist()]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that a date does not suit dayfirst
            guesses = {pd.tseries.api.guess_datetime_format(cells[0], first) for first in (False, True)} - {None}
        forms = ["ISO8601"] if cells[0][:4].isdigit() or not guesses else sorted(guesses)
        readings = [pd.to_datetime(cells, format=form, utc=True, errors="coerce") for form in forms]
        best, *others = sorted(readings, key=lambda reading: reading.isna().sum())
        cure = f"write every date as in 2024-01-31 13:05:00, or {cure}"
        kind = "number, and no date" if best.isna()[0] else f"date like that on line {self.cells.index[0]}"
        self.refuse(self.cells[best.isna()], f"which is no {kind}: {cure}")
        if others and not others[0].hasnans:
            self.refuse(self.cells[others[0] != best], f"in which either number may be the month: {cure}")
        return best.as_unit("us").asi8 / 1e6


def as_numbers(cells: Collection[str]) -> Series:
    """float64, and NaN for all but a finite number with either decimal mark and no other separator."""
    import pandas as pd

    texts = pd.Series(cells, dtype=object).str.replace(",", ".")
    # Before version 3, pandas's own values can be off in their last digit.
    return texts.where(np.isfinite(pd.to_numeric(texts, errors="coerce").astype(float))).astype(float)


def decimal_mark(columns: Sequence[Column], separator: str) -> str:
    """The commoner one. Where it could as well part thousands, the user must say."""
    mark = max(".,", key=lambda mark: sum(len(column.marked[mark]) for column in columns))
    ordinary = mark == "." and separator != ";"  # Here three decimal places need not be thousands.
    if ordinary and separator == ",":
        return mark
    if all(THOUSANDS.fullmatch(cell) for column in columns for cell in column.marked[mark]):
        name = "comma" if mark == "," else "point"
        cure = f"give data.decimal={name} for the first, or save the file without thousands separators"
        for column in columns:
            if not ordinary or _groups_thousands(column.cells):
                column.refuse(column.marked[mark], f"whose {name} may mark decimals or thousands: {cure}")
    return mark


def _groups_thousands(cells: Series) -> bool:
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
    if len(cell) < len("2024-1"):  # pandas would take a stray number for a year, and "now" for the time of reading.
        return ""
    return DAY.sub(r"\1 ", cell).replace(",", ".") if cell[:4].isdigit() else cell


def read_columns(path: Path, wanted: Collection[str], encoding: str) -> tuple[list[Column], str]:
    """The header is the row, near the top, that has most of ``wanted``. Also gives the separator that shows them."""
    import pandas as pd

    text, spelling = _text(path, encoding), {name.casefold(): name for name in wanted}
    numbered = bool(wanted) and not as_numbers(wanted).hasnans
    candidates = []
    for separator in SEPARATORS:
        widest = 0
        for line, cells in itertools.islice(_rows(path, text, separator), HEADER_WITHIN):
            # Any row may hold the numbers that name numbered columns, so their header is the first row of its width.
            if not numbered or _width(cells) > widest:
                widest = _width(cells)
                likeness = len(spelling.keys() & map(str.casefold, cells)), sum(cell[:1].isalpha() for cell in cells)
                candidates.append((likeness, separator, line, cells))
    if not candidates:
        raise InputError(f"{path} is empty: give a header with the columns' names, then a row for each step.")
    _, separator, start, written = max(candidates, key=lambda candidate: candidate[0])
    # Case counts only where it tells two columns apart.
    header = [name if (asked := spelling.get(name.casefold(), name)) in written else asked for name in written]
    names = [name for name in header if name]
    if missing := sorted(set(wanted) - set(names)):
        raise InputError(
            f"{path} has no column {missing[0]!r}. Its header seems to be line {start}: {', '.join(names):.200}. "
            + (suggest(missing[0], names, list_all=False) or "Name one of those, or add a header.")
        )

    # Where files were joined, the header comes again.
    body = {line: cells for line, cells in _rows(path, text, separator, after=start) if cells != written}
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
    word = next(cell for cell in rows[-1] if cell)
    if TOTAL.fullmatch(word) and not any(word in row for row in rows[:-1]):
        raise InputError(f"{path}, line {max(body)} begins with {word!r}, and so seems to be no step: remove it.")
    table = pd.DataFrame([cells[:width] for cells in rows], list(body), dtype=object)
    return [Column(path, name, table[index]) for index, name in enumerate(header) if name], separator


def _width(cells: Sequence[str]) -> int:
    return max(index for index, cell in enumerate(cells, 1) if cell)


def clean(text: str) -> str:
    """With one spelling of accents and of the minus sign."""
    return unicodedata.normalize("NFC", text).replace("\u2212", "-")


def _text(path: Path, encoding: str) -> str:
    """Under the default ``encoding``, a file may also be in UTF-16 or UTF-32, which its first bytes show."""
    cure = "Save it as CSV UTF-8, or name its encoding, as in data.encoding=cp1252."
    with reading(path):
        content = path.read_bytes()
    try:
        encoding = json.detect_encoding(content) if encoding == "utf-8" else encoding
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeError as error:
        line = f", at line {error.object[: error.start].count(10) + 1}" if isinstance(error, UnicodeDecodeError) else ""
        raise InputError(f"{path} is not text in {encoding}{line}. {cure}") from None
    except LookupError:
        raise InputError(f"data.encoding={encoding} is no encoding: give one such as utf-8, cp1252, utf-16.") from None
    if "\0" in text:
        raise InputError(f"{path} is not text in {encoding}, since it holds zero bytes. {cure}")
    return clean(text.replace("\ufeff", ""))


def _rows(path: Path, text: str, separator: str, after: int = 0) -> Iterator[tuple[int, Row]]:
    """The rows that are not empty, with their lines. Only ``after`` a header is the separator sure enough to refuse."""
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            if line > after and any(cells := tuple(map(str.strip, row))):
                if after and reader.line_num > line and _swallows_rows(row, separator):
                    raise csv.Error("a quote is not closed")
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if after:
            raise InputError(f"{path}, line {line} cannot be read ({error}): close or remove its quote.") from None


def _swallows_rows(row: Sequence[str], separator: str) -> bool:
    """Whether several of a row's lines look like whole rows, as they do between two ditto marks."""
    return sum(line.count(separator) >= max(1, len(row) - 1) for line in separator.join(row).split("\n")) > 1
