"""Running a model on padded sequences."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from snn.errors import InputError
from snn.layers.norms import Norm
from snn.layers.padding import masked, valid_steps
from snn.layers.state import Carry
from snn.neurons.base import Neuron


def run_padded(
    model: nn.Module, run: Callable[[Tensor], Tensor], x: Tensor, lengths: Tensor, carry: Carry | None
) -> Tensor:
    """``run(x)``, with zeros for the padding before and after, and with the model's norms leaving it out.

    No other layer needs to know, since no step sees a later one. The norms are told directly, and not through the
    layers around them, so that they are reached inside a user's own ``forward`` too.
    """
    if carry is not None:
        raise InputError("lengths does not go with a stream, whose state would run on through the padding.")
    valid, norms = valid_steps(lengths, x.shape[0]), _norms(model)
    try:
        for norm in norms:
            norm.valid_steps = valid
        return masked(run(masked(x, valid)), valid)
    finally:
        for norm in norms:
            norm.valid_steps = None


def _norms(model: nn.Module) -> list[Norm]:
    """Those that take statistics now. A layer that the padding would change is refused."""
    norms = []
    for name, module in model.named_modules():
        if isinstance(module, Norm):
            norms += [module] if module.training else []
        elif isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
            raise InputError(
                f"{name} is PyTorch's {type(module).__name__}, whose statistics would count the padding of sequences "
                "of unequal length. Use snn.BatchNorm."
            )
        elif (isinstance(module, Neuron) and not module.streams) or (
            isinstance(module, nn.RNNBase) and module.bidirectional
        ):
            raise InputError(
                f"In {name}, a {type(module).__name__}, each step sees the later ones, and so would see the padding of "
                "sequences of unequal length. Give a layer that looks only back, such as neuron=lif."
            )
    return norms
