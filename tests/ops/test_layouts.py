"""The CPU's kernels read contiguous and channels-last images as they lie, with rows of any length."""

import random

import pytest
import torch
from torch import nn

import snn
from snn.ops.codegen.program import parse


def drawn(seed):
    """Rows that fill no vector, some vectors or several tiles, in both layouts."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    channels, *sizes = [(3, 3, 3), (150, 17), (12, 7, 7), (2, 47, 47), (5, 2, 3, 4), (260, 4, 4)][seed // 2]
    x = 3 + 2 * torch.randn(3, draw.randint(2, 4), channels, *sizes)
    lif = snn.LIF(0.5, torch.rand(channels), channels=channels, norm=snn.BNTT(channels, 3), learn_leak=True)
    return lif, x.movedim(2, -1).contiguous().movedim(-1, 2) if seed % 2 else x


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_either_layout_gives_the_reference(cpu_kernels, seed, dtype):
    lif, x = drawn(seed)
    cpu_kernels.assert_equal(lif, x.to(dtype), streaming=seed % 4 < 2)


@pytest.mark.parametrize("seed", range(6))
def test_nothing_is_copied(seed):
    (lif, x), saved = drawn(seed), []
    with torch.profiler.profile(record_shapes=True) as profile:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
            spikes = lif(x.requires_grad_())
        (grad,) = torch.autograd.grad(spikes, x, spikes.detach())
    copies = [torch.Size(event.input_shapes[0]) for event in profile.events() if event.name == "aten::clone"]
    assert all(shape.numel() < x.numel() for shape in copies)
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() == x.numel()} == {x.data_ptr()}
    assert spikes.stride() == grad.stride() == x.stride()


@pytest.mark.parametrize("pool", [nn.Identity(), pytest.param(nn.MaxPool2d(2), marks=pytest.mark.slow)], ids=str)
def test_a_contiguous_static_input_and_its_second_derivative(pool):
    lif, x = drawn(4)
    weight = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)

    def results(backend):
        net = snn.Sequential(lif.double(), snn.OverTime(pool))
        lif.backend = backend
        spikes = net(x[0].double().expand(x.shape))
        first = torch.autograd.grad(spikes.square().sum(), list(lif.parameters()))
        loss = (net(x.double() * weight.square()) * spikes.detach()).sum()
        (slope,) = torch.autograd.grad(loss, lif.threshold, create_graph=True)
        assert spikes.is_contiguous()
        return spikes, first, torch.autograd.grad(slope.sum(), [weight, lif.leak])

    torch.testing.assert_close(results("cpu"), results("reference"))


def test_a_spike_takes_no_division_for_each_neuron():
    program = parse(snn.LIF()._plan(torch.ones(2, 3, 4)).traced.program).forward_only()
    assert [program.entries[entry[1]] for entry in program.entries if entry[0] == "div"] == [("constant", 1.0)]


def test_noise_is_the_same_in_both_layouts():
    class Noisy(snn.LIF):
        def step(self, x, state, threshold, leak):
            return super().step(x + torch.rand_like(x), state, threshold, leak)

    def spikes(x):
        torch.manual_seed(0)
        return Noisy(backend="cpu")(x)

    x = torch.zeros(3, 2, 150, 5, 7)
    assert torch.equal(spikes(x), spikes(x.movedim(2, -1).contiguous().movedim(-1, 2)))
