"""Streams and events. Every kernel has ended when its launch returns, so they order nothing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tests.standin.card import Card
from tests.standin.library import current_device


def index_of(device: Any = None) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def streams(card: Card) -> dict[str, Any]:
    """What takes the place of these names in ``torch.cuda``."""

    class Event:
        def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
            self._time = 0.0

        def record(self, stream: object = None) -> None:
            self._time = time.perf_counter()

        def wait(self, stream: object = None) -> None:
            pass

        def query(self) -> bool:
            return True

        def synchronize(self) -> None:
            card.sync("wait for an event")

        def elapsed_time(self, end: "Event") -> float:
            return 1000 * (end._time - self._time)

    class Stream(torch.Stream):  # Only this type can be given to Tensor.record_stream.
        def __new__(cls, device: Any = None, priority: int = 0) -> "Stream":
            return super().__new__(cls, stream_id=0, device_index=index_of(device), device_type=1)

        def __init__(self, device: Any = None, priority: int = 0) -> None:
            pass

        def wait_stream(self, stream: object) -> None:
            pass

        def wait_event(self, event: object) -> None:
            pass

        def record_event(self, event: Any = None) -> Any:
            event = event or Event()
            event.record(self)
            return event

        def synchronize(self) -> None:
            card.sync("wait for a stream")

        def is_capturing(self) -> bool:
            return card.capture is not None

    defaults = [Stream(0), Stream(1)]
    current = list(defaults)

    @contextmanager
    def stream(chosen: Stream | None) -> Iterator[None]:
        chosen = chosen or current[index_of()]
        before, current[chosen.device_index] = current[chosen.device_index], chosen
        try:
            with torch.cuda.device(chosen.device_index):
                yield
        finally:
            current[chosen.device_index] = before

    return {
        "Event": Event,
        "Stream": Stream,
        "stream": stream,
        "current_stream": lambda device=None: current[index_of(device)],
        "default_stream": lambda device=None: defaults[index_of(device)],
    }
