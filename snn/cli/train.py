"""``snn train``: a config is composed, once or for each cell of a sweep, and the trainer runs it."""

import argparse
import gc
import logging
import math
import re
import sys
import traceback
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast, get_args

import torch
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from snn.cli import config_files
from snn.cli.arguments import read_flags, read_override
from snn.config.defaults import CHOICES, CONFIGS, current_defaults, option_files
from snn.config.objects import Given
from snn.config.options import OF_PYTORCH, TARGET
from snn.config.resolve import INHERITED, given_sources
from snn.config.schema import LAYERS, CellNames, Config, Request, Source, flatten
from snn.errors import InputError, NotFiniteError, check_choice, suggest
from snn.hardware import placement
from snn.limits import CELLS, check_nesting, check_text, check_total
from snn.private import own_hydra
from snn.runs.folder import CONFIG
from snn.runs.ownership import claim, claim_sweep, write_error
from snn.runs.sweep import own_device
from snn.train.fit import train
from snn.train.progress import handling
from snn.train.start import cell_of, configure

_LAUNCHERS = {"joblib": "joblib", "submitit_slurm": "slurm", "submitit_local": "slurm"}
# A run writes its own folder, so Hydra makes none. As arguments, these hold for a user's primary config too.
_QUIET_HYDRA = (
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra.sweep.subdir=.",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
)


def main(arguments: Sequence[str]) -> None:
    parser = _parser()
    flags = read_flags(parser, arguments)
    sweeping = flags.multirun or "hydra.mode=MULTIRUN" in flags.overrides
    parsed = [read_override(argument, sweeping=sweeping) for argument in flags.overrides]
    main_folder, added = (path and Path(path).expanduser().absolute() for path in (flags.config_path, flags.config_dir))
    folders = [folder for folder in (main_folder, added) if folder]
    for folder in folders:
        config_files.check_folder(folder, added=folder is added)
    shows = flags.help or flags.hydra_help or flags.cfg or flags.info
    if not (sweeping or folders or shows) and flags.config_name == "train" and (given := _as_given(parsed)):
        _run(configure(given.request(trust=flags.trust)))
        return
    name, overrides = flags.config_name, [*_QUIET_HYDRA, *_for_hydra(parsed, folders)]
    has_files = bool(folders) or any(override.key_or_group == "hydra.searchpath" for override in parsed)
    for (group, option), kind in OF_PYTORCH.items():
        ConfigStore.instance().store(option, {TARGET: f"{kind.__module__}.{option}"}, group)
    try:
        with own_hydra(f"snn://{main_folder or CONFIGS}", f"snn://{added}" if added else None) as hydra:
            # The first config is checked before Hydra sees it, since its search path can name a package to import.
            if not flags.trust and (first := config_files.find_file([main_folder or CONFIGS, *folders], name)):
                config_files.check_trust(first)
            if flags.help or flags.hydra_help:
                flags.overrides = overrides
                (hydra.app_help if flags.help else hydra.hydra_help)(name, parser, flags)
                raise SystemExit(0)
            if flags.cfg:
                hydra.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
            elif flags.info:
                hydra.show_info(flags.info, name, overrides)
            else:
                _launch(hydra, name, overrides, sweeping=sweeping, has_files=has_files, trust=flags.trust)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        raise _explain(error, folders, [override.key_or_group for override in parsed]) from None


def _parser() -> argparse.ArgumentParser:
    """Hydra's flags, and ``--trust``."""
    parser = argparse.ArgumentParser("snn train", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*", help="KEY=VALUE or GROUP=OPTION")
    parser.add_argument("--trust", action="store_true", help="let a run's config import the code that it names")
    parser.add_argument("--config-dir", "-cd", help="a folder of your own configs, beside the built-in ones")
    parser.add_argument("--config-path", "-cp", help="a folder in place of the built-in configs")
    parser.add_argument("--config-name", "-cn", default="train", help="the first config")
    parser.add_argument("--help", "-h", action="store_true", help="list the groups and print the config")
    parser.add_argument("--hydra-help", action="store_true", help="print Hydra's help")
    parser.add_argument("--resolve", action="store_true", help="with --cfg or --help, resolve interpolations")
    parser.add_argument("--package", "-p", help="with --cfg, the node to print")
    one = parser.add_mutually_exclusive_group()
    one.add_argument("--run", "-r", action="store_true", help="train one run (the default)")
    one.add_argument("--multirun", "-m", action="store_true", help="run a sweep")
    one.add_argument("--cfg", "-c", choices=("job", "hydra", "all"), help="print the config")
    topics = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
    one.add_argument("--info", "-i", nargs="?", const="all", choices=topics, help="print what Hydra knows")
    return parser


def _as_given(overrides: Sequence[Override]) -> Given | None:
    """Built-in options and plain values need no Hydra, and go the quicker way of ``snn.fit``."""
    given, defaults = Given(), current_defaults()
    for override in overrides:
        key, line, value = override.key_or_group, str(override.input_line), cast(Any, override.value())
        if override.is_delete() or override.is_hydra_override() or re.search(r"[{@]|\?\?\?", line):
            return None
        if key in CHOICES and value not in defaults.options(key):
            return None
        (given.choices if key in CHOICES else given.keys)[key] = value
    return given


def _for_hydra(overrides: Sequence[Override], folders: Collection[Path]) -> list[str]:
    """With ``++`` where Hydra cannot know the key, so that it is left to the schema.

    That holds for a part of the user's, and for an option that comes from a run: one to fine-tune, or one that began
    under other defaults.
    """
    lines, given = [str(override.input_line) for override in overrides], {o.key_or_group for o in overrides}
    if any(re.match(r"neuron=(?!glob).*\[", line) for line in lines):  # Hydra would merge them into one neuron.
        raise InputError(f"neuron is a list. Name each layer that differs, as in {LAYERS}.neuron2.name=plif.")
    groups = config_files.groups_with_own_parts(folders, lines) | set(INHERITED if "finetune" in given else ())
    defaults = current_defaults()
    usual = {key for key, _ in flatten(defaults.compose({}))}
    other = {key for key in defaults.owners().keys() - usual if "." in key and key.partition(".")[0] not in given}
    prefixes = (*(f"{group}." for group in (*groups, LAYERS)), *(f"{key}=" for key in other))
    return [f"++{line}" if line.startswith(prefixes) else line for line in lines]


def _launch(hydra: Any, name: str, overrides: list[str], *, sweeping: bool, has_files: bool, trust: bool) -> None:
    job = partial(run_job, has_files=has_files, trust=trust)
    overrides = [*overrides, "hydra.mode=MULTIRUN"] if sweeping else overrides
    if sweeping or has_files:  # A file of the user's may ask for a sweep.
        first = hydra.compose_config(name, overrides, RunMode.MULTIRUN)
        check_nesting("The config", OmegaConf.to_container(first), resolved=True)
        sweeping = first.hydra.mode == RunMode.MULTIRUN
        if has_files and not trust:
            for path, _ in config_files.files_in_use(hydra.config_loader, first.hydra, RunMode.MULTIRUN):
                config_files.check_trust(path)
    if not sweeping:
        if error := hydra.run(name, partial(_error_of, job), overrides).return_value:
            raise error
        return
    if placement().count > 1 and placement().address is None:
        raise InputError("A sweep cannot run under torchrun. Start torchrun once for each cell, with sweep_dir.")
    if "${now:" in str(OmegaConf.to_container(first).get("sweep_dir")):  # type: ignore[union-attr]
        # Hydra composes again, and would read the clock again.
        overrides = [*overrides, f"sweep_dir={QuotedString(first.sweep_dir, Quote.double).with_quotes()}"]
        first = hydra.compose_config(name, overrides, RunMode.MULTIRUN)
    HydraConfig.instance().set_config(first)
    check_choice("cell_names", first.get("cell_names", "short"), get_args(CellNames))
    listed = [f"{key}={values}" for key, values in (first.hydra.sweeper.get("params") or {}).items()]
    for argument in listed:
        check_text(argument.partition("=")[0], argument)
    grid = {each.key_or_group: each for each in _parsed([*listed, *first.hydra.overrides.task])}
    if str(first.hydra.sweeper[TARGET]).endswith(".BasicSweeper"):  # Any other draws from the ranges.
        check_total("The sweep has", math.prod(map(_choices, grid.values())), "cells", CELLS)
    claim_sweep(Path(str(first.hydra.sweep.dir)), OmegaConf.to_yaml(first))
    swept = {key: getattr(each.value(), "list", []) for key, each in grid.items() if each.is_sweep_override()}
    # Hydra's own way to show what a sweep launches would replace the root logger's handlers.
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("[%(asctime)s][HYDRA] %(message)s"))
    with handling(handler, "hydra"), handling(handler, "hydra_plugins"):
        hydra.multirun(name, partial(job, swept=swept), overrides)


def _choices(override: Override) -> float:
    """Hydra would list them all."""
    if isinstance(values := override.value(), RangeSweep):
        return max(1, ((values.stop or 0) - (values.start or 0)) / values.step) if values.step else math.inf
    return len(values.list) if isinstance(values, ChoiceSweep) else 1


def _error_of(job: Any, node: DictConfig) -> Exception | None:
    """Returned and not raised, since Hydra would print a line of its own."""
    try:
        job(node)
    except Exception as error:
        return error
    return None


def run_job(
    node: DictConfig, *, has_files: bool, trust: bool, swept: dict[str, list[Any]] | None = None
) -> float | None:
    """Train a single run or a cell, and return its first metric on the validation split, for a sweeper.

    Launchers pickle this function and call it elsewhere.
    """
    request = _request(node, has_files, trust, swept or {})
    if HydraConfig.get().mode != RunMode.MULTIRUN:
        return _run(configure(request))
    if request.values.get("run_dir") and not OmegaConf.is_interpolation(node, "run_dir"):
        raise InputError("All cells of a sweep would share run_dir. Give sweep_dir, and each gets a folder under it.")
    config = None
    try:
        config = configure(request)
        score = _run(config)
    except Exception as error:
        failure = _without_frames(error)
    else:
        if torch.cuda.is_initialized():
            _free_memory(config)
        return score
    if config:
        _free_memory(config)
        folder = Path(str(config.run_dir))
    else:
        folder = cell.for_refusal() if (cell := cell_of(request)) else Path(str(request.values["run_dir"]))
    _note_failure(folder.expanduser(), failure)
    raise failure  # Hydra goes on with the other cells, and at the end raises the first error.


def _request(node: DictConfig, has_files: bool, trust: bool, swept: dict[str, list[Any]]) -> Request:
    job: Any = HydraConfig.get()
    check_nesting("The config", OmegaConf.to_container(node), resolved=True)
    values = cast(dict[str, Any], OmegaConf.to_container(node, resolve=True, throw_on_missing=True))
    overrides = by_key(_parsed(job.overrides.task))
    if job.mode != RunMode.MULTIRUN and "sweep_dir" not in overrides:
        values["sweep_dir"] = None
    files = config_files.files_in_use(GlobalHydra.instance().config_loader(), job, RunMode.RUN) if has_files else []
    for path, _ in () if trust else files:  # Each cell may have other ones.
        config_files.check_trust(path)
    keys, choices = config_files.set_by_files(files)
    defaults = current_defaults()
    choices |= {key: name for key, name in overrides.items() if key in CHOICES and name in defaults.options(key)}
    sources = dict.fromkeys(keys, Source.FILE) | given_sources(overrides)
    rivals = list(map(str, swept.get("neuron", ())))
    return Request(values, sources, choices, overrides, trust=trust, swept=list(swept), rivals=rivals)


def by_key(overrides: Sequence[Override]) -> dict[str, Any]:
    return {override.key_or_group: "removed" if override.is_delete() else override.value() for override in overrides}


def _parsed(arguments: Iterable[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(list(arguments))


def _run(config: Config) -> float | None:
    with own_device(config) as placed:
        results = train(placed)[1]
    return results[f"val_{config.selected.name}"]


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


def _explain(error: Any, folders: list[Path], given: Sequence[str]) -> InputError:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and name in _LAUNCHERS:
            return InputError(f'That launcher is an extra. In a clone of snn: pip install -e ".[{_LAUNCHERS[name]}]"')
        hint = suggest(name, error.options or option_files(group, folders))
        unknown = InputError(f"{group or '--config-name'}={name} is not an option. {hint}")
        return config_files.misnamed(folders, name) or unknown
    if isinstance(error.__cause__, ConfigAttributeError | ConfigKeyError):
        named = str(error.__cause__.full_key)
        return current_defaults().refusal_of(next((key for key in given if f"{key}.".startswith(f"{named}.")), named))
    cause = f" {error.__cause__}" if isinstance(error.__cause__, OmegaConfBaseException) else ""
    return InputError(" ".join(f"{error}{cause}".split()))
