"""One job of Hydra's: a single run, or a cell of a sweep. Launchers pickle ``run_job`` and call it elsewhere."""

import gc
import sys
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast, get_args

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from snn.api.cells import checked_in_folder, refused_folder
from snn.api.checking import checked_config
from snn.api.sweep import own_device
from snn.cluster import placement
from snn.config.building import build_task
from snn.config.schema import CellNames, Config, neutral_keys
from snn.errors import InputError, NotFiniteError, check_choice
from snn.runs.folder import CONFIG
from snn.runs.ownership import claim, claim_sweep, write_error


class ConfigError(InputError):
    """The config itself was refused, so the way in which its files were saved may be the cause."""


class Failure(BaseException):
    """Carries a single run's error past Hydra, which would print a line of its own for an ``Exception``."""


class SweepCheck(Callback):
    """Hydra calls it when it knows the sweep's folder, and has written nothing yet.

    ``swept`` are the keys that the command line sweeps. As part of Hydra's config they reach every launcher's jobs.
    """

    def __init__(self, swept: Sequence[str] = ()) -> None:
        self.swept = swept

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        names = config.get("cell_names", "long")
        try:
            check_choice("cell_names", names, get_args(CellNames))
            claim_sweep(Path(str(config.hydra.sweep.dir)), OmegaConf.to_yaml(config))
        except InputError as error:
            raise Failure(error) from None  # Of a callback's ``Exception`` Hydra only warns.
        given = {override.key_or_group for override in _parsed(config.hydra.overrides.task)}
        fixed = given - {*self.swept} - neutral_keys({"data": {}})
        if names == "long" and fixed and "cell_names" not in given:
            print("Each cell's folder is named by all overrides. Add cell_names=short to name it by what varies.")


def run_trusting_job(node: DictConfig) -> float | None:
    """With ``--trust``. Hydra and its launchers need a plain function."""
    return run_job(node, trust=True)


def run_job(node: DictConfig, *, trust: bool = False) -> float | None:
    """Train, and return the task's first metric on the validation split, for a sweeper."""
    job = HydraConfig.get()
    overrides = by_key(_parsed(job.overrides.task))
    values = cast(dict[str, Any], OmegaConf.to_container(node, resolve=True, throw_on_missing=True))
    sweeping = job.mode == RunMode.MULTIRUN
    if sweeping and placement().count > 1 and placement().address is None:
        raise InputError("A sweep cannot run under torchrun. Start torchrun once for each cell, with sweep_dir.")
    if sweeping and values.get("run_dir") and not OmegaConf.is_interpolation(node, "run_dir"):
        raise InputError("All cells of a sweep would share run_dir. Give sweep_dir, and each gets a folder under it.")
    if not sweeping and "sweep_dir" not in overrides:
        values["sweep_dir"] = None
    swept, config = _swept(job) if sweeping else [], None
    try:
        config = checked_in_folder(values, overrides, lambda values: _check(values, overrides, trust), swept)
        with own_device(config) as config:
            return _run_cell(config, trust) if sweeping else _run(config, trust=trust)
    except Exception as error:
        if not sweeping:
            raise Failure(error) from None
        folder = Path(str(config.run_dir)) if config else refused_folder(values, overrides, swept)
        _note_failure(folder.expanduser(), error)
        raise  # Hydra goes on with the other cells, and at the end raises the first error.


def by_key(overrides: Sequence[Override]) -> dict[str, object]:
    return {override.key_or_group: "removed" if override.is_delete() else override.value() for override in overrides}


def _parsed(arguments: Iterable[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(list(arguments))


def _swept(job: Any) -> list[str]:
    """The keys that vary in this job's sweep: by the command line, or by a config file's ``hydra.sweeper.params``."""
    listed = _parsed(f"{key}={values}" for key, values in (job.sweeper.get("params") or {}).items())
    return [*job.callbacks.snn.swept, *(override.key_or_group for override in listed if override.is_sweep_override())]


def _check(values: dict[str, Any], overrides: dict[str, object], trust: bool) -> Config:
    try:
        return checked_config(values, overrides, trust=trust)
    except InputError as error:
        raise ConfigError(str(error)) from None


def _run(config: Config, *, trust: bool) -> float | None:
    from snn.train.fit import train  # TensorBoard imports TensorFlow if that is there, and a refusal should be quick.

    return train(config, trust=trust)[1][f"val_{build_task(config).metrics[0].name}"]


def _run_cell(config: Config, trust: bool) -> float | None:
    try:
        score = _run(config, trust=trust)
    except Exception as error:
        failure = _without_frames(error)
    else:
        if torch.cuda.is_initialized():
            _free_memory(config)
        return score
    _free_memory(config)
    raise failure


def _without_frames(error: Exception) -> Exception:
    """Hydra keeps a cell's error until the sweep ends, and its frames hold the model and every activation."""
    if not isinstance(error, InputError | NotFiniteError | OSError):
        traceback.print_exception(error)
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _free_memory(config: Config) -> None:
    """The process lives on, and its GPU's next cell may be another's."""
    if config.compile:
        torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def _note_failure(folder: Path, error: Exception) -> None:
    print(f"The cell {folder} failed, and the sweep goes on: {error}", file=sys.stderr)
    if not (folder / CONFIG).exists():  # Otherwise the trainer has written the reason, or the folder is another run's.
        with suppress(InputError, OSError), claim(folder):  # The cell's own error is the one to show.
            write_error(folder, error)
