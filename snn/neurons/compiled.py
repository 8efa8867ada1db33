"""The base of the neurons that the compiler serves: from a module's step to the plan of one call."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from snn.layers.checks import check_tensor
from snn.layers.introspection import written_in
from snn.neurons import module_state
from snn.neurons.base import ThresholdNeuron
from snn.neurons.declared import INDEX, Declaration
from snn.neurons.module_state import at_path, settled, with_tensors
from snn.ops.backend import Backend, choose_backend, may_fuse
from snn.ops.codegen.fingerprint import fingerprint
from snn.ops.codegen.recorder import Obstacle
from snn.ops.codegen.tracing import Inputs, TraceCache, Traced, trace
from snn.ops.reference import Step, Table, Variables
from snn.ops.rows import Plan
from snn.private import constant_result
from snn.surrogate import Surrogate, check_surrogate, working_dtype


class CompiledNeuron(ThresholdNeuron):
    """The step is traced again whenever something that it could read has changed."""

    variables: int
    backend: Backend
    _declared: Mapping[str, Declaration] = {}

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._trace_cache = TraceCache()

    def __setattr__(self, name: str, value: Any) -> None:
        watched = torch.compiler.is_compiling() or isinstance(value, Tensor) or module_state.is_setting(value)
        if not watched and vars(self).get(name) is not value:
            vars(self)["_trace_cache"] = TraceCache()  # Its serial tells torch.compile of the change.
        super().__setattr__(name, value)

    def backend_for(self, x: Tensor) -> str:
        """Return the back end that runs this layer on the input ``x``, ``[T, B, C, ...]``.

        ``"cpu"`` and ``"triton"`` mean that the layer is fused into a kernel. ``"reference"`` is a loop in PyTorch.

        Example:
            ```python
            print(snn.LIF().backend_for(torch.randn(4, 8, 16)))  # cpu
            ```
        """
        return self._plan(x).backend

    def _advance(self, x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
        """One step, as ``snn.ops`` takes it."""
        raise NotImplementedError

    def _axes(self) -> dict[str, str]:
        """Those of the values that the step takes."""
        raise NotImplementedError

    def _plan(self, x: Tensor) -> Plan:
        check_tensor(self, x)
        check_surrogate(self.surrogate)
        traced = self._trace_for(x) if may_fuse(self.backend, x) else Traced()
        backend = choose_backend(self.backend, x, traced.obstacle)
        return Plan() if backend == "reference" else Plan(backend, traced)

    def _sample(self, device: torch.device) -> Tensor:
        """An input that the step can take, for asking about the back end before there is any."""
        sizes = (getattr(self, name).shape[-1] for name, axes in self._axes().items() if "C" in axes)
        shape = (1, 2, getattr(self.norm, "channels", None) or next(sizes, 2))
        samples = [torch.zeros(*shape, *pixels, device=device) for pixels in ((), (2, 2), (2,))]
        usable = (x for x in samples if not may_fuse(self.backend, x) or not self._trace_for(x).obstacle)
        return next(usable, samples[0])

    def _attribute_tables(self, plan: Plan) -> dict[str, Table]:
        """The tensors that the step reads from the module itself."""
        tensors = {path: at_path(self, path) for path in plan.traced.values if path.startswith(".")}
        return {p: Table(t.reshape(()), "") if t.numel() == 1 else Table(t.flatten(), "C") for p, t in tensors.items()}

    def _replayable(self) -> Step:
        """The step with the settings of this moment, and with those tensors among its values."""
        if torch.compiler.is_compiling():
            return self._advance
        now = object.__new__(type(self))
        vars(now).update(vars(self))

        def step(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
            twin = with_tensors(now, lambda path, t: values[path].reshape(t.shape).to(t) if path in values else t)
            return twin._advance(x, state, values)

        return step

    def _trace_for(self, x: Tensor) -> Traced:
        # Our own steps read no shape, so a new batch size neither traces them nor compiles a graph anew.
        shape = (2,) * (x.dim() - 1) if self._is_built_in() else settled(tuple(x.shape[1:]))
        if torch.compiler.is_compiling():  # Reading the settings here makes it compile anew when they change.
            paths, complete = self._settings()
            settled([type(self.surrogate), [at_path(self, path) for path in paths]])
            if not complete:  # Another layer of this class may differ in the rest, and must not reuse the graph.
                settled(self._trace_cache.serial)
        return Traced(*self._trace(shape, working_dtype(x), torch.is_grad_enabled()))

    @constant_result
    def _is_built_in(self) -> bool:
        """Whether the step is ours, and reads nothing but its arguments and plain attributes."""
        own, kind = vars(self).values(), type(self)
        patched = any(map(callable, own)) or any(map(isinstance, own, itertools.repeat(Tensor)))
        extra = {*self._parameters, *self._buffers, *self._modules} - {"norm", "threshold", *self._declared}
        parts = kind, kind.step, kind.fire, kind.discharge  # type: ignore[attr-defined]
        ours = all(written_in(part, "snn.neurons.") for part in parts)
        return ours and not patched and extra <= {"leak", "leak_logit"}

    @constant_result
    def _settings(self) -> tuple[tuple[str, ...], bool]:
        ours = self._is_built_in() and type(self.surrogate).__module__ == Surrogate.__module__
        return module_state.settings(self, inherited=not ours)

    @constant_result
    def _trace(self, shape: tuple[int, ...], dtype: torch.dtype, differentiable: bool) -> tuple[Any, ...]:
        axes, name = self._axes(), f"{type(self).__name__}.step"
        methods = (self.step, self.fire, self.discharge, self.surrogate.derivative)
        others = [getattr(method, "__func__", method) for method in methods]
        others += self.variables, self.spike_range, (norm := self.norm) is None, *module_state.plain_values(norm)
        step = functools.partial(self._traced_step, axes)
        traced = self._trace_cache.traced(
            (shape, dtype, differentiable, torch.get_default_dtype(), *axes.items(), module_state.first_hooked(self)),
            lambda: fingerprint(self, ("norm", "_trace_cache"), others),
            lambda: trace(step, name, shape, dtype, self.variables, differentiable),
        )
        return tuple(traced or Traced(obstacle=f"{name} cannot be fused, since it takes other numbers at each call"))

    def _traced_step(self, axes: dict[str, str], inputs: Inputs, state: Variables) -> tuple[Tensor, Variables]:
        if (path := module_state.first_hooked(self)) is not None:
            raise Obstacle(f"has a hook on self{path}")
        # Some operations have no gradient, as in t // period.
        fixed = {INDEX, *(name for name in self._declared if not getattr(self, name).requires_grad)}
        values, twin = inputs.tables(axes, fixed), with_tensors(self, inputs.attribute)
        before = module_state.contents(twin)
        spikes, _, state = twin._advance(inputs.x, state, values)
        if (path := module_state.first_change(before, module_state.contents(twin))) is not None:
            raise Obstacle(f"changes self{path}")
        return spikes, state
