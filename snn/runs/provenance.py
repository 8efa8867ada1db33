"""What a run was made from, beyond its config: the user's code, the data, and the weights of other runs."""

import dataclasses
import hashlib
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from snn.config.modules import GivenModel, SavedLayers
from snn.config.objects import Ready
from snn.config.options import OBJECT, Part, kind_of
from snn.config.schema import Config
from snn.data.dataset import Dataset, Split
from snn.errors import InputError
from snn.fingerprint import classes_checksum, code_checksum, object_checksum
from snn.hardware import git_commit
from snn.registry import NETWORK, PARTS
from snn.runs.checkpoint import Checkpoint
from snn.runs.migrate import LATER_KEYS
from snn.runs.sources import checksums

KEY, IGNORE = "provenance", "ignore_code_changes"
_CHOOSING = ("val_fraction", "split_seed", "train_limit", "test_limit", "split_at_random", "group", "folds")
"""The keys that choose the splits' samples."""


@dataclass(frozen=True)
class Provenance:
    """Two runs were made from different things where they give one name different checksums."""

    code: dict[str, str] = field(default_factory=dict)
    """By module of the user's, by object, and by run whose weights it took. A plus joins those of a resumed run."""
    logic: dict[str, dict[str, str]] = field(default_factory=dict)
    """By ``_target_`` and module, the same for only the code that it uses, with no comments. Format 1 has none."""
    data: dict[str, str] = field(default_factory=dict)
    """The splits' checksum, under a digest of the keys that chose them. The folds of one dataset share theirs."""
    files: str = ""
    """Of the sizes and times of the data's files. While it holds, they need not be read to know ``data``."""
    commits: dict[str, str] = field(default_factory=dict)
    """Of the repository that holds each ``_target_``'s module."""
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By ``_target_``, the keys that were not given."""

    def __or__(self, other: "Provenance") -> "Provenance":
        joined = {key: mine | vars(other)[key] for key, mine in vars(self).items() if key != "files"}
        return Provenance(**joined, files=other.files or self.files)

    def versions(self) -> dict[tuple[str, str], str]:
        """What decides a result, by ``code``'s name and the ``_target_`` that uses it, if any."""
        found = {(name, target): v for target, modules in self.logic.items() for name, v in modules.items()}
        for name in self.code.keys() - {name for name, _ in found}:
            found |= {(name, target): self.code[name] for target in ([""] if "=" in name else self.defaults or [""])}
        return found

    def changed_code(self, other: "Provenance") -> list[str]:
        theirs = other.versions()
        names = (key[0] for key, version in self.versions().items() if theirs.get(key, version) != version)
        return sorted({name for name in names if self.code.get(name) != other.code.get(name)})

    def changes(self, other: "Provenance") -> list[str]:
        """What differs, in words."""
        names = self.changed_code(other)
        other_data = any(other.data.get(name, checksum) != checksum for name, checksum in self.data.items())
        return [*([f"another version of {', '.join(names)}"] if names else []), *(["other data"] * other_data)]

    def after(self, earlier: "Provenance") -> "Provenance":
        """The record of a run that began as ``earlier`` and goes on as this."""
        changed, before = self.changed_code(earlier.latest()), earlier.versions()

        def joined(name: str, old: str | None, new: str) -> str:
            history = old.split("+") if old else []
            return "+".join([*(history if name in changed else history[:-1]), new])

        code = {name: joined(name, earlier.code.get(name), checksum) for name, checksum in self.code.items()}
        logic = {
            target: {name: joined(name, before.get((name, target)), checksum) for name, checksum in modules.items()}
            for target, modules in self.logic.items()
        }
        return dataclasses.replace(self, code=earlier.code | code, logic=logic)

    def latest(self) -> "Provenance":
        def last(checksums: dict[str, str]) -> dict[str, str]:
            return {name: checksum.rpartition("+")[2] for name, checksum in checksums.items()}

        return dataclasses.replace(self, code=last(self.code), logic={key: last(v) for key, v in self.logic.items()})


def of_code(config: Config, groups: Collection[str] = PARTS) -> Provenance:
    record = Provenance()
    for part in config.own_parts:
        module = part.name.rpartition(".")[0]
        if part.is_absent or isinstance(part.function, SavedLayers) or kind_of(part.group) not in groups:
            continue
        record.defaults[part.name] = {f"{part.group}.{key}": value for key, value in part.defaults.items()}
        if is_fileless(part):
            if part.group != "data":  # Its samples have a checksum of their own.
                record.code[f"{part.group}={part.name}"] = _checksum(part.function)
            continue
        part_key: Any = part.function if hasattr(part.function, "__name__") else type(part.function)  # hashable
        own, logic = checksums(part.name, (part_key, code_checksum(part_key)))  # A notebook may reload it in place.
        record.code.update(own)
        record.logic.update({part.name: logic} if own else {})
        if own and (commit := git_commit(Path(str(sys.modules[module].__file__)).parent)):
            record.commits[module] = commit
    return record


def _checksum(factory: object) -> str:
    if isinstance(factory, GivenModel):  # Its sizes and settings are in the config.
        return classes_checksum(factory.module)
    if isinstance(factory, Ready):
        return object_checksum(factory.value)
    return code_checksum(getattr(factory, "_stands_for", factory))


def is_fileless(part: Part) -> bool:
    """Whether no module's file stands for it: a notebook has none, and a script also holds all that it does next."""
    module = part.name.rpartition(".")[0]
    return module == OBJECT or (module == "__main__" and (part.given or not hasattr(sys.modules[module], "__file__")))


def of_weights(name: str, source: Checkpoint) -> Provenance:
    """Of all that decides the outputs of ``source``, as it is stored, so that no migration changes it."""
    contents = source.stored
    network = [contents["config"].get(key) for key in (*NETWORK, "timesteps")]
    data = [contents["classes"], contents["preprocess"]["mean"], contents["preprocess"]["std"], contents.get("targets")]
    return Provenance({name: digest([_weights_checksum(contents["state_dict"]), network, data])})


def of_module(config: Config) -> Provenance:
    """A run of no epochs is of the weights that the user's module has now. Any other changes them as it goes."""
    if config.trainer.epochs or config.init_from or (module := config.request.module) is None:
        return Provenance()
    return Provenance({f"model={OBJECT}'s weights": digest(_weights_checksum(module.state_dict()))})


def _weights_checksum(state_dict: Mapping[str, Any]) -> str:
    weights = hashlib.sha256()
    for tensor in state_dict.values():
        if isinstance(tensor, torch.Tensor):
            weights.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return weights.hexdigest()


def of_files(config: Config) -> str:
    """Empty where they cannot tell: a user's reader may read any file, and links to folders are not followed."""
    if not config.has_own_data or config.dataset.is_own:
        return ""
    root, found = Path(config.data.root).expanduser(), []
    for path in (root, *sorted(root.rglob("*"))):
        if not path.exists() or (path is not root and path.is_symlink() and path.is_dir()):
            return ""
        status = path.stat()  # A copy can keep its old time of modification, but not that of change.
        found.append((path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest(found)


def of_data(config: Config, dataset: Dataset, fingerprints: Sequence[int | None]) -> Provenance:
    keys = {key: getattr(config.data, key) for key in (*_CHOOSING, *(["root"] * config.has_own_data))}
    keys |= config.dataset.options | ({"image_shape": config.image_shape} if config.image_shape else {})
    # A newer key counts only where it has another value than format 1 had, so that the recorded names stay.
    before = LATER_KEYS["all"] | LATER_KEYS.get(f"data={config.dataset.name}", {})
    keys = {key: value for key, value in keys.items() if before.get(f"data.{key}", ...) != value}
    steps = config.timesteps if config.dataset.takes("timesteps") else None
    name = digest([config.dataset.name, sorted(keys.items()), steps])
    return Provenance(data={name: digest(list(dataset.whole or fingerprints))}, files=of_files(config))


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
