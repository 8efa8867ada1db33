"""Running a command inside somebody's interpreter, such as a notebook's, and leaving that as it was."""

import io
import logging
import os
import random
import sys
import warnings
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def state_kept() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(_restore, os.environ, dict(os.environ))
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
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


def _restore(mapping: MutableMapping[str, Any], before: dict[str, Any]) -> None:
    for key in mapping.keys() - before.keys():
        del mapping[key]
    mapping.update({key: value for key, value in before.items() if mapping.get(key) != value})
