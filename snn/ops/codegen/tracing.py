"""Trace a step, and autograd's way back through it, into a program.

So a user's own ``autograd.Function`` is fused like anything else: its ``backward`` is just more operations.
"""

import itertools
import linecache
import traceback
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn.errors import InputError
from snn.ops import reference
from snn.ops.codegen.noise import KEY, on_tensors, places
from snn.ops.codegen.program import COMPARISONS, Node, Program, evaluate, parse, pruned, with_reciprocals
from snn.ops.codegen.reads import Reads, restore
from snn.ops.codegen.recorder import Contents, Obstacle, Recorder, StandIn, is_vector, stand_in
from snn.ops.codegen.watch import Watch
from snn.ops.reference import Variables
from snn.private import never_compiled, without_dispatch_modes

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


class Traced(NamedTuple):
    """Plain data, which ``torch.compile`` can take for a constant."""

    program: str = ""
    numbers: tuple[float, ...] = ()
    values: tuple[str, ...] = ()
    """The names of the values that the program reads, in its order."""
    binary: bool = False
    """Whether the output is sure to be 0, 1 or NaN."""
    obstacle: str = ""
    """Why there is no program."""
    draws: int = 0
    """The number of tensors of noise in a step."""


class Inputs:
    """The stand-ins for a step's arguments."""

    def __init__(self, recorder: Recorder, variables: int, differentiable: bool) -> None:
        self._recorder = recorder
        self.x = self.whole("x").requires_grad_(differentiable)
        self.state = tuple(self.whole("state", n).requires_grad_(differentiable) for n in range(variables))
        self.values: dict[str, tuple[StandIn, str]] = {}
        self.draws, recorder.new_key = 0, self._key

    def whole(self, kind: str, number: int = 0) -> StandIn:
        recorder = self._recorder
        contents = Contents(recorder.graph.leaf(kind, number), writable=kind.startswith("grad"))
        return stand_in(contents, "everywhere", recorder.shape, recorder.dtype)

    def tables(self, axes: Mapping[str, str], fixed: Container[str] = ()) -> dict[str, Tensor]:
        """For values with these axes, each cut to one step and ready to broadcast. The ``fixed`` need no gradient."""
        shape, dtype = self._recorder.shape, self._recorder.dtype
        channels = (*shape[1:2], *(1,) * (len(shape) - 2))
        tables: dict[str, Tensor] = {}
        for name, own in axes.items():
            if own not in ("", "C", "T", "TC"):
                raise Obstacle(f"takes a {name} that is neither one value nor a vector along the channels")
            tables[name] = self._value(name, own, channels if "C" in own else (), dtype, name not in fixed)
        return tables

    def attribute(self, name: str, tensor: Tensor) -> Tensor:
        """For a tensor that the step reads from its module, in whatever shape that has."""
        shape, single = self._recorder.shape, tensor.numel() == 1
        value = self._value(name, "" if single else "C", tensor.shape, tensor.dtype, tensor.requires_grad)
        if not (single or (is_vector(tensor.shape) and (tensor.numel(),) == shape[1:2])):
            value.contents.refusal = f"reads {name.lstrip('.')}, which holds neither one value nor one for each channel"
        return value

    def _key(self) -> list[Node]:
        self.draws += 1
        names = (f"{KEY}{2 * self.draws - 2}", f"{KEY}{2 * self.draws - 1}")
        return [self._value(name, "T", (), self._recorder.dtype, learns=False).contents.node for name in names]

    def _value(self, name: str, axes: str, shape: tuple[int, ...], dtype: torch.dtype, learns: bool) -> StandIn:
        contents = Contents(self._recorder.graph.leaf("value", len(self.values)), writable=False)
        value = stand_in(contents, "channels" if "C" in axes and max(shape, default=1) > 1 else "nowhere", shape, dtype)
        self.values[name] = value, axes
        value.requires_grad_(learns)
        return value


Step = Callable[[Inputs, Variables], tuple[Tensor, Variables]]
"""From the inputs and the state to the output and the next state."""


@never_compiled
def trace(
    step: Step, name: str, shape: tuple[int, ...], dtype: torch.dtype, variables: int, differentiable: bool
) -> Traced:
    """``step`` on one step's input of this ``shape``. ``name`` is the step's, for the obstacle."""
    recorder = Recorder(shape, dtype)
    try:
        with _undisturbed(differentiable), recorder:
            inputs = Inputs(recorder, variables, differentiable)
            program = _program(recorder, step, inputs, differentiable)
        if recorder.obstacle is not None:
            raise recorder.obstacle
    except InputError:
        raise
    except Exception as error:  # The user's code may raise anything. The reference loop then runs it as it is.
        return _refused(name, _explain(recorder.obstacle or error))
    zeros = tuple(index for index, number in enumerate(recorder.graph.numbers) if number == 0)
    text, read, binary = pruned(with_reciprocals(program, zeros))
    names, numbers = list(inputs.values), tuple(recorder.graph.numbers)
    return Traced(text, numbers, tuple(names[number] for number in read), binary, draws=inputs.draws)


def trace_function(
    step: reference.Step, name: str, axes: Mapping[str, str], dtype: torch.dtype, variables: int
) -> Traced:
    """``trace``, with gradients, for a step of ours that reads only its arguments. ``axes`` are its values'."""

    def on_inputs(inputs: Inputs, state: Variables) -> tuple[Tensor, Variables]:
        return step(inputs.x, state, inputs.tables(axes))[::2]

    return trace(on_inputs, name, (2, 3), dtype, variables, differentiable=True)


def _program(recorder: Recorder, step: Step, inputs: Inputs, differentiable: bool) -> Program:
    def position(tensor: Any) -> int:
        return recorder.graph.lift(0).index if tensor is None else recorder.whole(tensor).contents.node.index

    fired, later = step(inputs, tuple(variable.clone() for variable in inputs.state))  # Those it may write to.
    output, *state = map(recorder.whole, (fired, *later))
    if any(variable.dtype != recorder.dtype for variable in state):
        raise Obstacle("returns a state of another type than its input; end it with .to(x.dtype)")
    results = [output.to(recorder.dtype), *state]
    values, axes = zip(*inputs.values.values(), strict=True) if inputs.values else ((), ())
    program = Program((), axes, position(results[0]), tuple(map(position, state)))
    if differentiable:
        recorder.in_backward = True
        upstream = [inputs.whole("grad_output"), *(inputs.whole("grad_next", n) for n in range(len(state)))]
        leaves = [inputs.x, *inputs.state, *values]
        found: list[Any] = reference.gradients(results, upstream, leaves, [leaf.requires_grad for leaf in leaves])
        grad_x, *grads = found
        shares = [None if grad is None else grad.contents.node.index for grad in grads[len(state) :]]
        of_x, *of_state = map(position, (grad_x, *grads[: len(state)]))
        program = program._replace(grad_x=of_x, grad_state=tuple(of_state), grad_values=tuple(shares))
    return program._replace(entries=tuple(recorder.graph.entries))


@contextmanager
def _undisturbed(differentiable: bool) -> Iterator[None]:
    """Free of the caller's modes and hooks, which are meant for real tensors."""
    with (
        without_dispatch_modes(),
        torch.inference_mode(False),
        torch.set_grad_enabled(differentiable),
        torch.autocast("cpu", enabled=False),
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
    ):
        yield


def _refused(name: str, reason: object) -> Traced:
    return Traced(obstacle=f"{name} cannot be fused, since it {reason}")


def _explain(error: Exception) -> str:
    """The reason, with the innermost line of the user's that led to it."""
    first_line = str(error).partition("\n")[0].rstrip(".")
    reason = first_line if isinstance(error, Obstacle) else f"raises {type(error).__name__} when traced ({first_line})"
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if not any(map(Path(file).is_relative_to, _LIBRARIES)) and "contextlib" not in file:
            owner = f"{type(frame.f_locals['self']).__name__}." if "self" in frame.f_locals else ""
            return f"{reason} ({file}, line {number}, in {owner}{function}: {linecache.getline(file, number).strip()})"
    return reason


_KEPT = 8
_SERIALS = itertools.count()


class TraceCache:
    """A layer's last few traces, by what they were made from. A copy starts empty."""

    def __init__(self) -> None:
        self.serial = next(_SERIALS)
        """No other cache has it."""
        self.watch: Watch | None = None
        """Of the settings of the latest trace."""
        self._kept: dict[Hashable, Traced] = {}

    def traced(self, call: Hashable, name: str, read: Callable[[], Reads], trace: Callable[[], Traced]) -> Traced:
        """The step ``name`` is traced only if all that it reads is plain, and fused only if it leaves that alone."""
        try:
            reads = read()
        except Obstacle as obstacle:
            return _refused(name, obstacle)
        if (traced := self._kept.get(key := (call, *reads.facts))) is None:
            snapshot, traced, unchanged = reads.snapshot(), trace(), False
            with suppress(Obstacle):
                unchanged = read().facts == reads.facts
            if not unchanged:
                restore(snapshot)
                traced = _refused(name, "changes a container or an object that outlives the step")
            self._kept = dict([*self._kept.items(), (key, traced)][-_KEPT:])
        return traced

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return TraceCache, ()


def as_step(traced: Traced) -> reference.Step:
    """In plain PyTorch, for a program that was derived from another. Its output stands for the charge too."""
    program = parse(traced.program)

    def step(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
        def leaf(kind: str, argument: Any) -> Tensor:
            if kind in ("number", "constant"):
                return x.new_full((), traced.numbers[argument] if kind == "number" else argument)
            if kind == "place":
                return places(x.shape, x.device)
            return x if kind == "x" else state[argument] if kind == "state" else values[traced.values[argument]]

        results = evaluate(program.entries, [program.output, *program.next_state], leaf, apply_to_tensors)
        output, *later = (result.expand_as(x) for result in results)
        return output, output, tuple(later)

    return step


def apply_to_tensors(primitive: str, x: Tensor, *others: Tensor) -> Tensor:
    if primitive == "where":
        return torch.where(x != 0, others[0], others[1])
    if primitive == "fma":
        return torch.addcmul(others[1], x, others[0])
    result = x.float() if primitive == "single" else on_tensors(primitive, x, *others)
    return result.to(x.dtype) if primitive in (*COMPARISONS, "single") else result
