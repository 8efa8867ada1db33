"""The graph of ordinary PyTorch code, from the calls that it makes on one batch.

Watching a real call follows whatever Python does: functions, in-place operations, a module that is used twice, sizes
that are computed on the way, and weights that a parametrisation or a pruning mask makes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from snn.activations import QCFS
from snn.conversion.calls import MERGERS, READERS, Layers
from snn.conversion.graph import Graph, Node
from snn.conversion.operations import Unknown
from snn.errors import InputError

_READS_VALUES = ("item", "bool", "int", "float", "tolist", "numpy", "array", "equal", "allclose")
_ALIASES = {"axis": "dim", "keepdims": "keepdim"}
"""NumPy's keywords, which PyTorch takes too."""


def record(module: nn.Module, name: str, x: Tensor, source: Node, graph: Graph) -> tuple[Tensor, Node]:
    """Call ``module`` on ``x``, the output of ``source``, and add what it does to ``graph``."""
    recorder, x = _Recorder(graph, len(x)), x.clone()  # It may work in place.
    recorder.nodes[id(x)] = x, source
    with ExitStack() as hooks:
        for path, part in module.named_modules(prefix=name):
            if isinstance(part, torch.jit.ScriptModule):
                raise InputError(f"{path or 'The model'} is TorchScript, whose calls are hidden. Give the nn.Module.")
            hooks.enter_context(part.register_forward_pre_hook(partial(recorder.enter, path)))
            hooks.enter_context(part.register_forward_hook(recorder.leave, prepend=True, with_kwargs=True))
        with recorder:
            y = module(x)
    if id(y) not in recorder.nodes:
        found = "a tensor that no call makes of its input" if isinstance(y, Tensor) else f"a {type(y).__name__}"
        raise InputError(f"{name or 'The model'} returns {found}. Have it return its outputs as one tensor.")
    if y.dim() < 2:
        raise InputError(f"{name or 'The model'} returns no axis of outputs. Have it return [B, 1] in place of [B].")
    return y, recorder.nodes[id(y)][1]


class _Recorder(TorchFunctionMode):
    def __init__(self, graph: Graph, batch: int) -> None:
        super().__init__()
        self.graph, self.batch = graph, batch
        self.nodes: dict[int, tuple[Tensor, Node]] = {}
        """By id, what depends on the input. The tensors are kept, so that no id is used again."""
        self.places: list[tuple[str, nn.Module]] = []

    def enter(self, path: str, module: nn.Module, args: object) -> None:
        self.places.append((path, module))

    def leave(self, module: nn.Module, args: Any, kwargs: dict[str, Any], y: Tensor) -> None:
        if type(module) is QCFS and (x := self.nodes.get(id(args[0] if args else kwargs["x"]))):
            self._add("qcfs", [module], [x[1]], y)  # The nodes of its own calls are left unused.
        if len(self.places) > 1:  # The outermost stays, for the calls in its hooks.
            self.places.pop()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sources = [self.nodes[id(tensor)][1] for tensor in tensors if id(tensor) in self.nodes]
        if not sources:
            return result
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")  # type: ignore[attr-defined]
        outputs = [leaf for leaf in tree_leaves(args[0] if name == "setitem" else result) if isinstance(leaf, Tensor)]
        if not outputs and name in _READS_VALUES:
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
        path, module = self.places[-1]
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
        path, module = self.places[-1]
        return f"{function} in {path} ({type(module).__name__})" if path else f"{function} in {type(module).__name__}"
