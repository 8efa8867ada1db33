"""A run's CSV by epoch, also after a spreadsheet has saved it again."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from snn.errors import InputError
from snn.report.groups import Group
from snn.runs.folder import EPOCHS

Curves = dict[str, np.ndarray]
"""Columns from epoch 1 on."""

THRESHOLD = "threshold/"
_REQUIRED = ("epoch", "train_loss", "train_accuracy")


def read_curves(groups: Sequence[Group]) -> tuple[dict[Group, list[Curves]], list[str]]:
    """Each group's curves, and a note for each file that cannot be read."""
    curves: dict[Group, list[Curves]] = {group: [] for group in groups}
    notes = []
    for group in groups:
        for run in group.runs:
            try:
                curves[group].append(_read(run.folder / EPOCHS))
            except (OSError, ValueError, csv.Error) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                notes.append(f"The curves leave out {run.folder / EPOCHS}: {cause}. The run's results still count.")
    return curves, notes


def _read(path: Path) -> Curves:
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    lines = [line for line in text.splitlines() if line.strip(',;\t" ')]
    start = next((index for index, line in enumerate(lines) if "train_loss" in line), None)
    if start is None or start == len(lines) - 1:
        raise InputError("it has no rows under a header with train_loss")
    delimiter = max(",;\t", key=lines[start].count)
    header, *rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    if any(len(row) != len(header) for row in rows):
        raise InputError("a row is longer or shorter than the header")
    columns = {
        name: np.array([float(row[index].replace(",", ".")) for row in rows])
        for index, name in enumerate(map(str.strip, header))
        if name in (*_REQUIRED, "val_accuracy") or name.startswith(THRESHOLD)
    }
    if absent := [name for name in _REQUIRED if name not in columns]:
        raise InputError(f"it has no column {absent[0]}")
    order = np.argsort(columns["epoch"])
    if columns["epoch"][order].tolist() != list(range(1, len(rows) + 1)):
        raise InputError("an epoch is missing or repeated")
    for name, values in columns.items():
        if not np.isfinite(values).all() or (name.endswith("accuracy") and not 0 <= min(values) <= max(values) <= 1):
            raise InputError(f"its {name} is out of range")
    return {name: values[order] for name, values in columns.items()}
