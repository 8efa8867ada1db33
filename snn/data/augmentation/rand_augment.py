"""RandAugment (Cubuk et al., 2020), with torchvision's results for the same seed.

torchvision's class draws from the global generator, and so cannot run on a thread beside the training.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

_LEVELS = 31

_Operation = tuple[Callable[[Tensor, float], Tensor], float, bool]
"""A function of an image and an amount, the amount, and whether its sign is drawn."""


def rand_augment(images: Tensor, seeds: Tensor, operations: int, magnitude: int) -> Tensor:
    """uint8 ``[B, C, H, W]``, each by its own seed, on the CPU."""
    choices = _operations(magnitude, *images.shape[-2:])
    generator, results = torch.Generator(), []
    for image, seed in zip(images.cpu(), seeds.tolist(), strict=True):
        generator.manual_seed(seed)
        for _ in range(operations):
            function, amount, signed = choices[int(torch.randint(len(choices), (), generator=generator, device="cpu"))]
            negative = signed and torch.rand((), generator=generator, device="cpu").item() <= 0.5
            image = function(image, -amount if negative else amount)
        results.append(image)
    return torch.stack(results).to(images.device)


def _operations(magnitude: int, height: int, width: int) -> list[_Operation]:
    from torchvision.transforms.v2 import functional as F

    def level(least: float, most: float) -> float:
        return torch.linspace(least, most, _LEVELS, device="cpu")[magnitude].item()

    move = partial(F.affine, angle=0.0, translate=[0, 0], scale=1.0, shear=[0.0, 0.0])
    shear, factor = math.degrees(math.atan(level(0, 0.3))), level(0, 0.9)
    return [
        (lambda image, _: image, 0, False),
        (lambda image, angle: move(image, shear=[angle, 0.0], center=[0, 0]), shear, True),
        (lambda image, angle: move(image, shear=[0.0, angle], center=[0, 0]), shear, True),
        (lambda image, pixels: move(image, translate=[int(pixels), 0]), level(0, 150 / 331 * width), True),
        (lambda image, pixels: move(image, translate=[0, int(pixels)]), level(0, 150 / 331 * height), True),
        (F.rotate, level(0, 30), True),
        (lambda image, change: F.adjust_brightness(image, 1 + change), factor, True),
        (lambda image, change: F.adjust_saturation(image, 1 + change), factor, True),
        (lambda image, change: F.adjust_contrast(image, 1 + change), factor, True),
        (lambda image, change: F.adjust_sharpness(image, 1 + change), factor, True),
        (F.posterize, round(8 - 4 * magnitude / (_LEVELS - 1)), False),
        (F.solarize, 255 * level(1, 0), False),
        (lambda image, _: F.autocontrast(image), 0, False),
        (lambda image, _: F.equalize(image), 0, False),
    ]
