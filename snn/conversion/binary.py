"""The binary form of a network that was trained with integer spikes.

Spikes are followed from the neurons to the synapses, through any ``forward``. A tensor of counts stands for a train:
one tensor for each binary step, which add up to it. A function that is linear acts on each of them. After any other
there is no train, and so nothing that a synapse could be given.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, SupportsIndex, cast, get_args

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils.weak import WeakIdKeyDictionary

from snn.conversion import trains
from snn.conversion.trains import Signal, Steps
from snn.errors import InputError
from snn.graph.calls import Follower, Place, Role, follow, name_of, role_of
from snn.layers.image_layers import suits_winograd
from snn.layers.introspection import Model, copy_of, unwrapped
from snn.layers.over_time import OverTime
from snn.layers.state import Carry
from snn.layers.synapses import PlainSynapse
from snn.models.network import Network
from snn.neurons.base import Activation, Neuron, neuron_layers
from snn.neurons.recording import declared_range
from snn.neurons.recurrent import Recurrent
from snn.ops.images import in_planes
from snn.private import function_modes, never_compiled, tree_flatten, tree_leaves, tree_unflatten
from snn.seeds import fork_rng

WAITS = "it is exact only when each layer waits for all the binary steps of the one before"


class BinaryForm(nn.Module):
    """What ``to_binary`` adds to a model's own class.

    Attributes:
        binary_steps: The most binary steps that a layer takes for one step of the integer model.
        latency: The binary steps from the input to the whole output, along the longest path.
        input_steps: By the name of each synapse and matrix product, the binary steps in which its input comes for one
            step of the integer model. It is 0 where that input is real values.
    """

    binary_steps: int
    latency: int
    input_steps: dict[str, int]
    _most_spikes: dict[str, int]

    @never_compiled  # The compiler would take the tracker piece by piece.
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("carry") is not None:
            self.scan()
        if self.training:
            raise InputError("A binary form is for inference: call .eval(), and train the model with integer spikes.")
        # An export would record the change of mode as a graph within its graph.
        mode = nullcontext() if torch.compiler.is_exporting() else torch.no_grad()
        with Tracker(self, self._most_spikes).at_depth(0), mode:  # Beneath an analysis, which sees the model's calls.
            return super().__call__(*args, **kwargs)

    def scan(self, x: Any = None, state: Any = None) -> Any:
        raise InputError(f"A binary form does not stream: {WAITS}. Stream the model with integer spikes.")

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle cannot find a class that was made at run time."""
        return _empty_form, (type(self).__bases__[1],), self.__getstate__()


def to_binary(model: Model, example: Tensor | None = None) -> Model:
    """Return a copy of a model with integer spikes that runs inference on binary spikes, with the same outputs.

    A spike count ``s`` of up to ``D`` becomes ``s`` ones and then ``D - s`` zeros (Luo et al., 2024), so ``T`` time
    steps become ``T · D``. A synapse's outputs are summed, and its bias and the norm after it count once:

    ```
    z[d] = 1 if d < s else 0          for d = 0, ..., D - 1
    W s + b = W z[0] + b + W z[1] + ... + W z[D - 1]
    ```

    That is exact up to rounding, because each layer waits for all ``D`` steps of the one before. So the copy does not
    stream. It takes and returns the same shapes as ``model``, and has its ``state_dict``. A hook on one of its linear
    layers or convolutions sees ``[D, T · B, ...]``, and a hook on a neuron sees the counts.

    The copy has three more attributes. ``binary_steps`` is ``D``, and ``latency`` is the number of binary steps from
    input to output. ``input_steps`` maps each synapse's name to the binary steps of its input, or to 0 if it takes
    real values, as the first does.

    Args:
        model: Any module whose neurons declare a ``spike_range`` without negative spikes, as ``snn.ILIF`` does.
        example: An input, on which the copy is tried and its latency counted. A ``Network`` needs none.

    Raises:
        InputError: If a layer cannot run on binary spikes. The message names the layer and the reason.

    Example:
        ```python
        model = snn.models.mlp(20, (), timesteps=1, hidden=[16, 16], neuron=snn.ILIF).eval()
        binary = snn.to_binary(model)
        logits = binary(torch.randn(8, 20))  # [8, 10]
        assert binary.latency == 8  # 2 layers of neurons, of 4 steps each
        ```
    """
    model = unwrapped(model)
    mosts = _checked_spikes(model)
    if example is None and isinstance(model, Network):
        example = next(model.parameters(), torch.empty(0)).new_zeros(model.timesteps, 2, *model.input_shape)
    if not isinstance(example, Tensor):
        kind = type(example).__name__
        raise InputError(f"example is of the type {kind}: call to_binary(model, example_input) with one input tensor.")
    binary = copy_of(model).eval().requires_grad_(False)
    _attach(binary)
    tracker = Tracker(binary, mosts)
    with fork_rng(example.device), tracker.at_depth(0), torch.no_grad():
        binary(example)
    if tracker.longest < 2:
        raise InputError("The model called no layer of integer spikes. Write neuron(x), and not neuron.forward(x).")
    binary.__class__ = _form_of(type(model))
    form = cast(BinaryForm, binary)
    form.binary_steps, form.input_steps, form._most_spikes = tracker.longest, tracker.input_steps, mosts
    form.latency = tracker.ready + (tracker.timesteps - 1) * tracker.longest  # The layers work as a pipeline.
    return binary


def described(form: BinaryForm) -> str:
    """What the commands say of it."""
    text = (
        f"Binary spikes, over up to {form.binary_steps} steps for each step of the integer model: {WAITS}, "
        f"so the latency is {form.latency:,} steps."
    )
    real = [name.removesuffix(".0") for name, steps in form.input_steps.items() if not steps]
    return text + (f" These synapses take real values: {', '.join(real)}." if real else "")


def _form_of(kind: type) -> type:
    return type(f"Binary{kind.__name__}", (BinaryForm, kind), {})


def _empty_form(kind: type) -> object:
    return object.__new__(_form_of(kind))


def _checked_spikes(model: object) -> dict[str, int]:
    """The most spikes in a step, by layer, if the model can have a binary form."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is of the type {type(model).__name__}: give a module, such as snn.load(run).")
    for name, module in model.named_modules():
        if isinstance(module, BinaryForm):
            raise InputError("The model is a binary form already: give the one with integer spikes.")
        if isinstance(module, torch.jit.ScriptModule):
            raise InputError(f"{name or 'The model'} is scripted, which hides its spikes. Give it unscripted.")
    mosts = {name: most_spikes(name, layer) for name, layer in neuron_layers(model).items()}
    if max(mosts.values(), default=1) == 1:
        raise InputError(
            "The model has no layer of integer spikes, so there is nothing to make binary. Run it as it is, or train "
            "with neuron=ilif timesteps=1."
        )
    return mosts


def most_spikes(name: str, layer: Neuron) -> int:
    if isinstance(layer, Activation):
        raise InputError(
            f"{name} is a {type(layer.function).__name__}, whose outputs are no counts of spikes, so it has no binary "
            "form. Train with neuron=ilif, which at timesteps=1 is a quantised ReLU that counts its levels."
        )
    if (bounds := declared_range(layer)) is None:
        raise InputError(
            f"{name}, a {type(layer).__name__}, has no binary form: it declares no spike_range, or has a hook or a "
            "forward of its own that may change its spikes. Declare one such as (0, 4), and remove any hook."
        )
    if bounds[0] < 0:
        raise InputError(f"{name} has spike_range={bounds}, and ones and zeros add up to no negative count.")
    return bounds[1]


def _attach(model: nn.Module) -> None:
    """The hooks that tell the tracker where it is. They also keep the containers from fusing layers."""
    neurons = set(neuron_layers(model).values())
    feedbacks = {layer.feedback for layer in neurons if isinstance(layer, Recurrent)}
    inner = {part for layer in neurons for part in layer.modules() if part is not layer} - feedbacks
    for name, module in model.named_modules():
        if module in inner or (isinstance(model, Network) and module is model.encoder):
            continue
        follow(name, module, current_tracker, prepend=module in neurons)
        if _is_plain_synapse(module):
            module.register_forward_pre_hook(partial(_show, module in feedbacks))
        if isinstance(module, Recurrent):
            module.backend = "reference"  # Its kernel would feed back the counts.


def _is_plain_synapse(module: nn.Module) -> bool:
    """Whether it hands its input straight to PyTorch's function. Any other gets counts, until it calls that."""
    plain = type_before_parametrizations(module) in get_args(PlainSynapse)
    return plain and getattr(module, "padding_mode", "zeros") == "zeros" and "forward" not in vars(module)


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
            signal = Signal(0, trains.unary(x, self._neuron[1]) if feedback else ())
        else:
            signal = self._for_synapse(x)
        if signal.steps:
            x = trains.stacked(signal.steps)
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
        if outputs and real and (replay := trains.replayed(func, args, kwargs, self._signal_of)):
            steps, ordered = replay
            ready = max(signal.ready for signal in signals) + len(steps) - max(len(each.steps) for each in signals)
            for output, *train in zip(outputs, *map(tree_leaves, steps), strict=True):
                self._note(output, Signal(ready, tuple(train), ordered))
            return result
        obstacle = next((signal.obstacle for signal in signals if signal.obstacle), "")
        if outputs and not obstacle and any(signal.steps for signal in signals):
            obstacle = f"{trains.why_no_train(func, signals)} (in {self._place})"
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
        if x in self._shown and self._suits_winograd(step := signal.steps[0], args[1]):
            result = trains.through_winograd(signal.steps, *args[1:3])
            if in_planes(step) and not getattr(self.places[0].module, "_any_layout", False):
                result = result.contiguous()
        else:
            result = trains.through_synapse(func, signal.steps, args, kwargs) if signal.steps else func(*args, **kwargs)
        self._note(result, Signal(signal.ready))
        return result

    def _suits_winograd(self, step: Tensor, weight: Tensor) -> bool:
        """Where the integer model may use it too."""
        block, layer = (place.module for place in self.places[-2:])
        allowed = isinstance(block, OverTime) and block.backend != "reference" and type(layer) is nn.Conv2d
        return allowed and weight is layer.weight and suits_winograd(layer, step)

    def _contraction(self, func: Callable[..., Tensor], args: Sequence[Any], kwargs: Any) -> Tensor:
        """The first factor that is spikes comes step by step, once the others are complete."""
        leaves, structure = tree_flatten((args, kwargs))
        signals = {place: signal for place, leaf in enumerate(leaves) if (signal := self._signal_of(leaf))}
        first = next((place for place, signal in signals.items() if signal.steps), None)
        steps = () if first is None else self._for_synapse(leaves[first]).steps
        ready = max(signal.ready + (place != first) * len(steps) for place, signal in signals.items())
        if first is None:
            result = func(*args, **kwargs)
        else:
            calls = (tree_unflatten([*leaves[:first], step, *leaves[first + 1 :]], structure) for step in steps)
            result = trains.total([func(*given, **named) for given, named in calls])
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
        if signal.steps and not torch.compiler.is_compiling() and not trains.adds_up(signal.steps, x):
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
            self._note(value, Signal(ready, trains.unary(value, most), sorted=True))
        return self._signals.get(value)

    def _signals_in(self, values: Any) -> list[Signal]:
        return [signal for leaf in tree_leaves(values) if (signal := self._signal_of(leaf))]


def _show(feedback: bool, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(current_tracker(module).show(x, feedback) for x in args)


def current_tracker(layer: nn.Module) -> Tracker:
    for mode in function_modes():
        if isinstance(mode, Tracker):
            return mode
    raise InputError(
        f"This {type(layer).__name__} is a part of a binary form, which neither streams nor runs in parts: {WAITS}. "
        "Call the whole model on a whole input, or use the model with integer spikes."
    )
