"""A run's CSV by epoch, as the trainer wrote it."""

import csv
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from snn.errors import InputError
from snn.report.groups import Group
from snn.runs.folder import EPOCHS

Curves = dict[str, np.ndarray]
"""Every column, from epoch 1 on. NaN where an epoch did not record it, and for a parameter that got no gradient."""

_THRESHOLD, _PARAMETER, _RATE = "threshold/", "parameter/", "firing_rate/"


def read_curves(groups: Sequence[Group]) -> tuple[dict[Group, list[Curves]], list[str]]:
    """Each group's curves, and a note for each file that cannot be read."""
    curves: dict[Group, list[Curves]] = {group: [] for group in groups}
    notes = []
    for group in groups:
        for run in (run for run in group.runs if run.trained):
            try:
                curves[group].append(_without(_read(run.folder / EPOCHS), run.without_gradient))
            except (OSError, ValueError, csv.Error) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                notes.append(f"The curves leave out {run.folder / EPOCHS}: {cause}. The run's results still count.")
    return curves, notes


def threshold_curves(curves: Curves) -> list[np.ndarray]:
    """A curve for each layer that has a threshold, from input to output."""
    return list(_under(_THRESHOLD, curves).values())


def parameter_curves(curves: Curves) -> dict[str, list[np.ndarray]]:
    """By the name of a neuron's parameter, a curve for each layer of neurons. It is NaN in one that has none."""
    blank = dict.fromkeys(_under(_RATE, curves), np.full(len(curves["epoch"]), np.nan))
    names = dict.fromkeys(column.partition("/")[0] for column in _under(_PARAMETER, curves))
    return {name: list((blank | _under(f"{_PARAMETER}{name}/", curves)).values()) for name in names}


def _under(prefix: str, curves: Curves) -> Curves:
    return {column.removeprefix(prefix): curve for column, curve in curves.items() if column.startswith(prefix)}


def _without(curves: Curves, parameters: Collection[tuple[str, str]]) -> Curves:
    """The flat line of a parameter that got no gradient would pass for a learnt value."""
    columns = {f"{_PARAMETER}{name}/{layer}" for name, layer in parameters}
    columns |= {_THRESHOLD + layer for name, layer in parameters if name == "threshold"}
    return {column: curve * np.nan if column in columns else curve for column, curve in curves.items()}


def _read(path: Path) -> Curves:
    text = path.read_text(encoding="utf-8-sig")
    header, *rows = list(csv.reader(text.splitlines())) or [[]]
    if header[:1] != ["epoch"] or "train_loss" not in header or len(set(header)) < len(header):
        raise InputError("its first line is not the header that the run wrote")
    if not rows or not text.endswith("\n") or any(len(row) != len(header) for row in rows):
        raise InputError("it is cut short, or a row does not match the header")
    table = np.array([[float(cell or "nan") for cell in row] for row in rows])
    columns = dict(zip(header, table.T, strict=True))
    if columns["epoch"].tolist() != list(range(1, len(rows) + 1)):
        raise InputError("an epoch is missing, repeated or out of order")
    if not np.isfinite(columns["train_loss"]).all():
        raise InputError("a train_loss is missing or not finite")
    return columns
