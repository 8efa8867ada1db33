"""Being found by PyTorch's tools for batch norms, which pass over any other class in silence."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from snn.errors import InputError


class _NoSuchPart(InputError, AttributeError):
    """``hasattr`` takes it for a no."""


class FoundAsBatchNorm(_BatchNorm):
    """A batch norm in type alone: ``update_bn`` then measures it anew, and a tool that would replace it is refused."""

    _version = nn.Module._version
    _load_from_state_dict = nn.Module._load_from_state_dict  # PyTorch's would ask a checkpoint for a count of batches.
    __constants__ = []  # noqa: RUF012

    def __init__(self) -> None:
        super(_NormBase, self).__init__()

    def __getattr__(self, name: str) -> Any:
        if name in ("num_features", "affine", "track_running_stats"):
            raise _NoSuchPart(
                f"{type(self).__name__} takes sequences [T, B, C, ...], so it has no {name}, and no batch norm of "
                "PyTorch's can replace it. In place of convert_sync_batchnorm, call snn.synchronize_norms(model). "
                "For torch.func, call model.eval()."
            )
        return super().__getattr__(name)

    @property
    def reset_parameters(self) -> Any:
        """Absent, since loops call it on every module that has it, and PyTorch's would not fit."""
        raise AttributeError("reset_parameters")
