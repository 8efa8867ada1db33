"""The loss that draws a student's outputs towards a teacher's."""

import torch.nn.functional as F
from torch import Tensor

from snn.layers.padding import masked, mean_over_steps


def softened_divergence(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """``τ² KL(softmax(teacher / τ) ‖ softmax(student / τ))`` over the last axis (Hinton, Vinyals and Dean, 2015).

    The factor keeps the size of the gradient as the temperature ``τ`` changes.
    """
    wanted, given = (F.log_softmax(logits / temperature, -1) for logits in (teacher, student))
    return temperature**2 * (wanted.exp() * (wanted - given)).sum(-1)


def distillation_loss(
    steps: Tensor,
    taught: Tensor,
    *,
    temperature: float | None,
    per_step: bool = False,
    lengths: Tensor | None = None,
    known: Tensor | None = None,
) -> Tensor:
    """The mean distance of a student's ``steps``, ``[T, B, K]``, from a teacher's predictions.

    Args:
        taught: One for each sample, ``[B, K]``; or with ``known`` one for each step, ``[T, B, K]``.
        temperature: For logits. With ``None`` the distance is the mean squared error.
        per_step: Whether each step is compared with a sample's one prediction, and not the mean of the steps.
        lengths: ``[B]``, of padded sequences.
        known: ``[T, B]``, the steps that count.
    """

    def distance(student: Tensor) -> Tensor:
        if temperature is None:
            return (student - taught).square().mean(-1)
        return softened_divergence(student, taught, temperature)

    if known is not None:
        return masked(distance(steps), known).sum() / known.sum().clamp_min(1)
    if per_step:
        return mean_over_steps(distance(steps), lengths).mean()
    return distance(mean_over_steps(steps, lengths)).mean()
