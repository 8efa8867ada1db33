"""Binning a recording's events into frames of counts."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from snn.errors import InputError, check_count, check_positive

BinBy = Literal["time", "count"]


@dataclass(frozen=True)
class Binning:
    """``sensor`` is width, height and polarities. No event is counted in more than one cell.

    Frames span equal times from the first event to the last, or hold equal numbers of events.
    With ``bin_ms`` each spans that long, from the first event on, and events after the last frame are left out.
    ``downsample`` adds up squares of that many pixels a side.
    """

    sensor: tuple[int, int, int]
    timesteps: int
    bin_by: BinBy = "time"
    downsample: int = 1
    bin_ms: float | None = field(default=None, repr=False)  # The repr names the caches, older ones too.

    def __post_init__(self) -> None:
        check_count("data.downsample", self.downsample)
        if self.bin_ms is not None:
            check_positive("data.bin_ms", self.bin_ms)
            if self.bin_by != "time":
                raise InputError(f"data.bin_ms does not go with data.bin_by={self.bin_by}: leave one of them out.")

    @property
    def shape(self) -> tuple[int, ...]:
        """``[T, polarities, H, W]``, or ``[T, W]`` for a row of channels such as a cochlea's."""
        width, height = (math.ceil(side / self.downsample) for side in self.sensor[:2])
        return (self.timesteps, width) if self.sensor[1:] == (1, 1) else (self.timesteps, self.sensor[2], height, width)

    def frames(self, events: np.ndarray) -> np.ndarray:
        """int16 counts, from a structured array with ``t``, ``x`` and, if the sensor has them, ``y`` and ``p``.

        ``t`` is in microseconds, as all of Tonic's datasets give it.
        """
        if len(events) == 0:
            return np.zeros(self.shape, np.int16)
        events = events.reshape(-1)  # MATLAB's files give a column.
        width, height, polarities = self.sensor
        x = events["x"].astype(np.int64)
        y = events["y"].astype(np.int64) if height > 1 else np.zeros_like(x)
        if len(outside := np.flatnonzero((x < 0) | (x >= width) | (y < 0) | (y >= height))):
            raise InputError(f"has an event at x={x[outside[0]]}, y={y[outside[0]]}, off its {width} x {height} sensor")
        cell = [self._steps(events["t"]), x // self.downsample]
        if len(self.shape) == 4:
            cell[1:1] = (events["p"] > 0) * (polarities - 1), y // self.downsample
        kept = slice(None) if self.bin_ms is None else cell[0] < self.timesteps
        cells = np.ravel_multi_index(tuple(axis[kept] for axis in cell), self.shape)
        counts = np.bincount(cells, minlength=math.prod(self.shape))
        if counts.max() > np.iinfo(np.int16).max:
            finer = "raise timesteps" if self.bin_ms is None else "lower data.bin_ms"
            raise InputError(f"has over 32,767 events in one cell of a frame: {finer}, or lower data.downsample")
        return counts.astype(np.int16).reshape(self.shape)

    def length(self, events: np.ndarray) -> int:
        """The frames that would hold every event. Only with ``bin_ms`` can it differ from ``timesteps``."""
        if self.bin_ms is None:
            return self.timesteps
        return int(self._steps(events["t"]).max()) + 1 if len(events) else 1

    def _steps(self, times: np.ndarray) -> np.ndarray:
        if self.bin_by == "count":
            return times.argsort(kind="stable").argsort() * self.timesteps // len(times)
        elapsed = (times - times.min()).astype(np.float64)
        if self.bin_ms is not None:  # Rounded, since 1000 * 1.1 is not quite 1100.
            return (elapsed // round(1000 * self.bin_ms, 9)).astype(np.int64)
        # The last event lies on the far edge of the last frame, and belongs to it.
        return np.minimum(elapsed * self.timesteps // (elapsed.max() or 1), self.timesteps - 1).astype(np.int64)
