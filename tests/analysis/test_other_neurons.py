"""One network of 6 → 5 → 4 → 3, written in many ways, against its simulation in plain PyTorch."""

import csv
import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import snn
from snn.analysis import measure_activity, measure_cost
from snn.cli import main
from snn.errors import InputError
from snn.models import Network

T, THRESHOLD = 4, 0.3


class Assigned(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        spikes = torch.zeros_like(v)
        spikes[v > 0] = 1.0
        return spikes


def straight_through(v):
    soft = v.sigmoid()
    return ((v > 0).float() - soft).detach() + soft


FIRE = {
    "comparison": lambda v: (v > 0).float(),
    "function": Assigned.apply,
    "straight through": straight_through,
    "plus nothing": lambda v: (v > 0) + ((soft := v.sigmoid()) - soft.detach()),
    "sign": lambda v: (v.sign() + 1) / 2,
    "where": lambda v: torch.where(v <= 0, 0.0, 1.0),
    "rounding": lambda v: v.ceil().clamp(0, 1),
}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.fc1, self.fc2, self.fc3 = nn.Linear(6, 5), nn.Linear(5, 4), nn.Linear(4, 3)


class Loop(Layers):
    """It takes images, and makes its own steps."""

    def __init__(self, fire=FIRE["comparison"], hoists=False):
        super().__init__()
        self.fire, self.hoists = fire, hoists

    def forward(self, x):
        membranes, total, self.spikes, current = [0, 0], 0, ([], []), self.fc1(x) if self.hoists else None
        for _ in range(T):
            y = x
            for n, fc in enumerate((self.fc1, self.fc2)):
                membranes[n] = 0.5 * membranes[n] + (current if self.hoists and not n else fc(y))
                y = self.fire(membranes[n] - THRESHOLD)
                membranes[n] = membranes[n] * (1 - y)
                self.spikes[n].append(y)
            total = total + self.fc3(y)
        return total / T


class Own(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        v, spikes = torch.zeros_like(x[0]), []
        for current in x.unbind():
            v = 0.5 * v + current
            spikes.append((v > 0.3).float())
            v = v.masked_fill(v > 0.3, 0.0)
        return torch.stack(spikes)


class Kernel(nn.Module):
    def forward(self, x):
        return torch.from_numpy(Own()(torch.from_numpy(x.numpy())).numpy())


class Sequences(Layers):
    def __init__(self, make):
        super().__init__()
        self.lif1, self.lif2 = make(), make()

    def forward(self, x):
        for neuron in (self.lif1, self.lif2):
            getattr(neuron, "reset", lambda: None)()
        return self.fc3(self.lif2(self.fc2(self.lif1(self.fc1(x)))))


class Steps(Sequences):
    def forward(self, x):
        first, second, outputs = self.lif1.reset_mem(), self.lif2.reset_mem(), []
        for step in x:
            spikes, first = self.lif1(self.fc1(step), first)
            spikes, second = self.lif2(self.fc2(spikes), second)
            outputs.append(self.fc3(spikes))
        return torch.stack(outputs)


def spikingjelly():
    neuron = pytest.importorskip("spikingjelly.activation_based.neuron")
    return Sequences(lambda: neuron.LIFNode(2.0, False, THRESHOLD, step_mode="m"))


def snntorch():
    library = pytest.importorskip("snntorch")
    return Steps(lambda: library.Leaky(0.5, THRESHOLD, reset_mechanism="zero"))


def check(model, names, sizes=(7, 2)):
    x, plain = torch.randn(sum(sizes), 6, generator=torch.Generator().manual_seed(0)), Loop()
    plain(x)
    first, second = map(torch.stack, plain.spikes)
    assert 0 < second.mean() < 1
    batches = [(part, torch.zeros(len(part))) for part in x.split(sizes)]
    cost, activity = measure_cost(model, batches, multiply_accumulate_pj=1), measure_activity(model, batches)
    assert cost.accumulates == pytest.approx((4 * first.sum() + 3 * second.sum()).item() / len(x))
    assert (cost.multiply_accumulates, cost.energy_without_spikes_pj) == (30, 30 + 20 + 12)
    assert (cost.samples, cost.neuron_updates) == (len(x), T * (5 + 4))
    assert list(activity.layers) == names
    for layer, spikes in zip(activity.layers.values(), (first, second), strict=True):
        assert layer.firing_rate_by_step == pytest.approx(spikes.mean((1, 2)).tolist())
        assert layer.raster == [(row.nonzero().flatten() + 1).tolist() for row in spikes[:, 0].T]
    return activity


@pytest.mark.parametrize("fire", FIRE)
def test_a_function_in_a_loop(fire):
    check(Loop(FIRE[fire]), ["fc1.spikes", "fc2.spikes"])


@pytest.mark.parametrize("sizes", [(7, 6), (5, 4, 1)])
def test_a_current_that_is_computed_before_the_loop_and_batches_as_large_as_other_axes(sizes):
    assert check(Loop(hoists=True), ["fc1.spikes", "fc2.spikes"], sizes).figure()
    check(Network({"body": Sequences(Own)}, (6,), T), ["body.lif1", "body.lif2"], sizes)


@pytest.mark.parametrize(
    "make",
    [
        spikingjelly,
        snntorch,
        lambda: Sequences(Kernel),
        lambda: Sequences(lambda: snn.Activation(Own())),  # as neuron._target_ wraps it
    ],
)
def test_a_module(make):
    check(Network({"body": make()}, (6,), T), ["body.lif1", "body.lif2"])


def test_spikes_from_a_function_that_shows_no_calls_are_synops_too():
    batches = [(torch.randn(7, 6), torch.zeros(7))]
    hidden, plain = Loop(lambda v: torch.from_numpy(v.numpy() > 0).float()), Loop()
    assert measure_cost(hidden, batches).energy_pj == pytest.approx(measure_cost(plain, batches).energy_pj)


def test_one_module_for_both_layers():
    neuron = Own()
    check(Network({"body": Sequences(lambda: neuron)}, (6,), T), ["body.lif1", "body.lif1#2"])


def test_a_neuron_that_fires_before_it_takes_its_first_input():
    class Late(Layers):
        def forward(self, x):
            v, self.spikes = torch.zeros(x.shape[1], 5), []
            for current in self.fc1(x):
                self.spikes.append(Assigned.apply(v - THRESHOLD))
                v = (v + current) * (1 - self.spikes[-1])
            return self.fc2(torch.stack(self.spikes))

    model = Late()
    (layer,) = measure_activity(model, [(torch.randn(T, 7, 6), torch.zeros(7))]).layers.values()
    assert layer.firing_rate_by_step == pytest.approx([spikes.mean().item() for spikes in model.spikes])


def test_spikingjellys_parallel_neuron():
    neuron = pytest.importorskip("spikingjelly.activation_based.neuron")
    model, x = Sequences(lambda: neuron.PSN(T)), 9 * torch.randn(7, 6)
    rate = model.lif1(model.fc1(x.expand(T, 7, 6))).mean().item()
    model, batches = Network({"body": model}, (6,), T), [(x, torch.zeros(7))]
    assert measure_activity(model, batches).layers["body.lif1"].firing_rate == pytest.approx(rate)
    cost = measure_cost(model, batches, multiply_accumulate_pj=1)
    assert (cost.multiply_accumulates, cost.energy_without_spikes_pj) == (30 + T * T * (5 + 4), 30 + 20 + 12)


def test_a_trace_of_spikes_is_real_values_and_a_readout_of_their_mean_runs_once():
    class Traced(Layers):
        def forward(self, x):
            spikes, trace = Own()(self.fc1(x)), 0
            for step in spikes:
                self.fc2(trace := 0.5 * trace + step)
            return self.fc3(spikes.mean(0)[:, :4])[None]

    cost = measure_cost(Network({"body": Traced()}, (6,), T), [(torch.randn(7, 6), torch.zeros(7))], accumulate_pj=1)
    assert [layer["multiply_accumulates"] for layer in cost.layers.values()] == [30, T * 20, 0]
    assert cost.energy_without_spikes_pj == pytest.approx(4.6 * (30 + 20 + 12))


def test_quantised_activations_are_no_spikes():
    model, batches = Loop(lambda v: (v.clamp(0, 1) * 255).round() / 255), [(torch.randn(7, 6), torch.zeros(7))]
    assert measure_cost(model, batches).accumulates == 0
    with pytest.raises(InputError, match="No layer of the model gives spikes"):
        measure_activity(model, batches)


class Net(nn.Module):
    def __init__(self, width, spiking=True):
        super().__init__()
        self.fc1, self.fc2, self.spiking = nn.Linear(784, 6), nn.Linear(6, 10), spiking

    def forward(self, x):
        fire = straight_through if self.spiking else F.relu
        return torch.stack([self.fc2(fire(self.fc1(step.flatten(1)))) for step in x])


@pytest.mark.parametrize("spiking", [True, False])
def test_a_run_and_all_that_shows_it(train, spiking, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    keys = (f"+model._target_={__name__}.Net", f"+model.spiking={spiking}", "trainer.epochs=1", "timesteps=2")
    results = train(*keys, *["data.val_fraction=0"] * spiking)
    main(["eval", "run", "--trust", "--json", "scores.json"])
    rate, events = results["firing_rate"], EventAccumulator("run").Reload().Tags()
    assert json.loads(Path("scores.json").read_text())["firing_rate"] == rate
    assert results["energy_without_spikes_pj"] == pytest.approx(4.6 * (784 * 6 + 60))
    (row,) = csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    if spiking:
        assert results["firing_rates"] == {"body.fc1.spikes": rate}
        assert results["accumulates"] == pytest.approx(rate * 2 * 6 * 10)
        assert 0 < float(row["firing_rate/body.fc1.spikes"]) < 1
        assert {"firing_rate/body.fc1.spikes", "final/firing_rate"} <= set(events["scalars"])
        assert events["images"] == ["raster/body.fc1.spikes"]
    else:
        assert (rate, results["energy_pj"]) == (None, results["energy_without_spikes_pj"])
        assert not [tag for tag in (*row, *events["scalars"]) if "firing_rate" in tag]
    assert ("firing rate" in capsys.readouterr().out) == spiking


def test_a_rate_penalty_is_refused_where_it_has_no_spikes_to_act_on(train, refusal, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert "loss.rate_penalty needs" in refusal(train, f"+model._target_={__name__}.Net", "loss.rate_penalty=1")
