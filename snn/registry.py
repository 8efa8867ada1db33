"""The built-in options of each config group, and the record that a layer keeps of how it was built."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

Builder = TypeVar("Builder", bound=Callable[..., Any])

GROUPS = ("model", "neuron", "surrogate", "norm", "encoder", "loss", "optimizer", "scheduler", "task", "rule", "data")
NETWORK = GROUPS[:5]
"""The groups from which a model is built."""
PARTS: dict[str, dict[str, Callable[..., Any]]] = {group: {} for group in GROUPS}
"""By group and name. A checkpoint names its parts in this way, so a name never changes."""
SUPPLIED: dict[str, tuple[str, ...]] = dict.fromkeys(GROUPS, ()) | {
    "model": ("in_channels", "image_size", "input_shape", "num_classes", "timesteps", "neuron", "norm", "encoder"),
    "neuron": ("norm", "channels", "timesteps", "surrogate", "backend", "features", "threshold_steps"),
    "norm": ("channels", "timesteps"),
    "optimizer": ("model", "precision"),
    "task": ("loss", "model"),
    "data": ("root", "timesteps"),
}
"""The arguments that the trainer passes to a group's function where it takes them. The others are config keys."""


def register(group: str, name: str) -> Callable[[Builder], Builder]:
    """Make a class or function the option ``group=name``. Its arguments are the option's keys and their defaults."""

    def add(builder: Builder) -> Builder:
        PARTS[group][name] = _family(name, builder) if group == "model" else builder
        return PARTS[group][name]  # type: ignore[return-value]

    return add


def _family(name: str, builder: Callable[..., Any]) -> Callable[..., Any]:
    """``builder``, whose models have its name and its arguments in their spec."""

    @functools.wraps(builder, updated=())
    def build(*args: Any, **keywords: Any) -> Any:
        model, bound = builder(*args, **keywords), inspect.signature(builder).bind(*args, **keywords)
        bound.apply_defaults()
        keys = {key: plain(value) for key, value in bound.arguments.items() if key not in SUPPLIED["model"]}
        model.spec = model.spec.replace(config={"model": {"name": name} | keys}, outputs=bound.arguments["num_classes"])
        return model

    build.__name__ = build.__qualname__ = getattr(builder, "__name__", name)  # A family's member may be an object.
    build.__doc__ = (builder if inspect.isfunction(builder) else type(builder).__call__).__doc__
    return build


def discover(package: str) -> None:
    """Import every module of ``package``, so that a new file's parts need no entry in a list."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


class Record(NamedTuple):
    """A constructor's arguments. ``...`` stands for an object, which the layer holds under the argument's name."""

    args: tuple[Any, ...]
    keywords: dict[str, Any]
    starts: dict[str, float]
    """Where those of its parameters began that began as one number."""


class Recorded:
    """A layer that keeps its arguments, since training changes the tensors that they become."""

    _record: Record

    def __new__(cls, /, *args: Any, **keywords: Any) -> Any:
        layer = super().__new__(cls)
        vars(layer)["_record"] = Record(tuple(map(_kept, args)), {k: _kept(v) for k, v in keywords.items()}, {})
        return layer


def _kept(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value if is_plain(value) else ...


def is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str | np.number | np.bool_)


def plain(value: Any) -> Any:
    """``value`` as YAML and a checkpoint can hold it."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return value if value is None or type(value) in (bool, int, float, str) else str(value)
