from functools import partial

import pytest
import torch

import snn
from snn.analysis import measure_activity
from snn.analysis.activity import snapshot
from snn.models import Network

# Three neurons: never, always, and one that fires at every second step of the first sample and never in the others.
CURRENTS = torch.tensor([[0.0, 2.0, 0.6], [0.0, 2.0, 0.0], [0.0, 2.0, 0.0]])
LABELS = torch.zeros(3, dtype=torch.long)


def three_neurons(**options):
    lif = snn.LIF(threshold=1.0, leak=1.0, reset="hard", backend="reference", **options)
    return Network({"lif": lif}, (3,), timesteps=4)


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_the_rate_is_spikes_over_neurons_steps_and_samples_whatever_the_batch_size(batch_size):
    activity = measure_activity(three_neurons(), zip(CURRENTS.split(batch_size), LABELS.split(batch_size), strict=True))
    layer = activity.layers["lif"]
    assert activity.firing_rate == pytest.approx(14 / 36) == layer.firing_rate
    assert layer.firing_rate_by_step == pytest.approx([3 / 9, 4 / 9, 3 / 9, 4 / 9])
    assert (layer.neurons, layer.silent, layer.saturated) == pytest.approx((3, 1 / 3, 1 / 3))
    assert layer.raster == [[], [1, 2, 3, 4], [2, 4]]
    assert layer.membranes[2] == pytest.approx([0.6, 1.2, 0.6, 1.2])
    assert layer.thresholds == [1.0]


def test_thresholds_are_those_in_effect_and_scales_those_of_the_steps_that_ran():
    model = three_neurons(channels=3, norm=snn.BNTT(3, 4))
    model.lif.threshold.data = torch.tensor([-1.0, 0.5, 2.0])
    model.lif.norm.weight.data[1] = torch.tensor([1.0, -2.0, 3.0])
    activity = measure_activity(model, [(CURRENTS.expand(2, 3, 3), LABELS)])
    assert activity.layers["lif"].thresholds == pytest.approx([0.01, 0.5, 2.0])
    assert activity.bntt_scales == {"lif": [1.0, 2.0]}


def test_batches_may_differ_in_length():
    activity = measure_activity(three_neurons(), [(CURRENTS.expand(steps, 3, 3), LABELS) for steps in (1, 2)])
    assert activity.firing_rate == pytest.approx(10 / 27)
    assert activity.layers["lif"].firing_rate_by_step == pytest.approx([6 / 18, 4 / 9])


def test_a_snapshot_has_each_neurons_spikes():
    rasters, histograms = snapshot(three_neurons(channels=3), CURRENTS[:1])
    assert rasters["raster/lif"][:, 0].T.tolist() == [[0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 0, 1]]
    assert histograms["neuron_firing_rate/lif"].tolist() == [0, 1, 0.5]
    assert histograms["membrane/lif"].tolist() == pytest.approx([0, 2, 0.6, 0, 2, 1.2] * 2)
    assert histograms["channel_threshold/lif"].tolist() == [1, 1, 1]


def test_a_snapshot_has_small_weights_whole_and_a_sample_of_large_ones_but_no_neurons_parameter():
    model = snn.models.mlp(1, 28, 3, hidden=[40], neuron=partial(snn.LIF, backend="reference", channels=40))
    parameters = dict(model.named_parameters())
    histograms = snapshot(model, torch.randn(2, 1, 28, 28))[1]
    weights = {tag.removeprefix("weight/"): values for tag, values in histograms.items() if tag.startswith("weight/")}
    assert weights.keys() == parameters.keys() - {"neuron1.threshold"}
    large, small = (key for key in parameters if key.startswith("fc") and key.endswith("weight"))
    assert torch.equal(weights[small], parameters[small].flatten())
    assert len(weights[large]) == 10_000
    assert torch.isin(weights[large], parameters[large]).all()


def test_the_figure_draws_the_measured_spikes_potentials_and_thresholds():
    figure = measure_activity(three_neurons(), [(CURRENTS, LABELS)]).figure()
    raster, membrane, thresholds = figure.axes[2:5]
    assert sorted(raster.lines[0].get_xdata()[::3]) == [1, 2, 2, 3, 4, 4]
    trace, dots = membrane.lines
    assert list(trace.get_ydata()) == pytest.approx([0.6, 1.2, 0.6, 1.2])
    assert list(dots.get_xdata()) == [2, 4]
    assert list(thresholds.lines[0].get_ydata()) == [1]


def test_a_snapshot_does_not_disturb_training():
    torch.manual_seed(0)
    neuron = partial(snn.LIF, backend="reference")
    model = snn.models.mlp(1, 4, 3, hidden=[6], neuron=neuron, encoder=snn.PoissonEncoder())
    images = torch.randn(12, 1, 4, 4)
    generator = torch.get_rng_state()
    assert list(snapshot(model, images)[0]) == ["raster/neuron1"]
    assert torch.equal(torch.get_rng_state(), generator)
    assert model.neuron1.norm.training
    assert not model.neuron1.norm.running_mean.any()


def test_the_result_shows_24_neurons_of_a_layer_and_a_snapshot_64():
    model, x = Network({"lif": snn.LIF(backend="reference")}, (100,), 2), torch.rand(3, 100)
    assert len(measure_activity(model, [(x, LABELS)]).layers["lif"].raster) == 24
    assert snapshot(model, x)[0]["raster/lif"].shape == (2, 3, 64)
