"""How far a kernel lies from the reference, for ``snn doctor`` and for the check before Triton first runs on a card."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn.ops import reference
from snn.ops.codegen.tracing import trace_function
from snn.ops.normalized_scan import normalized_scan
from snn.ops.reference import UNBOUNDED, BatchNormTerms, Table, Variables, batch_norm
from snn.ops.rows import Plan, kernels, moments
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


def disagreement(backend: str, device: torch.device, dtype: torch.dtype = torch.float32, fused: str = "") -> str:
    """What goes wrong when a small layer runs both ways, if anything. ``fused`` is a pool's name, or "recurrence"."""
    variant = f"in {str(dtype).removeprefix('torch.')}" + f" with {fused}" * bool(fused)
    tolerance = 1e-4 if dtype.itemsize >= 4 and fused != "recurrence" else 5e-2  # A matrix product may round to TF32.
    try:
        found, expected = (_results(name, device, dtype, fused) for name in (backend, "reference"))
        passed = compare(found, expected, tolerance).passed
    except Exception as error:  # Triton fails in many ways: no C compiler, an old card, an old driver.
        cause = error.__cause__ or error
        return f"{variant}, Triton failed on this device ({type(cause).__name__}: {cause})"
    return "" if passed else f"{variant}, the Triton kernels differ from the reference on this device"


def _step(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
    charge = values["leak"] * state[0] + x
    spikes = spike(charge - values["threshold"])
    return spikes, charge, (charge - values["threshold"] * spikes.detach(),)


def _results(backend: str, device: torch.device, dtype: torch.dtype, fused: str) -> Results:
    """Of a layer whose norm is a node of its own, and if nothing else is ``fused``, of one that has its norm inside."""
    working, recurrent = torch.promote_types(dtype, torch.float32), fused == "recurrence"
    pool = "" if recurrent else fused
    # Eighths are exact in every type, so that no rounding can flip a spike. Normalised, none is near its threshold.
    eighths = torch.arange(3 * 5 * 70 * 9, dtype=working, device=device) * 7 % 23 / 8 - 1
    rows, matrix = eighths[: 3 * 5 * 70].view(3, 5, 70), (eighths[: 70 * 71].view(70, 71)[:, 1:] - 3 / 8) / 4
    x = eighths.view(3, 5, 70, *((3, 3) if pool.endswith("2d") else (9,))) if pool else rows
    leaves = [x.to(dtype), rows[:, 0] + 2, rows[:, 1], matrix, rows[0, 2] + 1.5, rows.new_tensor(0.5)]
    x, scale, shift, matrix, *values = leaves = [leaf.clone().requires_grad_() for leaf in leaves]
    tables = {name: Table(value, axes) for (name, axes), value in zip(_AXES.items(), values, strict=True)}
    passed, mean, var = moments(x, backend)
    zeros, running = (rows.new_zeros(x.shape[1:]),) * (1 + recurrent), mean
    plan = Plan(backend, trace_function(_step, "the check", _AXES, working, variables=1), pool)

    def plain(currents: Tensor) -> Tensor:
        step = reference.with_feedback(_step, lambda spikes: spikes @ matrix.T) if recurrent else _step
        return torch.stack([*map(plan.apply_pool, reference.scan(step, currents, zeros, tables)[0])]).to(dtype)

    if backend == "reference":
        apart = plain(reference.normalize(passed, scale, shift))
        planes = apart.detach().flatten()[:512]
    else:
        options: Any = {"variables": len(zeros), "affine": (scale, shift), "matrix": matrix if recurrent else None}
        apart, _ = scan(plan, _step, passed, zeros if recurrent else None, tables, final=recurrent, **options)
        launch, code = kernels(backend), (plan.window, 0, 1 if plan.window == 1 else 4)
        planes = launch.unpack(launch.pack(apart.detach().flatten()[:512].view(8 // code[2], -1), *code), *code, dtype)
    if backend == "triton" and not fused:
        norm = BatchNormTerms((scale, shift), (running := torch.zeros_like(mean), torch.ones_like(mean)), _EPS, 1.0)
        joined = normalized_scan(plan, _step, x, tables, dict.fromkeys(tables, UNBOUNDED), norm)
    else:
        joined = apart if fused else plain(batch_norm(x.to(working), (scale, shift), _EPS))
    outputs = {"apart": apart, "joined": joined, "mean": mean, "variance": var, "running mean": running.detach()}
    named = dict(zip(("x", "scale", "shift", "matrix", *_AXES), leaves, strict=True))
    return with_gradients(outputs | {"unpacked": planes.flatten()}, named)
