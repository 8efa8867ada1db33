"""``snn.from_nir``: a NIR graph as a network of our own layers, which takes Euler steps of the graph's equations."""

import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snn.conversion.spiking import assemble
from snn.data.dataset import Preprocess
from snn.errors import InputError, check_choice, check_positive
from snn.graph.nodes import Graph, Merge, Node, Paths, bias_of, bypass, plain, synapse, users
from snn.interop.nir_layers import Delay, Late, Loop, by_channel, fold_over_sums, is_sum, scaling, with_constant
from snn.layers.integrator import LeakyIntegrator
from snn.layers.over_time import OverTime
from snn.layers.state import has_state
from snn.layers.synapses import PlainSynapse
from snn.limits import SIZES, check_total
from snn.models import Network
from snn.models.spec import Targets
from snn.neurons.general import GeneralLIF, PixelLIF
from snn.neurons.lif import IF, LIF, SURROGATE, CubaLIF
from snn.neurons.recurrent import Recurrent

Fields = dict[str, Any]  # A node as a file has it. A graph is a node too.
_NEURONS = ("I", "IF", "LI", "LIF", "CubaLI", "CubaLIF", "Threshold")
_TOLD = ("task", "each_step", "classes", "preprocess", "input", "timesteps")
_STEPS = 32  # for a static input, where the file does not say
_MOST_INPUTS, _MOST_COMPRESSION = 1 << 25, 2000  # Gzip reaches 1,032 to 1.
_log = logging.getLogger(__name__)


def from_nir(source: Any, dt: float | None = None, reset: str = "hard") -> Network:
    """Import a spiking network from the Neuromorphic Intermediate Representation (NIR).

    The network takes forward Euler steps of the graph's equations, on the fused kernels. Edges that meet are added,
    and the edge that closes a cycle carries the step before.

    Args:
        source: A ``.nir`` file, or a ``nir.NIRGraph``, with one input and one output.
        dt: The seconds in one time step, which the graph was made for. The default is the ``dt`` in its metadata.
        reset: ``"hard"`` resets a neuron to its ``v_reset``, and ``"soft"`` subtracts its threshold. A graph cannot
            say that it was trained with the second.

    Returns:
        A ``Network`` in eval mode, from ``[T, B, ...]`` to the output's mean, or with ``per_step=True`` to each step's.

    Example:
        ```python
        model = snn.from_nir("braille.nir", dt=1e-4, reset="soft")
        spikes = model(torch.rand(256, 8, 12).round(), per_step=True)  # [256, 8, 7]
        ```
    """
    return imported(source, dt, reset)[0]


@torch.no_grad()
def imported(source: Any, dt: Any = None, reset: Any = "hard", prefix: str = "") -> tuple[Network, dict[str, Any]]:
    """The network, and its layers by the names of their nodes. Errors put ``prefix`` before an argument's name."""
    check_choice(f"{prefix}reset", reset, ("hard", "soft"))
    where = Path(source).expanduser() if isinstance(source, str | os.PathLike) else "The graph"
    if isinstance(where, Path) and not where.is_file():
        raise InputError(f"{where} is no file: give the path of a .nir file.")
    with _reading(f"{where} is damaged, or is no NIR graph", " Copy it again, or write it anew with nir.write."):
        fields = source.to_dict() if hasattr(source, "to_dict") else _read(where if isinstance(where, Path) else source)
        metadata = fields["metadata"] if isinstance(fields.get("metadata"), Mapping) else {}
        dt = float(metadata["dt"]) if dt is None and "dt" in metadata else dt
    if dt is None:
        raise InputError(f"{where} has no time step. Give {prefix}dt in seconds: 1e-4 from snnTorch, 1 from Sinabs.")
    check_positive(f"{prefix}dt", dt)
    with _reading(f"{where} cannot be imported"):
        graph = _on_sequences(_layers(*_flattened(fields, ""), dt, reset))
        layers = {node.name: node.layer for node in graph}
        for node in graph:  # A module's name has no dot, and a # in it would count its calls.
            node.name = node.name.replace(".", "_").replace("#", "_")
        model = assemble(graph, _STEPS, torch.empty(0), _paths).eval()
        model.dt = float(dt)
        _describe(model, metadata, *graph[-1].shape)
    return model, layers


@contextmanager
def _reading(subject: str, cure: str = "") -> Iterator[None]:
    """A damaged graph makes h5py, NumPy and PyTorch fail in many ways."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f'A NIR graph needs {error.name}. In the clone, run: pip install -e ".[nir]"') from None
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0][:400]
        raise InputError(f"{subject}: {reason.removesuffix('.')}.{cure}") from None


def _read(file: Any) -> Fields:
    """Not by ``nir.read``, which refuses a nested graph whose recorded shapes are wrong, as other tools' often are."""
    import h5py

    def contents(group: Any, name: str) -> Any:
        linked = isinstance(group.get(name, getlink=True), h5py.SoftLink | h5py.ExternalLink)
        if linked or h5py.h5o.get_info((item := group[name]).id).rc > 1:  # One may lead to any file, or in a circle.
            raise InputError(f"its {name} is a link")
        if isinstance(item, h5py.Group):
            return {key: contents(item, key) for key in item}
        if item.external or item.nbytes > _MOST_COMPRESSION * item.id.get_storage_size():
            raise InputError(f"the values of {item.name} are not in the file")
        return (item.asstr() if h5py.check_string_dtype(item.dtype) else item)[()]

    with h5py.File(file, "r") as opened:
        return contents(opened, "node")


def _flattened(graph: Fields, prefix: str) -> tuple[dict[str, Fields], list[tuple[str, str]]]:
    """The nodes and edges, with those of nested graphs. These keep their inputs and outputs, as ``Port``."""
    nodes, edges, ports = dict[str, Fields](), list[tuple[str, str]](), {}
    for name, node in graph["nodes"].items():
        if node["type"] == "NIRGraph":
            inner, links = _flattened(node, f"{prefix}{name}.")
            nodes, edges, ports[name] = nodes | inner, edges + links, node["nodes"]
        else:
            nodes[prefix + name] = {"type": "Port"} if prefix and node["type"] in ("Input", "Output") else node

    named = {prefix + name for edge in graph["edges"] for name in edge if name not in ports}
    missing, idle = named - nodes.keys(), {prefix + name for name in graph["nodes"] if name not in ports} - named
    if prefix and len(missing) == len(idle) == 1:  # A graph of the NIR paper has a node under its parent's name.
        nodes[missing.pop()] = nodes.pop(idle.pop())

    def end(name: str, kind: str) -> str:
        path = f"{prefix}{name}.{_only(ports[name], kind)}" if name in ports else prefix + name
        if path not in nodes:
            raise InputError(f"an edge names {path}, which is none of its nodes")
        return path

    return nodes, edges + [(end(source, "Output"), end(target, "Input")) for source, target in graph["edges"]]


def _only(nodes: Mapping[str, Fields], kind: str) -> str:
    if len(found := [name for name, node in nodes.items() if node["type"] == kind]) != 1:
        raise InputError(f"it has {len(found)} {kind} nodes where a network has one. Export it with one")
    return found[0]


def _ordered(nodes: dict[str, Fields], edges: list[tuple[str, str]]) -> dict[str, list[tuple[str, bool]]]:
    """For each node that the output needs, in the order of a step: its sources, and whether each closes a cycle."""
    import networkx as nx

    def origins(name: str) -> list[str]:
        return [o for a, b in edges if b == name for o in origins(a)] if nodes[name]["type"] == "Port" else [name]

    first, last = _only(nodes, "Input"), _only(nodes, "Output")
    links = [(end, to) for source, to in edges if nodes[to]["type"] != "Port" for end in origins(source)]
    if any(to == first or source == last for source, to in links):
        raise InputError("an edge leads into its input, or out of its output")
    paths = nx.DiGraph(links)
    paths.add_nodes_from([first, last])
    paths = paths.subgraph({first, last, *nx.ancestors(paths, last)}).copy()
    depth, looping = nx.single_source_shortest_path_length(paths, first), set[str]()
    if strays := sorted(paths.nodes - depth.keys()):
        raise InputError(f"no path leads from its input to {strays[0]}")
    # A cycle closes at its node that is nearest to the input, so no name or order matters.
    while cycles := [part for part in nx.strongly_connected_components(paths) if paths.subgraph(part).edges]:
        for part in cycles:
            nearest, looping = min(map(depth.get, part)), looping | part
            paths.remove_edges_from(late := [edge for edge in paths.subgraph(part).edges if depth[edge[1]] == nearest])
            if len({to for source, to in links if to in part and source not in part}) > 1:
                _log.warning("A cycle with several entries can close at any. Here %s carry the step before.", late)
    order = nx.lexicographical_topological_sort(paths, lambda name: name not in looping)
    return {name: [(end, not paths.has_edge(end, to)) for end, to in links if to == name] for name in order}


def _layers(nodes: dict[str, Fields], edges: list[tuple[str, str]], dt: float, reset: str) -> Graph:
    """In float64, with each neuron's gain in the weights before it."""
    (first, _), *rest = _ordered(nodes, edges).items()
    graph = [Node(first, nn.Identity(), tuple(map(int, np.atleast_1d(nodes[first]["shape"]))))]
    if min(graph[0].shape) < 1 or math.prod(graph[0].shape) > _MOST_INPUTS:
        raise InputError(f"its input has the shape {list(graph[0].shape)}")
    outputs, closing = {first: graph[0]}, {}
    for name, sources in rest:
        inputs = [outputs[source] for source, is_late in sources if not is_late]
        shape = inputs[0].shape
        for source in (source for source, is_late in sources if is_late):
            inputs.append(late := Node(f"{name}_late", Late(shape), shape))
            graph.append(late)
            closing[late] = source
        if len(inputs) > 1:
            graph.append(Node(f"{name}_sum", Merge(axis=2), shape, inputs))
            inputs = graph[-1:]
        with _reading(f"its node {name} ({nodes[name]['type']}), which gets {list(shape)}"):
            for suffix, layer in _of_node(nodes[name], shape, dt, reset).items():
                shape = shape if has_state(layer) else layer(torch.zeros(1, *shape, dtype=torch.float64)).shape[1:]
                graph.append(Node(name + suffix, layer, tuple(shape), inputs))
                inputs = graph[-1:]
        outputs[name] = inputs[0]
    for late, source in closing.items():
        late.inputs = [outputs[source]]
    for node, term in ((total, each) for total in graph if is_sum(total) for each in total.inputs):
        if term.shape != node.shape:
            raise InputError(f"the edges of {node.name} have the shapes {list(node.shape)} and {list(term.shape)}")
    fold_over_sums(graph)
    return graph


def _tensor(node: Fields, key: str, shape: tuple[int, ...] = ()) -> Tensor:
    """With a ``shape``, a value for each neuron."""
    values = torch.from_numpy(np.array(node[key], np.float64))
    if not values.float().isfinite().all():
        raise InputError(f"its {key} holds NaN or infinity")
    if shape and values.squeeze().shape not in ((), (math.prod(shape),), tuple(n for n in shape if n > 1)):
        raise InputError(f"its {key} has the shape {list(values.shape)}")
    return values.flatten().expand(math.prod(shape)).reshape(shape) if shape else values


def _of_node(node: Fields, shape: tuple[int, ...], dt: float, reset: str) -> dict[str, nn.Module]:
    """Its layers, by what they add to its name."""
    layer: nn.Module
    kind, bias = node["type"], None if node.get("bias") is None else _tensor(node, "bias")
    if kind in _NEURONS:
        return _neuron(node, shape, dt, reset)
    if kind in ("Linear", "Affine") and (len(shape), np.ndim(node["weight"])) != (1, 2):  # on the last axis
        layer = with_constant("torch.einsum", _tensor(node, "weight"), "...i,...oi->...o", kind="parameter")
        return {"": layer} | ({} if bias is None else {"_bias": with_constant("torch.add", bias, kind="parameter")})
    if kind in ("Linear", "Affine", "Conv1d", "Conv2d"):
        weight = _tensor(node, "weight")
        geometry = {key: plain(node[key]) for key in ("stride", "padding", "dilation", "groups") if key in node}
        layer = synapse(weight, None if bias is None else _tensor(node, "bias", weight.shape[:1]), **geometry)
    elif kind in ("SumPool2d", "AvgPool2d"):
        sizes = (plain(plain(node[key])) for key in ("kernel_size", "stride", "padding"))
        layer = nn.AvgPool2d(*sizes, divisor_override=1 if kind == "SumPool2d" else None)  # type: ignore[misc]
    elif kind == "Flatten":  # NIR counts the axes without the batch.
        layer = nn.Flatten(*(int(node[key]) + (int(node[key]) >= 0) for key in ("start_dim", "end_dim")))
    elif kind == "Scale":
        layer = scaling(_tensor(node, "scale", shape))
    elif kind == "Delay":
        steps = (_tensor(node, "delay", shape) / dt).round()
        if steps.min() < 0:
            raise InputError("its delay is negative")
        check_total(f"at dt={dt:g} its delay has", steps.max().item(), "steps", SIZES["model.max_delay"])
        layer = Delay(shape, int(steps.max()))
        layer.steps.copy_(steps)
    elif kind == "Output":
        layer = Merge(axis=2)  # It keeps the output last, behind any cycle.
    else:
        raise InputError("snn knows no node of this type")
    return {"": layer}


def _neuron(node: Fields, shape: tuple[int, ...], dt: float, reset: str) -> dict[str, nn.Module]:
    """Each kind is a ``GeneralLIF`` after a gain. A threshold alone is one that keeps nothing."""
    if (kind := node["type"]) == "Threshold":
        node, kind, reset = {"tau": dt, "r": 1, "v_leak": 0, "v_threshold": node["threshold"]}, "LIF", "hard"
    node, fires = {"w_in": 1, "v_reset": 0} | node, kind.endswith("F")

    def share(key: str) -> Tensor:
        if ((tau := _tensor(node, key, shape)) < dt * (1 - 1e-6)).any():
            raise InputError(f"its {key} is {tau.min():g} s, but a step has dt={dt:g}. Give the dt of its export")
        return (dt / tau).clamp_max(1)

    gain, zeros = _tensor(node, "r", shape), torch.zeros(shape, dtype=torch.float64)
    values = {"leak": zeros + 1, "threshold": _tensor(node, "v_threshold", shape) if fires else zeros + 1}
    if "L" in kind:
        rate = share("tau_mem" if "Cuba" in kind else "tau")
        gain, values = gain * rate, values | {"leak": 1 - rate, "drift": rate * _tensor(node, "v_leak", shape)}
    if "Cuba" in kind:
        gain, values["synaptic_leak"] = gain * share("tau_syn") * _tensor(node, "w_in", shape), 1 - share("tau_syn")
    if fires and reset == "hard":
        values["v_reset"] = _tensor(node, "v_reset", shape)
    alike = all(by_channel(each) is not None for each in values.values())
    values = {key: each.float().reshape(shape[0] if alike else each.numel(), -1)[:, 0] for key, each in values.items()}
    options: Any = _options(values["threshold"], values["leak"]) | {"reset": reset, "fires": fires}
    layer = (GeneralLIF if alike else PixelLIF)(len(values["leak"]), **options)
    layer.load_state_dict({key: _reduced(each) if key in options else each for key, each in values.items()}, False)
    return {"_gain": scaling(gain if "L" in kind else gain * dt), "": layer}


def _reduced(values: Tensor) -> Tensor:
    """One number, if all are the same."""
    return values.flatten()[0] if len(values.unique()) == 1 else values


def _options(threshold: Tensor, leak: Tensor) -> dict[str, Any]:
    """For neurons that take these values unchanged, and that pass on a gradient as converted ones do."""
    side, leak = float((threshold > 0).all()) - float((threshold < 0).all()), _reduced(leak)
    channels = len(threshold) if _reduced(threshold).dim() else None
    fixed = {"min_threshold": 1e-30, "learn_threshold": False, "detach_reset": False, "surrogate": SURROGATE}
    return {"threshold": side, "leak": leak if leak.dim() else leak.item(), "channels": channels, **fixed}


def _plainest(layer: Any) -> nn.Module:
    """A usual layer in place of a ``GeneralLIF``, if one computes the same."""
    synaptic = _reduced(layer.synaptic_leak)
    if isinstance(layer, PixelLIF) or synaptic.dim() or any(getattr(layer, key).any() for key in layer.VALUES[1:]):
        return layer
    if not layer.fires:
        return layer if synaptic or layer.leak.dim() else LeakyIntegrator(layer.leak.item())
    options = _options(layer.threshold, layer.leak) | {"reset": layer.reset}
    leaks: Any = {"leak": options.pop("leak")} | ({"synaptic_leak": synaptic.item()} if synaptic else {})
    usual = (CubaLIF if synaptic else LIF)(**options, **leaks) if synaptic or (layer.leak < 1).any() else IF(**options)
    usual.threshold.copy_(layer.threshold)
    return usual


def _on_sequences(graph: Graph) -> Graph:
    """With layers that take sequences, and with a ``Recurrent`` for a cycle of one neuron layer and one synapse."""
    feedback: dict[Node, Any] = {}
    for node in graph:
        if isinstance(node.layer, PlainSynapse) and node.layer.bias is not None and not node.layer.bias.any():
            node.layer.bias = None  # Folding gives each a bias.
    for late in [node for node in graph if isinstance(node.layer, Late)]:
        (back,), (total,) = late.inputs, users(graph, late)
        layer, neuron = back.layer, back.inputs[0]
        direct = neuron.inputs == [total] and users(graph, total) == [neuron] and users(graph, back) == [late]
        if direct and isinstance(layer, PlainSynapse) and type(neuron.layer) is GeneralLIF and neuron not in feedback:
            neuron.layer.get_buffer("late_bias").copy_(bias_of(layer))  # At first the edge carries no bias either.
            layer.bias, feedback[neuron] = None, layer
            graph = [node for node in graph if node not in (late, back)]
            total.inputs.remove(late)
            if len(total.inputs) == 1:
                bypass(graph, total)
    for node in graph[1:]:
        if isinstance(node.layer, GeneralLIF) and (node.layer.fires or node not in feedback):
            node.layer = _plainest(node.layer)
        elif not (has_state(node.layer) or isinstance(node.layer, Merge)):
            node.layer = OverTime(node.layer)
        if node in feedback:
            node.layer = Recurrent(node.layer, node.shape[0], feedback[node])
    return graph[:-1] if graph[-1].inputs == graph[1:][-2:-1] else graph


def _paths(layers: dict[str, nn.Module], sources: list[list[int]]) -> Paths:
    return (Loop if any(isinstance(layer, Late) for layer in layers.values()) else Paths)(layers, sources)


def _describe(model: Network, metadata: Mapping[str, Any], outputs: int, *size: int) -> None:
    """Our own exports say what the network takes and gives. Any other takes sequences as they are."""
    model.classes, model.preprocess = tuple(map(str, range(outputs))), Preprocess.unchanged(model.input_shape)
    model.spec = model.spec.replace(outputs=outputs, sequence=True, unknown=("classes", "timesteps"))
    if "snn_version" in metadata:
        told = {key: json.loads(metadata.get(key, "null")) for key in _TOLD}
        kind: Any = told["task"] if told["task"] in ("multilabel", "segmentation", "own") else ""
        units, size = outputs * (told["task"] == "regression"), size * (kind == "segmentation")  # The graph has units.
        model.timesteps, model.sequence = told["timesteps"], told["input"] == "sequence"
        model.targets = Targets(bool(told["each_step"]), (0.0,) * units, (1.0,) * units, size, kind=kind)
        if told["classes"] is not None:
            model.classes = tuple(told["classes"])
        if told["preprocess"] is not None:
            model.preprocess = Preprocess(**{key: plain(value) for key, value in told["preprocess"].items()})
