"""What a learning rule is, and what the trainer gives it."""

from typing import Protocol

from torch import Tensor

from snn.layers.state import State
from snn.models import Network


class Learner(Protocol):
    """The model as it trains: under autocast, compiled, and shared among processes, as the config asks."""

    model: Network

    def forward(self, inputs: Tensor) -> Tensor:
        """The output at every step, ``[T, B, outputs]``."""

    def scan(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        """The same for a piece of a sequence, with the next state."""

    def loss(self, steps: Tensor, targets: Tensor) -> Tensor:
        """The task's loss, with the penalty on the spikes since the last ``backward``."""

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of ``loss``. The batch's loss, as logged, is the sum of all that came here."""


class LearningRule(Protocol):
    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        """Add one batch's gradients to the parameters. Returns the output at every step, for the task's metrics."""
