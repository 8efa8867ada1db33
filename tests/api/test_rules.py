"""The learning rules on a user's modules, and with a teacher."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError
from snn.learning.truncated import OTTT
from snn.train.step import TrainingStep

ONE_UPDATE = {"optimizer": "sgd", "optimizer__lr": 1, "scheduler": "constant", "trainer__epochs": 1}
ONE_UPDATE |= {"data__batch_size": 64, "data__val_fraction": 0, "backend": "reference"}


def layers(*middle):
    return nn.Sequential(nn.Linear(6, 8), snn.LIF(threshold=0.3, leak=0), *middle, nn.Linear(8, 3))


class Gains(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.ones(6))

    def forward(self, x, timesteps):
        return (self.gains * x).expand(timesteps, *x.shape)


class MyOTTT(OTTT):
    """Its decay is found by ``prepare``."""


def test_equal_steps_train_as_under_bptt_with_a_teacher_mixup_and_an_encoder_that_learns(fit):
    fit("teacher", neuron="relu", **ONE_UPDATE)
    keys = {"teacher": Path("teacher"), "data__mixup": 0.5, "timesteps": 5, **ONE_UPDATE}
    start, weights = snn.models.Network({"body": layers()}, (6,), 5, Gains()), []
    for number, rule in enumerate(["bptt", "truncated", "sltt", MyOTTT, "rate"]):
        weights.append(fit(str(number), model=copy.deepcopy(start), rule=rule, **keys).model.state_dict())
        torch.testing.assert_close(weights[-1], weights[0])
    assert (weights[0]["encoder.gains"] - 1).abs().max() > 1e-3


class Sum(nn.Module):
    def forward(self, x):
        return x.cumsum(0)


class Last(nn.Module):
    def forward(self, x):
        return x[-1]


class Integrating(snn.Stateful):
    def __init__(self):
        super().__init__()
        self.body = layers()

    def scan(self, x, state=None):
        inner, before = state or (None, 0)
        y, inner = snn.scan(self.body, x, inner)
        sums = before + y.cumsum(0)
        return sums, (inner, sums[-1])


class Spiking(nn.Module):
    def __init__(self):
        super().__init__()
        self.neuron = snn.LIF()

    def forward(self, x, timesteps):
        return self.neuron(x.expand(timesteps, *x.shape))


@pytest.mark.parametrize(
    ("rule", "model", "reason"),
    [
        ("sltt", lambda: layers(Sum()), "body.2, a Sum, which has a forward of its own"),
        ("rate", lambda: layers(snn.LIF(norm=Sum())), "body.2.norm, a Sum"),
        ("truncated", lambda: layers().append(Last()), r"returns \[B, K\]"),
        ("sltt", lambda: snn.models.Network({"body": layers()}, (6,), 4, Spiking()), "the encoder, a Spiking"),
        ("rate", Integrating, "no firing rate stands for"),
    ],
)
def test_a_model_that_would_compute_something_else_in_pieces_is_refused(fit, rule, model, reason):
    with pytest.raises(InputError, match=reason):
        fit(model=model(), rule=rule, **ONE_UPDATE)


def test_a_loss_that_names_spikes_has_no_steps_kept_for_rates(fit, monkeypatch):
    def loss(steps, labels, spikes):
        return steps.mean() + spikes["body.1"].mean()

    def unlogged(self):
        kept.append(len(self._kept["spikes"]))
        return original(self)

    kept, original = [], TrainingStep.unlogged
    monkeypatch.setattr(TrainingStep, "unlogged", unlogged)
    fit(model=layers(), rule="rate", loss=loss, **ONE_UPDATE)
    assert kept == [0]
