"""The config groups: their built-in options, and the arguments and keys that are the trainer's."""

from typing import Any

from snn.registry import discover

for _package in ("layers", "neurons", "models", "optim", "tasks", "learning"):
    discover(f"snn.{_package}")

SUPPLIED: dict[str, tuple[str, ...]] = {
    "model": ("in_channels", "image_size", "input_shape", "num_classes", "timesteps", "neuron", "norm", "encoder"),
    "neuron": ("norm", "channels", "timesteps", "surrogate", "backend", "features", "threshold_steps"),
    "norm": ("channels", "timesteps"),
    "optimizer": ("model", "precision"),
    "task": ("loss", "model"),
    "data": ("root", "timesteps"),
}
"""The arguments that the trainer passes to a group's function where it takes them."""

NETWORK = ("model", "neuron", "surrogate", "norm", "encoder")
"""The groups from which a model is built."""

CONFIGURABLE = {"neuron": ("features", "threshold_steps")}
"""Those of them that a config may give to a part of the user's, in place of the trainer."""

SHARED_KEYS: dict[str, dict[str, tuple[Any, Any]]] = {
    "neuron": {
        "per_channel": (bool, False),
        "per_step_threshold": (bool, False),
        "per_channel_leak": (bool, False),
        "inclusive": (bool | None, None),
    },
    "surrogate": {"sharpness": (tuple[float, float] | None, None)},
    "loss": {"rate_penalty": (float, 0.0)},
}
"""Keys that go with every option of a group, with their types and defaults."""

NEURON_ARGUMENTS = {
    "per_channel": ("channels",),
    "per_step_threshold": ("threshold_steps",),
    "per_channel_leak": ("leak", "tau"),
    "inclusive": ("inclusive",),
}
"""For each shared key of the neuron, the arguments through which it can act."""

NEWER_KEYS = {
    "optimizer": ("neuron_lr", "delay_lr"),
    "model": ("bias", "learn_readout_leak", "readout_unit_gain"),
    "data": ("bin_ms",),
}
"""While these are null, a user's part does not inherit them from the option that it replaces: it may predate them."""

DEFAULT_OPTIONS = {"task": "classification", "rule": "bptt"}
"""For the groups that a config may lack, as those of earlier releases do."""
