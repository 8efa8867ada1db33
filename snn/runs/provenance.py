"""What a run was made from, beyond its config: the user's code and the data."""

import dataclasses
import hashlib
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from snn.config.modules import GivenModel, SavedLayers
from snn.config.objects import Ready
from snn.config.options import OBJECT, Part
from snn.config.schema import Config
from snn.data.dataset import Split
from snn.errors import InputError
from snn.fingerprint import checksums, classes_checksum, code_checksum, object_checksum
from snn.hardware import git_commit
from snn.registry import PARTS
from snn.runs.migrate import LATER_KEYS

KEY = "provenance"
_CHOOSING = ("val_fraction", "split_seed", "train_limit", "test_limit", "split_at_random", "group", "folds", "fold")
"""The keys that choose the splits' samples."""


@dataclass(frozen=True)
class Provenance:
    """Two runs were made from different things where they give one name different checksums."""

    code: dict[str, str] = field(default_factory=dict)
    """By module of the user's, and for a teacher. Where a run was resumed with another version, a plus joins them."""
    data: dict[str, str] = field(default_factory=dict)
    """The splits' checksum, under a digest of the keys that chose them."""
    commits: dict[str, str] = field(default_factory=dict)
    """Of the repository that holds each ``_target_``'s module."""
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By ``_target_``, the keys that were not given."""

    def changes(self, other: "Provenance") -> list[str]:
        """What differs, in words."""
        modules = [name for name, checksum in self.code.items() if other.code.get(name, checksum) != checksum]
        other_data = any(other.data.get(name, checksum) != checksum for name, checksum in self.data.items())
        return [*([f"another version of {', '.join(modules)}"] if modules else []), *(["other data"] * other_data)]

    def after(self, earlier: "Provenance") -> "Provenance":
        """The record of a run that began as ``earlier`` and goes on as this."""
        code = dict(earlier.code)
        for name, checksum in self.code.items():
            code[name] = "+".join(dict.fromkeys([*code.get(name, checksum).split("+"), checksum]))
        return dataclasses.replace(self, code=code)

    def latest(self) -> "Provenance":
        return dataclasses.replace(
            self, code={name: checksum.rpartition("+")[2] for name, checksum in self.code.items()}
        )


def of_code(config: Config, groups: Collection[str] = PARTS) -> Provenance:
    record = Provenance()
    for part in config.own_parts:
        module = part.name.rpartition(".")[0]
        if part.is_absent or isinstance(part.function, SavedLayers) or part.group not in groups:
            continue
        record.defaults[part.name] = {f"{part.group}.{key}": value for key, value in part.defaults.items()}
        if is_fileless(part):
            if part.group != "data":  # Its samples have a checksum of their own.
                record.code[f"{part.group}={part.name}"] = _checksum(part.function)
            continue
        part_key: Any = part.function if hasattr(part.function, "__name__") else type(part.function)  # hashable
        own = checksums(module, part_key)
        record.code.update(own)
        if own and (commit := git_commit(Path(str(sys.modules[module].__file__)).parent)):
            record.commits[module] = commit
    return record


def _checksum(factory: object) -> str:
    if isinstance(factory, GivenModel):  # Its sizes and settings are in the config.
        return classes_checksum(factory.module)
    return object_checksum(factory.value) if isinstance(factory, Ready) else code_checksum(factory)


def is_fileless(part: Part) -> bool:
    """Whether no module's file stands for it: a notebook has none, and a script also holds all that it does next."""
    module = part.name.rpartition(".")[0]
    return module == OBJECT or (module == "__main__" and (part.given or not hasattr(sys.modules[module], "__file__")))


def with_data(record: Provenance, config: Config, fingerprints: Sequence[int | None]) -> Provenance:
    keys = {key: getattr(config.data, key) for key in (*_CHOOSING, *(["root"] * config.has_own_data))}
    keys |= config.dataset.options | ({"image_shape": config.image_shape} if config.image_shape else {})
    # A newer key counts only where it has another value than format 1 had, so that the recorded names stay.
    before = LATER_KEYS["all"] | LATER_KEYS.get(f"data={config.dataset.name}", {})
    keys = {key: value for key, value in keys.items() if before.get(f"data.{key}", ...) != value}
    steps = config.timesteps if config.dataset.takes("timesteps") else None
    name = digest([config.dataset.name, sorted(keys.items()), steps])
    return dataclasses.replace(record, data={name: digest(list(fingerprints))})


def fingerprints(splits: Sequence[Split | None]) -> list[int | None]:
    return [split.fingerprint() if split else None for split in splits]


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]


_SCHEMA = TypeAdapter(Provenance)


def recorded(contents: Mapping[str, Any]) -> Provenance:
    """That in a run's results or setup. A model that no run has trained has an empty one."""
    try:
        return _SCHEMA.validate_python(contents.get(KEY, {}))
    except ValidationError:
        raise InputError(f"The run's {KEY} is damaged. Restore the file.") from None
