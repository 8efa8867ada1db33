"""The places inside a model where an export is compared with it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from snn.layers.encoders import PoissonEncoder
from snn.models import Network
from snn.neurons.base import neuron_layers

ENCODER = "encoder"

Run = Callable[..., tuple[Tensor, dict[str, Tensor]]]
"""An export at work: from the model's arguments to its output, and to each tapped layer's, ``[T, B, ...]``."""


def tapped_layers(model: Network) -> dict[str, nn.Module]:
    """A random encoder, and every neuron layer."""
    encoder = {ENCODER: model.encoder} if isinstance(model.encoder, PoissonEncoder) else {}
    return {**encoder, **neuron_layers(model)}


@contextmanager
def tapping(model: Network, replacements: dict[str, Tensor] | None = None) -> Iterator[dict[str, Tensor]]:
    """Collect what the tapped layers put out. With ``replacements``, the layers after them see those instead."""
    outputs: dict[str, Tensor] = {}

    def hook(name: str) -> Callable[[nn.Module, object, Tensor], Tensor]:
        def keep(module: nn.Module, args: object, output: Tensor) -> Tensor:
            outputs[name] = output
            return (output if replacements is None else replacements[name]).clone()  # for a user's x += y

        return keep

    with ExitStack() as hooks:
        for name, layer in tapped_layers(model).items():
            hooks.enter_context(layer.register_forward_hook(hook(name)))
        yield outputs
