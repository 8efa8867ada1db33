"""Counting a model's spikes and synaptic operations through hooks, while it runs for some other purpose."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from snn.analysis.running import count_samples, is_static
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
        return sum_rows(spikes.movedim(1, -1)).movedim(-1, 0)
    # Widening is the slow part, so eight rows are first added in their own type.
    return spikes.unflatten(0, (math.gcd(len(spikes), 8), -1)).sum(0).sum(0, dtype=torch.float32)


def count_spikes(spikes: Tensor) -> Tensor:
    """The sum of the whole numbers ``[T, B, ...]``, as an int64 on the same device."""
    return sum_rows(spikes.flatten(0, 1)).long().sum()


def is_spiking(layer: Neuron) -> bool:
    return kind_of(layer) != "activations"


_Uncounted = nn.MultiheadAttention | nn.Bilinear | nn.RNNBase | nn.RNNCellBase | Transposed
_Closed = Synapse | Product | _Uncounted


class _Watcher(Follower):
    """It notes whatever multiplies, other than a synapse or a ``Product``."""

    def __init__(self, neurons: Iterable[nn.Module], omissions: set[tuple[str, str]]) -> None:
        super().__init__()
        self.omissions, self.pauses = omissions, list[ExitStack]()
        self.in_neurons = {part for neuron in neurons for part in neuron.modules()}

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

    def unwind(self) -> None:
        while self.places:  # After Ctrl-C, which calls no forward hook.
            self.leave(None)


def _may_be_spikes(x: object) -> bool:
    """Whole numbers that are neither a constant factor nor weights, which may well start at 1."""
    if not isinstance(x, Tensor) or x.dim() < 2 or x.is_complex() or isinstance(viewed(x), nn.Parameter):
        return False
    return not x.is_floating_point() or torch.equal(x, x.round())


def by_module(omissions: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name, work in sorted(set(omissions)):
        grouped.setdefault(name, []).append(work)
    return grouped


_SpikeCounter = Callable[[Tensor], Tensor]


class Operations:
    """The counts so far. They add up over batches and over processes."""

    def __init__(self, names: dict[nn.Module, str]) -> None:
        self.samples = 0
        self.omissions: set[tuple[str, str]] = set()  # A module's name, and what it did.
        self.updates = Counter[Neuron]()
        """By layer, its neurons times its steps and samples."""
        self._names, self._fan_out = names, cache(_fan_out)
        self._tallies: dict[nn.Module, dict[str, Any]] = {layer: defaultdict(int) for layer in names}
        self._counters: dict[nn.Module, _SpikeCounter | None] = {}  # By synapse, once its kind of input is settled.
        self._begin_pass(1, False)

    def by_layer(self) -> dict[str, Counter[str]]:
        """``dense`` is the multiply-accumulates without spikes: of one step for an image, of all for a sequence."""
        return {
            self._names[layer]: Counter({key: round(float(n)) for key, n in tally.items()} | {"samples": self.samples})
            for layer, tally in self._tallies.items()
        }

    def totals(self) -> Counter[str]:
        totals = sum(self.by_layer().values(), Counter[str]())
        totals["samples"] = self.samples
        return totals

    def _begin_pass(self, repeats: int, direct: bool) -> None:
        self._repeats = repeats  # How many steps show the same input. A network without spikes runs only one of them.
        self._direct = direct  # Whether the input is one image, repeated at every step.
        self._neuron: Neuron | None = None  # The latest neuron layer.
        self._window = 1  # How many values the latest average pool took for one.
        self._pooled = False  # Whether that pool came after the latest neuron layer.

    def _see_model(self, model: Any, args: tuple[Tensor, ...]) -> None:
        self.samples += count_samples(model, args[0])
        if is_static(model, args[0]):
            self._begin_pass(model.timesteps, isinstance(model.encoder, DirectEncoder) and not hasattr(model, "coding"))
        else:
            self._begin_pass(len(args[0]) if args[0].stride(0) == 0 else 1, False)  # An expanded image is no sequence.

    def _see_neuron(self, layer: Neuron, args: tuple[Tensor, ...]) -> None:
        self.updates[layer] += args[0].numel() if args else 0  # The output may be pooled already.
        self._neuron, self._pooled = layer, False

    def _see_pool(self, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(layer, nn.AvgPool2d):
            size = layer.kernel_size
            window = layer.divisor_override or (size**2 if isinstance(size, int) else math.prod(size))
        else:
            window = max(1, args[0].numel() // output.numel())  # An adaptive pool may repeat its input.
        self._window, self._pooled = window * (self._window if self._pooled else 1), True

    def _see_synapse(self, layer: Synapse, args: tuple[Tensor, ...], output: Tensor) -> None:
        tally, neuron, x = self._tallies[layer], self._neuron, args[0].detach()
        x = x.reshape(-1, *x.shape[1 - layer.weight.dim() :])
        targets, connections = self._fan_out(layer, x.shape[1:], x.device)
        dense = connections * len(x)
        binary_steps = len(args[0]) if args[0].dim() > output.dim() else 1  # A binary form puts them on a first axis.
        tally["dense"] += dense / self._repeats / binary_steps

        if neuron is None and self._direct:  # Every step gives the same result, so it is computed once.
            tally["multiply_accumulates"] += dense / self._repeats
        elif (neuron is None or is_spiking(neuron)) and (counter := self._counter(layer, x)):
            tally["accumulates"] += (counter(x) * targets).sum()
        else:
            tally["multiply_accumulates"] += dense

    def _counter(self, layer: Synapse, x: Tensor) -> _SpikeCounter | None:
        """What counts the spikes at each position of this synapse's input. ``None`` if that has real values."""
        if layer in self._counters:
            return self._counters[layer]
        # This batch settles it for all, so one without a negative spike proves nothing.
        bounds = None if self._neuron is None else declared_range(self._neuron)
        signed = bounds is None or bounds[0] < 0 or bool(x.amin() < 0)
        counter, rounding = None, max(torch.finfo(x.dtype).eps, 1e-6)
        for window in [self._window] if self._pooled else [1, self._window]:
            counts = x.float() * window
            if torch.allclose(counts, counts.round(), rtol=rounding if window > 1 else 0, atol=0):
                counter = partial(_by_position, window, signed)
                break
        # The test is slow, and the wiring settles it for good. The data's own values may change with the batch.
        if self._neuron is not None and x.any():
            self._counters[layer] = counter
        return counter

    def _see_product(self, layer: Product, args: tuple[Tensor, ...], output: Tensor) -> None:
        tally, (x, *others) = self._tallies[layer], (factor.detach() for factor in args)
        dense = output.numel() * layer.terms(x)
        tally["dense"] += dense / self._repeats
        if self._neuron is not None and is_spiking(self._neuron) and torch.equal(x, x.round()):
            # In float64, which autocast leaves alone, and past the hooks.
            met = layer.forward(x.abs().double(), *(layer.cost_of_meeting(other).double() for other in others))
            tally["accumulates"] += met.sum().long()
        else:
            tally["multiply_accumulates"] += dense


def _fan_out(layer: Synapse, shape: torch.Size, device: torch.device) -> tuple[Tensor, int]:
    targets = fan_out(layer, shape)
    return targets.to(device), int(targets.sum())


def _by_position(window: int, signed: bool, x: Tensor) -> Tensor:
    """``x`` is a whole number of spikes, divided by ``window``."""
    x = x.abs() if signed else x
    if window in (1, 4):  # Quarters add up without rounding, which saves a pass over x.
        return (sum_rows(x) * window).long()
    return sum_rows((x.float() * window).round()).long()


@contextmanager
def count_operations(model: nn.Module) -> Iterator[Operations]:
    """Count every ``model(inputs)`` inside the ``with`` block. The weights must not change meanwhile."""
    # Attention uses the weights of its out_proj without calling it, so that would show as free.
    unseen = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    names: dict[nn.Module, str] = {layer: name for name, layer in synapses(model).items() if layer not in unseen}
    names |= {module: name for name, module in model.named_modules() if isinstance(module, Product)}
    operations = Operations({module: names[module] for module in model.modules() if module in names})  # in their order
    neurons = set[nn.Module](neuron_layers(model).values())
    watcher, scripted = _Watcher(neurons, operations.omissions), tuple[str, ...]()
    with eagerly(), ExitStack() as hooks:  # Compiled code would ignore the hooks.
        hooks.enter_context(model.register_forward_pre_hook(operations._see_model))
        for path, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                if not path.startswith(scripted):
                    operations.omissions.add((Place(path, module).name, "TorchScript"))
                    scripted += (f"{path}.",)
                continue
            if module in neurons:
                hooks.enter_context(module.register_forward_pre_hook(operations._see_neuron))
            if isinstance(module, nn.AvgPool2d | nn.AdaptiveAvgPool2d):
                hooks.enter_context(module.register_forward_hook(operations._see_pool))
            if module in names:
                see = operations._see_product if isinstance(module, Product) else operations._see_synapse
                hooks.enter_context(module.register_forward_hook(Observer(watcher.at_depth(None)(see))))
            users_code = not written_in(type(module).forward, "snn.", "torch.nn.")  # No container fuses that.
            if isinstance(module, _Closed) or module in neurons or users_code:
                hooks.enter_context(follow(path, module, lambda _: watcher, fuses=True, always_call=True))
        hooks.enter_context(watcher)
        hooks.callback(watcher.unwind)
        yield operations
