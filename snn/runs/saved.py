"""A saved run, opened for evaluation with some of its keys changed."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from snn import hardware
from snn.config.given_model import ARCHITECTURE
from snn.config.options import TARGET
from snn.config.rules import evaluation_size
from snn.config.schema import Config, parse_config
from snn.config.splits import load_splits
from snn.data import Batches
from snn.data.dataset import Preprocess, Split
from snn.errors import InputError
from snn.models import Network
from snn.runs import provenance
from snn.runs.checkpoint import (
    BEST,
    LAST,
    UNKNOWN,
    empty_model,
    find_checkpoint,
    read_checkpoint,
    saved_config,
    unknown_in,
)
from snn.runs.inherited import given_state
from snn.runs.transfer import transfer

_log = logging.getLogger(__name__)

_CHANGEABLE = ("timesteps", "device", "precision", "backend", "data", "neuron", "surrogate", "encoder")


@dataclass(frozen=True)
class SavedRun:
    path: Path
    config: Config
    model: Network
    """In eval mode, on ``device``."""
    device: torch.device
    precision: str
    tested_on: int | None = None
    """The fingerprint of the run's own test split, unless other data was asked for."""
    unknown: Sequence[str] = ()
    """Which of ``classes`` and ``preprocess`` were not given to ``snn.save``."""

    @property
    def checkpoints(self) -> list[Path]:
        """No output replaces these, even with ``--force``."""
        return [self.path, self.path.parent / BEST, self.path.parent / LAST]

    def test_batches(self) -> Batches:
        """The test split of the config's data, with the preprocessing that the model was trained with."""
        return self.batches(self.splits()[1])

    def batches(self, split: Split) -> Batches:
        preprocess: Any = self.model.preprocess
        return Batches(split, preprocess, batch_size=evaluation_size(self.config), device=self.device)

    def splits(self) -> tuple[Split, Split]:
        """The training and the test split, once they are known to fit the model."""
        preprocess: Any = self.model.preprocess
        dataset, train, _, test = load_splits(self.config, preprocess)
        name, classes = self.config.dataset.name, self.model.classes or ()
        outputs = "targets" if self.model.targets.mean else "classes"
        if not self.model._takes(dataset.input_shape) or len(dataset.classes) != len(classes):
            raise InputError(
                f"data={name} has inputs {list(dataset.input_shape)} and {len(dataset.classes)} {outputs}, but "
                f"{self.path} takes {list(self.model.input_shape)} and gives {len(classes)}. Choose data that fits."
            )
        old, new = (list(each.features) for each in (preprocess, dataset.preprocess))
        if old and new and old != new and set(old) & set(new):
            raise InputError(f"{self.path} takes the features {old}, and data.features is {new}. Leave that key out.")
        if test.each_step != self.model.targets.each_step:
            wanted = "step" if self.model.targets.each_step else "sample"
            raise InputError(f"{self.path} predicts for each {wanted}, and data={name} has no such targets.")
        self.model.input_shape = dataset.input_shape  # Only a model for any image size can have had another.
        if "classes" in self.unknown:
            self.model.classes = classes = dataset.classes
        if "preprocess" in self.unknown and dataset.preprocess.pixels:
            self.model.preprocess = dataset.preprocess
        elif "preprocess" in self.unknown:
            self.model.preprocess = Preprocess.unchanged(dataset.input_shape)
        if renamed := [f"{new} for {old}" for old, new in zip(classes, dataset.classes, strict=True) if old != new]:
            _log.warning(
                "data=%s has other %s than the run, such as %s. Labels go by number.", name, outputs, renamed[0]
            )
        if self.tested_on is not None and test.fingerprint() != self.tested_on:
            _log.warning(
                "The data under data.root=%s has changed since %s was trained. The score is not on the run's test "
                "split, and may be on samples that it was trained on. Restore the data to repeat the run's score.",
                *(self.config.data.root, self.path),
            )
        return train, test


def open_run(source: str | os.PathLike[str], changes: Mapping[str, Any], *, trust: bool) -> SavedRun:
    """``changes`` maps dotted keys to values, or a group's name to the whole node that replaces it."""
    path = find_checkpoint(source)
    contents = read_checkpoint(path)
    saved = saved_config(path, contents["config"], trust=trust)
    values, absent = copy.deepcopy(saved.values), [f"{p.group}.{TARGET}" for p in saved.own_parts if p.is_absent]
    values |= {"device": "auto", "backend": "auto"}
    for key, value in changes.items():
        *owners, leaf = key.split(".")
        if key == "task" and UNKNOWN in contents:
            raise InputError(f'{path} is for task={saved.task.name}. Save it with config={{"task": ...}} for another.')
        if key.partition(".")[0] not in _CHANGEABLE and key not in absent:
            raise InputError(f"{key} cannot change in a trained model. These can: {', '.join(_CHANGEABLE)}.")
        if key == f"model.{TARGET}":
            values["model"].pop(ARCHITECTURE, None)
        if key == "data":
            value = value | {"root": values["data"]["root"]}
        node = values
        for depth, owner in enumerate(owners, 1):
            if node.get(owner) is None:
                node[owner] = {}
            if not isinstance(node := node[owner], dict):
                raise InputError(f"{key} is not a key. Did you mean {'.'.join(owners[:depth])}?")
        node[leaf] = value
    if values["data"].get("name") == "csv" and values["data"].get("features") is None:  # Columns go by their names.
        values["data"]["features"] = list(contents["preprocess"].get("features", ())) or None
    # What the checkpoint imports has passed above, and the rest is the user's.
    config = parse_config(values, trust=True)
    if edits := provenance.of_code(config).changes(provenance.recorded(contents.get("setup", {})).latest()):
        _log.warning("%s was trained with %s, so it may score otherwise. Restore that version.", path, *edits)

    device = hardware.choose_device(config.device)
    model = empty_model(contents, config)
    transfer(model, config, contents, path, given_state(config, changes), trains=False)
    # As in the run itself where that can be, so that the score is the same.
    setup = contents.get("setup", {}) if "precision" not in changes else {}
    precision = hardware.precision_again(setup, config.precision, device)
    if "backend" not in changes and contents["config"].get("backend") == "reference":
        model.use_reference()
    same_data = not any(key.partition(".")[0] in ("data", "timesteps") for key in changes)  # Events are binned by T.
    fingerprints = contents.get("setup", {}).get("data") if same_data else None
    tested_on = fingerprints[-1] if fingerprints else None
    if "preprocess" in (unknown := unknown_in(contents)):
        _log.warning(
            "%s does not say how its inputs were normalised. A dataset of images gets its usual mean and deviation "
            "here, an image file is only divided by 255, and other numbers stay as they are: if the model was trained "
            "otherwise, the results are wrong. Save it with snn.save(model, path, preprocess=(mean, std)).",
            path,
        )
    return SavedRun(path, config, model.to(device).eval(), device, precision, tested_on, unknown)
