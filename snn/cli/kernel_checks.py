"""How far a back end lies from the reference. Errors are shares of a tensor's largest value, or of 1 if more."""

import copy
import functools
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from snn.hardware import autocast
from snn.layers.batch_norms import BNTT
from snn.models import vgg9_bntt
from snn.neurons.lif import LIF
from snn.neurons.recording import record
from snn.ops.backend import Backend
from snn.ops.winograd import convolve, winograd_wins

TOLERANCES = {torch.float64: 1e-11, torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
RECOMPUTED = 2e-2  # cuDNN may choose another algorithm the second time, and TF32 then rounds otherwise.


def neuron(backend: Backend, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """One layer with its norm, without the neurons that come so near the threshold that rounding may flip them."""
    torch.manual_seed(0)
    x = torch.randn(4, 8, 48, 12, 12).to(device, dtype)
    layer = LIF(0.6, 0.9, norm=BNTT(48, 4), channels=48, learn_leak=True, backend="reference")
    layer.to(device, torch.promote_types(dtype, torch.float32))
    with torch.no_grad(), record(plain := copy.deepcopy(layer), membrane=True) as trace:
        plain(x)
    clear = (trace.membranes[""] - 0.6).abs().amin(0) > 1e-4
    ours = copy.deepcopy(layer)
    ours.backend = backend
    return _errors(ours, layer, x, lambda spikes: spikes * clear)


def network(backend: Backend, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """A whole network, with pools in the kernels, packed spikes and recomputing. Only float64 flips no spike."""
    torch.manual_seed(0)
    ours = vgg9_bntt(3, 16, width=0.25, neuron=functools.partial(LIF, backend=backend)).to(device, dtype)
    plain = copy.deepcopy(ours)
    plain.use_reference()
    ours.recompute = True
    return _errors(ours, plain, torch.randn(16, 3, 16, 16).to(device, dtype))


def recomputation(backend: Backend, device: torch.device, precision: str) -> tuple[dict[str, float], list[str]]:
    """``recompute`` against keeping, as in training, and the convolutions that backward did not run again.

    Both take the same kernels, so forward flips no spike. In float64 cuDNN's layout lets little be recomputed.
    """
    torch.manual_seed(0)
    ours = vgg9_bntt(3, 16, width=0.25, neuron=functools.partial(LIF, backend=backend)).to(device)
    plain, calls = copy.deepcopy(ours), Counter[str]()
    ours.recompute = True
    for name, layer in ours.named_modules():
        if isinstance(layer, nn.Conv2d):  # A hook would turn recomputing off.
            vars(layer)["_conv_forward"] = _counting(layer._conv_forward, calls, name)
    errors = _errors(ours, plain, torch.randn(16, 3, 16, 16).to(device), precision=precision)
    return errors, [name for name, count in calls.items() if count < 2]


def _counting(function: Callable[..., Tensor], calls: Counter[str], name: str) -> Callable[..., Tensor]:
    def counted(*arguments: Tensor | None) -> Tensor:
        calls[name] += 1
        return function(*arguments)

    return counted


def convolution(backend: Backend, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Winograd's method against PyTorch's convolution. Empty where this processor would never take it."""
    torch.manual_seed(0)
    ours, plain = (kind(128, 128, 3, padding=1, bias=False).to(device, dtype) for kind in (_Winograd, _Widened))
    plain.load_state_dict(ours.state_dict())
    x = torch.randn(64, 128, 14, 16).to(device, dtype)
    return _errors(ours, plain, x) if winograd_wins(x, ours.weight) else {}


class _Winograd(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return convolve(input, self.weight)


class _Widened(nn.Conv2d):
    """Without instructions for bfloat16, PyTorch's own sums in it, and is then the less exact of the two."""

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input.float(), self.weight.float(), None).to(input.dtype)


def _errors(
    ours: nn.Module,
    plain: nn.Module,
    x: Tensor,
    select: Callable[[Tensor], Tensor] = lambda y: y,
    precision: str = "fp32",
) -> dict[str, float]:
    def results(module: nn.Module) -> dict[str, Tensor]:
        leaves = {"the input": x.clone().requires_grad_(), **dict(module.named_parameters())}
        with autocast(x.device, precision):
            y = select(module(leaves["the input"]))
        grads = torch.autograd.grad(y, list(leaves.values()), torch.arange(y.numel()).sin().view(y.shape).to(y))
        named = {f"the gradient of {key}": grad for key, grad in zip(leaves, grads, strict=True)}
        return {"the output": y.detach(), **dict(module.named_buffers()), **named}

    return relative_errors(results(ours), results(plain))


def relative_errors(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    """NaN where the expected tensor is not finite."""
    return {
        key: float((found[key] - value).abs().max() / value.abs().max().clamp_min(1)) for key, value in expected.items()
    }
