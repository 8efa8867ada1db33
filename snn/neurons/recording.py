"""Watching the neurons of a model, and the one definition of a spike behind every firing rate.

An output of the whole number ``n`` is ``|n|`` spikes, as the cost of the next layer counts it. Where a layer's outputs
are not all whole, or it does not spike, each output other than 0 is one spike.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from snn.layers.introspection import Observer
from snn.layers.padding import valid_steps
from snn.layers.passes import asking, is_recomputing, watching
from snn.neurons.base import PSN, Activation, Neuron, neuron_layers
from snn.neurons.calls import Calls, module_name
from snn.neurons.competitive import Competitive
from snn.neurons.lif import FusedQCFS
from snn.neurons.recurrent import Recurrent
from snn.neurons.step import StepNeuron
from snn.private import forward_hooks

Kind = Literal["binary", "integer", "spikes", "activations"]


def declared_range(layer: Neuron) -> tuple[int, int] | None:
    """The layer's ``spike_range``, unless other code comes after the step and may give anything."""
    if not all(isinstance(hook, Observer) for hook in forward_hooks(layer)):
        return None
    if isinstance(layer, Recurrent) and type(layer).forward is Recurrent.forward:
        return declared_range(layer.neuron)
    return layer.spike_range if type(layer).forward is StepNeuron.forward or type(layer) in (PSN, Competitive) else None


def kind_of(layer: Neuron) -> Kind:
    """What its outputs are. ``spikes`` may be whole numbers or not."""
    if isinstance(layer, (Activation, FusedQCFS)):
        return "activations"
    bounds = declared_range(layer)
    return "spikes" if bounds is None else "binary" if bounds == (0, 1) else "integer"


def spikes_in(output: Tensor, kind: Kind) -> Tensor:
    """The number of spikes in each value, with the gradient of its magnitude. It reads nothing from the device."""
    if kind == "binary":
        return output
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    values = output.detach()
    sizes = values.abs()
    counts = sizes if kind == "integer" else sizes.sign()
    if kind == "spikes":
        counts = torch.where(sizes.frac().amax() == 0, sizes, counts)
    if not (output.requires_grad and torch.is_grad_enabled()):
        return counts
    # A lower charge takes a silent neuron further from firing, unless its layer has negative spikes too.
    slopes = torch.where(values.amin() < 0, values.sign(), 1)
    return counts + slopes * (output - values)


@dataclass
class Trace:
    """Each neuron layer in the latest pass, by its name. The tensors are ``[T, B, C, ...]`` and differentiable."""

    spikes: dict[str, Tensor] = field(default_factory=dict)
    membranes: dict[str, Tensor] = field(default_factory=dict)
    """The membrane potential that is compared with the threshold, before the reset."""
    _kinds: dict[str, Kind] = field(default_factory=dict, init=False, repr=False, compare=False)

    _lengths: Tensor | None = field(default=None, init=False, repr=False, compare=False)

    def firing_rates(self) -> dict[str, Tensor]:
        """Return each layer's mean number of spikes per neuron, time step and sample.

        An output of -1 counts as one spike, and one of 3 as three. If the model was called with ``lengths``, the
        padding does not count.
        """
        rates = {}
        for name, output in self.spikes.items():
            spikes = spikes_in(output, self._kinds.get(module_name(name), "spikes"))
            if self._lengths is not None:
                spikes = spikes[valid_steps(self._lengths.to(spikes.device), len(spikes))]
            rates[name] = spikes.mean(dtype=torch.promote_types(spikes.dtype, torch.float32))
        return rates


@contextmanager
def record(model: nn.Module, membrane: bool = False) -> Iterator[Trace]:
    """Record the spikes, and optionally the membrane potentials, of every neuron layer inside a ``with`` block.

    Args:
        model: Any module that holds layers of neurons.
        membrane: Whether to record the membrane potentials before the reset too.

    Yields:
        A trace of the latest pass. Its ``spikes`` and ``membranes`` map each layer's name to a tensor
            ``[T, B, C, ...]``, and ``firing_rates()`` maps it to the mean number of spikes per neuron and step. All are
            differentiable, so a loss may use them. A module that is called again is one more layer, ``name#2``.

    Example:
        ```python
        model = snn.models.mlp(20, (), hidden=[16])
        with snn.record(model, membrane=True) as trace:
            model(torch.randn(8, 20))
        spikes = trace.spikes["neuron1"]  # [4, 8, 16]
        potentials = trace.membranes["neuron1"]  # [4, 8, 16]
        print(trace.firing_rates())
        ```
    """
    recorder, layers = _Recorder(Trace()), neuron_layers(model)
    trace = recorder.trace
    with ExitStack() as hooks:
        if not torch.compiler.is_compiling():  # Code that is already compiled would ignore the hooks.
            with suppress(RuntimeError):  # Raised after a graph break, where the compiler does see them.
                hooks.enter_context(torch.compiler.set_stance("force_eager"))
        if layers:
            hooks.enter_context(model.register_forward_pre_hook(recorder.begin, with_kwargs=True))
        for name, layer in layers.items():
            trace._kinds[name] = kind_of(layer)
            hooks.enter_context(recorder.calls.hook(name, layer, recorder.see_spikes))
        if layers:
            hooks.enter_context(model.register_forward_hook(recorder.end))
        if membrane and layers:
            _record_membranes(model, layers, [recorder], hooks)
        yield trace


class _Recorder:
    """The hooks that fill a trace. A layer that a pass runs in pieces gets all of them, once the pass has ended."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.calls = trace, Calls()
        self._pieces: dict[tuple[str, str], list[Tensor]] = {}

    def begin(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.trace._lengths = None if kwargs.get("lengths") is None else torch.as_tensor(kwargs["lengths"])
        self._pieces = {}
        self.calls.begin()

    def see_spikes(self, name: str, module: nn.Module, kwargs: dict[str, Any], spikes: Tensor) -> None:
        self.keep("spikes", name, spikes)

    def keep(self, table: str, name: str, steps: Tensor) -> None:
        if is_recomputing():
            return
        getattr(self.trace, table)[name] = steps
        if self.calls.in_pass:
            self._pieces.setdefault((table, name), []).append(steps)

    def end(self, module: nn.Module, args: Any, outputs: Any) -> None:
        for (table, name), pieces in self._pieces.items():
            getattr(self.trace, table)[name] = torch.cat(pieces) if pieces[1:] else pieces[0]
        self._pieces = {}
        self.calls.end()


def _record_membranes(model: nn.Module, layers: dict[str, Neuron], active: list[_Recorder], block: ExitStack) -> None:
    def keep(name: str, membranes: Tensor) -> None:
        for recorder in active:
            recorder.keep("membranes", recorder.calls.latest(name), membranes)

    def take_along(module: nn.Module, args: Any, outputs: Any) -> None:
        lasting([outputs, active[0].trace.membranes, active[0].trace.spikes])

    lasting = block.enter_context(asking(**watching({layer: partial(keep, name) for name, layer in layers.items()})))
    block.enter_context(model.register_forward_hook(take_along))
    block.callback(active.clear)  # The graph holds ``keep``, which must not hold the graph.
