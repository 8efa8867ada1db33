"""An ``snn`` model in plain PyTorch around a peer's neurons, with the same weights, written to be fast.

Sequences are channels-last, ``[T, B, ..., C]``. Synapses and pools take all steps at once, a static input passes the
first only once, and in evaluation a norm is folded into its convolution.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import snn
from benchmarks.networks import OwnForward, layers_of
from benchmarks.neurons import Loop, normalized

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


class Spatial(nn.Module):
    """PyTorch has channels-last kernels only for two axes, so a signal becomes an image of one row."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = copy.deepcopy(layer)

    def forward(self, x: Tensor) -> Tensor:
        layer, maps = self.layer, x.flatten(0, 1).movedim(-1, 1)
        if isinstance(layer, nn.Conv1d):
            y = F.conv2d(maps[:, :, None], layer.weight[:, :, None], layer.bias, padding=(0, *layer.padding)).squeeze(2)
        elif isinstance(layer, nn.MaxPool1d):
            y = F.max_pool2d(maps[:, :, None], (1, layer.kernel_size)).squeeze(2)
        else:
            y = layer(maps)
        return y.movedim(1, -1).unflatten(0, x.shape[:2])


class Feedback(Spatial):
    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.movedim(-1, 1)).movedim(1, -1)


class Normalize(Spatial):
    def forward(self, x: Tensor) -> Tensor:
        return normalized(self.layer, x)


class Delays(nn.Module):
    """As its authors train it: Gaussian taps, and one convolution over time."""

    def __init__(self, ours: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.delay = copy.deepcopy((ours.weight, ours.bias, ours.delay))
        self.longest, self.sigma = ours.max_delay, ours.sigma.item()

    def forward(self, x: Tensor) -> Tensor:
        lags = torch.arange(self.longest, -1, -1, device=x.device)[:, None]
        taps = ((lags - self.delay[:, None]).square() * (-0.5 / self.sigma**2)).softmax(1)
        kernel = (taps * self.weight[:, None])[:, :, None].movedim(-1, 1)
        image = F.pad(x, (0, 0, 0, 0, self.longest, 0))[None].movedim(-1, 1)
        return F.conv2d(image, kernel, self.bias).movedim(1, -1).squeeze(0)


class Branches(nn.Module):
    """A residual block, or one of the three forms of attention."""

    def __init__(self, ours: Any, neuron: type[Loop]) -> None:
        super().__init__()
        self.kind, self.heads, self.scale = type(ours).__name__, getattr(ours, "heads", 1), getattr(ours, "scale", 1)
        for name in ("branch", "shortcut", "neuron0", "q", "k", "v", "neuron", "out"):
            if hasattr(ours, name):
                self.add_module(name, translate(getattr(ours, name), neuron))

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "Residual":
            return self.branch(x) + self.shortcut(x)
        if self.kind == "SpikeDrivenAttention":
            x = self.neuron0(x)
            return self.out(self.q(x) * self.neuron((self.k(x) * self.v(x)).sum((2, 3), keepdim=True)))
        if self.kind == "TokenAttention":
            q, k = (part(x).unflatten(-1, (self.heads, -1)) for part in (self.q, self.k))
            return self.out((k * self.neuron(q.sum(-1))[..., None]).flatten(-2))
        parts = (self.q, self.k, self.v)
        q, k, v = (part(x).flatten(2, 3).unflatten(-1, (self.heads, -1)).transpose(2, 3) for part in parts)
        return self.out(self.neuron((q @ (k.mT @ v * self.scale)).transpose(2, 3).reshape(x.shape)))


def _norms(ours: Any) -> list[nn.Module]:
    """None, one, or for BNTT one for each step."""
    norms = []
    for t in range(len(ours.weight)) if isinstance(ours, snn.BNTT) else [...] * hasattr(ours, "running_mean"):
        norms.append(norm := nn.BatchNorm1d(ours.weight.shape[-1], ours.eps).to(ours.weight))
        if getattr(ours, "bias", None) is None:
            norm.register_parameter("bias", None)
        for name, value in norm.state_dict().items():
            if name != "num_batches_tracked":
                value.copy_(getattr(ours, name).detach()[t])
    return norms


def _opened(ours: nn.Module) -> list[nn.Module]:
    if isinstance(ours, OwnForward | nn.ModuleList | nn.Sequential | snn.models.Network):
        return [layer for part in layers_of(ours) for layer in _opened(part)]
    return [ours]


def translate(ours: nn.Module, neuron: type[Loop]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for layer in _opened(ours):
        if isinstance(layer, snn.StepNeuron):
            before = [layers.pop().layer] if layers and isinstance(layers[-1], Normalize) else []
            layers.append(neuron(layer, before or _norms(layer.norm), None))
        elif isinstance(layer, snn.Recurrent):
            feedback = (copy.deepcopy if isinstance(layer.feedback, nn.Linear) else Feedback)(layer.feedback)
            layers.append(neuron(layer.neuron, _norms(layer.norm), feedback))
        elif isinstance(layer, NORMS) and not layer.training:
            layers[-1].layer = nn.utils.fuse_conv_bn_eval(layers[-1].layer, layer)
        elif isinstance(layer, (*NORMS, snn.Norm)):
            layers += map(Normalize, _norms(layer))
        elif isinstance(layer, snn.DelayedLinear):
            layers.append(Delays(layer))
        elif type(layer).__module__.startswith("snn."):
            layers.append(Branches(layer, neuron))
        else:
            layers.append((copy.deepcopy if isinstance(layer, nn.Linear) else Spatial)(layer))
    return nn.Sequential(*layers).to(memory_format=torch.channels_last).train(ours.training)


def with_memopt(layers: Sequence[nn.Module]) -> nn.Sequential:
    """Level 1 of SpikingJelly's ``optimize_memory``: each block keeps its input, as bits, and is computed again."""
    from spikingjelly.activation_based import memopt

    blocks, block = nn.Sequential(), nn.Sequential()
    for layer in layers:
        block.append(layer)
        if isinstance(layer, Loop):
            blocks.append(memopt.checkpoint_module(block, compressor=memopt.BitSpikeCompressor() if blocks else None))
            block = nn.Sequential()
    return blocks.append(block)
