"""A membrane that never fires, as a readout."""

import torch
from torch import Tensor

from snn.errors import check_range
from snn.layers.checks import check_sequence, check_state
from snn.layers.state import Carry, Streaming
from snn.surrogate import working_dtype


class LeakyIntegrator(Streaming):
    """``u[t] = leak * u[t-1] + x[t]``, in float32 at least (Cramer et al., 2022). It is no neuron layer."""

    __constants__ = ("leak",)

    def __init__(self, leak: float = 0.9) -> None:
        super().__init__()
        check_range("leak", leak, 0, 1)
        self.leak = leak

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x)
        x = x.to(working_dtype(x))
        membrane = torch.zeros_like(x[0]) if carry is None or carry.state is None else carry.state
        check_state(membrane, x)
        membranes = []
        for current in x.unbind():
            membrane = self.leak * membrane + current
            membranes.append(membrane)
        if carry is not None:
            carry.state = membrane
        return torch.stack(membranes)

    def extra_repr(self) -> str:
        return f"leak={self.leak}"
