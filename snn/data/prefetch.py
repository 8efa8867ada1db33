"""Work for later batches, done while the device is busy with this one."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

_DEPTH = 2

Item = TypeVar("Item")
Made = TypeVar("Made")


def map_ahead(make: Callable[[Item], Made], items: Iterable[Item]) -> Iterator[Made]:
    """``map``, on a thread that keeps a few results ready and ends with the iterator. An error waits for its turn.

    ``make`` must not draw from a global generator, which is the training's.
    """
    pool = ThreadPoolExecutor(1, "snn-prefetch")
    try:
        submitted = (pool.submit(make, item) for item in items)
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
