"""``check_backward``: run a module forward and backward, and report what autograd really did."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from snn.analysis.backward_pass import CustomBackward, Pass, unregistered, walk
from snn.errors import InputError, check_range


@dataclass(frozen=True)
class Difference:
    """How far one tensor's gradient on the device lies from the CPU's."""

    absolute: float
    """The largest difference of any element; infinite when only one side has a gradient, or a finite one."""
    relative: float
    """The same, over the CPU gradient's largest magnitude."""
    close: bool

    def __str__(self) -> str:
        return f"{self.absolute:.1e} (relative {self.relative:.1e}){'' if self.close else ', beyond the tolerance'}"


@dataclass(frozen=True)
class BackwardReport:
    """The result of ``snn.check_backward``. Print it, or assert ``ok``."""

    device: str
    differentiable: bool
    """Whether any output had a gradient to pass back."""
    backwards: tuple[CustomBackward, ...]
    bypassed: dict[str, str]
    """Each ``backward`` that autograd was never told of, with the reason."""
    no_gradient: tuple[str, ...]
    zero_gradient: tuple[str, ...]
    nonfinite_gradient: tuple[str, ...]
    """Inputs as well as parameters."""
    unregistered: dict[str, str]
    """What looks learnable but is not in the ``state_dict``, with the reason."""
    differences: dict[str, Difference] | None
    """By parameter or input. ``None`` when no comparison was made."""
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether nothing was found wrong. It does not imply that a comparison was made."""
        ran = all(custom.backward_calls or not custom.needed for custom in self.backwards)
        close = all(difference.close for difference in (self.differences or {}).values())
        found = self.bypassed or self.no_gradient or self.zero_gradient or self.nonfinite_gradient or self.unregistered
        return self.differentiable and ran and close and not found

    def __str__(self) -> str:
        sections: dict[str, Any] = {
            "Custom backwards": self.backwards or ["none"],
            "Backwards that autograd does not know of": self.bypassed,
            "No gradient": self.no_gradient,
            "Gradient all zero": self.zero_gradient,
            "Gradient not finite": self.nonfinite_gradient,
            "Looks learnable, but is not in the state_dict": self.unregistered,
            f"Gradients on {self.device} against the CPU's": self.differences,
            "Notes": self.notes,
        }
        lines = [f"check_backward on {self.device}: {'ok' if self.ok else 'problems found'}"]
        for title, entries in sections.items():
            if isinstance(entries, dict):
                entries = [f"{name}: {finding}" for name, finding in entries.items()]
            if entries:
                lines += [f"{title}:", *(f"  {entry}" for entry in entries)]
        return "\n".join(lines)


def check_backward(
    module: nn.Module,
    *inputs: Any,
    device: str | torch.device | None = None,
    kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
    tolerance: float | None = None,
) -> BackwardReport:
    """Check that a module's custom backward pass runs, and that every parameter gets a finite gradient.

    It runs ``module(*inputs, **kwargs)`` forward, and backward with a random gradient on every output: on ``device``,
    and then on the CPU to compare. It also finds values that look learnable but are no ``nn.Parameter``, such as a
    threshold kept as a float. It does not compare with finite differences, which a surrogate gradient would fail.

    Compiled modules run eagerly, and Functions written in C++ are not listed. A module that draws from a global random
    generator is not compared across devices; draws from its own ``torch.Generator`` show up as differences.

    Args:
        module: Any module. The passes run on copies, so it, the inputs and the global random state are left unchanged.
        *inputs: Its arguments, in the shapes that it takes: ``[T, B, C, ...]`` for a layer of neurons.
        device: By default CUDA. Without a CUDA device there is a single pass on the CPU, and no comparison.
        kwargs: Its keyword arguments.
        seed: Of the random gradients, and of the module's own random numbers.
        tolerance: The relative difference allowed between the two devices' gradients. By default it follows each
            gradient's dtype: about 1e-3 for float32.

    Returns:
        A report to print. Its ``ok`` says whether no problem was found.

    Example:
        ```python
        report = snn.check_backward(snn.LIF(), torch.randn(4, 8, 16))
        assert report.ok, report
        ```
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"module={module!r} is not an nn.Module: call a Function's apply in a module's forward.")
    if tolerance is not None:
        check_range("tolerance", tolerance, 0)
    compare = device is not None or torch.cuda.is_available()
    try:
        probe = torch.zeros(1, device=device if device is not None else "cuda" if compare else "cpu")
        probe.item()  # meta tensors hold no values
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(f"device={device} is not available: name one that is, or leave it out.") from error
    arguments = (inputs, dict(kwargs or {}))
    run = Pass(module, arguments, probe.device, seed)

    differences = None
    if not run.differentiable:
        notes = ["No output depends differentiably on anything, so there was no backward pass."]
    elif not compare:
        notes = ["No comparison with the CPU was made: there is no CUDA device."]
    else:
        try:
            cpu = Pass(module, arguments, torch.device("cpu"), seed)
        except Exception as error:  # a kernel for the device alone still deserves the rest of the report
            notes = [f"No comparison was made: the pass on the CPU raised {error!r}."]
        else:
            differences, notes = _judge(_compare(run.gradients, cpu.gradients, tolerance), probe.device, run.drew)
    if frozen := [name for name, parameter in module.named_parameters() if not parameter.requires_grad]:
        notes.append(f"Frozen, so not checked: {', '.join(frozen)}.")

    bypassed = dict.fromkeys(sorted(run.direct), "its forward was called directly; call apply")
    for kind in (type(part) for _, part in walk(module) if isinstance(part, nn.Module)):
        if callable(getattr(kind, "backward", None)):
            bypassed[kind.__name__] = "autograd never calls a Module's backward; move it to a torch.autograd.Function"
    learnt = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    grads = {name: grad for name, grad in run.gradients.items() if grad is not None}
    return BackwardReport(
        device=str(probe.device),
        differentiable=run.differentiable,
        backwards=run.backwards,
        bypassed=bypassed,
        no_gradient=tuple(name for name in learnt if name not in grads),
        zero_gradient=tuple(name for name, grad in grads.items() if name in learnt and grad.numel() and not grad.any()),
        nonfinite_gradient=tuple(name for name, grad in grads.items() if not grad.isfinite().all()),
        unregistered={path: reason for path, reason in unregistered(module).items() if path not in run.replaced},
        differences=differences,
        notes=tuple(notes),
    )


def _compare(
    actual: dict[str, Tensor | None], expected: dict[str, Tensor | None], tolerance: float | None
) -> dict[str, Difference]:
    scales = {name: _peak(grad[grad.isfinite()]) for name, grad in expected.items() if grad is not None}
    # A gradient that is zero in theory, as for a bias before batch norm, is rounding noise on both sides.
    floor = 0.01 * max(scales.values(), default=0)
    differences = {}
    for name, ours in actual.items():
        theirs = expected[name]
        if ours is not None and theirs is not None:
            same = torch.isclose(ours, theirs, rtol=0, atol=0, equal_nan=True)
            gap, scale = _peak((ours - theirs)[~same]), scales[name]
            limit = 3 * math.sqrt(torch.finfo(ours.dtype).eps) if tolerance is None else tolerance
            relative = gap / scale if scale else math.inf if gap else 0.0
            differences[name] = Difference(gap, relative, gap <= limit * max(scale, floor))
        elif ours is not theirs:
            differences[name] = Difference(math.inf, math.inf, False)
    return differences


def _peak(x: Tensor) -> float:
    return x.abs().nan_to_num(math.inf, math.inf).max().item() if x.numel() else 0.0


def _judge(
    differences: dict[str, Difference], device: torch.device, drew: bool
) -> tuple[dict[str, Difference] | None, list[str]]:
    """The differences if they mean something, and notes on how to read them."""
    close = all(difference.close for difference in differences.values())
    if drew and not close:
        return None, [
            "No comparison is possible: the module draws random numbers, and each device draws its own. "
            "Check it in eval mode, or without the part that draws."
        ]
    notes = []
    if device.type == "cpu":
        notes.append("Both passes ran on the CPU, so the comparison shows only whether the gradients repeat.")
    if device.type == "cuda":
        notes.append("TF32 was off for the comparison. Training may use it, and then lies further from the CPU.")
    if drew:
        notes.append("The module draws random numbers; both passes had the same seed.")
    if not close:
        notes.append("One rounding can flip a spike, and the flip spreads. Try float64 before blaming a backward.")
    return differences, notes
