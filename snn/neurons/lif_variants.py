"""The neurons that differ from ``LIF`` only in their leak, and so run its kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from snn.errors import check_range
from snn.layers.norms import Affine
from snn.layers.parameters import register
from snn.layers.state import Carry
from snn.neurons.lif import LIF
from snn.ops.rule import Reset
from snn.surrogate import working_dtype


class IF(LIF, without=("leak", "learn_leak")):
    """Integrate-and-fire neurons: ``LIF`` with a membrane that does not leak."""

    def __init__(self, threshold: float = 1.0, **options: Any) -> None:
        super().__init__(threshold, leak=1.0, learn_leak=False, **options)
        self.register_buffer("leak", self.leak, persistent=False)  # No checkpoint may make it leak.


class PLIF(LIF, without=("leak",)):
    """Parametric LIF neurons (Fang et al., 2021): ``h = u + (x - u) / tau``, with one learnt ``tau`` for the layer.

    The parameter is ``leak_logit``, the logit of ``1 - 1 / tau`` and so the paper's ``-a``. The reset is hard by
    default, as in the paper. The other arguments are those of ``LIF``.
    """

    leak_logit: Tensor

    def __init__(
        self,
        threshold: float = 1.0,
        tau: float = 2.0,
        reset: Reset = "hard",
        *,
        learn_leak: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(threshold, leak=0.0, reset=reset, **options)
        check_range("tau", tau, 1, exclude_low=True)
        del self._buffers["leak"]
        register(self, "leak_logit", torch.tensor(math.log(tau - 1)), learn_leak)

    @property
    def leak(self) -> Tensor:  # type: ignore[override]
        return self.leak_logit.to(working_dtype(self.leak_logit)).sigmoid()

    def _normalize(self, x: Tensor, backend: str, carry: Carry) -> tuple[Tensor, Affine | None]:
        """The input's factor ``1 / tau`` joins the norm's scale and shift, and so costs no pass over ``x``."""
        x, affine = super()._normalize(x, backend, carry)
        gain = (-self.leak_logit.to(working_dtype(x))).sigmoid()
        if affine is not None:
            return x, (gain * affine[0], gain * affine[1])
        if x.dim() == 2:  # There are no channels to scale.
            return gain * x.to(gain.dtype), None
        scale = gain.expand(len(x), x.shape[2])
        return x, (scale, torch.zeros_like(scale))
