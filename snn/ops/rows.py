"""Activations as the kernels take them, in rows ``[T, N, C]``, and the kernels themselves."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor


def kernels(backend: str) -> ModuleType:
    """Imported on first use: Numba and Triton are slow to load, and a machine may have only one."""
    if backend == "cpu":
        from snn.ops.cpu import launch as cpu

        return cpu
    from snn.ops.triton import launch as triton

    return triton


def to_rows(x: Tensor, channels: int, backend: str) -> Tensor:
    if x.dtype == torch.float16 and backend == "cpu":  # Numba has no float16.
        x = x.float()
    rows = (x if channels == 1 else x.movedim(2, -1)).reshape(x.shape[0], -1, channels)
    return rows if rows.stride(0) == 0 else rows.contiguous()


def from_rows(rows: Tensor, shape: Sequence[int]) -> Tensor:
    if rows.shape[2] == 1:
        return rows.view(shape)
    return rows.view(*shape[:2], *shape[3:], -1).movedim(-1, 2)


def stored(x: Tensor) -> Tensor:
    """What the kernels read: of an input that is the same at every step, one slice."""
    return (x[:1] if x.stride(0) == 0 else x).contiguous()


def needs_plain_gradient(*grads: Tensor) -> bool:
    """In backward: whether it is to be differentiated in turn, or runs on a batch of gradients. No kernel can."""
    if torch.compiler.is_compiling():
        return False
    functorch = torch._C._functorch  # is_grads_batched and torch.func.vmap each have a kind of tensor of their own.
    batched = any(functorch.is_legacy_batchedtensor(grad) or functorch.is_batchedtensor(grad) for grad in grads)
    return batched or torch.is_grad_enabled()
