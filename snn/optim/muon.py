"""Muon (Jordan et al., 2024) beside AdamW, as one optimiser.

``torch.optim.Muon`` takes only matrices, so neither a convolution's weights nor a threshold.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from snn.optim.orthogonal import orthogonalize, orthogonalize_together

_ADAM_RMS = 0.2  # the usual size of Adam's update, which Liu et al. (2025) match so that the rates compare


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
        updates = list(torch._foreach_lerp(grads, averages, group["momentum"]))
        peaks, grad_peaks = torch.stack(torch._foreach_norm(updates + grads, torch.inf)).view(2, -1)
        # A silent layer's divisor is infinite, and so its update is 0.
        divisors = peaks.clamp_min(torch.finfo(peaks.dtype).tiny) / grad_peaks.sign()
        orthogonalize_together(updates, divisors, _ADAM_RMS, self._dtype)
        _descend(filters, updates, group["lr"], group["weight_decay"], overflow)


def _descend(
    tensors: list[Tensor], slopes: list[Tensor], rate: Any, decay: float, skip: Tensor | None, maximize: bool = False
) -> None:
    """``tensor -= rate * (decay * tensor ± slope)`` in one launch, which does nothing if ``skip`` is 1."""
    plain: dict[str, Any] = {"momentum": 0, "dampening": 0, "nesterov": False}
    sgd(tensors, slopes, [], fused=True, found_inf=skip, lr=rate, weight_decay=decay, maximize=maximize, **plain)
