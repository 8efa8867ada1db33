"""A user's neuron with values of its own, and everything that has to work with it."""

import copy

import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError
from snn.ops import compact


class Adaptive(snn.StepNeuron):
    variables = 2

    def __init__(self, features, timesteps, **options):
        super().__init__(**options)
        self.declare("gain", torch.linspace(0.1, 1.2, features), axes="C", bounds=(0, 1))
        self.declare("offset", torch.linspace(-0.3, 0.2, timesteps), axes="T", learn=False)

    def initial_state(self, x):
        return torch.full_like(x, 0.25), torch.zeros_like(x)

    def step(self, x, state, threshold, leak, gain, offset, t):
        u, a = state
        h = leak * u + x - gain * a + 0.05 * t
        s = self.fire(h, threshold + offset)
        return s, h, (self.discharge(h, s, threshold), 0.9 * a + s)


class Shows(snn.StepNeuron):
    """Its output is its input times ``value``."""

    variables = 0

    def __init__(self, *args, backend="auto", **options):
        super().__init__(backend=backend)
        self.declare("value", *args, **options)

    def step(self, x, state, value):
        return value * x, x, ()


class Levels(snn.StepNeuron):
    spike_range = (-1, 2)

    def step(self, x, state, threshold, leak):
        h = leak * state[0] + x
        s = h + (h.round().clamp(-1, 2) - h).detach()
        return s, h, (h - s.detach(),)


def test_a_trace_worked_by_hand(backend):
    # h = 0.125 + 1 > 0.7;  0.0625 + 1 - 0.1 + 0.05 = 1.0125 > 0.95;  0.00625 + 1 - 0.19 + 0.1 = 0.91625 < 1.2
    layer = Adaptive(1, 3, leak=0.5, backend=backend)
    with snn.record(layer, membrane=True) as trace:
        assert layer(torch.ones(3, 1, 1)).flatten().tolist() == [1, 1, 0]
    assert trace.membranes[""].flatten().tolist() == pytest.approx([1.125, 1.0125, 0.91625])
    assert layer.state_dict().keys() == {"threshold", "leak", "gain", "offset"}
    assert dict(layer.named_parameters()).keys() == {"threshold", "gain"}


@pytest.mark.parametrize(
    ("axes", "shape", "view"),
    [("", (), ()), ("C", (3,), (3, 1, 1)), ("T", (3,), (3, 1, 1, 1, 1)), ("TC", (3, 3), (3, 1, 3, 1, 1))],
)
def test_a_value_meets_its_own_steps_and_channels(backend, axes, shape, view):
    value, x = torch.randn(shape, requires_grad=True), torch.randn(3, 3, 3, 3, 3)  # No size tells the axes apart.
    layer, expected = Shows(value, axes, backend=backend), value.view(view) * x
    first, state = layer.scan(x[:1])
    for ours in (layer(x), torch.cat([first, layer.scan(x[1:], state)[0]])):
        torch.testing.assert_close(ours, expected)
        grads = torch.autograd.grad(ours, layer.value, x), torch.autograd.grad(expected, value, x, retain_graph=True)
        torch.testing.assert_close(*grads)
    torch.testing.assert_close(layer(x[:2]), expected[:2])


def test_at_a_bound_only_a_gradient_that_leads_back_passes(backend):
    layer = Shows(torch.tensor([-1, -1, 0.5, 2, 2]), "C", (0, 1), backend=backend)
    output = layer(torch.ones(1, 1, 5)).flatten()
    output.backward(torch.tensor([1.0, -1, 1, 1, -1]))
    assert (output.tolist(), layer.value.grad.tolist()) == ([0, 0, 0.5, 1, 1], [0, -1, 1, 1, 0])


class Misspelt(Adaptive):
    def step(self, x, state, threshold, leak, gian):
        return x * gian, x, state


class Renamed(snn.LIF):
    def step(self, x, state, v_th, beta):
        return super().step(x, state, v_th, beta)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Shows(torch.ones(3)), r"value has the shape \[3\].*axes='' takes one number"),
        (lambda: Shows(torch.ones(3, 2), "CT"), "axes=CT is not an option"),
        (lambda: Shows(1.0, bounds=(1, 0)), "the lower one first"),
        (lambda: Shows(1.0).declare("leak", 1.0), "cannot declare 'leak'"),
        (lambda: Shows(torch.ones(3), "C")(torch.ones(2, 1, 4, 3)), r"value has 3 values.*\[2, 1, 4, 3\]"),
        (lambda: Shows(torch.ones(3), "T")(torch.ones(4, 1, 4)), "has values for 3 steps"),
        (lambda: Misspelt(2, 2)(torch.ones(2, 1, 2)), r"takes gian.*self\.declare\('gian'"),
        (lambda: Renamed()(torch.ones(2, 1, 2)), "takes v_th, but the neuron has only threshold, leak, t"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def network(kind):
    def neuron():
        return kind(*(4, 3) * (kind is Adaptive), norm=snn.BNTT(4, 3))

    return snn.Sequential(
        snn.OverTime(nn.Conv2d(2, 4, 3, padding=1)),
        neuron(),
        snn.OverTime(nn.AvgPool2d(2), nn.Conv2d(4, 4, 3, padding=1)),
        neuron(),
        snn.OverTime(nn.Conv2d(4, 3, 4)),
    )


def results(net, x, run=None):
    y = (run or net)(x)
    return y, torch.autograd.grad(y.square().sum(), list(net.parameters()), materialize_grads=True)


def plain(net):
    twin = copy.deepcopy(net)
    twin.use_reference()
    twin.recompute = False
    return nn.Sequential(*twin)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("kind", "bits"), [(Adaptive, [4, 1]), (Levels, [4, 2])])
def test_the_containers_fusions_serve_it(kind, bits, recompute, monkeypatch):
    packed, pack = [], compact.kernels("cpu").pack
    monkeypatch.setattr(compact, "_LEAST", 0)
    monkeypatch.setattr(compact.kernels("cpu"), "pack", lambda *args: packed.append(args[-1]) or pack(*args))
    net, x = network(kind).double(), torch.randn(6, 2, 8, 8, dtype=torch.float64).expand(3, -1, -1, -1, -1)
    net.recompute = recompute
    torch.testing.assert_close(results(net, x), results(plain(net), x), rtol=0, atol=1e-10)
    assert packed == bits


def test_an_output_outside_the_declared_range_is_nan(backend):
    layer = Shows(1.0, backend=backend)
    layer.spike_range = (0, 2)
    assert layer(torch.tensor([[-1, 0, 0.5, 2, 3]])).isnan().tolist() == [[True, False, True, False, True]]


def test_autocast_keeps_its_state_in_float32():
    layer, x = Adaptive(4, 3), torch.randn(3, 50, 4).bfloat16()
    with torch.autocast("cpu"):
        spikes = layer(x)
    layer.backend = "reference"
    assert spikes.dtype == torch.bfloat16
    assert torch.equal(spikes.float(), layer(x.float()))


def test_it_compiles_to_one_graph_with_the_kernels():
    def backend(graph, _):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    net, x, graphs = network(Adaptive).double(), torch.randn(3, 6, 2, 8, 8, dtype=torch.float64), []
    run = torch.compile(net, backend=backend, fullgraph=True)
    torch.testing.assert_close(results(net, x, run), results(plain(net), x), rtol=0, atol=1e-10)
    assert [graph.count("snn.scan.default") for graph in graphs] == [2]


def test_it_exports():
    net, x = network(Adaptive).eval(), 3 * torch.randn(3, 6, 2, 8, 8)
    torch.testing.assert_close(torch.export.export(net, (x,)).module()(x), plain(net)(x))


class Halved(snn.LIF):
    def forward(self, x, **options):
        return super().forward(x / 2, **options)


class Reordered(snn.LIF):
    def step(self, x, state, leak, **values):
        return super().step(x / 2, state, leak=leak, **values)


class Raised(snn.LIF):
    def effective_threshold(self):
        return 2 * super().effective_threshold()


@pytest.mark.parametrize("kind", [Halved, Reordered, Raised])
def test_a_subclass_of_lif_stays_fused(kind):
    layer, x = kind(), 2 * torch.randn(4, 5, 3)
    assert layer.backend_for(x) == "cpu"
    assert torch.equal(layer(x), snn.LIF(2.0, backend="reference")(x))
