"""Tensors without data, which stand for one element of a step while it is traced."""

from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from snn.errors import InputError
from snn.ops.codegen.graph import Node

Varies = Literal["nowhere", "channels", "everywhere"]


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


class StandIn(Tensor):
    """It has the real shape and type, so that a step may read those."""

    contents: Contents
    varies: Varies

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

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


def stand_in(contents: Contents, varies: Varies, shape: tuple[int, ...], dtype: torch.dtype) -> StandIn:
    # On the CPU whatever the real device, so that autograd stays on this thread and touches no card.
    tensor = Tensor._make_wrapper_subclass(StandIn, shape, dtype=dtype, device=torch.device("cpu"))
    tensor.contents, tensor.varies = contents, varies
    return tensor


def is_vector(shape: tuple[int, ...]) -> bool:
    """Whether it has one axis at most that is longer than 1."""
    return len(shape) - shape.count(1) <= 1
