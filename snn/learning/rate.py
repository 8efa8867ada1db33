"""Rate-based backpropagation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from snn.conversion.spiking import RateMaxPool
from snn.errors import InputError
from snn.layers.batch_norms import BatchNorm
from snn.layers.dropout import Dropout
from snn.layers.encoders import LatencyEncoder
from snn.layers.norms import BNTT, Norm, StatisticsNorm, TdBN
from snn.layers.state import State, has_state
from snn.learning import rate_neurons, rate_norms
from snn.learning.base import Learner, LearningRule
from snn.learning.refusals import check_streams, refusal
from snn.models import Network
from snn.models.container import Container
from snn.neurons.base import Activation
from snn.neurons.step import StepNeuron
from snn.registry import register

_WINDOW = 4  # steps at once in the first pass: a kernel reads and writes a neuron's sums once for all of them


@register("rule", "rate")
class RateBased(LearningRule):
    """Rate-based backpropagation (Yu et al., 2024): all steps without a graph, then one on the firing rates with it."""

    steps_in_memory = 1
    compiles = False

    def prepare(self, model: Network) -> None:
        check_streams(model)
        if model.targets.each_step:
            raise InputError("it learns from means over time, but each step has a target. Give rule=truncated or sltt.")
        for name, layer in model.named_modules():
            if obstacle := _obstacle(layer):
                raise refusal(name, layer, *obstacle)

    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        model, state, outputs = learner.model, None, []
        sequence = model._encoded(inputs)
        for start in range(0, len(sequence), _WINDOW):
            accumulate = partial(rate_neurons.accumulate, last=start + _WINDOW >= len(sequence))
            with torch.no_grad(), _diverted(model, accumulate, rate_norms.accumulate):
                steps, state = learner.scan(sequence[start : start + _WINDOW], state, last=False)
            outputs.append(steps)
        _check_carried(model, state)
        mean_input = sequence[:1] if sequence.stride(0) == 0 else sequence.mean(0, keepdim=True)
        with learner.unlogged(), _diverted(model, rate_neurons.give_rates, rate_norms.give_means):
            mean = learner.scan(mean_input, state)[0]
        del state  # Backward can then free each layer's sums.
        # The loss sees the true steps, and all their gradients go to the mean.
        steps = torch.cat(outputs) + (mean - mean.detach())
        learner.backward(learner.loss(steps, targets))
        return steps


@contextmanager
def _diverted(model: nn.Module, neuron: Callable[..., Any], norm: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, StepNeuron | StatisticsNorm):
                layer._diversions.append(partial(neuron if isinstance(layer, StepNeuron) else norm, layer))
                stack.callback(layer._diversions.pop)
        yield


def _obstacle(layer: nn.Module) -> tuple[str, str] | None:
    """Why one step on the means cannot stand for ``layer``'s steps, and the cure."""
    if isinstance(layer, Norm):
        return None if type(layer) in (Norm, BNTT, TdBN, BatchNorm) else ("has no form for rates", "norm=bntt or tdbn")
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        return "would take the rates for one more batch", "snn.BatchNorm in its place"
    if isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p:
        return "would drop other units of the rates", "snn.Dropout in its place"
    if isinstance(layer, LatencyEncoder):
        return "codes by timing, so that its rates hold only signs", "encoder=direct or poisson"
    if isinstance(layer, RateMaxPool):  # One more step, of the rates, raises each highest count by its own rate.
        return None
    parts = [part for part in layer.children() if has_state(part)]
    passes_on = isinstance(layer, Container | Activation | Dropout) or (parts and not hasattr(layer, "spike_range"))
    if has_state(layer) and not (passes_on or isinstance(layer, StepNeuron)):
        return "carries values from step to step that no firing rate stands for", "rule=truncated or sltt"
    return None


def _check_carried(model: Network, state: State) -> None:
    """Only the state shows whether a user's ``scan`` carries values of its own, beside those of its layers."""
    leaves = tree_leaves(state, is_leaf=lambda node: isinstance(node, rate_norms.Sums))
    carried = sum(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in leaves)
    if carried and carried > sum(isinstance(layer, RateMaxPool) for layer in model.modules()):
        raise InputError(
            "rule=rate cannot train this model: a scan method of its own carries values from step to step that no "
            "firing rate stands for. Give rule=truncated or sltt, or rule=bptt."
        )
