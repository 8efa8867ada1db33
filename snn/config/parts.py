"""The config groups: their built-in options, and the arguments and keys that are the trainer's."""

from typing import Any

from snn.registry import discover

for _package in ("layers", "neurons", "neurons.families", "models", "optim", "tasks", "learning"):
    discover(f"snn.{_package}")

SUPPLIED: dict[str, tuple[str, ...]] = {
    "model": ("in_channels", "image_size", "input_shape", "num_classes", "timesteps", "neuron", "norm", "encoder"),
    "neuron": ("norm", "channels", "timesteps", "surrogate", "backend"),
    "norm": ("channels", "timesteps"),
    "optimizer": ("model", "precision"),
    "task": ("loss",),
    "data": ("root", "timesteps"),
}
"""The arguments that the trainer passes to a group's function where it takes them."""

SHARED_KEYS: dict[str, dict[str, tuple[Any, Any]]] = {
    "neuron": {"per_channel": (bool, False)},
    "surrogate": {"sharpness": (tuple[float, float] | None, None)},
    "loss": {"rate_penalty": (float, 0.0)},
}
"""Keys that go with every option of a group, with their types and defaults."""

DEFAULT_OPTIONS = {"task": "classification", "rule": "bptt"}
"""For the groups that a config may lack, as those of earlier releases do."""
