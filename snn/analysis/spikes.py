"""Following spikes through a model while it runs, which finds its layers of neurons, whoever wrote them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from snn.analysis.running import is_static
from snn.analysis.signals import AT_REST, Signal, Signals, Site, is_whole
from snn.graph.calls import Follower, Place, Role, follow, name_of, role_of, tensors_in
from snn.layers.encoders import DeltaEncoder, DirectEncoder, LatencyEncoder, PoissonEncoder
from snn.layers.introspection import Observer, written_in
from snn.layers.synapses import Synapse, Transposed, synapses
from snn.models import Network
from snn.models.attention import Product
from snn.neurons.base import PSN, Activation, Neuron, neuron_layers
from snn.neurons.recording import declared_range, kind_of
from snn.ops.backend import needs_plain_operations
from snn.private import eagerly, function_modes, is_foreign_operator

Weighted = Synapse | Transposed | nn.MultiheadAttention | nn.Bilinear | nn.RNNBase | nn.RNNCellBase | Product
"""Modules that stand for their products."""


def is_users(module: nn.Module) -> bool:
    """Whether its ``forward`` is neither ``snn``'s nor PyTorch's."""
    return isinstance(module, torch.jit.ScriptModule) or not written_in(type(module).forward, "snn.", "torch.nn.")


def may_hide_neurons(model: nn.Module) -> bool:
    """Whether code of a user's runs outside the layers of neurons that ``neuron_layers`` gives."""
    known = {part for layer in neuron_layers(model).values() for part in layer.modules()}
    return any(is_users(module) for module in model.modules() if module not in known)


class Fired(NamedTuple):
    """One pass of a layer that is no ``snn.Neuron``."""

    spikes: Tensor
    """``[T, B, neurons]``, signed. Unless they are kept whole, the last axis holds only the sum of their magnitudes."""
    neurons: int


class SpikeFinder(Follower):
    """After each call of the model, ``found`` has the layers of spiking neurons that are no ``snn.Neuron``.

    Attributes:
        samples_first: Whether the next input is ``[B, ...]``, for a module that makes its own steps.
        batch: The samples of the latest pass.
        steps: Its time steps, as far as the input tells.
        static: Whether they all stand for one input.
        spiked: Whether a neuron or an encoder has given spikes in it.
    """

    def __init__(self, model: nn.Module, keep: bool = False) -> None:
        super().__init__()
        self.model, self.samples_first, self.found = model, False, dict[str, Fired]()
        self.batch, self.steps, self.static, self._spiked = 0, 1, False, False
        self.neurons = set[nn.Module](neuron_layers(model).values())
        self.names: dict[nn.Module, str] = {m: name for name, m in model.named_modules() if isinstance(m, Weighted)}
        self.names.update((layer, name) for name, layer in synapses(model).items())
        self.signals, self._keep = Signals(self._shrink), keep
        self._sources: dict[str, int] = {}  # The synapses, in the order of their first calls.
        self._pauses: list[ExitStack] = []
        self._alone = set[nn.Module]()  # The user's modules that have no weights.
        self._givers: set[str] = set()  # The modules that return spikes which they made themselves.
        self._in_neuron = 0
        encoders = {m for m in model.modules() if isinstance(m, (PoissonEncoder, LatencyEncoder, DeltaEncoder))}
        given = {getattr(m, "coding", m.encoder) for m in model.modules() if isinstance(m, Network)}
        self._encoders = {module for module in encoders | given if type(module) is not DirectEncoder} - self.neurons
        # There is nothing to see inside these. While attention sees a mode, it takes a path that rounds otherwise.
        self._closed = self._encoders | {layer for layer in self.names if not is_users(layer)}
        for layer in self.neurons:
            if all(written_in(type(part), "snn.", "torch.nn.") and type(part) is not PSN for part in layer.modules()):
                self._closed.add(layer)

    @property
    def spiked(self) -> bool:
        return self._spiked or bool(self.signals.used)

    def begin_pass(self, inputs: Tensor) -> None:
        self.signals, self._spiked, self._givers = Signals(self._shrink), False, set()
        self.signals.of[inputs] = Signal()
        for name, weight in (*self.model.named_buffers(), *self.model.named_parameters()):
            self.signals.weights[weight] = name
        if is_static(self.model, inputs) or self.samples_first:
            self.batch, self.static = len(inputs), True
            self.steps = self.model.timesteps if isinstance(self.model, Network) else 1
        else:  # An expanded image is no sequence.
            self.batch, self.steps = inputs.shape[1], len(inputs)
            self.static = inputs.stride(0) == 0 or len(inputs) == 1

    def end_pass(self, inputs: Tensor) -> None:
        calls: dict[tuple[Site, torch.Size], list[Tensor]] = defaultdict(list)
        for _, (site, (spikes, shape)) in sorted(self.signals.used.items()):
            if (site, shape) not in calls and (first := calls.get((site._replace(source=AT_REST), shape))):
                calls[site, shape].append(first.pop(0))
            calls[site, shape].append(spikes)
        calls = {key: parts for key, parts in calls.items() if key[0].source != AT_REST}
        sites, sources, taken = Counter(site.path for site, _ in calls), list(self._sources), Counter[str]()
        alone = {path for path, module in self.model.named_modules() if module in self._alone}
        known = tuple(f"{path}." for path in neuron_layers(self.model))
        self.found = {}
        for (site, shape), parts in calls.items():
            if site.path in alone or (site.path in self._givers and sites[site.path] == 1 and site.path):
                name = site.path or type(self.model).__name__
            elif site.source >= 0:
                name = f"{sources[site.source]}.spikes"
            else:  # A function of the input alone is an encoder.
                continue
            if not f"{site.path}.".startswith(known) and (sequence := self._as_sequence(parts, shape)) is not None:
                taken[name] += 1
                neurons = len(parts) * shape.numel() // sequence.shape[:2].numel()
                self.found[name if taken[name] == 1 else f"{name}#{taken[name]}"] = Fired(sequence, neurons)
        self.signals = Signals(self._shrink)

    def synapse_gave(self, name: str, inputs: Any, output: Any) -> None:
        late = self.signals.real_after(tensors_in(inputs)).late
        signal = Signal(self._sources.setdefault(name, len(self._sources)), late)
        self.signals.of.update(dict.fromkeys(tensors_in(output), signal))

    def see_products(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """A function has multiplied the model's values, and is to go by ``name``."""

    def see_layer(self, layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """One of the ``names`` has run."""

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result, role = func(*args, **kwargs), role_of(func)
        if not self.places or not (tensors := tensors_in(args[:1] if name_of(func) == "setitem" else result)):
            return result
        place, signals = self.places[-1], self.signals
        with self.unseen():
            # A neuron's step may be under trace, which would record whatever looks at its values.
            if role in Role.SUM_OF_PRODUCTS and not (self._in_neuron and needs_plain_operations(tensors[0])):
                factors = tensors_in((args, kwargs))
                weights = [x for x in factors if x in signals.weights and x not in signals.of]
                # A state of zeros depends on no input. A product of weights alone is made once for all samples.
                if any(x in signals.of for x in factors) or (weights and _has_zero_state(factors, weights)):
                    name = self._name_of_product(func, weights)
                    signals.use(factors)
                    self.see_products(name, func, args, kwargs, result)
                    self.synapse_gave(name, factors, result)
                    return result
            if role in Role.MULTIPLY | Role.AND and not self._in_neuron and self._of_two_layers(args):
                self.see_products(f"{place.name}.{name_of(func)}", func, args, kwargs, result)
            if is_foreign_operator(func) and self._has_weights(args) and not is_whole(tensors[0]):
                self.see_products(place.name, func, args, kwargs, result)
            alone = place.module in self._alone
            path = place.path if alone or is_users(place.module) else None
            signals.see(func, args, kwargs, result, path, alone, quiet=self._in_neuron > 0)
        return result

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """What is computed meanwhile is no part of the model, for this or any other follower."""
        with ExitStack() as pauses:
            for mode in function_modes():
                if isinstance(mode, Follower):
                    pauses.enter_context(mode.at_depth(None))
            yield

    def enter(self, place: Place) -> None:
        super().enter(place)
        self._pauses.append(pause := ExitStack())
        module = place.module
        with self.unseen():
            if not (isinstance(module, nn.AvgPool2d) or self._in_neuron or module in self._alone):
                self.signals.use(tensors_in(place.inputs))
        if module in self._closed:
            pause.enter_context(self.at_depth(None))
        if self._is_known(module):
            self._in_neuron += 1
            self._spiked = self._spiked or kind_of(module) != "activations"  # type: ignore[arg-type]

    def leave(self, output: Any) -> None:
        path, module, given = self.places.pop()
        self._pauses.pop().close()
        self._in_neuron -= self._is_known(module)
        if (module in self.names and not is_users(module)) or isinstance(module, nn.AvgPool2d):
            return
        signals = self.signals
        with self.unseen():
            inputs, outputs = tensors_in(given), tensors_in(output)
            source = signals.real_after(inputs).source
            if outputs and (self._is_known(module) or module in self._encoders):
                spiking = not isinstance(module, Neuron) or kind_of(module) != "activations"
                declared = isinstance(module, Neuron) and declared_range(module) is not None
                whole = spiking and (declared or is_whole(outputs[0]))
                signals.of[outputs[0]] = Signal(source, late=True, spikes=whole, sites=frozenset([Site(path, source)]))
                self._spiked = self._spiked or whole
                return
            self._see_hidden(path, module, inputs, outputs)
            if outputs and module not in self._alone and not any(part in self.names for part in module.modules()):
                signals.adopt(outputs[0], path)  # Such as a neuron with a matrix, and a surrogate that is a module.
            signals.use(outputs)
            if any(site.path == path for x in outputs if x in signals.of for site in signals.of[x].sites):
                self._givers.add(path)

    def _see_hidden(self, path: str, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """A kernel or a script shows no calls. It is a layer of neurons if it turns currents into whole numbers."""
        signals = self.signals
        if given := [signals.of[x] for x in inputs if x in signals.of]:
            real = signals.real_after(inputs)
            for number, x in enumerate(outputs):
                if x not in signals.of:
                    if number == 0 and module in self._alone and not given[0].spikes and is_whole(x):
                        signals.begin(x, Site(path, real.source))
                    else:
                        signals.of[x] = real

    def _is_known(self, module: nn.Module) -> bool:
        """Whether it is a neuron layer of ``snn``'s. An ``Activation`` may hold anybody's neurons."""
        return module in self.neurons and not (isinstance(module, Activation) and is_users(module.function))

    def _has_weights(self, args: Any) -> bool:
        """Whether a kernel gets a matrix of the model's, or an object such as holds quantised ones."""
        matrices = (x for x in tensors_in(args) if x.dim() > 1 and x in self.signals.weights)
        return any(isinstance(arg, torch.ScriptObject) for arg in args) or next(matrices, None) is not None

    def _of_two_layers(self, factors: Any) -> bool:
        """Whether both are spikes, and not of one layer, where their product would be a reset or a refractory time."""
        signals = [self.signals.of[x] for x in tensors_in(factors) if x in self.signals.of]
        spikes = len(signals) == 2 and all(signal.spikes and signal.sites for signal in signals)
        return spikes and signals[0].sites != signals[1].sites

    def _name_of_product(self, func: Callable[..., Any], weights: list[Tensor]) -> str:
        place = self.places[-1]
        if place.module in self.names:
            return self.names[place.module]
        if not weights:
            return f"{place.name}.{name_of(func)}"
        key = self.signals.weights[max(weights, key=Tensor.dim)]
        path, _, last = key.rpartition(".")
        return self.names.get(self.model.get_submodule(path), path) if path and last == "weight" else key

    def _shrink(self, spikes: Tensor) -> tuple[Tensor, torch.Size]:
        """Three axes, of which the first two are the given ones: only a whole pass shows which of them is time."""
        rows = spikes.reshape(*spikes.shape[:2], *(1,) * (2 - spikes.dim()), -1)
        if self._keep:
            return rows.clone() if rows.dtype == torch.bool else rows.float().round().short(), spikes.shape
        return rows.float().abs().sum(2, keepdim=True).round(), spikes.shape

    def _as_sequence(self, calls: list[Tensor], shape: torch.Size) -> Tensor | None:
        """``[T, B, ...]``, from a call for each step or one for all. ``None`` where there is no axis of samples."""
        batch, steps, several = self.batch, self.steps, len(calls) > 1
        square = not several and (steps == batch or self.samples_first)  # Whether [B, B, ...] is all the steps.
        if len(shape) > 2 and shape[1] == batch and (shape[0] != batch or square):
            return torch.cat(calls).cpu()
        if len(shape) > 2 and not several and shape[:2] == (batch, steps):
            return calls[0].transpose(0, 1).cpu()
        if len(shape) < 2 or shape[0] % batch:
            return None
        return torch.cat(calls).reshape(len(calls) * shape[0] // batch, batch, -1).cpu()

    def _see_input(self, model: nn.Module, args: Any) -> None:
        self.begin_pass(args[0])

    def _see_output(self, model: nn.Module, args: Any, output: Any) -> None:
        with self.unseen():
            self.signals.use(tensors_in(output))
            self.end_pass(args[0])

    def _see_layer(self, layer: nn.Module, args: Any, *others: Any) -> None:
        """A container that has a faster way to compute a layer calls only this hook, and without keywords."""
        with self.unseen():
            self.signals.use(tensors_in(args))
            self.see_layer(layer, args, others[0] if others[1:] else {}, others[-1])
            if not any(self.signals.of.get(x, Signal()).spikes for x in tensors_in(others[-1])):  # A subclass may fire.
                self.synapse_gave(self.names[layer], args, others[-1])

    def _follow(self, hooks: ExitStack) -> None:
        inside: set[nn.Module] = {part for layer in self.neurons for part in layer.modules()} - self.neurons
        for path, module in self.model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                continue
            own = module in self.neurons or module in self.names or module in self._encoders
            wrapper = module in self.neurons and not self._is_known(module)
            if wrapper or (is_users(module) and not own and module not in inside):
                if wrapper or all(weight.dim() < 2 for weight in module.parameters()):
                    self._alone.add(module)
                    inside |= set(module.modules())  # Such as a surrogate.
            elif not (own or module is self.model or isinstance(module, nn.AvgPool2d)):
                continue
            # Fused, a neuron would get one step of a static input, and a pool would not be called.
            fuses = not isinstance(module, (Neuron, nn.AvgPool2d))
            hooks.enter_context(follow(path, module, lambda _: self, fuses=fuses, always_call=True))
            if module in self.names:
                hooks.enter_context(module.register_forward_hook(Observer(self._see_layer), with_kwargs=True))

    def _unwind(self) -> None:
        while self.places:  # After Ctrl-C, which calls no forward hook.
            self.leave(None)


def _has_zero_state(factors: list[Tensor], weights: list[Tensor]) -> bool:
    return any(x.dim() > 1 and all(x is not weight for weight in weights) and not x.any() for x in factors)


Finder = TypeVar("Finder", bound=SpikeFinder)


@contextmanager
def following(finder: Finder) -> Iterator[Finder]:
    """Follow every ``model(inputs)`` inside the ``with`` block."""
    with eagerly(), ExitStack() as hooks:  # Compiled code would ignore the hooks.
        if not isinstance(finder.model, torch.jit.ScriptModule):
            hooks.enter_context(finder.model.register_forward_pre_hook(finder._see_input))
            finder._follow(hooks)
            hooks.enter_context(finder.model.register_forward_hook(finder._see_output))
        hooks.enter_context(finder)
        hooks.callback(finder._unwind)
        yield finder
