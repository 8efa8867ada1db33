"""One firing rate, whatever values a neuron gives."""

import csv
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import snn
from snn.analysis import measure_activity, measure_cost
from snn.analysis.activity import snapshot
from snn.cli import main
from snn.errors import InputError
from snn.models import Network
from tests.own_neurons import Burst, Fixed, Ternary, own

LABELS = torch.zeros(1, dtype=torch.long)


class Inhibitory(snn.LIF):
    def forward(self, x, **options):
        return -super().forward(x, **options)


def hooked():
    lif = snn.LIF(backend="reference")
    lif.register_forward_hook(lambda layer, args, spikes: -2 * spikes)
    return lif


@pytest.mark.parametrize(
    ("neuron", "spikes", "whole"),
    [
        (Ternary, [1, 0, 1, 1], True),
        (Burst, [0, 0, 1, 4], True),
        (lambda: Inhibitory(backend="reference"), [0, 0, 1, 1], True),
        (hooked, [0, 0, 2, 2], True),
        (lambda: Fixed([0.3, 0, -0.3, 2]), [1, 0, 1, 1], False),
        (lambda: snn.Activation(nn.ReLU6()), [0, 0, 1, 1], False),
    ],
    ids=["ternary", "burst", "subclass", "hook", "graded", "relu"],
)
def test_the_trace_the_activity_the_rasters_and_the_cost_count_the_same_spikes(neuron, spikes, whole):
    model = Network({"layer": neuron(), "fc": snn.OverTime(nn.Linear(4, 5))}, (4,), timesteps=1)
    x, rate = torch.tensor([[-2.0, 0.0, 2.0, 9.0]]), sum(spikes) / 4
    with snn.record(model) as trace:
        model(x)
    assert trace.firing_rates()["layer"].item() == rate
    activity = measure_activity(model, [(x, LABELS)])
    layer = activity.layers["layer"]
    assert (activity.firing_rate, layer.firing_rate_by_step) == (rate, [rate])
    assert (layer.silent, layer.saturated) == (spikes.count(0) / 4, 1 - spikes.count(0) / 4)
    assert layer.raster == [[1] * number for number in spikes]
    rasters, histograms = snapshot(model, x)
    assert histograms["neuron_firing_rate/layer"].tolist() == spikes
    assert (
        rasters["raster/layer"].flatten().tolist()
        == (trace.spikes["layer"].sign().flatten() * torch.tensor(spikes)).tolist()
    )
    assert measure_cost(model, [(x, LABELS)]).accumulates == (5 * sum(spikes) if whole else 0)


def gradient_of_the_rate(neuron, x):
    x = x.clone().requires_grad_()
    with snn.record(neuron) as trace:
        neuron(x)
    return torch.autograd.grad(trace.firing_rates()[""], x)[0]


def test_a_penalty_moves_charges_of_either_sign_towards_silence():
    firing_below, silent_below, silent_above, firing_above = gradient_of_the_rate(
        Ternary(), torch.tensor([[[-1.2, -0.8, 0.8, 1.2]]])
    ).flatten()
    assert firing_below == -firing_above < 0
    assert silent_below == silent_above == 0


def test_a_users_binary_neuron_keeps_the_gradient_of_the_plain_mean():
    class Mine(snn.CubaLIF):
        pass

    x = torch.randn(3, 4, 5, requires_grad=True)
    assert torch.equal(gradient_of_the_rate(Mine(), x), torch.autograd.grad(Mine()(x).mean(), x)[0])


def test_activity_refuses_a_nan():
    with pytest.raises(InputError, match="output of lif is not finite"):
        measure_activity(Network({"lif": snn.CubaLIF()}, (1,), 1), [(torch.full((1, 1), torch.nan), LABELS)])


@pytest.mark.parametrize(
    ("outputs", "rate", "always"), [("[-1,1,0,0]", 0.5, False), ("[0,2]", 1, False), ("[4,-2]", 3, True)]
)
def test_a_run_logs_penalises_warns_of_and_reports_that_rate(train, folder, outputs, rate, always):
    options = ("model.width=1", "model.hidden=[4]", "trainer.epochs=1", "optimizer.lr=0", "loss.rate_penalty=100")
    results = train(own("Fixed"), f"+neuron.outputs={outputs}", *options)
    curves, (row,) = folder("run").curves(), folder("run").epochs()
    assert results["firing_rate"] == results["firing_rates"]["neuron1"] == row["firing_rate/neuron1"] == rate
    assert {value for _, value in curves["firing_rate/neuron1"]} == {rate}
    assert 0 < row["train_loss"] - 100 * rate < 10
    # Each warning is the only one: a layer that always fires explains the zero gradient of its threshold.
    (warning,) = results["warnings"]
    assert warning.startswith("neuron1 always fires" if always else "No gradient has reached threshold of neuron1.")


@pytest.mark.parametrize("rate", [1.5, -0.02], ids=["bursts", "an older sum of signed spikes"])
def test_no_firing_rate_marks_a_run_as_damaged(rate, tmp_path, monkeypatch):
    run = Path(__file__).parents[1] / "train" / "format_1"
    (tmp_path / "config.yaml").write_bytes((run / "config.yaml").read_bytes())
    results = json.loads((run / "results.json").read_text()) | {"firing_rate": rate}
    (tmp_path / "results.json").write_text(json.dumps(results))
    monkeypatch.setattr("snn.report.write.draw_figures", lambda *_: {})
    main(["report", str(tmp_path)])
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text("utf-8").splitlines())
    assert row["firing_rate_mean"] == str(rate)
