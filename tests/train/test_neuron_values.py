"""A neuron's declared values, its spikes' range and its shared keys, on their way through the commands."""

from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import snn
from snn.cli import main
from snn.optim import optimizers
from snn.report.runs import find_runs
from snn.runs.saved import open_run
from tests.own_neurons import Adapting, Signed, own

ONE = ("trainer.epochs=1", "backend=reference")
FROZEN = (*ONE, "init_from=old", "optimizer.lr=0")
AXES = ("neuron.per_step_threshold=true", "neuron.per_channel=true", "neuron.per_channel_leak=true")


class Spelt(snn.LIF):
    """It lists exactly the keys that ``neuron=lif`` had in the first release."""

    def __init__(
        self, norm, threshold, leak, reset, learn_threshold, learn_leak, min_threshold, detach_reset, relative
    ):
        super().__init__(threshold, leak, norm=norm, inclusive=True)


class Sized(snn.LIF):
    def __init__(self, features: int = 7, **options):
        super().__init__(**options)
        self.features = features


def plain_sgd(model, lr, threshold_lr, weight_decay, decay_norm_scales, momentum, nesterov):
    return torch.optim.SGD(model.parameters(), lr)


def test_declared_values_are_logged_resumed_reported_and_cut(train, folder, refusal):
    keys = (own("Adapting"), *AXES, "optimizer.neuron_lr=0.05", "scheduler=constant", "backend=reference")
    train(*keys, "trainer.epochs=1")
    results = train(*keys, "trainer.epochs=2")
    train(*keys, "trainer.epochs=2", run_dir="whole")
    folder("run").assert_same_as("whole")

    layer, last = snn.load("run", trust=True).neuron2, folder("run").weights()
    assert (layer.gain.shape, layer.offset.shape, layer.threshold.shape) == ((26,), (4, 26), (4, 26))
    assert results["thresholds"]["neuron2"] == layer.threshold.tolist()
    assert results["neuron_parameters"]["gain"]["neuron2"] == layer.gain.clamp(0, 1).tolist()
    for tag, key in (("parameter/offset/neuron2", "neuron2.offset"), ("threshold/neuron2", "neuron2.threshold")):
        assert folder("run").epochs()[-1][tag] == pytest.approx(last[key].mean().item())
        assert folder("run").curves()[tag][-1][1] == pytest.approx(last[key].mean().item())
    (run,) = find_runs([Path("run")])
    assert run.by_depth("threshold")[1] == pytest.approx(layer.threshold.mean().item())
    assert run.by_depth("parameter/offset")[1] == pytest.approx(layer.offset.mean().item())

    fewer = open_run("run", {"timesteps": 2}, trust=True).model.neuron2
    assert torch.equal(fewer.offset, layer.offset[:2])
    assert torch.equal(fewer.threshold, layer.threshold[:2])
    assert torch.equal(fewer.gain, layer.gain)
    assert open_run("run", {"neuron.gain": 0.25}, trust=True).model.neuron2.gain.unique().tolist() == [0.25]
    assert "neuron1.threshold for 4 steps" in refusal(main, ["eval", "run", "--trust", "timesteps=5"])


@pytest.mark.parametrize("first", AXES[:2])
def test_a_threshold_spreads_along_the_right_axis_when_steps_and_channels_are_as_many(train, refusal, first):
    square = "model.hidden=[80]"  # 4 channels at this width
    train(*ONE, square, first, "neuron.leak=0.5", run_dir="old")
    train(*FROZEN, square, *AXES, "timesteps=3")
    old, new = snn.load("old").neuron1, snn.load("run").neuron1
    assert len(old.threshold.unique()) == 4
    assert torch.equal(new.threshold, (old.threshold[:3, None] if first == AXES[0] else old.threshold).expand(3, 4))
    assert new.leak.tolist() == [0.5] * 4
    (other,) = set(AXES[:2]) - {first}
    assert first.removesuffix("true") in refusal(train, *FROZEN, square, other, run_dir="swapped")


@pytest.mark.parametrize("name", ["plif", "rlif"])
def test_the_shared_keys_reach_the_neuron(train, name):
    train(*ONE, f"neuron={name}", *AXES, "neuron.inclusive=true")
    layer = snn.load("run").neuron1
    layer = getattr(layer, "neuron", layer)
    assert (layer.threshold.shape, layer.leak.shape, layer.inclusive) == ((4, 26), (26,), True)


def test_parts_that_predate_the_newer_keys_do_not_get_them(train):
    train(*ONE, f"+neuron._target_={__name__}.Spelt", "optimizer=sgd", f"+optimizer._target_={__name__}.plain_sgd")
    assert snn.load("run", trust=True).neuron1.inclusive
    assert "neuron_lr" not in yaml.safe_load(Path("run/config.yaml").read_text())["optimizer"]


@pytest.mark.parametrize(("keys", "features"), [((), 7), (("+neuron.features=9",), 9)])
def test_features_with_a_default_or_a_key_are_left_alone(train, keys, features):
    train(*ONE, f"+neuron._target_={__name__}.Sized", *keys)
    assert snn.load("run", trust=True).neuron1.features == features


@pytest.mark.parametrize("make", [optimizers.adamw, optimizers.muon, optimizers.sgd])
@pytest.mark.parametrize("rate", [None, 0.02])
def test_declared_values_never_decay_and_can_have_their_own_rate(make, rate):
    model = snn.models.mlp(1, 4, hidden=[5, 5], neuron=[Adapting, snn.PSN])
    groups = make(model, lr=0.1, weight_decay=0.5, neuron_lr=rate).param_groups
    settings = {id(p): (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    assert {key: settings[id(p)] for key, p in model.named_parameters() if "neuron" in key} == {
        "neuron1.threshold": (0.1, 0),
        "neuron1.gain": (rate or 0.1, 0),
        "neuron1.offset": (rate or 0.1, 0),
        "neuron1.norm.weight": (0.1, 0),
        "neuron2.threshold": (0.1, 0),
        "neuron2.weight": (rate or 0.1, 0.5),
        "neuron2.norm.weight": (0.1, 0),
    }


@pytest.mark.parametrize(
    ("make", "currents", "spikes", "saturated"),
    [(snn.ILIF, [[3, 0, 1], [0, 0, 2]], 6, 1 / 3), (Signed, [[-2, 0, 2], [2, 0, 0]], 3, 1 / 3)],
)
def test_rates_and_energy_count_spikes_by_their_size(make, currents, spikes, saturated, backend):
    layers = {"neuron": make(backend=backend), "fc": snn.OverTime(nn.Linear(3, 5))}
    model, batches = snn.models.Network(layers, (3,), 1), [(torch.tensor(currents).float(), torch.zeros(2).long())]
    activity, cost = snn.analysis.measure_activity(model, batches), snn.analysis.measure_cost(model, batches)
    assert (activity.firing_rate, activity.layers["neuron"].saturated) == pytest.approx((spikes / 6, saturated))
    assert (cost.accumulates, cost.multiply_accumulates) == (5 * spikes / 2, 0)
    assert cost.energy_pj == pytest.approx(0.9 * 5 * spikes / 2)


def test_the_rate_penalty_thins_integer_spikes(train):
    keys = (*ONE, "neuron=ilif", "optimizer.lr=0.1")
    rates = [train(*keys, f"loss.rate_penalty={p}", run_dir=f"run{p}")["firing_rate"] for p in (0, 100)]
    assert rates[1] < 0.8 * rates[0]


def test_a_broken_spike_range_is_named(train, refusal):
    assert "Overshooting declares spike_range=(0, 1)" in refusal(train, *ONE, own("Overshooting"), status=1)
    assert "spike_range" not in refusal(train, *ONE, "optimizer.lr=1e38", run_dir="other", status=1)
