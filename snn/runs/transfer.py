"""Old weights in a model that may differ from the one that saved them."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from snn.config.schema import Config, differences
from snn.config.selection import select
from snn.errors import InputError
from snn.layers.norms import Norm, TdBN
from snn.models.network import Network, find_readout

_log = logging.getLogger(__name__)


def given_state(config: Config, keys: Collection[str]) -> list[str]:
    """Of config keys that the user gave, those that are in a ``state_dict`` too, where the user's value must win."""
    names = {f"neuron.{name}": name for name in ("threshold", "leak", "slope", "clip", "bits", "keep")}
    names["neuron.tau"] = "leak_logit"
    if config.norm.function is TdBN:
        names |= {"norm.alpha": "gain", "norm.threshold": "gain"}
    return [state for key, state in names.items() if key in keys]


def transfer(model: Network, config: Config, contents: Mapping[str, Any], path: Path, skip: Collection[str]) -> None:
    """Load a checkpoint's weights, except those that ``skip`` names and a readout for another number of classes."""
    saved, state = contents["state_dict"], model.state_dict()
    skipped = select("init_skip", skip, state.keys() | saved.keys())
    if model.classes is not None and len(model.classes) != len(contents["classes"]):
        readout = find_readout(model)
        skipped |= {key for key in state if key.startswith(f"{readout}.")}
        _log.info("%s has %d classes, so the readout %s starts anew.", path, len(contents["classes"]), readout)
    for key in sorted((state.keys() | saved.keys()) - skipped, key=[*state, *saved].index):
        fitted = _fit(model, key, saved[key], state[key], path) if key in state and key in saved else None
        if fitted is None:
            shapes = [list(tensors[key].shape) if key in tensors else "absent" for tensors in (saved, state)]
            changes = differences(contents["config"], config.values).items()
            wanted = [f"{name}={old}" for name, (old, _) in changes if _shapes_weights(name) and old is not None]
            cure = " ".join(wanted).replace(".name=", "=") or f"data of shape {contents['input_shape']}"
            raise InputError(f"{key} is {shapes[0]} in {path}, but {shapes[1]} in this model. That run had {cure}.")
        state[key] = fitted
    model.load_state_dict(state)


def _fit(model: Network, key: str, old: Tensor, new: Tensor, path: Path) -> Tensor | None:
    if old.shape == new.shape or (key.endswith("threshold") and old.dim() == 0):
        return old.expand(new.shape)
    owner = model.get_submodule(key.rpartition(".")[0])
    if not isinstance(owner, Norm) or owner.max_steps != len(new) or old.shape[1:] != new.shape[1:]:
        return None
    if len(old) < len(new):
        raise InputError(
            f"timesteps={len(new)}, but {path} has {type(owner).__name__} statistics for {len(old)} steps. "
            f"Use timesteps={len(old)} or fewer, or train with norm=tdbn, which serves any number."
        )
    return old[: len(new)]


def _shapes_weights(key: str) -> bool:
    return key.startswith("model.") or key in ("neuron.name", "neuron.per_channel", "norm.name", "timesteps")
