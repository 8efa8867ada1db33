"""Any call of PyTorch's that is linear in its inputs, as a layer. No list says which are: each call is tried."""

import copy
import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import get_overridable_functions, resolve_name

from snn.errors import InputError
from snn.registry import Recorded, is_plain, plain

_FAR = 1e4  # So that a function which bends only far from 0 shows it.
_TOLERANCE = 1e-10  # In float64.


def _with_items(x: Tensor, index: Any, value: Any) -> Tensor:
    x = x.clone()
    x[index] = value
    return x


_OPERATORS: dict[str, Callable[..., Any]] = {
    "torch.Tensor.__getitem__": operator.getitem,
    "torch.Tensor.__setitem__": _with_items,
    "torch.Tensor.__rsub__": torch.rsub,
    "torch.Tensor.mT.__get__": operator.attrgetter("mT"),
}
_PUBLIC = re.compile(r"torch\.(((nn\.)?functional|linalg|Tensor)\.)?[a-z]\w*[a-z0-9]")


@cache
def _on_tensors() -> set[Any]:
    return {function for functions in get_overridable_functions().values() for function in functions}


def _function(name: str) -> Callable[..., Any]:
    """A stranger's checkpoint can give the name. So it must be a documented function of tensors, and not in place."""
    if name in _OPERATORS:
        return _OPERATORS[name]
    function: Any = torch if _PUBLIC.fullmatch(name) else None
    for part in name.split(".")[1:]:
        function = getattr(function, part, None)
    if function not in _on_tensors() or not (inspect.isfunction(function) or function.__doc__):
        raise InputError(f"{name} is none of PyTorch's public functions of tensors.")
    return function


class Call(Recorded, nn.Module):
    """One of PyTorch's functions, with fixed arguments.

    Args:
        name: Such as ``torch.nn.functional.pad``.
        arguments: Plain values, among which ``{"input": 0}`` stands for the layer's first input, ``{"constant": 0}``
            for its first tensor, ``{"slice": [start, stop, step]}`` for a slice, and ``{"ellipsis": 0}`` for ``...``.
        keywords: The same, by name.
        constants: The ``shape`` and ``kind`` of each tensor, and whether it is repeated for ``each_sample``.
        output: Which of the function's results it gives, if there are several.
        merged: The inputs whose first two axes the function takes as one, as after ``view(-1, C)``. -1 is the output.
    """

    def __init__(
        self,
        name: str,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any] | None = None,
        constants: Sequence[Mapping[str, Any]] = (),
        output: int = 0,
        merged: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.name, self.function, self.arguments, self.keywords = name, _function(name), arguments, keywords
        self.constants, self.output, self.merged = constants, output, merged
        for number, constant in enumerate(constants):
            kind = constant["kind"]
            zeros = torch.zeros(constant["shape"], dtype={"mask": torch.bool, "index": torch.long}.get(kind))
            setattr(self, f"constant{number}", nn.Parameter(zeros) if kind == "parameter" else nn.Buffer(zeros))

    def forward(self, *inputs: Tensor) -> Tensor:
        batch = inputs[0].shape[0]

        def given(value: Any) -> Any:
            if not isinstance(value, Mapping):
                return tuple(map(given, value)) if isinstance(value, (tuple, list)) else value
            ((kind, which),) = value.items()
            if kind == "input":
                return inputs[which].flatten(0, 1) if which in self.merged else inputs[which]
            if kind == "constant":
                tensor = getattr(self, f"constant{which}")
                return tensor.expand(batch, *tensor.shape) if self.constants[which]["each_sample"] else tensor
            return slice(*which) if kind == "slice" else ...

        y = self.function(*given(self.arguments), **{key: given(value) for key, value in (self.keywords or {}).items()})
        y = y if isinstance(y, Tensor) else y[self.output]
        return y.unflatten(0, (batch, -1)) if -1 in self.merged else y

    def extra_repr(self) -> str:
        return self.name


def reshaping(shape: Sequence[int]) -> Call:
    """The layer that gives each sample this shape."""
    return Call("torch.reshape", ({"input": 0}, (-1, *shape)))


def is_merged(x: Tensor, batch: int) -> bool:
    """Whether it is no plain batch ``[B, C, ...]``."""
    return x.dim() < 2 or len(x) != batch


def sample_shape(x: Tensor, batch: int) -> tuple[int, ...]:
    """A tensor ``[B · N, ...]`` is taken for ``[B, N, ...]``, and so ``[B]`` for ``[B, 1]``."""
    return (len(x) // batch, *x.shape[1:]) if x.dim() and is_merged(x, batch) else tuple(x.shape[1:])


def linear_layer(
    function: Any, args: Any, kwargs: Mapping[str, Any], inputs: Sequence[Tensor], y: Tensor, output: int, batch: int
) -> Call | str:
    """The layer that makes ``y`` of ``inputs`` as this call did, if that is linear but for an added constant.

    Otherwise it gives the reason, as the end of a sentence, or nothing where the function is simply not linear.
    """
    own = getattr(torch, function.__name__, None) is function  # The other name of torch.mm is no public one.
    name = f"torch.{function.__name__}" if own else resolve_name(function) or ""
    name = name if name in _OPERATORS else name.removesuffix("_")
    kwargs = {key: value for key, value in kwargs.items() if key not in ("inplace", "out", "dtype")}
    if name.endswith((".expand", ".broadcast_to")):  # Their sizes may spell out that of the batch.
        name, args, kwargs = "torch.Tensor.expand", (inputs[0], (-1, *y.shape[1:])), {}
    if y.dtype != inputs[0].dtype:
        return f", which gives {y.dtype}"
    merged = [number for number, x in (*enumerate(inputs), (-1, y)) if is_merged(x, batch)]
    shapes = [sample_shape(x, batch) for x in (*inputs, y)]
    fault: str | None = None
    for rows in (None, batch):  # A constant such as torch.zeros(B, C) has a row for each sample.
        try:
            layer = _call(name, args, kwargs, inputs, rows, output=output, merged=merged)
        except InputError:
            return ", which no checkpoint can hold"
        if (fault := _fault(layer, shapes[:-1], shapes[-1])) is None:
            return layer
    return fault or ""


def _call(
    name: str, args: Any, kwargs: Mapping[str, Any], inputs: Sequence[Tensor], rows: int | None, **options: Any
) -> Call:
    """With copies of the constants. Of one that has so many equal ``rows``, it keeps the first."""
    tensors: list[Tensor] = []
    constants: list[dict[str, Any]] = []

    def stored(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(stored, value))
        if isinstance(value, slice):
            parts = (value.start, value.stop, value.step)
            return {"slice": tuple(None if part is None else int(part) for part in parts)}
        if not isinstance(value, Tensor):
            if value is not ... and not is_plain(value):
                raise InputError(f"{value!r} is no plain value.")
            return {"ellipsis": 0} if value is ... else plain(value)
        if found := [number for number, x in enumerate(inputs) if x is value]:
            return {"input": found[0]}
        each_sample = value.shape[:1] == (rows,) and bool((value == value[0]).all())
        tensors.append((value[0] if each_sample else value).detach().clone(memory_format=torch.contiguous_format))
        kind = "parameter" if isinstance(value, nn.Parameter) else "buffer"
        kind = kind if value.is_floating_point() else "mask" if value.dtype == torch.bool else "index"
        constants.append({"shape": tuple(tensors[-1].shape), "kind": kind, "each_sample": each_sample})
        return {"constant": len(constants) - 1}

    layer = Call(name, stored(args), {key: stored(value) for key, value in kwargs.items()}, constants, **options)
    layer.load_state_dict({f"constant{number}": tensor for number, tensor in enumerate(tensors)}, assign=True)
    return layer


def _fault(layer: Call, shapes: Sequence[tuple[int, ...]], wanted: tuple[int, ...]) -> str | None:
    """What shows, on random inputs of these ``shapes``, that the layer is not the same linear map for each sample."""
    layer, generator = copy.deepcopy(layer).to("cpu", torch.float64), torch.Generator().manual_seed(0)
    pairs = [torch.randn(2, *shape, generator=generator, dtype=torch.float64, device="cpu") for shape in shapes]
    inputs = [torch.stack([a, a, b, 0 * a, -_FAR * (a + b)]) for a, b in pairs]
    mixes = ", which mixes the samples, moves their axis, or draws random numbers"
    try:
        with torch.random.fork_rng(devices=[]):
            together, alone = layer(*(x.clone() for x in inputs)), layer(*(x[:1] for x in inputs))
    except (RuntimeError, ValueError, TypeError, IndexError):
        return mixes
    if together.shape != (5, *wanted) or alone.shape != (1, *wanted):
        return mixes
    a, again, b, zero, far = together
    slack = _TOLERANCE * (a.norm() + b.norm() + zero.norm())
    if (a - again).norm() > slack or (a - alone[0]).norm() > slack:
        return mixes
    return None if ((far - zero) / _FAR + a + b - 2 * zero).norm() <= slack else ""
