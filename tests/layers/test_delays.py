"""Synapses with learnable delays, against their equations as a plain loop."""

import copy
import math

import pytest
import torch

import snn
from snn.analysis.counting import count_operations
from snn.analysis.robustness import quantize, with_quantized_weights
from snn.errors import InputError
from snn.layers.synapses import DelayedLinear, narrow_delays
from snn.ops.convolution import convolve_causal, convolve_spectra, spectra_win
from snn.optim.optimizers import adamw, muon, sgd


def by_the_equations(layer, x):
    y = torch.zeros(*x.shape[:2], layer.out_features, dtype=x.dtype) + layer.bias
    for o in range(layer.out_features):
        for i in range(layer.in_features):
            delay, lags = layer.delay[o, i], range(layer.max_delay + 1)
            if layer.training:
                taps = [torch.exp(-((k - delay) ** 2) / (2 * layer.sigma**2)) for k in lags]
            else:
                taps = [float(k == round(delay.item())) for k in lags]
            total = sum(taps)
            for k in lags[: len(x)]:
                y[k:, :, o] += layer.weight[o, i] * taps[k] / total * x[: len(x) - k, :, i]
    return y


@pytest.mark.parametrize(("steps", "batch", "spectral"), [(1, 2, False), (20, 3, False), (32, 16, True), (95, 6, True)])
@pytest.mark.parametrize("sigma", [4.0, 0.5, None])
def test_outputs_and_gradients_are_those_of_the_equations(steps, batch, spectral, sigma):
    layer = DelayedLinear(3, 2, 8).double().train(sigma is not None)
    layer.sigma.fill_(sigma or 1)
    x = torch.randn(steps, batch, 3, dtype=torch.float64, requires_grad=True)
    assert spectra_win(torch.empty(steps + 8, batch, 3), torch.empty(9, 2, 3)) == spectral
    leaves, upstream = [x, layer.weight, layer.bias, *([layer.delay] if sigma else [])], torch.randn(steps, batch, 2)
    ours, theirs = (
        (y, *torch.autograd.grad((y * upstream).sum(), leaves)) for y in (layer(x), by_the_equations(layer, x))
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-11)


def test_a_spike_arrives_after_its_delay():
    layer = DelayedLinear(1, 3, 4, bias=False).eval()
    layer.weight.data, layer.delay.data = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([[-3.0], [1.6], [9.0]])
    y = layer(torch.tensor([0.0, 1, 0, 0, 0, 0]).view(6, 1, 1))
    assert y[:, 0].T.tolist() == [[0, 1, 0, 0, 0, 0], [0, 0, 0, 2, 0, 0], [0, 0, 0, 0, 0, 3]]


def test_the_spectra_give_the_convolution_at_any_size():
    for _ in range(30):
        steps, taps, batch, inputs, outputs = (int(torch.randint(1, high, ())) for high in (90, 12, 4, 4, 4))
        x, kernel = torch.randn(steps + taps - 1, batch, inputs), torch.randn(taps, outputs, inputs)
        torch.testing.assert_close(convolve_spectra(x, kernel), convolve_causal(x, kernel), rtol=0, atol=2e-5)


@pytest.mark.parametrize("training", [False, True])
def test_pieces_equal_one_go_and_later_steps_change_nothing(training):
    layer, x = DelayedLinear(3, 2, 8).train(training), torch.randn(40, 16, 3)
    state, pieces = None, []
    for piece in x.split([1, 3, 34, 2]):
        y, state = layer.scan(piece, state)
        pieces.append(y)
    torch.testing.assert_close(torch.cat(pieces), layer(x))
    torch.testing.assert_close(layer(x[:11]), layer(x)[:11])
    with pytest.raises(InputError, match="state=None"):
        layer.scan(x[:, :1], state)


def test_a_very_narrow_gaussian_and_fixed_delays_are_the_rounded_tap():
    layer, x = DelayedLinear(5, 4, 8), torch.randn(12, 2, 5)
    fixed = DelayedLinear(5, 4, 8, learn_delays=False)
    fixed.load_state_dict(layer.state_dict())
    layer.sigma.fill_(1e-3)
    torch.testing.assert_close(layer(x), fixed(x))
    assert torch.equal(layer.eval()(x), fixed(x))


@pytest.mark.parametrize("start", [-0.5, 0.0, 8.0, 8.5])
def test_a_delay_leaves_its_bound_and_finds_the_lag(start):
    layer, x = DelayedLinear(1, 1, 8, bias=False), torch.randn(40, 8, 1)
    layer.weight.data.fill_(1), layer.delay.data.fill_(start)
    optimizer = torch.optim.Adam([layer.delay], lr=0.2)
    for epoch in range(80):
        narrow_delays(layer, epoch, 240)
        optimizer.zero_grad()
        (layer(x)[3:] - x[:-3]).square().mean().backward()
        optimizer.step()
    assert layer.rounded_delays().item() == 3


@pytest.mark.parametrize(("anneal_epochs", "end"), [(0.25, 10), (4, 4)])
def test_sigma_falls_geometrically_and_never_rises(anneal_epochs, end):
    layer, seen = DelayedLinear(1, 1, anneal_epochs=anneal_epochs), []
    for epoch in (0, end / 2, end, 39, 0):
        narrow_delays(layer, epoch, 40)
        seen.append(layer.state_dict()["sigma"].item())
    assert seen == pytest.approx([12, math.sqrt(12 * 0.5), 0.5, 0.5, 0.5])


def test_compiled_code_follows_sigma_without_compiling_again():
    torch.compiler.reset()
    layer, x = DelayedLinear(3, 2, 8), torch.randn(40, 16, 3)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    wide = compiled(x)
    narrow_delays(compiled, 1, 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x), layer(x))
    assert not torch.allclose(wide, layer(x), atol=0.01)


@pytest.mark.parametrize("make", [adamw, muon, sgd])
@pytest.mark.parametrize(("given", "rate"), [(None, 0.5), (0.2, 0.2)])
def test_delays_have_a_rate_of_their_own_and_no_decay(make, given, rate):
    layer = DelayedLinear(3, 2, bias=False)
    groups = make(layer, lr=0.01, weight_decay=0.1, delay_lr=given).param_groups
    found = {id(p): (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    assert found == {id(layer.weight): (0.01, 0.1), id(layer.delay): (rate, 0)}


def small(**options):
    torch.manual_seed(0)
    return snn.models.delay_mlp(7, (), 3, 30, hidden=(6,), norm=None, **options).eval()


def test_without_delays_the_model_is_the_mlp():
    ours = small(max_delay=0, neuron=snn.LIF)
    torch.manual_seed(0)
    torch.testing.assert_close(ours.state_dict(), snn.models.mlp(7, (), 3, 30, hidden=(6,), norm=None).state_dict())
    assert [key for key in small(delay_readout=False).state_dict() if "delay" in key] == ["fc1.delay"]


def test_the_default_gain_is_2_before_spikes_without_a_norm():
    default, plain = small(), small(init_gain=1.0)
    assert torch.equal(default.fc1.weight, 2 * plain.fc1.weight)
    assert torch.equal(default.fc2.weight, plain.fc2.weight)


def test_a_spike_costs_one_operation_for_each_connection():
    model, x = small(), (torch.rand(30, 4, 7) < 0.3).float()
    with snn.record(model) as trace, count_operations(model) as operations:
        model(x)
    counts = operations.by_layer()
    assert counts["fc1"]["accumulates"] == 6 * x.sum()
    assert counts["fc2"]["accumulates"] == 3 * trace.spikes["neuron1"].sum() > 0
    assert counts["fc1"]["dense"] == 6 * x.numel()
    assert not operations.omissions


def test_quantisation_reaches_the_weights():
    model, x = small(), torch.randn(30, 4, 7)
    rounded = copy.deepcopy(model)
    for layer in (rounded.fc1, rounded.fc2):
        layer.weight.data = quantize(layer.weight.data, 2)
    assert torch.equal(with_quantized_weights(model, x, 2), rounded(x))
    assert not torch.equal(model(x), rounded(x))


@pytest.mark.parametrize("shape", [(5, 3), (5, 2, 4), (5, 2, 3, 1)])
def test_another_shape_is_refused(shape):
    with pytest.raises(InputError, match=r"expects \[T, B, 3\]"):
        DelayedLinear(3, 2)(torch.zeros(shape))


@pytest.mark.parametrize(("inputs", "outputs"), [(32, 1), (1, 32), (1, 1)])
def test_a_single_input_or_output_has_its_gradient(inputs, outputs):
    layer, x = DelayedLinear(inputs, outputs, 24, learn_delays=False), torch.randn(20, 8, inputs)
    layer(x).sum().backward()
    arrived = torch.cat([x.sum(1).cumsum(0).flip(0), torch.zeros(5, inputs)])  # by delay, the input that gets through
    torch.testing.assert_close(layer.weight.grad, arrived.gather(0, layer.rounded_delays().long()), atol=1e-4, rtol=0)
