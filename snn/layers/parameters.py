"""Values that are learnt or fixed, and that take no weight decay."""

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_range
from snn.layers.state import Stateful
from snn.private import is_fake


def parameter_or_buffer(module: Stateful, name: str, value: Tensor, learn: bool) -> None:
    """A parameter, or else a buffer under the same key, so that checkpoints move between the two."""
    if learn:
        module.register_parameter(name, nn.Parameter(value))
        if _has_numbers(value) and len(distinct := value.unique()) == 1:  # Training will wipe out this setting.
            module._record.starts[name] = float(f"{distinct.item():.7g}")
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
    for number in value.flatten().tolist() if _has_numbers(value) else ():
        check_range(name, number, low, high)
    return torch.empty(value.shape).copy_(value)


def _has_numbers(value: Tensor) -> bool:
    return not (value.is_meta or is_fake(value))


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
