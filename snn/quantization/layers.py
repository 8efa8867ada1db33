"""The layers of an integer network, beside its synapses and neurons. Its whole numbers travel as float32."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import InputError
from snn.layers.checks import check_sequence
from snn.layers.integrator import LeakyIntegrator
from snn.layers.norms import Norm
from snn.layers.state import Carry, count_steps
from snn.models import Network
from snn.ops.fixed_point import through
from snn.surrogate import working_dtype


class IntegerNetwork(Network):
    """From its ``IntegerInput`` to its last layer, which is a scale, no sum can exceed 2²⁴. So none is rounded."""

    def _steps(self, x: Tensor, carry: Carry | None = None) -> Tensor:
        if torch.compiler.is_compiling() and not torch.is_autocast_enabled(x.device.type):
            return super()._steps(x, carry)
        backends: Any = torch.backends
        products = (backends.cuda.matmul,) if x.is_cuda else (backends.mkldnn.matmul, backends.mkldnn.conv)
        if any(flags.fp32_precision not in ("none", "ieee") for flags in products):
            raise InputError(
                'An integer network needs all 24 bits of float32. Call torch.set_float32_matmul_precision("highest"), '
                'and leave every fp32_precision at "ieee".'
            )
        with torch.autocast(x.device.type, enabled=False), ExitStack() as direct:
            # Either library may convolve by Winograd's algorithm, which rounds.
            direct.enter_context(backends.nnpack.flags(enabled=False))
            direct.callback(setattr, backends.cudnn, "enabled", backends.cudnn.enabled)
            backends.cudnn.enabled = False  # Its flags() fails once any fp32_precision has been set.
            return super()._steps(x, carry)


class IntegerInput(nn.Module):
    """``x · scale``, rounded with halves to even, and clipped to ``±limit``."""

    def __init__(self, scale: float, limit: int) -> None:
        super().__init__()
        self.scale, self.limit = scale, limit

    def forward(self, x: Tensor) -> Tensor:
        x = (x.to(working_dtype(x)) * self.scale).clamp(-self.limit, self.limit)
        return through(x.round(), x)

    def extra_repr(self) -> str:
        return f"scale={self.scale:g}, limit={self.limit}"


class IntegerNorm(Norm):
    """``trunc(x · gain / divisor) + bias``, clipped to ``±limit``. Both tables are ``[C]``, or both ``[T, C]``."""

    gain: Tensor
    bias: Tensor

    def __init__(self, gain: Tensor, bias: Tensor, divisor: int, limit: int) -> None:
        super().__init__(gain.shape[-1])
        self.divisor, self.limit, self.max_steps = divisor, limit, len(gain) if gain.dim() == 2 else None
        self.register_buffer("gain", gain.clone())
        self.register_buffer("bias", bias.clone())

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x, self.channels)
        rows = self._steps(x, count_steps(carry, len(x))) if self.max_steps else slice(None)
        shape = (-1, 1, self.channels, *[1] * (x.dim() - 3))
        product = x.double() * (self.gain[rows].view(shape).double() / self.divisor)  # It has up to 48 bits.
        y = through(product.trunc(), product) + self.bias[rows].view(shape)
        return y.clamp(-self.limit, self.limit).to(x.dtype)


class IntegerIntegrator(LeakyIntegrator):
    """``u = trunc(u · decay / 4096) + x``, which saturates at ±2²³."""

    kind = "integer"
    decay: Tensor

    def __init__(self, decay: Tensor) -> None:
        super().__init__(channels=len(decay) if decay.dim() else None)
        self.register_buffer("decay", decay.clone())

    def effective_leak(self) -> Tensor:
        return self.decay

    def extra_repr(self) -> str:
        return ""
