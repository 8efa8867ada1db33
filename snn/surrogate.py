"""Surrogate gradients: smooth functions that replace the derivative of the spike in the backward pass.

A spike is the Heaviside step function of ``x``, the membrane potential's signed distance from the threshold, and its
true derivative is 0 almost everywhere. Each class here defines a replacement ``g(x)``, elementwise on any shape. A
neuron evaluates it at ``x = h / θ - 1``, or at ``x = h - θ`` with ``relative=False``.
"""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from snn.errors import InputError, check_positive
from snn.private import in_forward_mode, in_func_transform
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
    """The base class of surrogate gradients. Subclass it and write ``derivative`` in elementwise PyTorch operations.

    The fused kernels are generated from that method, so a custom surrogate is as fast as a built-in one.

    Example:
        ```python
        class Cauchy(snn.surrogate.Surrogate):
            def derivative(self, x):
                return 1 / (1 + 10 * x.square())

        snn.LIF(surrogate=Cauchy())(torch.randn(4, 8, 16)).sum().backward()
        ```
    """

    @abstractmethod
    def derivative(self, x: Tensor) -> Tensor:
        """Return the surrogate gradient at ``x``, the signed distance from the threshold, in the shape of ``x``."""


@dataclass(frozen=True)
class _PositiveFields(Surrogate):
    def __post_init__(self) -> None:
        for field in fields(self):
            check_positive(field.name, getattr(self, field.name))


@register("surrogate", "triangle")
@dataclass(frozen=True)
class Triangle(_PositiveFields):
    """The triangular (piecewise linear) surrogate gradient of Bellec et al. (2018), and the neurons' default.

    ```
    g(x) = scale · max(0, 1 - |x| / width)
    ```

    Args:
        scale: The height of the peak, the paper's dampening factor.
        width: The distance from the threshold at which the gradient reaches 0.

    Example:
        ```python
        lif = snn.LIF(surrogate=snn.surrogate.Triangle(scale=1.0))
        ```
    """

    scale: float = 0.3
    width: float = 1.0

    def derivative(self, x: Tensor) -> Tensor:
        return self.scale * (1 - x.abs() / self.width).clamp_min(0)


@register("surrogate", "arctan")
@dataclass(frozen=True)
class ArcTan(_PositiveFields):
    """The arctangent surrogate gradient of Fang et al. (2021): the derivative of ``arctan(π · alpha · x / 2) / π``.

    ```
    g(x) = (alpha / 2) / (1 + (π · alpha · x / 2)²)
    ```

    Args:
        alpha: The sharpness. A larger one gives a higher and narrower peak.

    Example:
        ```python
        lif = snn.LIF(surrogate=snn.surrogate.ArcTan(alpha=2.0))
        ```
    """

    alpha: float = 2.0

    def derivative(self, x: Tensor) -> Tensor:
        return self.alpha / 2 / (1 + (math.pi / 2 * self.alpha * x).square())


@register("surrogate", "sigmoid")
@dataclass(frozen=True)
class Sigmoid(_PositiveFields):
    """The sigmoid surrogate gradient: the derivative of ``sigmoid(alpha · x)``.

    ```
    g(x) = alpha · sigmoid(alpha · x) · (1 - sigmoid(alpha · x))
    ```

    Args:
        alpha: The sharpness. The peak is ``alpha / 4``.

    Example:
        ```python
        lif = snn.LIF(surrogate=snn.surrogate.Sigmoid(alpha=4.0))
        ```
    """

    alpha: float = 4.0

    def derivative(self, x: Tensor) -> Tensor:
        # The derivative is even, and on the negative side 1 - sigmoid loses no digits.
        tail = torch.sigmoid(-self.alpha * x.abs())
        return self.alpha * tail * (1 - tail)


@register("surrogate", "fast_sigmoid")
@dataclass(frozen=True)
class FastSigmoid(_PositiveFields):
    """The fast sigmoid surrogate gradient: the derivative of ``x / (1 + slope · |x|)``.

    ```
    g(x) = 1 / (1 + slope · |x|)²
    ```

    Args:
        slope: The sharpness. A larger one narrows the peak, whose height stays 1.

    Example:
        ```python
        lif = snn.LIF(surrogate=snn.surrogate.FastSigmoid(slope=25.0))
        ```
    """

    slope: float = 5.0

    def derivative(self, x: Tensor) -> Tensor:
        return 1 / (1 + self.slope * x.abs()).square()


@register("surrogate", "rectangle")
@dataclass(frozen=True)
class Rectangle(_PositiveFields):
    """The rectangular (boxcar) surrogate gradient of Wu et al. (2018).

    ```
    g(x) = 1 / width if |x| < width / 2 else 0
    ```

    Args:
        width: The full width of the window around the threshold.

    Example:
        ```python
        lif = snn.LIF(surrogate=snn.surrogate.Rectangle(width=1.0))
        ```
    """

    width: float = 1.0

    def derivative(self, x: Tensor) -> Tensor:
        return (x.abs() < self.width / 2).to(x.dtype) / self.width


@register("surrogate", "gaussian")
@dataclass(frozen=True)
class Gaussian(_PositiveFields):
    """The Gaussian surrogate gradient: the density of a normal distribution.

    ```
    g(x) = exp(-x² / (2 · sigma²)) / (sigma · sqrt(2π))
    ```

    Args:
        sigma: The standard deviation.

    Example:
        ```python
        lif = snn.LIF(surrogate=snn.surrogate.Gaussian(sigma=0.5))
        ```
    """

    sigma: float = 0.5

    def derivative(self, x: Tensor) -> Tensor:
        return _normal(x, self.sigma)


@register("surrogate", "multi_gaussian")
@dataclass(frozen=True)
class MultiGaussian(_PositiveFields):
    """The multi-Gaussian surrogate gradient of Yin et al. (2021), whose tails are negative.

    With ``N(x; m, d)`` the normal density of mean ``m`` and standard deviation ``d``, and ``wide = spread · sigma``:

    ```
    g(x) = (1 + height) · N(x; 0, sigma) - height · (N(x; sigma, wide) + N(x; -sigma, wide))
    ```

    Args:
        sigma: The standard deviation of the central Gaussian.
        height: The weight of the two negative Gaussians.
        spread: Their standard deviation, as a multiple of ``sigma``.

    Example:
        ```python
        lif = snn.LIF(surrogate=snn.surrogate.MultiGaussian(sigma=0.5, height=0.15))
        ```
    """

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
    """The SuperSpike surrogate gradient of Zenke and Ganguli (2018), which is ``FastSigmoid`` under the paper's names.

    ```
    g(x) = 1 / (1 + beta · |x|)²
    ```

    Args:
        beta: The sharpness. A larger one narrows the peak, whose height stays 1.

    Example:
        ```python
        lif = snn.LIF(surrogate=snn.surrogate.SuperSpike(beta=10.0))
        ```
    """

    beta: float = 10.0

    def derivative(self, x: Tensor) -> Tensor:
        return 1 / (1 + self.beta * x.abs()).square()


@register("surrogate", "piecewise_exp")
@dataclass(frozen=True)
class PiecewiseExp(_PositiveFields):
    """The exponential surrogate gradient of SLAYER, spike layer error reassignment (Shrestha and Orchard, 2018).

    ```
    g(x) = alpha / 2 · exp(-alpha · |x|)
    ```

    Args:
        alpha: The sharpness. A larger one gives a higher and narrower peak.

    Example:
        ```python
        lif = snn.LIF(surrogate=snn.surrogate.PiecewiseExp(alpha=2.0))
        ```
    """

    alpha: float = 2.0

    def derivative(self, x: Tensor) -> Tensor:
        return self.alpha / 2 * torch.exp(-self.alpha * x.abs())


@register("surrogate", "straight_through")
@dataclass(frozen=True)
class StraightThrough(Surrogate):
    """The straight-through estimator (STE), ``g(x) = 1``: the gradient passes through the spike unchanged.

    Example:
        ```python
        lif = snn.LIF(surrogate=snn.surrogate.StraightThrough())
        ```
    """

    def derivative(self, x: Tensor) -> Tensor:
        return torch.ones_like(x)


def apply_function(function: Any, *args: Any) -> Any:
    """``function.apply``, for one with a ``setup_context``. PyTorch would read its signature anew at each call."""
    return (function if torch.compiler.is_compiling() or in_func_transform() else _with_context(function)).apply(*args)


@functools.cache
def _with_context(function: Any) -> Any:
    """The same ``Function`` in the older form, which ``torch.func`` does not take."""

    def forward(ctx: Any, *args: Any) -> Any:
        function.setup_context(ctx, args, output := function.forward(*args))
        return output

    methods = {"forward": forward, "backward": function.backward}
    return type(function.__name__, (torch.autograd.Function,), {k: staticmethod(v) for k, v in methods.items()})


class _Spike(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, surrogate: Surrogate, inclusive: bool) -> Tensor:
        # A NaN must reach the loss, not pass for silence.
        if type(x) is Tensor and x.is_floating_point() and not torch.compiler.is_compiling():  # In half the operations.
            return x.clamp(-1, 0).floor_().add_(1) if inclusive else x.clamp(0, 1).ceil_()
        return torch.where(x.isnan(), x, (x >= 0 if inclusive else x > 0).to(x.dtype))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Surrogate, bool], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.surrogate = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        grad = grad * ctx.surrogate.derivative(x if x.dtype == working_dtype(x) else x.to(working_dtype(x)))
        return grad if grad.dtype == x.dtype else grad.to(x.dtype), None, None


class _SpikeWithTangent(_Spike):
    """A class apart, since ``torch.compile`` refuses a Function that has a ``jvp``."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Surrogate, bool], output: Tensor) -> None:
        _Spike.setup_context(ctx, inputs, output)
        ctx.save_for_forward(inputs[0])

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _Spike.backward(ctx, tangent)[0]


def spike(x: Tensor, surrogate: Surrogate = Triangle(), *, inclusive: bool = False) -> Tensor:
    """The Heaviside step function, with a surrogate gradient in the backward pass.

    ```
    s     = 1 if x > 0 else 0
    ds/dx = surrogate.derivative(x)
    ```

    Args:
        x: The membrane potential minus the threshold, in any shape. The spikes have its shape and dtype, and are NaN
            where it is NaN.
        surrogate: The surrogate gradient. See ``snn.surrogate``.
        inclusive: Whether ``x = 0`` fires too.

    Example:
        ```python
        h = torch.tensor([0.5, 1.5], requires_grad=True)
        spikes = snn.spike(h - 1, snn.surrogate.Triangle(scale=1.0))
        spikes.sum().backward()
        assert spikes.tolist() == [0, 1] and h.grad.tolist() == [0.5, 0.5]
        ```
    """
    check_surrogate(surrogate)
    if in_forward_mode():
        return _SpikeWithTangent.apply(x, surrogate, inclusive)
    return apply_function(_Spike, x, surrogate, inclusive)


def check_surrogate(surrogate: object) -> None:
    if not isinstance(surrogate, Surrogate):
        raise InputError(
            f"surrogate={surrogate!r} is no instance of snn.surrogate.Surrogate: "
            "give one such as snn.surrogate.Triangle(), with the parentheses."
        )


def working_dtype(x: Tensor) -> torch.dtype:
    """The type in which norms, membranes and surrogates are computed: float32 at least."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32
