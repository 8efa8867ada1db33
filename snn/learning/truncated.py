"""Rules that take a batch in pieces, and backpropagate through a few steps at a time, or through none."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any, get_args

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count, check_range
from snn.layers.introspection import Observer, has_hooks, written_in
from snn.layers.over_time import OverTime
from snn.layers.passes import asking
from snn.layers.rewiring import Rewiring
from snn.layers.synapses import DelayedLinear, PlainSynapse, Synapse, Transposed
from snn.learning.base import Learner, LearningRule, check_streams, refusal
from snn.models import Network
from snn.models.container import Sequential, is_expanded, run_chain
from snn.models.fusions import Flow, behaves_as, is_neuron
from snn.neurons.base import Neuron, backend_in_use, neuron_layers
from snn.neurons.lif import IF
from snn.neurons.recurrent import Recurrent
from snn.neurons.step import StepNeuron
from snn.private import has_gradient_hooks, tree_map_only
from snn.registry import register
from snn.surrogate import working_dtype


@register("rule", "truncated")
class Truncated(LearningRule):
    """Truncated BPTT (Williams and Peng, 1990): a loss for each ``window`` of steps, and no gradient between them."""

    steps_in_memory: int

    def __init__(self, window: int = 2) -> None:
        check_count("window", window)
        self.steps_in_memory = window

    def prepare(self, model: Network) -> None:
        check_streams(model)

    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        return torch.cat(list(self._windows(learner, inputs, targets)))

    def _windows(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Iterator[Tensor]:
        """Each one's outputs, once its gradients are added."""
        sequence, window, state = (model := learner.model)._encoded(inputs), self.steps_in_memory, None
        ours = all(written_in(layer.scan, "snn.") for layer in model.modules() if hasattr(layer, "scan"))
        ours = ours and type(model).forward is Network.forward and not has_hooks(model)
        earlier, kept = _with_gradient_deferred(sequence), list[Any]()
        for start in range(0, total := len(sequence), window):
            last = start + window >= total
            # The state has no part for a shared stem. So the first window decides, though only that may be compiled.
            shares = kept if start else ours and is_expanded(sequence)
            with asking(run_stem=partial(_run_stem, model, kept, last) if shares else None, leaves_state=ours):
                steps, state = learner.scan((sequence if last else earlier)[start : start + window], state, last)
            learner.backward(learner.part_of_loss(steps, targets, start, total))
            state = tree_map_only(Tensor, Tensor.detach, state)
            yield steps.detach()


@register("rule", "sltt")
class SLTT(Truncated):
    """Spatial learning through time (Meng et al., 2023): a loss at each step, and no gradient through time."""

    def __init__(self) -> None:
        super().__init__(window=1)


def _with_gradient_deferred(sequence: Tensor) -> Tensor:
    """The same values, whose gradient waits for that of ``sequence``: an encoder that learns has one backward pass."""
    if not sequence.requires_grad:
        return sequence
    copy = sequence.detach().requires_grad_()
    sequence.register_hook(lambda grad: grad if copy.grad is None else copy.grad.add_(grad))
    return copy


def _run_stem(own: Network, kept: list[Any], last: bool, model: Network, layers: list[Any], flow: Flow) -> list[Any]:
    """A static input passes the synapse before the first neuron once for all windows, and so does its gradient."""
    if model is own and not kept:
        flat = layers
        while type(flat[0]) in (Sequential, nn.Sequential) and len(flat[0]) and not has_hooks(flat[0]):
            flat = [*flat[0], *flat[1:]]
        neuron = flat[count := len(list(takewhile(_is_fixed, flat[:-1])))]
        fused = is_neuron(neuron) and neuron._fuses_norm()  # Only a kernel is sure to leave its input as it is.
        if count and fused and backend_in_use(neuron, flow.x.device) != "reference":
            run_chain(flat[:count], first := Flow(flow.x, flow.any_layout), None, neuron)
            wide = first.x.to(working_dtype(first.x))  # for the sum of the gradients
            kept += (_with_gradient_deferred(wide), wide), first.x.dtype, first.folded, first.rearranged, flat[count:]
    if model is own and kept:
        outputs, dtype, flow.folded, rearranged, layers = kept
        flow.x, flow.rearranged = outputs[last].to(dtype), rearranged or (flow.steps > 0 and not flow.any_layout)
    return layers


def _is_fixed(layer: Any) -> bool:
    """Whether it gives the same at each step, and nobody counts its calls. OTTT takes no trace before a neuron."""
    opens = behaves_as(layer, OverTime) and not layer.recompute
    kinds = (nn.Flatten, nn.Identity, *get_args(PlainSynapse))
    plain = (type(part) in kinds and not has_hooks(part, (Rewiring,)) for part in (layer if opens else [layer]))
    return (opens or type(layer) is nn.Linear) and all(plain) and not any(map(has_gradient_hooks, layer.parameters()))


@register("rule", "ottt")
class OTTT(SLTT):
    """Online training through time (Xiao et al., 2022): SLTT, but a weight's gradient takes the trace
    ``a' = decay · a + s`` for its input ``s``. Biases and the synapses before the first neuron have no trace.

    Args:
        decay: By default the neurons' leak, if they all have the same fixed one.
    """

    compiles = False

    def __init__(self, decay: float | None = None) -> None:
        super().__init__()
        if decay is not None:
            check_range("decay", decay, 0, 1)
        self._decay = decay

    def prepare(self, model: Network) -> None:
        super().prepare(model)
        for name, layer in model.named_modules():
            if isinstance(layer, Recurrent | DelayedLinear):
                raise refusal(name, layer, "keeps no traces for its synapses", "rule=truncated")
        self._decay = _common_leak(model) if self._decay is None else self._decay

    def _windows(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Iterator[Tensor]:
        assert self._decay is not None
        traces, model = _Traces(self._decay), learner.model
        with ExitStack() as hooks:
            for neuron in neuron_layers(model).values():
                hooks.enter_context(neuron.register_forward_hook(Observer(traces.see_spikes)))
            for layer in model.modules():
                if isinstance(layer, Synapse | Transposed):
                    hooks.enter_context(layer.register_forward_hook(Rewiring(traces.take)))
            for steps in super()._windows(learner, inputs, targets):
                traces.end_step()
                yield steps


class _Traces:
    """One for each call of a synapse within a step, since a model may call one twice."""

    def __init__(self, decay: float) -> None:
        self._decay, self._spiked, self._calls = decay, False, 0
        self._traces: dict[int, Tensor] = {}

    def end_step(self) -> None:
        self._spiked, self._calls = False, 0

    def see_spikes(self, *_: object) -> None:
        self._spiked = True

    def take(self, x: Tensor) -> Tensor | None:
        """A synapse's input. Returns the trace, where that differs from it."""
        if not self._spiked:
            return None
        before = self._traces.get(self._calls)
        spikes = x.detach().to(working_dtype(x), copy=before is None)
        trace = self._traces[self._calls] = spikes if before is None else spikes.add(before, alpha=self._decay)
        self._calls += 1
        return None if before is None else trace.to(x.dtype)


def _common_leak(model: Network) -> float:
    leaks = [_fixed_leaks(layer) for layer in neuron_layers(model).values()]
    if all(leaks) and len(values := set().union(*leaks)) == 1:
        return values.pop()
    raise InputError(
        "its traces decay as the membrane potentials do, but these neurons have no one fixed leak. "
        "Give the decay per step, such as rule.decay=0.5."
    )


def _fixed_leaks(layer: Neuron) -> set[float]:
    """Empty if the leak is learnt, or if the step takes it and ignores it, as Izhikevich's does."""
    if not isinstance(layer, StepNeuron) or "leak" not in layer._axes() or layer.leak.requires_grad:
        return set()
    traced = layer._trace_for(layer._sample(layer.threshold.device))
    used = isinstance(layer, IF) or traced.obstacle or "leak" in traced.values
    return set(layer.leak.flatten().tolist()) if used else set()
