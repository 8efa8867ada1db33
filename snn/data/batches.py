"""Batches of a split, made on the device, and the same for any number of processes."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from snn.data.augment import Augment, Draws
from snn.data.dataset import Preprocess, Split, Stream, cached, materialize
from snn.errors import InputError, check_count
from snn.seeds import seeded_generator

_BLOCK_VALUES = 1 << 22  # 21 batches of 64 CIFAR images
_DEPTH = 2  # parts that are read ahead

Batch = tuple[Tensor, ...]
"""The inputs and the labels, and after them the lengths if the inputs are padded sequences."""
Read = Callable[[slice], tuple[Tensor, Tensor]]


class Batches:
    """One process's part of a split's batches. ``batch_size`` is over all processes, and serves ``evaluate`` too
    unless there is an ``evaluation_size``.

    Static inputs come as ``[B, ...]``, and sequences and their labels for each step as ``[T, B, ...]``. A batch of
    padded sequences ends with its longest, unless ``one_shape`` asks for training batches that are all alike.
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
        one_shape: bool = False,
        evaluation_size: int | None = None,
    ) -> None:
        check_count("data.batch_size", batch_size)
        if batch_size % world_size:
            raise InputError(
                f"data.batch_size={batch_size} cannot be shared equally by {world_size} processes: "
                f"give a multiple of {world_size}."
            )
        self.batch_size, self.device, self.rank, self.world_size = batch_size, torch.device(device), rank, world_size
        self.samples, self.evaluation_size = len(split), evaluation_size or batch_size
        self.steps = max(1, self.samples // batch_size)
        unequal = split.lengths is not None and bool((split.lengths < split.inputs.shape[1]).any())
        self._lengths, self._one_shape = split.lengths if unequal else None, one_shape
        inputs = cached(split.inputs)
        self._given = self._split = replace(split, inputs=inputs, lengths=None, y=None, origin=None)
        if isinstance(inputs, Tensor) and _fits_on_device(inputs, self.device):
            self._split = replace(self._given, inputs=inputs.to(self.device), labels=split.labels.to(self.device))
        self._preprocess, self._normalise = preprocess, preprocess.on(self.device)

    @property
    def alike(self) -> bool:
        """Whether all training batches have one shape."""
        return self._lengths is None or self._one_shape

    def train(self, seed: int, epoch: int, augment: Augment, start: int = 0) -> Iterator[Batch]:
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
        generator = seeded_generator(seed, "order", epoch)
        order = torch.randperm(self.samples, generator=generator, device="cpu")[positions]
        drawn = {name: draw[positions] for name, draw in augment.draw(self.samples, seed, epoch).items()}
        if augment.time_shift and self._lengths is not None:
            drawn["lengths"] = self._lengths[order]
        samples = iter(order.view(-1, size)[:, -share:])
        for inputs, labels in self._blocks(order, drawn, augment, size):
            for first in range(0, len(labels), size):
                rows = slice(first, first + share)
                own, *rest = self._batch(inputs[rows], labels[rows], next(samples), crop=not self._one_shape)
                # The model keeps less for backward of a tensor that is no part of a larger one.
                yield own.clone() if len(labels) > share else own, *rest

    def evaluate(self) -> Iterator[tuple[Any, ...]]:
        """Each batch after its number. Processes take whole batches in turn, so some may get none.

        Samples come in order, or padded ones from the longest to the shortest, which wastes the fewest steps.
        """
        size = self.evaluation_size
        parts = [slice(first, first + size) for first in range(self.rank * size, self.samples, self.world_size * size)]
        order = None if self._lengths is None else self._lengths.argsort(descending=True, stable=True)
        sent = None if order is None else send(order, self._split.labels.device)

        def read(rows: slice) -> tuple[Tensor, Tensor]:
            return _read(self._split, rows if sent is None else sent[rows])

        for rows, inputs, labels in self._fetch(read, parts, self._split, slow=False):
            batch = self._batch(self._normalise(inputs), labels, rows if order is None else order[rows], crop=True)
            yield rows.start // size, *batch

    def _blocks(self, order: Tensor, drawn: Draws, augment: Augment, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The augmented samples ``order``, of which a step takes ``size``, for one or more steps at a time."""
        # RandAugment runs on the CPU, and fetching from a card would wait for the card.
        on_host = bool(augment.randaugment) and self._given.labels.is_cpu
        split = self._given if on_host else self._split
        late = replace(augment, crop_padding=0, flip=False, randaugment=0) if on_host else augment
        order = send(order, split.labels.device)
        sent = {name: send(draw, self.device) for name, draw in drawn.items()}
        if split.labels.is_cuda:  # There a launch costs more than its work, so many steps share each.
            size *= max(1, _BLOCK_VALUES // (size * math.prod(split.inputs.shape[1:])))

        def read(rows: slice) -> tuple[Tensor, Tensor]:
            inputs, labels = _read(split, order[rows])
            return augment.change_pixels(inputs, _cut(drawn, rows)) if on_host else inputs, labels

        parts = [slice(first, first + size) for first in range(0, len(order), size)]
        for rows, inputs, labels in self._fetch(read, parts, split, slow=on_host):
            yield late.apply(inputs, labels, _cut(sent, rows), self._normalise, split.each_step, split.maps)

    def _fetch(self, read: Read, parts: list[slice], split: Split, slow: bool) -> Iterator[tuple[Any, ...]]:
        """Each part with what ``read`` gives for it, on the device. The host does its share in the background."""
        if isinstance(split.inputs, Stream):
            ahead = split.inputs.ahead
        else:
            ahead = split.inputs.is_cpu and split.labels.is_cpu and (slow or self.device.type != "cpu")
        for rows, (inputs, labels) in zip(parts, map_ahead(read, parts) if ahead else map(read, parts), strict=True):
            inputs = send(inputs, self.device)
            stays = self._preprocess.pixels or inputs.is_floating_point()
            yield rows, inputs if stays else inputs.float(), send(labels, self.device)

    def _batch(self, inputs: Tensor, labels: Tensor, samples: Tensor | slice, crop: bool) -> Batch:
        """With the steps first. The lengths stay on the host, where reading the longest makes no device wait."""
        if not self._split.sequence:
            return inputs, labels
        lengths = None if self._lengths is None else self._lengths[samples]
        steps = int(lengths.max()) if lengths is not None and crop else None
        inputs = inputs[:, :steps].transpose(0, 1).contiguous()
        labels = labels[:, :steps].transpose(0, 1).contiguous() if self._split.each_step else labels
        return (inputs, labels) if lengths is None else (inputs, labels, send(lengths, self.device))


def unpack(batch: Batch) -> tuple[Tensor, Tensor, Tensor | None]:
    """The inputs, the labels, and the lengths or ``None``."""
    return batch[0], batch[1], batch[2] if len(batch) > 2 else None


def _read(split: Split, index: Tensor | slice) -> tuple[Tensor, Tensor]:
    batch = split.select(index)
    return materialize(batch.inputs), batch.labels


def _cut(draws: Draws, rows: slice) -> Draws:
    return {name: draw[rows] for name, draw in draws.items()}


def _fits_on_device(inputs: Tensor, device: torch.device) -> bool:
    """Whether the inputs leave most of the device's memory to the network."""
    budget = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else 1 << 30
    return inputs.nbytes <= budget


def map_ahead(read: Read, parts: list[slice]) -> Iterator[tuple[Tensor, Tensor]]:
    """``map``, on a thread that keeps a few results ready and ends with the iterator. An error waits for its turn.

    ``read`` must not draw from a global generator, which is the training's.
    """
    pool = ThreadPoolExecutor(1, "snn-prefetch")
    try:
        submitted = (pool.submit(read, part) for part in parts)
        waiting = deque(itertools.islice(submitted, _DEPTH))
        while waiting:
            waiting.extend(itertools.islice(submitted, 1))
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)``. From pageable memory, that would wait for all the work that a card has queued."""
    if not tensor.is_cpu or device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):  # Pinning starts CUDA on the current card.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
