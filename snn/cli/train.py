"""``snn train``: Hydra composes a config, once or for each cell of a sweep, and the trainer runs it."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from snn.api.keys import CONFIGS, options, unknown_key
from snn.cli import trust
from snn.cli.config_files import FileConfigSource, check_folder, diagnose, groups_with_own_parts, own_file_source
from snn.cli.job import ConfigError, Failure, run_job, run_trusting_job
from snn.cli.overrides import read_override, refuse_flag
from snn.errors import InputError, suggest
from snn.runs.finetune import INHERITED
from snn.train.progress import handling

_LAUNCHERS = {"joblib": "joblib", "submitit_slurm": "slurm", "submitit_local": "slurm"}
# A run writes its own folder, so Hydra makes none. As arguments, these hold for a user's primary config too.
_QUIET_HYDRA = (
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra.sweep.subdir=.",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
)
_SWEEP_CHECK = "++hydra.callbacks.snn={{_target_:snn.cli.job.SweepCheck,swept:{}}}"


def main(arguments: Sequence[str]) -> None:
    flags, parsed = _split(arguments)
    overrides = [str(override.input_line) for override in parsed]
    swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
    named = {"--config-dir": flags.config_dir, "--config-path": flags.config_path}
    folders = {flag: Path(path).expanduser().absolute() for flag, path in named.items() if path}
    for flag, folder in folders.items():
        check_folder(folder, added=flag == "--config-dir")
    # The schema checks the keys of a user's part, so Hydra may add those that its file does not list.
    groups = groups_with_own_parts(folders.values(), overrides)
    if any(override.startswith("finetune=") for override in overrides):  # Nor does it know that run's options.
        groups |= set(INHERITED)
    own = tuple(f"{group}." for group in groups)
    overrides = [f"++{override}" if override.startswith(own) else override for override in overrides]
    argv = [*_QUIET_HYDRA, _SWEEP_CHECK.format(swept), *overrides, *flags.hydra, "--config-name", flags.config_name]
    argv += [word for flag, folder in folders.items() for word in (flag, str(folder))]
    try:
        with (
            _as_hydra_expects(argv),
            own_file_source(FileConfigSource if flags.trust else trust.FileConfigSource),
            nullcontext() if any(flag.startswith("--info") for flag in flags.hydra) else _showing_launches(),
        ):
            hydra.main(str(CONFIGS), "train", version_base="1.3")(run_trusting_job if flags.trust else run_job)()
    except (ConfigError, HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        names = [flags.config_name, *(name for override in overrides for name in re.split("[=,]", override)[1:])]
        fault = diagnose([*folders.values(), CONFIGS], [Path(name).stem for name in names])
        raise (InputError(fault) if fault else _explain(error, list(folders.values()))) from None


def _split(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[Override]]:
    """The flags, wherever they stand, and the overrides as Hydra should get them."""
    parser = argparse.ArgumentParser("snn train", add_help=False, allow_abbrev=False)
    parser.add_argument("--trust", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-name", "-cn", default="train")
    for names in (("--multirun", "-m"), ("--help", "-h"), ("--hydra-help",), ("--resolve",), ("--run", "-r")):
        parser.add_argument(*names, dest="hydra", action="append_const", const=names[0], default=[])
    for names in (("--cfg", "-c"), ("--package", "-p")):
        parser.add_argument(*names, dest="hydra", action="append", type=f"{names[0]}={{}}".format)
    parser.add_argument("--info", "-i", dest="hydra", action="append", type="--info={}".format, nargs="?", const="all")
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, _, value = word.partition("=")
        if flag.startswith("-") and flag not in parser._option_string_actions:
            raise refuse_flag(flag, value or following)
    flags, rest = parser.parse_known_args(arguments)
    sweeping = "--multirun" in flags.hydra or "hydra.mode=MULTIRUN" in rest
    return flags, [read_override(argument, sweeping=sweeping) for argument in rest]


@contextmanager
def _as_hydra_expects(argv: list[str]) -> Iterator[None]:
    """Hydra reads ``sys.argv``, and hands its errors on only when asked. On Python 3.14 argparse refuses its help."""
    argv_before, verbose = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = ["snn", *argv], "1"
    parser: Any = argparse.ArgumentParser
    parser._check_help = lambda *_: None  # It inherits the real one, so deleting this brings that back.
    try:
        yield
    except Failure as failure:
        raise failure.args[0] from None
    finally:
        del parser._check_help
        sys.argv = argv_before
        del os.environ["HYDRA_FULL_ERROR"]
        os.environ.update({} if verbose is None else {"HYDRA_FULL_ERROR": verbose})


@contextmanager
def _showing_launches() -> Iterator[None]:
    """Hydra's own way to show what a sweep launches would replace the root logger's handlers."""
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("[%(asctime)s][HYDRA] %(message)s"))
    with handling(handler, "hydra"), handling(handler, "hydra_plugins"):
        yield


def _explain(error: Any, folders: list[Path]) -> InputError:
    if isinstance(error, ConfigError):
        return error
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and name in _LAUNCHERS:
            return InputError(f'That launcher is an extra. In a clone of snn: pip install ".[{_LAUNCHERS[name]}]"')
        hint = suggest(name, error.options or options(group, folders))
        return InputError(f"{group or '--config-name'}={name} is not an option. {hint}")
    if key := re.match(r"Could not override '([^']+)'", str(error)):
        return unknown_key(key[1])
    cause = f" {error.__cause__}" if isinstance(error.__cause__, OmegaConfBaseException) else ""
    return InputError(" ".join(f"{error}{cause}".split()))
