"""What layers refuse: an input that is no sequence, and a norm or a wrapper that would misread its axes."""

import traceback
from collections.abc import Iterator

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence

from snn.errors import InputError
from snn.layers.introspection import written_in
from snn.private import TorchNorm, viewed


def check_tensor(layer: nn.Module, x: object) -> None:
    if isinstance(x, Tensor):
        return
    cure = "Convert it, as with torch.as_tensor."
    if isinstance(x, PackedSequence):
        cure = "Give torch.nn.utils.rnn.pad_packed_sequence(x)[0], and leave the padded steps out of the loss."
    elif isinstance(x, fx.Proxy):
        cure = "torch.fx cannot trace a layer that reads its input's shape: use torch.export, or eager quantisation."
    raise InputError(f"{type(layer).__name__} expects a tensor, but got the type {type(x).__name__}. {cure}")


def check_real(layer: nn.Module, x: Tensor) -> None:
    """A cast to the working type would drop the imaginary part."""
    check_tensor(layer, x)
    if x.is_complex():
        raise InputError(
            f"{type(layer).__name__} expects real numbers, but got the complex type {x.dtype}. "
            "Give x.real, x.abs(), or both parts as channels."
        )


def check_sequence(layer: nn.Module, x: Tensor, channels: int | None = None, *, real: bool = True) -> None:
    if not isinstance(x, Tensor) or (real and x.is_complex()):
        check_real(layer, x)
    wrong = x.dim() < 2 or x.shape[0] == 0 or (channels and (x.dim() < 3 or x.shape[2] != channels))
    one_step = (wrong and x.dim() == 2) or _is_one_step(layer, x)
    if wrong or one_step:
        raise InputError(
            f"{type(layer).__name__} expects [T, B, {channels or 'C'}, ...] with T of 1 or more, but got the shape "
            f"{list(x.shape)}.{_ONE_STEP if one_step else ''}"
        )


_ONE_STEP = (
    " If that is one step, its samples would be taken for time: give all steps at once, with PyTorch's layers in "
    "snn.OverTime, or in your own loop pass the state on, as in y, state = layer.scan(x[None], state). "
    "If axis 0 is time, add the missing axis, as in x[:, None]."
)
_OF_BATCHES = tuple(f"{name}Backward" for name in ("Addmm", "Mm", "Convolution", "NativeBatchNorm", "CudnnBatchNorm"))
_POOLS = ("MaxPool", "AvgPool", "AdaptiveAvgPool", "AdaptiveMaxPool")


def _is_one_step(layer: nn.Module, x: Tensor) -> bool:
    """Whether ``x`` is ``[B, C, ...]``. Its origin tells: two axes are a trace ``[T, N]`` only outside a network."""
    if torch.compiler.is_compiling():
        return False
    node = x.grad_fn
    while node is not None and node.name().startswith(_POOLS):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith(_OF_BATCHES):  # On a sequence, a reshape follows each of these.
        return True
    if x.dim() != 2:
        return False
    cut_out = (whole := viewed(x)).dim() > 2 and x.is_contiguous() and x.numel() < whole.numel()
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return cut_out or any(isinstance(caller, nn.Module) and caller is not layer for caller in callers)


def check_state(state: Tensor, x: Tensor, *steps: int) -> None:
    """It has the shape of one step of ``x``, or of so many ``steps``. That of another batch would broadcast."""
    if state.shape != (*steps, *x.shape[1:]) or state.device != x.device:
        raise InputError(
            f"The state has the shape {list(state.shape)} on {state.device}, but these steps need "
            f"{[*steps, *x.shape[1:]]} on {x.device}. Start a new batch with state=None."
        )


_USUAL_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm)
_OTHER_NORMS = (TorchNorm, nn.LocalResponseNorm, nn.CrossMapLRN2d)


def with_the_same_axes(module: nn.Module) -> Iterator[nn.Module]:
    """``module``, or the layers of a chain, for as long as the first two axes are sure to be those of its input."""
    for layer in _chain(module):
        yield layer
        if isinstance(layer, (nn.Flatten, nn.Unflatten)) or not written_in(layer.forward, "torch.nn.", "snn."):
            return  # A user's own forward may rearrange the axes.


def check_norm(norm: object) -> None:
    for layer in with_the_same_axes(norm) if isinstance(norm, nn.Module) else ():
        unchanged = written_in(layer.forward, "torch.nn.")
        if isinstance(layer, _USUAL_NORMS) or (isinstance(layer, _OTHER_NORMS) and unchanged):
            name = type(layer).__name__
            raise InputError(f"{name} would take the batch axis for the channels: give snn.OverTime({name}(...)).")


def _chain(module: nn.Module) -> Iterator[nn.Module]:
    """Opens ``nn.Sequential`` and ``snn.Sequential``, but not ``OverTime``, which joins the axes."""
    plain = type(module).forward is nn.Sequential.forward
    if isinstance(module, nn.Sequential) and (plain or written_in(module.forward, "snn.models.")):
        for layer in module:
            yield from _chain(layer)
    else:
        yield module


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
