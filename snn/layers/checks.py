"""What layers with state check in each call."""

from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence

from snn.errors import InputError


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
    (check_real if real else check_tensor)(layer, x)
    if x.dim() < 2 or len(x) == 0 or (channels and (x.dim() < 3 or x.shape[2] != channels)):
        expected = f"[T, B, {channels}, ...]" if channels else "[T, B, ...]"
        raise InputError(
            f"{type(layer).__name__} expects {expected} with T of 1 or more, but got the shape {list(x.shape)}."
        )


def check_state(state: Tensor, x: Tensor) -> None:
    """A state of another batch would otherwise broadcast."""
    if state.shape != x.shape[1:] or state.device != x.device:
        raise InputError(
            f"The state is for steps of shape {list(state.shape)} on {state.device}, but these have the "
            f"shape {list(x.shape[1:])} on {x.device}. Start a new batch with state=None."
        )
