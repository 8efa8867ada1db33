"""One job of Hydra's: a single run, or a cell of a sweep. Launchers pickle ``run_job`` and call it elsewhere."""

import dataclasses
import gc
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from snn.cli.sweep import cell_name, check_sweep_folder, free_device
from snn.cluster import placement
from snn.config.building import build_task, validate_config
from snn.config.schema import Config, neutral_keys, parse_config
from snn.config.signatures import parameters
from snn.errors import InputError, NotFiniteError
from snn.hardware import choose_device
from snn.runs.folder import CONFIG
from snn.runs.inherited import given_state
from snn.runs.ownership import claim, write_error
from snn.train.messages import log_to_console


class ConfigError(InputError):
    """The config itself was refused, so the way in which its files were saved may be the cause."""


class Failure(BaseException):
    """Carries a single run's error past Hydra, which would print a line of its own for an ``Exception``."""


class SweepCheck(Callback):
    """Hydra calls it when it knows the sweep's folder, and has written nothing yet."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            check_sweep_folder(Path(str(config.hydra.sweep.dir)))
        except InputError as error:
            raise Failure(error) from None  # Of a callback's ``Exception`` Hydra only warns.


def run_job(node: DictConfig) -> float | None:
    """Train, and return the task's first metric on the validation split, for a sweeper."""
    job = HydraConfig.get()
    overrides = OverridesParser.create().parse_overrides(list(job.overrides.task))
    values = cast(dict[str, Any], OmegaConf.to_container(node, resolve=True, throw_on_missing=True))
    sweeping = job.mode == RunMode.MULTIRUN
    if sweeping and placement().count > 1 and placement().address is None:
        raise InputError("A sweep cannot run under torchrun. Start torchrun once for each cell, with sweep_dir.")
    if sweeping and values.get("run_dir") and not OmegaConf.is_interpolation(node, "run_dir"):
        raise InputError("All cells of a sweep would share run_dir. Give sweep_dir, and each gets a folder under it.")
    if not sweeping and all(override.key_or_group != "sweep_dir" for override in overrides):
        values["sweep_dir"] = None
    if values.get("sweep_dir") and not values.get("run_dir"):
        values["run_dir"] = str(Path(str(values["sweep_dir"]), cell_name(overrides, neutral_keys(values))))
    try:
        with _own_device(_check(values, overrides)) as config:
            return _run_cell(config) if sweeping else _run(config)
    except Exception as error:
        if not sweeping:
            raise Failure(error) from None
        _note_failure(Path(values["run_dir"]).expanduser(), error)
        raise  # Hydra goes on with the other cells, and at the end raises the first error.


def _check(values: dict[str, Any], overrides: Sequence[Override]) -> Config:
    try:
        config = parse_config(values, trust=True)
        if config.init_from is not None:
            skip = {*config.init_skip, *given_state(config, _given_keys(config, overrides))}
            config = parse_config(values | {"init_skip": sorted(skip)}, trust=True)
        with log_to_console(placement().rank == 0):
            validate_config(config)
    except InputError as error:
        raise ConfigError(str(error)) from None
    return config


def _given_keys(config: Config, overrides: Sequence[Override]) -> list[str]:
    """The overrides' keys, and those of the neuron and the norm that a config file gives by leaving their defaults."""
    keys = [override.key_or_group for override in overrides]
    for part in (config.neuron, config.norm):
        values = part.options | part.shared
        declared = parameters(part.function).values()
        keys += [f"{part.group}.{p.name}" for p in declared if values.get(p.name, p.default) != p.default]
    return keys


@contextmanager
def _own_device(config: Config) -> Iterator[Config]:
    """With ``devices``, the config on one of them, which no other cell has meanwhile."""
    if not config.devices:
        yield config
        return
    if config.sweep_dir is None or config.device not in ("auto", "cuda"):
        raise InputError("devices shares GPUs among the cells of a sweep. For one run, give device=cuda:N.")
    for index in config.devices:
        choose_device(f"cuda:{index}")
    with free_device(Path(config.sweep_dir).expanduser(), config.devices) as index:
        yield dataclasses.replace(config, device=f"cuda:{index}")


def _run(config: Config) -> float | None:
    from snn.train.fit import train  # TensorBoard imports TensorFlow if that is there, and a refusal should be quick.

    return train(config)[f"val_{build_task(config).metrics[0].name}"]


def _run_cell(config: Config) -> float | None:
    try:
        score = _run(config)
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
        with suppress(InputError, OSError), claim(folder, cell=True):  # The cell's own error is the one to show.
            write_error(folder, error, cell=True)
