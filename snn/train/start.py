"""Before a run trains: its config and folder, and whether what is there was made from today's code and data."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from snn.config.build import load_splits, validate_config
from snn.config.defaults import Defaults, current_defaults
from snn.config.follow import follow
from snn.config.options import TARGET, as_node, is_absent
from snn.config.schema import Config, Request
from snn.errors import InputError
from snn.hardware import placement
from snn.models.spec import Spec
from snn.runs import provenance
from snn.runs.checkpoint import LAST, find_checkpoint, read_checkpoint
from snn.runs.folder import RESULTS, read_defaults, read_results
from snn.runs.provenance import Provenance
from snn.runs.saved import read_teacher, teacher_checksum
from snn.runs.sweep import Cell
from snn.train.progress import log_to_console

_log = logging.getLogger(__name__)

FOLDERS = ("run_dir", "sweep_dir")


def configure(request: Request, defaults: Defaults | None = None) -> Config:
    """The checked config of a run, with a cell's folder as its ``run_dir``."""
    cell = Cell.of(request)
    if cell:  # A refused cell should leave no folder, so for now it has the one that is there, or a name.
        folder = cell.known(cell.neighbours()) or cell.long_folder
        request = dataclasses.replace(request, values=request.values | {"run_dir": str(folder)})
    with log_to_console(placement().rank == 0):
        config = follow(request, defaults or defaults_of(request), _pretrained(request))
        validate_config(config)
    run_dir = str(cell.folder(config)) if cell else config.run_dir
    return dataclasses.replace(config, run_dir=run_dir, values=config.values | {"run_dir": run_dir})


def defaults_of(request: Request) -> Defaults:
    """Those that the run began under, or else its sweep, so that an upgrade changes neither."""
    run, sweep = (Path(str(name)).expanduser() if (name := request.values.get(key)) else None for key in FOLDERS)
    recorded = read_defaults(run) if run else None
    if recorded is None and sweep:  # What followed another cell's data is that cell's alone.
        cells = filter(None, map(read_defaults, sorted(sweep.glob("*"))))
        recorded = next((cell.following(None) for cell in cells), None)
    return recorded.over(current_defaults()) if recorded else current_defaults()


def _pretrained(request: Request) -> Spec | None:
    """The model that the run starts from. One that has begun needs it no more: its checkpoint has all that it took."""
    finetune, init_from, run_dir = (request.values.get(key) for key in ("finetune", "init_from", "run_dir"))
    saved = is_absent(as_node("model", request.values.get("model", {})).get(TARGET)) and request.module is None
    if not (finetune or init_from or saved):
        return None
    own = Path(str(run_dir), LAST).expanduser()
    try:
        path = find_checkpoint(str(finetune or init_from or own))
    except InputError as error:
        if run_dir is None or not own.is_file():
            if finetune not in (None, init_from):
                raise InputError(f"finetune={error}") from None
            return None  # Only the first process need see those weights.
        path = own
    return read_checkpoint(path).spec


def check_finished(config: Config, folder: Path, results: Mapping[str, Any]) -> None:
    then, now = provenance.recorded(results), provenance.of_code(config)
    objects = [part for part in config.own_parts if part.given and provenance.is_fileless(part)]
    if any(part.group == "data" for part in objects):
        now = provenance.with_data(now, config, _fingerprints(config, folder))
    elif then.data and config.has_own_data and _changed_since(Path(config.data.root).expanduser(), folder / RESULTS):
        with suppress(InputError):  # A finished run needs no data.
            now = provenance.with_data(now, config, _fingerprints(config, folder))
    if config.teacher is not None:
        with suppress(InputError):  # Nor does it need its teacher.
            now.code.update(teacher_checksum(config, read_teacher(config, folder)))
    if changes := now.changes(then.latest() if objects else then):
        key = "sweep_dir" if config.sweep_dir else "run_dir"
        text = f"{folder} was made from {' and '.join(changes)}, and is not trained again."
        if objects:  # The program would go on with a model and scores that are not of its objects.
            raise InputError(f"{text} For today's result, give another {key}. snn.load opens the old one.")
        _log.warning("%s For today's result, give another %s.", text, key)


def _fingerprints(config: Config, folder: Path) -> list[int | None]:
    """Of the splits that the finished run in ``folder`` would have today."""
    own = read_checkpoint(folder).spec.learnt if any(folder.glob("*.pt")) else None
    return provenance.fingerprints(load_splits(config, own=own)[1:])


def check_sweep(config: Config, folder: Path, now: Provenance) -> None:
    differing = {}
    for cell in sorted(Path(config.sweep_dir).expanduser().glob("*")) if config.sweep_dir else ():
        with suppress(InputError):  # It is unfinished, or no run.
            if cell != folder and (changes := now.changes(provenance.recorded(read_results(cell)))):
                differing[cell.name] = changes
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
