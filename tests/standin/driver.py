"""Triton's own compiler and launcher over ``libcuda.c``, with a check of what reaches that."""

import ctypes
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.nvidia.driver import include_dirs
from triton.compiler import CompiledKernel

from tests.standin.library import compiled

_TYPES = {"u8": ctypes.c_int8, "u32": ctypes.c_int32, "u64": ctypes.c_int64, "f32": ctypes.c_float}
_SCRATCH = 2  # pointers that Triton adds after a kernel's own arguments
_SHARED = {(7, 5): 64, (8, 0): 163, (9, 0): 227, (10, 0): 227}  # KiB for a block. Other cards have 99.
_OnLaunch = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))


def mock_driver(compute: Callable[[Any, tuple[int, ...], tuple[Any, ...]], None]) -> None:
    """From now on, a launch raises unless its kernel would have found each argument as Python gave it.

    ``compute`` then gets the kernel's Python function, its grid and its arguments.
    """
    flags = ["-x", "c", f"-I{include_dirs[0]}", "-Wl,-soname,libcuda.so.1"]
    path = compiled(Path(__file__).with_name("libcuda.c"), "libcuda.so.1", flags)
    os.environ["TRITON_LIBCUDA_PATH"] = str(path.parent)
    library = ctypes.CDLL(str(path))  # The loader now takes it for any libcuda.so.1.
    ctypes.c_int.in_dll(library, "shared_limit").value = _SHARED.get(torch.cuda.get_device_capability(), 99) << 10
    triton.runtime.driver.active.get_current_stream = lambda index: 0
    launcher = CompiledKernel.run.fget

    def checked(kernel: CompiledKernel) -> Any:
        def run(*args: Any) -> None:
            header = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
            types, found = [_TYPES[name] for name in re.findall(r"\.param \.(\w+)", header)[:-_SCRATCH]], []
            read = _OnLaunch(lambda at: found.extend(kind.from_address(at[n]).value for n, kind in enumerate(types)))
            ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(read, ctypes.c_void_p).value
            launcher(kernel)(*args)
            signature = kernel.src.signature.values()
            grid, own = args[:3], args[-len(signature) :]
            given = list(_passed(signature, own))
            if 0 not in grid and str(found) != str(given):  # An empty grid is not launched, and a NaN is a NaN.
                raise ValueError(f"{kernel.name} was given {given}, but would have found {found}")
            compute(kernel.src.fn.fn, grid, own)

        return run

    CompiledKernel.run = property(checked)


def _passed(signature: Iterable[Any], arguments: Iterable[Any]) -> Iterator[float]:
    """Those that are no constants of the compiled code."""
    for kind, value in zip(signature, arguments, strict=True):
        if isinstance(kind, tuple):
            yield from _passed(kind, value)
        elif isinstance(value, Tensor):
            yield value.data_ptr()
        elif kind != "constexpr":
            yield ctypes.c_float(value).value if isinstance(value, float) else int(value)
