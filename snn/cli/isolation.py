"""Running a command inside somebody's interpreter, such as a notebook's, and leaving that as it was."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase


@contextmanager
def isolated() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_own_hydra())
        stack.enter_context(warnings.catch_warnings())
        # Asking for a card's generator would start CUDA, so only those are kept that can have been used.
        stack.enter_context(
            torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])
        )
        stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
        stack.callback(logging.root.setLevel, logging.root.level)
        stack.callback(setattr, logging.root, "handlers", list(logging.root.handlers))  # Hydra's --info adds one.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
            # A class or file name that the output's encoding lacks is printed with escapes, as on standard error.
            sys.stdout.reconfigure(errors="backslashreplace")
            stack.callback(sys.stdout.reconfigure, errors="strict")
        yield


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra allows one instance in a process, and the caller may be using it."""
    kinds, instances = (GlobalHydra, HydraConfig, JobRuntime, VersionBase), Singleton._instances
    before = {kind: instances.pop(kind) for kind in kinds if kind in instances}
    try:
        yield
    finally:
        for kind in kinds:
            Singleton._instances.pop(kind, None)
        Singleton._instances.update(before)  # type: ignore[arg-type]
