"""Integer pre-training, against the network's own steps and against a plain quantised network."""

import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import snn
from snn.errors import InputError
from snn.learning.integer import IntegerPretraining
from snn.train import calibration, loop


class Learner:
    def __init__(self, model):
        self.model = model

    def forward(self, inputs):
        return self.model(inputs, per_step=True)

    def loss(self, steps, targets):
        return functional.cross_entropy(steps.mean(0), targets)

    def backward(self, loss):
        loss.backward()


def pretrain(model, x, y):
    (rule := IntegerPretraining()).prepare(model)
    rule.begin_epoch(0, 10)
    return rule(Learner(model), x, y)


@pytest.mark.parametrize("steps", [1, 3, 4, 7])
def test_the_neuron_rounds_a_constant_current(steps):
    x = 2 * torch.randn(200, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(steps))
    counts = snn.PrechargedIF(1.5).double()(x.expand(steps, -1, -1)).sum(0)
    assert torch.equal(counts, (steps * x / 1.5).round().clamp(0, steps))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_one_step_has_the_rates_of_one_layer_and_the_gradients_of_a_quantised_network(backend):
    torch.manual_seed(0)
    neuron = snn.PrechargedIF(1.5, channels=4, norm=snn.BNTT(4, 5), backend=backend)
    conv, readout = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.Linear(36, 3)
    layers = {"conv": snn.OverTime(conv), "neuron": neuron, "fc": snn.OverTime(nn.AvgPool2d(2), nn.Flatten(), readout)}
    model = snn.models.Network(layers, (2, 6, 6), 5).double()
    x, y = torch.randn(8, 2, 6, 6, dtype=torch.float64), torch.arange(8) % 3

    step = pretrain(model, x, y)
    torch.testing.assert_close(step, model(x)[None])

    current = functional.batch_norm(conv(x), None, None, neuron.norm.weight.mean(0), training=True, eps=1e-4)
    rate = (current / neuron.threshold[:, None, None]).clamp(0, 1)
    rate = rate + ((5 * rate).round() / 5 - rate).detach()
    loss = functional.cross_entropy(readout(functional.avg_pool2d(rate, 2).flatten(1)), y)
    parameters = list(model.parameters())
    torch.testing.assert_close([p.grad for p in parameters], list(torch.autograd.grad(loss, parameters)))


@pytest.mark.parametrize(("share", "epochs", "steps"), [(0.5, 4, [1, 1, 4, 4]), (1, 3, [1, 1, 4]), (0.9, 1, [4])])
def test_the_last_epochs_run_all_steps(share, epochs, steps):
    model, rule = snn.models.mlp(1, 2, 3, neuron=snn.PrechargedIF, width=0.1), IntegerPretraining(share)
    x, y, ran = torch.randn(6, 1, 2, 2), torch.arange(6) % 3, []
    rule.prepare(model)
    for epoch in range(epochs):
        rule.begin_epoch(epoch, epochs)
        ran.append(len(rule(Learner(model), x, y)))
    assert ran == steps


@pytest.mark.parametrize("stop", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_stopped_run_ends_as_one_left_alone(train, folder, before_step, stop):
    options = ["rule=integer", "trainer.epochs=2", "data.train_limit=48", "data.batch_size=12", "data.test_limit=8"]
    train(*options, run_dir="alone")
    before_step(stop, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(*options)
    train(*options)
    folder("run").assert_same_as("alone")


def test_a_run_cannot_be_extended_since_its_last_epoch_is_another_kind(train, capsys):
    options = ["rule=integer", "scheduler=constant", "data.train_limit=24", "data.test_limit=8"]
    train(*options, "trainer.epochs=1")
    with pytest.raises(SystemExit):
        train(*options, "trainer.epochs=2")
    assert "cannot be extended" in capsys.readouterr().err


def test_other_neurons_and_sequences_are_refused():
    with pytest.raises(InputError, match="neuron=precharged_if"):
        IntegerPretraining().prepare(snn.models.mlp(1, 2, 3, width=0.1))
    model = snn.models.mlp(1, 2, 3, neuron=snn.PrechargedIF, width=0.1)
    model.sequence = True
    with pytest.raises(InputError, match="sequences"):
        IntegerPretraining().prepare(model)


def test_a_layer_that_may_mix_the_steps_is_refused():
    class Summed(nn.Module):
        def forward(self, x):
            return x.cumsum(0)

    with pytest.raises(InputError, match="forward of its own"):
        IntegerPretraining().prepare(snn.models.Network({"fc": nn.Linear(3, 2), "sum": Summed()}, (3,), 4))


def test_early_stopping_is_refused(train, capsys):
    with pytest.raises(SystemExit):
        train("rule=integer", "trainer.patience=2")
    assert "trainer.patience may skip" in capsys.readouterr().err


def test_each_step_gets_the_running_statistics():
    model, x = snn.models.mlp(1, 2, 3, neuron=snn.PrechargedIF, width=0.1), torch.randn(6, 1, 2, 2) + 3
    pretrain(model, x, torch.arange(6) % 3)
    torch.testing.assert_close(
        model.neuron1.norm.running_mean, 0.1 * model.fc1(x.flatten(1)[None])[0].mean(0).expand(4, -1)
    )


def test_the_memory_and_the_calibration_are_those_of_all_steps(train, monkeypatch):
    joined = []
    monkeypatch.setattr(calibration, "_VALUES", 8000)
    monkeypatch.setattr(loop, "batches_to_join", lambda *args: joined.append(calibration.batches_to_join(*args)) or 1)
    options = ["rule=integer", "trainer.epochs=2", "data.train_limit=48", "data.test_limit=8", "data.batch_size=4"]
    options += ["trainer.measure_memory=true", "timesteps=16", "data=arrays", "data.root=x.npz"]
    np.savez("x.npz", x=np.random.default_rng(0).normal(size=(60, 3)), y=np.arange(60) % 2)
    ours, bptt = (train(*options, f"rule.share={share}", run_dir=str(share))["step_bytes"] for share in (1, 0))
    assert ours == pytest.approx(bptt, rel=0.1)  # It is measured at a first call, which also plans.
    assert len(set(joined)) == 1


def test_without_a_norm_the_spikes_reach_the_last_layer():
    torch.manual_seed(0)
    model = snn.models.vgg9_bntt(image_size=16, width=0.125, neuron=snn.PrechargedIF, norm=None)
    assert model(torch.randn(4, 3, 16, 16)).std(0).min() > 0
