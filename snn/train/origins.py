"""Noticing that a run, or a cell of a sweep, was made from other code or data than there is now."""

import itertools
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from snn.config.build import load_splits
from snn.config.schema import Config
from snn.errors import InputError
from snn.runs import provenance
from snn.runs.folder import RESULTS
from snn.runs.provenance import Provenance
from snn.runs.saved import read_teacher, teacher_checksum

_log = logging.getLogger(__name__)


def check_finished(config: Config, folder: Path, results: Mapping[str, Any]) -> None:
    then, now = provenance.recorded(results), provenance.of_code(config)
    objects = [part for part in config.own_parts if part.given and provenance.is_fileless(part)]
    if any(part.group == "data" for part in objects):
        now = provenance.with_data(now, config, provenance.fingerprints(load_splits(config)[1:]))
    elif then.data and config.has_own_data and _changed_since(Path(config.data.root).expanduser(), folder / RESULTS):
        with suppress(InputError):  # A finished run needs no data.
            now = provenance.with_data(now, config, provenance.fingerprints(load_splits(config)[1:]))
    if config.teacher is not None:
        with suppress(InputError):  # Nor does it need its teacher.
            now.code.update(teacher_checksum(config, read_teacher(config, folder)))
    if changes := now.changes(then.latest() if objects else then):
        key = "sweep_dir" if config.sweep_dir else "run_dir"
        text = f"{folder} was made from {' and '.join(changes)}, and is not trained again."
        if objects:  # The program would go on with a model and scores that are not of its objects.
            raise InputError(f"{text} For today's result, give another {key}. snn.load opens the old one.")
        _log.warning("%s For today's result, give another %s.", text, key)


def check_sweep(config: Config, folder: Path, now: Provenance) -> None:
    cells = provenance.of_finished_cells(Path(config.sweep_dir).expanduser()) if config.sweep_dir else ()
    differing = {cell.name: changes for cell, then in cells if cell != folder and (changes := now.changes(then))}
    if differing:
        _log.warning(
            "Finished cells of this sweep were made from %s: %d of them, such as %s. snn report keeps them apart from "
            "this one. To average over all seeds, give another sweep_dir.",
            *(" and ".join(dict.fromkeys(itertools.chain(*differing.values()))), len(differing), next(iter(differing))),
        )


def _changed_since(root: Path, file: Path) -> bool:
    """Far cheaper than reading the data. A copy can keep its old time of modification, but not that of change."""
    then, paths = file.stat().st_mtime, (path for path in itertools.chain([root], root.rglob("*")) if path.exists())
    return any(max((status := path.stat()).st_mtime, status.st_ctime) >= then for path in paths)
