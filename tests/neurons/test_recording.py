import pytest
import torch
from torch import nn

import snn


@pytest.fixture
def layers(backend):
    return nn.Sequential(
        snn.OverTime(nn.Linear(4, 6)), snn.LIF(0.8, norm=snn.BNTT(6, 3), backend=backend), snn.Activation(nn.ReLU())
    )


def test_spikes_by_layer_are_differentiable(layers):
    with snn.record(layers) as trace:
        output = layers(torch.randn(3, 9, 4))
    assert (list(trace.spikes), trace.membranes) == (["1", "2"], {})
    assert trace.spikes["2"] is output
    rate = trace.firing_rates()["1"]
    assert rate == output.sum() / (3 * 9 * 6)
    assert torch.autograd.grad(rate, layers[1].threshold)[0] < 0


@pytest.mark.parametrize("streaming", [False, True])
def test_membranes_explain_the_spikes_and_update_no_statistic_twice(layers, streaming):
    x = torch.randn(3, 9, 4)
    with snn.record(layers, membrane=True) as trace:
        snn.scan(layers, x) if streaming else layers(x)
    assert list(trace.membranes) == ["1"]
    assert torch.equal(trace.membranes["1"] > 0.8, trace.spikes["1"].bool())
    torch.testing.assert_close(layers[1].norm.running_mean, 0.1 * layers[0](x).mean(1))


def test_gradients_of_membranes_and_spikes_together():
    x, grads = torch.randn(3, 9, 6, dtype=torch.float64, requires_grad=True), []
    for backend in ("reference", "cpu"):
        lif = snn.LIF(norm=snn.BNTT(6, 3), backend=backend).double()
        with snn.record(lif, membrane=True) as trace:
            loss = lif(x).sum() + trace.membranes[""].sin().sum()
        grads.append(torch.autograd.grad(loss, [x, *lif.parameters()]))
    torch.testing.assert_close(*grads)


def test_recording_ends_with_the_block_also_on_an_error(layers):
    with pytest.raises(ZeroDivisionError), snn.record(layers, membrane=True) as trace:
        _ = 1 / 0
    layers(torch.randn(3, 9, 4))
    assert not trace.spikes
    assert not layers[1]._forward_pre_hooks


def test_the_rate_of_half_precision_spikes_is_exact():
    lif = snn.LIF()
    with snn.record(lif) as trace:
        lif(torch.tensor([[2, 0, 0]], dtype=torch.bfloat16))
    assert trace.firing_rates()[""].item() == pytest.approx(1 / 3, abs=1e-7)
