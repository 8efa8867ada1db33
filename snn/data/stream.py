"""Samples that stay on disk until they are needed."""

import math
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

MEMORY_BYTES = 2 << 30


@dataclass(frozen=True)
class Stream:
    """Stands for a tensor whose row ``i`` is ``read(ids[i])``. Indexing it reads nothing.

    ``identity`` is a checksum of what is known of the samples without reading them. ``threaded`` says that ``read``
    is slow and may run on several threads at once, and ``ahead`` that it may run on a thread beside the training.
    A user's dataset may do neither: it may draw random numbers, or hold a connection that belongs to one thread.
    """

    read: Callable[[int], Tensor]
    ids: Tensor
    sample_shape: tuple[int, ...]
    dtype: torch.dtype
    identity: int = 0
    threaded: bool = False
    ahead: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.ids), *self.sample_shape

    def __getitem__(self, index: Tensor | slice) -> "Stream":
        return replace(self, ids=self.ids[index])

    def load(self) -> Tensor:
        samples, ids = torch.empty(self.shape, dtype=self.dtype, device="cpu"), self.ids.tolist()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for row, sample in enumerate(pool.map(self.read, ids) if self.threaded else map(self.read, ids)):
                samples[row] = sample
        return samples

    @cached_property
    def cached(self) -> "Tensor | Stream":
        """The samples, read once, if they fit in memory; else this stream."""
        return self.load() if math.prod(self.shape) * self.dtype.itemsize <= MEMORY_BYTES else self

    def checksum(self) -> int:
        """Of which samples these are, and of the contents of a few: reading all would take an epoch."""
        probes = self[evenly_spaced(len(self.ids), 64)].load()
        return zlib.crc32(probes.numpy().data, zlib.crc32(self.ids.contiguous().numpy().data, self.identity))


def materialize(inputs: Tensor | Stream) -> Tensor:
    return inputs.load() if isinstance(inputs, Stream) else inputs


def cached(inputs: Tensor | Stream) -> Tensor | Stream:
    """As a tensor if it fits in memory. A stream is read for that only once."""
    return inputs.cached if isinstance(inputs, Stream) else inputs


def evenly_spaced(total: int, most: int) -> Tensor:
    """At most ``most`` indices, evenly spaced, since samples are often sorted by class."""
    count = min(total, most)
    return torch.arange(count, device="cpu") * total // count
