"""Eligibility propagation (e-prop), by backpropagation through the graph that gives the same gradient."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_choice
from snn.layers.introspection import written_in
from snn.layers.passes import asking, this_pass
from snn.layers.synapses import Synapse
from snn.learning.base import Learner, LearningRule
from snn.models.network import find_readout
from snn.neurons.recurrent import Recurrent
from snn.registry import register
from snn.seeds import seeded_generator

Feedback = Literal["symmetric", "random"]


@register("rule", "eprop")
class EProp(LearningRule):
    """E-prop (Bellec et al., 2020): the gradient goes back in time only within each neuron.

    Args:
        feedback: Whether the error reaches the neurons through the readout's own weights, or through fixed random ones.
    """

    def __init__(self, feedback: Feedback = "symmetric") -> None:
        check_choice("feedback", feedback, get_args(Feedback))
        self._feedback = feedback

    def prepare(self, model: nn.Module) -> None:
        # A loop of the user's own would keep its gradient, and so be trained by BPTT under this name.
        if not any(isinstance(layer, Recurrent) for layer in model.modules()):
            raise InputError("e-prop needs an snn.Recurrent layer, and the model has none. model=rsnn has one.")
        if self._feedback == "random":
            _readout(model)

    def attached(self, model: nn.Module, seed: int) -> AbstractContextManager[object]:
        if self._feedback != "random":
            return nullcontext()
        name, readout = _readout(model)
        drawn = torch.randn(readout.weight.shape, generator=seeded_generator(seed, "feedback"), dtype=torch.float32)
        matrix = (drawn / readout.in_features**0.5).to(readout.weight)

        def send_back(layer: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
            if this_pass().eprop != "random" or not torch.is_grad_enabled():
                return output
            if not (x := args[0]).requires_grad:
                raise InputError(f"No layer would get random feedback through {name}. {_NAME_IT}")
            return layer.forward(x.detach()) + nn.functional.linear(x - x.detach(), matrix.to(x.dtype))

        return readout.register_forward_hook(send_back, prepend=True)

    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        with asking(eprop=self._feedback) as lasting:
            steps = lasting(learner.forward(inputs))
        learner.backward(learner.loss(steps, targets))
        return steps


@contextmanager
def eprop(model: nn.Module, feedback: Feedback = "symmetric", seed: int = 0) -> Iterator[None]:
    """Train with e-prop (Bellec et al., 2020) in your own loop: run the forward and the backward pass in this block.

    Args:
        model: A network with an ``snn.Recurrent`` layer.
        feedback: ``symmetric`` sends the error back through the readout's weights, and ``random`` through fixed ones.
        seed: The seed of those random weights.

    Example:
        ```python
        model = snn.Sequential(nn.Linear(12, 32), snn.Recurrent(snn.ALIF(), 32), nn.Linear(32, 3))
        with snn.eprop(model, feedback="random"):
            model(torch.randn(20, 8, 12)).square().mean().backward()
        ```
    """
    (rule := EProp(feedback)).prepare(model)
    with rule.attached(model, seed), asking(eprop=feedback) as lasting:
        ours = this_pass()  # A block further inside, such as snn.record's, writes this with its own requests.
        with model.register_forward_hook(lambda _, args, out: lasting(out) if this_pass() is ours else out):
            yield


_NAME_IT = "Give the model an attribute readout_name, the name of the nn.Linear that reads its neurons."


def _readout(model: nn.Module) -> tuple[str, nn.Linear]:
    name = find_readout(model)
    synapses = [layer for layer in model.get_submodule(name).modules() if isinstance(layer, Synapse)]
    if len(synapses) != 1 or not isinstance(synapses[0], nn.Linear):
        raise InputError(f"random feedback needs a readout of one nn.Linear, which {name} is not. {_NAME_IT}")
    # Under a forward of the user's, the last one that was registered need not be the last that runs.
    layers = list(model.modules())
    fed = any(getattr(x, "in_features", None) == synapses[0].out_features for x in layers if x is not synapses[0])
    own = not all(written_in(type(x).forward, "snn.", "torch.") for x in layers)
    if fed and own and not any(getattr(x, "readout_name", None) for x in layers):
        raise InputError(f"random feedback needs the readout, and {name} may be a hidden layer. {_NAME_IT}")
    return name, synapses[0]
