"""Losses. Each takes the outputs at every step, ``[T, B, outputs]``, and targets ``[B]`` or ``[B, outputs]``.

With ``lengths``, ``[B]``, only each sample's own steps count, and a sample of no steps not at all.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from snn.errors import check_range
from snn.layers.padding import masked, mean_over_steps, valid_steps
from snn.registry import register

__all__ = ["TET", "CrossEntropy", "MaxCrossEntropy", "RateMSE", "SquaredError"]


@dataclass(frozen=True)
class ClassLoss:
    """The base of the losses whose targets are classes."""

    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        check_range("label_smoothing", self.label_smoothing, 0, 1)

    def _cross_entropy(self, scores: Tensor, labels: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is None:
            return F.cross_entropy(scores, labels, label_smoothing=self.label_smoothing)
        return _mean_over_samples(self._each(scores, labels), lengths)

    def _each(self, scores: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(scores, labels, label_smoothing=self.label_smoothing, reduction="none")


@register("loss", "cross_entropy")
class CrossEntropy(ClassLoss):
    """Cross-entropy on the mean of the steps."""

    def __call__(self, steps: Tensor, labels: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self._cross_entropy(mean_over_steps(steps, lengths), labels, lengths)


@register("loss", "max_cross_entropy")
class MaxCrossEntropy(ClassLoss):
    """Cross-entropy on each class's largest score over the steps (Cramer et al., 2022)."""

    def __call__(self, steps: Tensor, labels: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is not None:
            steps = masked(steps, valid_steps(lengths.clamp_min(1), len(steps)), -torch.inf)
        return self._cross_entropy(steps.amax(0), labels, lengths)


@register("loss", "tet")
@dataclass(frozen=True)
class TET(ClassLoss):
    """Temporal efficient training (Deng et al., 2022): cross-entropy at every step.

    The share ``mse_weight`` of the loss, the paper's lambda, pulls every score towards ``target``, its phi.
    """

    mse_weight: float = 0.05
    target: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("mse_weight", self.mse_weight, 0, 1)
        check_range("target", self.target)

    def __call__(self, steps: Tensor, labels: Tensor, lengths: Tensor | None = None) -> Tensor:
        flat = steps.flatten(0, 1), labels.expand(len(steps), *labels.shape).flatten(0, 1)
        if lengths is None:
            entropy, pull = self._cross_entropy(*flat), (steps - self.target).square().mean()
        else:
            terms = self._each(*flat).view(steps.shape[:2]), (steps - self.target).square().mean(2)
            entropy, pull = (_mean_over_samples(mean_over_steps(term, lengths), lengths) for term in terms)
        return (1 - self.mse_weight) * entropy + self.mse_weight * pull


@register("loss", "mse")
class RateMSE(ClassLoss):
    """Mean squared error between the output's mean over the steps and the one-hot label (Wu et al., 2018)."""

    def __call__(self, steps: Tensor, labels: Tensor, lengths: Tensor | None = None) -> Tensor:
        classes = steps.shape[2]
        wanted = (labels if labels.dim() == 2 else F.one_hot(labels, classes)).to(steps.dtype)
        return SquaredError()(steps, wanted * (1 - self.label_smoothing) + self.label_smoothing / classes, lengths)


@register("loss", "squared_error")
class SquaredError:
    """Mean squared error between the output's mean over the steps and real targets ``[B, outputs]``."""

    def __call__(self, steps: Tensor, targets: Tensor, lengths: Tensor | None = None) -> Tensor:
        means = mean_over_steps(steps, lengths)
        if lengths is None:
            return F.mse_loss(means, targets)
        return _mean_over_samples((means - targets).square().mean(1), lengths)


def _mean_over_samples(losses: Tensor, lengths: Tensor) -> Tensor:
    return losses.where(lengths > 0, 0).sum() / (lengths > 0).sum().clamp_min(1)
