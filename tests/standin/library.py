"""Building the stand-in's libraries, and calling ``devices.cpp``."""

import hashlib
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

_SOURCE = Path(__file__).with_name("devices.cpp")
_TORCH = (2, 14)  # The stand-in uses private parts of this version.


class Unavailable(Exception):
    """Says why there can be no stand-in on this machine."""


def build() -> Path:
    """The shared library, compiled at its first use."""
    if sys.platform != "linux" or torch.version.cuda is None or importlib.util.find_spec("triton") is None:
        raise Unavailable("The stand-in needs Linux, and PyTorch's CUDA build with Triton.")
    if tuple(map(int, torch.__version__.split(".")[:2])) < _TORCH:
        raise Unavailable(f"The stand-in needs PyTorch {_TORCH[0]}.{_TORCH[1]}, not {torch.__version__}.")
    if shutil.which("g++") is None:
        raise Unavailable("The stand-in needs g++.")
    root = Path(torch.__file__).parent
    return compiled(_SOURCE, "devices.so", ["-std=c++20", f"-I{root}/include"], f"-L{root}/lib", "-lc10", "-ltorch_cpu")


def compiled(source: Path, name: str, flags: list[str], *libraries: str) -> Path:
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    library = source.parent / "__pycache__" / f"{torch.__version__}-{digest}" / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            command = ["g++", "-shared", "-fPIC", *flags, str(source), "-o", str(partial), *libraries]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise Unavailable(f"g++ cannot build the stand-in: {done.stderr[-500:]}")
            partial.rename(library)
    return library


def on_host(tensor: Tensor) -> Tensor:
    """The same memory as a tensor of the CPU."""
    return torch.ops.standin.relabel.default(tensor, -1)


def on_card(tensor: Tensor, index: int) -> Tensor:
    return torch.ops.standin.relabel.default(tensor, index)


def become(tensor: Tensor, other: Tensor) -> None:
    """Give ``tensor`` the memory and the shape of ``other``."""
    torch.ops.standin.become.default(tensor, other)


def exchange_device(index: int) -> int:
    """Make ``index`` current unless it is negative. Returns the device that was current."""
    return torch.ops.standin.exchange.default(index)


def current_device() -> int:
    return exchange_device(-1)
