"""Losses. Each takes the class scores at every step, ``[T, B, classes]``, and labels ``[B]`` or ``[B, classes]``."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from snn.errors import check_range
from snn.registry import register

__all__ = ["TET", "CrossEntropy", "MaxCrossEntropy", "RateMSE"]


@dataclass(frozen=True)
class _Smoothed:
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        check_range("label_smoothing", self.label_smoothing, 0, 1)

    def _cross_entropy(self, scores: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(scores, labels, label_smoothing=self.label_smoothing)


@register("loss", "cross_entropy")
class CrossEntropy(_Smoothed):
    """Cross-entropy on the mean of the steps."""

    def __call__(self, steps: Tensor, labels: Tensor) -> Tensor:
        return self._cross_entropy(steps.mean(0), labels)


@register("loss", "max_cross_entropy")
class MaxCrossEntropy(_Smoothed):
    """Cross-entropy on each class's largest score over the steps (Cramer et al., 2022)."""

    def __call__(self, steps: Tensor, labels: Tensor) -> Tensor:
        return self._cross_entropy(steps.amax(0), labels)


@register("loss", "tet")
@dataclass(frozen=True)
class TET(_Smoothed):
    """Temporal efficient training (Deng et al., 2022): cross-entropy at every step.

    The share ``mse_weight`` of the loss, the paper's lambda, pulls every score towards ``target``, its phi.
    """

    mse_weight: float = 0.05
    target: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("mse_weight", self.mse_weight, 0, 1)
        check_range("target", self.target)

    def __call__(self, steps: Tensor, labels: Tensor) -> Tensor:
        each = self._cross_entropy(steps.flatten(0, 1), labels.expand(len(steps), *labels.shape).flatten(0, 1))
        return (1 - self.mse_weight) * each + self.mse_weight * (steps - self.target).square().mean()


@register("loss", "mse")
class RateMSE(_Smoothed):
    """Mean squared error between the output's mean over the steps and the one-hot label (Wu et al., 2018)."""

    def __call__(self, steps: Tensor, labels: Tensor) -> Tensor:
        rates, classes = steps.mean(0), steps.shape[2]
        wanted = (labels if labels.dim() == 2 else F.one_hot(labels, classes)).to(rates.dtype)
        return F.mse_loss(rates, wanted * (1 - self.label_smoothing) + self.label_smoothing / classes)
