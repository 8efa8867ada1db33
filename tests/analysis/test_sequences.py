"""The analyses on padded sequences and on labels for each step, worked by hand."""

import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError
from snn.models.spec import Targets

# Each neuron fires where its input is 1, and votes for its class. The padding would make both fire.
X = torch.tensor([[[1.0, 0], [0, 1]], [[0, 1], [9, 9]], [[0, 1], [9, 9]]])
LENGTHS = torch.tensor([3, 1])


def voter(targets):
    readout = nn.Linear(2, 2, bias=False)
    nn.init.eye_(readout.weight)
    model = snn.models.Network({"neuron": snn.LIF(0.5, leak=0), "fc": snn.OverTime(readout)}, (2,), 3)
    model.set_targets(targets)
    return model


def test_activity_cost_and_latency_leave_the_padding_out():
    model, batches = voter(Targets()), [(X, torch.tensor([1, 1]), LENGTHS)]
    activity = snn.analysis.measure_activity(model, batches)
    assert (activity.samples, activity.firing_rate, activity.layers["neuron"].firing_rate_by_step) == (
        2,
        0.5,
        [0.5] * 3,
    )
    cost = snn.analysis.measure_cost(model, batches)
    assert (cost.accumulates, cost.energy_without_spikes_pj) == (2, pytest.approx(4 * 4.6))
    latency = snn.analysis.measure_latency(model, batches, confidences=[1.0])
    assert (latency.accuracy_by_step, latency.mean_steps, latency.exits[0].mean_steps) == ([0.5, 0.5, 1], 2, 2)


def test_errors_and_robustness_count_the_labelled_steps():
    model, batches = voter(Targets(each_step=True)), [(X, torch.tensor([[0, 0], [-100, 1], [1, 1]]), LENGTHS)]
    errors = snn.analysis.measure_errors(model, batches)
    assert (errors.confusion, errors.unit) == ([[1, 1], [0, 1]], "steps")
    robustness = snn.analysis.measure_robustness(model, batches, noise=[], epsilons=[1], drops=[], bits=[8])
    assert (robustness.samples, robustness.accuracy, robustness.fgsm, robustness.weight_bits) == (
        2,
        2 / 3,
        {1: 2 / 3},
        {8: 2 / 3},
    )
    with pytest.raises(InputError, match="no sense for task=per_step"):
        snn.analysis.measure_latency(model, batches)


@pytest.mark.parametrize("samples", [3, 5])  # with 3, the state has as many steps
def test_samples_leave_a_batch_whose_state_begins_with_the_steps(samples):
    model = snn.models.Network({"fc": snn.DelayedLinear(2, 2, 3)}, (2,), 6)
    x = torch.randn(6, samples, 2) * torch.logspace(-1, 2, samples)[:, None]
    logits, steps = snn.analysis.early_exit(model, x, 0.9)
    assert len(steps.unique()) > 1
    whole = model.eval()(x, per_step=True)
    torch.testing.assert_close(logits, torch.stack([whole[:end, row].mean(0) for row, end in enumerate(steps)]))
