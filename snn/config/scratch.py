"""Which attributes of a user's layers are notes that a forward pass takes, such as the batch size, and no settings."""

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType

from torch import nn

from snn.layers.introspection import written_in

_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_LIST")
_GROWING = ("append", "extend")


def scratch_names(module: nn.Module) -> set[str]:
    """Those that a ``forward`` writes. One that it reads first is a setting, if a constructor has computed it."""
    names = set()
    for kind in {type(layer) for layer in module.modules() if not written_in(type(layer), "snn.", "torch.")}:
        uses = list(_uses(kind, "forward", set()))
        first = dict(reversed(uses))
        given = {name for parent in kind.__mro__ for name in _computed(_code(vars(parent).get("__init__")))}
        names |= {name for name, writes in uses if writes and (first[name] or name not in given)}
    return names


def _code(function: object) -> CodeType | None:
    function = inspect.unwrap(function) if inspect.isfunction(function) else None
    return None if written_in(function, "snn.", "torch.") else getattr(function, "__code__", None)


def _uses(kind: type, method: str, seen: set[str]) -> Iterator[tuple[str, bool]]:
    """The attributes that a method and those that it calls name, in order, and whether each is written there."""
    seen.add(method)
    for code in filter(None, (_code(vars(parent).get(method)) for parent in kind.__mro__)):
        steps = list(dis.get_instructions(code))
        for step, following in itertools.pairwise(steps):
            if step.opname in ("STORE_ATTR", "LOAD_ATTR", "LOAD_METHOD"):
                yield step.argval, step.opname == "STORE_ATTR" or following.argval in _GROWING
                if step.argval not in seen:
                    yield from _uses(kind, step.argval, seen)


def _computed(code: CodeType | None) -> Iterator[str]:
    """The attributes that get anything but a literal, which the checksum of the code covers."""
    steps = list(dis.get_instructions(code)) if code else []
    for value, _, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "STORE_ATTR" and value.opname not in _LITERALS:
            yield step.argval
