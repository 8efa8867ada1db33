"""What a learning rule is, and what the trainer gives it."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from snn.layers.state import State
from snn.models import Network


class Learner(Protocol):
    """The model as it trains: under autocast, compiled, and shared among processes, as the config asks."""

    model: Network

    def forward(self, inputs: Tensor) -> Tensor:
        """The output at every step, ``[T, B, outputs]``."""

    def scan(self, inputs: Tensor, state: State, last: bool = True) -> tuple[Tensor, State]:
        """The same for a piece of a sequence, with the next state. Processes exchange gradients after the ``last``."""

    def unlogged(self) -> AbstractContextManager[None]:
        """Around a pass whose spikes the logs are not to count."""

    def loss(self, steps: Tensor, targets: Tensor, start: int = 0) -> Tensor:
        """The loss of the ``steps`` from number ``start`` on, with the spikes since the last ``backward``.

        Where each step has a target, ``targets`` are those of these steps.
        """

    def part_of_loss(self, steps: Tensor, targets: Tensor, start: int, total: int) -> Tensor:
        """The same for all of a batch's ``targets``, and weighted by these steps' share of the ``total``."""

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of ``loss``. The batch's loss, as logged, is the sum of all that came here."""


class LearningRule:
    """The base of the built-in rules. One of the user's needs only ``__call__``."""

    steps_in_memory: int | None = None
    """How many steps it holds at once, if not all. Under a built-in rule, evaluation and the logs hold no more."""
    compiles = True
    """Whether ``torch.compile`` can follow what it does to the model."""

    def prepare(self, model: Network) -> None:
        """Called once before training. It raises an ``InputError`` for a model that the rule cannot train."""

    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        """Add one batch's gradients to the parameters. Returns the output at every step, for the task's metrics."""
        raise NotImplementedError
