"""The resident memory of this process, as the operating system counts it."""

import ctypes
import gc
import platform
from pathlib import Path

_PROCESS = Path("/proc/self")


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
