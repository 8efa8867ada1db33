"""Causal convolution over the steps of a sequence, from each feature to each.

Both functions take ``x``, ``[K - 1 + T, B, I]``, whose first steps are those before the sequence, and a ``kernel``
``[K, O, I]``, whose tap ``k`` weighs the input of ``k`` steps ago. They give ``[T, B, O]``.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from snn.ops.backend import needs_plain_operations

_FEWEST_TAPS, _FEWEST_ROWS = 8, 512  # Below these, the transforms cost more than they save.
_BLOCK = 4  # In lengths of the kernel. The transforms' cost for each step grows with it.


def convolve(x: Tensor, kernel: Tensor) -> Tensor:
    """As an image of steps by samples, which is channels-last as it lies."""
    weight = kernel.flip(0).permute(1, 2, 0)[..., None]
    weight = weight.clone(memory_format=torch.channels_last)  # With one output its strides would fit neither layout.
    return functional.conv2d(x[None].permute(0, 3, 1, 2), weight).permute(0, 2, 3, 1).squeeze(0)


def spectra_win(x: Tensor, kernel: Tensor) -> bool:
    """Whether ``convolve_spectra`` is faster, and as precise."""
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
