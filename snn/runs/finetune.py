"""``finetune=RUN``: a config that starts from another run's, and that run's normalisation."""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from snn.config.options import OBJECT, TARGET, Objects, as_node
from snn.config.parts import NETWORK
from snn.config.schema import with_defaults
from snn.config.signatures import parameters
from snn.data.dataset import Dataset, Preprocess
from snn.errors import InputError
from snn.models.targets import Targets
from snn.registry import PARTS
from snn.runs.checkpoint import LAST, find_checkpoint, read_checkpoint, unknown_in

_log = logging.getLogger(__name__)

INHERITED = (*NETWORK, "task", "loss", "data")
"""The groups that may come from the run."""


def is_inherited(values: Mapping[str, Any]) -> bool:
    """Whether a config has its run's values already, as the ``config.yaml`` of a run that fine-tunes has."""
    return values.get("finetune") is not None and values.get("init_from") == values["finetune"]


def inherit(values: Mapping[str, Any], given: Collection[str], objects: Objects, *, trust: bool) -> dict[str, Any]:
    """``values`` with those of the run that it names, but for the groups and keys that are ``given``."""
    if values.get("init_from") is not None:
        raise InputError("finetune and init_from both name the weights to start from. Give one of them.")
    path, contents = _source(values)
    old, new = with_defaults(contents["config"]), dict(values) | {"init_from": values["finetune"]}
    own_task = (
        "task" in given
        or _option(as_node("task", old["task"])) == _option(with_defaults(new)["task"]) == "classification"
    )
    for group in (group for group in INHERITED if not (own_task and group in ("task", "loss"))):
        there, here = as_node(group, old.get(group)), new.get(group) or {}
        chosen = group in given or f"{group}.{TARGET}" in given
        if chosen and (group == "data" or _option(here) != _option(there)):
            continue
        new[group] = dict(there) | {key: v for key, v in here.items() if _is_given(f"{group}.{key}", given)}
        if chosen and here.get(TARGET) is not None:  # It has the same name, but the code is the user's.
            new[group][TARGET] = here[TARGET]
        elif there.get(TARGET) is not None and group not in objects:
            _check_import(path, group, there[TARGET], trust)
        if group == "data" and "trainer.epochs" not in given:
            new["trainer"] = new["trainer"] | {"epochs": as_node("trainer", old.get("trainer")).get("epochs")}
    if "timesteps" not in given:
        new["timesteps"] = old.get("timesteps")
    return _with_image_size(new, contents, given)


def with_normalisation(dataset: Dataset, contents: Mapping[str, Any]) -> Dataset:
    """``dataset`` with a checkpoint's mean and deviation, where they are of inputs of its kind."""
    old, new = Preprocess(**contents["preprocess"]), dataset.preprocess
    renamed = old.features and new.features and tuple(old.features) != new.features
    if "preprocess" in unknown_in(contents) or renamed or (len(old.mean), old.pixels) != (len(new.mean), new.pixels):
        _log.warning("The run to fine-tune has no normalisation for such inputs, so the data's own is used.")
        return dataset
    return dataclasses.replace(dataset, preprocess=dataclasses.replace(new, mean=old.mean, std=old.std))


def with_units(targets: Targets, names: Sequence[str], contents: Mapping[str, Any]) -> Targets:
    """A regression's ``targets`` standardised as in a checkpoint, if that has the same ones: its readout stays."""
    old = Targets(**contents.get("targets", {}))
    same = old.mean and targets.mean and list(names) == contents["classes"]
    return dataclasses.replace(targets, mean=old.mean, std=old.std) if same else targets


def _source(values: Mapping[str, Any]) -> tuple[Path, dict[str, Any]]:
    """A run that has begun needs its source no more: its own checkpoint holds all that it took."""
    try:
        path = find_checkpoint(str(values["finetune"]))
    except InputError as error:
        path = Path(str(values.get("run_dir")), LAST).expanduser()
        if values.get("run_dir") is None or not path.is_file():
            raise InputError(f"finetune={error}") from None
    return path, read_checkpoint(path)


def _check_import(path: Path, group: str, target: object, trust: bool) -> None:
    if not trust and not str(target).startswith(f"{OBJECT}."):
        raise InputError(
            f"In {path}: {group}.{TARGET}={target} would import and run code. If you trust this checkpoint's author, "
            f"say so with --trust, or with snn.fit(..., trust=True). Or choose the {group} yourself."
        )


def _with_image_size(values: dict[str, Any], contents: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
    """A reader of files makes that size from the originals, and any other data is resized."""
    shape, data = contents["input_shape"], as_node("data", values.get("data"))
    if len(shape) != 3 or not contents["preprocess"].get("pixels") or "image_shape" in given:
        return values
    reader = PARTS["data"].get(str(data.get("name"))) if data.get(TARGET) is None else None
    if reader is None or not {"channels", "image_size"} <= parameters(reader).keys():
        return values | {"image_shape": list(shape)}
    sizes = {"channels": shape[0], "image_size": list(shape[1:])}
    return values | {"data": dict(data) | {key: size for key, size in sizes.items() if data.get(key) is None}}


def _option(node: Mapping[str, Any]) -> Any:
    """A class of the user's is still the same when it has moved from a notebook to a file."""
    return node.get("name") if node.get(TARGET) is None else ("own", str(node[TARGET]).rpartition(".")[2])


def _is_given(key: str, given: Collection[str]) -> bool:
    return any(f"{other}.".startswith(f"{key}.") for other in given)
