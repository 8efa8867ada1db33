"""The processes that torchrun or a scheduler started. Alone, every method does the obvious."""

import functools
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from snn.errors import InputError
from snn.hardware import Placement, placement
from snn.layers.statistics import synchronize_norms

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1
    _host: Any = None
    """A Gloo group for small messages, which then never wait for a GPU."""

    @property
    def leads(self) -> bool:
        """Whether this is the one process that reads and writes the run folder."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's ``value``, by rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self._host)
        return values

    def largest(self, *numbers: int) -> list[int]:
        """Each number's maximum over the processes. It is cheap enough for every step."""
        if self.count == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._host)
        return tensor.tolist()

    def share_of_mean(self, weight: torch.Tensor) -> torch.Tensor:
        """``weight`` over its mean in all processes. It stays on the device."""
        total = weight.clone()
        dist.all_reduce(total)
        return weight * self.count / total.clamp_min(1)

    def average(self, tensors: Iterable[torch.Tensor]) -> None:
        """In place."""
        for tensor in tensors if self.count > 1 else ():
            dist.all_reduce(tensor.detach().div_(self.count))

    def ask_leader(self, action: Callable[[], T]) -> T:
        """Run ``action`` in the first process, and give every process its result or its refusal."""
        answer: list[Any] = [None]
        if self.leads:
            try:
                answer = [action()]
            except InputError as error:
                answer = [error]
        if self.count > 1:
            dist.broadcast_object_list(answer, 0, group=self._host)
        if isinstance(answer[0], InputError):
            raise answer[0]
        return answer[0]

    def parallelize(self, model: nn.Module, sync_norm: bool) -> nn.Module:
        if self.count == 1:
            return model
        if sync_norm:
            synchronize_norms(model)
        if not any(parameter.requires_grad for parameter in model.parameters()):  # DDP refuses such a model.
            for tensor in (*model.parameters(), *model.buffers()):
                dist.broadcast(tensor, 0)
            return model
        # Any parameter may get no gradient. Looking for those also keeps DDP from regrouping its buckets after its
        # first step, whereby a resumed run would sum in another order.
        warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # PyTorch 2.9 has no other word for it.
        return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=True)

    def share_buffers(self, model: nn.Module) -> None:
        """Give every process the first one's running statistics, which are those that a checkpoint holds."""
        if self.count > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)


def _new_prefix(store: dist.Store, rank: int, count: int) -> str:
    """Agree on a name that was never used, since torchrun's store still holds the addresses of earlier workers.

    The number of restarts would not do: each node counts only its own.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", own)
        prefix = store.get(f"answer/{own}").decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return prefix
    for other in range(1, count):
        while not store.check([f"{own}/heard/{other}"]):  # What it reads first may be an earlier worker's question.
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
            time.sleep(0.01)
    return own


@functools.cache  # For the life of the process: a sweep's other tasks may ask for it before this one's cell has ended.
def _store(place: Placement) -> dist.Store:
    if place.address is None:
        return next(dist.rendezvous("env://"))[0]
    return dist.TCPStore(*place.address, place.count, is_master=place.rank == 0)


@contextmanager
def join(device: torch.device, job: str, sees_checkpoint: bool) -> Iterator[Processes]:
    """A scheduler's tasks train together if ``job`` is the same in all, and otherwise each trains its own.

    The first that sees the run's checkpoint leads: nodes may share no disk, and come in another order after a restart.
    """
    place = placement()
    if place.count == 1:
        yield Processes()
        return
    rank, count, store = place.rank, place.count, _store(place)
    store = dist.PrefixStore(_new_prefix(dist.PrefixStore("snn", store), rank, count), store)
    store.set(f"sees/{rank}", str(sees_checkpoint))
    rank = (rank - next((other for other in range(count) if store.get(f"sees/{other}") == b"True"), 0)) % count
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"  # Windows has no NCCL.
    dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    try:
        processes = Processes(rank, count, dist.new_group(backend="gloo"))
        yield processes if place.address is None or set(processes.gather(job)) == {job} else Processes()
    finally:
        dist.destroy_process_group()
