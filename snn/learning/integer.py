"""Integer pre-training: most epochs at one step, on the spike counts of constant currents, and the last by BPTT."""

from functools import lru_cache, partial

import torch
from torch import Tensor

from snn.activations import clip_floor_shift
from snn.errors import InputError, check_range
from snn.layers.norms import StatisticsNorm
from snn.layers.passes import asking
from snn.layers.state import Carry
from snn.learning.base import BPTT, Learner, check_streams, refusal
from snn.learning.rate import check_has_rates, folded_mean, mean_tables, run_step
from snn.models import Network
from snn.neurons.base import Activation, neuron_layers
from snn.neurons.lif import PrechargedIF
from snn.ops.codegen.tracing import Traced, trace_function
from snn.ops.reference import Affine, Step, Variables
from snn.ops.rows import Plan
from snn.registry import register
from snn.surrogate import working_dtype


@register("rule", "integer")
class IntegerPretraining(BPTT):
    """For a ``share`` of the epochs, one step stands for all: each neuron gives its rate under a constant current."""

    compiles = open_ended = False

    def __init__(self, share: float = 0.9) -> None:
        check_range("share", share, 0, 1)
        self._share = share

    def prepare(self, model: Network) -> None:
        if model.sequence:
            raise InputError("it takes each input for constant, but the data has sequences. Give rule=bptt.")
        check_streams(model)  # Otherwise a layer may mix the steps, or count on their number.
        check_has_rates(model)
        self._steps = model.timesteps
        for name, layer in neuron_layers(model).items():
            if not (type(layer) is PrechargedIF or isinstance(layer, Activation)):
                raise refusal(name, layer, "does not round its input to a count of spikes", "neuron=precharged_if")

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        self.steps_in_one = self._steps if epoch < min(round(self._share * epochs), epochs - 1) else 1

    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        if (steps := self.steps_in_one) == 1:
            return super().__call__(learner, inputs, targets)
        sequence = learner.model._encoded(inputs)
        mean = sequence[:1] if sequence.stride(0) == 0 else sequence.mean(0, keepdim=True)
        with asking(run_neuron=partial(_count, steps), run_norm=partial(_normalize, steps)) as lasting:
            step = lasting(learner.forward(mean))
        learner.backward(learner.loss(step, targets))
        return step


def _count(steps: int, layer: PrechargedIF, x: Tensor, carry: Carry | None, plan: Plan) -> Tensor:
    x, affine = layer._normalize(x, plan.backend, None)
    threshold = mean_tables(layer, plan.traced, x, steps)["threshold"]
    step, traced = _traced(steps, threshold.axes, working_dtype(x))
    return run_step(plan._replace(traced=traced), step, x, None, 1, {"threshold": threshold}, affine, final=0)[0]


def _normalize(steps: int, norm: StatisticsNorm, x: Tensor, backend: str, carry: Carry | None) -> tuple[Tensor, Affine]:
    x, mean, inverse = norm._standardize(x, slice(0, 1), backend)
    if norm.training and norm.momentum != 0 and not norm.pools:  # Validation runs all steps.
        for rows in (norm.running_mean, norm.running_var):
            rows[1:steps] = rows[0]
    return x, folded_mean(norm, steps, mean, inverse)


@lru_cache(256)
def _traced(steps: int, axes: str, dtype: torch.dtype) -> tuple[Step, Traced]:
    def rate(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
        level = x / values["threshold"]
        return clip_floor_shift(level, torch.ones_like(level), steps), x, state

    return rate, trace_function(rate, "rule=integer", {"threshold": axes}, dtype, variables=1)
