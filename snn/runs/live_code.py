"""A checksum of a class or function that no file stands for, as in a notebook."""

import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

from torch import Tensor, nn

from snn.config.modules import GivenModel
from snn.config.objects import Ready
from snn.runs.sources import FRAMEWORKS, is_library

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes)
_PLACE = ("__module__", "__firstlineno__", "__doc__")


def code_checksum(value: object) -> str:
    """Of its bytecode, and of the constants, functions and classes of the user's that this refers to.

    Where it was defined does not count, nor does what may change as it runs, such as a list or an attribute.
    """
    return hashlib.sha256(ascii(list(_facts(value, set()))).encode()).hexdigest()[:16]


def _facts(value: Any, seen: set[int]) -> Iterator[object]:
    if isinstance(value, _CONSTANTS):
        yield value
    elif isinstance(value, frozenset):
        yield sorted(map(ascii, value))
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, list(_facts(value.co_consts, seen))
    elif inspect.isclass(value) or inspect.isfunction(value):
        yield value.__name__
        if id(value) not in seen and _is_the_users(value):
            seen.add(id(value))
            yield from _facts(_of_class(value) if inspect.isclass(value) else _of_function(value), seen)
    else:
        for part in _parts(value):
            yield from _facts(part, seen)


def _parts(value: Any) -> tuple[Any, ...]:
    match value:
        case tuple():
            return value
        case dict() if all(isinstance(item, _CONSTANTS) for item in value.values()):  # It is a table of settings.
            return tuple(value.items())
        case functools.partial():
            return value.func, *map(_given, value.args), *((key, _given(v)) for key, v in value.keywords.items())
        case staticmethod() | classmethod():
            return (value.__func__,)
        case property():
            return (value.fget,)
        case GivenModel():  # Its sizes and settings are in the config.
            return tuple(dict.fromkeys(kind for kind in map(type, value.module.modules()) if _is_the_users(kind)))
        case Ready():
            return (_given(value.value),)
    return (value.__func__,) if inspect.ismethod(value) else ()


def _given(value: Any) -> Any:
    """An object that was handed over as a setting counts with its contents."""
    if isinstance(value, Tensor):
        return ascii(value.tolist())
    if isinstance(value, functools.partial | type) or inspect.isroutine(value) or not hasattr(value, "__dict__"):
        return value
    tensors = value.state_dict().values() if isinstance(value, nn.Module) else ()
    public = [item for key, item in vars(value).items() if not key.startswith("_") and key != "training"]
    return type(value), *(_given(item) if isinstance(item, Tensor) else item for item in (*public, *tensors))


def _of_class(kind: type) -> tuple[Any, ...]:
    return *kind.__bases__, *(member for name, member in vars(kind).items() if name not in _PLACE)


def _of_function(function: Any) -> tuple[Any, ...]:
    referred = [function.__globals__[name] for name in _globals(function.__code__) if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It has no value yet.
            referred.append(cell.cell_contents)
    return function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).values(), *referred


def _globals(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals(constant)


def _is_the_users(value: Any) -> bool:
    name = value.__module__ or ""
    if name.partition(".")[0] in (*FRAMEWORKS, *sys.stdlib_module_names - {"builtins", "__main__"}):
        return False
    file = None if name == "__main__" else getattr(sys.modules.get(name), "__file__", None)
    return file is None or not is_library(Path(file))
