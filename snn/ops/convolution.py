"""Faster convolutions, each with the rule for when it wins: Winograd's over images, and causal ones over steps."""

import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snn.ops.backend import is_eager, needs_plain_operations
from snn.ops.rows import needs_plain_gradient, operator
from snn.private import constant_result, cpu_has_amx

# The least channels, pixels for each plane, tiles times channels in and out, and factor saved on the multiplications,
# from which Winograd's transforms and calls pay. PyTorch's own is about twice as fast in bfloat16, and this one is not.
_LEAST = {torch.float32: (16, 2, 3 << 17, 1.1), torch.bfloat16: (64, 228, 1 << 24, 2.5)}
_FILTERS = ((3, 3, 1), (3, 3, 2), (1, 3, 1), (1, 5, 1), (1, 7, 1))  # with their strides
_FEWEST_TAPS, _FEWEST_ROWS = 8, 512  # Below these, Fourier transforms cost more than they save.
_BLOCK = 4  # In lengths of the kernel. The transforms' cost for each step grows with it.


def winograd_wins(x: Tensor, weight: Tensor, stride: int = 1) -> bool:
    """It goes by shapes, types and the instruction set alone, never by a timing, so that a seed still fixes a run."""
    if x.dim() != 4 or not (x.is_cpu and weight.is_cpu) or needs_plain_operations(x):
        return False
    (images, channels, height, width), (outputs, inputs, tall, wide) = x.shape, weight.shape
    if not (x.dtype == weight.dtype or torch.is_autocast_enabled("cpu")) or not _suits_processor(_computed_in(x)):
        return False
    if (tall, wide, stride) not in _FILTERS or height % stride != 0 or width % stride != 0 or channels != inputs:
        return False
    least_channels, least_pixels, least_work, least_saving = _LEAST[_computed_in(x)]
    height, width = height // stride, width // stride
    _, planes, tiles = _tiling(height, width, (tall, wide), stride)
    return (
        channels % (least_channels // 2) == 0
        and outputs % (least_channels // 2) == 0
        and min(channels, outputs) >= least_channels
        and images * height * width >= least_pixels * planes
        and images * tiles * planes * channels * outputs >= 36 * least_work
        and tall * wide * height * width >= (least_saving + 16 / channels + 16 / outputs) * tiles * planes
    )


def _tiling(height: int, width: int, taps: Sequence[int], stride: int) -> tuple[int, int, int]:
    """The side of the tiles that cover an output image with the fewest products, their planes and their number."""
    if taps[0] == 1:
        return 4, 3 + taps[1], height * ((width + 3) // 4)
    best = 0, 0, 0
    for side in (4, 3, 2):
        planes, tiles = (side * stride + 3 - stride) ** 2, ((height + side - 1) // side) * ((width + side - 1) // side)
        if side == 4 or planes * tiles < best[1] * best[2]:
            best = side, planes, tiles
    return best


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1) -> Tensor:
    """``conv2d`` with a padding of half the filter, channels-last, where ``winograd_wins``. Sums are in float32."""
    dtype = _computed_in(x)
    run = _Convolve.apply if is_eager(x) and type(weight) in (Tensor, nn.Parameter) else _convolve
    y = run(x.to(dtype).movedim(1, -1).contiguous(), weight.to(dtype), stride, False)
    return (y if bias is None else y.add_(bias.to(dtype))).movedim(-1, 1)


def _computed_in(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") and x.dtype != torch.float64 else x.dtype


@constant_result
def _suits_processor(dtype: torch.dtype) -> bool:
    """It is tuned for x86 vectors. In bfloat16, matrix units (AMX) are faster than any of them."""
    vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    types = (torch.float32,) if cpu_has_amx() else (torch.float32, torch.bfloat16)
    return vectors and dtype in types and importlib.util.find_spec("llvmlite") is not None


def _winograd(x: Tensor, weight: Tensor, stride: int, reverse: bool) -> Tensor:
    """With ``reverse``, it carries a gradient back through the convolution with these weights."""
    from snn.ops.cpu import winograd

    height, width = (size if reverse else size // stride for size in x.shape[1:3])
    side = _tiling(height, width, weight.shape[2:], stride)[0]
    return winograd.convolve(x.contiguous(), weight, side, stride, reverse)


def _winograd_gradient(x: Tensor, grad: Tensor, stride: int, taps: list[int]) -> Tensor:
    from snn.ops.cpu import winograd

    side = _tiling(grad.shape[1], grad.shape[2], taps, stride)[0]
    return winograd.weight_gradient(x.contiguous(), grad.contiguous(), side, stride, taps)


_convolve, _weight_gradient = operator("convolve")(_winograd), operator("convolve_weight_gradient")(_winograd_gradient)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _convolve_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), (stride, reverse), needs = ctx.saved_tensors, ctx.options, ctx.needs_input_grad
    grad, alone = grad.contiguous(), is_eager(grad) and not needs_plain_gradient(grad)
    to_input, to_weight = (_winograd, _winograd_gradient) if alone else (_convolve, _weight_gradient)
    pair: tuple[Tensor, Tensor] = (grad, x) if reverse else (x, grad)
    grad_weight = to_weight(*pair, stride, weight.shape[2:]) if needs[1] else None
    del x, pair  # If x was unpacked for this, it is gone before its gradient takes as much again.
    return to_input(grad, weight, stride, not reverse) if needs[0] else None, grad_weight, None, None


class _Convolve(torch.autograd.Function):
    """The operator without the dispatcher, for a call that nothing watches."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs, output := _winograd(*inputs))
        return output

    backward = staticmethod(_convolve_backward)


def _weight_gradient_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    (x, grad), stride = ctx.saved_tensors, ctx.options[0]
    return _convolve(grad, upstream, stride, True), _convolve(x, upstream, stride, False), None, None


@torch.library.register_fake(_convolve)
def _(x: Tensor, weight: Tensor, stride: int, reverse: bool) -> Tensor:
    sides = (size * stride if reverse else size // stride for size in x.shape[1:3])
    return x.new_empty(x.shape[0], *sides, weight.shape[reverse])


torch.library.register_fake(_weight_gradient, lambda x, grad, _, taps: x.new_empty(grad.shape[3], x.shape[3], *taps))
torch.library.register_autograd(_convolve, _convolve_backward, setup_context=_save)
torch.library.register_autograd(_weight_gradient, _weight_gradient_backward, setup_context=_save)


def convolve_causal(x: Tensor, kernel: Tensor) -> Tensor:
    """From ``[K - 1 + T, B, I]``, whose first steps are those before the sequence, to ``[T, B, O]``.

    Tap ``k`` of the ``kernel``, ``[K, O, I]``, weighs the input of ``k`` steps ago. The input is taken for an image of
    steps by samples, which is channels-last as it lies.
    """
    weight = kernel.flip(0).permute(1, 2, 0)[..., None]
    weight = weight.clone(memory_format=torch.channels_last)  # With one output its strides would fit neither layout.
    return functional.conv2d(x[None].permute(0, 3, 1, 2), weight).permute(0, 2, 3, 1).squeeze(0)


def spectra_win(x: Tensor, kernel: Tensor) -> bool:
    """Whether ``convolve_spectra`` is faster than ``convolve_causal``, and as precise."""
    if not x.is_cpu or torch.is_autocast_enabled("cpu") or x.dtype.itemsize < 4 or needs_plain_operations(x):
        return False
    steps = len(x) - len(kernel) + 1
    return steps >= len(kernel) >= _FEWEST_TAPS and steps * x.shape[1] >= _FEWEST_ROWS


def convolve_spectra(x: Tensor, kernel: Tensor) -> Tensor:
    """By overlap-save: one product of matrices for each frequency. A block's rounding errors reach all of its steps.

    The Fourier transforms are products of matrices too, which at these lengths beat ``torch.fft``.
    """
    (taps, outputs, inputs), batch, steps = kernel.shape, x.shape[1], len(x) - len(kernel) + 1
    blocks = -(-steps // (_BLOCK * taps))
    hop = -(-steps // blocks)
    size = hop + taps - 1
    if blocks > 1:
        places = torch.arange(size)[:, None] + hop * torch.arange(blocks)
        x = functional.pad(x, (0, 0, 0, 0, 0, blocks * hop - steps)).index_select(0, places.flatten())

    frequencies = torch.arange(size // 2 + 1, dtype=torch.float64)[:, None]
    angles = 2 * math.pi / size * frequencies * torch.arange(size)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    waves, turned = torch.stack([cos, sin], 1), torch.stack([sin, -cos], 1)
    # Each frequency also stands for its negative, except those that are their own.
    shares = ((2 - (2 * frequencies % size == 0).to(x.dtype)) / size)[..., None]

    spectra = (waves.flatten(0, 1) @ x.reshape(size, -1)).view(len(waves), -1, inputs)

    def part(wave: Tensor, back: Tensor) -> Tensor:
        """What the real or the imaginary part of the kernel's spectrum adds."""
        gains = (wave[:, :taps] @ kernel.flatten(1)).view(-1, outputs, inputs)
        return (shares * back)[..., taps - 1 :].flatten(0, 1).T @ (spectra @ gains.mT).view(2 * len(waves), -1)

    y = part(cos, waves) + part(sin, turned)
    return y.view(hop, blocks, batch, outputs).transpose(0, 1).flatten(0, 1)[:steps]
