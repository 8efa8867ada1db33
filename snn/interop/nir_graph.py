"""A model as a NIR graph, or the reason why it has none."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import nir
import numpy as np
import torch
from torch import Tensor, nn

from snn.errors import InputError
from snn.layers.dropout import Dropout
from snn.layers.encoders import DirectEncoder
from snn.layers.norms import Norm
from snn.layers.over_time import OverTime
from snn.models import Network
from snn.models.container import Sequential
from snn.neurons.families.lif_variants import IF, PLIF
from snn.neurons.lif import LIF
from snn.neurons.step import StepNeuron

DT = 1e-4
"""Seconds in a step. NIR's time is continuous, and snnTorch assumes this value."""

_CURE = "Train with experiment=deployable, or use --format onnx or pt2."


@torch.no_grad()
def to_graph(model: Network, sequence: bool, metadata: dict[str, str]) -> Any:
    """A chain from one step's input to that step's scores. Nodes have the names of the model's layers."""
    if not sequence and type(model.encoder) is not DirectEncoder:
        raise InputError(
            f"NIR has no node for the encoder {type(model.encoder).__name__}. Add --input sequence, and feed the "
            "graph with spikes that you encode yourself, or use --format onnx or pt2."
        )
    nodes: dict[str, Any] = {"input": nir.Input(np.array(model.input_shape))}
    x = torch.zeros(1, *model.input_shape)
    for name, layer in _chain({name: getattr(model, name) for name in model._layer_names}):
        if isinstance(layer, Norm):
            _fold(name, nodes, *_coefficients(name, layer, x))
        elif isinstance(layer, LIF) and type(layer) in (LIF, IF, PLIF):
            nodes[name] = _neuron(name, layer, nodes, x)
        elif isinstance(layer, StepNeuron):
            raise InputError(
                f"{name} is of the type {type(layer).__name__}, for which snn knows no exact NIR form. Train with "
                "neuron=lif, if or plif and experiment=deployable, or use --format onnx or pt2."
            )
        elif not (type(layer) in (nn.Identity, nn.Dropout, Dropout) or (type(layer) is nn.Flatten and x.dim() == 2)):
            nodes[name] = _stateless(name, layer, x)
            x = layer(x)
    nodes["output"] = nir.Output(np.array(x.shape[1:]))
    return nir.NIRGraph(nodes, list(pairwise(nodes)), metadata=metadata | {"dt": str(DT)})


def _chain(layers: dict[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    for name, layer in layers.items():
        if type(layer) is OverTime and len(layer) == 1:
            yield from _chain({name: layer[0]})
        elif type(layer) in (OverTime, Sequential, nn.Sequential):
            yield from _chain({f"{name}_{key}": child for key, child in layer.named_children()})
        else:
            yield name, layer


def _stateless(name: str, layer: Any, x: Tensor) -> Any:
    kind = type(layer)
    if kind is nn.Linear:
        return nir.Linear(_array(layer.weight)) if layer.bias is None else nir.Affine(*_weights(layer))
    if kind is nn.Conv2d and layer.padding_mode == "zeros" and layer.groups == 1:
        weight, bias = _weights(layer)
        return nir.Conv2d(tuple(x.shape[2:]), weight, layer.stride, layer.padding, layer.dilation, 1, bias)
    if kind is nn.AvgPool2d:
        size, stride, padding = (np.full(2, value) for value in (layer.kernel_size, layer.stride, layer.padding))
        if size[0] != size[1]:  # NIR infers a convolution's output from its kernel's height alone.
            return nir.AvgPool2d(size, stride, padding)
        return _pool(x, size[0], stride.tolist(), padding.tolist(), layer.divisor_override or size.prod())
    if kind is nn.AdaptiveAvgPool2d and layer.output_size in (1, (1, 1)):
        side = max(x.shape[2:])  # Padded to a square, for the same reason.
        return _pool(x, side, [side, side], [(side - size + 1) // 2 for size in x.shape[2:]], x[0, 0].numel())
    if kind is nn.Flatten:
        # From the end, because SpikingJelly counts these axes without the batch, and snnTorch with it.
        return nir.Flatten(np.array(x.shape[1:]), start_dim=1 - x.dim(), end_dim=-1)
    raise InputError(f"{name} is of the type {kind.__name__}, for which snn knows no exact NIR form. {_CURE}")


def _pool(x: Tensor, side: int, stride: list[int], padding: list[int], divisor: int) -> Any:
    """An average pool as a convolution: Norse reads no ``AvgPool2d``, and the others no ``SumPool2d`` or groups."""
    weight = (torch.eye(x.shape[1]) / divisor)[:, :, None, None].expand(-1, -1, side, side)
    bias = torch.zeros(x.shape[1])
    return nir.Conv2d(tuple(x.shape[2:]), _array(weight), tuple(stride), tuple(padding), (1, 1), 1, _array(bias))


def _neuron(name: str, layer: LIF, nodes: dict[str, Any], x: Tensor) -> Any:
    if layer.leak.numel() > 1:
        raise InputError(
            f"{name} has a leak for each channel, but snn writes one time constant for a NIR layer. "
            "Use --format onnx or pt2."
        )
    if layer._by_step():
        raise InputError(
            f"{name} has a {layer._by_step()[0]} for each step, but NIR's neurons are the same at every step. "
            "Train without neuron.per_step_threshold, or use --format onnx or pt2."
        )
    if layer.inclusive:
        raise InputError(
            f"{name} fires at a charge that equals its threshold, but NIR's neurons fire only above it. "
            "Add neuron.inclusive=false to export it so, or use --format onnx or pt2."
        )
    scale, shift = _coefficients(name, layer.norm, x)
    if layer.reset != "hard":
        raise InputError(
            f"{name} has neuron.reset={layer.reset}, but NIR's neurons reset to a fixed value, as neuron.reset=hard "
            f"does. {_CURE}"
        )
    ones, leak = np.ones(x.shape[1:], np.float32), min(max(layer.leak.item(), 0.0), 1.0)
    # The threshold goes into the weights too, since simulators take only one for a whole layer.
    gain = (1 - leak if isinstance(layer, PLIF) else 1) / layer.effective_threshold().double()
    if leak == 1:
        _fold(name, nodes, scale * gain, shift * gain)
        return nir.IF(r=ones / DT, v_threshold=ones, v_reset=0 * ones)
    # An Euler step of tau * v' = r * x - v is v = leak * v + r * x / steps. Norse ignores r, so the weights hold it.
    steps = 1 / (1 - leak)
    _fold(name, nodes, scale * gain * steps, shift * gain * steps)
    return nir.LIF(tau=ones * (steps * DT), r=ones, v_leak=0 * ones, v_threshold=ones, v_reset=0 * ones)


def _coefficients(name: str, norm: nn.Module | None, x: Tensor) -> tuple[Tensor, Tensor]:
    """A scale and a shift for each channel."""
    kind = type(norm).__name__
    if norm is not None and not (isinstance(norm, Norm) and type(norm).forward is Norm.forward):
        raise InputError(f"The norm of {name} is of the type {kind}, which snn cannot fold into weights. {_CURE}")
    if norm is not None and norm.max_steps is not None:
        raise InputError(
            f"The norm of {name} is {kind}, whose scale changes at each step, but NIR's weights are the same at "
            f"every step. {_CURE}"
        )
    affine = None if norm is None else norm.coefficients(x[None].double(), "reference", None)[1]
    return (torch.ones(x.shape[1]), torch.zeros(x.shape[1])) if affine is None else (affine[0][0], affine[1][0])


def _fold(name: str, nodes: dict[str, Any], scale: Tensor, shift: Tensor) -> None:
    """Have the latest node, a synapse, scale and shift its output."""
    key, node = list(nodes.items())[-1]
    if not isinstance(node, nir.Linear | nir.Affine | nir.Conv2d):
        raise InputError(f"{name} follows {key}, which has no weights to fold its norm and threshold into. {_CURE}")
    weight = _array(torch.from_numpy(node.weight) * scale.view(-1, *[1] * (node.weight.ndim - 1)))
    bias = _array(torch.as_tensor(getattr(node, "bias", 0.0)) * scale + shift)
    if isinstance(node, nir.Conv2d):
        node.weight, node.bias = weight, bias
    else:
        nodes[key] = nir.Affine(weight, bias)


def _weights(layer: nn.Conv2d | nn.Linear) -> tuple[np.ndarray, np.ndarray]:
    return _array(layer.weight), _array(torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()
