"""Backpropagation through time."""

from torch import Tensor

from snn.learning.base import Learner, LearningRule
from snn.registry import register


@register("rule", "bptt")
class BPTT(LearningRule):
    """One forward and one backward pass over the whole sequence."""

    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        steps = learner.forward(inputs)
        learner.backward(learner.loss(steps, targets))
        return steps
