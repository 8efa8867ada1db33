"""The arguments of ``snn.LIF`` that other neurons take as ``**options``. Their defaults are ``StepNeuron``'s."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypedDict, get_args, get_origin

from torch import Tensor, nn
from typing_extensions import Unpack

from snn.neurons.base import Reset
from snn.ops.backend import Backend
from snn.surrogate import Surrogate


class LayerOptions(TypedDict, total=False):
    channels: int | None
    norm: nn.Module | None
    backend: Backend


class ThresholdOptions(LayerOptions, total=False):
    min_threshold: float
    threshold_steps: int | None


class IntegerOptions(ThresholdOptions, total=False):
    """For a neuron that has no surrogate."""

    learn_leak: bool
    detach_reset: bool


class FiringOptions(ThresholdOptions, total=False):
    """For a neuron that has a decay and a reset of its own."""

    surrogate: Surrogate
    relative: bool
    inclusive: bool


class ResetOptions(FiringOptions, total=False):
    """For a neuron that has a decay of its own."""

    learn_threshold: bool
    detach_reset: bool


class NeuronOptions(ResetOptions, total=False):
    """All but the threshold."""

    leak: float | Tensor
    reset: Reset
    learn_leak: bool


def list_options(neuron: Any) -> None:
    """Spell out ``**options: Unpack[...]`` in the constructor's signature, and hold calls to that.

    The parent would take more, and ``snn.AdLIF(16, leak=0.5)`` would pass and do nothing.
    """
    init = vars(neuron).get("__init__")
    options = getattr(init, "__annotations__", {}).get("options")
    if init is None or get_origin(options) is not Unpack:
        return
    keys, inherited = get_args(options)[0].__annotations__.keys(), constructor_parameters(neuron.__mro__[1])
    if not keys <= inherited.keys():
        return
    own = inspect.signature(init)
    listed = [p for p in own.parameters.values() if p.kind is not p.VAR_KEYWORD]
    listed += [p.replace(kind=p.KEYWORD_ONLY) for p in inherited.values() if p.name in keys - own.parameters.keys()]
    names = {p.name for p in listed}

    @functools.wraps(init)
    def checked(self: nn.Module, *args: Any, **keywords: Any) -> None:
        if unknown := sorted(keywords.keys() - names):
            raise TypeError(f"{init.__qualname__}() got an unexpected keyword argument {unknown[0]!r}")
        init(self, *args, **keywords)

    checked.__signature__ = own.replace(parameters=listed)  # type: ignore[attr-defined]
    neuron.__init__ = checked


def constructor_parameters(neuron: Any) -> dict[str, inspect.Parameter]:
    """All arguments of a neuron's class, by name. A user's plain ``**options`` stand for those of its parents."""
    found: dict[str, inspect.Parameter] = {}
    for parent in (neuron, *getattr(neuron, "options_of", neuron).__mro__):
        if "__init__" in vars(parent):
            _, *own = declared(parent.__init__).values()
            found |= {p.name: p for p in own if p.name not in found and p.kind is not p.VAR_KEYWORD}
            if not any(p.kind is p.VAR_KEYWORD for p in own):
                break
    return found


def declared(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters of a signature, with annotations resolved."""
    try:
        return dict(inspect.signature(function, eval_str=True).parameters)
    except NameError:  # A user's annotation that only a type checker can resolve.
        return {name: p.replace(annotation=p.empty) for name, p in inspect.signature(function).parameters.items()}
