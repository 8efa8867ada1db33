"""Neurons that are written as one step in plain PyTorch. The time loop and the fused kernels follow from it."""

from abc import ABC, abstractmethod
from typing import Any, get_args

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_choice
from snn.layers.checks import check_sequence, check_state
from snn.layers.folding import Folded
from snn.layers.norms import Norm
from snn.layers.passes import this_pass, watchers_of
from snn.layers.state import Carry, count_steps, initial_value, join, parameter_or_buffer, split, step_rows
from snn.neurons.base import LEAK, MIN_THRESHOLD, Logged, Reset
from snn.neurons.compiled import CompiledNeuron
from snn.neurons.declared import INDEX, Axes, Declaration, declaration, held_to, list_options, step_arguments
from snn.neurons.direct import find, modes_of, run_planned
from snn.neurons.feedback import Feedback
from snn.ops import reference
from snn.ops.backend import Backend, is_eager
from snn.ops.codegen.noise import keyed
from snn.ops.normalized_scan import normalized_scan
from snn.ops.reference import UNBOUNDED, Affine, BatchNormTerms, Bounds, Table, Variables
from snn.ops.rows import Plan
from snn.ops.scan import scan
from snn.private import constant_result
from snn.surrogate import Surrogate, Triangle, working_dtype

_LEAK = Declaration("", 0.0, 1.0)


class StepNeuron(CompiledNeuron, ABC):
    """The base class of a custom neuron model: subclass it and write one time step, ``step``, in plain PyTorch.

    The loop over time, backpropagation through time (BPTT), the fused CPU and Triton kernels, streaming, recording
    and the exports are all derived from ``step``. In it, ``self.fire`` emits spikes with the surrogate gradient, and
    ``self.discharge`` resets the membrane potential. ``declare`` adds a parameter, ``initial_state`` sets the state
    before the first step, and ``backend_for`` tells whether the layer is fused.

    The arguments are those of ``snn.LIF``.

    Shape:
        The layer maps currents ``[T, B, C, ...]`` to spikes of the same shape. ``step`` sees one step, ``[B, C, ...]``.

    Example:
        ```python
        class Quadratic(snn.StepNeuron):
            def step(self, x, state, threshold, leak):
                (u,) = state
                h = leak * u + 0.1 * u.square() + x
                s = self.fire(h, threshold)
                return s, h, (self.discharge(h, s, threshold),)

        spikes = Quadratic(leak=0.9)(torch.randn(4, 8, 16))  # [4, 8, 16]
        ```
    """

    variables = 1
    """The number of state variables, such as 2 with an adaptation current. Each has the shape of one time step."""
    leak: Tensor

    def __init__(
        self,
        threshold: float = 1.0,
        leak: float | Tensor = LEAK,
        reset: Reset = "soft",
        *,
        learn_threshold: bool = True,
        learn_leak: bool = False,
        channels: int | None = None,
        norm: nn.Module | None = None,
        surrogate: Surrogate = Triangle(),
        backend: Backend = "auto",
        min_threshold: float = MIN_THRESHOLD,
        detach_reset: bool = True,
        relative: bool = True,
        inclusive: bool = False,
        threshold_steps: int | None = None,
    ) -> None:
        super().__init__(
            threshold, threshold_steps, channels, learn_threshold, norm, surrogate, min_threshold, relative
        )
        check_choice("reset", reset, get_args(Reset))
        check_choice("backend", backend, get_args(Backend))
        parameter_or_buffer(self, "leak", initial_value("leak", leak, 0, 1), learn_leak)
        self.reset, self.detach_reset, self.backend, self.inclusive = reset, detach_reset, backend, inclusive
        self._threshold_by_step = threshold_steps is not None

    def __init_subclass__(cls, **options: Any) -> None:
        list_options(cls)
        super().__init_subclass__(**options)
        if "spike_range" not in vars(cls) and {"step", "fire", "forward"} & vars(cls).keys():
            cls.spike_range = None  # What its parent declared need not hold.

    @abstractmethod
    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        """Compute one time step of the neuron's dynamics.

        ``step`` may take further arguments. Each gets the value that was declared under its name, and one named ``t``
        gets the step's index, as a tensor of the input's dtype. Every value arrives clamped to its bounds, indexed at
        this step, and shaped to broadcast against ``x``.

        Args:
            x: This step's input current after the norm, ``[B, C, ...]``.
            state: A tuple of ``variables`` tensors of that shape, such as the membrane potential after the last reset.
            threshold: The firing threshold.
            leak: The membrane potential's decay per step.

        Returns:
            The spikes, the membrane potential before the reset (which ``snn.record`` keeps), and the next state.
        """

    def initial_state(self, x: Tensor) -> Variables:
        """Return the state before the first time step. Override this to start from other values than zeros.

        Args:
            x: The first step's input ``[B, C, ...]``, which gives the shape, dtype and device.

        Example:
            ```python
            class HalfCharged(snn.LIF):
                def initial_state(self, x):
                    return (torch.full_like(x, 0.5),)

            assert HalfCharged()(torch.full((1, 8, 16), 0.6)).all()
            ```
        """
        return tuple(torch.zeros_like(x) for _ in range(self.variables))

    def declare(
        self,
        name: str,
        value: float | Tensor,
        axes: Axes = "",
        bounds: tuple[float | None, float | None] | None = None,
        learn: bool = True,
    ) -> None:
        """Register a parameter or a buffer of the neuron, which ``step`` gets as the argument of that name.

        The value is saved in the ``state_dict`` and logged by the trainer, and takes no weight decay.

        Args:
            name: The name of the attribute, of the key in the ``state_dict``, and of the argument of ``step``.
            value: The initial value, which is copied. Its shape is ``[]``, ``[C]``, ``[T]`` or ``[T, C]``.
            axes: ``""`` for a scalar, ``"C"`` for a value per channel, ``"T"`` per time step, or ``"TC"`` for both.
            bounds: ``(low, high)``, with ``None`` for an open end. ``step`` gets the value clamped to them. At a bound,
                only a gradient that leads back inside passes.
            learn: Whether the value is a learnable ``nn.Parameter``. Otherwise it is a buffer.

        Example:
            ```python
            class Gained(snn.StepNeuron):
                def __init__(self, features, **options):
                    super().__init__(**options)
                    self.declare("gain", torch.ones(features), axes="C", bounds=(0, 2))

                def step(self, x, state, threshold, leak, gain):
                    h = leak * state[0] + gain * x
                    s = self.fire(h, threshold)
                    return s, h, (self.discharge(h, s, threshold),)

            spikes = Gained(16)(torch.randn(4, 8, 16))  # [4, 8, 16]
            ```
        """
        if not name.isidentifier() or name == INDEX or hasattr(self, name):
            raise InputError(f"{type(self).__name__} cannot declare {name!r}: that is taken, or no name in Python.")
        tensor, declared = declaration(name, value, axes, bounds)
        parameter_or_buffer(self, name, tensor, learn)
        self._declared = {**self._declared, name: declared}

    def discharge(self, charge: Tensor, spikes: Tensor, threshold: Tensor) -> Tensor:
        """Return the membrane potential after the reset, as this layer's ``reset`` and ``detach_reset`` specify.

        ```
        u = h - θ · s        reset="soft", reset by subtraction
        u = h · (1 - s)      reset="hard", reset to zero
        u = h                reset="none"
        ```

        Args:
            charge: The membrane potential ``h`` before the reset.
            spikes: This step's spikes ``s``, of the same shape.
            threshold: The threshold θ.

        Example:
            ```python
            h, s = torch.tensor([0.5, 1.25]), torch.tensor([0.0, 1.0])
            assert snn.LIF(reset="soft").discharge(h, s, torch.tensor(1.0)).tolist() == [0.5, 0.25]
            ```
        """
        fired = self._in_reset(spikes)
        if self.reset == "soft":
            return charge - threshold * fired
        return charge * (1 - fired) if self.reset == "hard" else charge

    def _in_reset(self, spikes: Tensor) -> Tensor:
        return spikes.detach() if self.detach_reset or this_pass().eprop else spikes

    def forward(
        self, x: Tensor, *, carry: Carry | None = None, plan: Plan | None = None, folded: Folded | None = None
    ) -> Tensor:
        if plan is None and (planned := run_planned(self, x, carry is not None, carry and carry.state, modes_of(x))):
            if carry is not None:
                carry.state = planned[1]
            return planned[0]
        if plan is None or plan.backend == "reference":  # A container checks before it plans a kernel.
            self._check_input(x)
        x = x if x.is_floating_point() else x.to(self.threshold.dtype)
        plan = self._plan(x) if plan is None else plan
        norm = self._norm_to_join(x, folded) if plan.backend == "triton" and carry is None else None
        if (instead := this_pass().run_neuron) is not None:
            spikes = instead(self, x, carry, plan)
        elif norm is not None:
            spikes = self._run_with_norm(x, plan, norm)
        else:
            currents, affine = (x, None) if folded is None else folded.coefficients(x, plan.backend)
            spikes = self._run(currents, carry, plan, affine)[0]
        # The kernels work channels-last. A caller who gave contiguous steps may count on .view().
        return spikes.to(x.dtype).contiguous() if x[0].is_contiguous() else spikes.to(x.dtype)

    def extra_repr(self) -> str:
        return f"reset={self.reset}, surrogate={self.surrogate}, backend={self.backend}"

    def _run(
        self,
        x: Tensor,
        carry: Carry | None,
        plan: Plan,
        affine: Affine | None = None,
        feedback: Feedback | None = None,
    ) -> tuple[Tensor, Variables]:
        """The spikes, and under feedback the last state. ``Recurrent`` gives its norm and its feedback."""
        axes, from_zeros = self._axes(), type(self).initial_state is StepNeuron.initial_state
        counts = not from_zeros or any("T" in own for own in axes.values())
        own, norm_carry, *clock = parts = split(carry, 2 + counts)
        start = count_steps(clock[0], len(x)) if clock else 0
        given, (x, own_affine) = x, self._normalize(x, plan.backend, norm_carry)
        if own_affine is None and x is not given:  # The norm is applied, so the steps may differ.
            plan = plan._replace(static=False)
        affine = affine or own_affine
        direct = find(self, x, plan, affine or ()) if feedback is None else None
        if direct is not None and (result := direct.run(self, x, own is not None, own and own.state, affine or ())):
            join(carry, [Carry(result[1]), *parts[1:]])
            return result[0], ()
        tables = {name: self._table(name, axes[name], x, start) for name in axes} | self._other_tables(plan, x)
        state, watched = None if own is None else own.state, bool(watchers_of(self))
        if state is not None or feedback is not None or not from_zeros or plan.backend == "reference" or watched:
            state = self._first_state(x, state, None if from_zeros else start)
            state = state if feedback is None else (*state, feedback.fired)

        if plan.backend == "reference" or watched:
            currents = x.to(working_dtype(x)) if affine is None else reference.normalize(x, *affine)
            step: reference.Step = self._advance_built_in if self._is_built_in() else self._advance
            step = keyed(self._advance) if plan.traced.draws else step
            step = step if feedback is None else reference.with_feedback(step, feedback.function)
            steps, charges, last = (this_pass().run_steps or reference.scan)(step, currents, state or (), tables)
            if watched:
                self._show_membranes(torch.stack(charges))
        if plan.backend == "reference":
            spikes = reference.stacked(steps, currents.dtype)
        elif feedback is not None:
            spikes, last = feedback.scan(plan, self._replayable(), x, state or (), tables, affine)
        else:
            step, final = self._replayable(), carry is not None
            spikes, last = scan(plan, step, x, state, tables, variables=self.variables, final=final, affine=affine)
        if own is not None:
            own.state = self._for_stream(last[: self.variables])
        join(carry, parts)
        return spikes, last

    def _norm_to_join(self, x: Tensor, folded: Folded | None) -> BatchNormTerms | None:
        """The norm, where it and the neuron can be one node of autograd."""
        norm = self.norm
        if not is_eager(x) or watchers_of(self):
            return None
        usual = self._has_usual_values()
        if usual and folded is not None:
            return folded.terms(x)
        return norm._terms(x) if usual and isinstance(norm, Norm) and self._fuses_norm() else None

    def _has_usual_values(self) -> bool:
        """Whether the state starts at 0, and the threshold is only held to its bounds."""
        kind = type(self)
        usual = kind.initial_state is StepNeuron.initial_state and "effective_threshold" not in vars(self)
        return usual and kind.effective_threshold is StepNeuron.effective_threshold

    def _bounds(self, name: str) -> Bounds:
        declared = self._declared.get(name, _LEAK)
        return self._threshold_bounds() if name == "threshold" else (declared.low, declared.high)

    def _run_with_norm(self, x: Tensor, plan: Plan, norm: BatchNormTerms) -> Tensor:
        tables = self._other_tables(plan, x)
        bounds = dict.fromkeys(tables, UNBOUNDED)
        for name, axes in self._axes().items():
            if name == INDEX:
                tables[name], bounds[name] = self._table(name, axes, x, 0), UNBOUNDED
                continue
            tables[name], bounds[name] = self._rows(name, getattr(self, name), axes, x, 0), self._bounds(name)
        return normalized_scan(plan, self._replayable(), x, tables, bounds, norm)

    def _advance(self, x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
        spikes, charge, state = self.step(x, state, **{name: values[name] for name in self._arguments()})
        self._check_variables("step", state)
        if self.spike_range is not None and not self._is_built_in():
            spikes = held_to(self.spike_range, spikes.to(x.dtype))
        return spikes, charge, state

    def _advance_built_in(self, x: Tensor, state: Variables, values: dict[str, Tensor]) -> Any:
        """Ours need no checks at each step."""
        return self.step(x, state, **values)

    @constant_result
    def _arguments(self) -> tuple[str, ...]:
        step = self.step
        return step_arguments(getattr(step, "__func__", step), hasattr(step, "__func__"), tuple(self._declared))

    def _axes(self) -> dict[str, str]:
        return {name: self._axes_of(name) for name in self._arguments()}

    def _axes_of(self, name: str) -> str:
        if name in self._declared or name == INDEX:
            return "T" if name == INDEX else self._declared[name].axes
        value, steps = getattr(self, name), "T" if name == "threshold" and self._threshold_by_step else ""
        if value.dim() > len(steps) + 1:
            return "*"  # It was replaced by a tensor that broadcasts by itself.
        return steps + ("C" if value.dim() > len(steps) and (name == "threshold" or value.numel() > 1) else "")

    def _table(self, name: str, axes: str, x: Tensor, start: int | Tensor) -> Table:
        working = working_dtype(x)
        if name == INDEX:
            return Table(torch.arange(len(x), dtype=working, device=x.device) + start, axes)
        if name == "threshold":
            value = self.effective_threshold().to(working)
        else:
            value = self._declared.get(name, _LEAK).in_effect(getattr(self, name).to(working))
        return self._rows(name, value, axes, x, start)

    def _rows(self, name: str, value: Tensor, axes: str, x: Tensor, start: int | Tensor) -> Table:
        """``value`` for the steps of ``x``, which follow ``start`` earlier ones."""
        if "T" in axes:
            return Table(value[step_rows(x, start, len(value), f"{type(self).__name__}.{name}")], axes)
        return Table(value.reshape(()) if not axes and value.dim() else value, axes)

    def _first_state(self, x: Tensor, state: Variables | Tensor | None, start: int | Tensor | None) -> Variables:
        """With a ``start``, a stream's state counts only after step 0: an exported step is given zeros."""
        if state is not None:
            state = (state,) if isinstance(state, Tensor) else state
            for variable in state[:1]:
                check_state(variable, x)
            state = tuple(v.to(working_dtype(x)) if v.is_floating_point() else v for v in state)
            if not isinstance(start, Tensor):
                return state
        step = x[0].to(working_dtype(x))
        initial = self.initial_state(step)
        self._check_variables("initial_state", initial)
        initial = tuple(variable.to(step).expand_as(step) for variable in initial)
        if state is None:
            return initial
        assert isinstance(start, Tensor)
        return tuple(torch.where(start == 0, first, later) for first, later in zip(initial, state, strict=True))

    def _for_stream(self, state: Variables) -> Variables | Tensor:
        return state

    def _check_variables(self, method: str, state: object) -> None:
        if not isinstance(state, tuple) or len(state) != self.variables:
            raise InputError(
                f"variables={self.variables}, so {type(self).__name__}.{method} must return its state as a tuple of "
                f"{self.variables}. For another number, set the class attribute."
            )

    def _check_input(self, x: Tensor) -> None:
        threshold, kind = self.threshold, type(self).__name__
        check_sequence(self, x, threshold.shape[-1] if "C" in self._axes_of("threshold") else None)
        for name in ("leak", *self._declared):
            if "C" in self._axes_of(name) and x.shape[2:3] != (count := getattr(self, name).shape[-1],):
                raise InputError(
                    f"{name} has {count} values, one for each channel, so the input must be [T, B, {count}, ...], "
                    f"but it has the shape {list(x.shape)}."
                )
        if (bounds := self.spike_range) is not None:
            whole = isinstance(bounds, tuple) and len(bounds) == 2 and all(isinstance(bound, int) for bound in bounds)
            if not whole or bounds[0] >= bounds[1]:
                raise InputError(f"{kind}.spike_range={bounds!r} is refused: give two integers such as (0, 4).")
        if x.device != (device := threshold.device):
            raise InputError(f"{kind} is on {device}, but its input is on {x.device}: move one with .to().")

    @property
    def _differs_by_step(self) -> bool:
        return any("T" in axes for axes in self._axes().values())

    def _by_step(self) -> tuple[str, ...]:
        return tuple(name for name in ("threshold", *self._declared) if "T" in self._axes_of(name))

    def _logged_parameters(self) -> dict[str, Logged]:
        logged = super()._logged_parameters()
        for name in ("leak", *self._declared) if "leak" in logged else self._declared:
            value, declared = getattr(self, name), self._declared.get(name, _LEAK)
            logged[name] = Logged(value, value.clamp(declared.low, declared.high))
        return logged
