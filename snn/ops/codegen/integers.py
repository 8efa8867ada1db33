"""The kernels hold integers as floats, so an operation on integers is fused only where that is sure to be exact.

An integer tensor's *size* bounds its magnitude. It is infinite if the kernel may hold a rounded value.
"""

import math
from collections.abc import Sequence

EXACT = 2**24
TRUNCATED = 2.0**63
"""The size of an integer that was cast from a float."""

_COMPARING = {"lt", "le", "gt", "ge", "eq", "ne"}
_CHOOSING = {"where", "masked_fill", "maximum", "minimum", "clamp", "clamp_min", "clamp_max", "relu", "abs", "neg"}
_CHOOSING |= {"floor", "ceil", "trunc", "round"}


def size_of_number(number: float) -> float:
    return abs(number) if abs(number) < EXACT else math.inf


def size_of_result(name: str, sizes: Sequence[float]) -> float | None:
    """From the ``sizes`` of the operands, or ``None`` where the kernel's result may be another than PyTorch's."""
    if name in _COMPARING:  # Rounding takes no large value across a small one.
        return 1 if min(sizes) < EXACT or max(sizes) < math.inf else None
    if name.startswith(("logical_", "is")) or name in ("sign", "sgn"):
        return 1
    if name in _CHOOSING:
        return max(sizes[1:] if name == "clamp" and len(sizes) == 3 else sizes)
    if name in ("remainder", "fmod"):
        size = sizes[1] if sizes[0] < math.inf else math.inf
    elif name in ("add", "sub", "rsub"):
        size = (sizes[0] + sizes[1]) * max(sizes[2], 1)
    else:
        size = {"mul": math.prod(sizes), "div": max(sizes), "floor_divide": max(sizes)}.get(name, math.inf)
    return size if size < EXACT else None
