"""What the commands' arguments share: a run to open, ``key=value``, and how to write what cannot be read."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snn.config.defaults import current_defaults
from snn.errors import InputError, suggest
from snn.files import shell_word
from snn.limits import NESTING, check_text, refuse_nesting
from snn.runs.saved import SavedRun, open_run

if TYPE_CHECKING:
    from hydra.core.override_parser.types import Override

_PATH_KEYS = ("run_dir", "sweep_dir", "init_from", "finetune", "teacher", "data.root")


def new_parser(command: str, description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"snn {command}", description=description, allow_abbrev=False)


def user_path(text: str) -> Path:
    """The type of a flag, in which the shell may have left a ``~``."""
    return Path(text).expanduser()


def add_run_arguments(parser: argparse.ArgumentParser, *, changes: bool = True, force: bool = True) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, for its best epoch, a .pt file or a .nir file")
    if changes:
        parser.add_argument("changes", nargs="*", metavar="KEY=VALUE", help="such as timesteps=2 or data=fashion_mnist")
    parser.add_argument("--trust", action="store_true", help="let the checkpoint import the code that it names")
    if force:
        parser.add_argument(
            "--force", action="store_true", help="replace files that are no earlier output of this kind"
        )


def read_flags(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    """For a command that takes ``KEY=VALUE``, which a flag that it lacks may have been meant as."""
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        raise _refuse_flag(parser, arguments, unknown[0])
    return flags


def open_from(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> tuple[argparse.Namespace, SavedRun]:
    flags = read_flags(parser, arguments)
    return flags, open_run(flags.run, read_changes(flags.changes), trust=flags.trust).placed()


def read_changes(arguments: Sequence[str]) -> dict[str, Any]:
    """The values are taken as they are, never through OmegaConf, so that nothing in a checkpoint is resolved."""
    overrides = [read_override(change, sweeping=False) for change in arguments]
    return {override.key_or_group: override.value() for override in overrides}


def read_override(argument: str, *, sweeping: bool) -> "Override":
    """One argument as Hydra will read it. A path is quoted, so that ``~``, spaces, accents and digits stay text."""
    from hydra.core.override_parser.overrides_parser import OverridesParser  # A command without overrides needs none.
    from hydra.core.override_parser.types import Quote, QuotedString
    from hydra.errors import HydraException

    def quoted(text: str) -> str:
        return QuotedString(text, Quote.double).with_quotes()

    key, equals, value = argument.partition("=")
    if not equals and not argument.startswith("~"):
        raise InputError(f"{argument} is not an override: write KEY=VALUE, with no space around the equals sign.")
    if key.count(".") >= NESTING:
        refuse_nesting(f"The key {key[:40]}...")
    check_text(key, value)
    path = key.lstrip("+") in _PATH_KEYS
    if path and value not in ("", "null") and not re.search(r"""^['"]|[=()]""", value):
        pieces = value.split(",") if sweeping or "," not in value else []
        argument = f"{key}={','.join(piece if piece == 'null' else quoted(piece) for piece in pieces) or value}"
    if re.fullmatch(r"\+\w+(\.\w+)+", key):  # Hydra would refuse to add a key that a later release has listed.
        argument = f"+{argument}"
    try:
        (override,) = OverridesParser.create().parse_overrides([argument])
    except HydraException:
        override = None
    if override is None or (override.is_sweep_override() and not sweeping):
        sweep = "" if override is None or path else " To run a sweep over these values, add -m to snn train."
        written = shell_word(f"{key}={quoted(value)}")
        raise InputError(f"Cannot read {key}={value}.{sweep} To give it as text, quote it twice: {written}")
    return override


def _refuse_flag(parser: argparse.ArgumentParser, arguments: Sequence[str], word: str) -> InputError:
    """The error for a ``word`` that is no flag of the ``parser``'s, such as ``--lr`` before ``0.1``."""
    flag, _, value = word.partition("=")
    if near := suggest(flag, re.findall(r"--[\w-]+", parser.format_usage()), list_all=False):
        return InputError(f"{flag} is not an option. {near}")
    value = value or [*arguments, ""][list(arguments).index(word) + 1]
    name, keys = flag.lstrip("-").replace("-", "_"), current_defaults().owners()
    key = next((key for key in keys if name in (key, key.rpartition(".")[2])), None)
    hint = f"{key}={value or 'VALUE'}" if key else f"optimizer.lr=0.1. {suggest(name, keys, list_all=False)}".strip()
    return InputError(f"{flag} is not an option: settings are written as KEY=VALUE, as in {hint}")
