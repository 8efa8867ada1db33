"""The cells of a sweep: a folder for each, and a GPU for each that is running.

A long name says which overrides a cell has. A short one does not, so its folder records them. A cell has
another folder for each version of the user's code or data.
"""

import dataclasses
import hashlib
import itertools
import json
import re
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import Timeout

from snn.config.defaults import current_defaults
from snn.config.options import OBJECT, TARGET
from snn.config.schema import ARCHITECTURE, Config, Settings, neutral_keys, read_settings, spell
from snn.errors import InputError
from snn.files import patiently, write_json
from snn.hardware import choose_device, placement
from snn.registry import PARTS
from snn.runs.changes import holds
from snn.runs.folder import CONFIG, changes_from, read_config
from snn.runs.ownership import locked
from snn.runs.provenance import digest

_RECORD = "cell.json"
_LONGEST = 160  # characters; most file systems allow 255 bytes
_LONGEST_VALUE = 32
_GUESSED = 48  # characters of a name for keys that are not known to vary
_SELDOM_VARIED = ("data.", "trainer.", "precision", "backend", "compile", "deterministic", f"model.{ARCHITECTURE}")
_CURE = "Give another sweep_dir"


@dataclass(frozen=True)
class Neighbour:
    """A folder that the sweep has already."""

    folder: Path
    overrides: Settings | None
    """None where only its name records them."""
    turn: int
    """Of two versions of a cell, that with the higher one has replaced the other."""

    @classmethod
    def of(cls, folder: Path) -> "Neighbour":
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            record = json.loads((folder.expanduser() / _RECORD).read_text(encoding="utf-8-sig"))
            overrides = record["overrides"] and {key: str(value) for key, value in record["overrides"].items()}
            return cls(folder, overrides, int(record.get("turn", 0)))
        return cls(folder, None, 0)

    @property
    def has_begun(self) -> bool:
        """Else it may hold only the reason for a refusal."""
        return (self.folder.expanduser() / CONFIG).exists()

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
    short: bool
    """Whether a new folder gets a short name."""

    @cached_property
    def overrides(self) -> Settings:
        return {key: spell(value) for key, value in self.given.items() if key not in neutral_keys(self.values)}

    @property
    def long_folder(self) -> Path:
        return Path(str(self.values["sweep_dir"]), cell_name(self.given, neutral_keys(self.values)))

    def place(self, resolve: Callable[[Path], Config]) -> tuple[Config, Path]:
        """Its config, and the folder that has today's run of it, or a new one.

        A config depends on its folder, where a run that has begun keeps its defaults.
        """
        neighbours, outdated = self._neighbours(), []
        for own in (neighbour for neighbour in self._own(neighbours) if neighbour.has_begun):
            if holds(own.folder.expanduser(), config := resolve(own.folder)):
                return config, self._again(own, neighbours)
            outdated.append(own)
        config = resolve(self.long_folder.with_name(".new"))  # A refused cell should leave no folder.
        for same in self._same_runs(config, [neighbour for neighbour in neighbours if neighbour not in outdated]):
            if holds(same.folder.expanduser(), config):
                return config, self._again(same, neighbours)
            outdated.append(same)
        return config, self._unused(config.values, neighbours, outdated)

    def for_refusal(self) -> Path:
        """Where to leave the reason why its config was refused."""
        neighbours = self._neighbours()
        begun = [neighbour.folder for neighbour in self._own(neighbours) if neighbour.has_begun]
        return begun[0] if begun else self._unused(current_defaults().complete(self.values), neighbours, [])

    def _neighbours(self) -> list[Neighbour]:
        root = self.long_folder.parent
        return [Neighbour.of(root / name) for name in sorted(path.name for path in root.expanduser().glob("[!.]*"))]

    def _own(self, neighbours: Collection[Neighbour]) -> list[Neighbour]:
        """The folders that these very overrides were given, from the last one on."""
        long = self.long_folder
        own = [n for n in neighbours if n.overrides == self.overrides or (n.overrides is None and n.folder == long)]
        return sorted(own, key=lambda neighbour: -neighbour.turn)

    def _again(self, own: Neighbour, neighbours: Collection[Neighbour], *, replaces: bool = False) -> Path:
        """The user may have gone back to an earlier version, which is then the report's again."""
        last = max(neighbour.turn for neighbour in neighbours)
        if (replaces or own.turn < last) and not placement().rank:
            with suppress(OSError):  # A finished sweep may be read-only.
                write_json(own.folder.expanduser() / _RECORD, {"overrides": own.overrides, "turn": last + 1})
        return own.folder

    def _unused(self, values: Mapping[str, Any], neighbours: list[Neighbour], outdated: list[Neighbour]) -> Path:
        """A folder in which no run has begun."""
        if waiting := [neighbour for neighbour in self._own(neighbours) if not neighbour.has_begun]:
            return self._again(waiting[0], neighbours, replaces=bool(outdated))
        if outdated:
            name = f"{re.sub(r'[+]v[0-9]+$', '', outdated[0].folder.name)}+v{len(outdated) + 1}"
            return self._take(name, 1 + max(neighbour.turn for neighbour in neighbours), outdated)
        if self.short:
            return self._take(self._short_name(_settings(values), neighbours))
        taken = any(neighbour.folder == self.long_folder for neighbour in neighbours)
        return self._take(self.long_folder.name) if taken else self.long_folder

    def _same_runs(self, config: Config, neighbours: Collection[Neighbour]) -> Iterator[Neighbour]:
        """Other overrides can give the same config, as when a key that was left at its default is now swept."""
        ours, keys = _settings(config.values), _by_setting(self.overrides)
        for neighbour in sorted(neighbours, key=lambda neighbour: -neighbour.turn):
            if not self.short and neighbour.overrides is None:  # Those go by their overrides alone.
                continue
            if neighbour.config and all(neighbour.settings.get(key) == ours.get(key) for key in keys):  # This is quick.
                with suppress(InputError):
                    if not changes_from(neighbour.folder, neighbour.config, config):
                        yield neighbour

    def _short_name(self, settings: Settings, neighbours: Collection[Neighbour]) -> str:
        """By the swept keys, and by those in which it differs from a cell of an earlier command."""
        ours = _by_setting(self.overrides)
        typed = {key: value for key, value in _by_setting(self.given).items() if key in ours and "${" not in ours[key]}
        values, keys = settings | typed, set(_by_setting(dict.fromkeys(self.swept)))
        if not keys:  # A cell by itself is named as those before it are. The first cannot know what will vary.
            names = [neighbour.folder.name for neighbour in neighbours if neighbour.overrides is not None]
            keys = {word.partition("-")[0] for name in names for word in name.split("+")} or _likely(typed)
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
        named = {key: values[key] for key in keys if key in values} or {"seed": values.get("seed", 0)}
        return short_name(named)

    def _take(self, name: str, turn: int = 0, outdated: Collection[Neighbour] = ()) -> Path:
        """The folder appears with its record in one step, so cells that start together need no lock to share names."""
        root, place = self.long_folder.parent, placement()
        if place.rank and place.address is None:  # Under torchrun the first process tells the others its folder.
            return root / name
        draft = root.expanduser() / f".{uuid.uuid4().hex}.partial"
        try:
            draft.mkdir(parents=True)
            write_json(draft / _RECORD, {"overrides": self.overrides, "turn": turn})
            names = (each for each in self._names(name) if all(each != old.folder.name for old in outdated))
            return next(root / each for each in names if self._moves(draft, root.expanduser() / each))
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
            patiently(Path.rename, draft, folder)
        except OSError:
            if not (folder.exists() or folder.is_symlink()):
                raise
            return Neighbour.of(folder).overrides == self.overrides
        return True


def _likely(given: Mapping[str, object]) -> set[str]:
    """As many of the keys as make a short name, from those that a loop is likeliest to vary."""
    keys = {key for key in ("seed", "data.fold") if key in given}
    for key in sorted(given, key=lambda key: (key != "neuron", key != "model")):
        unnamed = key.startswith(_SELDOM_VARIED) or given[key] == f"{OBJECT}.data"
        if not unnamed and len(short_name({each: given[each] for each in (*keys, key)})) <= _GUESSED:
            keys.add(key)
    return keys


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
