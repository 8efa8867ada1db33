"""A function that ``exec`` made may belong to no module."""

import pytest
import torch
from torch import nn

import snn

SOURCE = """
def step(self, x, state, threshold, leak):
    charge = state[0] + 2 * x
    spikes = self.fire(charge, threshold)
    return spikes, charge, (charge - spikes,)

def forward(self, x):
    return 2 * x
"""


@pytest.fixture
def made():
    exec(SOURCE, names := {})
    assert names["step"].__module__ is None
    return names


def test_such_a_step_is_fused(made, monkeypatch):
    monkeypatch.setattr(snn.LIF, "step", made["step"])
    layer, x = snn.LIF(threshold=1.0), torch.full((4, 1, 1), 0.2)
    assert layer.backend_for(x) == "cpu"
    assert layer(x).flatten().tolist() == [0, 0, 1, 0]


def test_such_a_module_is_a_norm(made):
    twice = type("Twice", (nn.Module,), {"forward": made["forward"]})
    layer = snn.LIF(threshold=1.0, leak=0.0, norm=twice())
    assert layer(torch.tensor([[[0.4, 0.6]]])).tolist() == [[[0, 1]]]


def test_such_a_module_streams_when_compiled(made):
    twice = type("Twice", (nn.Module,), {"forward": made["forward"], "scan": lambda self, x, state: (2 * x, 5)})
    y, state = snn.scan(torch.compile(twice(), backend="eager"), torch.ones(1, 1))
    assert (y.item(), state) == (2, 5)
