"""Ratios between times that were taken in pairs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from snn.report.groups import Estimate


class Ratio(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        digits = 2 if self.value < 10 else 1
        return f"{self.value:.{digits}f} ({self.low:.{digits}f} to {self.high:.{digits}f})"


def paired_ratio(above: Sequence[float], below: Sequence[float]) -> Ratio:
    """The geometric mean of the rounds' ratios, with Student's 95% interval on their logarithms.

    A slow spell of the machine lengthens both times of a round by one factor, which the ratio cancels.
    """
    logs = Estimate([math.log(a / b) for a, b in zip(above, below, strict=True)])
    if logs.mean is None or logs.interval is None:
        raise ValueError("An interval takes two rounds or more.")
    return Ratio(math.exp(logs.mean), *map(math.exp, logs.interval))
