"""The neurons that differ from ``LIF`` only in their leak, and so run its kernels."""

import math

import torch
from torch import Tensor, nn

from snn.errors import check_range
from snn.layers.norms import Affine
from snn.layers.parameters import parameter_or_buffer
from snn.layers.state import Carry
from snn.neurons.base import Logged
from snn.neurons.lif import LIF
from snn.neurons.threshold import MIN_THRESHOLD
from snn.ops.backend import Backend
from snn.ops.rule import Reset
from snn.registry import register
from snn.surrogate import Surrogate, Triangle, working_dtype


@register("neuron", "if")
class IF(LIF):
    """Integrate-and-fire neurons: ``LIF`` with a membrane that does not leak."""

    def __init__(
        self,
        threshold: float = 1.0,
        *,
        reset: Reset = "soft",
        learn_threshold: bool = True,
        channels: int | None = None,
        norm: nn.Module | None = None,
        surrogate: Surrogate = Triangle(),
        backend: Backend = "auto",
        min_threshold: float = MIN_THRESHOLD,
        detach_reset: bool = True,
        relative: bool = True,
    ) -> None:
        super().__init__(
            threshold,
            leak=1.0,
            learn_leak=False,
            reset=reset,
            learn_threshold=learn_threshold,
            channels=channels,
            norm=norm,
            surrogate=surrogate,
            backend=backend,
            min_threshold=min_threshold,
            detach_reset=detach_reset,
            relative=relative,
        )
        self.register_buffer("leak", self.leak, persistent=False)  # No checkpoint may make it leak.


@register("neuron", "plif")
class PLIF(LIF):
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
        learn_threshold: bool = True,
        channels: int | None = None,
        norm: nn.Module | None = None,
        surrogate: Surrogate = Triangle(),
        backend: Backend = "auto",
        min_threshold: float = MIN_THRESHOLD,
        detach_reset: bool = True,
        relative: bool = True,
    ) -> None:
        super().__init__(
            threshold,
            leak=0.0,
            reset=reset,
            learn_threshold=learn_threshold,
            channels=channels,
            norm=norm,
            surrogate=surrogate,
            backend=backend,
            min_threshold=min_threshold,
            detach_reset=detach_reset,
            relative=relative,
        )
        check_range("tau", tau, 1, exclude_low=True)
        del self._buffers["leak"]
        parameter_or_buffer(self, "leak_logit", torch.tensor(math.log(tau - 1)), learn_leak)

    @property
    def leak(self) -> Tensor:  # type: ignore[override]
        return self.leak_logit.to(working_dtype(self.leak_logit)).sigmoid()

    def _logged_parameters(self) -> dict[str, Logged]:
        logged = super()._logged_parameters()
        if logit := logged.pop("leak_logit", None):
            logged["tau"] = Logged(logit.parameter, 1 + logit.value.exp())
        return logged

    def _normalize(self, x: Tensor, backend: str, carry: Carry | None) -> tuple[Tensor, Affine | None]:
        """The input's factor ``1 / tau`` joins the norm's scale and shift, and so costs no pass over ``x``."""
        x, affine = super()._normalize(x, backend, carry)
        gain = (-self.leak_logit.to(working_dtype(x))).sigmoid()
        if affine is not None:
            return x, (gain * affine[0], gain * affine[1])
        if x.dim() == 2:  # There are no channels to scale.
            return gain * x.to(gain.dtype), None
        scale = gain.expand(len(x), x.shape[2])
        return x, (scale, torch.zeros_like(scale))
