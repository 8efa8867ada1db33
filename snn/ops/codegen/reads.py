"""All that a step could read. It is fused only if all of that is known to be plain.

Plain are numbers and text, small arrays, containers, pure libraries, and the functions and objects made of those. An
attribute counts once some code on the way has its name, so a neuron may hold what its step never touches.
"""

import enum
import functools
import inspect
import sys
import types
from collections import Counter, defaultdict, namedtuple
from collections.abc import Collection, Container, Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snn.fingerprint import CONSTANTS, cells, code_names, read_code, referred
from snn.ops.codegen.recorder import Obstacle
from snn.private import MODULE_MACHINERY, MODULE_TABLES, members, without_dispatch_modes

# What a step may use without a look inside: it keeps no state, or only what tracing sees.
_PURE = {"snn", "torch", "numpy", "math", "cmath", "numbers", "operator", "_operator", "functools", "_functools"}
_PURE |= {"builtins", "abc", "typing", "dataclasses", "enum", "argparse", "contextlib", "itertools", "warnings"}
_PURE |= {"collections", "copy", "fractions"}
_STANDARD = sys.stdlib_module_names - {"__main__"} | {"pybind11_builtins"}
_IMPURE = {"random", "load", "loadtxt", "genfromtxt", "fromfile", "open", "input", "eval", "exec", "globals"}
_PLAIN = (*CONSTANTS, range, PurePath, enum.Enum, torch.dtype, torch.device, np.number, np.bool_, np.ufunc, np.dtype)
_PLAIN_KINDS = {types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType, types.EllipsisType}
_PLAIN_KINDS |= {type(vars(namedtuple("Named", "field"))["field"])}
_USUAL = frozenset(CONSTANTS)  # Each call of a layer meets dozens, so they take no call of their own.
_REFLECTING = {"getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller", "asdict", "astuple"}
_CALLED = ("forward", "backward", "setup_context", "derivative")  # by PyTorch, or by a spike
_NEVER_RUN = {"__init__", "__post_init__", "__repr__", "__getstate__", "__setstate__", "__replace__"}
_NEVER_RUN |= {"__annotate_func__", "__init_subclass__", "__deepcopy__", "__getnewargs__", "_abc_impl", "_backward_cls"}
_WRAPPERS = {staticmethod: "__func__", classmethod: "__func__", property: "fget", functools.cached_property: "func"}
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # CPython's flags
_MOST = 1 << 16  # facts, and elements of one array
MACHINERY = MODULE_MACHINERY | {"_declared", "_trace_cache"}
"""The attributes of a neuron and its parts that are no settings."""


class Reads:
    """Raises an ``Obstacle`` if the ``neuron``'s ``methods`` could read something that is not plain."""

    def __init__(self, neuron: nn.Module, methods: Mapping[str, Any]) -> None:
        self.facts: list[Any] = []
        """While these stay the same, so does the trace, which takes 20 times as long."""
        self._seen: dict[object, tuple[int, object]] = {}
        self._named: set[str] = set()
        self._waiting: dict[str, list[Any]] = defaultdict(list)
        self._mutable: list[Any] = []
        norm = getattr(neuron, "norm", None)
        self._norm = [] if norm is None else [norm]  # It has run before, so a step hardly ever reads it.
        self._object(neuron, traced=True, apart="norm")
        self._name(methods)
        for name, method in methods.items():
            self._add(name, getattr(method, "__func__", method))

    @property
    def objects(self) -> list[Any]:
        """All that it has looked into, but for the neuron and its parts."""
        return [value for _, value in self._seen.values()]

    def snapshot(self) -> list[tuple[Any, Any]]:
        """What ``restore`` takes."""
        return [(holder, _copy(holder)) for holder in self._mutable]

    def _add(self, name: str, value: Any) -> None:
        """``name`` is that of the variable or attribute on the way to it."""
        kind: Any = type(value)
        if len(self.facts) > _MOST:
            raise Obstacle(f"reads more than {_MOST} values, some of them in {name}")
        if isinstance(value, _PLAIN) or kind in _PLAIN_KINDS:
            self.facts += kind, value
            if isinstance(value, enum.Enum | int | float | str) and _users_bases(kind) and self._is_new(value):
                self._object(value, traced=False)  # A user's subclass may have methods and attributes.
        elif kind is types.FunctionType:
            self._function(name, value)
        elif isinstance(value, type):
            self._class(value)
            for method in () if issubclass(value, nn.Module) else ("__init__", "__post_init__"):  # It may be called.
                self._add(name, getattr(value, method, None))
        elif self._is_new(value):
            self.facts.append(kind)
            for part in self._parts(name, value):
                self._add(name, part)
            self.facts.append(...)

    def _parts(self, name: str, value: Any) -> Iterable[Any]:
        kind: Any = type(value)
        if isinstance(value, list | set | dict | tuple | frozenset) and not getattr(kind, "__slots__", ()):
            self._class(kind)
            self._mutable += [value] if isinstance(value, list | set | dict) else []
            contents = (*value, *kind.values(value)) if isinstance(value, dict) else value
            factory = value.default_factory if isinstance(value, defaultdict) else None
            return *contents, factory, vars(value) if kind.__dictoffset__ else None
        if kind is types.MappingProxyType:
            return value.items()
        if kind in _WRAPPERS:
            return (getattr(value, _WRAPPERS[kind]),)
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        if kind is torch.finfo:
            return (value.dtype,)
        if kind in (Tensor, nn.Parameter, np.ndarray):
            return self._array(name, value)
        if isinstance(value, types.ModuleType):
            self._module(name, value)
        elif kind is types.BuiltinFunctionType and not isinstance(value.__self__, types.ModuleType | None):
            return value.__name__, value.__self__
        elif kind is torch.jit.ScriptFunction and value.inlined_graph.findNode("prim::PythonOp") is None:
            self.facts.append(value)  # TorchScript froze all that it reads.
        elif _is_pure_routine(value):
            self.facts.append(value)
            self._name({value.__name__} & _REFLECTING)
        elif _keeps_all_in_attributes(kind):
            self._object(value, traced=False)
        else:
            raise _unknown(name, value)
        return ()

    def _array(self, name: str, value: Any) -> Iterable[Any]:
        """One that is no argument of the kernel. Tracing refuses those on another device."""
        if isinstance(value, np.ndarray):
            if value.size > _MOST or value.dtype.hasobject:
                raise _unknown(name, value)
            self._mutable += [value] if value.flags.writeable else []
            return value.shape, value.dtype.str, value.tobytes()
        if not value.is_cpu:
            return value.shape, value.dtype
        if value.numel() > _MOST or value.layout != torch.strided:
            raise _unknown(name, value)
        with without_dispatch_modes():
            flat = value.detach().clone(memory_format=torch.contiguous_format).view(-1)
            return value.shape, value.dtype, value.requires_grad, flat.view(torch.uint8).numpy().tobytes()

    def _module(self, name: str, module: types.ModuleType) -> None:
        self.facts.append(module)
        if is_pure(module.__name__):
            for impure in {"random", *(vars(module).keys() & _IMPURE)}:
                self._offer(impure, _Impure(f"{module.__name__}.{impure}"))
        elif module.__name__.partition(".")[0] in _STANDARD | _PURE:
            raise _unknown(name, _Impure(module.__name__))
        else:
            self._mutable.append(vars(module))
            for key, value in list(vars(module).items()):
                self._offer(key, value)

    def _function(self, name: str, function: Any) -> None:
        code, module = function.__code__, function.__globals__.get("__name__")
        if not self._is_new(function):
            return
        self.facts.append(code)
        if is_pure(module, function.__name__):
            self._name(code_names(code), users=False)
            parts: Iterable[tuple[str, Any]] = cells(function) if function.__closure__ else ()
        else:
            read = read_code(code)
            if read.assigned:
                raise Obstacle(f"assigns to {read.assigned[0]}, which outlives the step")
            for builtin in (_IMPURE | {"__import__"}).intersection(read.globals) - function.__globals__.keys():
                raise _unknown(builtin, _Impure(builtin))
            modules = (*read.imports, *(each.partition(".")[0] for each in read.imports))
            imported = ((each, sys.modules.get(each) or _Impure(each)) for each in modules)
            defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            parts = (*referred(function), *imported, *((name, value) for value in defaults))
            self._mutable.append(vars(function))
            self._attributes(vars(function), ())
            self._name(code_names(code))
        for key, value in parts:
            self._add(key, value)

    def _class(self, kind: type, called: Iterable[str] = _CALLED) -> None:
        self.facts.append(kind)
        for base in _users_bases(kind):
            if self._is_new(base):
                self._mutable.append(base)
                own = {name: value for name, value in vars(base).items() if name not in _NEVER_RUN}
                special = [name for name in own if name.startswith("__") and callable(own[name])]
                data = [name for name in _library_names(kind).intersection(own) if not callable(own[name])]
                self._attributes(own, {*called, *special, *data})

    def _object(self, value: Any, traced: bool, apart: str = "") -> None:
        """The tensors of a ``traced`` module are arguments of the kernel, and so count without their values."""
        kind: Any = type(value)
        self._class(kind, called=() if apart else _CALLED)
        own, rest = vars(value) if traced else _copy(value), {}
        if not traced:
            self._mutable += (value, *(own[name] for name in MODULE_TABLES if name in own))
        for name, item in (own | members(value) if isinstance(value, nn.Module) else own).items():
            if name in MACHINERY:
                continue
            if type(item) in _USUAL:
                self.facts += name, type(item), item
            elif name == apart or (apart and name == "forward"):
                self.facts.append(name)
            elif traced and isinstance(item, Tensor):
                self.facts.append((name, isinstance(item, nn.Parameter), item.shape, item.dtype, item.requires_grad))
            elif traced and isinstance(item, nn.Module):
                self.facts.append(name)
                self._object(item, traced)
            elif isinstance(value, nn.Module) and isinstance(item, Tensor | nn.Module):
                self._add(name, item)
            else:
                rest[name] = item.__func__ if type(item) is types.MethodType and item.__self__ is value else item
        self._attributes(rest, _library_names(kind))

    def _attributes(self, attributes: Mapping[str, Any], read: Container[str]) -> None:
        for name, value in attributes.items():
            self.facts.append(name)
            if name in read or (type(value) in _USUAL and not name.startswith("__")):
                self._add(name, value)
            else:
                self._offer(name, value)

    def _offer(self, name: str, value: Any) -> None:
        if name in self._named or ("*" in self._named and not name.startswith("__") and type(value) is not _Impure):
            self._add(name, value)
        else:
            self._waiting[name].append(value)

    def _name(self, names: Collection[str], users: bool = True) -> None:
        """Code on the way has these names. A user's that has ``getattr`` or the like may read any attribute."""
        anything = users and not _REFLECTING.isdisjoint(names)
        self._named.update(names, ["*"] * anything)
        for name in [name for name in self._waiting if anything or name in self._named]:
            for value in self._waiting.pop(name, ()):
                self._offer(name, value)
        if users and self._norm and "norm" in names:
            self._add("norm", self._norm.pop())

    def _is_new(self, value: object) -> bool:
        if known := self._seen.get(id(value)):
            self.facts.append(known[0])
        else:
            self._seen[id(value)] = len(self.facts), value  # Kept alive, so that no other takes its id.
        return not known


class _Impure:
    """Stands for a module or a function with state."""

    def __init__(self, name: str) -> None:
        self.name = name


def _unknown(name: str, value: Any) -> Obstacle:
    if not isinstance(value, _Impure):
        return Obstacle(f"reads {name}, of the type {type(value).__name__}, which is not known to be plain")
    if value.name.endswith("random"):
        return Obstacle("draws random numbers")
    return Obstacle(f"uses {value.name}, which is not known to be plain")


def _is_pure_routine(value: Any) -> bool:
    named = inspect.isroutine(value) and hasattr(value, "__name__")
    return named and is_pure(getattr(value, "__module__", ""), value.__name__)


@functools.lru_cache(1024)
def is_pure(module: str | None, name: str = "") -> bool:
    top, *inner = (module or "").split(".")
    return top in _PURE and _IMPURE.isdisjoint((*inner, name))


@functools.lru_cache(256)
def _users_bases(kind: type) -> tuple[type, ...]:
    """A class that ``exec`` made may claim to be of ``builtins``, which then does not hold it."""

    def ours(base: type) -> bool:
        held = getattr(sys.modules.get(base.__module__), base.__name__, None) is base
        return is_pure(base.__module__) and (held or not base.__flags__ & _HEAP_TYPE)

    return tuple(base for base in kind.__mro__ if base is not types.SimpleNamespace and not ours(base))


@functools.lru_cache(256)
def _library_names(kind: type) -> frozenset[str]:
    """Those that the methods of its bases from a library may read."""
    methods = (method for base in kind.__mro__ if base not in _users_bases(kind) for method in vars(base).values())
    codes = (getattr(getattr(method, "fget", method), "__code__", None) for method in methods)
    return frozenset(name for code in codes if code is not None for name in code_names(code))


@functools.lru_cache(256)
def _keeps_all_in_attributes(kind: type) -> bool:
    """Whether class statements made it and its bases. A queue or an iterator has contents that only C can see."""
    bases = [base for base in kind.__mro__[:-1] if base is not types.SimpleNamespace]
    made = all(base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE for base in bases)
    foreign = _STANDARD - _PURE
    return made and kind is not _Impure and not any(base.__module__.partition(".")[0] in foreign for base in bases)


def _copy(holder: Any) -> Any:
    """Of a container, or of the attributes of anything else."""
    if isinstance(holder, np.ndarray):
        return holder.copy()
    if isinstance(holder, list | set | dict):
        return dict(holder) if isinstance(holder, dict) else list(holder)
    slots = (name for base in type(holder).__mro__ for name in vars(base).get("__slots__", ()))
    filled = {name: getattr(holder, name) for name in slots if not name.startswith("__") and hasattr(holder, name)}
    return {**getattr(holder, "__dict__", {}), **filled}


def restore(snapshot: Iterable[tuple[Any, Any]]) -> None:
    """Undo what a step has changed while it was traced."""
    for holder, kept in snapshot:
        if isinstance(holder, list | np.ndarray):
            holder[... if isinstance(holder, np.ndarray) else slice(None)] = kept  # type: ignore[index]
        elif isinstance(holder, set | dict):
            if list(map(id, holder)) != list(map(id, kept)):  # A module's globals are never emptied without need.
                holder.clear()
            kind: Any = dict if isinstance(holder, Counter) else type(holder)  # A Counter would add.
            kind.update(holder, kept)
        else:
            now, owner = _copy(holder), type if isinstance(holder, type) else object
            for name in now.keys() - kept.keys():
                owner.__delattr__(holder, name)
            for name in (name for name in kept if now.get(name, now) is not kept[name]):
                owner.__setattr__(holder, name, kept[name])
