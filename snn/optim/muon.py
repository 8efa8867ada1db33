"""Muon (Jordan et al., 2024) beside AdamW, as one optimiser.

``torch.optim.Muon`` takes only matrices, so neither a convolution's weights nor a threshold.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from snn.private import foreach_lerp, foreach_norm

_ADAM_RMS = 0.2  # the usual size of Adam's update, which Liu et al. (2025) match so that the rates compare

_POLYNOMIAL, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_WASTE = 2e8  # multiply-adds on padding in one iteration: so many, or a quarter of its work, are worth a batch less
_ELEMENTS = 1 << 24  # at most, in a batch of several matrices


class Muon(torch.optim.AdamW):
    """AdamW, except in the groups that have a ``momentum``: these step along their orthogonalised momentum."""

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **adamw: Any) -> None:
        super().__init__(groups, **adamw)
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        # fp16's scaler leaves it to a fused optimiser to skip an overflow. Reading its flag would make the host wait.
        overflow = getattr(self, "found_inf", None)
        taken: list[tuple[Tensor, Tensor]] = []
        for group in (group for group in self.param_groups if "momentum" in group):
            filters = [parameter for parameter in group["params"] if parameter.grad is not None]
            grads = [parameter.grad for parameter in filters]
            if len({(p.device, p.dtype) for p in filters}) == 1 and filters[0].is_cuda:
                self._update_together(filters, grads, group, overflow)
            else:
                for parameter, grad in zip(filters, grads, strict=True):
                    self._update(parameter, grad, group, overflow)
            taken += zip(filters, grads, strict=True)
        for parameter, _ in taken:
            parameter.grad = None  # AdamW then passes over it.
        super().step()
        for parameter, grad in taken:
            parameter.grad = grad

    def _average(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if not state:  # AdamW loads no state that lacks a step.
            state |= {"step": torch.zeros(()), "momentum_buffer": torch.zeros_like(parameter)}
        return state["momentum_buffer"]

    def _update(self, parameter: Tensor, grad: Tensor, group: dict[str, Any], overflow: Tensor | None) -> None:
        average = self._average(parameter)
        before = [] if overflow is None else [(tensor, tensor.clone()) for tensor in (parameter, average)]
        average.lerp_(grad, 1 - group["momentum"])
        update = orthogonalize(grad.lerp(average, group["momentum"]).flatten(1), self._dtype)
        update *= grad.any()  # With no eps, a silent layer's stale momentum would go on taking full steps.
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.add_(update.reshape(parameter.shape), alpha=-group["lr"] * _ADAM_RMS * max(update.shape) ** 0.5)
        if overflow is not None:
            for tensor, old in before:
                tensor.copy_(old.where(overflow > 0, tensor))

    def _update_together(
        self, filters: list[Tensor], grads: list[Tensor], group: dict[str, Any], overflow: Tensor | None
    ) -> None:
        """The same in few launches, which are what a GPU waits for. The rate may be a tensor on the device."""
        averages = [self._average(parameter) for parameter in filters]
        _descend(averages, grads, 1 - group["momentum"], 1, overflow, maximize=True)  # average.lerp_(grad, rate)
        updates = list(foreach_lerp(grads, averages, group["momentum"]))
        # In float64 no square of a tiny or a huge gradient is lost.
        norms, grad_norms = torch.stack(foreach_norm(updates + grads, 2, torch.float64)).view(2, -1).unbind()
        # A silent layer's divisor is infinite, and so its update is 0.
        divisors = norms.clamp_min(torch.finfo(grads[0].dtype).tiny) / grad_norms.sign()
        orthogonalize_together(updates, divisors.unbind(), _ADAM_RMS, self._dtype)
        _descend(filters, updates, group["lr"], group["weight_decay"], overflow)


def _descend(
    tensors: list[Tensor], slopes: list[Tensor], rate: Any, decay: float, skip: Tensor | None, maximize: bool = False
) -> None:
    """``tensor -= rate * (decay * tensor ± slope)`` in one launch, which does nothing if ``skip`` is 1."""
    plain: dict[str, Any] = {"momentum": 0, "dampening": 0, "nesterov": False}
    sgd(tensors, slopes, [], fused=True, found_inf=skip, lr=rate, weight_decay=decay, maximize=maximize, **plain)


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The iterations and the result are in ``dtype``."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, dtype).T
    # A surrogate shrinks the gradient layer by layer, so no eps is added: it would outweigh that of a deep network.
    matrix = matrix / matrix.abs().amax().clamp_min(torch.finfo(matrix.dtype).tiny)
    return _iterate((matrix / matrix.norm().clamp_min(1)).to(dtype))


def orthogonalize_together(tensors: Sequence[Tensor], norms: Sequence[Tensor], size: float, dtype: torch.dtype) -> None:
    """In place, each as a matrix of its first axis by the others, to a root mean square near ``size``.

    Zeros pad those of a batch to one shape, and stay zeros in every product.
    """
    for members, rows, columns in plan_batches(tuple([tensor.shape for tensor in tensors])):
        own = [tensors[member] for member in members]
        padded = own[0].new_zeros(len(own), rows, columns, dtype=dtype)
        for member, corner in zip(members, _corners(padded, own), strict=True):
            torch.div(tensors[member], norms[member], out=corner)
        for tensor, corner in zip(own, _corners(_iterate(padded), own), strict=True):
            torch.mul(corner, size * math.sqrt(max(tensor.shape[0], math.prod(tensor.shape[1:]))), out=tensor)


@functools.cache
def plan_batches(shapes: tuple[torch.Size, ...]) -> tuple[tuple[list[int], int, int], ...]:
    """Each batch's members, rows and columns. The costliest matrix starts one, and the next join while that pays."""
    sides = [sorted((shape[0], math.prod(shape[1:]))) for shape in shapes]
    batches: list[tuple[list[int], int, int]] = []
    for index in sorted(range(len(sides)), key=lambda index: -_work(*sides[index])):
        members, rows, columns = batches[-1] if batches else ([], 0, 0)
        members, rows, columns = sorted([*members, index]), max(rows, sides[index][0]), max(columns, sides[index][1])
        work, needed = len(members) * _work(rows, columns), sum(_work(*sides[member]) for member in members)
        if batches and work - needed <= max(_WASTE, work / 4) and len(members) * rows * columns <= _ELEMENTS:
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


def _work(rows: int, columns: int) -> int:
    return rows * rows * (2 * columns + rows)


def _corners(batch: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Where each tensor lies in its matrix of ``batch``, as a view of its own shape. A tall one lies transposed."""
    corners = []
    for matrix, tensor in zip(batch.unbind(), tensors, strict=True):
        rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
        corners.append((matrix.T if rows > columns else matrix)[:rows, :columns].view(tensor.shape))
    return corners
