"""The neurons besides LIF, the leaky integrator and dropout."""

import math
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import snn
from snn.errors import InputError
from snn.neurons.base import neuron_layers

ARCTAN = {"surrogate": snn.surrogate.ArcTan(), "relative": False}


def recurrent(kind=snn.LIF, **options):
    return snn.Recurrent(kind(**options), 3)


STREAMING = {
    "if": snn.IF,
    "plif": snn.PLIF,
    "alif": snn.ALIF,
    "cuba_lif": snn.CubaLIF,
    "rlif": recurrent,
    "recurrent_alif": partial(recurrent, snn.ALIF),
}
ALL = STREAMING | {"psn": partial(snn.PSN, 6)}


def each(table):
    return pytest.mark.parametrize("make", table.values(), ids=table)


def currents(*shape):
    return (2 * torch.randn(6, 5, 3, *shape, dtype=torch.float64) + 0.5).requires_grad_()


def traced(layer, x):
    with snn.record(layer, membrane=True) as trace:
        layer(x)
    return trace.spikes[""], trace.membranes[""]


def assert_same(ours, theirs, our_inputs, their_inputs):
    assert 0.05 < ours.mean() < 0.95
    assert torch.equal(ours, theirs.to(ours.dtype))
    weights = torch.randn_like(ours)
    ours, theirs = torch.autograd.grad(ours, our_inputs, weights), torch.autograd.grad(theirs, their_inputs, weights)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.fixture
def jelly():
    pytest.importorskip("spikingjelly")
    from spikingjelly.activation_based import neuron, surrogate

    return lambda name, **options: getattr(neuron, name)(surrogate_function=surrogate.ATan(), **options).double()


def stepped(node, x):
    return torch.stack([node(step) for step in x])


def test_if_equals_spikingjellys(jelly, backend):
    x, theirs = currents(), jelly("IFNode", v_reset=None, detach_reset=True)
    assert_same(snn.IF(backend=backend, **ARCTAN).double()(x), stepped(theirs, x), x, x)


@pytest.mark.parametrize("normalized", [False, True])
def test_plif_equals_spikingjellys(jelly, backend, normalized):
    x, theirs = currents(), jelly("ParametricLIFNode", init_tau=1.5, detach_reset=True)
    ours = snn.PLIF(0.5, 1.5, norm=snn.BatchNorm(3) if normalized else None, backend=backend, **ARCTAN).double()
    theirs.v_threshold = 0.5
    given = torch.nn.functional.batch_norm(x.flatten(0, 1), None, None, training=True).view_as(x) if normalized else x
    spikes, expected = ours(x), stepped(theirs, given)
    (our_slope,) = torch.autograd.grad(spikes.sum(), ours.leak_logit, retain_graph=True)
    (their_slope,) = torch.autograd.grad(expected.sum(), theirs.w, retain_graph=True)
    assert our_slope.item() == pytest.approx(-their_slope.item(), rel=1e-5)
    assert_same(spikes, expected, x, x)


def test_plif_scales_its_input_without_channels_too():
    _, charges = traced(snn.PLIF(tau=4.0), torch.tensor([[2.0], [3.0], [2.0]]))
    assert charges.flatten().tolist() == pytest.approx([0.5, 1.125, 0.5])


def test_cuba_lif_equals_spikingjellys(jelly):
    x, theirs = currents(), jelly("CUBALIFNode", c_decay=0.25, v_decay=0.75, v_threshold=1.0)
    ours = snn.CubaLIF(leak=0.75, synaptic_leak=0.25, reset="hard", detach_reset=False, **ARCTAN).double()
    assert_same(ours(x), stepped(theirs, x), x, x)


def test_psn_equals_spikingjellys(jelly):
    x, theirs, ours = currents(2), jelly("PSN", T=6), snn.PSN(6, **ARCTAN).double()
    ours.threshold.data.uniform_(0.2, 1)
    theirs.load_state_dict({"weight": ours.weight, "bias": -ours.threshold[:, None]})
    assert_same(ours(x), theirs(x), (x, ours.weight), (x, theirs.weight))


def test_recurrent_lif_equals_snntorchs():
    snntorch = pytest.importorskip("snntorch")
    x, ours = currents(), recurrent(leak=0.5, reset="none", **ARCTAN).double()
    theirs = snntorch.RLeaky(0.5, linear_features=3, reset_mechanism="none")
    theirs.recurrent.load_state_dict({"weight": ours.feedback.weight, "bias": torch.zeros(3)})
    fired, membrane, expected = torch.zeros(5, 3), torch.zeros(5, 3), []
    for step in x.float():
        fired, membrane = theirs(step, fired, membrane)
        expected.append(fired)
    assert_same(ours(x), torch.stack(expected), x, x)


def test_alif_raises_its_threshold_and_lets_it_fall_again():
    layer = snn.ALIF(leak=0.0, adaptation=1.0, adaptation_leak=0.5)  # The thresholds are 1, 2, 1.5, 1.25, 2.125.
    assert layer(torch.full((5, 1), 1.4)).flatten().tolist() == [1, 0, 0, 1, 0]
    _, charges = traced(snn.ALIF(leak=1.0, adaptation=0.5), torch.tensor([[2.0], [1.0], [0.0]]))
    assert charges.flatten().tolist() == [2, 2, 1]  # The reset takes off the threshold without its rise.


@pytest.mark.parametrize("reset", ["soft", "hard", "none"])
@pytest.mark.parametrize("make", [partial(snn.ALIF, adaptation=0), partial(snn.CubaLIF, synaptic_leak=0)])
def test_without_its_second_variable_a_step_neuron_is_lif(make, reset):
    options = {"threshold": 0.7, "reset": reset, "channels": 3, "learn_leak": True, "detach_reset": reset == "soft"}
    kinds = (make, partial(snn.LIF, backend="reference"))
    x, (ours, lif) = currents(2, 2), (kind(norm=snn.TdBN(3), **options).double() for kind in kinds)
    assert_same(ours(x), lif(x), (x, *ours.parameters()), (x, *lif.parameters()))


@each(STREAMING)
def test_pieces_equal_one_go(make):
    layer, x = make(norm=snn.BNTT(3, 6)).double().eval(), currents(2)
    layer.norm.weight.data.uniform_(0.5, 2)
    first, state = layer.scan(x[:2])
    assert all(tensor.dim() == 0 or len(tensor) == 5 for tensor in tree_leaves(state))
    assert_same(torch.cat([first, layer.scan(x[2:], state)[0]]), layer(x), x, x)
    with pytest.raises(InputError, match="state=None"):
        layer.scan(x[2:, :1], state)


@each(ALL)
def test_it_is_one_layer_whose_spikes_follow_from_its_membranes(make):
    layer = make(threshold=0.5).double()
    spikes, charges = traced(layer, currents())
    assert list(neuron_layers(layer)) == [""]
    assert spikes.any()
    assert (charges[spikes == 1] > 0.5).all()
    assert spikes.shape == charges.shape


@each(ALL)
def test_the_threshold_has_a_floor_that_it_can_leave(make):
    layer = make()
    (threshold,) = (value for key, value in layer.named_parameters() if key.endswith("threshold"))
    threshold.data.fill_(-1)
    assert not layer(torch.zeros(6, 2, 3)).any()
    layer.effective_threshold().sum().neg().backward()
    assert (threshold.grad < 0).all()
    assert any(key.endswith("threshold") for key, _ in make(learn_threshold=False).named_buffers())


@each(ALL)
def test_a_nan_reaches_the_last_step(make):
    x = torch.zeros(6, 2, 3)
    x[0, 0, 0] = math.nan
    assert make()(x)[-1, :, 0].isnan().tolist() == [True, False]
    for index in range(len(list(make().parameters()))):
        layer = make()
        list(layer.parameters())[index].data.view(-1)[0] = math.nan
        assert layer(torch.ones(6, 2, 3))[-1].isnan().any()


@each(ALL)
def test_under_autocast_the_membrane_stays_in_float32(make):
    with torch.autocast("cpu"):
        spikes, charges = traced(
            make(backend="reference") if make in (snn.IF, snn.PLIF) else make(), currents().bfloat16()
        )
    assert (spikes.dtype, charges.dtype) == (torch.bfloat16, torch.float32)


@each(ALL)
def test_it_compiles_to_one_graph(make):
    torch.compiler.reset()
    layer, x = make(norm=snn.BatchNorm(3), threshold=0.5).double(), currents()
    inputs = (x, *layer.parameters())
    assert_same(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x), inputs, inputs)


def test_no_checkpoint_makes_if_leak():
    layer = snn.IF()
    layer.load_state_dict(snn.LIF(leak=0.5).state_dict(), strict=False)
    assert layer.leak == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: snn.PSN(4).scan(torch.zeros(4, 1)), "^neuron=psn cannot stream"),
        (lambda: snn.PSN(4)(torch.zeros(3, 1)), "^timesteps=3"),
        (lambda: snn.Recurrent(snn.PSN(4), 3), "^neuron=PSN cannot be recurrent"),
        (lambda: snn.Recurrent(snn.Activation(torch.nn.ReLU()), 3), "^neuron=ReLU cannot be recurrent"),
        (lambda: recurrent()(torch.zeros(2, 2, 4)), r"\[T, B, 3, ...\]"),
        (lambda: snn.PLIF(tau=1.0), "^tau="),
        (lambda: snn.ALIF(adaptation=-1), "^adaptation="),
        (lambda: snn.CubaLIF(synaptic_leak=2), "^synaptic_leak="),
        (lambda: snn.Dropout(1.0), "^p="),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_the_leaky_integrator_sums_and_is_no_neuron():
    layer, x = snn.LeakyIntegrator(0.5), torch.tensor([[4.0], [1.0], [-2.0]])
    assert layer(x).flatten().tolist() == [4, 3, -0.5]
    assert layer.scan(x[1:], layer.scan(x[:1])[1])[0].flatten().tolist() == [3, -0.5]
    assert not neuron_layers(layer)


def test_dropout_keeps_its_mask_over_steps_and_pieces():
    layer, x = snn.Dropout(0.75), torch.ones(3, 2, 2000)
    first, state = layer.scan(x)
    steps = torch.cat([first, layer.scan(x, state)[0]])
    assert (steps == steps[0]).all()
    assert steps.unique().tolist() == [0, 4]
    assert steps.mean().item() == pytest.approx(1, abs=0.1)
    assert not torch.equal(steps[0, 0], steps[0, 1])
    assert not torch.equal(layer(x), layer(x))
    assert layer(x * math.nan).isnan().all()
    assert layer.eval()(x) is x


def test_a_new_psn_fires_on_a_static_input_whatever_the_seed():
    x = torch.linspace(-3, 3, 100).expand(4, -1)
    for seed in range(200):
        torch.manual_seed(seed)
        assert snn.PSN(4)(x).mean() > 0.05
