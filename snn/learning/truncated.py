"""Backpropagation through a few steps at a time, or through none."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from snn.errors import check_count
from snn.learning.base import Learner, LearningRule
from snn.learning.refusals import check_streams
from snn.models import Network
from snn.registry import register


@register("rule", "truncated")
class Truncated(LearningRule):
    """Truncated BPTT (Williams and Peng, 1990): a loss for each ``window`` of steps, and no gradient between them."""

    steps_in_memory: int

    def __init__(self, window: int = 2) -> None:
        check_count("window", window)
        self.steps_in_memory = window

    def prepare(self, model: Network) -> None:
        check_streams(model)

    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        return torch.cat(list(self._windows(learner, inputs, targets)))

    def _windows(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Iterator[Tensor]:
        """Each one's outputs, once its gradients are added."""
        sequence, window, state = learner.model._encoded(inputs), self.steps_in_memory, None
        earlier = _with_gradient_deferred(sequence)
        for start in range(0, total := len(sequence), window):
            last = start + window >= total
            steps, state = learner.scan((sequence if last else earlier)[start : start + window], state, last)
            learner.backward(learner.part_of_loss(steps, targets, start, total))
            state = tree_map_only(Tensor, Tensor.detach, state)
            yield steps.detach()


@register("rule", "sltt")
class SLTT(Truncated):
    """Spatial learning through time (Meng et al., 2023): a loss at each step, and no gradient through time."""

    def __init__(self) -> None:
        super().__init__(window=1)


def _with_gradient_deferred(sequence: Tensor) -> Tensor:
    """The same values, whose gradient waits for that of ``sequence``: an encoder that learns has one backward pass."""
    if not sequence.requires_grad:
        return sequence
    copy = sequence.detach().requires_grad_()
    sequence.register_hook(lambda grad: grad if copy.grad is None else grad + copy.grad)
    return copy
