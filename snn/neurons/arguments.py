"""Which of a neuron's values its ``step`` takes: each by its name."""

import functools
import inspect
from collections.abc import Callable

from snn.errors import InputError

INDEX = "t"
_USUAL = ("threshold", "leak")

Binding = tuple[tuple[str, ...], tuple[str, ...]]
"""The values to pass by position, after the input and the state, and those to pass by keyword."""


@functools.lru_cache(256)
def bind(step: Callable[..., object], bound: bool, declared: tuple[str, ...]) -> Binding:
    """The third and fourth arguments may have names of their own. They are then the threshold and the leak."""
    parameters = list(inspect.signature(step).parameters.values())
    kinds, known = {p.kind for p in parameters}, (*_USUAL, *declared, INDEX)
    ordered = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][2 + bound :]
    names = [p.name for p in ordered[:2]]
    if len(names) == 2 and names[0] == INDEX and not {"threshold", *declared} & {p.name for p in parameters}:
        names[0] = "threshold"
    positional = [name if name in known else usual for name, usual in zip(names, _USUAL, strict=False)]
    if len(set(positional)) < len(positional):
        raise _unknown(step, next(name for name in names if name not in known), known)
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        positional += _USUAL[len(positional) :]
    others = [*ordered[2:], *(p for p in parameters if p.kind == p.KEYWORD_ONLY)]
    for parameter in others:
        if parameter.name not in known and parameter.default is parameter.empty:
            raise _unknown(step, parameter.name, known)
    named = [p.name for p in others if p.name in known]
    if inspect.Parameter.VAR_KEYWORD in kinds:
        named += [name for name in declared if name not in (*positional, *named)]
    return tuple(positional), tuple(named)


def _unknown(step: Callable[..., object], name: str, known: tuple[str, ...]) -> InputError:
    return InputError(
        f"{getattr(step, '__qualname__', 'step')} takes {name}, but the neuron has only {', '.join(known)}. "
        f"Add self.declare({name!r}, ...) to its __init__."
    )
