"""The base of the neurons that the compiler serves: from a module's step to the plan of one call."""

import functools
import itertools
import weakref
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from snn.layers.checks import check_tensor
from snn.layers.introspection import has_hooks, written_in
from snn.layers.passes import this_pass
from snn.neurons.base import ThresholdNeuron
from snn.neurons.declared import INDEX, Declaration
from snn.ops.backend import Backend, choose_backend, may_fuse
from snn.ops.codegen.noise import key_tables, keyed
from snn.ops.codegen.reads import MACHINERY, Reads
from snn.ops.codegen.recorder import Obstacle
from snn.ops.codegen.tracing import Inputs, TraceCache, Traced, trace
from snn.ops.codegen.watch import Watch
from snn.ops.reference import Step, Table, Variables
from snn.ops.rows import Plan
from snn.private import (
    MODULE_TABLES,
    compile_again_unless,
    constant_result,
    has_global_hooks,
    members,
    pass_for_parameter,
)
from snn.surrogate import Surrogate, check_surrogate, working_dtype

_PLAIN = (bool, int, float, str, type(None))


class CompiledNeuron(ThresholdNeuron):
    """The step is traced again whenever something that it could read has changed."""

    variables: int
    backend: Backend

    def __init__(self, *args: Any) -> None:
        self._declared: Mapping[str, Declaration] = {}
        super().__init__(*args)
        self._trace_cache = TraceCache()

    def __setattr__(self, name: str, value: Any) -> None:
        watched = torch.compiler.is_compiling() or isinstance(value, Tensor) or _is_setting(value)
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

    def _other_tables(self, plan: Plan, x: Tensor) -> dict[str, Table]:
        """The tensors that the step reads from the module itself, and new keys for its noise."""
        tensors = {path: _at_path(self, path) for path in plan.traced.values if path.startswith(".")}
        own = {p: Table(t.reshape(()), "") if t.numel() == 1 else Table(t.flatten(), "C") for p, t in tensors.items()}
        return own | key_tables(plan.traced.draws, x)

    def _replayable(self) -> Step:
        """The step with the settings of this moment, and with those tensors among its values."""
        if torch.compiler.is_compiling():
            return self._advance
        now = object.__new__(type(self))
        vars(now).update(vars(self))

        def step(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
            twin = with_tensors(now, lambda path, t: values[path].reshape(t.shape).to(t) if path in values else t)
            return twin._advance(x, state, values)

        return keyed(step)

    def _trace_for(self, x: Tensor) -> Traced:
        # Our own steps read no shape, so a new batch size neither traces them nor compiles a graph anew.
        shape = (2,) * (x.dim() - 1) if self._is_built_in() else _settled(tuple(x.shape[1:]))
        if torch.compiler.is_compiling():  # Reading the settings here makes it compile anew when they change.
            paths, complete = self._settings()
            _settled([type(self.surrogate), this_pass().eprop, [_at_path(self, path) for path in paths]])
            if not complete:  # Another layer of this class may differ in the rest, and must not reuse the graph.
                _settled(self._trace_cache.serial)
            self._watch(shape, working_dtype(x), torch.is_grad_enabled())
        return Traced(*self._trace(shape, working_dtype(x), torch.is_grad_enabled()))

    @constant_result
    def _watch(self, *call: Any) -> None:
        """Have ``torch.compile`` see the changes that no setting shows: to a global, a closure or another object."""
        if not self._reads_only_settings():
            same = functools.partial(_traces_alike, weakref.ref(self), call, self._trace(*call))
            compile_again_unless(same, f"what {type(self).__name__}.step reads is unchanged")

    def _reads_only_settings(self) -> bool:
        return self._is_built_in() and type(self.surrogate).__module__ == Surrogate.__module__

    @constant_result
    def _is_built_in(self) -> bool:
        """Whether the step is ours, and reads nothing but its arguments and plain attributes."""
        own, kind = vars(self).values(), type(self)
        patched = any(map(callable, own)) or any(map(isinstance, own, itertools.repeat(Tensor)))
        extra = members(self).keys() - {"norm", "threshold", *self._declared}
        parts = kind, kind.step, kind.fire, kind.discharge  # type: ignore[attr-defined]
        ours = all(written_in(part, "snn.neurons.") for part in parts)
        return ours and not patched and extra <= {"leak", "leak_logit"}

    @constant_result
    def _settings(self) -> tuple[tuple[str, ...], bool]:
        return _settings(self, inherited=not self._reads_only_settings())

    @constant_result
    def _trace(self, shape: tuple[int, ...], dtype: torch.dtype, differentiable: bool) -> tuple[Any, ...]:
        watch = self._watch_that_holds()
        key = (shape, dtype, differentiable, torch.get_default_dtype(), bool(has_global_hooks()), this_pass().eprop)
        if watch is not None and key in watch.results:
            return watch.results[key]
        axes, name, found = self._axes(), f"{type(self).__name__}.step", []
        methods: dict[str, Any] = {"step": self.step, "fire": self.fire, "discharge": self.discharge}
        methods["derivative"] = self.surrogate.derivative

        def read() -> Reads:
            found.append(Reads(self, methods))
            return found[-1]

        call = (*key, *axes.items(), self.variables, self.spike_range, _first_hooked(self))
        step = functools.partial(self._traced_step, axes)
        anew = functools.partial(trace, step, name, shape, dtype, self.variables, differentiable)
        traced = tuple(self._trace_cache.traced(call, name, read, anew))
        if watch is None and found:
            watch = self._trace_cache.watch = Watch.of([part for _, part in _parts(self)], found[0])
        return traced if watch is None else watch.keep(key, traced)

    def _watch_that_holds(self) -> Watch | None:
        """That of the latest trace, if nothing has changed since."""
        watch = self._trace_cache.watch
        return watch if watch is not None and watch.holds(self) else None

    def _traced_step(self, axes: dict[str, str], inputs: Inputs, state: Variables) -> tuple[Tensor, Variables]:
        if (path := _first_hooked(self)) is not None:
            raise Obstacle(f"has a hook on self{path}")
        # Some operations have no gradient, as in t // period.
        fixed = {INDEX, *(name for name in self._declared if not getattr(self, name).requires_grad)}
        values, twin = inputs.tables(axes, fixed), with_tensors(self, inputs.attribute)
        before = contents_of(twin)
        spikes, _, state = twin._advance(inputs.x, state, values)
        after = contents_of(twin)
        if changed := [path for path in before | after if before.get(path, before) is not after.get(path)]:
            raise Obstacle(f"changes self{changed[0]}")
        return spikes, state


def _traces_alike(layer: Callable[[], CompiledNeuron | None], call: tuple[Any, ...], traced: tuple[Any, ...]) -> bool:
    return (alive := layer()) is not None and alive._trace(*call) == traced


def _at_path(module: nn.Module, path: str) -> Any:
    """For a path such as ``.gate.weight``."""
    return functools.reduce(getattr, path.split(".")[1:], module)


def with_tensors(module: nn.Module, replace: Callable[[str, Tensor], Tensor], path: str = "") -> Any:
    """A shallow copy with other tensors, on which a step can run without changing ``module``. The norm stays."""

    def copied(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            other = replace(f"{path}.{name}", value)
            if other is not value and isinstance(value, nn.Parameter):
                pass_for_parameter(other)  # A step may ask isinstance.
            return other
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(value.__func__, twin)
        if isinstance(value, nn.Module):
            return value if not path and name == "norm" else with_tensors(value, replace, f"{path}.{name}")
        if name in MODULE_TABLES:
            return {key: copied(key, item) for key, item in value.items()}
        return value

    twin = object.__new__(type(module))
    vars(twin).update({name: copied(name, value) for name, value in vars(module).items()})
    return twin


def contents_of(module: nn.Module) -> dict[str, Any]:
    """By path, the object in each attribute."""
    own = ((path, vars(part) | members(part)) for path, part in _parts(module))
    return {f"{path}.{name}": value for path, table in own for name, value in table.items() if name not in MACHINERY}


def _first_hooked(module: nn.Module) -> str | None:
    """The path of a module inside that has a hook, which would expect a call at each step."""
    return next((path for path, part in _parts(module) if path and has_hooks(part)), None)


def _settings(module: nn.Module, inherited: bool) -> tuple[tuple[str, ...], bool]:
    """What ``torch.compile`` can watch of ``module``, its parts and its surrogate, and whether they hold nothing else.

    That is the paths of plain attributes, also inside a dataclass or a namespace. ``inherited`` adds those of classes.
    """
    paths, complete = [], True
    holders: list[tuple[str, Any]] = [*_parts(module), (".surrogate", module.surrogate)]
    for path, holder in holders:
        own = getattr(holder, "__dict__", ())
        for name in dir(holder) if inherited else own:
            if name.startswith("__") or name in MACHINERY:
                continue
            of_class = getattr(type(holder), name, None)
            value = holder if isinstance(of_class, property) else getattr(holder, name, holder)
            if _is_setting(value):
                paths.append(f"{path}.{name}")
            elif any(value is known for _, known in holders) or isinstance(value, Tensor) or name == "norm":
                continue
            elif isinstance(value, SimpleNamespace | Namespace) or is_dataclass(type(value)):
                holders.append((f"{path}.{name}", value))
            elif name in own or isinstance(of_class, MemberDescriptorType):
                complete = False
    return tuple(paths), complete


def _is_setting(value: Any) -> bool:
    """NumPy's float64 is a ``float`` too, but ``torch.compile`` takes it for a tensor, whose value it never checks."""
    if type(value) in (tuple, list, dict):
        return all(map(_is_setting, value.items() if isinstance(value, dict) else value))
    return type(value) in _PLAIN or isinstance(value, Enum)


def _settled(value: Any) -> Any:
    """``value`` as a constant. ``torch.compile`` then compiles again when it changes, where it would go symbolic."""
    if isinstance(value, (tuple, list, dict)):  # The Dynamo of PyTorch 2.9 cannot trace a union of types.
        return tuple([_settled(item) for item in (value.items() if isinstance(value, dict) else value)])
    if not torch.compiler.is_compiling() or not isinstance(value, (int, float)):
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)


def _parts(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    for name, child in members(module).items():
        if isinstance(child, nn.Module) and (path or name != "norm"):
            yield from _parts(child, f"{path}.{name}")
