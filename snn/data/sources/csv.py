"""A CSV file as spreadsheets save it, with a row for each step; or a folder with a ``train.csv`` and a ``test.csv``.

Training and prediction both read through ``Table``. What could be read in two ways is refused, with its line.
"""

import csv
import io
import itertools
import json
import logging
import math
import re
import shlex
import unicodedata
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from snn.data import marks
from snn.data.arrays import from_sequences
from snn.data.dataset import Dataset
from snn.data.readers import found_by_path
from snn.data.sources.folder import SPLIT_NAMES, entries
from snn.data.splits import SPLITS, check_test_fraction
from snn.errors import InputError, suggest
from snn.registry import register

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
AMOUNT = re.compile(r"\W{0,3}[0-9][0-9.,'\s]*\D{0,5}")  # such as $1,200.50 or 12 kg
HALF_A_DAY = 12 * 3600
INPUT_KEYS = ("sequence", "features", "time", "decimal", "encoding")  # those of a Table that a prediction needs

Decimal = Literal["auto", "point", "comma"]
Names = str | int | tuple[str | int, ...] | None  # pandas numbers the columns that have no name.


class Rows(NamedTuple):
    """Those of a sequence, or of a stretch of one series."""

    x: np.ndarray
    y: np.ndarray
    group: str
    marks: np.ndarray

    def cut(self, rows: slice | np.ndarray) -> "Rows":
        return Rows(self.x[rows], self.y[rows], self.group, self.marks[rows])


_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Column:
    """``cells`` has the text of each row, indexed by its line in the file."""

    path: Path
    name: str
    cells: Series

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

    def numbers(self, mark: str, cure: str, *, gaps: bool = False) -> np.ndarray:
        """float64, with True as 1. With ``gaps``, a missing value is NaN. ``cure`` is for a cell of text."""
        words = self.cells[self.values.isna()].str.lower()
        values = self.values.fillna(words.map(TRUTH))
        plain = f"save plain numbers with one decimal mark and no thousands separators, or {cure}"
        self.refuse(words[~words.isin([*MISSING, *TRUTH])], f"which is no number: {plain}")
        self.refuse(self.marked["," if mark == "." else "."], f"but the decimal mark is taken to be {mark!r}: {plain}")
        if not gaps:
            self.refuse(values[values.isna()], "but every step needs a number: fill it in, or remove the row")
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


@dataclass
class Table:
    """A file, and the keys under ``data`` that say how to read it."""

    path: Path
    sequence: str | None
    features: Names
    time: str | None
    decimal: Decimal
    encoding: str
    target: Names = None
    split: str | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        named = as_names(self.sequence, self.time, self.split, self.group, self.features, self.target)
        self.columns, self.separator = read_columns(self.path, named, self.encoding)
        self.lines = self.columns[0].cells.index.to_numpy()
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
        """float32 ``[rows, features]``."""
        if not self.features:
            raise InputError(f"{self.path} has no column left for the features: add one, or give data.features.")
        cure = "leave the column out of data.features, which by default has all that no other key names"
        return np.stack([column.numbers(self.mark, cure) for column in self.named(self.features)], 1).astype(np.float32)

    def targets(self) -> np.ndarray:
        """``[rows]`` or ``[rows, targets]``: numbers with NaN for none, or else names with "" for none."""
        first, *others = columns = self.named(self.target)
        cells, numbers = set(first.cells.unique()), set(first.cells[first.values.notna()].unique())
        words = {cell for cell in cells - numbers if cell.lower() not in MISSING}
        # Among fractions, a word is a slip. Among whole numbers it may be one more class.
        slips = len(words) < len(numbers) and not all(number.lstrip("+-").isdigit() for number in numbers)
        amounts = all(map(AMOUNT.fullmatch, words)) and len(cells) > min(50, len(self.lines) / 2)
        if words and not (others or slips or amounts):
            if gaps := sorted(cells - numbers - words - {""}):
                _log.warning(f"In {self.path}, {gaps[0]} in {first.name} is read as no label. If a class, rename it.")
            return first.cells.mask(first.cells.isin(gaps), "").to_numpy(str)
        cure = "leave the cell empty for a step that has no target"
        values = np.stack([column.numbers(self.mark, cure, gaps=True) for column in columns], 1)
        return values if others else values[:, 0]

    def sequences(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Each sequence's ``rows`` in the order of time, by its name. Without a sequence column there is one, ""."""
        sequences = {"": rows}
        for column in self.named(self.sequence):
            names = column.cells.iloc[rows]
            column.refuse(names[names == ""], "but every row needs its sequence: fill it in, or remove the row")
            places = names.groupby(names).indices
            sequences = {name: rows[places[name]] for name in names.unique()}
        return self._sorted(sequences) if self.time else sequences

    def _sorted(self, sequences: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        [column], cure = self.named(self.time), "leave data.time out to take the rows in the file's order"
        times = column.seconds(cure) if column.has_dates() else column.numbers(self.mark, cure)
        undated = CLOCK.match(column.cells.iloc[0])
        for name, rows in sequences.items():
            if undated and ((steps := np.diff(times[rows])) < 0).any():
                jumps = column.cells.iloc[rows[1:][np.abs(steps) > HALF_A_DAY]]
                column.refuse(jumps, f"which may lie beyond midnight: add the date, or {cure}")
            sequences[name] = rows = rows[times[rows].argsort(kind="stable")]
            if len(same := np.flatnonzero(np.diff(times[rows]) == 0)):
                cure = "remove one of the two rows, or name the column that tells sequences apart in data.sequence"
                column.refuse(column.cells.iloc[rows[same + 1]], f"as on line {self.lines[rows[same[0]]]}: {cure}")
        return sequences

    def parts(self, timesteps: int) -> dict[str, list[Rows]]:
        """The sequences of each split that the file marks, or all as the training split."""
        x, y = self.inputs(), self.targets()
        groups = np.full(len(x), "")
        for column in self.named(self.group):
            column.refuse(column.cells[column.cells == ""], "but every row needs its group: fill it in")
            groups = column.cells.to_numpy(str)
        parts: dict[str, list[Rows]] = {}
        for split, own in self._split_rows().items():
            # Without a sequence column, each group is a series of its own. With one, groups may share its names.
            found = [
                each
                for group in dict.fromkeys(groups[own])
                for each in self.sequences(own[groups[own] == group]).items()
            ]
            name, rows = max(found, key=lambda pair: len(pair[1]))
            if self.sequence and timesteps and len(rows) > timesteps:
                raise InputError(
                    f"{self.path}: the longest sequence, {self.sequence} {name!r} from line {self.lines[rows.min()]}, "
                    f"has {len(rows)} rows, and is over timesteps={timesteps}. Train with timesteps={len(rows)}."
                )
            by_name = np.argsort(self.features)  # so that the marks hold when the columns move
            parts[split] = [
                Rows(
                    x[rows],
                    y[rows],
                    groups[rows[0]],
                    np.array([marks.mark(x[rows][:, by_name])])
                    if self.sequence
                    else marks.of_rows(x[rows][:, by_name]),
                )
                for _, rows in found
            ]
        return parts

    def _split_rows(self) -> dict[str, np.ndarray]:
        if not self.split:
            return {"train": np.arange(len(self.lines))}
        [column] = self.named(self.split)
        splits = column.cells.str.lower().map({word: name for name in SPLITS for word in SPLIT_NAMES[name]})
        column.refuse(splits[splits.isna()], "but must be train, val or test")
        parts = {name: rows for name in SPLITS if len(rows := np.flatnonzero(splits == name))}
        if "train" not in parts or len(parts) == 1:
            lacking = "test" if "train" in parts else "train"
            raise InputError(f"{self.path} has no row whose {self.split} is {lacking}: mark some as that.")
        return parts


def as_names(*keys: Names) -> tuple[str, ...]:
    listed = ([key] if isinstance(key, str | int) else key or () for key in keys)
    return tuple(clean(str(name)).strip() for names in listed for name in names)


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
    group: str | None = None,
) -> Dataset:
    check_test_fraction(test_fraction)
    files = find_files(root)
    file = files.pop("train")
    if split and files:
        raise InputError(f"data.split={split} and {[*files.values()][-1]} both give a split: leave one out.")
    table = Table(file, sequence, features, time, decimal, encoding, target, split, group)
    if not as_names(target):
        header = [column.name for column in table.columns]
        raise InputError(
            f"data.target must name the column to predict, as in {shlex.quote(f'data.target={header[-1]}')}, and "
            f"data.sequence any that tells sequences apart. {file} has the columns {', '.join(header):.200}."
        )
    parts = table.parts(timesteps)
    parts |= {name: replace(table, path=path).parts(timesteps)["train"] for name, path in files.items()}
    drawn = "test" not in parts
    note = "" if drawn else f"The test split is {files.get('test') or f'marked by {split}'}."
    if drawn and sequence and len(parts["train"]) == 1:
        raise InputError("The data has one sequence, and no test split: leave data.sequence out to cut it in windows.")
    if not sequence:
        if drawn and not group:
            [series] = parts["train"]
            cut = len(series.x) - max(1, round(test_fraction * len(series.x)))
            if cut < 1:
                raise InputError(f"The data has {len(series.x)} row(s), too few to hold a test split out: add rows.")
            parts |= {"train": [series.cut(slice(cut))], "test": [series.cut(slice(cut, None))]}
        parts = {
            name: [each.cut(rows) for each in part for rows in windows(np.arange(len(each.x)), timesteps)]
            for name, part in parts.items()
        }
        note = f"With no data.sequence the rows are one series, cut into windows of {timesteps} steps. {note}"
    every = [rows for name in SPLITS for rows in parts.get(name, ())]
    if len({rows.y.dtype.kind for rows in every}) > 1:
        raise InputError(f"In {root}, {target} holds names in one file and numbers in the other: write both alike.")
    x, y = ({name: [rows[side] for rows in parts[name]] for name in SPLITS if name in parts} for side in (0, 1))
    width = max(len(rows.marks) for rows in every)
    dataset = from_sequences(
        x,
        y,
        timesteps,
        test_fraction=test_fraction,
        groups=[rows.group for rows in every] if group else None,
        known_by=np.stack([np.pad(rows.marks, (0, width - len(rows.marks))) for rows in every]),
    )
    names = as_names(table.features)
    return replace(
        dataset,
        preprocess=replace(dataset.preprocess, features=names),
        columns=list(as_names(target)),
        note=f"The features are {', '.join(names):.300}. {note}".strip(),
        test_fraction=test_fraction if drawn else None,
        series=not sequence,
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
