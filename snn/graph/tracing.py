"""From a model to its graph.

Our own containers are walked. Ordinary PyTorch code is recorded, from the calls that it makes on one batch. That
follows whatever Python does: functions, in-place operations, a module that is used twice, sizes that are computed on
the way, and weights that a parametrisation or a pruning mask makes.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from snn.activations import QCFS
from snn.errors import InputError
from snn.graph.calls import OPERATORS, Follower, Place, Role, follow, name_of, role_of
from snn.graph.nodes import Call, ChannelAffine, Graph, Merge, Node, Unknown, leading_to, plain, synapse
from snn.layers.introspection import evaluating
from snn.layers.norms import Norm
from snn.layers.over_time import OverTime
from snn.models import Network
from snn.models.container import Residual, Sequential
from snn.neurons.base import Neuron
from snn.private import members, tree_leaves

Layers = list[nn.Module] | None


def trace(model: nn.Module, x: Tensor, *, opens: bool = True) -> Graph:
    """The graph of ``model`` in eval mode, on the batch ``x``. The model stays as it is.

    Of a ``Network`` it is that of one step, behind the encoder. A neuron layer's norm is a node of its own, before it.

    Args:
        opens: Whether to look into a network's residual blocks, and into the layers inside ``OverTime``. If not, each
            is one node, and the graph is a chain of the model's own modules.
    """
    graph = [Node("input", nn.Identity(), tuple(x.shape[1:]))]
    with evaluating(model):
        if isinstance(model, Network):
            layers = [(name, getattr(model, name)) for name in model._layer_names]
            _, output = _Walk(graph, model.timesteps, opens).chain(layers, x, graph[0], by_step=False)
        else:
            _, output = record(model, "", x, graph[0], graph)
    return leading_to(graph, output)


class _Walk:
    """Through our own containers, whose layers take sequences unless they come ``by_step``, inside ``OverTime``."""

    def __init__(self, graph: Graph, timesteps: int, opens: bool) -> None:
        self.graph, self.timesteps, self.opens = graph, timesteps, opens

    def chain(
        self, layers: Iterable[tuple[str, nn.Module]], x: Tensor, node: Node, by_step: bool
    ) -> tuple[Tensor, Node]:
        for name, layer in layers:
            x, node = self.layer(name, layer, x, node, by_step)
        return x, node

    def layer(self, name: str, layer: nn.Module, x: Tensor, node: Node, by_step: bool) -> tuple[Tensor, Node]:
        if type(layer) is OverTime and len(layer) == 1:
            return self.layer(name, layer[0], x, node, by_step=True)
        if type(layer) in (OverTime, Sequential, nn.Sequential):
            children = [
                (f"{name}_{key}", child) for key, child in members(layer).items() if isinstance(child, nn.Module)
            ]
            return self.chain(children, x, node, by_step or type(layer) is OverTime)
        if type(layer) is Residual and self.opens:
            y, branch = self.layer(f"{name}_branch", layer.branch, x, node, by_step)
            _, shortcut = self.layer(f"{name}_shortcut", layer.shortcut, x, node, by_step)
            return self.add(name, Merge(), y, branch, shortcut)
        if self.opens and (by_step or type(layer) is nn.Linear):
            return record(layer, name, x, node, self.graph)
        if isinstance(layer, Neuron) and layer.norm is not None and type(layer.norm) is not Norm:
            _, node = self.add(f"{name}_norm", layer.norm, x, node)
            node.is_norm = True
        if not isinstance(layer, Neuron | Norm):  # Only a call tells its shape.
            x = layer(x) if by_step else layer(x.expand(self.timesteps, *x.shape).contiguous())[0]
        return self.add(name, layer, x, node)

    def add(self, name: str, layer: nn.Module, y: Tensor, *inputs: Node) -> tuple[Tensor, Node]:
        self.graph.append(Node(name, layer, tuple(y.shape[1:]), list(inputs), isinstance(layer, Norm)))
        return y, self.graph[-1]


_ALIASES = {"axis": "dim", "keepdims": "keepdim"}
"""NumPy's keywords, which PyTorch takes too."""


def record(module: nn.Module, name: str, x: Tensor, source: Node, graph: Graph) -> tuple[Tensor, Node]:
    """Call ``module`` on ``x``, the output of ``source``, and add what it does to ``graph``."""
    recorder, x = _Recorder(graph, len(x), Place(name, module)), x.clone()  # It may work in place.
    recorder.nodes[id(x)] = x, source
    with ExitStack() as hooks:
        for path, part in module.named_modules(prefix=name):
            if isinstance(part, torch.jit.ScriptModule):
                raise InputError(f"{path or 'The model'} is TorchScript, whose calls are hidden. Give the nn.Module.")
            hooks.enter_context(follow(path, part, lambda _: recorder, prepend=True))
        with recorder:
            y = module(x)
    if id(y) not in recorder.nodes:
        found = "a tensor that no call makes of its input" if isinstance(y, Tensor) else f"a {type(y).__name__}"
        raise InputError(f"{name or 'The model'} returns {found}. Have it return its outputs as one tensor.")
    if y.dim() < 2:
        raise InputError(f"{name or 'The model'} returns no axis of outputs. Have it return [B, 1] in place of [B].")
    return y, recorder.nodes[id(y)][1]


class _Recorder(Follower):
    def __init__(self, graph: Graph, batch: int, outermost: Place) -> None:
        super().__init__(outermost)  # It stays, for the calls in that module's hooks.
        self.graph, self.batch = graph, batch
        self.nodes: dict[int, tuple[Tensor, Node]] = {}
        """By id, what depends on the input. The tensors are kept, so that no id is used again."""

    def leave(self, output: Any) -> None:
        _, module, inputs = self.places[-1]
        if type(module) is QCFS and (x := self.nodes.get(id(inputs[0]))):
            self._add("qcfs", [module], [x[1]], output)  # The nodes of its own calls are left unused.
        super().leave(output)

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sources = [self.nodes[id(tensor)][1] for tensor in tensors if id(tensor) in self.nodes]
        if not sources:
            return result
        name = name_of(func)
        outputs = [leaf for leaf in tree_leaves(args[0] if name == "setitem" else result) if isinstance(leaf, Tensor)]
        if not outputs and role_of(func) is Role.READ:
            raise InputError(
                f"Cannot convert {self._spell(name)}: it takes values out of a tensor, so the model may compute "
                "something else for each input."
            )
        layers = self._read(name, result, args, kwargs, tensors) if isinstance(result, Tensor) else None
        if layers is None:
            layers = [Unknown(name, self._spell(name) + " with those arguments" * (name in READERS | MERGERS))]
        for y in outputs:
            self._add(name, layers, sources, y)
        return result

    def _read(self, name: str, y: Tensor, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Layers:
        varies = [id(tensor) in self.nodes for tensor in tensors]
        if name in ("add", "mul") and varies == [False, True]:
            args, varies = args[::-1], varies[::-1]
        reader = READERS.get(name) if varies[0] and not any(varies[1:]) else None
        reader = reader or (MERGERS.get(name) if all(varies) else None)
        if reader is None or y.dim() < 2 or len(y) != self.batch:
            return None
        kwargs = {_ALIASES.get(key, key): value for key, value in kwargs.items()}
        try:
            signature(reader).bind(y, *args, **kwargs)
        except TypeError:  # An argument that changes what it does.
            return None
        return reader(y, *args, **kwargs)

    def _add(self, function: str, layers: list[nn.Module], sources: list[Node], y: Tensor) -> None:
        path, module, _ = self.places[-1]
        leaf = path and all(name == "parametrizations" for name, _ in module.named_children())
        name = (path if leaf else f"{path}.{function}").strip(".").replace(".", "_")
        for layer in layers:
            self.graph.append(Node(name, layer, tuple(y.shape[1:]), sources))
            sources = self.graph[-1:]
        if len(layers) == 2:  # A global pool, and the flattening of its result.
            pool = self.graph[-2]
            pool.shape += (1,) * (len(pool.inputs[0].shape) - 1)
        self.nodes[id(y)] = y, sources[0]

    def _spell(self, function: str) -> str:
        path, module, _ = self.places[-1]
        return f"{function} in {path} ({type(module).__name__})" if path else f"{function} in {type(module).__name__}"


def _convolution(
    y: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Layers:
    return [synapse(weight, bias, stride, padding, dilation, groups)] if input.dim() == weight.dim() else None


def _linear(y: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Layers:
    return [synapse(weight, bias)] if input.dim() == weight.dim() == 2 else None


def _batch_norm(
    y: Tensor,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Layers:
    if training or running_mean is None or running_var is None:
        return None
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    return [ChannelAffine.of(scale, (0 if bias is None else bias) - running_mean * scale)]


def _clamp(y: Tensor, input: Tensor, min: Any = None, max: Any = None) -> Layers:
    if isinstance(min, Tensor) or isinstance(max, Tensor) or min != 0:
        return None
    return [nn.ReLU() if max is None else nn.Hardtanh(0, max)]


def _hardtanh(y: Tensor, input: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Layers:
    return _clamp(y, input, min_val, max_val)


def _pool(kind: Any, y: Tensor, input: Tensor, *arguments: Any, **keywords: Any) -> Layers:
    if "MaxPool" in kind.__name__ and arguments[4:]:  # The function and the module have it at different positions.
        arguments, keywords = arguments[:4], keywords | {"ceil_mode": arguments[4]}
    if input.dim() != int(kind.__name__[-2]) + 2:
        return None
    return [kind(*plain(arguments), **{key: plain(value) for key, value in keywords.items()})]


def _reshape(y: Tensor, input: Tensor, *arguments: Any, **keywords: Any) -> Layers:
    if y.shape == input.shape:
        return []
    return [nn.Flatten() if y.dim() == 2 else Call("reshape", (-1, *y.shape[1:]))]


def _reduce(name: str, y: Tensor, input: Tensor, dim: Any = (), keepdim: bool = False) -> Layers:
    axes = sorted(axis % input.dim() for axis in ([dim] if isinstance(dim, int) else dim or [0]))
    if name != "sum" and input.dim() in (3, 4) and axes == [*range(2, input.dim())]:
        pool = getattr(nn, f"Adaptive{'Avg' if name == 'mean' else 'Max'}Pool{len(axes)}d")(1)
        return [pool] if keepdim else [pool, nn.Flatten()]
    return None if name == "amax" or 0 in axes else [Call(name, plain(axes), keepdim)]


def _pad(y: Tensor, input: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> Layers:
    return None if value else [Call("pad", plain(pad), mode)]


def _index(y: Tensor, input: Tensor, index: Any) -> Layers:
    parts = index if isinstance(index, tuple) else (index,)
    basic = all(part is None or part is ... or isinstance(part, int | slice) for part in parts)
    return [Call("index", *plain(parts))] if basic and parts[0] in (slice(None), ...) else None


def _arithmetic(function: Callable[[Any, Any], Any], y: Tensor, input: Tensor, other: Any) -> Layers:
    """``function`` of the input and a constant, which may have a value for each channel."""
    constant = torch.as_tensor(other, dtype=y.dtype, device=y.device)
    sizes = (1,) * (y.dim() - constant.dim()) + tuple(constant.shape)
    if input.shape != y.shape or constant.numel() != sizes[1]:
        return None
    scale, shift = function(torch.ones(y.shape[1], dtype=y.dtype, device=y.device), constant.flatten())
    return [ChannelAffine.of(scale, shift)]


def _unchanged(y: Tensor, input: Tensor, *arguments: Any, **keywords: Any) -> Layers:
    return [] if y.dtype == input.dtype else None


def _dropout(y: Tensor, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Layers:
    return None if training and p else []


def _softmax(y: Tensor, input: Tensor, dim: int | None = None, *arguments: Any, **keywords: Any) -> Layers:
    return [nn.Softmax(1)] if y.dim() == 2 and dim in (None, 1, -1) else None


READERS: dict[str, Callable[..., Layers]] = {
    "conv1d": _convolution,
    "conv2d": _convolution,
    "linear": _linear,
    "matmul": lambda y, input, other: _linear(y, input, other.t()) if other.dim() == 2 else None,
    "batch_norm": _batch_norm,
    "relu": lambda y, input, inplace=False: [nn.ReLU()],
    "relu6": lambda y, input, inplace=False: [nn.Hardtanh(0, 6)],
    "hardtanh": _hardtanh,
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **{
        f"{function}_pool{axes}d": partial(_pool, getattr(nn, f"{function.title().replace('_', '')}Pool{axes}d"))
        for function in ("avg", "max", "adaptive_avg", "adaptive_max")
        for axes in (1, 2)
    },
    **dict.fromkeys(OPERATORS[Role.RESHAPE], _reshape),
    **{name: partial(_reduce, name) for name in ("mean", "sum", "amax")},
    "pad": _pad,
    "getitem": _index,
    "permute": lambda y, input, *dims: [Call("permute", *plain(dims))],
    "transpose": lambda y, input, dim0, dim1: [Call("transpose", plain(dim0), plain(dim1))],
    "add": partial(_arithmetic, lambda one, c: (one, one * c)),
    "sub": partial(_arithmetic, lambda one, c: (one, -one * c)),
    "mul": partial(_arithmetic, lambda one, c: (one * c, 0 * one)),
    "div": partial(_arithmetic, lambda one, c: (one / c, 0 * one)),
    **dict.fromkeys((*OPERATORS[Role.COPY], "to", "type_as"), _unchanged),
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "alpha_dropout"), _dropout),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
}
"""For calls in which only the first argument depends on the model's input. Names have no underscores at their ends."""


def _add(y: Tensor, input: Tensor, other: Tensor) -> Layers:
    return [Merge()] if input.shape == other.shape else None


def _cat(y: Tensor, tensors: Any, dim: int = 0) -> Layers:
    return [Merge(side_by_side=True)] if dim % y.dim() == 1 else None


MERGERS: dict[str, Callable[..., Layers]] = {"add": _add, "cat": _cat, "concat": _cat, "concatenate": _cat}
"""For calls in which all tensors do."""
