"""From a model to its graph.

Our own containers are walked. Ordinary PyTorch code is recorded, from the calls that it makes on one batch. That
follows whatever Python does: functions, in-place operations, a module that is used twice, sizes that are computed on
the way, and weights that a parametrisation or a pruning mask makes. A call that folding or conversion must know
becomes a layer of its own kind, and any other a ``Call``, if it is linear.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.utils.weak import WeakIdKeyDictionary

from snn.activations import QCFS
from snn.errors import InputError
from snn.graph.calls import OPERATORS, Follower, Place, Role, follow, name_of, role_of, tensors_in
from snn.graph.linear import is_merged, linear_layer, reshaping, sample_shape
from snn.graph.nodes import ChannelAffine, Graph, Merge, Node, Paths, Unknown, leading_to, plain, synapse, transposed
from snn.layers.encoders import DirectEncoder
from snn.layers.introspection import Observer, evaluating, has_hooks, written_in
from snn.layers.norms import Norm
from snn.layers.over_time import OverTime
from snn.layers.state import Stateful
from snn.models import Network
from snn.models.container import Residual, Sequential
from snn.neurons.base import Neuron
from snn.neurons.competitive import Competitive
from snn.private import members, tree_map_only

Layers = list[nn.Module] | None
_ALIASES = {"axis": "dim", "keepdims": "keepdim"}  # NumPy's keywords, which PyTorch takes too.
_FILLING = {name for value in ("zeros", "ones", "full", "empty") for name in (f"{value}_like", f"new_{value}")}


def trace(model: nn.Module, x: Tensor, *, opens: bool = True) -> Graph:
    """The graph of ``model`` in eval mode, on the batch ``x``. The model stays as it is.

    Of a ``Network`` it is that of one step, behind the encoder. A neuron layer's norm is a node of its own, before it.

    Args:
        opens: Whether to look into a network's residual blocks, and into the layers inside ``OverTime``. If not, each
            is one node, and the graph is a chain of the model's own modules.
    """
    if any(isinstance(layer, Competitive) for layer in model.modules()):
        raise InputError("A Competitive layer has no form in NIR, C, integers or a conversion. Export as onnx or pt2.")
    graph = [Node("input", nn.Identity(), tuple(x.shape[1:]))]

    def add(name: str, layer: nn.Module, shape: tuple[int, ...], *inputs: Node, is_norm: bool = False) -> Node:
        graph.append(Node(name, layer, tuple(shape), list(inputs), is_norm or isinstance(layer, Norm)))
        return graph[-1]

    def walk(name: str, layer: nn.Module, node: Node, by_step: bool) -> Node:
        """Add a layer that follows ``node``. It takes sequences unless it runs ``by_step``, inside ``OverTime``."""
        if type(layer) is OverTime and len(layer) == 1:
            return walk(name, layer[0], node, by_step=True)
        if type(layer) in (OverTime, Sequential, nn.Sequential):
            for key, child in members(layer).items():
                if isinstance(child, nn.Module):
                    node = walk(f"{name}_{key}", child, node, by_step or type(layer) is OverTime)
            return node
        if type(layer) is Residual and opens:
            branch = walk(f"{name}_branch", layer.branch, node, by_step)
            return add(name, Merge(), branch.shape, branch, walk(f"{name}_shortcut", layer.shortcut, node, by_step))
        if type(layer) is Paths and opens:
            found = [node]
            for (key, child), sources in zip(layer.named_children(), layer.sources, strict=True):
                inputs = [found[source] for source in sources]
                if isinstance(child, Merge):
                    merge = getattr(child, "layer", Merge(child.side_by_side))
                    y = merge(*(x.new_zeros(len(x), *each.shape) for each in inputs))
                    found.append(add(f"{name}_{key}", merge, y.shape[1:], *inputs))
                else:
                    found.append(walk(f"{name}_{key}", child, inputs[0], by_step))
            return found[-1]
        y = x.new_zeros(len(x), *node.shape)
        if not by_step and isinstance(layer, nn.Softmax | nn.LogSoftmax) and (layer.dim or 0) > 1:
            layer, by_step = type(layer)(layer.dim - 1), True  # type: ignore[operator]
        if opens and not by_step and type(layer) is nn.Flatten and layer.start_dim not in (0, 1):
            layer, by_step = nn.Flatten(*(axis - (axis > 0) for axis in (layer.start_dim, layer.end_dim))), True
        if opens and (by_step or isinstance(layer, nn.Linear | nn.Dropout)):
            return _record(layer, name, y, node, graph)
        if isinstance(layer, Neuron) and layer.norm is not None and type(layer.norm) is not Norm:
            node = add(f"{name}_norm", layer.norm, node.shape, node, is_norm=True)
        if not isinstance(layer, Neuron | Norm):  # Only a call tells its shape.
            y = layer(y) if by_step else layer(y.new_zeros(model.timesteps, *y.shape))[0]  # type: ignore[call-overload]
        return add(name, layer, y.shape[1:], node)

    with evaluating(model):
        if not isinstance(model, Network):
            return leading_to(graph, _record(model, "", x.clone(), graph[0], graph))  # It may work in place.
        output = graph[0]
        for name in model._layer_names:
            output = walk(name, getattr(model, name), output, by_step=False)
    return leading_to(graph, output)


def untraced(model: Network) -> str | None:
    """The name of a layer whose hook or own ``forward`` the graph leaves out, since it knows that one by its class."""
    for name, layer in model.named_modules():
        ours = isinstance(layer, Stateful | OverTime | DirectEncoder)
        by_class = ours or type(layer) in (nn.Sequential, nn.Identity, nn.Flatten)
        hooked = by_class and has_hooks(layer, (Observer, BasePruningMethod))
        if hooked or (ours and not written_in(type(layer).forward, "snn.")):
            return name or "The model"
    return None


def _record(module: nn.Module, name: str, x: Tensor, source: Node, graph: Graph) -> Node:
    """Call ``module`` on ``x``, the output of ``source``, and add what it does to ``graph``."""
    recorder = _Recorder(graph, len(x), Place(name, module))
    recorder.nodes[x] = source
    with ExitStack() as hooks:
        for path, part in module.named_modules(prefix=name):
            if isinstance(part, torch.jit.ScriptModule):
                raise InputError(f"{path or 'The model'} is TorchScript, whose calls are hidden. Give the nn.Module.")
            hooks.enter_context(follow(path, part, lambda _: recorder, prepend=True))
        with recorder:
            y = module(x)
    if y not in recorder.nodes:
        found = "a tensor that no call makes of its input" if isinstance(y, Tensor) else f"a {type(y).__name__}"
        raise InputError(f"{name or 'The model'} returns {found}. Have it return its outputs as one tensor.")
    if y.dim() < 2:
        raise InputError(f"{name or 'The model'} returns no axis of outputs. Have it return [B, 1] in place of [B].")
    return recorder.nodes[y]


class _Recorder(Follower):
    def __init__(self, graph: Graph, batch: int, outermost: Place) -> None:
        super().__init__(outermost)  # It stays, for the calls in that module's hooks.
        self.graph, self.batch = graph, batch
        self.nodes = WeakIdKeyDictionary()  # For each tensor that depends on the input.

    def leave(self, output: Any) -> None:
        _, module, inputs = self.places[-1]
        if type(module) is QCFS and inputs[0] in self.nodes:
            self._add("qcfs", [module], [self.nodes[inputs[0]]], output)  # The nodes of its own calls are left unused.
        super().leave(output)

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name, role, given = name_of(func), role_of(func), args
        inputs = [x for x in tensors_in((args, kwargs)) if x in self.nodes]
        if not inputs or name in (*_FILLING, "new_tensor") or (role is Role.CONFORM and args[0] not in self.nodes):
            return func(*args, **kwargs)  # No value of the input is in the result.
        if func.__name__.endswith("_"):  # It may write into a constant.
            args = (tree_map_only(Tensor, lambda x: x if x in self.nodes else x.clone(), args[0]), *args[1:])
        result = func(*given, **kwargs)
        outputs = tensors_in(given[0] if name == "setitem" else result)
        if not outputs and role is Role.READ:
            raise InputError(
                f"Cannot convert {self._spell(name)}: it takes values out of a tensor, so the model may compute "
                "something else for each input."
            )
        inputs = inputs[:1] if role is Role.CONFORM and name in READERS else inputs
        sources = [self.nodes[x] for x in inputs]
        for number, y in enumerate(outputs):
            layers = self._read(name, y, args, kwargs, inputs) if y is result else None
            if layers is None:
                found = linear_layer(func, args, kwargs, inputs, y, number, self.batch)
                found = found or " with those arguments" * (name in READERS | MERGERS)
                caller = self.places[-1][1]
                layers = [Unknown(name, self._spell(name) + found, caller) if isinstance(found, str) else found]
            self._add(name, layers, sources, y)
        return result

    def _read(self, name: str, y: Tensor, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Layers:
        tensors = tensors_in((args, kwargs))
        if name in ("add", "mul") and len(tensors) == 2 and tensors[0] not in self.nodes:
            args, tensors = args[::-1], tensors[::-1]
        reader = READERS.get(name) if len(inputs) == 1 and tensors[0] is inputs[0] else None
        reader = reader or (MERGERS.get(name) if len(inputs) == len(tensors) else None)
        if reader is None or any(not x.dim() or len(x) % self.batch for x in (*inputs, y)):
            return None
        if any(is_merged(x, self.batch) for x in (*inputs, y)):
            if name not in _ON_ANY_AXES or not args:
                return None
            y, first = (x.reshape(self.batch, *sample_shape(x, self.batch)) for x in (y, args[0]))
            args = (first, *args[1:])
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
            self.graph.append(Node(name, layer, sample_shape(y, self.batch), sources))
            sources = self.graph[-1:]
        if len(layers) == 2:  # A global pool, and the flattening of its result.
            pool = self.graph[-2]
            pool.shape += (1,) * (len(pool.inputs[0].shape) - 1)
        self.nodes[y] = sources[0]

    def _spell(self, function: str) -> str:
        path, module, _ = self.places[-1]
        return f"{function} in {path} ({type(module).__name__})" if path else f"{function} in {type(module).__name__}"


def _synapse(make: Any, y: Tensor, input: Tensor, weight: Tensor, bias: Any = None, *rest: Any, **named: Any) -> Layers:
    return [make(weight, bias, *rest, **named)] if input.dim() == weight.dim() > 1 else None


def _batch_norm(
    y: Tensor, input: Tensor, mean: Any, var: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Layers:
    if training or mean is None or var is None:
        return None
    scale = (var + eps).rsqrt() * (1 if weight is None else weight)
    return [ChannelAffine.of(scale, (0 if bias is None else bias) - mean * scale)]


def _clamp(y: Tensor, input: Tensor, min: Any = None, max: Any = None) -> Layers:
    if isinstance(min, Tensor) or isinstance(max, Tensor) or min != 0:
        return None
    return [nn.ReLU() if max is None else nn.Hardtanh(0, max)]


def _pool(kind: Any, y: Tensor, input: Tensor, *arguments: Any, **keywords: Any) -> Layers:
    if "MaxPool" in kind.__name__ and arguments[4:]:  # The function and the module have it at different positions.
        arguments, keywords = arguments[:4], keywords | {"ceil_mode": arguments[4]}
    if input.dim() != int(kind.__name__[-2]) + 2:
        return None
    return [kind(*plain(arguments), **{key: plain(value) for key, value in keywords.items()})]


def _reshape(y: Tensor, input: Tensor, *arguments: Any, **keywords: Any) -> Layers:
    if y.shape == input.shape:
        return []
    return [nn.Flatten() if y.dim() == 2 else reshaping(y.shape[1:])]


def _reduce(name: str, y: Tensor, input: Tensor, dim: Any = (), keepdim: bool = False) -> Layers:
    axes = sorted(axis % input.dim() for axis in ([dim] if isinstance(dim, int) else dim or [0]))
    if input.dim() not in (3, 4, 5) or axes != [*range(2, input.dim())]:
        return None
    pool = getattr(nn, f"Adaptive{'Avg' if name == 'mean' else 'Max'}Pool{len(axes)}d")(1)
    return [pool] if keepdim else [pool, nn.Flatten()]


def _arithmetic(function: Callable[[Any, Any], Any], y: Tensor, input: Tensor, other: Any) -> Layers:
    """``function`` of the input and a constant, which may have a value for each channel."""
    constant = torch.as_tensor(other, dtype=y.dtype, device=y.device)
    sizes = (1,) * (y.dim() - constant.dim()) + tuple(constant.shape)
    if input.shape != y.shape or constant.numel() != sizes[1]:
        return None
    return [ChannelAffine.of(*function(y.new_ones(y.shape[1]), constant.flatten()))]


def _softmax(kind: Any, y: Tensor, input: Tensor, dim: int | None = None, *arguments: Any, **keywords: Any) -> Layers:
    axis = (1 if dim is None else dim) % y.dim()
    return [kind(axis - y.dim())] if axis else None


def _add(y: Tensor, input: Tensor, other: Tensor) -> Layers:
    return [Merge()] if input.shape == other.shape else None


def _cat(y: Tensor, tensors: Any, dim: int = 0) -> Layers:
    return [Merge(side_by_side=True)] if dim % y.dim() == 1 else None


_COPIES = (*OPERATORS[Role.COPY], "to", "type_as")
_RESHAPES = (*OPERATORS[Role.RESHAPE], "view_as", "reshape_as")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_ON_ANY_AXES: dict[str, Callable[..., Layers]] = {
    "relu": lambda y, input, inplace=False: [nn.ReLU()],
    "relu6": lambda y, input, inplace=False: [nn.Hardtanh(0, 6)],
    "hardtanh": lambda y, input, min_val=-1, max_val=1, inplace=False: _clamp(y, input, min_val, max_val),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(_COPIES, lambda y, input, *_, **__: [] if y.dtype == input.dtype else None),
    **dict.fromkeys(_DROPOUTS, lambda y, input, p=0.5, training=True, inplace=False: None if training and p else []),
    "sigmoid": lambda y, input: [nn.Sigmoid()],
    "log_sigmoid": lambda y, input: [nn.LogSigmoid()],
}
READERS: dict[str, Callable[..., Layers]] = {
    **_ON_ANY_AXES,
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d"), partial(_synapse, synapse)),
    **{f"conv_transpose{axes}d": partial(_synapse, transposed) for axes in (1, 2, 3)},
    "matmul": lambda y, input, other: _synapse(synapse, y, input, other.t()) if other.dim() == 2 else None,
    "batch_norm": _batch_norm,
    **{
        f"{function}_pool{axes}d": partial(_pool, getattr(nn, f"{function.title().replace('_', '')}Pool{axes}d"))
        for function in ("avg", "max", "adaptive_avg", "adaptive_max")
        for axes in (1, 2, 3)
    },
    **{name: partial(_reduce, name) for name in ("mean", "amax")},
    "add": partial(_arithmetic, lambda one, c: (one, one * c)),
    "sub": partial(_arithmetic, lambda one, c: (one, -one * c)),
    "mul": partial(_arithmetic, lambda one, c: (one * c, 0 * one)),
    "div": partial(_arithmetic, lambda one, c: (one / c, 0 * one)),
    "softmax": partial(_softmax, nn.Softmax),
    "log_softmax": partial(_softmax, nn.LogSoftmax),
}
"""For calls in which only the first argument depends on the model's input. Names have no underscores at their ends."""
MERGERS: dict[str, Callable[..., Layers]] = {"add": _add, "cat": _cat, "concat": _cat, "concatenate": _cat}
"""For calls in which all tensors do."""
