"""Augmentations of a batch of sequences ``[B, T, ...]``. A sample's result does not depend on how far it is padded."""

import math

import torch
from torch import Tensor

from snn.layers.padding import IGNORED


def shift_in_time(values: Tensor, shifts: Tensor, lengths: Tensor | None, fill: float) -> Tensor:
    """Delay each sequence by its shift, of at most half its length. It keeps that length, and ``fill`` moves in."""
    ends = (torch.full_like(shifts, values.shape[1]) if lengths is None else lengths)[:, None]
    steps = torch.arange(values.shape[1], device=values.device)
    sources = steps - shifts[:, None].clamp(-(ends // 2), ends // 2)
    empty = (sources < 0) | (sources >= ends) | (steps >= ends)
    moved = values[torch.arange(len(values), device=values.device)[:, None], sources.masked_fill(empty, 0)]
    return moved.masked_fill_(empty.view(*empty.shape, *[1] * (values.dim() - 2)), fill)


def shift_labels(labels: Tensor, shifts: Tensor, lengths: Tensor | None) -> Tensor:
    """The same for labels at each step. A step that moves in has none."""
    return shift_in_time(labels, shifts, lengths, math.nan if labels.is_floating_point() else IGNORED)


def drop_events(inputs: Tensor, seeds: Tensor, probability: float) -> Tensor:
    """Take the share ``probability`` of each cell's count, rounded up or down at random: a lone event goes or stays.

    ``seeds`` is int64 ``[B, 2]``, under 2 ** 31.

    A cell's draw is the product of a hash of its step and one of its place. That is the same on every device, as no
    generator is, and takes one pass over the batch.
    """
    steps, places = _odd_hashes(seeds[:, 0], inputs.shape[1]), _odd_hashes(seeds[:, 1], math.prod(inputs.shape[2:]))
    hashes = steps[:, :, None] * places[:, None, :]  # The product wraps around.
    draws = (hashes >> 9).view(inputs.shape) / 2**23 + 0.5  # So few bits, that no draw is rounded to 1.
    return inputs - (inputs * probability + draws).floor()


def _odd_hashes(seeds: Tensor, count: int) -> Tensor:
    """int32 ``[B, count]``. An odd factor loses none of the other's bits."""
    x = seeds[:, None] + torch.arange(count, device=seeds.device)
    for _ in range(3):
        x = (x ^ (x >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return ((x ^ (x >> 16) | 1) - 2**31).int()
