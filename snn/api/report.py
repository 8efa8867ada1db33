"""``snn.write_report``."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from snn.config.objects import describe_object
from snn.config.schema import flatten, spell
from snn.errors import InputError
from snn.registry import PARTS
from snn.report import write

Folder = str | os.PathLike[str]
Selection = Mapping[str, Any] | str | Iterable[str]


def write_report(
    folders: Folder | Iterable[Folder],
    *,
    baseline: Selection = (),
    columns: str | Iterable[str] | None = None,
    rows: Mapping[str, Selection] | None = None,
    output: Folder | None = None,
    force: bool = False,
) -> Path:
    """Write tables and figures of the mean ± standard deviation over seeds, as ``snn report`` does.

    Runs that differ only in their seed or ``data.fold`` form a group, which is one row. The tables are written as
    Markdown, CSV, LaTeX and HTML, and the figures as PDF and PNG.

    Args:
        folders: A run's folder, or one with runs under it, or several.
        baseline: The values to compare with, such as ``{"neuron.learn_threshold": False}``, or ``"KEY=VALUE"``. Each
            difference gets a paired 95% confidence interval.
        columns: The columns, in order: ``accuracy`` and ``val_accuracy`` (or the task's other metrics), ``parameters``,
            ``timesteps``, ``firing_rate``, ``synops``, ``macs``, ``energy``, ``energy_without_spikes``, ``time``,
            ``memory``, ``n``, or any config key.
        rows: By the name of a row, the values that select it, in the form of ``baseline``. A part may be given as the
            class that ``snn.fit`` got. The rows come in this order, and any others after them.
        output: The folder to write to. By default the first of ``folders``.
        force: Replace files that are not of an earlier report.

    Returns:
        The path of ``report.html``.

    Example:
        ```python
        for seed in range(3):
            for neuron in ("lif", "relu"):
                snn.fit({"model": "mlp", "neuron": neuron, "seed": seed, "trainer.epochs": 1, "sweep_dir": "runs/b"})
        page = snn.write_report(
            "runs/b",
            columns=["accuracy", "parameters", "timesteps", "synops", "energy"],
            rows={"LIF": {"neuron": "lif"}, "ANN": {"neuron": "relu"}},
        )
        ```
    """
    paths = [Path(path).expanduser() for path in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
    if not paths:
        raise InputError("folders is empty: give a sweep's folder, or run folders.")
    if not isinstance(rows, Mapping | None):
        raise InputError(f'rows is a {type(rows).__name__}: give a dict, such as {{"LIF": {{"neuron": "lif"}}}}.')
    names = columns.split(",") if isinstance(columns, str) else None if columns is None else list(map(str, columns))
    named = [[str(name), *_arguments(selection)] for name, selection in (rows or {}).items()]
    folder = paths[0] if output is None else Path(output).expanduser()
    values = _arguments(baseline)
    write.write_report(paths, values, folder, column_names=names, rows=named, force=force, flag="force=True")
    return folder / "report.html"


def _arguments(selection: Selection) -> list[str]:
    """As the command line has them."""
    if isinstance(selection, str):
        return [selection]
    if not isinstance(selection, Iterable):
        raise InputError(f'{selection!r} selects no runs: give their values, such as {{"neuron": "lif"}}.')
    if not isinstance(selection, Mapping):
        return list(map(str, selection))
    nodes = {
        key: describe_object(key, value)[0] if key in PARTS and not isinstance(value, str | Mapping) else value
        for key, value in selection.items()
    }
    return [f"{key}={spell(value)}" for key, value in flatten(nodes)]
