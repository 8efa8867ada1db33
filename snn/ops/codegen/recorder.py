"""Tensors without data, and the dispatch mode that writes each operation on them into a graph."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from torch import Tensor

from snn.errors import InputError
from snn.ops.codegen.formulas import FORMULAS, trunc, where
from snn.ops.codegen.noise import DRAWS, draw, read_call
from snn.ops.codegen.program import COMPARISONS, Graph, Node, Number, Operand
from snn.private import DispatchMode, schema, without_data

Varies = Literal["nowhere", "channels", "everywhere"]
Shape = tuple[int, ...]
EXACT = 2**24
"""The kernels hold integers as floats, so an operation on integers is fused only where it is sure to stay below."""
_TRUNCATED = 2.0**63
"""The size of an integer that was cast from a float."""


class Obstacle(Exception):
    """Why a step cannot be fused. It reads as the end of "it ..."."""


@dataclass
class Contents:
    """What a tensor and its views share."""

    node: Node
    writable: bool = True
    summed: bool = False
    """Whether it is the sum of ``node`` over elements, as the gradient of a value that was broadcast is."""
    refusal: str = ""
    """Why no operation may take it."""
    size: float = math.inf
    """A bound on the magnitude of integers. It is infinite if the kernel may hold a rounded value."""


class StandIn(Tensor):
    """It has the real shape and type, so that a step may read those."""

    contents: Contents
    varies: Varies

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "A neuron's step kept this tensor, but the fused kernels run no Python at each step, so it has no values. "
            "Use snn.record, or give the neuron backend='reference'."
        )

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        raise Obstacle("assigns to .data")


def stand_in(contents: Contents, varies: Varies, shape: Shape, dtype: torch.dtype) -> StandIn:
    # On the CPU whatever the real device, so that autograd stays on this thread and touches no card.
    tensor = without_data(StandIn, shape, dtype)
    tensor.contents, tensor.varies = contents, varies
    return tensor


def is_vector(shape: tuple[int, ...]) -> bool:
    """Whether it has one axis at most that is longer than 1."""
    return len(shape) - shape.count(1) <= 1


_INEXACT = "computes with integers that may exceed 2**24; clamp them, or use floats"
_COMPARING = {"lt", "le", "gt", "ge", "eq", "ne"}
_CHOOSING = {"where", "masked_fill", "maximum", "minimum", "clamp", "clamp_min", "clamp_max", "relu", "abs", "neg"}
_CHOOSING |= {"floor", "ceil", "trunc", "round"}
_ALIASES = {"alias", "detach"}
_VIEWS = {"view", "_unsafe_view", "expand", "unsqueeze", "squeeze", "slice", "select"}
_ZEROS = ("zeros", "_efficientzerotensor", "empty", "empty_strided")
_FILLED = dict.fromkeys(_ZEROS, 0.0) | {"ones": 1.0, "full": None, "scalar_tensor": None}
# The operands in which an operation is linear: all of them together for a sum, and one at a time for a product.
_SUMS = {"add": (0, 1), "sub": (0, 1), "where": (1, 2), "masked_fill": (0, 2)}
_PRODUCTS = {"mul": (0, 1), "div": (0,), "neg": (0,)} | {name: (0,) for name in FORMULAS if name.endswith("_backward")}


class Recorder(DispatchMode):
    """``shape`` and ``dtype`` are those of one step's input."""

    new_key: Callable[[], list[Node]]
    """For one more draw."""

    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        super().__init__()
        self.graph, self.shape, self.dtype = Graph(), shape, dtype
        self.in_backward = False
        self.obstacle: Obstacle | None = None
        """The first, which counts even if the step caught it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._record(func, args, kwargs or {})
        except Obstacle as obstacle:
            self.obstacle = self.obstacle or obstacle
            raise

    def whole(self, tensor: Any) -> StandIn:
        """``tensor``, which the step returns for each element."""
        if not isinstance(tensor, Tensor) or tensor.shape != self.shape:
            raise Obstacle("returns something that lacks the shape of its input")
        tensor = self._tensor(tensor)
        if tensor.contents.summed:
            raise Obstacle("has a gradient that sums over neurons")
        self._broadcast([tensor], self.shape)
        return tensor

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        full = schema(func).name.removeprefix("aten::")
        name, in_place = full.removesuffix("_"), full.endswith("_")
        if (made := self._made(name, args, kwargs)) is not None:
            return made
        if torch.Tag.nondeterministic_seeded in func.tags:
            drawn = self._drawn(name, func, args, kwargs)
            return self._write(self._tensor(args[0]), drawn) if in_place else drawn
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if name == "promote_types":
            return func(*args)
        if tensors and not any(isinstance(t, StandIn) or t.requires_grad or not t.is_cpu for t in tensors):
            if schema(func).is_mutable:
                raise Obstacle(f"changes a tensor that outlives the step, with {name}_")
            return func(*args, **kwargs)
        args = [self._tensor(value) if isinstance(value, Tensor) else value for value in args]
        if in_place:
            return self._write(args[0], self._new_contents(name, func, args, kwargs))
        if name == "index_put":
            return self._masked(*args)
        if name in _ALIASES:
            return stand_in(args[0].contents, args[0].varies, args[0].shape, args[0].dtype)
        if name in _VIEWS and not func.name().endswith(".dtype"):
            return self._view(name, args[0], _result_shape(func, args, {}))
        if name == "select_backward" and math.prod(args[1]) == args[0].numel():
            return self._view(name, args[0], tuple(args[1]))
        if name in ("clone", "_to_copy"):
            return self._cast(args[0], kwargs.get("dtype") or args[0].dtype)
        if name == "sum" and self.in_backward:
            shape = _result_shape(func, args, kwargs)
            summed = args[0].contents.summed or math.prod(shape) != args[0].numel()
            return stand_in(Contents(args[0].contents.node, summed=summed), "nowhere", shape, args[0].dtype)
        return self._elementwise(name, func, args, kwargs)

    def _made(self, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of ``zeros``, ``full_like``, ``new_ones`` and their kin."""
        if name == "lift_fresh":  # torch.tensor(...)
            return self._tensor(args[0]) if args[0].numel() == 1 else args[0]
        if (kind := name.removeprefix("new_").removesuffix("_like")) not in _FILLED:
            return None
        fill: Any = args[-1] if _FILLED[kind] is None else _FILLED[kind]
        dtype = kwargs.get("dtype") or (args[0].dtype if name != kind else torch.result_type(fill, fill))
        shape = args[0].shape if name.endswith("_like") else () if kind == "scalar_tensor" else args[name != kind]
        # Autograd fills with 0 where no gradient passes, and only a constant tells a sum that it stays linear.
        number = fill if _FILLED[kind] is not None or (self.in_backward and fill == 0) else Number(fill)
        node = self.graph.lift(number)
        # PyTorch's own gradients fill a tensor like a vector, and then write another vector into it.
        along_channels = name.endswith("_like") and getattr(args[0], "varies", None) == "channels"
        varies: Varies = "channels" if along_channels else "nowhere"
        node = trunc(node) if _is_integer(dtype) else node
        return self._result(node, varies, tuple(shape), dtype, _size_of_number(fill))

    def _drawn(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> StandIn:
        if (kind := name.removesuffix("_like")) not in DRAWS or self.in_backward or kwargs.get("generator"):
            raise Obstacle(f"draws random numbers with {name}" + " in a gradient" * self.in_backward)
        given, shape, dtype = read_call(func, args, kwargs)
        if shape != self.shape:
            raise Obstacle(f"draws random numbers with {name} in another shape than that of its input")
        tensors = {key: self._tensor(value) for key, value in given.items() if isinstance(value, Tensor)}
        self._broadcast(list(tensors.values()), self.shape)
        self._check_precision(dtype)
        operands = {key: _operand(value) for key, value in (given | tensors).items()}
        node = draw(kind, operands, self.graph.leaf("place"), self.new_key(), self.graph.apply)
        return self._result(node, "everywhere", self.shape, dtype, 1)

    def _tensor(self, tensor: Tensor) -> StandIn:
        if isinstance(tensor, StandIn):
            if tensor.contents.refusal:
                raise Obstacle(tensor.contents.refusal)
            return tensor
        if tensor.numel() != 1 or tensor.requires_grad or not tensor.is_cpu or tensor.is_complex():
            raise Obstacle("reads a tensor that is no attribute of the neuron")
        number = Number(tensor.item())
        return self._result(number, "nowhere", tensor.shape, tensor.dtype, _size_of_number(number))

    def _elementwise(self, name: str, func: Any, args: list[Any], kwargs: dict[str, Any]) -> StandIn:
        if name.startswith("bitwise_") and args[0].dtype == torch.bool:
            name = name.replace("bitwise", "logical")
        if name == "_local_scalar_dense":
            raise Obstacle("reads a tensor's value, as if, float() and .item() do; use torch.where")
        if name not in FORMULAS or "out" in kwargs or "decimals" in kwargs:
            raise Obstacle(f"uses {name}, which the kernels lack")
        tensors = [value for value in args if isinstance(value, StandIn)]
        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))  # PyTorch's would import SymPy.
        dtype = _result_type(func, tuple(map(_kind, args)), tuple((key, _kind(v)) for key, v in kwargs.items()))
        self._check_precision(dtype)
        operands = [*args, *(kwargs.get(each.name, each.default_value) for each in schema(func).arguments[len(args) :])]
        node, size = FORMULAS[name](*map(_operand, operands)), _size_of_result(name, operands, dtype)
        result = self._result(node, self._broadcast(tensors, shape), shape, dtype, size)
        if any(tensor.contents.summed for tensor in tensors):
            self._check_linear(name, args, shape)
            result.contents.summed = True
        return result

    def _check_precision(self, dtype: torch.dtype) -> None:
        """A scalar of float64 may meet a tensor of float32, as in PyTorch, but what comes of it must be float32."""
        if dtype == torch.float64 != self.dtype and not self.in_backward:
            raise Obstacle(f"computes in {dtype}")

    def _broadcast(self, tensors: list[StandIn], shape: Shape) -> Varies:
        """Check that ``tensors`` meet in ``shape`` element by element, and tell along what their result varies."""
        varying = [tensor for tensor in tensors if tensor.varies != "nowhere"]
        if not varying:
            return "nowhere"
        if shape != self.shape:
            if is_vector(shape) and all(tensor.varies == "channels" for tensor in varying):
                return "channels"
            raise Obstacle("broadcasts to another shape than that of its input")
        for tensor in varying:
            aligned = (1,) * (len(shape) - tensor.dim()) + tensor.shape
            if tensor.varies == "channels" and aligned[1] != tensor.numel():
                raise Obstacle("broadcasts a vector along another axis than the channels")
        only_channels = is_vector(shape) and all(tensor.varies == "channels" for tensor in varying)
        return "channels" if only_channels else "everywhere"

    def _check_linear(self, name: str, args: list[Any], shape: Shape) -> None:
        """A sum over elements can wait until the kernel's end only where what follows it is linear."""
        summed = {n for n, value in enumerate(args) if isinstance(value, StandIn) and value.contents.summed}
        if name in _SUMS:
            linear = summed <= set(_SUMS[name]) and all(n in summed or self._is_zero(args[n]) for n in _SUMS[name])
        else:
            linear = len(summed) == 1 and summed <= set(_PRODUCTS.get(name, ()))
        if not linear or any(args[n].numel() != math.prod(shape) for n in summed):
            raise Obstacle(f"takes {name} of a gradient that was summed over neurons")

    def _is_zero(self, value: Any) -> bool:
        if isinstance(value, StandIn):
            return self.graph.entries[value.contents.node.index] == ("constant", 0)
        return value == 0

    def _view(self, name: str, tensor: StandIn, shape: Shape) -> StandIn:
        varies = tensor.varies
        may_reshape = varies == "nowhere" or (is_vector(shape) and (self.in_backward or varies == "channels"))
        if name == "expand" and not (tensor.contents.summed and shape != tensor.shape):
            varies = self._broadcast([tensor], shape)
        elif math.prod(shape) != tensor.numel() or (shape != tensor.shape and not may_reshape):
            raise Obstacle(f"rearranges a tensor with {name}")
        return stand_in(tensor.contents, varies, shape, tensor.dtype)

    def _cast(self, tensor: StandIn, dtype: torch.dtype) -> StandIn:
        node, size = tensor.contents.node, _size(tensor)
        self._check_precision(dtype)
        if _is_integer(dtype) and tensor.is_floating_point():
            node, size = trunc(node), _TRUNCATED
        elif _is_integer(dtype) and dtype.itemsize < tensor.dtype.itemsize and size >= EXACT:
            raise Obstacle(_INEXACT)
        result = self._result(node, tensor.varies, tensor.shape, dtype, size)
        result.contents.summed = tensor.contents.summed
        return result

    def _new_contents(self, name: str, func: Any, args: list[Any], kwargs: dict[str, Any]) -> StandIn:
        """What an operation in place leaves in its first argument."""
        target = args[0]
        if name in ("copy", "fill", "zero"):
            value = args[1] if args[1:] else 0.0
            if isinstance(value, StandIn):
                return value
            node = self.graph.lift(_operand(value))
            node = trunc(node) if _is_integer(target.dtype) else node
            return self._result(node, "nowhere", (), target.dtype, _size_of_number(value))
        return self._masked(*args) if name == "index_put" else self._elementwise(name, func, args, kwargs)

    def _masked(self, target: StandIn, indices: list[Tensor], value: StandIn, accumulate: bool = False) -> StandIn:
        """``target[mask] = value``."""
        mask, *others = indices
        if others or mask.dtype != torch.bool or mask.shape != target.shape or value.numel() != 1 or accumulate:
            raise Obstacle("assigns through an index that is no mask of the whole tensor")
        mask = self._tensor(mask)
        node = where(mask.contents.node, value.contents.node, target.contents.node)
        varies, size = self._broadcast([target, mask], target.shape), max(_size(target), _size(value))
        return self._result(node, varies, target.shape, target.dtype, size)

    def _write(self, target: StandIn, source: StandIn) -> StandIn:
        if not target.contents.writable:
            raise Obstacle("changes its input or a tensor of the neuron in place")
        varies = self._broadcast([source], target.shape)
        varies = target.varies if (varies, target.varies) == ("nowhere", "channels") else varies
        if varies != target.varies and target.shape != self.shape:
            raise Obstacle("spreads a vector over a tensor in place")
        written = self._cast(source, target.dtype).contents
        target.contents.node, target.contents.summed, target.varies = written.node, written.summed, varies
        target.contents.size = written.size
        return target

    def _result(self, value: Operand, varies: Varies, shape: Shape, dtype: torch.dtype, size: float) -> StandIn:
        node = self.graph.lift(value)
        if dtype == torch.bool and self.graph.entries[node.index][0] not in COMPARISONS:
            node = node.ne(0)
        elif dtype == torch.float32 and self.dtype == torch.float64:
            node = self.graph.apply("single", node)
        elif dtype not in (self.dtype, torch.bool, torch.int32, torch.int64) and (shape or dtype != torch.float64):
            raise Obstacle(f"computes in {dtype}")
        return stand_in(Contents(node, size=size), varies, shape, dtype)


def _operand(value: Any) -> Node | Any:
    if isinstance(value, StandIn):
        return value.contents.node
    return Number(value) if type(value) in (int, float) else value


def _size(value: StandIn | int) -> float:
    if isinstance(value, StandIn):
        return 1 if value.dtype == torch.bool else value.contents.size
    return _size_of_number(value)


def _size_of_result(name: str, operands: list[Any], dtype: torch.dtype) -> float:
    """Where floats take part, PyTorch converts the integers first, and so rounds them as the kernel does."""
    tensors = [value for value in operands if isinstance(value, StandIn)]
    if dtype.is_floating_point or any(map(Tensor.is_floating_point, tensors)) or float in map(type, operands):
        return math.inf
    size = _exact_size(name, [_size(value) for value in operands if isinstance(value, StandIn | int)])
    if size is None:
        raise Obstacle(_INEXACT)
    return size


def _size_of_number(number: float) -> float:
    return abs(number) if abs(number) < EXACT else math.inf


def _exact_size(name: str, sizes: Sequence[float]) -> float | None:
    """From the ``sizes`` of the operands, or ``None`` where the kernel's result may be another than PyTorch's."""
    if name in _COMPARING:  # Rounding takes no large value across a small one.
        return 1 if min(sizes) < EXACT or max(sizes) < math.inf else None
    if name.startswith(("logical_", "is")) or name in ("sign", "sgn"):
        return 1
    if name in _CHOOSING:
        return max(sizes[1:] if name == "clamp" and len(sizes) == 3 else sizes)
    if name in ("remainder", "fmod"):
        size = sizes[1] if sizes[0] < math.inf else math.inf
    elif name in ("add", "sub", "rsub"):
        size = (sizes[0] + sizes[1]) * max(sizes[2], 1)
    else:
        size = {"mul": math.prod(sizes), "div": max(sizes), "floor_divide": max(sizes)}.get(name, math.inf)
    return size if size < EXACT else None


def _is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool


def _kind(value: Any) -> Any:
    """All of an argument that the result's type depends on."""
    if isinstance(value, Tensor):
        return value.dtype, min(value.dim(), 1)
    return type(value) if type(value) in (int, float) else value


@functools.cache
def _result_type(func: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> torch.dtype:
    def sample(kind: Any) -> Any:
        if isinstance(kind, tuple):
            return torch.ones((1,) * kind[1], dtype=kind[0], device="cpu")
        return kind(1) if kind in (int, float) else kind

    return func(*map(sample, args), **{key: sample(kind) for key, kind in kwargs}).dtype


def _result_shape(func: Any, args: list[Any], kwargs: dict[str, Any]) -> Shape:
    return func(torch.empty(args[0].shape, device="meta"), *args[1:], **kwargs).shape
