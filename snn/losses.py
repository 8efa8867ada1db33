"""Loss functions on a network's outputs at every time step.

Each is called as ``loss(steps, targets, lengths=None)`` and returns the mean over the batch, a scalar. ``steps`` is
``[T, B, K]``, written ``z[t]`` below, as from ``model(x, per_step=True)``. The targets ``y`` are class indices ``[B]``,
or class probabilities or real values ``[B, K]``. For padded sequences, ``lengths`` is ``[B]``: only each sample's own
steps count, and a sample of no steps is left out.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from snn.errors import InputError, check_choice, check_range
from snn.layers.padding import masked, mean_over_steps, valid_steps
from snn.registry import register

__all__ = ["TET", "BinaryCrossEntropy", "CrossEntropy", "MaxCrossEntropy", "RateMSE", "SquaredError"]


@dataclass(frozen=True)
class Weighted:
    """``class_weights`` multiply each sample's loss, as if it were drawn so much more often. PyTorch's ``weight`` also
    divides by the batch's sum of weights, whereby accumulation and several processes would change the gradient.
    """

    class_weights: tuple[float, ...] | str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.class_weights, str):
            check_choice("class_weights", self.class_weights, ["balanced"])
        elif self.class_weights is not None:
            object.__setattr__(self, "class_weights", tuple(map(float, self.class_weights)))  # It may be a tensor.
            for weight in self.class_weights:
                check_range("class_weights", weight, 0)

    def weights_for(self, labels: Tensor, classes: int) -> tuple[float, ...]:
        """``class_weights`` as numbers whose mean over the training ``labels`` is 1, so the loss keeps its scale."""
        soft = labels.is_floating_point()
        counts = (labels.flatten(0, -2).sum(0) if soft else labels[labels >= 0].bincount(minlength=classes)).double()
        weights = 1 / counts.clamp_min(1) if self.class_weights == "balanced" else counts.new_tensor(self.class_weights)
        if len(weights) != classes or not weights @ counts:
            raise InputError(
                f"loss.class_weights={list(self.class_weights or ())} does not fit the data. Give one weight for each "
                f"of its {classes} classes, and more than 0 for one that has training samples."
            )
        return tuple((weights * counts.sum() / (weights @ counts)).tolist())

    def _weights_like(self, labels: Tensor) -> Tensor:
        if isinstance(self.class_weights, str):
            raise InputError("class_weights=balanced needs the training labels. Outside training, give the numbers.")
        if (weights := vars(self).get("_weights")) is None or weights.device != labels.device:
            # Kept, since a CUDA graph cannot hold a copy from the host.
            weights = vars(self)["_weights"] = torch.as_tensor(self.class_weights, device=labels.device).float()
        return weights


@dataclass(frozen=True)
class ClassLoss(Weighted):
    """The base of the losses whose targets are classes."""

    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("label_smoothing", self.label_smoothing, 0, 1)

    def _weighted(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The labels, and each sample's weight. Of a mixed sample, each class's share is weighted."""
        if not labels.is_floating_point():
            return labels, self._weights_like(labels)[labels]
        total = (shares := labels * self._weights_like(labels)).sum(1)
        return shares / total.clamp_min(1e-30)[:, None], total

    def _cross_entropy(self, scores: Tensor, labels: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is not None or self.class_weights is not None:
            return _mean_over_samples(self._each(scores, labels), lengths)
        if not (self.label_smoothing and scores.is_cuda) or labels.is_floating_point():
            return F.cross_entropy(scores, labels, label_smoothing=self.label_smoothing)
        logs = scores.log_softmax(1)  # The same in half the launches.
        return F.nll_loss(logs.lerp(logs.mean(1, keepdim=True), self.label_smoothing), labels)

    def _each(self, scores: Tensor, labels: Tensor) -> Tensor:
        labels, weights = (labels, None) if self.class_weights is None else self._weighted(labels)
        each = F.cross_entropy(scores, labels, label_smoothing=self.label_smoothing, reduction="none")
        return each if weights is None else each * weights


@register("loss", "cross_entropy")
class CrossEntropy(ClassLoss):
    """Cross-entropy of the logits' mean over time (rate decoding). This is the default loss for classification.

    ```
    loss = cross_entropy(mean_t z[t], y)
    ```

    Args:
        label_smoothing: As in ``torch.nn.functional.cross_entropy``, from 0 to 1.

    Example:
        ```python
        steps, labels = torch.randn(4, 8, 10), torch.randint(10, (8,))  # [T, B, K] and [B]
        loss = snn.losses.CrossEntropy(label_smoothing=0.1)(steps, labels)
        ```
    """

    def __call__(self, steps: Tensor, labels: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self._cross_entropy(mean_over_steps(steps, lengths), labels, lengths)


@register("loss", "max_cross_entropy")
class MaxCrossEntropy(ClassLoss):
    """The max-over-time loss of Cramer et al. (2022): cross-entropy of each class's largest output.

    ```
    loss = cross_entropy(max_t z[t], y)
    ```

    Args:
        label_smoothing: As in ``torch.nn.functional.cross_entropy``, from 0 to 1.

    Example:
        ```python
        steps, labels = torch.randn(4, 8, 10), torch.randint(10, (8,))  # [T, B, K] and [B]
        loss = snn.losses.MaxCrossEntropy()(steps, labels)
        ```
    """

    def __call__(self, steps: Tensor, labels: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is not None:
            steps = masked(steps, valid_steps(lengths.clamp_min(1), len(steps)), -torch.inf)
        return self._cross_entropy(steps.amax(0), labels, lengths)


@register("loss", "tet")
@dataclass(frozen=True)
class TET(ClassLoss):
    """The temporal efficient training (TET) loss of Deng et al. (2022): cross-entropy at every time step.

    ```
    loss = (1 - mse_weight) · mean_t cross_entropy(z[t], y) + mse_weight · mean (z - target)²
    ```

    Args:
        label_smoothing: As in ``torch.nn.functional.cross_entropy``, from 0 to 1.
        mse_weight: The weight of the mean squared error (MSE) that regularises the outputs, the paper's λ.
        target: The value towards which it pulls every output, the paper's φ.

    Example:
        ```python
        steps, labels = torch.randn(4, 8, 10), torch.randint(10, (8,))  # [T, B, K] and [B]
        loss = snn.losses.TET(mse_weight=0.001)(steps, labels)
        ```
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
    """The mean squared error (MSE) between the output firing rate and the one-hot label (Wu et al., 2018).

    ```
    loss = mean (mean_t z[t] - one_hot(y))²
    ```

    Args:
        label_smoothing: With K classes, the target is ``(1 - label_smoothing) · one_hot(y) + label_smoothing / K``.

    Example:
        ```python
        spikes, labels = torch.rand(4, 8, 10).round(), torch.randint(10, (8,))  # [T, B, K] and [B]
        loss = snn.losses.RateMSE()(spikes, labels)
        ```
    """

    def __call__(self, steps: Tensor, labels: Tensor, lengths: Tensor | None = None) -> Tensor:
        classes = steps.shape[2]
        labels, weights = (labels, None) if self.class_weights is None else self._weighted(labels)
        wanted = (labels if labels.dim() == 2 else F.one_hot(labels, classes)).to(steps.dtype)
        wanted = wanted * (1 - self.label_smoothing) + self.label_smoothing / classes
        if weights is None:
            return SquaredError()(steps, wanted, lengths)
        return _mean_over_samples((mean_over_steps(steps, lengths) - wanted).square().mean(1) * weights, lengths)


@register("loss", "squared_error")
class SquaredError:
    """The mean squared error between the outputs' mean over time and real targets, for regression.

    ```
    loss = mean (mean_t z[t] - y)²
    ```

    Example:
        ```python
        steps, targets = torch.randn(4, 8, 2), torch.randn(8, 2)  # [T, B, K] and [B, K]
        loss = snn.losses.SquaredError()(steps, targets)
        ```
    """

    def __call__(self, steps: Tensor, targets: Tensor, lengths: Tensor | None = None) -> Tensor:
        means = mean_over_steps(steps, lengths)
        if lengths is None:
            return F.mse_loss(means, targets)
        return _mean_over_samples((means - targets).square().flatten(1).mean(1), lengths)


@register("loss", "binary_cross_entropy")
class BinaryCrossEntropy(Weighted):
    """Binary cross-entropy of the logits' mean over time, for multi-label classification.

    ```
    loss = mean binary_cross_entropy(sigmoid(mean_t z[t]), y)
    ```

    ``class_weights`` are PyTorch's ``pos_weight``: how much more each label counts where it holds.

    Example:
        ```python
        steps, labels = torch.randn(4, 8, 5), torch.rand(8, 5).round()  # [T, B, K] and [B, K]
        loss = snn.losses.BinaryCrossEntropy()(steps, labels)
        ```
    """

    def __call__(self, steps: Tensor, labels: Tensor, lengths: Tensor | None = None) -> Tensor:
        each = F.binary_cross_entropy_with_logits(mean_over_steps(steps, lengths), labels, reduction="none")
        each = each if self.class_weights is None else each * (1 + labels * (self._weights_like(labels) - 1))
        return _mean_over_samples(each.flatten(1).mean(1), lengths)

    def weights_for(self, labels: Tensor, classes: int) -> tuple[float, ...]:
        if self.class_weights == "balanced":
            held, lacking = ((labels == value).flatten(0, -2).sum(0).clamp_min(1) for value in (1, 0))
            return tuple((lacking / held).tolist())
        if len(weights := self.class_weights or ()) != classes:
            raise InputError(f"loss.class_weights has {len(weights)} weights: give one for each of {classes} labels.")
        return tuple(map(float, weights))


def _mean_over_samples(losses: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return losses.mean()
    return losses.where(lengths > 0, 0).sum() / (lengths > 0).sum().clamp_min(1)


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
        taught: One for each sample, ``[B, K]``; or with ``known`` one for each step, ``[T, B, K]``. Further axes
            before the last, such as a map's, are averaged over.
        temperature: τ, for logits: the distance is ``τ² KL(softmax(taught / τ) ‖ softmax(steps / τ))`` (Hinton,
            Vinyals and Dean, 2015). With ``None`` it is the mean squared error.
        per_step: Whether each step is compared with a sample's one prediction, and not the mean of the steps.
        lengths: ``[B]``, of padded sequences.
        known: ``[T, B]``, the steps that count.
    """

    def distance(student: Tensor) -> Tensor:
        if temperature is None:
            each = (student - taught).square().mean(-1)
        else:
            wanted, given = (F.log_softmax(logits / temperature, -1) for logits in (taught, student))
            each = temperature**2 * (wanted.exp() * (wanted - given)).sum(-1)
        return each.flatten(3 - steps.dim()).mean(-1) if steps.dim() > 3 else each

    if known is not None:
        return masked(distance(steps), known).sum() / known.sum().clamp_min(1)
    each = mean_over_steps(distance(steps), lengths) if per_step else distance(mean_over_steps(steps, lengths))
    return _mean_over_samples(each, lengths)
