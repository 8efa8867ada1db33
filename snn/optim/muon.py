"""Muon (Jordan et al., 2024) beside AdamW, as one optimiser.

``torch.optim.Muon`` takes only matrices, so neither a convolution's weights nor a threshold.
"""

from typing import Any

import torch
from torch import Tensor

_POLYNOMIAL, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAM_RMS = 0.2  # the usual size of Adam's update, which Liu et al. (2025) match so that the rates compare


class Muon(torch.optim.AdamW):
    """AdamW, except in the groups that have a ``momentum``: these step along their orthogonalised momentum."""

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **adamw: Any) -> None:
        super().__init__(groups, **adamw)
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        taken = {}
        for group in self.param_groups:
            for parameter in group["params"] if "momentum" in group else ():
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
                    taken[parameter], parameter.grad = parameter.grad, None  # AdamW then passes over it.
        super().step()
        for parameter, grad in taken.items():
            parameter.grad = grad

    def _update(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:  # AdamW loads no state that lacks a step.
            state |= {"step": torch.zeros(()), "momentum_buffer": torch.zeros_like(parameter)}
        average = state["momentum_buffer"]
        # fp16's scaler leaves it to a fused optimiser to skip an overflow. Reading its flag would make the host wait.
        overflow = getattr(self, "found_inf", None)
        before = [] if overflow is None else [(tensor, tensor.clone()) for tensor in (parameter, average)]
        average.lerp_(grad, 1 - group["momentum"])
        update = _orthogonalize(grad.lerp(average, group["momentum"]).flatten(1), self._dtype)
        update *= grad.any()  # With no eps, a silent layer's stale momentum would go on taking full steps.
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.add_(update.reshape(parameter.shape), alpha=-group["lr"] * _ADAM_RMS * max(update.shape) ** 0.5)
        if overflow is not None:
            for tensor, old in before:
                tensor.copy_(old.where(overflow > 0, tensor))


def _orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """``matrix`` with its singular values moved near to 1, by Newton-Schulz iterations in ``dtype``."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T, dtype).T
    linear, cubic, quintic = _POLYNOMIAL
    # A surrogate shrinks the gradient layer by layer, so no eps is added: it would outweigh that of a deep network.
    matrix = matrix / matrix.abs().amax().clamp_min(torch.finfo(matrix.dtype).tiny)
    matrix = (matrix / matrix.norm().clamp_min(1)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
