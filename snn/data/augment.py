"""Augmentation: which kinds a run uses, their draws for an epoch, and the transforms.

Each sample has its own draw. Its result does not depend on the batch, or on how far it is padded.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from snn.data.dataset import Preprocess, Split
from snn.errors import InputError, check_range
from snn.layers.padding import IGNORED
from snn.seeds import derive_seed, seeded_generator

Draws = dict[str, Tensor]


@dataclass(frozen=True)
class AugmentKeys:
    """Those under ``data``, where 0 turns one off."""

    crop_padding: int = 0
    flip: bool = False
    randaugment: int = 0
    randaugment_magnitude: int = 9
    cutout: int = 0
    mixup: float = 0.0
    cutmix: float = 0.0
    time_shift: int = 0
    event_drop: float = 0.0

    def __post_init__(self) -> None:
        for name in ("crop_padding", "randaugment", "cutout", "time_shift"):
            if isinstance(value := getattr(self, name), bool) or not isinstance(value, int) or value < 0:
                raise InputError(f"data.{name}={value!r} is out of range: give a whole number, 0 or more.")
        check_range("data.randaugment_magnitude", self.randaugment_magnitude, 0, 30)
        check_range("data.mixup", self.mixup, 0)
        check_range("data.cutmix", self.cutmix, 0)
        check_range("data.event_drop", self.event_drop, 0, 0.99)

    def augment(self, num_classes: int) -> "Augment":
        return Augment(**{key.name: getattr(self, key.name) for key in fields(AugmentKeys)}, num_classes=num_classes)


@dataclass(frozen=True)
class Augment(AugmentKeys):
    """Drawing is apart from applying, so that an epoch's draws are made once, on the CPU, whatever the device."""

    num_classes: int = 0  # for mixed labels

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    def check(self, split: Split, preprocess: Preprocess) -> None:
        """Refuse what makes no sense for this data."""
        shape = split.input_shape
        if self.randaugment and not (preprocess.pixels and shape[0] in (1, 3)):
            raise InputError("data.randaugment needs still images of 8 bits, grey or RGB: give data.randaugment=0.")
        for name in ("crop_padding", "flip", "cutout", "cutmix"):
            if getattr(self, name) and len(shape) != 3:
                off = "false" if name == "flip" else 0
                raise InputError(f"data.{name} needs images, not vectors of {shape[0]}: give data.{name}={off}.")
        follows = {"flip": split.maps, "crop_padding": split.labels.shape[-2:] == shape[1:], "randaugment": False}
        for name, followed in follows.items():
            if getattr(self, name) and split.labels.dim() - split.each_step > 2 and not followed:
                off = "false" if name == "flip" else 0
                raise InputError(f"data.{name} would move each image away from its target: give data.{name}={off}.")
        for name in ("crop_padding", "cutout"):
            if (size := getattr(self, name)) and size >= max(shape[1:]):
                raise InputError(f"data.{name}={size} can blank a whole input of {shape[1]} x {shape[2]}: lower it.")
        for name in ("time_shift", "event_drop"):
            if getattr(self, name) and not split.sequence:
                raise InputError(f"data.{name} needs sequences, but these inputs are static. Give data.{name}=0.")
        if self.time_shift and self.time_shift > (steps := split.inputs.shape[1]) // 2:
            raise InputError(f"data.time_shift is over half of the {steps} steps: give at most {steps // 2}.")
        if self.event_drop and preprocess != Preprocess.unchanged(shape):
            raise InputError("data.event_drop needs events or spikes, and not other numbers: give data.event_drop=0.")

    def draw(self, samples: int, seed: int, epoch: int) -> Draws:
        """A row for each position of the epoch. Each kind has its own stream, so none changes with another option."""

        def uniform(name: str, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
            generator = seeded_generator(seed, name, epoch)
            return torch.rand(samples, columns, generator=generator, dtype=dtype, device="cpu")

        offsets = 2 * self.crop_padding + 1
        choices = torch.tensor([offsets, offsets, 2 if self.flip else 1], device="cpu")
        draws = {"crop": (uniform("augment", 3, torch.float64) * choices).long()}
        if self.randaugment:
            draws["randaugment"] = (uniform("randaugment", 1, torch.float64)[:, 0] * 2**32).long()
        if self.cutout:
            draws["cutout"] = uniform("cutout", 2)
        if self.time_shift:
            shifts = uniform("time_shift", 1, torch.float64)[:, 0] * (2 * self.time_shift + 1)
            draws["time_shift"] = shifts.long() - self.time_shift
        if self.event_drop:
            draws["event_drop"] = (uniform("event_drop", 2, torch.float64) * 2**31).long()
        if self.mixes:
            draws |= {"box": uniform("box", 2), "pastes": uniform("pastes", 1)[:, 0] < 0.5}
        for name in ("mixup", "cutmix"):
            if alpha := getattr(self, name):  # PyTorch's Beta takes no generator.
                shares = np.random.default_rng(derive_seed(seed, name, epoch)).beta(alpha, alpha, samples)
                draws[name] = torch.from_numpy(shares).float()
        return draws

    def apply(
        self,
        inputs: Tensor,
        labels: Tensor,
        draws: Draws,
        normalise: Callable[..., Tensor],
        each_step: bool = False,
        maps: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Augment and normalise ``[B, ...]``. If it ``mixes``, the first row is only a partner, and is not returned.

        Beside the draws of padded sequences are their ``lengths``. Labels for ``each_step`` move with their steps,
        and ``maps`` with their pixels. What moves in has no label.
        """
        inputs = normalise(self.change_pixels(inputs, draws))
        if maps and (self.crop_padding or self.flip):
            labels = crop_and_flip(labels, draws["crop"], self.crop_padding, _none(labels))
        if self.cutout:
            inputs = cut_out(inputs, draws["cutout"], self.cutout)
        if self.time_shift:
            shifts, lengths = draws["time_shift"], draws.get("lengths")
            inputs = shift_in_time(inputs, shifts, lengths, 0)
            labels = shift_in_time(labels, shifts, lengths, _none(labels)) if each_step else labels
        if self.event_drop:
            inputs = drop_events(inputs, draws["event_drop"], self.event_drop)
        if not self.mixes:
            return inputs, labels
        mixed, shares = self._mix(inputs[1:], inputs[:-1], {name: draw[1:] for name, draw in draws.items()})
        targets = (labels[:, None] == torch.arange(self.num_classes, device=labels.device)).float()
        return mixed, mix_up(targets[1:], targets[:-1], shares)

    def change_pixels(self, inputs: Tensor, draws: Draws) -> Tensor:
        """The part of ``apply`` that comes before normalising."""
        if self.crop_padding or self.flip:
            inputs = crop_and_flip(inputs, draws["crop"], self.crop_padding)
        if self.randaugment:
            inputs = rand_augment(inputs, draws["randaugment"], self.randaugment, self.randaugment_magnitude)
        return inputs

    def _mix(self, inputs: Tensor, others: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        if not self.cutmix:
            return mix_up(inputs, others, draws["mixup"]), draws["mixup"]
        if not self.mixup:
            return cut_mix(inputs, others, draws["cutmix"], draws["box"])
        # Each sample gets one of the two, and a share of 1 leaves it alone in the other.
        blend = draws["mixup"].masked_fill(draws["pastes"], 1)
        paste = draws["cutmix"].masked_fill(~draws["pastes"], 1)
        mixed, kept = cut_mix(mix_up(inputs, others, blend), others, paste, draws["box"])
        return mixed, blend * kept


def _none(labels: Tensor) -> float:
    return math.nan if labels.is_floating_point() else IGNORED


def crop_and_flip(inputs: Tensor, draws: Tensor, padding: int, fill: float = 0) -> Tensor:
    """``draws`` is int64 ``[B, 3]``: the crop's top and left in the padded image, and 1 for a flip."""
    height, width = inputs.shape[-2:]
    padded = F.pad(inputs.reshape(len(inputs), -1, height, width), [padding] * 4, value=fill)
    top, left, flipped = draws[:, :, None].unbind(1)
    rows = top + torch.arange(height, device=inputs.device)
    columns = left + torch.arange(width, device=inputs.device)
    columns = torch.where(flipped.bool(), columns.flip(1), columns)
    pixels = (rows[:, :, None] * padded.shape[-1] + columns[:, None, :]).flatten(1)
    return padded.flatten(2).gather(2, pixels[:, None].expand(-1, padded.shape[1], -1)).view(inputs.shape)


def cut_out(inputs: Tensor, centres: Tensor, size: int) -> Tensor:
    """Zero a square, which may reach over the edge (DeVries and Taylor, 2017)."""
    first = _pixel(inputs, centres) - size // 2
    return inputs.masked_fill(_broadcast(_box(inputs, first, first + size), inputs), 0)


def mix_up(inputs: Tensor, others: Tensor, shares: Tensor) -> Tensor:
    """``share * input + (1 - share) * other`` (Zhang et al., 2018)."""
    return others.lerp(inputs, _broadcast(shares, inputs))


def cut_mix(inputs: Tensor, others: Tensor, shares: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Paste in a box of ``1 - share`` of the area (Yun et al., 2019). Also gives the shares once it is clipped."""
    half = torch.stack([(0.5 * (1 - shares).sqrt() * side).long() for side in inputs.shape[-2:]], 1)
    centre = _pixel(inputs, centres)
    box = _box(inputs, centre - half, centre + half)
    return torch.where(_broadcast(box, inputs), others, inputs), 1 - box.float().mean((1, 2))


def _pixel(inputs: Tensor, points: Tensor) -> Tensor:
    """Rows and columns ``[B, 2]`` from fractions of the height and the width."""
    return torch.stack([(points[:, axis] * side).long() for axis, side in enumerate(inputs.shape[-2:])], 1)


def _box(inputs: Tensor, first: Tensor, end: Tensor) -> Tensor:
    places = torch.arange(max(inputs.shape[-2:]), device=inputs.device)
    inside = (places >= first[:, :, None]) & (places < end[:, :, None])
    return inside[:, 0, : inputs.shape[-2], None] & inside[:, 1, None, : inputs.shape[-1]]


def _broadcast(values: Tensor, inputs: Tensor) -> Tensor:
    """``[B]`` or ``[B, H, W]``, shaped to broadcast against ``inputs``."""
    return values.view(len(values), *[1] * (inputs.dim() - values.dim()), *values.shape[1:])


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


def _operations(magnitude: int, height: int, width: int) -> list[tuple[Callable[[Tensor, float], Tensor], float, bool]]:
    """Each is a function of an image and an amount, the amount, and whether its sign is drawn."""
    from torchvision.transforms.v2 import functional as F

    def level(least: float, most: float) -> float:
        return torch.linspace(least, most, 31, device="cpu")[magnitude].item()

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
        (F.posterize, round(8 - 4 * magnitude / 30), False),
        (F.solarize, 255 * level(1, 0), False),
        (lambda image, _: F.autocontrast(image), 0, False),
        (lambda image, _: F.equalize(image), 0, False),
    ]


def shift_in_time(values: Tensor, shifts: Tensor, lengths: Tensor | None, fill: float) -> Tensor:
    """Delay each sequence by its shift, of at most half its length. It keeps that length, and ``fill`` moves in."""
    ends = (torch.full_like(shifts, values.shape[1]) if lengths is None else lengths)[:, None]
    steps = torch.arange(values.shape[1], device=values.device)
    sources = steps - shifts[:, None].clamp(-(ends // 2), ends // 2)
    empty = (sources < 0) | (sources >= ends) | (steps >= ends)
    moved = values[torch.arange(len(values), device=values.device)[:, None], sources.masked_fill(empty, 0)]
    return moved.masked_fill_(empty.view(*empty.shape, *[1] * (values.dim() - 2)), fill)


def drop_events(inputs: Tensor, seeds: Tensor, probability: float) -> Tensor:
    """Take the share ``probability`` of each cell's count, rounded up or down at random: a lone event goes or stays.

    ``seeds`` is int64 ``[B, 2]``, under 2 ** 31.

    A cell's draw is the product of a hash of its step and one of its place. That is the same on every device, as no
    generator is, and takes one pass over the batch.
    """
    steps, places = _odd_hashes(seeds[:, 0], inputs.shape[1]), _odd_hashes(seeds[:, 1], math.prod(inputs.shape[2:]))
    hashes = steps[:, :, None] * places[:, None, :]  # The product wraps around.
    draws = (hashes >> 9).view(inputs.shape) / 2**23 + 0.5  # So few bits, that no draw is rounded to 1.
    return inputs - (inputs * probability + draws).floor()


def _odd_hashes(seeds: Tensor, count: int) -> Tensor:
    """int32 ``[B, count]``. An odd factor loses none of the other's bits."""
    x = seeds[:, None] + torch.arange(count, device=seeds.device)
    for _ in range(3):
        x = (x ^ (x >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return ((x ^ (x >> 16) | 1) - 2**31).int()
