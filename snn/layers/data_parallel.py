"""Refusing ``nn.DataParallel`` where it would cut a sequence along time."""

import traceback

from torch import nn

from snn.errors import InputError
from snn.layers.axes import with_the_same_axes


def cut_axis(layer: nn.Module, default: int | None = None) -> int | None:
    """While ``layer`` is being replicated: the axis along which its input is cut, or ``None`` where nobody can tell.

    PyTorch tells a module neither the axis nor what encloses it, so both are read from the caller. ``default`` is for
    a caller that is no ``nn.DataParallel``.
    """
    for frame, _ in traceback.walk_stack(None):
        if isinstance(wrapper := frame.f_locals.get("self"), nn.DataParallel):
            return wrapper.dim if layer in with_the_same_axes(wrapper.module) else None
    return default


def check_cut(layer: nn.Module, axis: int | None, samples_in: int = 1, samples_out: int = 1) -> None:
    """It cuts the input and joins the outputs along one ``axis``, which must hold the samples in both."""
    if axis is not None and not axis == samples_in == samples_out:
        raise InputError(
            f"nn.DataParallel cuts and joins axis {axis}, but {type(layer).__name__} has the samples on axis "
            f"{samples_in} of its input and on axis {samples_out} of its output: sequences are [T, B, ...]. Use "
            "DistributedDataParallel under torchrun, as in: torchrun --nproc-per-node 2 -m snn train."
        )
