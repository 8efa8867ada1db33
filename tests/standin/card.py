"""What the devices were asked to do."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

from torch import Tensor

_PACKAGE = f"{Path(__file__).parents[2] / 'snn'}/"


class Capture(Protocol):
    def is_here(self) -> bool: ...

    def record(self, kernel: Callable[[], Any], tensors: Sequence[Tensor]) -> Any: ...

    def allocated(self, tensor: Tensor) -> None: ...


@dataclass
class Card:
    """A launch is one of PyTorch's operations, a Triton kernel or a graph's replay."""

    launches: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By the kernel's name, and the line of snn that asked for it."""
    syncs: Counter[tuple[str, str]] = field(default_factory=Counter)
    touched: set[int] = field(default_factory=set)
    """The devices that ran anything."""
    refuses_syncs: bool = False
    skips_triton: bool = False
    """Triton's kernels are then only counted, and their outputs are zeros."""
    recording: Capture | None = None

    @property
    def capture(self) -> Capture | None:
        """The one that this thread's work goes into."""
        return self.recording if self.recording is not None and self.recording.is_here() else None

    def clear(self) -> None:
        self.launches, self.syncs, self.touched = Counter(), Counter(), set()

    def launch(self, name: str, count: int = 1) -> None:
        if self.capture is None:
            self.launches[name, _site()] += count

    def run(self, kernel: Callable[[], Any], tensors: Sequence[Tensor]) -> Any:
        """``kernel`` returns what it computed from ``tensors``, in host tensors."""
        return kernel() if self.capture is None else self.capture.record(kernel, tensors)

    def sync(self, name: str) -> None:
        if self.capture is not None:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({name})")
        self.syncs[name, _site()] += 1
        if self.refuses_syncs:
            raise RuntimeError(f"called a synchronizing CUDA operation: {name}")


def _site() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(_PACKAGE)}:{frame.f_lineno}" if frame else "autograd"
