"""Augmentations of a batch ``[B, ..., H, W]``, each sample by its own draw and alike at all its steps."""

import torch
import torch.nn.functional as F
from torch import Tensor


def crop_and_flip(inputs: Tensor, draws: Tensor, padding: int) -> Tensor:
    """``draws`` is int64 ``[B, 3]``: the crop's top and left in the padded image, and 1 for a flip."""
    height, width = inputs.shape[-2:]
    padded = F.pad(inputs.flatten(1, -3), [padding] * 4)
    top, left, flipped = draws[:, :, None].unbind(1)
    rows = top + torch.arange(height, device=inputs.device)
    columns = left + torch.arange(width, device=inputs.device)
    columns = torch.where(flipped.bool(), columns.flip(1), columns)
    pixels = (rows[:, :, None] * padded.shape[-1] + columns[:, None, :]).flatten(1)
    return padded.flatten(2).gather(2, pixels[:, None].expand(-1, padded.shape[1], -1)).view(inputs.shape)


def cut_out(inputs: Tensor, centres: Tensor, size: int) -> Tensor:
    """Zero a square, which may reach over the edge (DeVries and Taylor, 2017)."""
    first = _pixel(inputs, centres) - size // 2
    return inputs.masked_fill(_broadcast(_box(inputs, first, first + size), inputs), 0)


def mix_up(inputs: Tensor, others: Tensor, shares: Tensor) -> Tensor:
    """``share * input + (1 - share) * other`` (Zhang et al., 2018)."""
    return others.lerp(inputs, _broadcast(shares, inputs))


def cut_mix(inputs: Tensor, others: Tensor, shares: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Paste in a box of ``1 - share`` of the area (Yun et al., 2019). Also gives the shares once it is clipped."""
    half = torch.stack([(0.5 * (1 - shares).sqrt() * side).long() for side in inputs.shape[-2:]], 1)
    centre = _pixel(inputs, centres)
    box = _box(inputs, centre - half, centre + half)
    return torch.where(_broadcast(box, inputs), others, inputs), 1 - box.float().mean((1, 2))


def _pixel(inputs: Tensor, points: Tensor) -> Tensor:
    """Rows and columns ``[B, 2]`` from fractions of the height and the width."""
    return torch.stack([(points[:, axis] * side).long() for axis, side in enumerate(inputs.shape[-2:])], 1)


def _box(inputs: Tensor, first: Tensor, end: Tensor) -> Tensor:
    places = [torch.arange(side, device=inputs.device) for side in inputs.shape[-2:]]
    rows, columns = (
        (place >= first[:, axis, None]) & (place < end[:, axis, None]) for axis, place in enumerate(places)
    )
    return rows[:, :, None] & columns[:, None, :]


def _broadcast(values: Tensor, inputs: Tensor) -> Tensor:
    """``[B]`` or ``[B, H, W]``, shaped to broadcast against ``inputs``."""
    return values.view(len(values), *[1] * (inputs.dim() - values.dim()), *values.shape[1:])
