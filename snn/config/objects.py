"""From a class, a function or an instance to the plain data that stands for it in a config."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from snn.config.loss_functions import is_a_loss
from snn.config.options import OBJECT, TARGET, plain
from snn.config.parts import SUPPLIED
from snn.config.signatures import parameters
from snn.errors import InputError
from snn.layers.parameters import STARTS
from snn.registry import PARTS

Described = tuple[dict[str, Any], Callable[..., Any] | None]
"""A group's node, and what its ``_target_`` stands for if it has one."""

_BUILT_ONCE = ("surrogate", "encoder", "loss", "scheduler", "rule")


@dataclass(frozen=True, eq=False)
class Ready:
    """The factory of something that is built already."""

    value: Any

    def __call__(self) -> Any:
        return copy.deepcopy(self.value) if isinstance(self.value, nn.Module) else self.value  # It may have weights.


def describe_object(group: str, value: Any) -> Described:
    """A built-in part goes by its name, and one that can be imported by its path, as on the command line."""
    if isinstance(value, functools.partial) and not (group == "loss" and is_a_loss(value)):
        keys = {key: plain(item) for key, item in value.keywords.items() if is_plain(item)}
        bound = {key: item for key, item in value.keywords.items() if key not in keys}
        if not (value.args or bound):
            node, function = describe_object(group, value.func)
            return node | keys, function
        return object_node(value.func) | keys, functools.partial(value.func, *value.args, **bound)
    if name := _option(group, value):
        return {"name": name}, None
    if inspect.isclass(value) or (inspect.isroutine(value) and not (group == "loss" and is_a_loss(value))):
        imported = getattr(sys.modules.get(value.__module__), value.__name__, None) is value
        return {TARGET: f"{value.__module__}.{value.__name__}"} if imported else object_node(value), value
    if group not in _BUILT_ONCE:
        raise InputError(
            f"{group} is a {type(value).__name__}, but the trainer builds each {group} itself. Give the name of an "
            "option, a class, or a functools.partial of one."
        )
    if name := _option(group, type(value)):
        return {"name": name} | keys_of(group, value), None
    return object_node(value), Ready(value)


def object_node(value: Any) -> dict[str, Any]:
    name = getattr(value, "__name__", type(value).__name__)
    return {TARGET: f"{OBJECT}.{name.strip('<>')}"}


def keys_of(group: str, instance: Any) -> dict[str, Any]:
    """The arguments that an instance keeps under their own names. What it learns counts as it began."""
    keys, learnt, fixed = {}, getattr(instance, "_parameters", {}), getattr(instance, "_buffers", {})
    for name in parameters(type(instance)):
        value = getattr(instance, name, ...)
        if value is ... and name.startswith("learn_"):  # As learn_leak is for leak, or for leak_logit.
            held = [key for key in (*learnt, *fixed) if f"{key}_".startswith(f"{name.removeprefix('learn_')}_")]
            value = held[0] in learnt if held else value
        elif isinstance(value, Tensor) and name in fixed and value.dim() == 0:
            value = float(f"{value.item():.7g}") if value.is_floating_point() else value.item()
        elif name in learnt:
            value = getattr(instance, STARTS, {}).get(name, ...)
        if is_plain(value) and name not in SUPPLIED.get(group, ()):
            keys[name] = plain(value)
    return keys


def is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str | np.number | np.bool_)


def _option(group: str, value: Any) -> str | None:
    return next((name for name, builder in PARTS[group].items() if builder is value), None)
