"""What a step adds at its peak to the weights, the optimiser's state and the input."""

import ctypes
import gc
import itertools
import os
import platform
from collections.abc import Callable
from pathlib import Path

import torch

_PROCESS = Path("/proc/self")


def peak_tensors(step: Callable[[], object], device: torch.device) -> int:
    """In bytes, as PyTorch's allocator counts them."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would announce each start and stop.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step()
    assert profile.profiler is not None
    assert profile.profiler.kineto_results is not None
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def start_resident() -> int | None:
    """Give freed memory back, and start a new peak. Returns the resident bytes, or ``None`` without Linux and glibc."""
    if platform.libc_ver()[0] != "glibc":
        return None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # What earlier steps left in the heap would hide as much of the peak.
    try:
        (_PROCESS / "clear_refs").write_text("5")
    except OSError:
        return None
    return peak_resident()


def peak_resident() -> int:
    fields = dict(line.split(":", 1) for line in (_PROCESS / "status").read_text().splitlines())
    return 1024 * int(fields["VmHWM"].split()[0])
