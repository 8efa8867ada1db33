"""``snn.write_report``."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from snn.errors import InputError

Folder = str | os.PathLike[str]


def write_report(
    folders: Folder | Iterable[Folder],
    *,
    baseline: Mapping[str, Any] | str | Iterable[str] = (),
    output: Folder | None = None,
    force: bool = False,
) -> Path:
    """Average runs over their seeds and write tables and figures, as ``snn report`` does. Returns ``report.html``.

    Args:
        folders: A run's folder, or one with runs under it, or several.
        baseline: The values to compare with, such as ``{"neuron.learn_threshold": False}``, or ``"KEY=VALUE"``.
        output: The folder to write to. By default the first of ``folders``.
        force: Replace files that are not of an earlier report.
    """
    from snn.report import write  # ``import snn`` need not wait for it.
    from snn.report.settings import spell

    paths = [Path(path).expanduser() for path in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
    if not paths:
        raise InputError("folders is empty: give a sweep's folder, or run folders.")
    if isinstance(baseline, Mapping):
        baseline = [f"{key}={spell(value)}" for key, value in baseline.items()]
    arguments = [baseline] if isinstance(baseline, str) else list(baseline)
    folder = paths[0] if output is None else Path(output).expanduser()
    write.write_report(paths, arguments, folder, force=force, flag="force=True")
    return folder / "report.html"
