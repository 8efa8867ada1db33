"""Batches of a split, made on the device, and the same for any number of processes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from snn.data.augment import Augment
from snn.data.dataset import Preprocess, Split
from snn.data.stream import cached, materialize
from snn.errors import InputError, check_count
from snn.seeds import derive_seed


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
        inputs, labels = cached(split.inputs), split.labels
        if isinstance(inputs, Tensor) and _fits_on_device(inputs, self.device):
            inputs, labels = inputs.to(self.device), labels.to(self.device)
        self._split, self._preprocess = Split(inputs, labels, split.sequence), preprocess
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
        generator = torch.Generator().manual_seed(derive_seed(seed, "order", epoch))
        order = torch.randperm(self.samples, generator=generator, device="cpu")
        # A sample is mixed with the one before it in the epoch, which a process fetches too, whoever trains on it.
        extra = int(augment.mixes)
        positions = torch.arange(-extra, self.samples, device="cpu")
        order = order[positions].to(self._split.labels.device)
        draws = {
            name: draw[positions].to(self.device) for name, draw in augment.draw(self.samples, seed, epoch).items()
        }
        for step in range(start, self.steps):
            first = step * self.batch_size + self.rank * share
            rows = slice(first, first + share + extra)
            own = {name: draw[rows] for name, draw in draws.items()}
            inputs, labels = augment.apply(*self._fetch(order[rows]), own, self._normalise)
            yield self._time_first(inputs), labels

    def evaluate(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Batch numbers, inputs and labels, in order. Processes take whole batches in turn, so some may get none."""
        firsts = range(0, self.samples, self.batch_size)
        for number in range(self.rank, len(firsts), self.world_size):
            inputs, labels = self._fetch(slice(firsts[number], firsts[number] + self.batch_size))
            yield number, self._time_first(self._normalise(inputs)), labels

    def _fetch(self, index: Tensor | slice) -> tuple[Tensor, Tensor]:
        batch = self._split.select(index)
        inputs = materialize(batch.inputs).to(self.device)
        return inputs if self._preprocess.pixels else inputs.float(), batch.labels.to(self.device)

    def _time_first(self, inputs: Tensor) -> Tensor:
        return inputs.transpose(0, 1).contiguous() if self._split.sequence else inputs


def _fits_on_device(inputs: Tensor, device: torch.device) -> bool:
    """Whether the inputs leave most of the device's memory to the network."""
    budget = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else 1 << 30
    return inputs.nbytes <= budget
