"""The containers, which stream, take padded sequences, and hold every fusion."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from snn.errors import InputError
from snn.layers.checks import check_sequence
from snn.layers.norms import Norm
from snn.layers.over_time import OverTime
from snn.layers.padding import Lengths, checked_lengths, masked, valid_steps
from snn.layers.passes import asking
from snn.layers.state import Carry, Streaming, call, join, split, split_state
from snn.layers.synapses import run_linear
from snn.models.fusions import Flow, behaves_as, is_neuron, is_recurrent, run_neuron, run_over_time, run_recurrent
from snn.models.small import run_small
from snn.neurons.base import Neuron
from snn.neurons.direct import modes_of
from snn.ops.backend import needs_plain_operations
from snn.private import TorchBatchNorm


class Container(Streaming):
    """A module that runs its layers itself, with no code of a user's in between."""

    def forward(self, x: Tensor, *, carry: Carry | None = None, lengths: Lengths | None = None) -> Tensor:
        """With ``lengths``, the steps after each sample's own are padding: no norm counts them, and they give 0."""
        if lengths is None:
            return self._steps(x, carry)
        check_sequence(self, x)
        return run_padded(self, self._steps, x, checked_lengths(lengths, x), carry)

    def _steps(self, x: Tensor, carry: Carry | None = None) -> Tensor:
        flow = Flow(x[:1], steps=len(x)) if is_expanded(x) else Flow(x)
        self._run(flow, carry, None)
        return flow.release()

    def _run(self, flow: Flow, carry: Carry | None, following: nn.Module | None) -> None:
        """Take ``flow`` through the layers. ``following`` is the layer that gets the result, if that is known."""
        raise NotImplementedError

    def use_reference(self) -> None:
        """Run every layer in plain PyTorch from now on, the convolutions too."""
        for module in self.modules():
            if hasattr(module, "backend"):
                module.backend = "reference"  # type: ignore[assignment]

    @property
    def recompute(self) -> bool:
        """Set it to keep only bit-packed spikes for backward, which then computes each synapse's output again."""
        return any(layer.recompute for layer in self.modules() if isinstance(layer, OverTime))

    @recompute.setter
    def recompute(self, value: bool) -> None:
        for layer in self.modules():
            if isinstance(layer, OverTime):
                layer.recompute = value


class Sequential(Container, nn.Sequential):
    """An ``nn.Sequential`` for sequences, which streams and fuses neighbouring layers as the built-in models do.

    A static input passes the first synapse only once, a neuron's kernel also runs PyTorch's batch norm before it and a
    pool of size 2 after it, and the backward pass keeps spikes as bits. None of that changes a result by more than
    rounding. A layer with a hook, or one that ``snn`` does not know, is called as it is.

    It takes its layers as ``nn.Sequential`` does. Call it with ``lengths``, ``[B]``, for padded sequences.

    Shape:
        The input, the output and all that passes between the layers are sequences ``[T, B, ...]``.

    Example:
        ```python
        net = snn.Sequential(
            snn.OverTime(nn.Conv2d(3, 16, 3, padding=1, bias=False)),
            snn.LIF(norm=snn.BNTT(16, timesteps=4)),
            snn.OverTime(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16 * 4 * 4, 10)),
        )
        images = torch.randn(2, 3, 8, 8)
        steps = net(images.expand(4, *images.shape))  # [4, 2, 10]
        ```
    """

    def _run(self, flow: Flow, carry: Carry | None, following: nn.Module | None) -> None:
        run_chain(list(self), flow, carry, following)


def run_chain(layers: Sequence[nn.Module], flow: Flow, carry: Carry | None, following: nn.Module | None) -> None:
    states = None if carry is None else split_state(carry, len(layers))
    modes, index = modes_of(flow.x), 0
    while (index := run_small(layers, index, flow, states, modes) if modes else index) < len(layers):
        part = None if states is None else Carry(states[index])
        run(layers[index], flow, part, _first(layers[index + 1]) if index + 1 < len(layers) else following)
        if states is not None and part is not None:
            states[index] = part.state
        index += 1
    if carry is not None and states is not None:
        carry.state = tuple(states)


def run(layer: nn.Module, flow: Flow, carry: Carry | None, following: nn.Module | None = None) -> None:
    """Take ``flow`` through any layer. Nested containers, PyTorch's too, are opened, so that fusions reach across."""
    if isinstance(layer, OverTime) and behaves_as(layer, OverTime):
        run_over_time(layer, flow, following)
        join(carry, [])
    elif is_neuron(layer):
        run_neuron(layer, flow, carry, following)  # type: ignore[arg-type]
    elif is_recurrent(layer) and isinstance(flow.x, Tensor) and flow.x.dim() == 5:
        run_recurrent(layer, flow, carry)  # type: ignore[arg-type]
    elif isinstance(layer, Container) and behaves_as(layer, Container):
        layer._run(flow, carry, following)
    elif isinstance(layer, nn.Sequential) and behaves_as(layer, nn.Sequential):
        run_chain(list(layer), flow, carry, following)
    elif type(layer) is nn.Linear and getattr(following, "backend", "reference") != "reference":
        flow.x = run_linear(layer, flow.release())
        join(carry, [])
    else:
        flow.x = call(layer, flow.release(), carry)


def _first(layer: nn.Module) -> nn.Module:
    """The layer that gets ``layer``'s input, and that alone."""
    if isinstance(layer, nn.Sequential) and not isinstance(layer, OverTime) and len(layer) > 0:
        return _first(layer[0]) if behaves_as(layer, nn.Sequential) or behaves_as(layer, Container) else layer
    return layer


def is_expanded(x: Tensor) -> bool:
    """Whether ``x`` is one step, expanded. If it needs a gradient, each step's own may be wanted."""
    repeats = type(x) is Tensor and x.dim() > 1 and x.stride(0) == 0
    return repeats and not needs_plain_operations(x) and len(x) > 1 and not x.requires_grad


class Residual(Container):
    """``branch(x) + shortcut(x)``. An empty ``Sequential`` is the identity."""

    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def _run(self, flow: Flow, carry: Carry | None, following: nn.Module | None) -> None:
        parts, other = split(carry, 2), flow.fork()
        run(self.branch, flow, parts[0])
        run(self.shortcut, other, parts[1])
        join(carry, parts)
        flow.put(flow.expand() + other.expand())
        flow.rearranged = flow.rearranged or other.rearranged


def run_padded(
    model: nn.Module, run: Callable[[Tensor], Tensor], x: Tensor, lengths: Tensor, carry: Carry | None
) -> Tensor:
    """``run(x)``, with zeros for the padding before and after, and with the model's norms leaving it out."""
    if carry is not None:
        raise InputError("lengths does not go with a stream, whose state would run on through the padding.")
    _check_paddable(model)
    before = _unmasked(model)
    with asking(valid_steps=(valid := valid_steps(lengths, x.shape[0]))) as lasting:
        steps = masked(lasting(run(masked(x, valid))), valid)
    if strays := [name for name, count in _unmasked(model).items() if count != before.get(name, count)]:
        raise InputError(
            f"{strays[0]} ran on another thread, where it cannot see lengths, and so counted the padding. "
            "Call the layers on the thread that calls the model."
        )
    return steps


def _unmasked(model: nn.Module) -> dict[str, int]:
    layers = () if torch.compiler.is_compiling() else model.named_modules()
    return {name: layer._unmasked for name, layer in layers if isinstance(layer, Norm)}


def _check_paddable(model: nn.Module) -> None:
    """Refuse a layer that the padding would change."""
    for name, module in model.named_modules():
        pytorchs = isinstance(module, TorchBatchNorm) and not isinstance(module, Norm)
        if pytorchs and (module.training or module.running_mean is None):
            raise InputError(
                f"{name} is PyTorch's {type(module).__name__}, whose statistics would count the padding of sequences "
                "of unequal length. Use snn.BatchNorm."
            )
        both_ways = isinstance(module, nn.RNNBase) and module.bidirectional
        if both_ways or (isinstance(module, Neuron) and not module.streams):
            raise InputError(
                f"In {name}, a {type(module).__name__}, each step sees the later ones, and so would see the padding of "
                "sequences of unequal length. Give a layer that looks only back, such as neuron=lif."
            )
        threads = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        if threads and any(isinstance(layer, Norm) and layer.training for layer in module.modules()):
            raise InputError(f"{name} runs norms on other threads, which would count the padding. Use torchrun.")
