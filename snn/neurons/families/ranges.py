"""Initial values that differ from channel to channel."""

import math

import torch
from torch import Tensor

from snn.errors import InputError, check_count, check_range

Range = tuple[float, float]


def check_ends(name: str, ends: Range, low: float = -math.inf, *, exclude_low: bool = False) -> None:
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise InputError(f"{name}={ends!r} is no range: give its two ends, the lower one first.")
    for end in ends:
        check_range(name, end, low, exclude_low=exclude_low)
    if ends[0] > ends[1]:
        raise InputError(f"{name}={list(ends)} is the wrong way round: give the lower end first.")


def uniform(features: int, ends: Range) -> Tensor:
    check_count("features", features)
    return torch.empty(features).uniform_(*ends)
