"""Batches of a split, made on the device, and the same for any number of processes."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from snn.data.augment import Augment, Draws
from snn.data.dataset import Preprocess, Split
from snn.data.prefetch import map_ahead, send
from snn.data.stream import Stream, cached, materialize
from snn.errors import InputError, check_count
from snn.seeds import derive_seed

_BLOCK_VALUES = 1 << 22  # 21 batches of 64 CIFAR images


class Batches:
    """One process's part of a split's batches. ``batch_size`` is over all processes.

    Static inputs come as ``[B, ...]`` and sequences as ``[T, B, ...]``.
    ``steps`` is the number of training batches in an epoch, and ``samples`` the size of the whole split.
    """

    def __init__(
        self,
        split: Split,
        preprocess: Preprocess,
        *,
        batch_size: int,
        device: torch.device | str,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        check_count("data.batch_size", batch_size)
        if batch_size % world_size:
            raise InputError(
                f"data.batch_size={batch_size} cannot be shared equally by {world_size} processes: "
                f"give a multiple of {world_size}."
            )
        self.batch_size, self.device, self.rank, self.world_size = batch_size, torch.device(device), rank, world_size
        self.samples = len(split)
        self.steps = max(1, self.samples // batch_size)
        self._given = self._split = Split(inputs := cached(split.inputs), split.labels, split.sequence)
        if isinstance(inputs, Tensor) and _fits_on_device(inputs, self.device):
            self._split = Split(inputs.to(self.device), split.labels.to(self.device), split.sequence)
        self._preprocess = preprocess
        self._normalise = preprocess.on(self.device)

    def train(self, seed: int, epoch: int, augment: Augment, start: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """This process's share of each batch from number ``start`` on. An incomplete last batch is dropped.

        Which sample comes at a position of the epoch, and how it is augmented, depend on ``seed`` and ``epoch`` alone.
        """
        augment.check(self._split, self._preprocess)
        share = min(self.batch_size, self.samples) // self.world_size
        if share == 0:
            raise InputError(
                f"{self.world_size} processes cannot share {self.samples} training samples: "
                "raise data.train_limit, or start fewer processes."
            )
        # A sample is mixed with the one before it in the epoch, which a process fetches too, whoever trains on it.
        size = share + augment.mixes
        firsts = torch.arange(self.steps, device="cpu")[start:] * self.batch_size + self.rank * share
        positions = (firsts[:, None] + torch.arange(share - size, share, device="cpu")).flatten()
        for inputs, labels in self._blocks(seed, epoch, augment, positions, size):
            for first in range(0, len(labels), size):
                own = self._time_first(inputs[first : first + share])
                # The model keeps less for backward of a tensor that is no part of a larger one.
                yield own.clone() if len(labels) > share else own, labels[first : first + share]

    def evaluate(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Batch numbers, inputs and labels, in order. Processes take whole batches in turn, so some may get none."""
        firsts = range(self.rank * self.batch_size, self.samples, self.world_size * self.batch_size)
        parts = [slice(first, first + self.batch_size) for first in firsts]
        for rows, inputs, labels in self._fetch(lambda rows: _read(self._split, rows), parts, self._split):
            yield rows.start // self.batch_size, self._time_first(self._normalise(inputs)), labels

    def _blocks(
        self, seed: int, epoch: int, augment: Augment, positions: Tensor, size: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The augmented samples at ``positions``, of which a step takes ``size``, for one or more steps at a time."""
        # RandAugment runs on the CPU, and fetching from a card would wait for the card.
        on_host = bool(augment.randaugment) and self._given.labels.is_cpu
        split, late = (self._given, augment.after_pixels()) if on_host else (self._split, augment)
        generator = torch.Generator().manual_seed(derive_seed(seed, "order", epoch))
        order = send(torch.randperm(self.samples, generator=generator, device="cpu")[positions], split.labels.device)
        drawn = {name: draw[positions] for name, draw in augment.draw(self.samples, seed, epoch).items()}
        sent = {name: send(draw, self.device) for name, draw in drawn.items()}
        if split.labels.is_cuda:  # There a launch costs more than its work, so many steps share each.
            size *= max(1, _BLOCK_VALUES // (size * math.prod(split.inputs.shape[1:])))

        def read(rows: slice) -> tuple[Tensor, Tensor]:
            inputs, labels = _read(split, order[rows])
            return augment.change_pixels(inputs, _cut(drawn, rows)) if on_host else inputs, labels

        parts = [slice(first, first + size) for first in range(0, len(positions), size)]
        for rows, inputs, labels in self._fetch(read, parts, split, slow=on_host):
            yield late.apply(inputs, labels, _cut(sent, rows), self._normalise)

    def _fetch(
        self, read: Callable[[slice], tuple[Tensor, Tensor]], parts: Sequence[slice], split: Split, slow: bool = False
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each part with what ``read`` gives for it, on the device. The host does its share in the background."""
        if isinstance(split.inputs, Stream):
            ahead = split.inputs.ahead
        else:
            ahead = split.inputs.is_cpu and split.labels.is_cpu and (slow or self.device.type != "cpu")
        for rows, (inputs, labels) in zip(parts, map_ahead(read, parts) if ahead else map(read, parts), strict=True):
            inputs = send(inputs, self.device)
            yield rows, inputs if self._preprocess.pixels else inputs.float(), send(labels, self.device)

    def _time_first(self, inputs: Tensor) -> Tensor:
        return inputs.transpose(0, 1).contiguous() if self._split.sequence else inputs


def _read(split: Split, index: Tensor | slice) -> tuple[Tensor, Tensor]:
    batch = split.select(index)
    return materialize(batch.inputs), batch.labels


def _cut(draws: Draws, rows: slice) -> Draws:
    return {name: draw[rows] for name, draw in draws.items()}


def _fits_on_device(inputs: Tensor, device: torch.device) -> bool:
    """Whether the inputs leave most of the device's memory to the network."""
    budget = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else 1 << 30
    return inputs.nbytes <= budget
