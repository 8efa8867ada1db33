"""How backward keeps the states of a long sequence in about 2√T slots.

The steps fall into segments. A first sweep leaves the state before segment ``s`` in slot ``s``. Then, from the last
segment to the first, the state before its step ``k`` is recomputed into slot ``s + k``, which is free by then.
"""

import math

_WHOLE = 32  # steps, up to which a first sweep would cost more than it saves


def segments(steps: int) -> tuple[int, int]:
    """The length of a segment, and the number of slots."""
    length = steps if steps <= _WHOLE else math.isqrt(steps - 1) + 1
    return length, -(-steps // length) + length
