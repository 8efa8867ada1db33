"""Random draws inside the kernels."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import snn
from snn.cli import doctor
from snn.ops.codegen import noise
from tests.marks import with_slow


class Gives(snn.StepNeuron):
    """Its output is ``action(x)``."""

    def __init__(self, action, **options):
        super().__init__(**options)
        self.action = action

    def step(self, x, state, threshold, leak):
        return self.action(x), x, state


class Noisy(snn.StepNeuron):
    def __init__(self, **options):
        super().__init__(**options)
        self.sigma = nn.Parameter(torch.tensor(0.5))

    def step(self, x, state, threshold, leak):
        return self.given(x, state, threshold, leak, torch.randn_like(x), torch.rand_like(x))

    def given(self, x, state, threshold, leak, normal, uniform):
        h = leak * state[0] + x * (uniform < 0.8) + self.sigma * normal
        s = self.fire(h, threshold)
        return s, h, (self.discharge(h, s, threshold),)


def both(x, which=0):
    """One of ``Noisy``'s two draws."""
    return (torch.randn_like(x), torch.rand_like(x))[which]


def seeded(layer, x, seed=0):
    torch.manual_seed(seed)
    return layer(x)


def normal_cdf(x):
    return 0.5 + 0.5 * torch.erf(x / math.sqrt(2))


# Each spelling, at an input of 0.25, and the function that makes its values uniform.
CONTINUOUS = {
    "rand_like": (torch.rand_like, lambda y: y),
    "rand": (lambda x: torch.rand(x.shape, device=x.device), lambda y: y),
    "randn_like": (torch.randn_like, normal_cdf),
    "randn": (lambda x: torch.randn(*x.shape, device=x.device), normal_cdf),
    "uniform_": (lambda x: torch.empty_like(x).uniform_(-1, 3), lambda y: (y + 1) / 4),
    "normal_": (lambda x: x.new_empty(x.shape).normal_(1, 2), lambda y: normal_cdf((y - 1) / 2)),
    "normal": (lambda x: torch.normal(1, 2, x.shape, device=x.device), lambda y: normal_cdf((y - 1) / 2)),
    "normal of tensors": (lambda x: torch.normal(x, 2 * x), lambda y: normal_cdf((y - 0.25) / 0.5)),
    "exponential_": (lambda x: torch.empty_like(x).exponential_(3), lambda y: 1 - (-3 * y).exp()),
}
DISCRETE = {
    "bernoulli": (torch.bernoulli, 1),
    "bernoulli_": (lambda x: torch.empty_like(x).bernoulli_(0.25), 1),
    "bernoulli_ of a tensor": (lambda x: torch.empty_like(x, dtype=torch.bool).bernoulli_(x.detach()).to(x), 1),
    "dropout": (lambda x: functional.dropout(2 * x, 0.75), 2),
}


def fast_or_slow(names, *fast):
    return with_slow(list(names), *(name for name in names if name not in fast))


def sampled(kernels, action):
    """Its values, of which the reference loop finds the same when it shows the membranes."""
    shape = (4, 16, 64) if kernels.interpreted else (50, 40, 203)
    layer = Gives(action, backend=kernels.backend).to(kernels.device)
    x = torch.full(shape, 0.25, device=kernels.device)
    values = seeded(layer, x)
    torch.manual_seed(0)
    halves = torch.stack([table.tensor for table in noise.key_tables(1, x).values()], 1)
    with torch.inference_mode(), noise.Keyed(halves.flatten()):
        expected = torch.stack([action(step) for step in x[:2]])
    torch.testing.assert_close(values[:2], expected)
    return values.double().flatten().cpu()


@pytest.mark.parametrize("name", fast_or_slow(CONTINUOUS, "rand", "randn_like"))
def test_a_draw_has_its_distribution(kernels, name):
    action, cdf = CONTINUOUS[name]
    values = cdf(sampled(kernels, action)).sort().values
    distance = (values - torch.linspace(0, 1, len(values))).abs().max()
    assert distance * math.sqrt(len(values)) < 2  # Kolmogorov and Smirnov's test, at 0.1%


@pytest.mark.parametrize("name", fast_or_slow(DISCRETE, "bernoulli", "dropout"))
def test_a_quarter_of_the_trials_succeed(kernels, name):
    action, value = DISCRETE[name]
    values = sampled(kernels, action)
    assert values.unique().tolist() == [0, value]
    assert abs(values.mean() / value - 0.25) < 4 * math.sqrt(0.25 * 0.75 / len(values))


def test_a_probability_that_is_no_number_shows(kernels):
    x = torch.tensor([[[0, 1, math.nan]]], device=kernels.device)
    torch.testing.assert_close(Gives(torch.bernoulli, backend=kernels.backend).to(x)(x), x, equal_nan=True)


def test_normal_noise_has_its_moments_and_tails():
    z = seeded(Gives(torch.randn_like, backend="cpu"), torch.zeros(1, 64, 256).expand(256, -1, -1)).double()
    for power, mean, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert abs(z.pow(power).mean() - mean) < 4 * math.sqrt(variance / z.numel())
    expected = z.numel() * normal_cdf(torch.tensor(-4.0))
    for tail in (z > 4, z < -4):
        assert abs(tail.sum() - expected) < 4 * expected.sqrt()


def test_neurons_steps_draws_layers_and_calls_are_independent():
    x = torch.zeros(64, 32, 128)
    layer, other = (Gives(torch.randn_like, backend="cpu") for _ in range(2))
    z, again, beside = seeded(layer, x), layer(x), other(x)
    first, second = (seeded(Gives(lambda x, n=n: both(x, n), backend="cpu"), x) for n in range(2))
    pairs = [(z, again), (z, beside), (z, seeded(layer, x, 1)), (first, (second - 0.5) * math.sqrt(12))]
    pairs += [(z, z.roll(shift, axis)) for axis in range(3) for shift in (1, 2, 8)]
    for a, b in pairs:
        assert (a * b).mean().abs() < 4 / math.sqrt(z.numel())
        assert ((a * a - 1) * (b * b - 1)).mean().abs() < 8 / math.sqrt(z.numel())
    steps = z.flatten(1)
    assert torch.corrcoef(steps).triu(1).abs().max() < 5 / math.sqrt(steps.shape[1])  # for each pair of steps
    assert len(steps.sort().values[:, 0].unique()) == len(steps)  # None is another in a new order.


def test_neither_threads_nor_layout_nor_pieces_change_it():
    layer, x, threads = Gives(torch.randn_like, backend="cpu"), torch.zeros(6, 8, 19, 12, 10), torch.get_num_threads()
    expected = seeded(layer, x)
    assert torch.equal(seeded(layer, x.movedim(2, -1).contiguous().movedim(-1, 2)), expected)
    assert torch.equal(seeded(layer, x[:1].expand_as(x)), expected)
    first, state = seeded(layer.scan, x[:1])
    assert torch.equal(torch.cat([first, layer.scan(x[1:], state)[0]]), expected)
    try:
        torch.set_num_threads(1 if threads > 1 else 3)
        assert torch.equal(seeded(layer, x), expected)
    finally:
        torch.set_num_threads(threads)


def test_it_resumes_from_the_generators_state():
    layer, x = Gives(torch.randn_like, backend="cpu"), torch.zeros(3, 2, 5)
    first, state, second = layer(x), torch.get_rng_state(), layer(x)
    torch.set_rng_state(state)
    assert torch.equal(Gives(torch.randn_like, backend="cpu")(x), second)
    assert not torch.equal(first, second)


@pytest.mark.slow
def test_a_recorded_graph_draws_anew():
    """As a CUDA graph would: it repeats the operators with the numbers that they were given."""
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, x = Gives(torch.randn_like, backend="cpu"), torch.zeros(3, 2, 5)
    graph = make_fx(lambda x: layer(x))(x)
    assert torch.equal(seeded(graph, x, 1), seeded(layer, x, 1))
    assert not torch.equal(graph(x), graph(x))


@pytest.mark.parametrize(
    "way", with_slow(["plain", "twice", "checkpoint", "recorded", "pooled", "recurrent"], "pooled", "recurrent")
)
def test_backward_sees_the_noise_of_forward(kernels, way):
    """Against a plain loop on the noise that two other layers show. Over 32 steps, states are computed twice."""
    steps = 3 if kernels.interpreted and way != "plain" else 35
    x = torch.randn(steps, 2, 3, 2, 4, dtype=torch.float64, device=kernels.device, requires_grad=True)
    neuron = Noisy(backend=kernels.backend, norm=snn.TdBN(3) if way == "twice" else None)
    layer = snn.Recurrent(neuron, 3) if way == "recurrent" else neuron
    layer = (snn.Sequential(layer, snn.OverTime(nn.AvgPool2d(2))) if way == "pooled" else layer).to(x)
    drawn = [seeded(Gives(lambda x, n=n: both(x, n), backend=kernels.backend).to(x), x.detach()) for n in range(2)]
    state, fired, charges = (0,), [torch.zeros_like(x[0])], []
    for current, *draws in zip(neuron.norm(x) if way == "twice" else x, *drawn, strict=True):
        current = current + layer.feedback(fired[-1].movedim(1, -1)).movedim(-1, 1) if way == "recurrent" else current
        spikes, charge, state = neuron.given(current, state, neuron.threshold, neuron.leak, *draws)
        fired.append(functional.avg_pool2d(spikes, 2) if way == "pooled" else spikes)
        charges.append(charge)

    if way == "recorded":
        with snn.record(layer, membrane=True) as trace:
            ours = seeded(layer, x)
        torch.testing.assert_close(trace.membranes[""], torch.stack(charges))
    else:
        ours = seeded((lambda x: checkpoint(layer, x, use_reentrant=False)) if way == "checkpoint" else layer, x)

    def results(spikes):
        leaves, upstream = [x, *layer.parameters()], torch.arange(spikes.numel()).sin().view(spikes.shape).to(x)
        grads = torch.autograd.grad(spikes, leaves, upstream, create_graph=way == "twice")
        return spikes, *grads, *(torch.autograd.grad(grads[0].square().sum(), leaves) if way == "twice" else ())

    torch.testing.assert_close(results(ours), results(torch.stack(fired[1:])), rtol=1e-9, atol=1e-9)


def test_the_doctor_gives_the_reference_the_kernels_noise():
    plain, fused, x = Noisy(backend="reference"), Noisy(backend="cpu"), torch.randn(3, 2, 5, dtype=torch.float64)
    torch.testing.assert_close(*(doctor._layer_results(layer.double(), x, fused) for layer in (fused, plain)))
