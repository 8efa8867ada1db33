"""How far a kernel lies from the reference, for ``snn doctor`` and for the check before Triton first runs on a card."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from snn.ops import reference
from snn.ops.codegen.tracing import trace_function
from snn.ops.normalized_scan import normalized_scan
from snn.ops.reference import UNBOUNDED, BatchNormTerms, Table, Variables, batch_norm
from snn.ops.rows import Plan, moments
from snn.ops.scan import scan
from snn.surrogate import spike

TOLERANCES = {torch.float64: 1e-11, torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}

_AXES = {"threshold": "C", "leak": ""}
_EPS = 0.1

Results = dict[str, Tensor]
"""By a name that a message can use."""


class Verdict(NamedTuple):
    passed: bool | None
    """``None`` where there is nothing to check."""
    text: str


def with_gradients(outputs: Results, leaves: Mapping[str, Tensor]) -> Results:
    """``outputs``, and the gradients that a fixed wave over those of them that have a graph gives the ``leaves``."""
    roots = [y for y in outputs.values() if y.requires_grad]
    waves = [torch.arange(y.numel(), device="cpu").sin().view(y.shape).to(y) for y in roots]
    learning = {f"the gradient of {name}": leaf for name, leaf in leaves.items() if leaf.requires_grad}
    grads = torch.autograd.grad(roots, list(learning.values()), waves, materialize_grads=True)
    return {name: y.detach() for name, y in outputs.items()} | dict(zip(learning, grads, strict=True))


def compare(found: Results, expected: Results, tolerance: float, against: str = "the reference") -> Verdict:
    """An error is a share of the expected tensor's largest value, or of 1 if that is more. A NaN never passes."""
    errors = {key: float((found[key] - y).abs().max() / y.abs().max().clamp_min(1)) for key, y in expected.items()}
    if wrong := [f"{key} by {error:.0e}" for key, error in errors.items() if not error <= tolerance]:
        return Verdict(False, f"differs from {against} in {', '.join(wrong)} ({tolerance:.0e} allowed)")
    return Verdict(True, f"outputs and gradients within {max(errors.values()):.0e} ({tolerance:.0e} allowed)")


def disagreement(backend: str, device: torch.device) -> str:
    """What goes wrong when a small layer runs both ways, if anything. A card, its driver and Triton may not agree."""
    try:
        verdict = compare(_results(backend, device), _results("reference", device), 1e-4)
    except Exception as error:  # Triton fails in many ways: no C compiler, an old card, an old driver.
        return f"Triton failed on this device ({type(error).__name__}: {error})"
    return "" if verdict.passed else "the Triton kernels differ from the reference on this device"


def _step(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
    charge = values["leak"] * state[0] + x
    spikes = spike(charge - values["threshold"])
    return spikes, charge, (charge - values["threshold"] * spikes.detach(),)


def _results(backend: str, device: torch.device) -> Results:
    """Of a layer whose norm is a node of its own, and of one that has its norm inside."""
    # Eighths are exact in float32, so that no rounding can flip a spike. Normalised, none is near its threshold.
    x = (torch.arange(3 * 5 * 70, device=device) * 7 % 23 / 8 - 1).float().view(3, 5, 70)
    leaves = [x, x[:, 0] + 2, x[:, 1].clone(), x[0, 2] + 1.5, x.new_tensor(0.5)]
    x, scale, shift, *values = (leaf.requires_grad_() for leaf in leaves)
    tables = {name: Table(value, axes) for (name, axes), value in zip(_AXES.items(), values, strict=True)}
    passed, mean, var = moments(x, backend)
    zeros, running = (torch.zeros_like(x[0]),), mean
    plan = Plan(backend, trace_function(_step, "the check", _AXES, x.dtype, variables=1))
    if backend == "reference":
        apart = torch.stack(reference.scan(_step, reference.normalize(passed, scale, shift), zeros, tables)[0])
    else:
        apart, _ = scan(plan, _step, passed, None, tables, variables=1, final=False, affine=(scale, shift))
    if backend == "triton":
        norm = BatchNormTerms((scale, shift), (running := torch.zeros_like(mean), torch.ones_like(mean)), _EPS, 1.0)
        joined = normalized_scan(plan, _step, x, tables, dict.fromkeys(tables, UNBOUNDED), norm)
    else:
        joined = torch.stack(reference.scan(_step, batch_norm(x, (scale, shift), _EPS), zeros, tables)[0])
    outputs = {"apart": apart, "joined": joined, "mean": mean, "variance": var, "running mean": running.detach()}
    return with_gradients(outputs, dict(zip(("x", "scale", "shift", *_AXES), leaves, strict=True)))
