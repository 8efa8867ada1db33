"""A saved run, opened for evaluation with some of its keys changed."""

import copy
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from snn import hardware
from snn.config.schema import Config, parse_config
from snn.config.splits import load_splits
from snn.data import Batches
from snn.errors import InputError
from snn.models import Network
from snn.runs import provenance
from snn.runs.checkpoint import empty_model, find_checkpoint, read_checkpoint, saved_config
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

    def test_batches(self) -> Batches:
        """The test split of the config's data, with the preprocessing that the model was trained with."""
        preprocess: Any = self.model.preprocess
        dataset, _, _, test = load_splits(self.config, preprocess)
        name, classes = self.config.dataset.name, self.model.classes or ()
        if dataset.input_shape != self.model.input_shape or len(dataset.classes) != len(classes):
            raise InputError(
                f"data={name} has inputs {list(dataset.input_shape)} and {len(dataset.classes)} classes, but "
                f"{self.path} takes {list(self.model.input_shape)} and gives {len(classes)}. Choose data that fits."
            )
        if renamed := [f"{new} for {old}" for old, new in zip(classes, dataset.classes, strict=True) if old != new]:
            _log.warning("data=%s has other classes than the run, such as %s. Labels go by number.", name, renamed[0])
        if self.tested_on is not None and test.fingerprint() != self.tested_on:
            _log.warning(
                "The data under data.root=%s has changed since %s was trained. The score is not on the run's test "
                "split, and may be on samples that it was trained on. Restore the data to repeat the run's score.",
                *(self.config.data.root, self.path),
            )
        return Batches(test, preprocess, batch_size=self.config.data.batch_size, device=self.device)


def open_run(source: str | os.PathLike[str], changes: Mapping[str, Any], *, trust: bool) -> SavedRun:
    """``changes`` maps dotted keys to values, or a group's name to the whole node that replaces it."""
    path = find_checkpoint(source)
    contents = read_checkpoint(path)
    values = copy.deepcopy(saved_config(path, contents["config"], trust=trust).values)
    values |= {"device": "auto", "backend": "auto"}
    for key, value in changes.items():
        *owners, leaf = key.split(".")
        if key.partition(".")[0] not in _CHANGEABLE:
            raise InputError(f"{key} cannot change in a trained model. These can: {', '.join(_CHANGEABLE)}.")
        if key == "data":
            value = value | {"root": values["data"]["root"]}
        node = values
        for depth, owner in enumerate(owners, 1):
            if node.get(owner) is None:
                node[owner] = {}
            if not isinstance(node := node[owner], dict):
                raise InputError(f"{key} is not a key. Did you mean {'.'.join(owners[:depth])}?")
        node[leaf] = value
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
    return SavedRun(path, config, model.to(device).eval(), device, precision, tested_on)
