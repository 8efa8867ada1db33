"""What a step can read from its module and write to it. The compiler must see all of that."""

import copy
import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from enum import Enum
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from snn.layers.introspection import has_hooks
from snn.ops.codegen.fingerprint import OF_EVERY_MODULE, TABLES

_PLAIN = (bool, int, float, str, type(None))
_MACHINERY = frozenset({"_declared", "_trace_cache"})


def at_path(module: nn.Module, path: str) -> Any:
    """For a path such as ``.gate.weight``."""
    return functools.reduce(getattr, path.split(".")[1:], module)


def with_tensors(module: nn.Module, replace: Callable[[str, Tensor], Tensor], path: str = "") -> Any:
    """A shallow copy with other tensors, on which a step can run without changing ``module``. The norm stays."""

    def copied(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            other = replace(f"{path}.{name}", value)
            if other is not value and isinstance(value, nn.Parameter):
                other._is_param = True  # A step may ask isinstance, which looks at this.
            return other
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(value.__func__, twin)
        if isinstance(value, nn.Module):
            return value if not path and name == "norm" else with_tensors(value, replace, f"{path}.{name}")
        if name in TABLES:
            return {key: copied(key, item) for key, item in value.items()}
        return copy.copy(value) if isinstance(value, list | dict | set) and name not in OF_EVERY_MODULE else value

    twin = object.__new__(type(module))
    vars(twin).update({name: copied(name, value) for name, value in vars(module).items()})
    return twin


def contents(module: nn.Module) -> dict[str, list[Any]]:
    """By path, the objects that each attribute holds."""
    found = {}
    for path, part in _parts(module):
        for name, value in _attributes(part).items():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | set) else ()
            found[f"{path}.{name}"] = [value, *items]
    return found


def first_change(before: dict[str, list[Any]], after: dict[str, list[Any]]) -> str | None:
    changed = (path for path in before | after if [*map(id, before.get(path, ()))] != [*map(id, after.get(path, ()))])
    return next(changed, None)


def first_hooked(module: nn.Module) -> str | None:
    """The path of a module inside that has a hook, which would expect a call at each step."""
    return next((path for path, part in _parts(module) if path and has_hooks(part)), None)


def settings(module: nn.Module, inherited: bool) -> tuple[tuple[str, ...], bool]:
    """What ``torch.compile`` can watch of ``module``, its parts and its surrogate, and whether they hold nothing else.

    That is the paths of plain attributes, also inside a dataclass or a namespace. ``inherited`` adds those of classes.
    """
    paths, complete = [], True
    holders: list[tuple[str, Any]] = [*_parts(module), (".surrogate", module.surrogate)]
    for path, holder in holders:
        own = getattr(holder, "__dict__", ())
        for name in dir(holder) if inherited else own:
            if name.startswith("__") or name in OF_EVERY_MODULE or name in _MACHINERY:
                continue
            of_class = getattr(type(holder), name, None)
            value = holder if isinstance(of_class, property) else getattr(holder, name, holder)
            if is_setting(value):
                paths.append(f"{path}.{name}")
            elif any(value is known for _, known in holders) or isinstance(value, Tensor) or name == "norm":
                continue
            elif isinstance(value, SimpleNamespace | Namespace) or is_dataclass(type(value)):
                holders.append((f"{path}.{name}", value))
            elif name in own or isinstance(of_class, MemberDescriptorType):
                complete = False
    return tuple(paths), complete


def is_setting(value: Any) -> bool:
    """NumPy's float64 is a ``float`` too, but ``torch.compile`` takes it for a tensor, whose value it never checks."""
    if type(value) in (tuple, list, dict):
        return all(map(is_setting, value.items() if isinstance(value, dict) else value))
    return type(value) in _PLAIN or isinstance(value, Enum)


def plain_values(module: nn.Module | None) -> list[Any]:
    return [] if module is None else [value for value in vars(module).values() if isinstance(value, _PLAIN)]


def settled(value: Any) -> Any:
    """``value`` as a constant. ``torch.compile`` then compiles again when it changes, where it would go symbolic."""
    if isinstance(value, tuple | list | dict):
        return tuple([settled(item) for item in (value.items() if isinstance(value, dict) else value)])
    if not torch.compiler.is_compiling() or not isinstance(value, int | float):
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)


def _attributes(module: nn.Module) -> dict[str, Any]:
    skipped = OF_EVERY_MODULE | _MACHINERY
    own = {name: value for name, value in vars(module).items() if name not in skipped}
    return own | module._parameters | module._buffers | module._modules


def _parts(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    for name, child in module._modules.items():
        if child is not None and (path or name != "norm"):
            yield from _parts(child, f"{path}.{name}")
