"""Max pools, odd sizes and lines inside the neuron's kernel, against the reference loop and PyTorch's pools."""

import copy
import math
import random

import pytest
import torch
from torch import nn

import snn
from snn.ops.cpu import launch
from snn.ops.images import max_pool
from snn.train.monitor import Readings, watch


class Graded(snn.StepNeuron):
    """Ties at 0 and at 1, and other values of either sign."""

    def step(self, x, state, threshold, leak):
        charge = leak * state[0] + x
        spikes = self.fire(charge, threshold)
        return spikes * (2 * charge - 2).clamp_max(1), charge, (self.discharge(charge, spikes, threshold),)


def laid_out(x, channels_last, axis=2):
    return x.movedim(axis, -1).contiguous().movedim(-1, axis) if channels_last else x.contiguous()


def gradients(outputs, leaves, **options):
    upstream = [torch.arange(y.numel()).sin().view(y.shape).to(y) for y in outputs]
    return torch.autograd.grad(outputs, leaves, upstream, **options)


def twins(kernels, net):
    ours, plain = (copy.deepcopy(net).to(kernels.device, torch.float64) for _ in range(2))
    ours[0].backend = kernels.backend
    plain.use_reference()
    return ours, plain


KINDS = [
    (snn.LIF, nn.MaxPool2d),
    (Graded, nn.MaxPool1d),
    pytest.param(Graded, nn.MaxPool2d, marks=pytest.mark.slow),
    pytest.param(snn.ILIF, nn.MaxPool2d, marks=pytest.mark.slow),
    pytest.param(snn.LIF, nn.AvgPool1d, marks=pytest.mark.slow),
    (snn.LIF, nn.AvgPool2d),
]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("neuron", "pool"), KINDS)
def test_a_pool_in_the_kernel_is_pytorchs(kernels, neuron, pool, seed, monkeypatch):
    draw, axes = random.Random(f"{seed}{pool}"), int(pool.__name__[-2])
    torch.manual_seed(seed)
    channels = draw.choice([2, 3, 37] if kernels.interpreted else [2, 19, 300])
    sizes = [2 * draw.randint(1, 3) + (seed >> axis) % 2 for axis in range(axes)]
    layer = neuron(0.5, norm=snn.BNTT(channels, 3), learn_leak=True)
    ours, plain = twins(kernels, snn.Sequential(layer, snn.OverTime(pool(2))))
    x = laid_out(torch.randn(3, 2, channels, *sizes).double(), True).to(kernels.device).requires_grad_()

    def results(net):
        first, state = net.scan(x[:2])  # The last neurons of an odd side get a gradient through their state alone.
        membrane = state[0][0] if isinstance(state[0][0], torch.Tensor) else state[0][0][0]
        outputs = [first, net.scan(x[2:], state)[0], membrane, net(x)]
        return outputs, gradients(outputs, [x, *net.parameters()])

    expected = results(plain)
    monkeypatch.setattr(pool, "forward", None)
    torch.testing.assert_close(results(ours), expected, rtol=1e-10, atol=1e-10)


def test_a_max_pool_in_the_kernel_passes_a_nan_on_and_can_be_differentiated_twice(kernels):
    layer = snn.LIF(0.5, norm=snn.BNTT(3, 3), learn_leak=True, surrogate=snn.surrogate.Triangle())
    nets = twins(kernels, snn.Sequential(layer, snn.OverTime(nn.MaxPool2d(2))))
    x = laid_out(torch.randn(3, 2, 3, 5, 4).double(), True).to(kernels.device).requires_grad_()
    second = [torch.autograd.grad(gradients([net(x)], x, create_graph=True)[0].square().sum(), x) for net in nets]
    torch.testing.assert_close(*second)
    x.detach()[1, 0, 1, 0, 1] = math.nan
    ours, expected = (net.eval()(x) for net in nets)
    assert expected.isnan().sum() == 2
    torch.testing.assert_close(ours, expected, equal_nan=True)


@pytest.mark.parametrize("keeping", [False, True])
@pytest.mark.parametrize("pool", [nn.MaxPool2d, nn.AvgPool2d])
def test_the_logs_count_the_spikes_that_a_pool_drops(kernels, pool, keeping, monkeypatch):
    layer = snn.LIF(0.5, norm=snn.BNTT(3, 3), learn_leak=True)
    ours, plain = twins(kernels, snn.Sequential(layer, snn.OverTime(pool(2))))
    x = laid_out(torch.randn(3, 2, 3, 5, 4).double(), True).to(kernels.device)

    def logs(net):
        with watch(net, Readings(keeping=keeping)) as readings:
            net(x)
        return (
            readings.spike_counts(),
            keeping and gradients([readings.firing_rate()], net[0].threshold),
            net[0].norm.running_mean,
        )

    expected = logs(plain)
    if not keeping:
        monkeypatch.setattr(pool, "forward", None)
    torch.testing.assert_close(logs(ours), expected)


@pytest.mark.parametrize("length", [62, 63])
@pytest.mark.parametrize("twice", [False, True])
def test_a_max_pool_of_lines_alone(length, twice, monkeypatch):
    x = torch.randint(-1, 2, (3, 8, 96, length)).float().requires_grad_()
    expected = nn.MaxPool1d(2)(x.flatten(0, 1)).unflatten(0, (3, 8))
    monkeypatch.setattr(nn.MaxPool1d, "forward", None)
    ours = snn.OverTime(nn.MaxPool1d(2))(x)
    assert ours.is_contiguous()
    torch.testing.assert_close(*([y, gradients([y], x, create_graph=twice)] for y in (ours, expected)), rtol=0, atol=0)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_max_pool_alone_where_its_last_vector_overlaps(channels_last):
    for count in (1, 3, 4, 7, 11, 19):  # of a row's windows, and of the channels
        x = torch.randint(-1, 2, (1, 2, count, 5, 2 * count + count % 3 % 2)).float()
        x[0, 1, -1, 2, 2 * count - 1] = math.nan
        x = laid_out(x, channels_last)[0].requires_grad_()
        found = [[y, gradients([y], x)] for y in (max_pool(x), nn.functional.max_pool2d(x, 2))]
        torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)


def test_the_next_synapse_keeps_a_bit_for_each_largest_spike(monkeypatch):
    net = snn.Sequential(snn.LIF(0.5), snn.OverTime(nn.MaxPool2d(2), nn.Conv2d(8, 2, 1)))
    pack, sizes = launch.pack, []
    monkeypatch.setattr(launch, "pack", lambda planes, *code: sizes.append(planes.shape) or pack(planes, *code))
    for channels_last in (False, True):  # by itself, and in the kernel
        net(laid_out(torch.randn(4, 8, 8, 32, 32), channels_last))
    assert sizes == [(8, 4 * 8 * 16 * 16)] * 2


def test_the_logs_of_a_small_call_count_the_spikes_before_the_pool():
    net = snn.Sequential(snn.LIF(0.5), snn.OverTime(nn.MaxPool2d(2)))
    x = laid_out(torch.randn(3, 2, 4, 5, 4), True)
    spikes = snn.LIF(0.5, backend="reference")(x).sum()
    for _ in range(2):  # The second call finds the first one's plan.
        with watch(net, Readings()) as readings:
            net(x)
        assert [counts["0"] for counts in readings.spike_counts()] == [spikes, x.numel(), spikes]
