"""Following spikes from the neurons to the synapses, through any ``forward``, during one call of a binary form.

A tensor of counts stands for a train: one tensor for each binary step, which add up to it. A function that is linear
acts on each of them. After any other there is no train, and so nothing that a synapse could be given.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from snn.errors import InputError
from snn.graph.calls import Follower, Place, Role, name_of, role_of
from snn.layers.state import Carry
from snn.private import function_modes, tree_flatten, tree_leaves, tree_unflatten

Steps = tuple[Tensor, ...]

_ARITHMETIC: dict[Role, Callable[..., Tensor]] = {  # Never in place, since a step may belong to other trains too.
    Role.ADD: torch.add,
    Role.SUBTRACT: torch.sub,
    Role.MULTIPLY: torch.mul,
    Role.DIVIDE: torch.div,
}


@dataclass(frozen=True)
class Signal:
    """What is known of a tensor that comes from spikes. With neither ``steps`` nor ``obstacle`` it is a current."""

    ready: int
    """The binary steps from the input until it is complete."""
    steps: Steps = ()
    sorted: bool = False
    """Whether each value's train is ones and then zeros."""
    obstacle: str = ""
    """What turned spikes into values that have no train."""


def _unary(counts: Tensor, most: int) -> Steps:
    """``s`` as ``s`` ones and then ``most - s`` zeros. A NaN stays one."""
    return tuple((counts - step).clamp(0, 1) for step in range(most))


def through_synapse(function: Callable[..., Tensor], steps: Steps, args: Sequence[Any], kwargs: Any) -> Tensor:
    """The sum of a linear layer's or a convolution's outputs, with its bias at the first step alone."""
    rest, unbiased = args[1:], {key: value for key, value in kwargs.items() if key != "bias"}
    later = (rest[0], None, *rest[2:]) if len(rest) > 1 else rest
    first = function(steps[0], *rest, **kwargs)
    return total([first, *(function(step, *later, **unbiased) for step in steps[1:])])


def total(steps: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, steps)


def replayed(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Any, signal_of: Callable[[Any], Signal | None]
) -> tuple[list[Any], bool] | None:
    """The function's result at each binary step, and whether those are sorted. ``None`` if no steps add up to it."""
    role = role_of(function)
    operands = args[0] if role is Role.JOIN and args else args[:2]
    signals = [signal_of(operand) for operand in operands]
    trains = [signal.steps if signal else () for signal in signals]
    if role is Role.JOIN and trains and all(trains):
        ordered = all(signal and signal.sorted for signal in signals)
        return [function(list(step), *args[1:], **kwargs) for step in _side_by_side(trains)], ordered
    if role in _ARITHMETIC and len(args) == 2 and not kwargs:
        steps = _arithmetic(_ARITHMETIC[role], operands, trains)
        return (steps, False) if steps else None
    if not (signals and signals[0] and trains[0]):
        return None
    # The largest of some sorted trains has a one wherever any of them has.
    ordered = signals[0].sorted and role in Role.REARRANGE | Role.MAXIMUM
    if ordered or role in Role.REARRANGE | Role.LINEAR:
        return [function(step, *args[1:], **kwargs) for step in trains[0]], ordered
    return None


def _why_no_train(function: Any, signals: Sequence[Signal]) -> str:
    """Why ``replayed`` gave nothing, in words."""
    name, role = name_of(function), role_of(function)
    if role is Role.MAXIMUM:
        return f"{name} of sums or means of spikes, whose largest is not the sum of each step's largest"
    if role in _ARITHMETIC and len([signal for signal in signals if signal.steps]) < 2:
        return f"{name} of spikes and values that are no spikes"
    return f"{name}, which is not known to be linear"


def _arithmetic(function: Callable[..., Tensor], operands: Sequence[Any], trains: Sequence[Steps]) -> list[Tensor]:
    if all(trains) and function is torch.mul:  # Each spike of one meets each of the other, so the product is binary.
        return [first * second for second in trains[1] for first in trains[0]]
    if all(trains) and function is not torch.div:
        return [function(*step) for step in _side_by_side(trains)]
    number = operands[1]
    if isinstance(number, int | float) and (function in (torch.mul, torch.div) or number == 0):  # sum() starts at 0.
        return [function(step, number) for step in trains[0]]
    return []


def _side_by_side(trains: Sequence[Steps]) -> list[Steps]:
    """Step by step, with zeros after the end of the shorter trains."""
    length = max(map(len, trains))
    return [
        tuple(train[step] if step < len(train) else torch.zeros_like(train[0]) for train in trains)
        for step in range(length)
    ]


WAITS = "it is exact only when each layer waits for all the binary steps of the one before"


class Tracker(Follower):
    """The model's own code goes on with counts, so that its shapes hold. Whatever has weights gets their trains.

    Attributes:
        ready: The binary steps until the latest signal so far was complete.
        longest: The most steps of any train.
        timesteps: The most steps of any neuron's counts.
        input_steps: By the name of each layer that has synapses, its input's steps, or 0 if any were real values.
    """

    def __init__(self, model: nn.Module, mosts: dict[str, int]) -> None:
        super().__init__(Place("", model))
        self.ready = self.longest = self.timesteps = 0
        self.input_steps: dict[str, int] = {}
        self._signals, self._shown = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._uncoded = WeakIdKeyDictionary()  # Counts get their train at its first use: a neuron's graph ends in them.
        self._neuron: tuple[int, int] | None = None  # Inside one: the step at which it starts, and its most spikes.
        self._free: dict[str, int] = {}  # By a neuron layer's name, the step at which it can go on with a stream.
        self._mosts, self._paused = mosts, False

    def enter(self, place: Place) -> None:
        super().enter(place)
        if most := self._mosts.get(place.path):
            start = max((signal.ready for signal in self._signals_in(place.inputs)), default=0)
            if any(isinstance(each, Carry) and each.state is not None for each in place.inputs):  # A loop over steps.
                start = max(start, self._free.get(place.name, 0))
            self._neuron = (start, most)

    def leave(self, output: Any) -> None:
        if self._neuron is not None and self.places[-1].path in self._mosts:
            start, most = self._neuron
            self._note(output, Signal(start + most))
            self._free[self._place] = start + most * len(output)
            self._uncoded[output], self.longest = most, max(self.longest, most)
            self._neuron, self.timesteps = None, max(self.timesteps, len(output))
        super().leave(output)

    def show(self, x: Tensor, feedback: bool) -> Tensor:
        """A synapse's input with the binary steps as a new first axis, if it is spikes."""
        self._paused = True
        if self._neuron is not None:
            signal = Signal(0, _unary(x, self._neuron[1]) if feedback else ())
        else:
            signal = self._for_synapse(x)
        if signal.steps:
            x = torch.stack(signal.steps)
            self._shown[x], self._signals[x] = signal, Signal(signal.ready, obstacle="a hook that changes them")
        self._paused = False
        return x

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        role = role_of(func)
        if "input" in kwargs and not args and role is Role.SYNAPSE:
            args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
        if role is Role.SYNAPSE and (self._neuron is None or args[0] in self._shown):
            return self._synapse(func, args, kwargs)
        operands = args[:1] if role is Role.CONFORM else (args, kwargs)
        if self._paused or self._neuron is not None or not (signals := self._signals_in(operands)):
            return func(*args, **kwargs)
        if role is Role.CONTRACTION:
            return self._contraction(func, args, kwargs)
        if role in Role.SUM_OF_PRODUCTS and any(signal.steps or signal.obstacle for signal in signals):
            raise InputError(
                f"{self._place} cannot take binary spikes: it calls {name_of(func)}, which would get their counts. "
                "Use nn.Linear, a convolution, matmul or einsum, or run the model with its integer spikes."
            )
        result = func(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        real = all(output.is_floating_point() for output in outputs)
        if outputs and real and (replay := replayed(func, args, kwargs, self._signal_of)):
            steps, ordered = replay
            ready = max(signal.ready for signal in signals) + len(steps) - max(len(each.steps) for each in signals)
            for output, *train in zip(outputs, *map(tree_leaves, steps), strict=True):
                self._note(output, Signal(ready, tuple(train), ordered))
            return result
        obstacle = next((signal.obstacle for signal in signals if signal.obstacle), "")
        if outputs and not obstacle and any(signal.steps for signal in signals):
            obstacle = f"{_why_no_train(func, signals)} (in {self._place})"
        for output in outputs:
            # Dropout in eval mode gives its input back. If another function has changed it, its train will not add up.
            known = self._signal_of(output)
            if known is None or not known.steps:
                self._note(output, Signal(max(signal.ready for signal in signals), obstacle=obstacle))
        return result

    def _synapse(self, func: Callable[..., Tensor], args: Sequence[Any], kwargs: Any) -> Tensor:
        x = args[0]
        signal = replace(self._shown[x], steps=x.unbind()) if x in self._shown else self._for_synapse(x)
        self._count_input(signal.steps)
        result = through_synapse(func, signal.steps, args, kwargs) if signal.steps else func(*args, **kwargs)
        self._note(result, Signal(signal.ready))
        return result

    def _contraction(self, func: Callable[..., Tensor], args: Sequence[Any], kwargs: Any) -> Tensor:
        """The first factor that is spikes comes step by step, once the others are complete."""
        leaves, structure = tree_flatten((args, kwargs))
        signals = {place: signal for place, leaf in enumerate(leaves) if (signal := self._signal_of(leaf))}
        first = next((place for place, signal in signals.items() if signal.steps), None)
        steps: Steps
        if first is None:
            steps, ready = (), max((signal.ready for signal in signals.values()), default=0)
            result = func(*args, **kwargs)
        else:
            steps = self._for_synapse(leaves[first]).steps
            ready = max(signal.ready + (place != first) * len(steps) for place, signal in signals.items())
            calls = (tree_unflatten([*leaves[:first], step, *leaves[first + 1 :]], structure) for step in steps)
            result = total([func(*given, **named) for given, named in calls])
        self._count_input(steps)
        self._note(result, Signal(ready))
        return result

    def _count_input(self, steps: Steps) -> None:
        counts = (len(steps), self.input_steps.get(self._place, len(steps)))
        self.input_steps[self._place] = max(counts) if all(counts) else 0

    def _for_synapse(self, x: Tensor) -> Signal:
        """Spikes, or values that never were any."""
        signal = self._signal_of(x) or Signal(0)
        obstacle = signal.obstacle
        if signal.steps and not torch.compiler.is_compiling() and not _adds_up(signal.steps, x):
            obstacle = "a change in place, or a function that adds a constant"
        if obstacle:
            raise InputError(
                f"{self._place} cannot take binary spikes: on their way to it the spikes pass {obstacle}. "
                "Put that between a synapse and a neuron, or run the model with its integer spikes."
            )
        return signal

    @property
    def _place(self) -> str:
        return self.places[-1].name

    def _note(self, x: Tensor, signal: Signal) -> None:
        self._signals[x] = signal
        self.ready, self.longest = max(self.ready, signal.ready), max(self.longest, len(signal.steps))

    def _signal_of(self, value: Any) -> Signal | None:
        if not isinstance(value, Tensor):
            return None
        if most := self._uncoded.pop(value, 0):
            ready = self._signals.pop(value).ready
            self._note(value, Signal(ready, _unary(value, most), sorted=True))
        return self._signals.get(value)

    def _signals_in(self, values: Any) -> list[Signal]:
        return [signal for leaf in tree_leaves(values) if (signal := self._signal_of(leaf))]


def _adds_up(steps: Steps, x: Tensor) -> bool:
    if x.shape != steps[0].shape:
        return False
    slack = 2 * len(steps) * torch.finfo(x.dtype).eps  # Means are rounded.
    return torch.allclose(total(steps), x, rtol=slack, atol=slack, equal_nan=True)


def current_tracker(layer: nn.Module) -> Tracker:
    for mode in function_modes():
        if isinstance(mode, Tracker):
            return mode
    raise InputError(
        f"This {type(layer).__name__} is a part of a binary form, which neither streams nor runs in parts: {WAITS}. "
        "Call the whole model on a whole input, or use the model with integer spikes."
    )
