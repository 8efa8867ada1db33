"""Counting a model's spikes and synaptic operations through hooks, while it runs for some other purpose."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from snn.analysis.running import is_static
from snn.graph.calls import Follower, Place, Role, follow, name_of, role_of
from snn.layers.encoders import DirectEncoder
from snn.layers.introspection import Observer, written_in
from snn.layers.synapses import Synapse, Transposed, fan_out, synapses
from snn.models.attention import Product
from snn.neurons.base import Neuron, neuron_layers
from snn.neurons.recording import declared_range, kind_of
from snn.private import eagerly, viewed


def sum_rows(spikes: Tensor) -> Tensor:
    """The float32 sum over the first axis. Exact for values up to 32: bfloat16 counts to 256, and float32 to 2**24."""
    if spikes.dim() > 2 and spikes.stride(1) < spikes.stride(-1):  # Channels-last: sum in the order of the memory.
        return _sum_rows(spikes.movedim(1, -1)).movedim(-1, 0)
    return _sum_rows(spikes)


def _sum_rows(spikes: Tensor) -> Tensor:
    # Widening is the slow part, so eight rows are first added in their own type.
    return spikes.unflatten(0, (math.gcd(len(spikes), 8), -1)).sum(0).sum(0, dtype=torch.float32)


def count_spikes(spikes: Tensor) -> Tensor:
    """The sum of the whole numbers ``[T, B, ...]``, as an int64 on the same device."""
    return sum_rows(spikes.flatten(0, 1)).long().sum()


def is_spiking(layer: Neuron) -> bool:
    return kind_of(layer) != "activations"


Omission = tuple[str, str]
"""A module's name, and what it did."""

_Uncounted = nn.MultiheadAttention | nn.Bilinear | nn.RNNBase | nn.RNNCellBase | Transposed
_Closed = Synapse | Product | _Uncounted


class _Watcher(Follower):
    """It notes whatever multiplies, other than a synapse or a ``Product``."""

    def __init__(self, neurons: Iterable[nn.Module], omissions: set[Omission]) -> None:
        super().__init__()
        self.neurons, self.omissions, self.pauses = set(neurons), omissions, list[ExitStack]()
        self.in_neurons = {part for neuron in self.neurons for part in neuron.modules()}

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.places:
            place, role, factors = self.places[-1], role_of(func), [*args, *kwargs.values()][:2]
            if role in Role.SUM_OF_PRODUCTS:
                self.omissions.add((place.name, name_of(func)))
            elif role in Role.MULTIPLY | Role.AND and place.module not in self.in_neurons:  # There it is a reset.
                omission = (place.name, "elementwise product of spikes")
                if omission not in self.omissions and len(factors) == 2 and all(map(_may_be_spikes, factors)):
                    self.omissions.add(omission)
        return func(*args, **kwargs)

    def enter(self, place: Place) -> None:
        super().enter(place)
        self.pauses.append(ExitStack())
        if isinstance(place.module, _Closed):  # While attention sees a mode, it takes a path that rounds otherwise.
            self.pauses[-1].enter_context(self.at_depth(None))
        if isinstance(place.module, _Uncounted):
            self.omissions.add((place.name, type(place.module).__name__))

    def leave(self, output: Any) -> None:
        super().leave(output)
        self.pauses.pop().close()

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        scripted: tuple[str, ...] = ()
        with ExitStack() as hooks:
            for path, module in model.named_modules():
                if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                    if not path.startswith(scripted):
                        self.omissions.add((Place(path, module).name, "TorchScript"))
                        scripted += (f"{path}.",)
                elif isinstance(module, _Closed) or module in self.neurons or _is_users_code(module):
                    hooks.enter_context(follow(path, module, lambda _: self, fuses=True, always_call=True))
            hooks.enter_context(self)
            try:
                yield
            finally:
                while self.places:  # After Ctrl-C, which calls no forward hook.
                    self.leave(None)


def _may_be_spikes(x: object) -> bool:
    """Whole numbers that are neither a constant factor nor weights, which may well start at 1."""
    if not isinstance(x, Tensor) or x.dim() < 2 or x.is_complex() or isinstance(viewed(x), nn.Parameter):
        return False
    return not x.is_floating_point() or torch.equal(x, x.round())


def _is_users_code(module: nn.Module) -> bool:
    """No container fuses such a module, so a hook on it turns nothing off."""
    return not written_in(type(module).forward, "snn.", "torch.nn.")


def by_module(omissions: Iterable[Omission]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name, work in sorted(set(omissions)):
        grouped.setdefault(name, []).append(work)
    return grouped


@dataclass
class _Pass:
    """How far one forward pass has come."""

    repeats: int = 1
    """How many steps show the same input. A network without spikes runs only one of them."""
    direct: bool = False
    """Whether the input is one image, repeated at every step."""
    neuron: Neuron | None = None
    """The latest neuron layer."""
    window: int = 1
    """How many values the latest average pool took for one."""
    pooled: bool = False
    """Whether that pool came after the latest neuron layer."""


@dataclass(frozen=True)
class _Spikes:
    """A synapse's input is a whole number of spikes, divided by ``window``."""

    window: int
    signed: bool

    def by_position(self, x: Tensor) -> Tensor:
        x = x.abs() if self.signed else x
        if self.window in (1, 4):  # Quarters add up without rounding, which saves a pass over x.
            return (sum_rows(x) * self.window).long()
        return sum_rows((x.float() * self.window).round()).long()


@dataclass
class _Tally:
    accumulates: Tensor | int = 0
    multiply_accumulates: float = 0
    dense: float = 0
    fan_outs: dict[torch.Size, tuple[Tensor, int]] = field(default_factory=dict)
    known: bool = False
    spikes: _Spikes | None = None
    """What the input is, once ``known``. ``None`` stands for real values."""


class Operations:
    """The counts so far. They add up over batches and over processes."""

    def __init__(self, names: list[str]) -> None:
        self.samples = 0
        self.omissions: set[Omission] = set()
        self.updates = Counter[Neuron]()
        """By layer, its neurons times its steps and samples."""
        self._tallies = {name: _Tally() for name in names}
        self._pass = _Pass()

    def by_layer(self) -> dict[str, dict[str, int]]:
        """``dense`` is the multiply-accumulates without spikes: of one step for an image, of all for a sequence."""
        return {
            name: {
                "samples": self.samples,
                "accumulates": int(tally.accumulates),
                "multiply_accumulates": round(tally.multiply_accumulates),
                "dense": round(tally.dense),
            }
            for name, tally in self._tallies.items()
        }

    def totals(self) -> Counter[str]:
        totals = sum(map(Counter, self.by_layer().values()), Counter[str]())
        totals["samples"] = self.samples
        return totals

    def _start(self, model: Any, args: tuple[Tensor, ...]) -> None:
        if is_static(model, args[0]):
            direct = isinstance(model.encoder, DirectEncoder) and not hasattr(model, "coding")
            self._pass = _Pass(model.timesteps, direct)
            self.samples += len(args[0])
        else:
            self._pass = _Pass(len(args[0]) if args[0].stride(0) == 0 else 1)  # An expanded image is no sequence.
            self.samples += args[0].shape[1]

    def _see_neuron(self, layer: Neuron, args: tuple[Tensor, ...]) -> None:
        self.updates[layer] += args[0].numel() if args else 0  # The output may be pooled already.
        self._pass.neuron, self._pass.pooled = layer, False

    def _see_pool(self, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(layer, nn.AvgPool2d):
            size = layer.kernel_size
            window = layer.divisor_override or (size**2 if isinstance(size, int) else math.prod(size))
        else:
            window = max(1, args[0].numel() // output.numel())  # An adaptive pool may repeat its input.
        self._pass.window = window * (self._pass.window if self._pass.pooled else 1)
        self._pass.pooled = True

    def _see_synapse(self, tally: _Tally, layer: Synapse, args: tuple[Tensor, ...], output: Tensor) -> None:
        now, x = self._pass, args[0].detach()
        shape = x.shape[1 - layer.weight.dim() :]
        x = x.reshape(-1, *shape)
        if shape not in tally.fan_outs:
            targets = fan_out(layer, shape)
            tally.fan_outs[shape] = targets.to(x.device), int(targets.sum())
        targets, connections = tally.fan_outs[shape]
        dense = connections * len(x)
        binary_steps = len(args[0]) if args[0].dim() > output.dim() else 1  # A binary form puts them on a first axis.
        tally.dense += dense / now.repeats / binary_steps

        if now.neuron is None and now.direct:  # Every step gives the same result, so it is computed once.
            tally.multiply_accumulates += dense / now.repeats
            return
        if now.neuron is not None and not is_spiking(now.neuron):
            tally.multiply_accumulates += dense
            return
        if not tally.known:
            tally.spikes = _as_spikes(x, [now.window] if now.pooled else [1, now.window], now.neuron)
            # The test is slow, and the wiring settles it for good. The data's own values may change with the batch.
            tally.known = now.neuron is not None and bool(x.any())
        if tally.spikes is None:
            tally.multiply_accumulates += dense
        else:
            tally.accumulates = tally.accumulates + (tally.spikes.by_position(x) * targets).sum()

    def _see_product(self, tally: _Tally, layer: Product, args: tuple[Tensor, ...], output: Tensor) -> None:
        now, (x, *others) = self._pass, (factor.detach() for factor in args)
        dense = output.numel() * layer.terms(x)
        tally.dense += dense / now.repeats
        if now.neuron is not None and is_spiking(now.neuron) and torch.equal(x, x.round()):
            # In float64, which autocast leaves alone, and past the hooks.
            met = layer.forward(x.abs().double(), *(layer.cost_of_meeting(other).double() for other in others))
            tally.accumulates = tally.accumulates + met.sum().long()
        else:
            tally.multiply_accumulates += dense


def _as_spikes(x: Tensor, windows: list[int], neuron: Neuron | None) -> _Spikes | None:
    # This batch settles it for all, so one without a negative spike proves nothing.
    bounds = None if neuron is None else declared_range(neuron)
    signed = bounds is None or bounds[0] < 0 or bool(x.amin() < 0)
    rounding = max(torch.finfo(x.dtype).eps, 1e-6)
    for window in windows:
        counts = x.float() * window
        if torch.allclose(counts, counts.round(), rtol=rounding if window > 1 else 0, atol=0):
            return _Spikes(window, signed)
    return None


@contextmanager
def count_operations(model: nn.Module) -> Iterator[Operations]:
    """Count every ``model(inputs)`` inside the ``with`` block. The weights must not change meanwhile."""
    # Attention uses the weights of its out_proj without calling it, so that would show as free.
    unseen = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    names: dict[nn.Module, str] = {layer: name for name, layer in synapses(model).items() if layer not in unseen}
    names |= {module: name for name, module in model.named_modules() if isinstance(module, Product)}
    layers = {names[module]: module for module in model.modules() if module in names}  # from input to output
    operations, neurons = Operations(list(layers)), neuron_layers(model).values()
    watcher = _Watcher(neurons, operations.omissions)
    with ExitStack() as hooks:
        hooks.enter_context(eagerly())  # Compiled code would ignore the hooks.
        hooks.enter_context(model.register_forward_pre_hook(operations._start))
        for neuron in neurons:
            hooks.enter_context(neuron.register_forward_pre_hook(operations._see_neuron))
        for module in model.modules():
            if isinstance(module, nn.AvgPool2d | nn.AdaptiveAvgPool2d):
                hooks.enter_context(module.register_forward_hook(operations._see_pool))
        for name, layer in layers.items():
            see = operations._see_product if isinstance(layer, Product) else operations._see_synapse
            hooks.enter_context(
                layer.register_forward_hook(Observer(watcher.at_depth(None)(see), operations._tallies[name]))
            )
        hooks.enter_context(watcher.watching(model))
        yield operations
