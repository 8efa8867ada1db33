"""One contender, which takes a turn whenever it is asked to."""

import math
import time

import torch

from benchmarks import memory, sequences, vgg
from benchmarks.cases import Case
from snn.cli import keep_freed_memory
from snn.train.checks import peak_tensors

TURN = 0.15  # seconds, at least
PAUSE = 0.03  # seconds for the last contender's threads to stop spinning


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Worker:
    def __init__(self, name: str, case: Case, tuned: bool) -> None:
        if tuned:
            keep_freed_memory()
        self.device, self.last = torch.device(case.device), math.inf
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # Triton launches on the current card.
            torch.backends.cudnn.benchmark = True
        torch.manual_seed(0)
        self.step = (vgg if case.is_vgg else sequences).prepare(name, case)

    def first_step(self) -> float:
        """Its seconds, with all that it compiles."""
        start = now(self.device)
        self.step()
        return self._end() - start

    def turn(self) -> float:
        """The mean seconds of a step: of one, or of as many as fill a short turn."""
        time.sleep(PAUSE)
        if self.last < TURN or self.device.type == "cuda":
            self.step()  # A short step would show the cold caches, and a card's allocator starts empty.
        start, steps = now(self.device), 0
        while not steps or time.perf_counter() - start < TURN:
            self.step()
            steps += 1
        self.last = (self._end() - start) / steps
        return self.last

    def peak_tensors(self) -> int:
        peak = peak_tensors(self.step, self.device)
        self._end()
        return peak

    def start_resident(self) -> int | None:
        return memory.start_resident()

    def peak_resident(self) -> int:
        return memory.peak_resident()

    def _end(self) -> float:
        """The time when the work is done. A card's memory then goes to whoever is next."""
        end = now(self.device)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        return end
