"""VGG9-BNTT for each contender, with the same weights, each written to be as fast as its library allows.

For the peers that means channels-last tensors, convolutions and pools over all steps at once, the first convolution
only once, and fixed thresholds. ``snn`` runs as shipped, and so computes its thresholds' gradients too.
"""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import snn
from benchmarks.cases import ALIF, ALIF_COMMAND_LINE, CONTAINERS, INTEGER, MEMOPT, RECOMPUTE, Case
from benchmarks.vgg_neurons import NEURONS, Steps
from snn.hardware import autocast
from snn.models import Network
from snn.neurons.base import backend_in_use


class Block(nn.Sequential):
    """The layers up to a neuron, on ``[T, B, H, W, C]``: packing its input to bits then keeps channels-last."""

    def __init__(self, timesteps: int) -> None:
        super().__init__()
        self.timesteps = timesteps

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(-1, 2)
        for layer in self:
            if isinstance(layer, Steps):
                x = layer(x if len(x) > 1 else x.squeeze(0).expand(self.timesteps, *x.shape[1:]))
            else:
                x = layer(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        return x.movedim(2, -1)


class Peer(nn.Sequential):
    """An ``snn`` VGG's layers in plain PyTorch, around a peer's neurons."""

    def __init__(self, model: Network, neuron: type[Steps]) -> None:
        blocks, spatial = [Block(model.timesteps)], True
        for layer in _layers(model):
            if isinstance(layer, snn.OverTime):
                blocks[-1].append(copy.deepcopy(layer[0]))
                spatial &= not isinstance(layer[0], nn.Flatten)
            else:
                blocks[-1].append(neuron(layer, spatial))
                blocks.append(Block(model.timesteps))
        super().__init__(*blocks)
        self.to(next(model.parameters()), memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.movedim(1, -1).contiguous()[None]).mean(0)


def _with_memopt(peer: Peer) -> Peer:
    """Level 1 of SpikingJelly's ``optimize_memory``: each block keeps its input, as bits, and is computed again."""
    from spikingjelly.activation_based import memopt

    for index, block in enumerate(list(peer)[:-1]):
        peer[index] = memopt.checkpoint_module(block, compressor=memopt.BitSpikeCompressor() if index else None)
    return peer


class Encoded(nn.Module):
    def __init__(self, body: nn.Module, timesteps: int) -> None:
        super().__init__()
        self.encoder, self.body, self.timesteps = snn.DirectEncoder(), body, timesteps

    def forward(self, images: Tensor) -> Tensor:
        return self.body(self.encoder(images, self.timesteps)).mean(0)


def _layers(model: Network) -> list[nn.Module]:
    return [layer for layer in model.children() if layer is not model.encoder]


def network(name: str, model: Network) -> nn.Module:
    """The contender's version of ``model``. Ours share its layers."""
    if name in NEURONS:
        peer = Peer(model, NEURONS[name])
        return _with_memopt(peer) if name == MEMOPT.name else peer
    model.recompute = name == RECOMPUTE.name
    layers, steps = _layers(model), model.timesteps
    ours, trainers, own = (container.name for container in CONTAINERS)
    containers = {
        ours: Encoded(snn.Sequential(*layers), steps),
        trainers: Network({"body": nn.Sequential(*layers)}, model.input_shape, steps),
        own: Encoded(nn.Sequential(*layers), steps),
    }
    return containers.get(name, model)


def shipped(name: str, case: Case) -> Network:
    if name == INTEGER.name:
        return snn.models.vgg9_bntt(timesteps=1, width=case.width, neuron=snn.ILIF)
    neuron = snn.ALIF if name in (ALIF.name, ALIF_COMMAND_LINE.name) else snn.LIF
    model = snn.models.vgg9_bntt(timesteps=case.timesteps, width=case.width, neuron=neuron)
    if case.kind == "infer":  # With the initial statistics, the later layers would be silent.
        for norm in model.modules():
            if isinstance(norm, snn.BNTT):
                norm.momentum = 1.0
        with torch.no_grad():
            model(torch.randn(8, *model.input_shape))
    return model


def prepare(name: str, case: Case) -> Callable[[], None]:
    """A training step with SGD, or a batch's inference. Dense kernels take no longer on one image than on another."""
    device, training = torch.device(case.device), case.kind != "infer"
    model = shipped(name, case).to(device)
    if name not in NEURONS and backend_in_use(model, device) == "reference":
        raise RuntimeError(f"snn has no kernels on {device}.")
    images, labels = torch.randn(case.batch, *model.input_shape).to(device), torch.randint(10, [case.batch]).to(device)
    net = network(name, model).train(training)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9, fused=True)

    def step() -> None:
        with autocast(device, case.precision), torch.set_grad_enabled(training):
            logits = net(images)
        if training:
            F.cross_entropy(logits.float(), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    return step
