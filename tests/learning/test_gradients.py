"""Each rule's gradients, against a separate derivation, SpikingJelly, and BPTT where they must agree."""

import copy
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import snn
from snn.conversion.spiking import RateMaxPool
from snn.layers import image_layers, rewiring
from snn.layers.passes import asking
from snn.learning.base import BPTT
from snn.learning.rate import RateBased
from snn.learning.truncated import OTTT, SLTT, Truncated
from tests.learning.plain import EPS, LEAK, SLOPE, Plain

T, LABELS = 6, torch.arange(5) % 3
EXACT = {"rtol": 1e-8, "atol": 1e-11}


class Learner:
    unlogged = staticmethod(nullcontext)
    backward = staticmethod(torch.Tensor.backward)
    lengths = None

    def __init__(self, model):
        self.model, self.forward = model, partial(model, per_step=True)

    def scan(self, inputs, state, last=True):
        return self.model.scan(inputs, state)

    def loss(self, steps, targets, start=0):
        return F.cross_entropy(steps.mean(0), targets)

    def part_of_loss(self, steps, targets, start, total):
        return self.loss(steps, targets) * len(steps) / total


def learn(rule, model, inputs, labels=LABELS):
    rule.prepare(model)
    return rule(Learner(model), inputs, labels).detach()


def gradients(model):
    return {key: value.grad for key, value in model.named_parameters()}


def lif(**options):
    return snn.LIF(leak=LEAK, surrogate=snn.surrogate.Sigmoid(SLOPE), relative=False, **options)


def network(norm, neuron=lif, width=4, side=4, bias=True, steps=T):
    layers = {
        "synapse0": snn.OverTime(nn.Identity(), nn.Conv2d(2, width, 3, padding=1, bias=False)),
        "neuron0": neuron(norm=norm(width, steps)),
        "synapse1": snn.OverTime(nn.AvgPool2d(2), nn.Conv2d(width, width, 3, padding=1, bias=bias)),
        "neuron1": neuron(norm=norm(width, steps)),
        "synapse2": snn.OverTime(nn.Flatten(), nn.Linear(width * side**2 // 4, 3)),
    }
    model = snn.models.Network(layers, (2, side, side), steps).double()
    for key, value in model.named_parameters():
        value.data += 0.2 * torch.rand_like(value) if ".norm." in key else 0
    return model


def check(model, plain, steps, expected):
    torch.testing.assert_close(steps, expected, **EXACT)
    wanted = {key: value.grad for key, value in plain.values.items()}
    torch.testing.assert_close(gradients(model), wanted, **EXACT)
    assert all(grad.abs().max() > 1e-4 for key, grad in wanted.items() if key != "synapse1.1.bias")
    running = [[norm.running_mean, norm.running_var] for norm in (model.neuron0.norm, model.neuron1.norm)]
    torch.testing.assert_close(running, plain.running, **EXACT)


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize(
    ("rule", "norm", "options"),
    [
        (partial(Truncated, 4), snn.BNTT, {"window": 4}),
        *((SLTT, norm, {}) for norm in (snn.BNTT, snn.TdBN)),
        *((OTTT, norm, {"decay": LEAK}) for norm in (snn.BNTT, snn.TdBN)),
        (partial(OTTT, 0.3), snn.BNTT, {"decay": 0.3}),
    ],
)
def test_the_online_rules_follow_their_equations(backend, rule, norm, options, static):
    model = network(partial(norm, eps=EPS), partial(lif, backend=backend))
    x = torch.randn(*([] if static else [T]), 5, 2, 4, 4).double()
    plain = Plain(model, per_step=norm is snn.BNTT)
    check(model, plain, learn(rule(), model, x), plain.online(x.expand(T, 5, 2, 4, 4), LABELS, **options))


@pytest.mark.parametrize(
    ("norm", "reset", "detached", "static"),
    [
        (snn.BNTT, "soft", True, True),
        (snn.TdBN, "soft", True, False),
        (snn.BNTT, "soft", False, False),
        (snn.BatchNorm, "hard", False, True),
    ],
)
def test_rate_based_backpropagation_follows_its_equations(backend, norm, reset, detached, static):
    model = network(partial(norm, eps=EPS), partial(lif, backend=backend, reset=reset, detach_reset=detached))
    x = torch.randn(*([] if static else [T]), 5, 2, 4, 4).double()
    plain = Plain(model, per_step=norm is snn.BNTT)
    expected = plain.rate(x.expand(T, 5, 2, 4, 4), LABELS, reset, detached)
    check(model, plain, learn(RateBased(), model, x), expected)


class Mine(snn.StepNeuron):
    variables = 2

    def __init__(self, **options):
        super().__init__(learn_leak=True, leak=0.8, detach_reset=False, **options)
        self.declare("gain", torch.rand(8), axes="C", bounds=(0, 1))
        self.offset = nn.Parameter(torch.tensor(0.1))

    def initial_state(self, x):
        return torch.full_like(x, 0.3), torch.zeros_like(x)

    def step(self, x, state, threshold, leak, gain, t):
        u, a = state
        h = leak * u + x * (1 + 0.1 * t) - gain * a.tanh()
        s = self.fire(h, threshold + self.offset)
        return s, h, (self.discharge(h, s, threshold), 0.9 * a + s)


NEURONS = {
    "mine": Mine,
    "plif": snn.PLIF,
    "alif": snn.ALIF,
    "ilif": partial(snn.ILIF, learn_threshold=True),
    "reference": partial(Mine, backend="reference"),
}


@pytest.mark.parametrize("neuron", NEURONS)
def test_the_rate_of_one_layer_under_a_constant_input_has_bptts_gradient(neuron):
    layers = {
        "fc1": snn.OverTime(nn.Linear(3, 8)),
        "norm": snn.BatchNorm(8),
        "neuron": NEURONS[neuron](),
        "dropout": snn.Dropout(0.3),
        "fc2": snn.OverTime(nn.Linear(8, 3)),
    }
    ours, x = snn.models.Network(layers, (3,), T).double(), torch.randn(5, 3).double()
    bptt, outputs = copy.deepcopy(ours), []
    for rule, model in ((RateBased(), ours), (BPTT(), bptt)):
        torch.manual_seed(1)
        outputs.append(learn(rule, model, x))
    torch.testing.assert_close(*outputs, **EXACT)
    torch.testing.assert_close(gradients(ours), gradients(bptt), **EXACT)
    assert all(value.grad.any() for value in ours.neuron.parameters())


@pytest.mark.parametrize(("rule", "calls"), [(partial(Truncated, 4), 2), (SLTT, T), (OTTT, T)])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_static_input_passes_the_first_synapse_once_unless_it_has_a_hook(rule, calls, autocast, monkeypatch):
    model, x, hook = network(snn.BNTT).float(), torch.randn(5, 2, 4, 4), Mock(return_value=None)
    model = snn.models.Network({"body": snn.Sequential(*[*model.children()][1:])}, (2, 4, 4), T)
    hooked = copy.deepcopy(model)
    hooked.body[0][1].register_forward_hook(hook)
    with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
        expected = learn(rule(), hooked, x)
        monkeypatch.setattr(F, "conv2d", convolve := Mock(wraps=F.conv2d))
        torch.testing.assert_close(learn(rule(), model, x), expected)
    assert hook.call_count == calls
    assert sum(call.args[1].shape[1] == 2 for call in convolve.call_args_list) == 1
    for ours, theirs in zip(gradients(model).values(), gradients(hooked).values(), strict=True):
        assert (ours - theirs).norm() <= (0.02 if autocast else 1e-5) * theirs.norm() + 1e-6


@pytest.mark.parametrize("nested", [False, True])
def test_a_batch_goes_on_if_only_its_first_window_is_compiled(nested, monkeypatch):
    model, x = network(snn.BNTT), torch.randn(5, 2, 4, 4).double()
    if nested:
        model = snn.models.Network({"body": snn.Sequential(*[*model.children()][1:])}, (2, 4, 4), T)
    expected = learn(SLTT(), plain := copy.deepcopy(model), x)

    def scan(self, inputs, state, last=True):  # As when torch.compile has reached its limit of recompilations.
        with asking(run_stem=None) if state is None else nullcontext():
            return model.scan(inputs, state)

    monkeypatch.setattr(Learner, "scan", scan)
    torch.testing.assert_close(learn(SLTT(), model, x), expected, **EXACT)
    torch.testing.assert_close(gradients(model), gradients(plain), **EXACT)


class Checkpointed(snn.Stateful):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def scan(self, x, state=None):
        return checkpoint(self.layer.scan, x, state, use_reentrant=False)


class Wiping(Checkpointed):
    def scan(self, x, state=None):
        y, later = self.layer.scan(x, state)
        if state is not None:
            state[0].zero_()
        return y, later


def test_a_users_scan_may_write_to_the_state_that_it_has_passed_on():
    plain, x = network(snn.BNTT), torch.randn(5, 2, 4, 4).double()
    ours = copy.deepcopy(plain)
    ours.neuron1 = Wiping(ours.neuron1)
    torch.testing.assert_close(learn(SLTT(), ours, x), learn(SLTT(), plain, x), **EXACT)
    torch.testing.assert_close([*gradients(ours).values()], [*gradients(plain).values()], **EXACT)


def test_a_checkpoint_repeats_the_step_on_the_rates():
    plain, x = network(snn.BNTT), torch.randn(5, 2, 4, 4).double()
    ours = copy.deepcopy(plain)
    ours.neuron1 = Checkpointed(ours.neuron1)
    torch.testing.assert_close(learn(RateBased(), ours, x), learn(RateBased(), plain, x), **EXACT)
    torch.testing.assert_close([*gradients(ours).values()], [*gradients(plain).values()], **EXACT)


def test_a_converted_max_pool_passes_on_the_highest_rate():
    layers = {
        "conv": snn.OverTime(nn.Conv2d(2, 4, 3, padding=1)),
        "neuron": lif(threshold=0.5, backend="reference"),
        "pool": RateMaxPool(nn.MaxPool2d(2)),
        "fc": snn.OverTime(nn.Flatten(), nn.Linear(16, 3)),
    }
    # With 8 steps the rates are exact, so both break ties alike.
    ours, x = snn.models.Network(layers, (2, 4, 4), 8).double(), torch.randn(5, 2, 4, 4).double()
    bptt = copy.deepcopy(ours)
    torch.testing.assert_close(learn(RateBased(), ours, x), learn(BPTT(), bptt, x), **EXACT)
    torch.testing.assert_close(gradients(ours), gradients(bptt), **EXACT)


def test_each_steps_threshold_gets_an_equal_share_of_a_rates_gradient():
    shared, each = (network(snn.BNTT, partial(lif, threshold_steps=steps)) for steps in (None, T))
    each.load_state_dict({key: v for key, v in shared.state_dict().items() if "threshold" not in key}, strict=False)
    x = torch.randn(5, 2, 4, 4).double()
    for model in (shared, each):
        learn(RateBased(), model, x)
    torch.testing.assert_close(each.neuron0.threshold.grad, shared.neuron0.threshold.grad.expand(T) / T, **EXACT)


@pytest.mark.parametrize("rule", [SLTT, OTTT])
def test_they_match_spikingjelly(rule):
    pytest.importorskip("spikingjelly")
    from spikingjelly.activation_based import layer, neuron, surrogate

    model = network(snn.Norm, partial(lif, learn_threshold=False, threshold=0.25, inclusive=True))
    kind, container = (
        (neuron.OTTTLIFNode, layer.OTTTSequential) if rule is OTTT else (neuron.SLTTLIFNode, nn.Sequential)
    )
    node = partial(kind, 1 / (1 - LEAK), False, 0.25, None, surrogate.Sigmoid(SLOPE), detach_reset=True)
    first, second, third = (copy.deepcopy(getattr(model, f"synapse{number}")) for number in range(3))
    theirs = container(*first, node(), *second, node(), *third)
    x = torch.randn(5, 2, 4, 4).double()
    for _ in range(T):
        (F.cross_entropy(theirs(x), LABELS) / T).backward()
    learn(rule(), model, x)
    torch.testing.assert_close([*gradients(model).values()], [*gradients(theirs).values()], **EXACT)


@pytest.mark.parametrize(
    ("options", "autocast", "repeats"),
    [
        ({"kernel_size": 3, "padding": 1}, False, False),
        ({"kernel_size": 3, "padding": 1, "padding_mode": "reflect"}, False, True),
        ({"kernel_size": 3, "padding": 1, "padding_mode": "circular"}, False, True),
        ({"kernel_size": 1}, True, None),
    ],
)
def test_ottt_runs_a_synapse_again_only_if_it_saves_a_copy(options, autocast, repeats, monkeypatch):
    """A user's hook makes the container call the layer, which then always runs on its trace too."""
    model, x, again = network(snn.BNTT).float(), torch.randn(T, 5, 2, 4, 4), Mock(wraps=rewiring._again)
    model.synapse1[1] = nn.Conv2d(4, 4, **options)
    called = copy.deepcopy(model)
    for layer in (called.synapse1[1], called.synapse2[1]):
        layer.register_forward_hook(lambda *_: None)
    with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
        learn(OTTT(), called, x)
        monkeypatch.setattr(rewiring, "_again", again)
        learn(OTTT(), model, x)
    torch.testing.assert_close(gradients(model), gradients(called), **({"atol": 1e-2, "rtol": 0} if autocast else {}))
    assert repeats in (None, again.called)


@pytest.mark.parametrize("rule", [OTTT, RateBased])
def test_the_fusions_of_a_large_layer_change_no_gradient(rule, monkeypatch):
    """Winograd's method, spikes kept as bits, and synapses that are computed again."""
    monkeypatch.setattr(image_layers, "winograd_wins", lambda x, *_: x.shape[1] == 32)
    model = network(snn.BNTT, width=32, side=32, bias=False, steps=3).float()
    reference, x, labels = copy.deepcopy(model), torch.randn(8, 2, 32, 32), torch.arange(8) % 3
    reference.use_reference()
    model.recompute = True
    for each in (model, reference):
        learn(rule(), each, x, labels)
    for key, expected in gradients(reference).items():
        assert (gradients(model)[key] - expected).norm() < 0.01 * expected.norm(), key
