"""adLIF, SE-adLIF, resonate-and-fire, Izhikevich's neuron and integer spikes, against their papers' equations."""

import logging
import math
from functools import partial

import pytest
import torch

import snn
from snn.interop import onnx_file, pt2_file
from snn.interop.agreement import compare
from tests.marks import with_slow
from tests.neurons.test_neurons import ARCTAN, assert_same, stepped, traced

FAMILIES = {
    "adlif": partial(snn.AdLIF, 3),
    "se_adlif": partial(snn.SEAdLIF, 3),
    "brf": partial(snn.BRF, 3),
    "izhikevich": snn.Izhikevich,
    "ilif": snn.ILIF,
}


def currents(scale, steps=30):
    return (scale * (torch.randn(steps, 5, 3, dtype=torch.float64) + 0.5)).requires_grad_()


def heaviside(x):
    return snn.spike(x, snn.surrogate.ArcTan())


def assert_follows(layer, equations, x):
    """The spikes, and the gradients of the input and of every parameter."""
    leaves = [x, *layer.parameters()]
    assert_same(layer(x), torch.stack(list(equations(x))), leaves, leaves)


def with_values(layer, **values):
    layer.double().load_state_dict({key: torch.tensor([value]) for key, value in values.items()}, strict=False)
    return layer


def assert_trace(layer, inputs, spikes, charges):
    found = traced(layer, torch.tensor(inputs, dtype=torch.float64).view(-1, 1, 1))
    assert found[0].flatten().tolist() == spikes
    assert found[1].flatten().tolist() == pytest.approx(charges, rel=1e-6)


def test_adlif_follows_its_equations():
    n = snn.AdLIF(3, input_gain=1, a_range=(-0.05, 1), backend="reference", **ARCTAN).double()

    def equations(xs):
        u = w = s = 0
        for x in xs:
            w = n.beta * w + n.a * u + n.b * s
            u = n.alpha * (u - s) + (1 - n.alpha) * (x - w)
            s = heaviside(u - 1)
            yield s

    assert_follows(n, equations, currents(10))


def test_adlif_by_hand():
    ranges = {"tau_u_range": (1, 9), "tau_w_range": (1, 9)}
    layer = with_values(snn.AdLIF(1, input_gain=2, **ranges), alpha=0.5, beta=0.75, a=0.25, b=1.0)
    # w is 0, 0.5 + 1 = 1.5, and 1.125 + 0.1875 = 1.3125.
    assert_trace(layer, [2, 1, 2], [1, 0, 1], [2, 0.5 + 0.25, 0.375 + 1.34375])


def test_se_adlif_follows_its_equations():
    n = snn.SEAdLIF(3, input_gain=1, backend="reference", **ARCTAN).double()

    def equations(xs):
        alpha, beta = (-1 / (5 + 20 * n.tau_u_fraction)).exp(), (-1 / (60 + 240 * n.tau_w_fraction)).exp()
        u = w = 0
        for x in xs:
            h = alpha * u + (1 - alpha) * (x - w)
            s = heaviside(h - 1)
            u = h * (1 - s.detach())
            w = beta * w + (1 - beta) * 120 * (n.a * u + n.b * s)
            yield s

    assert_follows(n, equations, currents(10))


def test_se_adlif_by_hand():
    halving = (1 / math.log(2),) * 2
    layer = snn.SEAdLIF(1, input_gain=2, tau_u_range=halving, tau_w_range=halving, adaptation_gain=2)
    # After each step, (u, w) is (0, 1) and then (0.5, 0.5 + 0.25).
    assert_trace(with_values(layer, a=0.5, b=1.0), [2, 1, 2], [1, 0, 1], [2, 0.5, 0.25 + 1.625])


def test_brf_follows_its_equations():
    n = snn.BRF(3, input_gain=1, backend="reference", **ARCTAN).double()
    n.damping.data[0] *= -1

    def equations(xs):
        u = v = q = 0
        for x in xs:
            b = (torch.sqrt(1 - 0.01**2 * n.omega**2) - 1) / 0.01 - n.damping.abs() - q
            u, v = u + 0.01 * (b * u - n.omega * v + x), v + 0.01 * (n.omega * u + b * v)
            s = heaviside(u - (1 + q))
            q = 0.9 * q + s
            yield s

    assert_follows(n, equations, currents(50))


def test_brf_by_hand():
    layer = with_values(snn.BRF(1, input_gain=10, dt=0.1, omega_range=(6, 6)), damping=1.0)
    # b is -2 - 1 - q, with q = 0, 1, 0.9. v is 0, 1.2. The second charge is over 1, but not over 1 + q.
    assert_trace(layer, [2, 0, 2], [1, 0, 1], [2, 1.2, 1.2 * 0.61 - 0.72 + 2])


def test_brf_stays_finite_when_omega_is_pushed_past_its_limit():
    layer = with_values(snn.BRF(1, backend="reference"), omega=500.0)
    layer(currents(1)[..., :1]).sum().backward()
    assert layer.omega.grad.isfinite().all()


def test_izhikevich_follows_its_equations():
    n = snn.Izhikevich(input_gain=1, a=0.1, b=0.25, c=-55, d=4, surrogate=snn.surrogate.ArcTan(), backend="reference")

    def equations(xs):
        v, w = -70, 0.25 * -70
        for x in xs:
            v, w = v + 0.25 * (0.04 * v**2 + 5 * v + 140 - w + x), w + 0.25 * 0.1 * (0.25 * v - w)
            s = heaviside((v - 30) / 100)
            v, w = torch.where(v > 30, -55, v), w + 4 * s.detach()
            yield s

    assert_follows(n.double(), equations, currents(100))


def test_izhikevich_by_hand():
    # -70 is at rest with w = -14. After the spike, v = -65 and w = -8: 169 - 325 + 140 + 8 = -8.
    assert_trace(snn.Izhikevich().double(), [0, 2.1, 0], [0, 1, 0], [-70, 35, -67])


def test_izhikevich_equals_norses():
    peer = pytest.importorskip("norse.torch.functional.izhikevich")
    x, p, spikes = currents(40, steps=200), peer.tonic_spiking.p, []
    state = peer.IzhikevichState(torch.full_like(x[0], -70), torch.full_like(x[0], -14))
    for step in x:
        fired, state = peer.izhikevich_feed_forward_step(step, state, p)
        spikes.append(fired)
    assert sum(spikes).min() >= 3
    assert torch.equal(snn.Izhikevich(input_gain=1).double()(x), torch.stack(spikes).double())


def test_tdbn_does_not_scale_izhikevichs_input_by_its_threshold():
    assert snn.Izhikevich(norm=snn.TdBN(3)).norm.gain == 1


def test_ilif_follows_its_equations():
    def equations(xs):
        h = s = torch.zeros(())
        for x in xs:
            h = 0.25 * (h - s.detach()) + x
            s = h.clamp(0, 3) + (h.clamp(0, 3).round() - h.clamp(0, 3)).detach()
            yield s

    assert_follows(snn.ILIF(max_spikes=3, backend="reference").double(), equations, currents(1.2))


def test_ilif_by_hand(backend):
    assert_trace(snn.ILIF(2.0).double(), [3, 20, -4], [2, 4, 0], [3, 19.75, 2.9375 - 4])
    x = torch.tensor([[[-0.1, 0, 0.5, 1.5, 2.5, 4, 4.1, math.inf]]], requires_grad=True)
    spikes = snn.ILIF(backend=backend)(x)
    assert spikes.flatten().tolist() == [0, 0, 0, 2, 2, 4, 4, 4]
    assert torch.autograd.grad(spikes.sum(), x)[0].flatten().tolist() == [0, 1, 1, 1, 1, 1, 0, 0]
    assert snn.ILIF(backend=backend)(x * math.nan).isnan().all()


def test_ilif_equals_spikingjellys():
    theirs = pytest.importorskip("spikingjelly.activation_based.neuron").ILIFNode(tau=4 / 3, detach_reset=True)
    x = currents(1.2)
    assert_same(snn.ILIF().double()(x), stepped(theirs.double(), x), x, x)


@pytest.mark.parametrize("name", FAMILIES)
def test_it_is_fused_and_equals_the_reference(name, caplog):
    layer = FAMILIES[name](norm=snn.BNTT(3, 12), learn_threshold=True, channels=3, threshold_steps=12).double()
    x = torch.randn(12, 5, 3, 2, 2, dtype=torch.float64, requires_grad=True)
    leaves, weights = [x, *layer.parameters()], torch.randn_like(x)
    with caplog.at_level(logging.WARNING):
        assert layer.backend_for(x) == "cpu"
        fused = layer(x)
    assert not caplog.records
    layer.backend = "reference"
    plain = layer(x)
    assert plain.mean() > 0.05
    assert torch.equal(fused, plain)
    found, expected = (torch.autograd.grad(y, leaves, weights) for y in (fused, plain))
    assert all(grad.any() for grad in expected)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", FAMILIES)
def test_its_defaults_stay_finite_over_a_long_sequence(name):
    spikes, charges = traced(FAMILIES[name](backend="reference"), torch.randn(1000, 2, 3))
    assert charges.abs().max() < 1e4
    assert spikes[-100:].any()


@pytest.mark.parametrize("kind", with_slow(["pt2", "onnx step"], "onnx step"))
def test_they_export(kind):
    pytest.importorskip("onnxscript")
    write, read = {
        "pt2": (pt2_file.write, pt2_file.read),
        "onnx step": (onnx_file.write_step, onnx_file.read_step),
    }[kind]
    neurons = [partial(snn.ILIF, threshold_steps=2), snn.AdLIF, snn.SEAdLIF, snn.BRF, snn.Izhikevich]
    model = snn.models.mlp(8, (), timesteps=2, hidden=[16] * 5, neuron=neurons, norm=None, init_gain=3).eval()
    model.neuron1.threshold[1] = 0.5
    model.use_reference()
    assert all(compare(model, read(write(model, False, {}), model, False), sequence=False).fired.values())
