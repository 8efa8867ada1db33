"""What a user's code is made of: the names in its bytecode, and all that those refer to.

The checksums are stored with a run and compared with those of later ones, so they must keep their values.
"""

import dis
import functools
import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor, nn

FRAMEWORKS = ("snn", "torch", "torchvision")  # A run records their versions.
CONSTANTS = (type(None), bool, int, float, complex, str, bytes)
_PLACE = ("__module__", "__firstlineno__", "__doc__")


class Code(NamedTuple):
    """The names in a function and in those inside it."""

    globals: tuple[str, ...]
    """In the order of their use."""
    imports: tuple[str, ...]
    assigned: tuple[str, ...]
    """Those that it assigns to as ``global`` or ``nonlocal``."""


@functools.lru_cache(1024)
def read_code(code: CodeType) -> Code:
    steps = list(dis.get_instructions(code))
    inner = [read_code(constant) for constant in code.co_consts if isinstance(constant, CodeType)]

    def names(field: int, *operations: str) -> tuple[str, ...]:
        own = (step.argval for step in steps if step.opname in operations)
        return *own, *(name for function in inner for name in function[field])

    assigned = tuple(name for name in names(2, "STORE_GLOBAL", "STORE_DEREF") if name not in code.co_cellvars)
    return Code(names(0, "LOAD_GLOBAL"), names(1, "IMPORT_NAME"), assigned)


@functools.lru_cache(4096)
def code_names(code: CodeType) -> tuple[str, ...]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return *code.co_names, *(name for constant in inner for name in code_names(constant))


def referred(function: Any) -> Iterator[tuple[str, Any]]:
    """Its globals and the cells of its closure, by name."""
    own = function.__globals__
    yield from ((name, own[name]) for name in read_code(function.__code__).globals if name in own)
    yield from cells(function)


def cells(function: Any) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents


def code_checksum(value: object) -> str:
    """Of its bytecode, and of the constants, functions and classes of the user's that this refers to.

    Where it was defined does not count, nor does what may change as it runs, such as a list or an attribute.
    """
    return hashlib.sha256(ascii(list(_facts(value, set()))).encode()).hexdigest()[:16]


def object_checksum(value: object) -> str:
    """Of something that is built already, with its contents."""
    return code_checksum(_given(value))


def classes_checksum(model: nn.Module) -> str:
    """Of the user's classes among its modules."""
    return code_checksum(tuple(dict.fromkeys(kind for kind in map(type, model.modules()) if _is_the_users(kind))))


def _facts(value: Any, seen: set[int]) -> Iterator[object]:
    if isinstance(value, CONSTANTS):
        yield value
    elif isinstance(value, frozenset):
        yield sorted(map(ascii, value))
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, list(_facts(value.co_consts, seen))
    elif inspect.isclass(value) or inspect.isfunction(value):
        yield value.__name__
        if id(value) not in seen and _is_the_users(value):
            seen.add(id(value))
            yield from _facts(_definition(value), seen)
    else:
        for part in _parts(value):
            yield from _facts(part, seen)


def _parts(value: Any) -> tuple[Any, ...]:
    match value:
        case tuple():
            return value
        case dict() if all(isinstance(item, CONSTANTS) for item in value.values()):  # It is a table of settings.
            return tuple(value.items())
        case functools.partial():
            return value.func, *map(_given, value.args), *((key, _given(v)) for key, v in value.keywords.items())
        case staticmethod() | classmethod():
            return (value.__func__,)
        case property():
            return (value.fget,)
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


def _definition(defined: Any) -> tuple[Any, ...]:
    if inspect.isclass(defined):
        return *defined.__bases__, *(member for name, member in vars(defined).items() if name not in _PLACE)
    while hasattr(defined, "__wrapped__") and defined.__globals__.get("__name__", "").startswith("snn."):
        defined = defined.__wrapped__  # Our wrappers change from version to version.
    defaults = defined.__defaults__, *(defined.__kwdefaults__ or {}).values()
    return defined.__code__, *defaults, *(value for _, value in referred(defined))


def _is_the_users(value: Any) -> bool:
    name = value.__module__ or ""
    if name.partition(".")[0] in (*FRAMEWORKS, *sys.stdlib_module_names - {"builtins", "__main__"}):
        return False
    file = None if name == "__main__" else getattr(sys.modules.get(name), "__file__", None)
    return file is None or not is_library(Path(file))


def is_library(folder: Path) -> bool:
    libraries = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    return any(folder.resolve().is_relative_to(Path(library).resolve()) for library in libraries)
