"""An exponential moving average of a model's weights and running statistics."""

import torch
from torch import nn


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Follow ``model`` after its update number ``step``. Early on the decay is lower, to forget the initial weights."""
    pairs = zip(average.state_dict().values(), model.state_dict().values(), strict=True)
    old, new = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
    torch._foreach_lerp_(old, new, 1 - min(decay, step / (step + 9)))
