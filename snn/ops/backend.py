"""The one function that chooses between the reference and the kernels."""

import functools
import importlib.util
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, get_args

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from snn.errors import InputError, check_choice
from snn.ops import dispatch
from snn.ops.codegen.lowering import Derivative, lower
from snn.ops.rule import Rule
from snn.surrogate import Triangle, in_forward_mode

Backend = Literal["auto", "reference", "cpu", "triton"]

_log = logging.getLogger(__name__)


def choose_backend(requested: str, x: Tensor, derivative: Derivative) -> str:
    """The back end that runs ``x``. One that the user named raises where it cannot serve."""
    if requested == "reference" or x.numel() == 0 or _exporting() or torch.jit.is_tracing():
        return "reference"
    obstacle = derivative.obstacle
    if torch._C._are_functorch_transforms_active():
        obstacle = "torch.func transforms need plain operations"
    elif in_forward_mode():
        obstacle = "forward-mode differentiation needs plain operations"
    backend, obstacle = _decide(requested, x.device, not isinstance(x, FakeTensor), obstacle)
    if obstacle and requested != "auto":
        raise InputError(f"backend={requested} cannot serve: {obstacle}. Use backend=auto or backend=reference.")
    return backend


def needs_plain_operations(x: Tensor) -> bool:
    """Whether something traces or transforms the operations on ``x``, so that no optional fast path may hide them."""
    if _exporting() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or in_forward_mode():
        return True
    return not torch.compiler.is_compiling() and (type(x) is not Tensor or torch._C._len_torch_dispatch_stack() > 0)


@torch.compiler.assume_constant_result
def _exporting() -> bool:
    """Asked from outside the graph: inside, PyTorch 2.9 says yes under ``torch.compile`` too."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def _decide(requested: str, device: torch.device, real: bool, obstacle: str) -> tuple[str, str]:
    return _decide_once(requested, device, real, obstacle)


@functools.cache
def _decide_once(requested: str, device: torch.device, real: bool, obstacle: str) -> tuple[str, str]:
    check_choice("backend", requested, get_args(Backend))
    backend = requested if requested != "auto" else "triton" if device.type == "cuda" else "cpu"
    obstacle = obstacle or _unavailable(backend, device)
    if not obstacle and backend == "triton" and real:
        # A new thread is free of the caller's modes: no_grad, autocast, activation checkpointing, FLOP counters.
        with ThreadPoolExecutor(1) as thread:
            obstacle = thread.submit(_disagreement, backend, device).result()
    if requested == "auto" and obstacle:
        _log.warning("The neurons on %s run the slower reference back end: %s.", device, obstacle)
    elif requested == "auto":
        _log.info("The neurons on %s run the %s back end: it has fused kernels for this device.", device, backend)
    return "reference" if obstacle else backend, obstacle


def _unavailable(backend: str, device: torch.device) -> str:
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != ("cuda" if backend == "triton" else "cpu") and not interpreted:
        return f"the {backend} kernels do not run on a {device.type} device"
    package = "triton" if backend == "triton" else "numba"
    return "" if importlib.util.find_spec(package) else f"{package} is not installed (pip install {package})"


def _disagreement(backend: str, device: torch.device) -> str:
    """Run a small layer both ways, since a card, its driver and Triton may not go together."""
    rule = Rule("soft", True, True, lower(Triangle()))

    def results(backend: str) -> list[Tensor]:
        # Eighths are exact in float32, so that no rounding can flip a spike.
        x = (torch.arange(3 * 5 * 70, device=device) * 7 % 23 / 8 - 1).float().view(3, 5, 70)
        leaves = [x, x[:, 0] + 2, x[:, 1].clone(), x[0, 2] + 1.5, x.new_tensor(0.5)]
        x, scale, shift, threshold, leak = (leaf.requires_grad_() for leaf in leaves)
        passed, mean, var = dispatch.moments(x, backend)
        spikes, _ = dispatch.lif(passed, (scale, shift), threshold, leak, None, rule, backend)
        return [spikes, mean, var, *torch.autograd.grad((spikes * x.detach()).sum() + (mean * var).sum(), leaves)]

    try:
        pairs = zip(results(backend), results("reference"), strict=True)
        agree = all(torch.allclose(ours, expected, rtol=1e-3, atol=1e-3) for ours, expected in pairs)
    except Exception as error:  # Triton fails in many ways: no C compiler, an old card, an old driver.
        return f"Triton failed on this device ({type(error).__name__}: {error})"
    return "" if agree else "the Triton kernels differ from the reference on this device"
