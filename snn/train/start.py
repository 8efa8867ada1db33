"""Before a run trains: its config, and its folder in a sweep."""

import dataclasses
from pathlib import Path

from snn.config.build import validate_config
from snn.config.defaults import Defaults, current_defaults
from snn.config.follow import follow
from snn.config.options import TARGET, as_node, is_absent
from snn.config.schema import Config, Request
from snn.errors import InputError
from snn.hardware import placement
from snn.models.spec import Spec
from snn.runs.checkpoint import LAST, find_checkpoint, read_checkpoint
from snn.runs.folder import read_defaults
from snn.runs.sweep import Cell
from snn.train.progress import log_to_console

FOLDERS = ("run_dir", "sweep_dir")


def configure(request: Request, defaults: Defaults | None = None) -> Config:
    """The checked config of a run, with a cell's folder as its ``run_dir``."""
    with log_to_console(placement().rank == 0):
        if (cell := cell_of(request)) is None:
            return _resolved(request, defaults)
        config, folder = cell.place(lambda folder: _resolved(_in(folder, request), defaults))
    values = config.values | {"run_dir": str(folder)}
    return dataclasses.replace(config, run_dir=str(folder), values=values, request=_in(folder, config.request))


def cell_of(request: Request) -> Cell | None:
    """A sweep names its new cells as it did its first, unless the user says otherwise."""
    if request.values.get("run_dir") or not request.values.get("sweep_dir"):
        return None
    values = request.values if "cell_names" in request.sources else defaults_of(request).complete({})
    return Cell(request.values, request.overrides, request.swept, values.get("cell_names") == "short")


def _resolved(request: Request, defaults: Defaults | None) -> Config:
    config = follow(request, defaults or defaults_of(request), _pretrained(request))
    validate_config(config)
    return config


def _in(folder: Path, request: Request) -> Request:
    return dataclasses.replace(request, values=request.values | {"run_dir": str(folder)})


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
    return read_checkpoint(path, as_node("model", request.values.get("model", {}))).spec
