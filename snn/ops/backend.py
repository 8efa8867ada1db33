"""The one function that chooses between the reference and the kernels."""

import functools
import importlib.util
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, get_args

import torch
from torch import Tensor

from snn.errors import InputError, check_choice
from snn.ops.comparison import disagreement
from snn.private import constant_result, count_dispatch_modes, in_func_transform, in_jit_trace, is_fake
from snn.surrogate import in_forward_mode

Backend = Literal["auto", "reference", "cpu", "triton"]
_Variant = tuple[torch.dtype, str]
_PLAIN = (torch.float32, "")

_log = logging.getLogger(__name__)


class CannotServe(InputError):
    """A back end that the user named cannot run a layer."""

    def __init__(self, message: str, obstacle: str = "") -> None:
        super().__init__(message)
        self.obstacle = obstacle


def may_fuse(requested: str, x: Tensor) -> bool:
    """Whether it is worth tracing a step for ``x``."""
    return not _is_reference(requested, x) and not _transform()


def choose_backend(requested: str, x: Tensor, obstacle: str = "", fused: str = "") -> str:
    """The back end that runs ``x``, with a pool or recurrence ``fused``. A named one raises where it cannot."""
    if _is_reference(requested, x):
        return "reference"
    variant = (x.dtype if x.is_floating_point() else torch.float32, fused)
    backend, obstacle = _decide(requested, x.device, not is_fake(x), _transform() or obstacle, variant)
    if obstacle and requested != "auto":
        message = f"backend={requested} cannot serve: {obstacle}. Use backend=auto or backend=reference."
        raise CannotServe(message, obstacle)
    return backend


def _is_reference(requested: str, x: Tensor) -> bool:
    return requested == "reference" or x.numel() == 0 or _exporting() or torch.jit.is_tracing()


def _transform() -> str:
    if in_func_transform():
        return "torch.func transforms need plain operations"
    return "forward-mode differentiation needs plain operations" if in_forward_mode() else ""


def needs_plain_operations(x: Tensor) -> bool:
    """Whether something traces or transforms the operations on ``x``, so that no optional fast path may hide them."""
    return not is_eager(x) and (not torch.compiler.is_compiling() or _exporting() or bool(_transform()))


def is_eager(x: Tensor) -> bool:
    """Whether the operations on ``x`` just run: no compiler, export, trace, transform or mode sees them."""
    watched = torch.compiler.is_compiling() or type(x) is not Tensor or count_dispatch_modes() > 0
    return not (watched or in_jit_trace() or in_func_transform() or in_forward_mode())


@constant_result
def _exporting() -> bool:
    """Asked from outside the graph: inside, PyTorch 2.9 says yes under ``torch.compile`` too."""
    return torch.compiler.is_exporting()


@constant_result
def _decide(requested: str, device: torch.device, real: bool, obstacle: str, variant: _Variant) -> tuple[str, str]:
    return _decide_once(requested, device, real, obstacle, variant)


@functools.cache
def _decide_once(requested: str, device: torch.device, real: bool, obstacle: str, variant: _Variant) -> tuple[str, str]:
    check_choice("backend", requested, get_args(Backend))
    if variant != _PLAIN and (plain := _decide_once(requested, device, real, obstacle, _PLAIN))[0] != "triton":
        return plain
    backend = requested if requested != "auto" else "triton" if device.type == "cuda" else "cpu"
    obstacle = obstacle or _unavailable(backend, device)
    if not obstacle and backend == "triton" and real:
        # A new thread is free of the caller's modes: no_grad, autocast, activation checkpointing, FLOP counters.
        with ThreadPoolExecutor(1) as thread:
            obstacle = thread.submit(disagreement, backend, device, *variant).result()
    if requested == "auto" and obstacle:
        _log.warning("The neurons on %s run the slower reference back end: %s.", device, obstacle)
    elif requested == "auto" and variant == _PLAIN:
        _log.info("The neurons on %s run the %s back end: it has fused kernels for this device.", device, backend)
    return "reference" if obstacle else backend, obstacle


def _unavailable(backend: str, device: torch.device) -> str:
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != ("cuda" if backend == "triton" else "cpu") and not interpreted:
        return f"the {backend} kernels do not run on a {device.type} device"
    package = "triton" if backend == "triton" else "llvmlite"
    wheel = "triton-windows" if (package, sys.platform) == ("triton", "win32") else package
    return "" if importlib.util.find_spec(package) else f"{package} is not installed (pip install {wheel})"
