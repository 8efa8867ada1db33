"""Calling a Numba kernel on tensors, with PyTorch's threads."""

from types import ModuleType
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor


def count_parts(work: int, least: int) -> int:
    """The number of workers for ``work``, if each is to have ``least`` of it."""
    return max(1, min(torch.get_num_threads(), work // least))


def as_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def launch(kernels: ModuleType, name: str, parts: int, *args: Any) -> None:
    args = tuple(as_array(arg) if isinstance(arg, Tensor) else arg for arg in args)
    if parts == 1:
        # This is also the way of a forked data worker, which has one thread and would die in a parallel kernel.
        getattr(kernels, name)(0, 1, args)
        return
    threads, numba_threads = torch.get_num_threads(), numba.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    try:
        getattr(kernels, f"{name}_parallel")(parts, args)
    finally:
        numba.set_num_threads(numba_threads)
        if torch.get_num_threads() != threads:  # Numba shares PyTorch's OpenMP runtime, and resets it at its start.
            torch.set_num_threads(threads)
