"""Values that are learnt or fixed, that stay within bounds, and that take no weight decay."""

from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_range
from snn.surrogate import in_forward_mode


def parameter_or_buffer(module: nn.Module, name: str, value: Tensor, learn: bool) -> None:
    """A parameter, or else a buffer under the same key, so that checkpoints move between the two."""
    if learn:
        module.register_parameter(name, nn.Parameter(value))
    else:
        module.register_buffer(name, value)


def initial_value(name: str, value: float | Tensor, low: float, high: float) -> Tensor:
    """A tensor of the default type and device, from a number or from a tensor that may have one for each channel."""
    if not isinstance(value, Tensor):
        check_range(name, value, low, high)
        return torch.tensor(float(value))
    if value.requires_grad:
        raise InputError(
            f"{name} requires a gradient, but the layer keeps a copy, so it would get none. Give {name}.detach() with "
            f"learn_{name}=True, or assign your nn.Parameter to layer.{name}."
        )
    if value.dim() > 1 or value.numel() == 0:
        raise InputError(f"{name} has the shape {list(value.shape)}: give one value, or a vector along the channels.")
    for number in () if value.is_meta else value.flatten().tolist():
        check_range(name, number, low, high)
    return torch.empty(value.shape).copy_(value)


class _Bounded(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, low: float, high: float) -> Tensor:
        return value.clamp(low, high)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float, float], output: Tensor) -> None:
        value, low, high = inputs
        ctx.save_for_backward(value <= low, value >= high)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        under, over = ctx.saved_tensors
        return grad.masked_fill(torch.where(grad > 0, under, over), 0), None, None


def bounded(value: Tensor, low: float, high: float) -> Tensor:
    """``value`` clamped. At or past a bound only a gradient that leads back passes, so that it can leave again."""
    return value.clamp(low, high) if in_forward_mode() else _Bounded.apply(value, low, high)


def without_weight_decay(model: nn.Module) -> set[nn.Parameter]:
    """The parameters that ``model`` and its modules name in their ``skips_weight_decay``, alone or by their module."""
    found = set()
    for module in model.modules():
        for name in getattr(module, "skips_weight_decay", ()):
            keys = module.named_parameters(remove_duplicate=False)
            named = {parameter for key, parameter in keys if f"{key}.".startswith(f"{name}.")}
            if not named and name not in dict(module.named_buffers()):  # A fixed value is a buffer.
                raise InputError(
                    f"skips_weight_decay names {name!r}, but {type(module).__name__} has no parameter or module with "
                    "parameters of that name. Give a list of names as named_parameters() shows them."
                )
            found |= named
    return found
