"""Whether all that ``Reads`` has found is still the same, in a few microseconds where reading again takes a hundred.

It keeps the places that were read, and compares the objects in them by identity. The contents of an array can change
in their place, so a step that reads one is not watched, and is read anew at each call.
"""

import sys
import types
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from operator import attrgetter, is_, itemgetter
from typing import Any

import numpy as np
from torch import Tensor, nn

from snn.fingerprint import read_code
from snn.ops.codegen.reads import Reads, is_pure
from snn.private import MODULE_MACHINERY, MODULE_TABLES, hook_tables, member_tables

_CONTAINERS = (list, set, dict, tuple, frozenset)
_methods = attrgetter("step", "fire", "discharge", "initial_state", "effective_threshold", "variables", "spike_range")
_END = (object(),)  # After each list, so that an entry cannot move to the next unseen.
_UNREAD = MODULE_MACHINERY - set(MODULE_TABLES)
_MOST = 512  # results; padded batches need one or two for each length
_kind = attrgetter("__class__", "shape", "dtype", "device", "requires_grad")


class Watch:
    """Of a neuron, which is the first of its ``parts``. Their tensors count without their values, and are not kept."""

    def __init__(self, parts: Sequence[nn.Module], reads: Reads) -> None:
        neuron: Any = parts[0]
        self.results: dict[Hashable, Any] = {}
        """What follows from the settings that are watched."""
        self._own, self._class = vars(neuron), type(neuron)
        self._tables: list[Iterable[Any]] = []
        self._tensors: list[Iterable[Any]] = []
        self._attributes: list[tuple[Any, str]] = [(type(neuron.surrogate), "derivative")]
        self._entries: list[tuple[dict[str, Any], str]] = []
        self._settings, self._size = itemgetter(*self._own.keys() - _UNREAD), len(self._own)
        for part in parts:
            parameters, buffers, children = member_tables(part)
            self._tables += parameters, buffers
            self._tensors += parameters.values(), buffers.values()
            self._attributes += () if part is neuron else ((part, "__class__"), (part, "__dict__"))
            for table in (children, *(() if part is neuron else (vars(part), *hook_tables(part)))):
                self._table(table)
        for value in reads.objects:
            self._add(value)
        self._getattr, self._get = (list(zip(*pairs, strict=True)) for pairs in (self._attributes, self._entries))
        self._kept, self._kept_kinds = [*self._objects()], self._kinds()

    @staticmethod
    def of(parts: Sequence[nn.Module], reads: Reads) -> "Watch | None":
        loose = any(isinstance(value, Tensor) for part in parts for value in vars(part).values())
        return None if loose or any(map(_changes_unseen, reads.objects)) else Watch(parts, reads)

    def holds(self, neuron: nn.Module) -> bool:
        """A shallow copy of the neuron shares its watch, and so asks in vain."""
        if neuron.__dict__ is not self._own or len(self._own) != self._size or type(neuron) is not self._class:
            return False
        try:
            return all(map(is_, self._objects(), self._kept)) and self._kinds() == self._kept_kinds
        except KeyError:  # One attribute has gone, and another has come.
            return False

    def keep(self, key: Hashable, result: Any) -> Any:
        if len(self.results) >= _MOST:
            self.results.clear()
        self.results[key] = result
        return result

    def _objects(self) -> Iterator[Any]:
        entries = map(dict.get, *self._get, repeat(_END)) if self._get else ()
        attributes = map(getattr, *self._getattr, repeat(None))
        return chain(self._settings(self._own), _methods(self._class), *self._tables, attributes, entries, _END)

    def _kinds(self) -> list[Any]:
        return [None if tensor is None else _kind(tensor) for tensor in chain(*self._tensors)]

    def _table(self, table: Any) -> None:
        self._tables += table, table.values()

    def _add(self, value: Any) -> None:
        if isinstance(value, _CONTAINERS):
            self._tables += value, value.values() if isinstance(value, dict) else (), _END
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type | types.ModuleType):
            if isinstance(value, type) or not is_pure(value.__name__):
                self._table(vars(value))
        elif hasattr(value, "__dict__") and not isinstance(value, types.MethodType):
            self._attributes += (value, "__class__"), (value, "__dict__")
            self._table(vars(value))
            for table in member_tables(value) if isinstance(value, nn.Module) else ():
                self._table(table)

    def _function(self, function: Any) -> None:
        self._attributes += (function, "__code__"), *((cell, "cell_contents") for cell in function.__closure__ or ())
        if not is_pure(function.__globals__.get("__name__"), function.__name__):
            read = read_code(function.__code__)
            self._attributes += (function, "__defaults__"), (function, "__kwdefaults__")
            self._entries += [(function.__globals__, name) for name in read.globals]
            self._entries += [(sys.modules, name) for name in read.imports]
            self._table(vars(function))
            self._table(function.__kwdefaults__ or {})


def _changes_unseen(value: Any) -> bool:
    """Whether it keeps something elsewhere than in a plain table."""
    kind = type(value)
    if isinstance(value, _CONTAINERS):
        return kind not in _CONTAINERS and not (isinstance(value, tuple) and not kind.__dictoffset__)
    if kind is types.FunctionType:  # An empty cell raises.
        return any(cell == types.CellType() for cell in value.__closure__ or ())
    slots = not isinstance(value, type) and any(vars(base).get("__slots__") for base in kind.__mro__)
    return slots or isinstance(value, Tensor | np.ndarray | types.MappingProxyType)
