"""Moving a matrix's singular values near to 1 by Newton-Schulz iterations: one matrix, or many in batches."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

_POLYNOMIAL, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_WASTE = 2e9  # multiply-adds on a batch's padding in one iteration; estimated to cost what another batch's launches do
_ELEMENTS = 1 << 24  # at most, in a batch of several matrices


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The iterations and the result are in ``dtype``."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, dtype).T
    # A surrogate shrinks the gradient layer by layer, so no eps is added: it would outweigh that of a deep network.
    matrix = matrix / matrix.abs().amax().clamp_min(torch.finfo(matrix.dtype).tiny)
    return _iterate((matrix / matrix.norm().clamp_min(1)).to(dtype))


def orthogonalize_together(tensors: Sequence[Tensor], peaks: Tensor, size: float, dtype: torch.dtype) -> None:
    """In place, each as a matrix of its first axis by the others, to a root mean square near ``size``.

    ``peaks`` holds each one's largest magnitude. Zeros pad them to one shape, and stay zeros in every product.
    """
    for members, rows, columns in plan_batches(tuple(tensor.shape for tensor in tensors)):
        own = [tensors[member] for member in members]
        padded = own[0].new_zeros(len(own), rows, columns)
        torch._foreach_copy_(_corners(padded, own), own)
        padded /= (peaks if len(own) == len(tensors) else torch.stack([peaks[i] for i in members])).view(-1, 1, 1)
        norms = torch.linalg.vector_norm(padded, dim=(1, 2), keepdim=True).clamp_min(1)
        result = _iterate((padded / norms).to(dtype)).to(padded.dtype)
        for tensor, corner in zip(own, _corners(result, own), strict=True):
            torch.mul(corner, size * math.sqrt(_sides(tensor.shape)[1]), out=tensor)


@functools.cache
def plan_batches(shapes: tuple[torch.Size, ...]) -> tuple[tuple[list[int], int, int], ...]:
    """Each batch's members, rows and columns. The costliest matrix starts one, and the next join while that pays."""
    sides = [_sides(shape) for shape in shapes]
    batches: list[tuple[list[int], int, int]] = []
    for index in sorted(range(len(sides)), key=lambda index: -_work(*sides[index])):
        members, rows, columns = batches[-1] if batches else ([], 0, 0)
        members, rows, columns = sorted([*members, index]), max(rows, sides[index][0]), max(columns, sides[index][1])
        waste = sum(_work(rows, columns) - _work(*sides[member]) for member in members)
        if batches and waste <= _WASTE and len(members) * rows * columns <= _ELEMENTS:
            batches[-1] = members, rows, columns
        else:
            batches.append(([index], sides[index][0], sides[index][1]))
    return tuple(batches)


def _iterate(matrix: Tensor) -> Tensor:
    """On a matrix or a batch of them, with no more rows than columns and a norm of at most 1."""
    linear, cubic, quintic = _POLYNOMIAL
    add_product = torch.addmm if matrix.dim() == 2 else torch.baddbmm
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.mT
        matrix = add_product(matrix, add_product(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


def _sides(shape: torch.Size) -> list[int]:
    """Of the matrix, the shorter first."""
    return sorted((shape[0], math.prod(shape[1:])))


def _work(rows: int, columns: int) -> int:
    return rows * rows * (2 * columns + rows)


def _corners(batch: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Where each tensor lies in its matrix of ``batch``, as a view of its own shape. A tall one lies transposed."""
    corners = []
    for matrix, tensor in zip(batch.unbind(), tensors, strict=True):
        rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
        corners.append((matrix.T if rows > columns else matrix)[:rows, :columns].view(tensor.shape))
    return corners
