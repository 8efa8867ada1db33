"""A worker in a process of its own, so that it shares no heap and no threads with another."""

import gc
import multiprocessing
import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.cases import JAX, JAX_CHECKPOINT, Case
from benchmarks.worker import Worker

# Importing takes seconds, and there are some hundred workers. A module that is not installed is passed over.
_PRELOADED = [__name__, "spikingjelly.activation_based.neuron", "snntorch", "norse.torch"]


class WorkerDied(Exception):
    pass


def _serve(pipe: Connection, name: str, case: Case, tuned: bool, threads: int) -> None:
    torch.set_num_threads(threads)
    gc.freeze()  # A full collection of what the imports made takes longer than a turn.
    if name in (JAX.name, JAX_CHECKPOINT.name) and hasattr(os, "sched_setaffinity"):
        # JAX has no setting for its threads: it takes the cores that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        worker = Worker(name, case, tuned)
        while True:
            pipe.send(getattr(worker, pipe.recv())())


class Remote:
    """Calls a ``Worker``'s methods by name. It gets as many threads as this process has."""

    def __init__(self, name: str, case: Case, tuned: bool) -> None:
        # An import may start CUDA, which does not survive a fork.
        context: Any = multiprocessing.get_context(
            "forkserver" if case.device == "cpu" and sys.platform == "linux" else "spawn"
        )
        context.set_forkserver_preload(_PRELOADED)
        self.name, (self._pipe, theirs) = name, context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, name, case, tuned, torch.get_num_threads()))
        self._process.start()
        theirs.close()

    def __call__(self, method: str) -> Any:
        try:
            self._pipe.send(method)
            return self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            killed = self._process.exitcode < 0
            raise WorkerDied(f"{self.name} {'was killed, maybe for memory' if killed else 'failed'}") from None

    def close(self) -> None:
        self._pipe.close()
        self._process.join()
