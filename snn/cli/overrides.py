"""Reading ``key=value`` arguments, and saying how to write those that Hydra cannot read."""

import re
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from snn.config.registered import registered
from snn.config.schema import flatten
from snn.errors import InputError, suggest

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_PATH_KEYS = ("run_dir", "sweep_dir", "init_from", "data.root")


def read_override(argument: str, *, sweeping: bool) -> Override:
    """One argument as Hydra will read it. A path is quoted, so that ``~``, spaces, accents and digits stay text."""
    key, equals, value = argument.partition("=")
    if not equals and not argument.startswith("~"):
        raise InputError(f"{argument} is not an override: write KEY=VALUE, with no space around the equals sign.")
    path = key.lstrip("+") in _PATH_KEYS
    if path and value not in ("", "null") and not re.search(r"""^['"]|[=()]""", value):
        pieces = value.split(",") if sweeping or "," not in value else []
        argument = f"{key}={','.join(map(_quoted, pieces)) or value}"
    if re.fullmatch(r"\+\w+(\.\w+)+", key):  # Hydra would refuse to add a key that a later release has listed.
        argument = f"+{argument}"
    try:
        (override,) = OverridesParser.create().parse_overrides([argument])
    except HydraException:
        override = None
    if override is None or (override.is_sweep_override() and not sweeping):
        sweep = "" if override is None or path else " To run a sweep over these values, add -m to snn train."
        written = shlex.quote(f"{key}={_quoted(value)}")
        raise InputError(f"Cannot read {key}={value}.{sweep} To give it as text, quote it twice: {written}")
    return override


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()


def refuse_flag(flag: str, value: str) -> InputError:
    """The error for an argparse-style flag such as ``--lr 0.1``."""
    name = flag.lstrip("-").replace("-", "_")
    keys = known_keys()
    key = next((key for key in keys if name in (key, key.rpartition(".")[2])), None)
    hint = f"{key}={value or 'VALUE'}" if key else f"optimizer.lr=0.1. {suggest(name, keys, list_all=False)}".strip()
    return InputError(f"{flag} is not an option: settings are written as KEY=VALUE, as in {hint}")


def unknown_key(key: str) -> InputError:
    """The error for a key that the composed config lacks."""
    owners = [f"{path.parent.name}={path.stem}" for path, keys in _files() if key in keys and path.parent != CONFIGS]
    if owners:
        return InputError(f"{key} is not a key of the chosen options. It belongs to {' and '.join(owners[:3])}.")
    others = known_keys()
    last = next((other for other in others if other.endswith(f".{key}")), None)
    hint = f"Did you mean {last}?" if last else suggest(key, others, list_all=False)
    return InputError(f"{key} is not a key. {hint or 'snn train --help lists them all.'}")


def known_keys() -> list[str]:
    groups = sorted(path.name for path in CONFIGS.iterdir() if path.is_dir())
    return list(dict.fromkeys([*groups, *(key for _, keys in _files() for key in keys)]))


def options(group: str, folders: Collection[Path] = ()) -> list[str]:
    return sorted({path.stem for folder in (CONFIGS, *folders) for path in (folder / group).glob("*.yaml")})


def _files() -> Iterator[tuple[Path, list[str]]]:
    """Each built-in config file, with the keys that it sets."""
    for path in [CONFIGS / "train.yaml", *sorted(CONFIGS.glob("*/*.yaml"))]:
        if path.parent.name == "experiment":
            continue
        text = path.read_text(encoding="utf-8-sig")
        node: dict[str, Any] = yaml.safe_load(text)
        prefix = "" if path.parent == CONFIGS or "@package _global_" in text else f"{path.parent.name}."
        kept = {key: value for key, value in node.items() if key not in ("defaults", "hydra")}
        included = [registered(str(entry).removeprefix("/")) or {} for entry in node.get("defaults", ())]
        leaves = [*flatten(kept, prefix), *(leaf for config in included for leaf in flatten(config))]
        yield path, [key for key, _ in leaves]
