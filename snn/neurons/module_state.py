"""What a step can read from its module and write to it. The compiler must see all of that."""

import copy
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from snn.layers.hooks import has_hooks

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_TABLES = ("_parameters", "_buffers", "_modules")
_PLAIN = (bool, int, float, str, type(None))


def at_path(module: nn.Module, path: str) -> Any:
    """For a path such as ``.gate.weight``."""
    return functools.reduce(getattr, path.split(".")[1:], module)


def with_tensors(module: nn.Module, replace: Callable[[str, Tensor], Tensor], path: str = "") -> Any:
    """A shallow copy with other tensors, on which a step can run without changing ``module``. The norm stays."""

    def copied(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            other = replace(f"{path}.{name}", value)
            if other is not value and isinstance(value, nn.Parameter):
                other._is_param = True  # type: ignore[attr-defined]  # A step may ask isinstance, which looks at this.
            return other
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(value.__func__, twin)
        if isinstance(value, nn.Module):
            return value if not path and name == "norm" else with_tensors(value, replace, f"{path}.{name}")
        if name in _TABLES:
            return {key: copied(key, item) for key, item in value.items()}
        return copy.copy(value) if isinstance(value, list | dict | set) and name not in _OF_EVERY_MODULE else value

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


def setting_paths(module: nn.Module, inherited: bool) -> tuple[str, ...]:
    """The plain attributes of ``module``, its parts and its surrogate. ``inherited`` adds those of their classes."""
    paths = []
    for path, part in (*_parts(module), (".surrogate", module.surrogate)):
        names = dir(part) if inherited else getattr(part, "__dict__", ())
        for name in names:
            if name.startswith("__") or name in _OF_EVERY_MODULE or isinstance(getattr(type(part), name, 0), property):
                continue
            value = getattr(part, name, part)
            if isinstance(value, _PLAIN) or (type(value) in (tuple, list) and value and _all_plain(value)):
                paths.append(f"{path}.{name}")
    return tuple(paths)


def plain_values(module: nn.Module | None) -> list[Any]:
    return [] if module is None else [value for value in vars(module).values() if isinstance(value, _PLAIN)]


def settled(value: Any) -> Any:
    """``value`` as a constant. ``torch.compile`` then compiles again when it changes, where it would go symbolic."""
    if isinstance(value, tuple | list):
        return tuple([settled(item) for item in value])
    if not torch.compiler.is_compiling() or not isinstance(value, int | float):
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)


def _all_plain(values: Any) -> bool:
    return all(isinstance(value, _PLAIN) for value in values)


def _attributes(module: nn.Module) -> dict[str, Any]:
    own = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
    return own | module._parameters | module._buffers | module._modules


def _parts(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    for name, child in module._modules.items():
        if child is not None and (path or name != "norm"):
            yield from _parts(child, f"{path}.{name}")
