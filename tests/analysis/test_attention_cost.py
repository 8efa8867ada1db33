"""Attention's products as synaptic operations, against loops over every spike."""

import itertools

import pytest
import torch
from torch import nn

import snn
from snn.analysis import measure_cost

STEPS, SAMPLES, HEADS = 2, 2, 2


def measured(family, channels, neuron=snn.LIF, **options):
    """The cost, and by name the outputs of the first attention's neurons as lists ``[T * B][C][tokens]``."""
    torch.manual_seed(0)
    model, images = family(timesteps=STEPS, neuron=neuron, **options), torch.randn(SAMPLES, 3, 5, 8)
    model.use_reference()
    for norm in (module for module in model.modules() if isinstance(module, snn.BatchNorm)):
        nn.init.uniform_(norm.bias, 0, 1)
    with snn.record(model) as trace:
        model.eval()(images)
    spikes = {
        name.split(".")[2]: output.reshape(STEPS * SAMPLES, output.shape[2], -1).long().tolist()
        for name, output in trace.spikes.items()
        if name.startswith("attention1.")
    }
    assert len(spikes["q"][0]) == channels
    cost = measure_cost(model, [(images, torch.zeros(SAMPLES))])
    assert cost.left_out == {}
    assert cost.accumulates == sum(layer["accumulates"] for layer in cost.layers.values())
    return {name.removeprefix("attention1.branch."): layer for name, layer in cost.layers.items()}, spikes


def assert_counted(layer, accumulates, dense):
    assert accumulates > 0
    assert (layer["accumulates"], layer["multiply_accumulates"]) == (accumulates / SAMPLES, 0)
    assert layer["energy_without_spikes_pj"] == pytest.approx(4.6 * dense)


@pytest.mark.parametrize("neuron", [snn.LIF, snn.ILIF])
def test_self_attention(neuron):
    layers, spikes = measured(snn.models.spikformer, 8, neuron, width=8 / 384, depth=1, heads=HEADS)
    first = second = 0
    for q, k, v in zip(spikes["q"], spikes["k"], spikes["v"], strict=True):
        for head in (range(4), range(4, 8)):
            for i, j in itertools.product(head, head):
                entry = 0
                for token in range(4):
                    for _ in range(k[i][token] if v[j][token] else 0):
                        entry += v[j][token]
                        first += 1
                second += sum(q[i]) if entry else 0
    assert_counted(layers["kv"], first, HEADS * 4 * 4 * 4)
    assert_counted(layers["qkv"], second, HEADS * 4 * 4 * 4)


@pytest.mark.parametrize("neuron", [snn.LIF, snn.ILIF])
def test_token_attention(neuron):
    layers, spikes = measured(snn.models.qkformer, 4, neuron, width=16 / 384, depth=3, heads=HEADS)
    places = list(itertools.product(range(STEPS * SAMPLES), range(4), range(40)))
    assert_counted(layers["sum"], sum(spikes["q"][n][c][t] for n, c, t in places), 4 * 40)
    passed = sum(spikes["k"][n][c][t] * spikes["neuron"][n][c // 2][t] for n, c, t in places)
    assert_counted(layers["mask"], passed, 4 * 40)
    assert layers["out.conv"]["accumulates"] == 4 * passed / SAMPLES


@pytest.mark.parametrize("neuron", [snn.LIF, snn.ILIF])
def test_spike_driven_attention(neuron):
    layers, spikes = measured(snn.models.spike_driven_transformer, 8, neuron, width=8 / 512, depth=1)
    places = list(itertools.product(range(STEPS * SAMPLES), range(8), range(4)))
    assert_counted(layers["kv"], sum(spikes["k"][n][c][t] * spikes["v"][n][c][t] for n, c, t in places), 8 * 4)
    passed = sum(spikes["q"][n][c][t] * spikes["neuron"][n][c][0] for n, c, t in places)
    assert_counted(layers["mask"], passed, 8 * 4)


def test_without_spikes_each_product_is_a_multiply_accumulate():
    def relu(norm):
        return snn.Activation(nn.ReLU(), norm)

    layers, _ = measured(snn.models.spikformer, 8, relu, width=8 / 384, depth=1, heads=HEADS)
    assert (layers["kv"]["accumulates"], layers["kv"]["multiply_accumulates"]) == (0, HEADS * 4 * 4 * 4)


def test_inside_a_users_module_they_are_not_called_left_out():
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = snn.models.spikformer(width=8 / 384, depth=1)

        def forward(self, x):
            return self.body(x)

    cost = measure_cost(Mine(), [(torch.randn(2, 2, 3, 4, 4), torch.zeros(2))])
    assert "body.attention1.branch.qkv" in cost.layers
    assert cost.left_out == {}
