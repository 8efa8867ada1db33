"""A step's random draws, as a function of a key and the neuron's place, so that backward can compute them again.

Each call takes a key for each step and draw from PyTorch's generator on the input's device, and gives the keys to the
kernel as values with the axis ``T``. A neuron's place is its offset in a step that is channels-last.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from snn.ops.codegen.program import Number
from snn.ops.reference import Step, Table, Variables
from snn.private import DispatchMode, never_compiled, schema
from snn.surrogate import working_dtype

KEY = "#"
"""With a number after it, the name of half a key."""
BITS = 24  # in half a key and in a uniform number, since float32 holds no more
ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))
"""The shifts and factors of ``hash``: Wellons's lowbias32."""
DRAWS = frozenset({"rand", "randn", "uniform", "normal", "bernoulli", "exponential"})

_SINE = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in reversed(range(6))]  # of π x, to 6e-8


def key_tables(draws: int, x: Tensor) -> dict[str, Table]:
    """For the steps of ``x``. They stay on its device, so that each replay of a CUDA graph draws new ones."""
    if not draws:
        return {}
    halves = torch.randint(1 << BITS, (x.shape[0], 2 * draws), device=x.device).to(working_dtype(x))
    return {f"{KEY}{number}": Table(half, "T") for number, half in enumerate(halves.T.contiguous().unbind())}


def read_call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Any, torch.dtype]:
    """A draw's arguments by name, and the shape and type of its result."""
    arguments = schema(func).arguments
    given = {each.name: each.default_value for each in arguments} | kwargs
    given |= {each.name: value for each, value in zip(arguments, args, strict=False)}
    tensors = [value for value in args if isinstance(value, Tensor)]
    shape = tuple(given["size"]) if "size" in given else max((t.shape for t in tensors), key=math.prod)
    return given, shape, given.get("dtype") or (tensors[0].dtype if tensors else torch.get_default_dtype())


def draw(kind: str, given: dict[str, Any], place: Any, key: Sequence[Any], apply: Callable[..., Any]) -> Any:
    """In a graph's nodes or in tensors, whichever ``apply`` takes."""
    bits = apply("hash", place, key[0])
    uniform = apply("uniform", bits, key[1])
    if kind in ("randn", "normal"):  # Box and Muller's. The CPU has no sine for vectors.
        angle = apply("uniform", apply("hash", bits, key[1]), key[0]) - (0.5 - 0.5 / (1 << BITS))
        square = angle * angle
        sine = angle * reduce(lambda total, term: total * square + term, _SINE)
        normal = apply("sqrt", -2 * apply("log", 1 - uniform)) * sine
        return normal if kind == "randn" else normal * given["std"] + given["mean"]
    if kind == "uniform":
        return uniform * Number(given["to"] - given["from"]) + given["from"]
    if kind == "exponential":
        return -apply("log", (1 - 1 / (1 << BITS)) - uniform * (1 - 2 / (1 << BITS))) / given["lambd"]  # never 0
    if kind == "bernoulli":
        p = given.get("p", given["self"])
        return uniform < p if isinstance(p, float) else apply("where", p.ne(p), p, uniform < p)
    return uniform


def on_tensors(primitive: str, *operands: Tensor) -> Tensor:
    if primitive not in ("hash", "uniform"):
        return getattr(torch, primitive)(*operands)
    bits, key = operands
    bits = bits ^ key.long()
    for shift, factor in ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor & 0xFFFFFFFF
    return bits if primitive == "hash" else (bits >> (32 - BITS)).to(key.dtype) / (1 << BITS)


def places(shape: Sequence[int], device: torch.device) -> Tensor:
    flat = torch.arange(math.prod(shape), device=device)
    return flat.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if len(shape) > 2 else flat.view(shape)


class Keyed(DispatchMode):
    """PyTorch's draws give what a kernel computes from these ``halves`` of keys, which they take in turn."""

    def __init__(self, halves: Iterable[Tensor]) -> None:
        super().__init__()
        self._halves = iter(halves)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = schema(func).name.removeprefix("aten::"), kwargs or {}
        if name == "native_dropout":  # What a card runs, where the trace saw bernoulli.
            kept = self._draw("bernoulli", {"self": 1.0 - args[1]}, args[0].shape)
            return args[0] * kept / (1 - args[1]), kept
        if (kind := name.removesuffix("_").removesuffix("_like")) in DRAWS:
            given, shape, dtype = read_call(func, args, kwargs)
            drawn = self._draw(kind, given, shape)
            return args[0].copy_(drawn) if name.endswith("_") else drawn.to(dtype)
        if torch.Tag.nondeterministic_seeded in func.tags:  # In inference mode, dropout arrives in one piece.
            with self:
                return func.decompose(*args, **kwargs)
        return func(*args, **kwargs)

    def _draw(self, kind: str, given: dict[str, Any], shape: Sequence[int]) -> Tensor:
        key = next(self._halves), next(self._halves)
        return draw(kind, given, places(shape, key[0].device), key, on_tensors)


def keyed(step: Step) -> Step:
    """``step`` with the kernels' noise, if there are keys among its values."""
    return lambda x, state, values: _noisy(step, x, state, values) if f"{KEY}0" in values else step(x, state, values)


@never_compiled
def _noisy(step: Step, x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
    with Keyed(values[f"{KEY}{number}"] for number in range(len(values))):
        return step(x, state, values)
