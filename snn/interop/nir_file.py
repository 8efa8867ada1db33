"""NIR files, and a simulator of NIR's own equations to check them with."""

import importlib.metadata
import io
from typing import Any

import nir
import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor

from snn.errors import InputError
from snn.interop.nir_graph import DT, to_graph
from snn.interop.ports import from_steps
from snn.interop.taps import Run, tapped_layers
from snn.models import Network

_OLDEST = "1.0.6"  # Before it, a neuron has no v_reset.


def write(model: Network, sequence: bool, metadata: dict[str, str]) -> bytes:
    if Version(installed := importlib.metadata.version("nir")) < Version(_OLDEST):
        raise InputError(f'--format nir needs a newer nir: {installed} is installed. Run: pip install "nir>={_OLDEST}"')
    buffer = io.BytesIO()
    nir.write(buffer, to_graph(model, sequence, metadata))
    return buffer.getvalue()


def read(contents: bytes, model: Network, sequence: bool) -> Run:
    graph = nir.read(io.BytesIO(contents))
    following = dict(graph.edges)
    layers = {name.replace(".", "_"): name for name in tapped_layers(model)}

    def run(x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        x = x if sequence else x.expand(model.timesteps, *x.shape)
        name, spikes = "input", {}
        while (name := following[name]) != "output":
            node = graph.nodes[name]
            if isinstance(node, nir.LIF | nir.IF):
                x = spikes[layers[name]] = _fire(node, x)
            else:
                x = torch.stack([_apply(node, step) for step in x])
        return from_steps(model, x), spikes

    return run


def _fire(node: Any, currents: Tensor) -> Tensor:
    """Euler steps of the node's differential equation."""
    r, threshold, reset = (torch.from_numpy(values) for values in (node.r, node.v_threshold, node.v_reset))
    v, spikes = torch.zeros_like(currents[0]), []
    for current in currents:
        slope = r * current
        if isinstance(node, nir.LIF):
            slope = (torch.from_numpy(node.v_leak) - v + slope) / torch.from_numpy(node.tau)
        v = v + DT * slope
        spikes.append(v > threshold)
        v = torch.where(spikes[-1], reset, v)
    return torch.stack(spikes).float()


def _apply(node: Any, x: Tensor) -> Tensor:
    if isinstance(node, nir.Flatten):
        return x.flatten(int(node.start_dim), int(node.end_dim))
    if isinstance(node, nir.AvgPool2d):
        return F.avg_pool2d(x, tuple(node.kernel_size), tuple(node.stride), tuple(node.padding))
    weight, bias = torch.from_numpy(node.weight), None if isinstance(node, nir.Linear) else torch.from_numpy(node.bias)
    if isinstance(node, nir.Conv2d):
        padding = node.padding if isinstance(node.padding, str) else tuple(node.padding)
        return F.conv2d(x, weight, bias, tuple(node.stride), padding, tuple(node.dilation))
    return F.linear(x, weight, bias)
