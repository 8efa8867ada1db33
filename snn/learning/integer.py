"""Integer pre-training: most epochs at one step, on the spike counts of constant currents, and the last by BPTT."""

from functools import lru_cache, partial

import torch
from torch import Tensor

from snn.errors import InputError, check_range
from snn.layers.norms import StatisticsNorm
from snn.layers.passes import asking
from snn.layers.state import Carry
from snn.learning.base import BPTT, Learner, refusal
from snn.learning.rate import check_has_rates, folded_mean, mean_tables, run_step
from snn.models import Network
from snn.neurons.base import Activation, neuron_layers
from snn.neurons.lif import IF, LIF
from snn.ops.codegen.tracing import Traced, trace_function
from snn.ops.reference import Affine, Step, Variables
from snn.ops.rows import Plan
from snn.registry import register
from snn.surrogate import working_dtype


@register("rule", "integer")
class IntegerPretraining(BPTT):
    """Args:
    share: The share of the epochs that run at one step. The last epoch never does.
    """

    compiles = open_ended = False

    def __init__(self, share: float = 0.8) -> None:
        check_range("share", share, 0, 1)
        self._share, self._pretrains = share, False

    def prepare(self, model: Network) -> None:
        if model.sequence:
            raise InputError("it takes each input for constant, but the data has sequences. Give rule=bptt.")
        check_has_rates(model)
        for name, layer in neuron_layers(model).items():
            counts = type(layer) in (LIF, IF) and layer.reset != "none" and bool((layer.threshold > 0).all())
            if not (counts or isinstance(layer, Activation)):
                raise refusal(name, layer, "has no known count", "lif or if with a reset and a positive threshold")

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        self._pretrains = epoch < min(round(self._share * epochs), epochs - 1)

    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        if not self._pretrains:
            return super().__call__(learner, inputs, targets)
        sequence = learner.model._encoded(inputs)
        mean = sequence[:1] if sequence.stride(0) == 0 else sequence.mean(0, keepdim=True)
        requests = {"run_neuron": partial(_count, len(sequence)), "run_norm": partial(_normalize, len(sequence))}
        with asking(**requests) as lasting:
            step = lasting(learner.forward(mean))
        learner.backward(learner.loss(step, targets))
        return step


def _count(steps: int, layer: LIF, x: Tensor, carry: Carry | None, plan: Plan) -> Tensor:
    x, affine = layer._normalize(x, plan.backend, None)
    tables = mean_tables(layer, plan.traced, x, steps)
    axes = tuple((name, table.axes) for name, table in tables.items())
    step, traced = _traced(steps, layer.reset, layer.inclusive, axes, working_dtype(x))
    return run_step(plan._replace(traced=traced), step, x, None, 1, tables, affine, final=0)[0]


def _normalize(steps: int, norm: StatisticsNorm, x: Tensor, backend: str, carry: Carry | None) -> tuple[Tensor, Affine]:
    x, mean, inverse = norm._standardize(x, slice(0, 1), backend)
    return x, folded_mean(norm, steps, mean, inverse)


def _rate(
    steps: int, reset: str, inclusive: bool, x: Tensor, state: Variables, values: dict[str, Tensor]
) -> tuple[Tensor, Tensor, Variables]:
    """The firing rate under the constant current ``x``, with a straight-through gradient."""
    level, leak = x / values["threshold"], values["leak"].detach()
    membrane = count = torch.zeros_like(level)
    for _ in range(steps):
        membrane = leak * membrane + level.detach()
        spikes = (membrane >= 1 if inclusive else membrane > 1).to(x.dtype)
        membrane, count = membrane - spikes if reset == "soft" else membrane * (1 - spikes), count + spikes
    # From half a stair below the first spike to half a stair above the last.
    inside = level.where((level >= 0.5 / steps) & (level <= 1 + 0.5 / steps), 0)
    return count / steps + (inside - inside.detach()), x, state


@lru_cache(256)
def _traced(
    steps: int, reset: str, inclusive: bool, axes: tuple[tuple[str, str], ...], dtype: torch.dtype
) -> tuple[Step, Traced]:
    step = partial(_rate, steps, reset, inclusive)
    return step, trace_function(step, "rule=integer", dict(axes), dtype, variables=1)
