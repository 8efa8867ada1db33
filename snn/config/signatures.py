"""The arguments of a part, which are the keys of the config node that chooses it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from snn.neurons.base import Neuron

Parameters = dict[str, inspect.Parameter]


def parameters(function: Callable[..., Any]) -> Parameters:
    """By name, with annotations resolved. A neuron's ``**options`` stand for the arguments of its parents."""
    if isinstance(function, functools.partial):
        free = declared(function).keys() - function.keywords.keys()
        taken = (declared(function.func).keys() - free) | function.keywords.keys()
        return {name: p for name, p in parameters(function.func).items() if name not in taken}
    if not (isinstance(function, type) and issubclass(function, Neuron)):
        return declared(function)
    found: Parameters = {}
    for parent in (function, *getattr(function, "options_of", function).__mro__):
        if "__init__" in vars(parent):
            _, *own = declared(parent.__init__).values()
            found |= {p.name: p for p in own if p.name not in found and p.kind is not p.VAR_KEYWORD}
            if not any(p.kind is p.VAR_KEYWORD for p in own):
                break
    return found


def declared(function: Callable[..., Any]) -> Parameters:
    try:
        return dict(inspect.signature(function, eval_str=True).parameters)
    except NameError:  # A user's annotation that only a type checker can resolve.
        return {name: p.replace(annotation=p.empty) for name, p in inspect.signature(function).parameters.items()}
