"""The arguments of a part, which are the keys of the config node that chooses it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from snn.neurons.base import Neuron
from snn.neurons.options import constructor_parameters, declared

Parameters = dict[str, inspect.Parameter]


def parameters(function: Callable[..., Any]) -> Parameters:
    """By name, with annotations resolved. A neuron's ``**options`` stand for the arguments of its parents."""
    if isinstance(function, functools.partial):
        free = declared(function).keys() - function.keywords.keys()
        taken = (declared(function.func).keys() - free) | function.keywords.keys()
        return {name: p for name, p in parameters(function.func).items() if name not in taken}
    is_neuron = isinstance(function, type) and issubclass(function, Neuron)
    return constructor_parameters(function) if is_neuron else declared(function)
