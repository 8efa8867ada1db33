"""Noise and attacks on a model's input, with sizes in pixel levels: 255 is the way from black to white."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snn.errors import InputError
from snn.layers.encoders import DirectEncoder
from snn.models import Network


@dataclass(frozen=True)
class PixelRange:
    """The model's input for a black and for a white image."""

    black: Tensor
    white: Tensor

    @classmethod
    def of(cls, model: Network, inputs: Tensor, given: Sequence[float] | None) -> "PixelRange":
        if given is not None and len(given) != 2:
            raise InputError(f"input_range={given} is no range: give the lowest and the highest valid input.")
        if given is None and model.preprocess is not None:
            images = [torch.full(model.input_shape, level, dtype=torch.uint8) for level in (0, 255)]
            black, white = (model.preprocess(image).to(inputs) for image in images)
        else:
            black, white = inputs.new_tensor((0, 1) if given is None else given)
        margin = (white - black) * 1e-3
        if not ((black < white) & (inputs >= black - margin) & (inputs <= white + margin)).all():
            raise InputError(
                f"The inputs run from {inputs.min():g} to {inputs.max():g}, but black and white are {black.min():g} "
                f"and {white.max():g}. Give their true values as input_range=(black, white), or set model.preprocess."
            )
        return cls(black, white)

    def move(self, inputs: Tensor, levels: Tensor) -> Tensor:
        """``inputs`` changed by so many levels, and kept a valid image."""
        return (inputs + levels * ((self.white - self.black) / 255)).clamp(self.black, self.white)


def loss_gradient(model: Network, inputs: Tensor, labels: Tensor) -> Tensor:
    """Of the cross-entropy, with respect to the input. No parameter's ``grad`` changes."""
    inputs = inputs.detach().requires_grad_()
    with torch.enable_grad():
        if isinstance(model.encoder, DirectEncoder):  # A hook would cost it its fast path.
            logits = model(inputs)
        else:
            with model.encoder.register_forward_hook(_straight_through):
                logits = model(inputs)
        return torch.autograd.grad(F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum"), inputs)[0]


def _straight_through(encoder: nn.Module, args: tuple[Tensor, int], spikes: Tensor) -> Tensor:
    """Drawing spikes has no gradient, which would pass for robustness. An encoder with weights has its own."""
    image = args[0]
    if list(encoder.parameters()) or spikes.shape[1:] != image.shape:
        return spikes
    return spikes.detach() + (image - image.detach())


def pgd(
    model: Network, inputs: Tensor, labels: Tensor, pixels: PixelRange, epsilon: float, steps: int, start: Tensor
) -> Tensor:
    """Projected gradient ascent within ``epsilon`` levels of each pixel, from ``start * epsilon``."""
    attacked = pixels.move(inputs, start * epsilon)
    low, high = (pixels.move(inputs, inputs.new_tensor(bound)) for bound in (-epsilon, epsilon))
    for _ in range(steps):
        direction = loss_gradient(model, attacked, labels).sign()
        attacked = pixels.move(attacked, direction * (2.5 * epsilon / steps)).clamp(low, high)
    return attacked
