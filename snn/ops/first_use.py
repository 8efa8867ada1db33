"""The check before Triton first runs on a card: the card, its driver and Triton may not go together."""

import torch
from torch import Tensor

from snn.ops import reference
from snn.ops.codegen.tracing import trace_function
from snn.ops.reference import UNBOUNDED, BatchNormTerms, Table, Variables, batch_norm
from snn.ops.rows import Plan, moments
from snn.ops.scan import scan
from snn.surrogate import spike

_AXES = {"threshold": "C", "leak": ""}
_EPS = 0.1


def disagreement(backend: str, device: torch.device) -> str:
    """What goes wrong when a small layer runs both ways, forward and backward, if anything."""
    try:
        pairs = zip(_results(backend, device), _results("reference", device), strict=True)
        agree = all(torch.allclose(ours, expected, rtol=1e-3, atol=1e-3) for ours, expected in pairs)
    except Exception as error:  # Triton fails in many ways: no C compiler, an old card, an old driver.
        return f"Triton failed on this device ({type(error).__name__}: {error})"
    return "" if agree else "the Triton kernels differ from the reference on this device"


def _step(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
    charge = values["leak"] * state[0] + x
    spikes = spike(charge - values["threshold"])
    return spikes, charge, (charge - values["threshold"] * spikes.detach(),)


def _results(backend: str, device: torch.device) -> list[Tensor]:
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
        from snn.ops.normalized_scan import normalized_scan  # Triton may fail even to import.

        norm = BatchNormTerms((scale, shift), (running := torch.zeros_like(mean), torch.ones_like(mean)), _EPS, 1.0)
        joined = normalized_scan(plan, _step, x, tables, dict.fromkeys(tables, UNBOUNDED), norm)
    else:
        joined = torch.stack(reference.scan(_step, batch_norm(x, (scale, shift), _EPS), zeros, tables)[0])
    loss = ((apart + joined) * x.detach()).sum() + (mean * var).sum()
    return [apart, joined, mean, var, running, *torch.autograd.grad(loss, leaves)]
