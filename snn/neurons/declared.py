"""What a neuron declares: its values, the arguments by which ``step`` takes them, and its ``**options``."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypedDict, get_args, get_origin

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from snn.errors import InputError, check_choice, check_count, check_range
from snn.neurons.base import Reset
from snn.ops.backend import Backend
from snn.ops.reference import UNBOUNDED, bounded
from snn.surrogate import Surrogate

Axes = Literal["", "C", "T", "TC"]

_SHAPES = {"": "one number", "C": "[channels]", "T": "[steps]", "TC": "[steps, channels]"}


class Declaration(NamedTuple):
    axes: str
    low: float = -math.inf
    high: float = math.inf

    def in_effect(self, value: Tensor) -> Tensor:
        return value if (self.low, self.high) == UNBOUNDED else bounded(value, self.low, self.high)


def declaration(
    name: str, value: float | Tensor, axes: Axes, bounds: tuple[float | None, float | None] | None
) -> tuple[Tensor, Declaration]:
    """The checked arguments of ``declare``."""
    check_choice("axes", axes, get_args(Axes))
    tensor = torch.as_tensor(value).detach()
    if tensor.dim() != len(axes) or tensor.numel() == 0 or tensor.is_complex():
        raise InputError(
            f"{name} has the shape {list(tensor.shape)} and the type {tensor.dtype}, but axes={axes!r} takes "
            f"{_SHAPES[axes]}, of real values."
        )
    if bounds is not None and not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise InputError(f"{name} has bounds={bounds!r}: give (low, high), with None for an open end.")
    low, high = bounds or (None, None)
    low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    if not low <= high:
        raise InputError(f"{name} has bounds={bounds!r}: give the lower one first.")
    dtype = tensor.dtype if tensor.is_floating_point() else torch.get_default_dtype()
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format), Declaration(axes, low, high)


INDEX = "t"


@functools.lru_cache(256)
def step_arguments(step: Callable[..., object], bound: bool, declared: tuple[str, ...]) -> tuple[str, ...]:
    """The names of the values that ``step`` takes after the input and the state. It gets them as keywords."""
    parameters, known = inspect.signature(step).parameters.values(), ("threshold", "leak", *declared, INDEX)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)][2 + bound :]
    for parameter in named:
        if parameter.name not in known and parameter.default is parameter.empty:
            raise InputError(
                f"{getattr(step, '__qualname__', 'step')} takes {parameter.name}, but the neuron has only "
                f"{', '.join(known)}. Use one of those names, or add self.declare({parameter.name!r}, ...) to its "
                "__init__."
            )
    names = [p.name for p in named if p.name in known]
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        names += [name for name in known if name not in (*names, INDEX)]
    return tuple(names)


Range = tuple[float, float]


def check_ends(name: str, ends: Range, low: float = -math.inf, *, exclude_low: bool = False) -> None:
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise InputError(f"{name}={ends!r} is no range: give its two ends, the lower one first.", key=name)
    for end in ends:
        check_range(name, end, low, exclude_low=exclude_low)
    if ends[0] > ends[1]:
        raise InputError(f"{name}={list(ends)} is the wrong way round: give the lower end first.", key=name)


def uniform(features: int, ends: Range) -> Tensor:
    check_count("features", features)
    return torch.empty(features).uniform_(*ends)


_ROUNDING = 1e-4  # A straight-through estimator such as (hard - soft).detach() + soft misses by less.


def held_to(bounds: tuple[int, int], spikes: Tensor) -> Tensor:
    """``spikes`` as exact whole numbers, and NaN where they are not what was declared. The gradient passes."""
    values = spikes.detach()
    error = values.round().clamp(*bounds) - values
    return spikes + torch.where(error.abs() <= _ROUNDING, error, math.nan)


class LayerOptions(TypedDict, total=False):
    """Arguments of ``snn.LIF`` that other neurons take as ``**options``, with ``StepNeuron``'s defaults."""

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
