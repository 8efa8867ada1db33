"""Rate-based backpropagation. A neuron's two passes both follow from its traced step, and run as kernels."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn.conversion.spiking import RateMaxPool
from snn.errors import InputError
from snn.layers.batch_norms import BNTT, BatchNorm, TdBN
from snn.layers.encoders import LatencyEncoder
from snn.layers.norms import Norm, StatisticsNorm
from snn.layers.over_time import Dropout
from snn.layers.padding import mean_over_steps
from snn.layers.passes import asking, this_pass
from snn.layers.state import Carry, State, has_state, join, split
from snn.learning.base import Learner, LearningRule, check_streams, refusal
from snn.models import Network
from snn.models.container import Container
from snn.neurons.base import Activation
from snn.neurons.step import StepNeuron
from snn.ops import reference
from snn.ops.codegen.program import parse, with_sensitivities
from snn.ops.codegen.tracing import Traced, as_step, trace_function
from snn.ops.reference import Affine, Step, Table, Variables, fold_statistics
from snn.ops.rows import Plan
from snn.ops.scan import scan_stacked
from snn.private import TorchBatchNorm, TorchDropout, tree_leaves
from snn.registry import register
from snn.surrogate import working_dtype

_WINDOW = 4  # steps at once in the first pass: a kernel reads and writes a neuron's sums once for all of them


@register("rule", "rate")
class RateBased(LearningRule):
    """Rate-based backpropagation (Yu et al., 2024): all steps without a graph, then one on the firing rates with it."""

    steps_in_memory = 1
    compiles = False

    def prepare(self, model: Network) -> None:
        check_streams(model)
        check_has_rates(model)

    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        model, state, outputs = learner.model, None, []
        sequence = model._encoded(inputs)
        window = _WINDOW if learner.lengths is None else 1  # A sample's sums must stop at its last step.
        for start in range(0, len(sequence), window):
            accumulate = partial(_sum_spikes, last=start + window >= len(sequence))
            with torch.no_grad(), asking(run_neuron=accumulate, run_norm=_sum_statistics):
                steps, state = learner.scan(sequence[start : start + window], state, last=False)
            outputs.append(steps)
        _check_carried(model, state)
        mean_input = sequence[:1] if sequence.stride(0) == 0 else mean_over_steps(sequence, learner.lengths)[None]
        with learner.unlogged(), asking(run_neuron=_give_rates, run_norm=_give_means) as lasting:
            mean = lasting(learner.scan(mean_input, state)[0])
        del state  # Backward can then free each layer's sums.
        # The loss sees the true steps, and all their gradients go to the mean.
        steps = torch.cat(outputs) + (mean - mean.detach())
        learner.backward(learner.loss(steps, targets, 0))
        return steps


def check_has_rates(model: Network) -> None:
    """Refuse a model for whose steps one step on their means cannot stand."""
    if model.targets.each_step:
        raise InputError("it learns from means over time, but each step has a target. Give rule=truncated or sltt.")
    for name, layer in model.named_modules():
        if obstacle := _obstacle(layer):
            raise refusal(name, layer, *obstacle)


def _obstacle(layer: nn.Module) -> tuple[str, str] | None:
    """Why one step on the means cannot stand for ``layer``'s steps, and the cure."""
    if isinstance(layer, Norm):
        return None if type(layer) in (Norm, BNTT, TdBN, BatchNorm) else ("has no form for rates", "norm=bntt or tdbn")
    if isinstance(layer, TorchBatchNorm):
        return "would take the rates for one more batch", "snn.BatchNorm in its place"
    if isinstance(layer, TorchDropout) and layer.p:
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
    leaves = tree_leaves(state, is_leaf=lambda node: isinstance(node, Sums))
    carried = sum(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in leaves)
    if carried and carried > sum(isinstance(layer, RateMaxPool) for layer in model.modules()):
        raise InputError(
            "rule=rate cannot train this model: a scan method of its own carries values from step to step that no "
            "firing rate stands for. Give rule=truncated or sltt, or rule=bptt."
        )


@dataclass
class _Stream:
    """A layer's state. It changes in place, so that the old one goes as soon as the layer has the new one."""

    traced: Traced
    """The step with its sensitivities."""
    learning: tuple[str, ...]
    """The values that it has sensitivities for."""
    variables: Tensor | None
    steps: int = 0
    lengths: Tensor | None = None
    """In a padded batch, the steps in each sample's sums, along the axis of the samples."""


def _sum_spikes(layer: StepNeuron, x: Tensor, carry: Carry, plan: Plan, last: bool) -> Tensor:
    """The spikes. The state also sums them, and their derivatives by the input current and by each learnt value.

    After the ``last`` steps it holds only those sums.
    """
    own, of_norm = parts = split(carry, 2)
    assert own is not None
    x, affine = layer._normalize(x, plan.backend, of_norm)
    stream = own.state = own.state or _begin(layer, x)
    tables, count = _tables(layer, stream.traced, x, stream.steps), len(parse(stream.traced.program).next_state)
    plan, step = plan._replace(traced=stream.traced), as_step(stream.traced)
    final = 2 + len(stream.learning) if last else count
    spikes, variables = run_step(plan, step, x, stream.variables, count, tables, affine, final)
    if (valid := this_pass().valid_steps) is not None:
        valid = valid.view(-1, *(1,) * (x.dim() - 2))
        if stream.steps:  # Every sample has a first step.
            assert variables is not None
            assert stream.variables is not None
            variables = variables.where(valid, stream.variables[:final])
        stream.lengths = valid.long() if stream.lengths is None else stream.lengths + valid
    stream.variables, stream.steps = variables, stream.steps + len(x)
    join(carry, parts)
    return spikes


def _give_rates(layer: StepNeuron, x: Tensor, carry: Carry, plan: Plan) -> Tensor:
    """One step whose output is the firing rate, and whose derivatives are the means of the steps'."""
    own, of_norm = split(carry, 2)
    assert own is not None
    stream, (x, affine) = own.state, layer._normalize(x, plan.backend, of_norm)
    means = mean_tables(layer, stream.traced, x, stream.steps)
    tables = {name: means[name] for name in stream.learning}
    axes, sums = tuple((name, table.axes) for name, table in tables.items()), stream.variables
    if stream.lengths is not None:
        sums = sums * stream.steps / stream.lengths
    plan, step = plan._replace(traced=_traced(axes, stream.steps, sums.dtype)), partial(_rate, stream.steps)
    return run_step(plan, step, x, sums, len(sums), tables, affine, final=0)[0]


def _begin(layer: StepNeuron, x: Tensor) -> _Stream:
    with torch.enable_grad():
        traced = layer._trace_for(x)
        if traced.obstacle:
            raise InputError(f"rule=rate takes its derivatives from the traced step, but {traced.obstacle}.")
        tables, grads = _tables(layer, traced, x, 0), parse(traced.program).grad_values
    learning = {n: name for n, name in enumerate(traced.values) if grads[n] and tables[name].tensor.requires_grad}
    traced = traced._replace(program=with_sensitivities(traced.program, tuple(learning)))
    variables = None
    if type(layer).initial_state is not StepNeuron.initial_state:
        first = layer._first_state(x, None, 0)
        zero, sources = torch.zeros_like(x[0], dtype=working_dtype(x)), 1 + len(learning)
        variables = torch.stack([*[zero] * (1 + sources), *first, *[zero] * (sources * len(first))])
    return _Stream(traced, tuple(learning.values()), variables)


def _tables(layer: StepNeuron, traced: Traced, x: Tensor, start: int) -> dict[str, Table]:
    declared = {name: layer._table(name, axes, x, start) for name, axes in layer._axes().items()}
    return declared | layer._other_tables(Plan(traced=traced), x)


def mean_tables(layer: StepNeuron, traced: Traced, x: Tensor, steps: int) -> dict[str, Table]:
    """The layer's values, as their means over so many ``steps``."""
    tables = _tables(layer, traced, x.expand(steps, *x.shape[1:]), 0)
    return {name: Table(t.tensor.mean(0), t.axes[1:]) if "T" in t.axes else t for name, t in tables.items()}


def _rate(steps: int, x: Tensor, sums: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
    total, *slopes = (variable.detach() for variable in sums)
    for source, slope in zip([x, *values.values()], slopes, strict=True):
        total = total + slope * (source - source.detach())
    return total / steps, x, sums


@lru_cache(256)
def _traced(axes: tuple[tuple[str, str], ...], steps: int, dtype: torch.dtype) -> Traced:
    return trace_function(partial(_rate, steps), "rule=rate", dict(axes), dtype, variables=2 + len(axes))


def run_step(
    plan: Plan,
    step: Step,
    x: Tensor,
    state: Tensor | None,
    count: int,
    tables: dict[str, Table],
    affine: Affine | None,
    final: int,
) -> tuple[Tensor, Tensor | None]:
    """On either back end, with a state of ``count`` variables, of which it returns the first ``final``."""
    if plan.backend != "reference":
        return scan_stacked(plan, step, x, state, tables, count, final, affine)
    currents = x.to(working_dtype(x)) if affine is None else reference.normalize(x, *affine)
    first = (torch.zeros_like(currents[0]),) * count if state is None else state.unbind()
    outputs, _, last = reference.scan(step, currents, first, tables)
    return torch.stack(outputs), torch.stack(last[:final]) if final else None


class Sums(NamedTuple):
    steps: int = 0
    mean: Tensor | float = 0
    var: Tensor | float = 0
    """With the norm's ``eps``."""
    weight: Tensor | float = 0
    """A step counts by its share of samples that have not ended."""


def _sum_statistics(norm: StatisticsNorm, x: Tensor, backend: str, carry: Carry) -> tuple[Tensor, Affine]:
    """Normalise each step by its own statistics, and add those up."""
    sums = carry.state or Sums()
    steps = norm._steps(x, sums.steps)
    x, mean, inverse = norm._standardize(x, steps, backend, apart=True)
    added: list[Any] = [mean.sum(0), inverse.pow(-2).sum(0), len(x)]
    if (valid := norm.valid_steps) is not None:
        added = [value * valid.mean(dtype=mean.dtype) for value in added]
    carry.state = Sums(sums.steps + len(x), *(old + new for old, new in zip(sums[1:], added, strict=True)))
    return x, norm._folded(steps, mean, inverse)


def _give_means(norm: StatisticsNorm, x: Tensor, backend: str, carry: Carry) -> tuple[Tensor, Affine]:
    """The statistics have the values of the steps' means, and the gradients of those of ``x``, the mean input."""
    steps, means, variances, weight = carry.state
    x, mean, inverse = norm._standardize(x, slice(0, 1), backend, apart=True, tracks=False)
    var = inverse.pow(-2)
    mean, var = means / weight + (mean - mean.detach()), variances / weight + (var - var.detach())
    return x, folded_mean(norm, steps, mean, var.rsqrt())


def folded_mean(norm: StatisticsNorm, steps: int, mean: Tensor, inverse: Tensor) -> Affine:
    """The scale and the shift of one step that stands for so many ``steps``."""
    values = [value if value.dim() == 1 else value[:steps].mean(0) for value in norm._weight_and_bias()]
    return fold_statistics(values, mean, inverse)
