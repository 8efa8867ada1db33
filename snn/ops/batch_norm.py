"""A batch norm in training, as the plain data that a kernel takes."""

from typing import NamedTuple

import torch
from torch import Tensor


class BatchNormTerms(NamedTuple):
    """The tensors are contiguous, and all ``[T, C]`` for statistics of each step, or ``[C]`` for those of all steps."""

    affine: tuple[Tensor, ...]
    """The weight, and the bias if there is one."""
    running: tuple[Tensor, Tensor]
    """The mean and the variance. They may have rows for more steps."""
    eps: float
    momentum: float


def batch_norm(rows: Tensor, affine: tuple[Tensor, ...], eps: float) -> Tensor:
    """Of ``[T, N, C]``, in plain PyTorch. It tracks nothing."""
    weight, *bias = (tensor.to(rows.dtype).unsqueeze(-2) for tensor in affine)
    var, mean = torch.var_mean(rows, dim=1 if weight.dim() == 3 else (0, 1), correction=0, keepdim=True)
    scale = weight * (var + eps).rsqrt()
    return rows * scale + sum(bias, -mean * scale)
