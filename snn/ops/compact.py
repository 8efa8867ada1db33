"""Keeping less for backward: spikes as bits, and a synapse's output as the way to compute it again.

Whoever makes such a tensor describes it by a ``Compact``, and runs the layer that takes it inside ``saving``. That is
sound only while no other code has seen the tensor, since a write through ``.data`` leaves no trace. So the
description travels beside the tensor, inside a container, and is never attached to it.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from snn.ops.backend import is_eager
from snn.ops.rows import kernels
from snn.private import unpack_hook, version

_LEAST = 1 << 16  # elements that are worth the calls

Restore = Callable[[], Tensor]


class Compact:
    """A tensor that fills its storage, and the way to get a storage like it back."""

    restore: Restore

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Tensor | None = tensor.detach()
        self._version = version(tensor)

    @property
    def intact(self) -> bool:
        return self._tensor is not None and version(self._tensor) == self._version

    def holds(self, x: Tensor) -> bool:
        """Whether ``x`` is the tensor or a view of it, unchanged."""
        if self._tensor is None or version(self._tensor) != self._version or x.layout != torch.strided:
            return False
        return x.untyped_storage().data_ptr() == self._tensor.untyped_storage().data_ptr()

    def revoke(self) -> None:
        """For a tensor that other code is about to see."""
        self._tensor = None


class Spikes(Compact):
    """Means of ``window`` whole numbers in ``bounds``, in as few bits as hold them: one for a binary spike.

    A NaN is lost, but has reached the loss.
    """

    def __init__(self, tensor: Tensor, backend: str, bounds: tuple[int, int], window: int) -> None:
        super().__init__(tensor)
        self.backend, self.bounds, self.window = backend, bounds, window

    @functools.cached_property
    def restore(self) -> Restore:  # type: ignore[override]
        assert self._tensor is not None
        launch, bits = kernels(self.backend), _bits(self.bounds, self.window)
        flat, code = self._tensor.as_strided([self._tensor.numel()], [1], 0), (self.window, self.bounds[0], bits)
        return functools.partial(launch.unpack, launch.pack(flat.view(8 // bits, -1), *code), *code, flat.dtype)


def _bits(bounds: tuple[int, int], window: int) -> int:
    """A power of two."""
    needed = max(1, window * (bounds[1] - bounds[0])).bit_length()
    return 1 << (needed - 1).bit_length()


class Recomputed(Compact):
    """Exact wherever the synapse is deterministic. The norm's statistics are saved, and so never computed twice."""

    def __init__(self, tensor: Tensor, compute: Restore) -> None:
        super().__init__(tensor)
        device = tensor.device.type
        autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

        @functools.cache  # The statistics and the neuron both ask. The result goes when the last of them is done.
        def restore() -> Tensor:
            with torch.no_grad(), torch.autocast(*autocast):
                return compute()

        self.restore = restore


def as_spikes(spikes: Tensor, backend: str, bounds: tuple[int, int] | None, window: int) -> Spikes | None:
    if backend == "reference" or bounds is None or not worth_it(spikes):
        return None
    no_half = backend == "cpu" and spikes.dtype == torch.float16  # Its kernels have no float16.
    packs = _bits(bounds, window) <= 8 and spikes.numel() % 8 == 0 and not no_half
    return Spikes(spikes, backend, bounds, window) if packs else None


def is_unwatched(x: Tensor) -> bool:
    """Whether no compiler, transform or mode looks at the operations on ``x``, and no checkpoint at what they save.

    A checkpoint must save the same tensors twice, though a mode may see only one of its passes.
    """
    return is_eager(x) and not in_callers_hooks()


def may_save_less(x: Tensor) -> bool:
    """The compiler plans memory by itself, and so does a caller with hooks of its own."""
    return torch.is_grad_enabled() and is_unwatched(x) and not x.is_inference() and not x.is_meta


def in_callers_hooks() -> bool:
    """Whether someone else takes what autograd saves. ``saving`` must choose no path, or it would change a result."""
    return unpack_hook() not in (None, _restored)


def worth_it(x: Tensor) -> bool:
    return may_save_less(x) and x.numel() >= _LEAST and x.untyped_storage().nbytes() == x.nbytes


def is_huge(elements: int) -> bool:
    """Whether they are worth the tenth of a step's time that repeating a first convolution can take."""
    return elements >= 64 * _LEAST


def saving(compact: Compact | None) -> AbstractContextManager[object]:
    """Inside, autograd saves ``compact``'s tensor and its views in the compact form."""
    if compact is None:
        return nullcontext()
    alive = weakref.ref(compact)  # Autograd keeps the hook until backward, and must not keep the tensor through it.
    return torch.autograd.graph.saved_tensors_hooks(lambda x: keep(x, alive()), _restored)


def _restored(restore: Restore) -> Tensor:
    return restore()


def keep(x: Tensor, compact: Compact | None) -> Restore:
    """A function that gives ``x`` back in backward."""
    if compact is None or not compact.holds(x):
        return functools.partial(_unchanged, x.detach(), version(x))
    restore, view = compact.restore, (x.shape, x.stride(), x.storage_offset())
    return lambda: restore().as_strided(*view)


def _unchanged(x: Tensor, saved: int) -> Tensor:
    if version(x) != saved:  # Autograd leaves this check to whoever sets hooks.
        raise RuntimeError(f"Backward needs a tensor {list(x.shape)} that was modified by an inplace operation.")
    return x
