"""Dropout for sequences."""

import torch
from torch import Tensor

from snn.errors import InputError, check_range
from snn.layers.checks import check_sequence, check_state
from snn.layers.state import Carry, Streaming
from snn.surrogate import working_dtype


class Dropout(Streaming):
    """Drops the same units of a sample at every step (Lee et al., 2020), also from one piece of a stream to the next.

    With a new mask at each step, the mean over the steps would average the dropout away.
    """

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        check_dropout("p", p)
        self.p = p

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x, real=False)
        carry = carry or Carry()
        if not self.training:
            carry.state = () if carry.state is None else carry.state
            return x
        if not isinstance(carry.state, Tensor):
            carry.state = torch.rand_like(x[0], dtype=working_dtype(x)) >= self.p
        check_state(carry.state, x)
        return x * carry.state / (1 - self.p)

    def extra_repr(self) -> str:
        return f"p={self.p}"


def check_dropout(name: str, p: float) -> None:
    check_range(name, p, 0, 1)
    if p == 1:
        raise InputError(f"{name}={p} would drop everything: give a number in [0, 1).")
