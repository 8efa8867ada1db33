"""What a learning rule is, what the trainer gives it, and the default: backpropagation through time."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Protocol

from torch import Tensor, nn

from snn.errors import InputError
from snn.layers.batch_norms import TAB
from snn.layers.introspection import written_in
from snn.layers.over_time import OverTime
from snn.layers.state import Carry, State, call, has_state, scan
from snn.models import Network
from snn.models.container import Container, run_padded
from snn.neurons.base import Neuron, neuron_layers
from snn.registry import register


class Learner(Protocol):
    """The model as it trains: under autocast, compiled, and shared among processes, as the config asks."""

    model: Network
    lengths: Tensor | None
    """Those of the batch's sequences, if it is padded."""

    def forward(self, inputs: Tensor) -> Tensor:
        """The output at every step, ``[T, B, outputs]``."""

    def scan(self, inputs: Tensor, state: State, last: bool = True) -> tuple[Tensor, State]:
        """The same for a piece of a sequence, with the next state. Processes exchange gradients after the ``last``.

        Pieces come in order, from a state of ``None``, which tells where the padding lies.
        """

    def unlogged(self) -> AbstractContextManager[None]:
        """Around a pass whose spikes the logs are not to count."""

    def loss(self, steps: Tensor, targets: Tensor, start: int | None = None) -> Tensor:
        """The loss of the ``steps`` from ``start`` on, or of the latest, with the spikes since the last ``backward``.

        Where each step has a target, ``targets`` are those of these steps.
        """

    def part_of_loss(self, steps: Tensor, targets: Tensor, start: int, total: int) -> Tensor:
        """The same for all of a batch's ``targets``, and weighted by these steps' share of the ``total``."""

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of ``loss``. The batch's loss, as logged, is the sum of all that came here.

        A rule that never calls this has the task's loss of its outputs logged.
        """

    def average(self, tensors: Iterable[Tensor]) -> None:
        """Replace each by its mean over the processes."""


class LearningRule:
    """The base of the built-in rules. One of the user's needs only ``__call__``."""

    steps_in_memory: int | None = None
    """How many steps it holds at once, if not all. Under a built-in rule, evaluation and the logs hold no more."""
    steps_in_one = 1
    """How many of the model's steps each of this epoch's stands for."""
    compiles = True
    """Whether ``torch.compile`` can follow what it does to the model."""
    open_ended = True
    """Whether more epochs leave the earlier ones as they were."""
    writes = False
    """Whether it changes weights itself. It keeps those from the optimiser by freezing them in ``prepare``."""

    def prepare(self, model: Network) -> None:
        """Called once before training. It raises an ``InputError`` for a model that the rule cannot train."""

    def attached(self, model: Network, seed: int) -> AbstractContextManager[object]:
        """Around the whole run, for the rule's hooks."""
        return nullcontext()

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        """Called with the number of finished epochs, also where a run resumes within one."""

    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        """Add one batch's gradients to the parameters. Returns the output at every step, for the task's metrics."""
        raise NotImplementedError

    def update(self, learner: Learner, factor: float) -> None:
        """If it ``writes``: called once for each update, after its batches, with the schedule's factor on the rates."""


@register("rule", "bptt")
class BPTT(LearningRule):
    """One forward and one backward pass over the whole sequence."""

    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        steps = learner.forward(inputs)
        learner.backward(learner.loss(steps, targets))
        return steps


def scan_piece(model: nn.Module, x: Tensor, state: State, lengths: Tensor | None) -> tuple[Tensor, State]:
    """``lengths`` are those within this piece. A sample's state runs on through its padding, but nothing reads it."""
    if lengths is None:
        return scan(model, x, state)
    carry = Carry(state)
    return run_padded(model, partial(call, model, carry=carry), x, lengths, None), carry.state


def lengths_within(lengths: Tensor | None, start: int, steps: int) -> Tensor | None:
    return None if lengths is None else (lengths - start).clamp(0, steps)


def check_streams(model: Network) -> None:
    """Refuse a model whose pieces would not add up to the whole sequence."""
    if type(model).forward is not Network.forward and type(model).scan is Network.scan:
        raise refusal("the model", model, "has a forward of its own", "it a method scan(x, state)")
    if neuron_layers(model.encoder):
        raise refusal(
            "the encoder", model.encoder, "runs its neurons over all steps at once", "them to the model as layers"
        )
    for name, layer in model.named_modules():
        if isinstance(layer, TAB) or (isinstance(layer, Neuron) and not layer.streams):
            cure = "norm=bntt or norm=tdbn" if isinstance(layer, TAB) else "a neuron such as lif"
            raise refusal(name, layer, "needs all steps at once in training", cure)
    for name in model._layer_names if type(model).scan is Network.scan else ():
        for path, layer in _unknown_layers(name, getattr(model, name)):
            cure = "it a method scan(x, state), or a place in snn.OverTime if it takes each step alone"
            raise refusal(path, layer, "has a forward of its own and would start anew at each piece", cure)


def refusal(name: str, layer: object, reason: str, cure: str) -> InputError:
    return InputError(f"it cannot train {name}, a {type(layer).__name__}, which {reason}. Give {cure}, or rule=bptt.")


def _unknown_layers(name: str, layer: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Those that get whole pieces and carry no state, though nothing says that they keep the steps apart."""
    kind = type(layer)
    if isinstance(layer, OverTime | nn.Linear):
        return
    known = written_in(kind.forward, "snn.", "torch.") and not written_in(kind, "torch.nn.modules.transformer")
    if not known and not has_state(layer):
        yield name, layer
    elif known and isinstance(layer, Container | nn.Sequential):
        for key, part in layer.named_children():
            yield from _unknown_layers(f"{name}.{key}", part)
    elif isinstance(layer, Neuron) and layer.norm is not None:
        yield from _unknown_layers(f"{name}.norm", layer.norm)
