"""The spike, and the derivatives that stand in for its own in the backward pass."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from snn.errors import InputError, check_positive
from snn.registry import register

__all__ = [
    "ArcTan",
    "FastSigmoid",
    "Gaussian",
    "MultiGaussian",
    "PiecewiseExp",
    "Rectangle",
    "Sigmoid",
    "StraightThrough",
    "SuperSpike",
    "Surrogate",
    "Triangle",
]


class Surrogate(ABC):
    """Subclass this and write ``derivative`` in elementwise PyTorch operations: the fused kernels follow."""

    @abstractmethod
    def derivative(self, x: Tensor) -> Tensor:
        """The spike's derivative at ``x``, the signed distance from the threshold."""


@dataclass(frozen=True)
class _PositiveFields(Surrogate):
    def __post_init__(self) -> None:
        for field in fields(self):
            check_positive(field.name, getattr(self, field.name))


@register("surrogate", "triangle")
@dataclass(frozen=True)
class Triangle(_PositiveFields):
    """``scale * max(0, 1 - |x| / width)``, as in Bellec et al. (2018)."""

    scale: float = 0.3
    width: float = 1.0

    def derivative(self, x: Tensor) -> Tensor:
        return self.scale * (1 - x.abs() / self.width).clamp_min(0)


@register("surrogate", "arctan")
@dataclass(frozen=True)
class ArcTan(_PositiveFields):
    """The derivative of ``arctan(pi * alpha * x / 2) / pi``, as in Fang et al. (2021)."""

    alpha: float = 2.0

    def derivative(self, x: Tensor) -> Tensor:
        return self.alpha / 2 / (1 + (math.pi / 2 * self.alpha * x).square())


@register("surrogate", "sigmoid")
@dataclass(frozen=True)
class Sigmoid(_PositiveFields):
    """The derivative of ``sigmoid(alpha * x)``."""

    alpha: float = 4.0

    def derivative(self, x: Tensor) -> Tensor:
        # The derivative is even, and on the negative side 1 - sigmoid loses no digits.
        tail = torch.sigmoid(-self.alpha * x.abs())
        return self.alpha * tail * (1 - tail)


@register("surrogate", "fast_sigmoid")
@dataclass(frozen=True)
class FastSigmoid(_PositiveFields):
    """``1 / (1 + slope * |x|)^2``, the derivative of ``x / (1 + slope * |x|)``."""

    slope: float = 5.0

    def derivative(self, x: Tensor) -> Tensor:
        return 1 / (1 + self.slope * x.abs()).square()


@register("surrogate", "rectangle")
@dataclass(frozen=True)
class Rectangle(_PositiveFields):
    """``1 / width`` where ``|x| < width / 2``, as in Wu et al. (2018)."""

    width: float = 1.0

    def derivative(self, x: Tensor) -> Tensor:
        return (x.abs() < self.width / 2).to(x.dtype) / self.width


@register("surrogate", "gaussian")
@dataclass(frozen=True)
class Gaussian(_PositiveFields):
    """The normal density with deviation ``sigma``."""

    sigma: float = 0.5

    def derivative(self, x: Tensor) -> Tensor:
        return _normal(x, self.sigma)


@register("surrogate", "multi_gaussian")
@dataclass(frozen=True)
class MultiGaussian(_PositiveFields):
    """A normal density less two wide ones at ``±sigma``, so that its tails are negative (Yin et al., 2021)."""

    sigma: float = 0.5
    height: float = 0.15
    spread: float = 6.0

    def derivative(self, x: Tensor) -> Tensor:
        wide = self.spread * self.sigma
        flanks = _normal(x - self.sigma, wide) + _normal(x + self.sigma, wide)
        return (1 + self.height) * _normal(x, self.sigma) - self.height * flanks


def _normal(x: Tensor, sigma: float) -> Tensor:
    return torch.exp(-0.5 * (x / sigma).square()) / (sigma * math.sqrt(2 * math.pi))


@register("surrogate", "superspike")
@dataclass(frozen=True)
class SuperSpike(_PositiveFields):
    """``1 / (1 + beta * |x|)^2`` (Zenke and Ganguli, 2018): ``FastSigmoid`` under its paper's names."""

    beta: float = 10.0

    def derivative(self, x: Tensor) -> Tensor:
        return 1 / (1 + self.beta * x.abs()).square()


@register("surrogate", "piecewise_exp")
@dataclass(frozen=True)
class PiecewiseExp(_PositiveFields):
    """``alpha / 2 * exp(-alpha * |x|)``, the shape in SLAYER (Shrestha and Orchard, 2018)."""

    alpha: float = 2.0

    def derivative(self, x: Tensor) -> Tensor:
        return self.alpha / 2 * torch.exp(-self.alpha * x.abs())


@register("surrogate", "straight_through")
@dataclass(frozen=True)
class StraightThrough(Surrogate):
    """1 everywhere: the gradient passes the spike unchanged."""

    def derivative(self, x: Tensor) -> Tensor:
        return torch.ones_like(x)


class _Spike(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, surrogate: Surrogate, inclusive: bool) -> Tensor:
        # A NaN must reach the loss, not pass for silence.
        return torch.where(x.isnan(), x, (x >= 0 if inclusive else x > 0).to(x.dtype))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Surrogate, bool], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.surrogate = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        slope = ctx.surrogate.derivative(x.to(working_dtype(x)))
        return (grad * slope).to(x.dtype), None, None


class _SpikeWithTangent(_Spike):
    """A class apart, since ``torch.compile`` refuses a Function that has a ``jvp``."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Surrogate, bool], output: Tensor) -> None:
        _Spike.setup_context(ctx, inputs, output)
        ctx.save_for_forward(inputs[0])

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _Spike.backward(ctx, tangent)[0]


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, as under ``torch.func.jvp``. A custom operator would drop them."""
    return torch.autograd.forward_ad._current_level >= 0


def spike(x: Tensor, surrogate: Surrogate = Triangle(), *, inclusive: bool = False) -> Tensor:
    """1 where ``x > 0``, or ``x >= 0`` if ``inclusive``; NaN where it is NaN; and 0 elsewhere.

    Backward uses ``surrogate.derivative(x)``.
    """
    check_surrogate(surrogate)
    return (_SpikeWithTangent if in_forward_mode() else _Spike).apply(x, surrogate, inclusive)


def check_surrogate(surrogate: object) -> None:
    if not isinstance(surrogate, Surrogate):
        raise InputError(
            f"surrogate={surrogate!r} is no instance of snn.surrogate.Surrogate: "
            "give one such as snn.surrogate.Triangle(), with the parentheses."
        )


def working_dtype(x: Tensor) -> torch.dtype:
    """The type in which norms, membranes and surrogates are computed: float32 at least."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32
