"""Keeping less for backward: spikes as bits, and a synapse's output as the way to compute it again.

Whoever makes such a tensor leaves a note on its storage, where every view of it finds the note. Whoever would save the
tensor does so inside ``compactly``. What comes back is exact wherever the synapse is deterministic. The
norm's statistics are saved as they are, and so are never computed twice.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from snn.ops.backend import needs_plain_operations
from snn.ops.fused import kernels

_LEAST = 1 << 16  # elements that are worth the calls

Restore = Callable[[], Tensor]


@dataclass
class _Note:
    version: int
    """A note holds only while nobody has changed the tensor in place."""
    backend: str = ""
    window: int = 0
    """For spikes 1, and for means of spikes the number of spikes in each."""
    restore: Restore | None = None
    """Gives a tensor with a storage like this one."""


def note_spikes(spikes: Tensor, backend: str, window: int = 1) -> None:
    no_half = backend == "cpu" and spikes.dtype == torch.float16  # Numba has no float16.
    if backend != "reference" and _worth_it(spikes) and spikes.numel() % 8 == 0 and not no_half:
        _leave(spikes, _Note(spikes._version, backend, window))


def note_pooled(pooled: Tensor, x: Tensor) -> None:
    """If ``x`` holds spikes, ``pooled`` holds means of 4 of them."""
    if (note := _find(x)) and note.window == 1:
        note_spikes(pooled, note.backend, 4)


def note_origin(y: Tensor, function: Callable[..., Tensor], *inputs: Tensor | None) -> None:
    """``function(*inputs)`` gave ``y``, and will give it again."""
    if not _worth_it(y):
        return
    saved, device = [None if tensor is None else _pack(tensor) for tensor in inputs], y.device.type
    autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

    @functools.cache  # The statistics and the neuron both ask. The result goes when the last of them is done.
    def restore() -> Tensor:
        with torch.no_grad(), torch.autocast(*autocast):
            return function(*(None if unpack is None else unpack() for unpack in saved))

    _leave(y, _Note(y._version, restore=restore))


def forget(x: Tensor) -> None:
    """For a tensor that a hook has seen: it may have written through ``.data``, which no version shows."""
    if _find(x):
        _leave(x, None)


def compactly(x: Tensor) -> AbstractContextManager[object]:
    """Inside, autograd saves ``x`` and its views in the form that their note gives, if they have one."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack) if _find(x) else nullcontext()


def _active(x: Tensor) -> bool:
    """The compiler plans memory by itself, and so does a caller with hooks of its own, such as ``checkpoint``."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or needs_plain_operations(x):
        return False
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return not x.is_inference() and not x.is_meta and (hooks is None or hooks[0] is _pack)


def _worth_it(x: Tensor) -> bool:
    return _active(x) and x.numel() >= _LEAST and x.untyped_storage().nbytes() == x.nbytes


def _leave(x: Tensor, note: _Note | None) -> None:
    x.untyped_storage()._snn_note = note  # type: ignore[attr-defined]


def _find(x: Tensor) -> _Note | None:
    return _read(x) if _active(x) else None


def _read(x: Tensor) -> _Note | None:
    note = getattr(x.untyped_storage(), "_snn_note", None) if x.layout == torch.strided else None
    return note if note is not None and note.version == x._version else None


def _pack(x: Tensor) -> Restore:
    note = _read(x)
    if note is None:
        return functools.partial(_unchanged, x.detach(), x._version)
    if note.restore is None:
        note.restore = _as_bits(x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0), note)
    restore, view = note.restore, (x.shape, x.stride(), x.storage_offset())
    return lambda: restore().as_strided(*view)


def _unpack(restore: Restore) -> Tensor:
    return restore()


def _unchanged(x: Tensor, version: int) -> Tensor:
    if x._version != version:  # Autograd leaves this check to whoever sets hooks.
        raise RuntimeError(
            f"A tensor of shape {list(x.shape)} that backward needs was modified by an inplace operation."
        )
    return x


def _as_bits(flat: Tensor, note: _Note) -> Restore:
    """One bit for a spike, and four for a mean. A NaN is lost, but it has reached the loss by then."""
    backend, window, bits = kernels(note.backend), note.window, 1 if note.window == 1 else 4
    packed = backend.pack(flat.view(8 // bits, -1), window, bits)
    return functools.partial(backend.unpack, packed, window, bits, flat.dtype)
