"""CUDA graphs: a capture changes nothing, and a replay runs its kernels on the same addresses with the same numbers.

Python needs each result's shape, so the kernels do run during a capture. Nothing can read the device meanwhile, and
at its end all that they wrote is taken back.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from tests.standin.card import Card
from tests.standin.kernels import tensors_in
from tests.standin.library import on_host


class Recording:
    def __init__(self) -> None:
        self._thread, self._stream = threading.current_thread(), torch.cuda.current_stream()
        if self._stream is torch.cuda.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._draws = [generator.get_state() for generator in torch.cuda.default_generators]
        self._kernels: list[tuple[Callable[[], Any], list[Tensor]]] = []
        self._pool: dict[int, Tensor] = {}
        """The bytes that were allocated during the capture, by address."""
        self._older: dict[int, tuple[Tensor, Tensor]] = {}
        """The other bytes that a kernel was given, with a copy from before."""
        self._borrowed: list[StorageWeakRef] = []

    def is_here(self) -> bool:
        """Whether this thread's work is captured. Autograd's threads take on the stream of the forward pass."""
        return threading.current_thread() is self._thread or torch._C._current_graph_task_id() >= 0

    def allocated(self, tensor: Tensor) -> None:
        if tensor.untyped_storage().data_ptr() not in self._older:
            self._pool[tensor.untyped_storage().data_ptr()] = _bytes(tensor)

    def record(self, kernel: Callable[[], Any], tensors: Sequence[Tensor]) -> Any:
        if threading.current_thread() is self._thread and torch.cuda.current_stream() is not self._stream:
            raise RuntimeError("The stand-in captures only one stream.")
        for tensor in (tensor for tensor in tensors if tensor.is_cuda and tensor.numel()):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._pool and storage.data_ptr() not in self._older:
                self._older[storage.data_ptr()] = (memory := _bytes(tensor)), memory.clone()
                self._borrowed.append(StorageWeakRef(storage))
        results = kernel()
        self._kernels.append((kernel, tensors_in([results])))
        return results

    def take_back(self, byte: int) -> None:
        """``byte`` fills what was allocated during the capture."""
        for memory, before in self._older.values():
            memory.copy_(before)
        for memory in self._pool.values():
            memory.fill_(byte)
        for generator, state in zip(torch.cuda.default_generators, self._draws, strict=True):
            generator.set_state(state)
        self._older.clear()

    @torch.no_grad()
    def replay(self) -> None:
        """Random kernels draw from the generator as it is now, as PyTorch has them do."""
        if any(storage.expired() for storage in self._borrowed):
            raise RuntimeError("The graph uses memory that was freed after its capture.")
        for kernel, places in self._kernels:
            for place, result in zip(places, tensors_in([kernel()]), strict=True):
                if result is not place:
                    place.copy_(result)


def _bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(on_host(tensor.detach()).untyped_storage())


def graphs(card: Card) -> dict[str, Any]:
    """What takes the place of these names in ``torch.cuda``."""

    class CUDAGraph:
        _recording: Recording | None = None

        def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
            if self._recording is not None or card.capture is not None:
                raise RuntimeError("This graph is already captured, or another capture is under way.")
            card.recording = self._recording = Recording()

        def capture_end(self) -> None:
            assert self._recording is not None
            card.recording = None
            self._recording.take_back(0 if card.skips_triton else 255)  # NaN in every floating type

        def replay(self) -> None:
            if self._recording is None or card.capture is not None:
                raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
            card.launch("graph")
            self._recording.replay()

    @contextmanager
    def graph(
        cuda_graph: CUDAGraph, pool: object = None, stream: Any = None, capture_error_mode: str = "global"
    ) -> Iterator[None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream or torch.cuda.Stream()):
            cuda_graph.capture_begin(pool, capture_error_mode)
            try:
                yield
            finally:
                cuda_graph.capture_end()

    return {"CUDAGraph": CUDAGraph, "graph": graph, "is_current_stream_capturing": lambda: card.capture is not None}
