"""Whole numbers in float32, computed exactly as int32 would, with straight-through gradients."""

from torch import Tensor

ONE = 4096
"""A decay is a whole number over this."""
LARGEST_STATE = 2**23
"""So the sum of two is still exact."""


def through(value: Tensor, proxy: Tensor) -> Tensor:
    """``value``, with the gradient of ``proxy``."""
    return value.detach() + (proxy - proxy.detach()) if proxy.requires_grad else value


def decayed(x: Tensor, decay: Tensor) -> Tensor:
    """``x · decay / ONE``, rounded towards 0, which a negative ``x`` then reaches too. No part exceeds 24 bits."""
    high = (x.detach() / ONE).trunc()
    rest = (x - high * ONE) * decay / ONE
    return high * decay + through(rest.detach().trunc(), rest)


def saturated(x: Tensor) -> Tensor:
    """A sum of two terms may come here rounded, but only if it is beyond the bounds."""
    return x.clamp(-LARGEST_STATE, LARGEST_STATE)
