"""The cells of a sweep: a folder for each, and a GPU for each that is running.

A long name says which overrides a cell has. A short one does not, so its folder records them.
"""

import dataclasses
import hashlib
import itertools
import json
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import Timeout

from snn.config.defaults import current_defaults
from snn.config.options import TARGET
from snn.config.schema import Config, Request, Settings, neutral_keys, read_settings, spell
from snn.errors import InputError
from snn.files import write_json
from snn.hardware import choose_device, placement
from snn.registry import PARTS
from snn.runs.folder import CONFIG, changes_from, read_config
from snn.runs.ownership import locked
from snn.runs.provenance import digest

_RECORD = "cell.json"
_LONGEST = 160  # characters; most file systems allow 255 bytes
_LONGEST_VALUE = 32
_CURE = "Give another sweep_dir"


@dataclass(frozen=True)
class _Neighbour:
    """A folder that the sweep has already."""

    folder: Path
    overrides: Settings | None
    """None where only its name records them."""

    @cached_property
    def config(self) -> dict[str, Any]:
        with suppress(InputError):  # It has not begun, or is no run.
            return read_config(self.folder.expanduser())
        return {}

    @cached_property
    def settings(self) -> Settings:
        return _settings(self.config)


@dataclass(frozen=True)
class Cell:
    """The run that a request with a ``sweep_dir`` stands for."""

    values: Mapping[str, Any]
    given: Mapping[str, object]
    swept: Collection[str]

    @classmethod
    def of(cls, request: Request) -> "Cell | None":
        is_cell = request.values.get("sweep_dir") and not request.values.get("run_dir")
        return cls(request.values, request.overrides, request.swept) if is_cell else None

    @cached_property
    def overrides(self) -> Settings:
        return {key: spell(value) for key, value in self.given.items() if key not in neutral_keys(self.values)}

    @property
    def long_folder(self) -> Path:
        return Path(str(self.values["sweep_dir"]), cell_name(self.given, neutral_keys(self.values)))

    def neighbours(self) -> list[_Neighbour]:
        root = self.long_folder.parent
        names = sorted(path.name for path in root.expanduser().glob("[!.]*"))
        return [_Neighbour(root / name, _recorded(root / name)) for name in names]

    def known(self, neighbours: Collection[_Neighbour]) -> Path | None:
        """The folder that these very overrides were given."""
        long = self.long_folder
        own = [n for n in neighbours if n.overrides == self.overrides or (n.overrides is None and n.folder == long)]
        # Two tasks of one job may each have taken a folder, and only the first one's holds the run.
        return max((n.folder for n in own), key=lambda folder: (folder.expanduser() / CONFIG).exists(), default=None)

    def folder(self, config: Config | None) -> Path:
        """The one that it has, or a new one. Without a ``config``, it is for the reason why that was refused."""
        neighbours, short = self.neighbours(), self.values.get("cell_names") == "short"
        known = self.known(neighbours)
        if known and (known.expanduser() / CONFIG).exists():  # Else it may hold only the reason for a refusal.
            return known
        if not short:  # Among themselves, long names go by the overrides alone.
            neighbours = [neighbour for neighbour in neighbours if neighbour.overrides is not None]
        if config is not None and (same := self._same_run(config, neighbours)):
            return same
        if known:
            return known
        if short:
            return self._take(
                self._short_name(
                    _settings(config.values if config else current_defaults().complete(self.values)), neighbours
                )
            )
        taken = any(neighbour.folder == self.long_folder for neighbour in neighbours)
        return self._take(self.long_folder.name) if taken else self.long_folder

    def _same_run(self, config: Config, neighbours: Collection[_Neighbour]) -> Path | None:
        """Other overrides can give the same config, as when a key that was left at its default is now swept."""
        ours, keys = _settings(config.values), _by_setting(self.overrides)
        for neighbour in neighbours:
            if neighbour.config and all(neighbour.settings.get(key) == ours.get(key) for key in keys):  # This is quick.
                with suppress(InputError):
                    if not changes_from(neighbour.folder, neighbour.config, config):
                        return neighbour.folder
        return None

    def _short_name(self, settings: Settings, neighbours: Collection[_Neighbour]) -> str:
        """By the swept keys, and by those in which it differs from a cell of an earlier command."""
        ours, keys = _by_setting(self.overrides), set(_by_setting(dict.fromkeys(self.swept)))
        for neighbour in neighbours:
            theirs = _by_setting(neighbour.overrides or {})
            for key in ours.keys() | theirs.keys():
                if key in ours and key in theirs:
                    differs = ours[key] != theirs[key]
                elif key == "experiment":  # No config holds it.
                    differs = neighbour.overrides is not None
                else:
                    differs = key in settings and neighbour.settings.get(key, settings[key]) != settings[key]
                keys |= {key} if differs else set()
        typed = {key: value for key, value in _by_setting(self.given).items() if key in ours and "${" not in ours[key]}
        values = settings | typed
        named = {key: values[key] for key in keys if key in values} or {"seed": values.get("seed", 0)}
        return short_name(named)

    def _take(self, name: str) -> Path:
        """The folder appears with its record in one step, so cells that start together need no lock to share names."""
        root, place = self.long_folder.parent, placement()
        if place.rank and place.address is None:  # Under torchrun the first process tells the others its folder.
            return root / name
        draft = root.expanduser() / f".{uuid.uuid4().hex}.partial"
        try:
            draft.mkdir(parents=True)
            write_json(draft / _RECORD, {"overrides": self.overrides})
            return next(root / each for each in self._names(name) if self._moves(draft, root.expanduser() / each))
        except OSError as error:
            raise InputError(f"Cannot write to sweep_dir={root}: {error.strerror}. Give another folder.") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _names(self, name: str) -> Iterator[str]:
        yield name
        for attempt in itertools.count():
            yield f"{name}-{digest([sorted(self.overrides.items()), attempt])}"

    def _moves(self, draft: Path, folder: Path) -> bool:
        """Whether ``folder`` is now this cell's. A rename replaces nothing but an empty folder."""
        try:
            draft.rename(folder)
        except OSError:
            if not (folder.exists() or folder.is_symlink()):
                raise
            return _recorded(folder) == self.overrides
        return True


def _recorded(folder: Path) -> Settings | None:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        overrides = json.loads((folder.expanduser() / _RECORD).read_text(encoding="utf-8-sig"))["overrides"]
        return {key: str(value) for key, value in overrides.items()}
    return None


def _settings(values: Mapping[str, Any]) -> Settings:
    return read_settings(values) | {"seed": spell(values.get("seed", 0))} if values else {}


def _by_setting(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A part goes by its group's name, whether it is an option or the user's own, which wins."""
    keys = sorted(overrides, key=lambda key: key.endswith(TARGET))
    return {key.removesuffix(f".{TARGET}").removesuffix(".name"): overrides[key] for key in keys}


def cell_name(overrides: Mapping[str, object], neutral: Collection[str]) -> str:
    """A name such as ``neuron.threshold-0.5+seed-0``. It depends on the values alone, not on their order.

    It has no ``,`` or ``=``, so that it can be given to ``run_dir`` and ``init_from`` with no quotes.
    """
    pairs = sorted((key, _lowered(str(value))) for key, value in overrides.items() if key not in neutral)
    plain = [(re.sub(r"[^\w.]", "_", key), re.sub(r"[^a-z0-9_.-]+", "_", value.lower())) for key, value in pairs]
    name = "+".join(f"{key}-{value}" for key, value in plain) or "default"
    if plain == pairs and len(name) <= _LONGEST:
        return name
    if len(name) > _LONGEST:  # The ends of keys and of paths say the most.
        name = "+".join(f"{key.rpartition('.')[2]}-{value[-24:]}" for key, value in plain)
    return f"{name[: _LONGEST - 9]}-{hashlib.sha256(repr(pairs).encode()).hexdigest()[:8]}"


def short_name(values: Mapping[str, object]) -> str:
    """A name such as ``neuron-lif+seed-0``. It is only for people, and two cells may ask for the same."""
    words = []
    for key, value in sorted(values.items()):
        text = _lowered(str(value)).lower()
        text = text.rpartition(".")[2] if key in PARTS else text  # A user's class needs no module.
        text = re.sub(r"[^a-z0-9_.-]+", "_", text)[-_LONGEST_VALUE:].strip("_.")  # The end of a path says the most.
        words.append(f"{re.sub(r'[^A-Za-z0-9_.]', '_', key)}-{text or 'none'}")
    return "+".join(words)[:_LONGEST]


def _lowered(value: str) -> str:
    return {"True": "true", "False": "false", "None": "null"}.get(value, value)


@contextmanager
def free_device(folder: Path, devices: Sequence[int]) -> Iterator[int]:
    """One of ``devices`` that no other cell of the sweep in ``folder`` holds. It waits for one."""
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        for slot, device in enumerate(devices):  # A device that is listed twice takes two cells.
            try:
                lock = locked(folder / f".device-{slot}.lock", _CURE).acquire(timeout=0)
            except Timeout:
                continue
            with lock:
                yield device
            return
        time.sleep(0.2)


@contextmanager
def own_device(config: Config) -> Iterator[Config]:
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
