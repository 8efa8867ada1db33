"""One contender in a process of its own, so that it shares no heap and no threads with another."""

import gc
import math
import multiprocessing
import os
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.cases import Case

TURN = 0.1  # seconds, at least
QUEUED = 10  # replays at most, since a turn's worth of calls would keep the card busy for seconds
PAUSE = 0.02  # seconds for the last contender's threads to stop spinning

# Importing takes seconds, and there are some hundred workers. A module that is not installed is passed over.
_PRELOADED = [__name__, "benchmarks.steps", "snn.train.checks", "snn.cli", "torch._inductor.compile_fx", "snntorch"]
_PRELOADED += ["spikingjelly.activation_based.neuron"]


class Contender(NamedTuple):
    name: str
    checkout: Path | None = None
    """Where its ``snn`` lies, if not here."""
    tuned: bool = False
    """Whether malloc keeps freed memory, as in the commands."""
    cpu_time: bool = False


class WorkerDied(Exception):
    pass


def now(device: torch.device, cpu_time: bool = False) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.process_time() if cpu_time else time.perf_counter()


class Worker:
    def __init__(self, contender: Contender, case: Case) -> None:
        if contender.checkout:
            sys.path.insert(0, str(contender.checkout))
        from benchmarks.steps import prepare

        try:
            from snn.cli import keep_freed_memory
            from snn.train.checks import peak_tensors
        except ImportError:  # a checkout of 0.2.0
            from snn.cli.malloc import keep_freed_memory
            from snn.train.memory_check import peak_tensors
        if contender.tuned:
            keep_freed_memory()
        self.device, self.last, self.cpu_time = torch.device(case.device), math.inf, contender.cpu_time
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # Triton launches on the current card.
            torch.backends.cudnn.benchmark = True
        self.graphs = case.graphs
        if self.graphs:  # The default stream cannot capture, and autograd keeps to the one that it first met.
            torch.cuda.set_stream(torch.cuda.Stream())
        self.step, self.sizes = prepare(contender.name, case)
        self.peak = lambda: None if contender.name == "JAX" else peak_tensors(self.step, self.device)

    def start(self) -> tuple[str, int | None]:
        """The case's sizes, and the bytes of a step's tensors. The first step compiles."""
        self.step()
        gc.freeze()
        peak = self.peak()
        if self.graphs:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
                self.step()
            self.captured, self.step = self.step, graph.replay  # The function keeps the graph's tensors alive.
        self._end()
        return self.sizes, peak

    def turn(self) -> float:
        """The mean seconds of a step: of one, or of as many as fill a short turn."""
        time.sleep(PAUSE)
        if self.last < TURN / 2 or self.device.type == "cuda":
            self.step()  # A short step would show the cold caches, and a card's allocator starts empty.
        start, steps = now(self.device, self.cpu_time), 0
        while not steps or now(torch.device("cpu"), self.cpu_time) - start < TURN:
            self.step()
            steps += 1
            if self.graphs and steps % QUEUED == 0:
                torch.cuda.synchronize()
        self.last = (self._end() - start) / steps
        return self.last

    def _end(self) -> float:
        """The time when the work is done. A card's memory then goes to whoever is next."""
        end = now(self.device, self.cpu_time)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        return end


def _serve(pipe: Connection, contender: Contender, case: Case, threads: int) -> None:
    torch.set_num_threads(threads)
    gc.freeze()  # A full collection of what the imports made takes longer than a turn.
    if contender.name == "JAX" and hasattr(os, "sched_setaffinity"):
        # JAX has no setting for its threads: it takes the cores that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        worker = Worker(contender, case)
        while True:
            pipe.send(getattr(worker, pipe.recv())())


class Remote:
    """Calls a ``Worker``'s methods by name. It gets as many threads as this process has."""

    def __init__(self, contender: Contender, case: Case) -> None:
        # An import may start CUDA, which does not survive a fork, and the server has this checkout's snn.
        forks = case.device == "cpu" and sys.platform == "linux" and not contender.checkout
        context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
        context.set_forkserver_preload(_PRELOADED)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, contender, case, torch.get_num_threads()))
        self._process.start()
        theirs.close()

    def __call__(self, method: str, limit: float | None = None) -> Any:
        try:
            self._pipe.send(method)
            if self._pipe.poll(limit):
                return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            raise WorkerDied("was killed, maybe for memory" if self._process.exitcode < 0 else "failed") from None
        raise WorkerDied(f"took over {limit:g} s to start")

    def close(self) -> None:
        self._pipe.close()
        self._process.join(3)
        self._process.kill()  # It may still be compiling.
        self._process.join()
