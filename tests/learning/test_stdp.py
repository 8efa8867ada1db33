"""STDP against one pair of spikes, a loop over the steps, and SpikingJelly; and the trainer's updates against it."""

import copy
import math
import random
import signal
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import snn
from snn.errors import InputError
from snn.learning.stdp import STDPRule
from snn.private import tree_map_only

equal = lambda ours, theirs: torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10)  # noqa: E731


def spikes(*shape):
    return (torch.rand(shape) < 0.3).double()


@pytest.mark.parametrize("lag", [-7, -1, 0, 1, 4])
def test_one_pair_of_spikes_traces_the_window(lag):
    pre, post = torch.zeros(2, 16, 1, 1, dtype=torch.float64)
    pre[8], post[8 + lag] = 1, 1
    change = snn.STDP(a_plus=0.5, a_minus=0.2, tau_pre=10, tau_post=3).change(nn.Linear(1, 1).double(), pre, post)
    assert change.item() == pytest.approx((lag >= 0) * 0.5 * math.exp(-lag / 10) - (lag <= 0) * 0.2 * math.exp(lag / 3))


def by_steps(rule, layer, forward, pre, post, reward):
    """For one sample. Autograd tells which input meets which output at a weight."""

    def outer(inputs, outputs):
        return torch.autograd.grad(forward(inputs[None]), layer.weight, outputs[None])[0]

    def advance(trace, fired):
        return torch.where(fired > 0, 1, trace) if rule.nearest else trace + fired

    weight, (low, high) = layer.weight.detach(), rule.bounds or (0, 0)
    up, down = (high - weight) ** rule.mu, (weight - low) ** rule.mu
    x = slow_x = 0 * pre[0]
    y = slow_y = 0 * post[0]
    change = eligibility = 0
    for p, q, r in zip(pre, post, reward, strict=True):
        x, y = advance(x * math.exp(-1 / rule.tau_pre), p), advance(y * math.exp(-1 / rule.tau_post), q)
        slow_x, slow_y = slow_x * math.exp(-1 / rule.tau_pre_slow), slow_y * math.exp(-1 / rule.tau_post_slow)
        step = up * outer(x, q * (rule.a_plus + rule.triplet_plus * slow_y))
        step -= down * outer(p * (rule.a_minus + rule.triplet_minus * slow_x), y)
        slow_x, slow_y = advance(slow_x, p), advance(slow_y, q)
        eligibility = step + (math.exp(-1 / rule.tau_eligibility) * eligibility if rule.tau_eligibility else 0)
        change = change + r * eligibility
    return change


SYNAPSES = [
    lambda: (nn.Linear(5, 3), [5]),
    lambda: (nn.Linear(5, 3), [2, 5]),
    lambda: (nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), [4, 8]),
    lambda: (nn.Conv2d(2, 3, (2, 3), padding="same", dilation=(1, 2), padding_mode="circular"), [2, 4, 5]),
    lambda: (nn.Conv2d(2, 3, 3, stride=(2, 1), padding=(0, 1), padding_mode="reflect"), [2, 6, 4]),
    lambda: (nn.Conv3d(2, 2, 2, padding="valid", groups=2), [2, 3, 4, 3]),
    lambda: (snn.Recurrent(snn.LIF(), 4), [4]),
    lambda: (snn.Recurrent(snn.LIF(), 3), [3, 3, 2]),
    lambda: (snn.Recurrent(snn.LIF(), 2, nn.Conv2d(2, 2, 3, padding=1)), [2, 3, 4]),
]


@pytest.mark.parametrize("seed", range(5 * len(SYNAPSES)))
def test_any_options_give_what_a_loop_over_the_steps_gives_also_in_pieces(seed):
    draw, (synapse, shape) = random.Random(seed), SYNAPSES[torch.manual_seed(seed).initial_seed() % len(SYNAPSES)]()
    keys = {name: draw.uniform(1, 9) for name in ("tau_pre", "tau_post", "tau_pre_slow", "tau_post_slow")}
    keys |= {name: draw.random() for name in ("a_plus", "a_minus")} | {"nearest": draw.random() < 0.5}
    keys |= {name: draw.choice([0, 0.3]) for name in ("triplet_plus", "triplet_minus")}
    reward = draw.choice([None, torch.tensor(-0.7), torch.randn(3), torch.randn(7, 3)])
    keys["tau_eligibility"] = None if reward is None else draw.choice([None, 4])
    rule, lengths = snn.STDP(**keys, bounds=(-1, 2), mu=draw.choice([0, 0.5, 1])), draw.choice([None, [7, 2, 5]])
    pre = arriving = spikes(7, 3, *shape)
    layer = forward = synapse.double()
    if isinstance(synapse, snn.Recurrent):
        layer = forward = synapse.feedback
        arriving = torch.cat([0 * pre[:1], pre[:-1]])
        if isinstance(layer, nn.Linear):
            forward = lambda x: layer(x.movedim(1, -1)).movedim(-1, 1)  # noqa: E731
    post, rewards = spikes(7, *forward(pre[0]).shape), torch.ones(7, 3) * (1 if reward is None else reward)
    expected = sum(
        by_steps(rule, layer, forward, arriving[:steps, n], post[:steps, n], rewards[:steps, n])
        for n, steps in enumerate(lengths or [7] * 3)
    )
    assert expected.any()
    equal(rule.change(synapse, pre, post, reward=reward, lengths=lengths), expected)
    traces, pieces = {}, []
    for piece in (slice(0, 3), slice(3, 4), slice(4, 7)):
        given = {"reward": rewards[piece], "lengths": lengths and [n - piece.start for n in lengths]}
        pieces.append(rule.change(synapse, pre[piece], post[piece], traces=traces, **given))
    equal(sum(pieces), expected)


@pytest.mark.parametrize("kind", ["dense", "conv1d", "conv2d", "reward", "eligibility"])
def test_spikingjelly_makes_the_same_change(kind):
    learning = pytest.importorskip("spikingjelly.activation_based.learning")
    torch.manual_seed(0)
    convolutions = {"conv1d": (nn.Conv1d(3, 4, 3, 2), [2, 3, 9]), "conv2d": (nn.Conv2d(3, 4, 3, 2, 1), [2, 3, 6, 7])}
    synapse, shape = convolutions.get(kind, (nn.Linear(6, 4), [6] if kind == "eligibility" else [2, 6]))
    pre, neuron, rewarded = spikes(12, *shape), nn.Identity(), kind in ("reward", "eligibility")
    post, reward = spikes(12, *synapse.double()(pre[0]).shape), torch.randn(12, *shape[:-1]).double()
    theirs = {"reward": learning.MSTDPLearner, "eligibility": learning.MSTDPETLearner}.get(kind, learning.STDPLearner)
    soft = {"f_pre": lambda w: 0.2 * (w + 1), "f_post": lambda w: 0.5 * (1 - w)}
    learner, expected = theirs("s", synapse, neuron, 3.0, 5.0, *[4.0] * (kind == "eligibility"), **soft), 0
    for p, q, r in zip(pre, post, reward, strict=True):
        synapse(p), neuron(q)
        expected = expected + learner.step(*[r] * rewarded, on_grad=False)
    # Unrewarded, it decays by 1 - 1 / τ. Its reward meets the change of the step before, and that trace takes 1 / τ.
    taus = {name: tau if rewarded else -1 / math.log(1 - 1 / tau) for name, tau in (("tau_pre", 3), ("tau_post", 5))}
    reward = torch.cat([reward[1:], 0 * reward[:1]]) if rewarded else None
    if kind == "eligibility":
        pre, post, reward, taus["tau_eligibility"] = pre[:, None], post[:, None], reward[:, None] / 4, 4
    rule = snn.STDP(a_plus=0.5, a_minus=0.2, bounds=(-1, 1), mu=1, **taus)
    equal(rule.change(synapse, pre, post, reward=reward), expected)


def test_signed_weights_are_clipped_only_to_given_bounds():
    synapse = nn.Linear(3, 1)
    synapse.weight.data = torch.tensor([[-2.0, 0.0, 2.0]])
    snn.STDP().apply(synapse, torch.full((1, 3), 0.5))
    assert synapse.weight.tolist() == [[-1.5, 0.5, 2.5]]
    soft = snn.STDP(bounds=(0, 1), mu=0.5)
    assert soft.change(synapse, spikes(9, 2, 3), spikes(9, 2, 1)).isfinite().all()
    soft.apply(synapse, torch.full((1, 3), 0.25))
    assert synapse.weight.tolist() == [[0, 0.75, 1]]


def test_mixed_precision_leaves_the_change_as_it_is():
    synapse, pre, post = nn.Linear(5, 3), spikes(30, 2, 5), spikes(30, 2, 3)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        change = snn.STDP().change(synapse, pre.bfloat16(), post.bool())
    assert torch.equal(change, snn.STDP().change(synapse, pre, post))


@pytest.mark.parametrize(
    ("keys", "given", "reason"),
    [
        ({"mu": 1}, {}, "bounds=None"),
        ({"bounds": (1, 0)}, {}, "bounds="),
        ({"tau_pre": 0}, {}, "tau_pre=0"),
        ({"tau_eligibility": 5}, {}, "reward is missing"),
        ({}, {"reward": torch.ones(4)}, r"reward is \[4\]"),
        ({}, {"lengths": [1]}, "lengths"),
        ({}, {"post": torch.ones(2, 4, 3)}, "input and output"),
        ({}, {"synapse": nn.Conv1d(5, 3, 1)}, "input and output"),
        ({}, {"synapse": snn.DelayedLinear(5, 3)}, "DelayedLinear"),
    ],
)
def test_bad_input_is_refused(keys, given, reason):
    usual = {"synapse": nn.Linear(5, 3), "pre": torch.ones(4, 2, 5), "post": torch.ones(4, 2, 3)}
    with pytest.raises(InputError, match=reason):
        snn.STDP(**keys).change(**usual | given)


class Own(nn.Module):
    """One module serves as both layers of neurons, and a synapse is registered out of order."""

    def __init__(self, style="whole"):
        super().__init__()
        self.out, self.b, self.a = nn.Linear(8, 2), nn.Linear(8, 8), nn.Linear(6, 8)
        self.lif, self.style = snn.LIF(0.2, backend="reference"), style

    def forward(self, x):
        if self.style == "batch first":
            lif, x = snn.BatchFirst(self.lif), x.transpose(0, 1)
            return self.out(lif(self.b(lif(self.a(x))))).transpose(0, 1)
        x = self.lif(self.a(x))
        if self.style == "whole":
            return self.out(self.lif(self.b(x)))
        state, steps = None, []
        for step in x:
            fired, state = self.lif.scan(self.b(step)[None], state)
            steps.append(fired)
        return self.out(torch.cat(steps))


KEYS = {"a_plus": 0.3, "a_minus": 0.1, "tau_pre": 3.0}


def one_update(net, x, y, tmp_path, config):
    rule = {"rule": "stdp"} | {f"rule.{key}": value for key, value in KEYS.items()}
    once = {"trainer.epochs": 1, "scheduler": "constant", "data.val_fraction": 0, "precision": "fp32"}
    run = snn.fit(rule | once | {"run_dir": str(tmp_path)} | config, model=copy.deepcopy(net), data=((x, y), (x, y)))
    return run.model


@pytest.mark.parametrize(
    ("style", "config"),
    [
        ("whole", {"optimizer": "sgd", "optimizer.weight_decay": 0.5, "trainer.clip_grad_norm": 1e-3}),
        ("steps", {"data.batch_size": 2, "trainer.accumulate": 4, "rule.reward": True, "data.layout": "NTF"}),
        ("batch first", {"rule.layers": ["all"], "trainer.train_only": ["b.weight"]}),
    ],
)
def test_an_update_of_a_users_network_is_the_mean_change_whatever_the_optimiser_does(style, config, tmp_path):
    torch.manual_seed(0)
    net, y, lengths = Own(style), torch.arange(8) % 2, [5] * 8 if style == "steps" else [5, 3, 4, 5, 2, 5, 5, 4]
    samples = [spikes(length, 6).float() for length in lengths]
    model = one_update(net, samples, y, tmp_path, config)
    rule, changes = snn.STDP(**KEYS), {"a": 0, "b": 0}
    for sample, label in zip(samples, y, strict=True):
        first = net.lif(net.a(x := model.preprocess(sample[:, None])))
        second = net.lif(net.b(first))
        sign = -1 if config.get("rule.reward") and net.out(second).mean(0).argmax() != label else 1
        changes["a"] += sign * rule.change(net.a, x, first) / len(x) / 8
        changes["b"] += sign * rule.change(net.b, first, second) / len(x) / 8
    assert changes["b"].abs().max() > 1e-3
    torch.testing.assert_close(model.body.b.weight, net.b.weight + changes["b"])
    everything = "rule.layers" in config
    assert torch.allclose(model.body.a.weight, net.a.weight + changes["a"], atol=1e-6) == everything
    assert torch.equal(model.body.out.weight, net.out.weight) == everything


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.wiring = nn.Linear(6, 6), nn.Linear(6, 6), wiring
        self.one, self.two = snn.LIF(0.2, backend="reference"), snn.LIF(0.05, backend="reference")

    def forward(self, x):
        """It leaves the pairs of ``a``'s input and the spikes that follow from it."""
        self.pairs = getattr(self, self.wiring)(x)
        return sum(post for _, post in self.pairs)[..., :2]

    def twice(self, x):
        return [(x, first := self.one(self.a(x))), (first, self.two(self.a(first)))]

    def forked(self, x):
        return [(x, self.one(current := self.a(x))), (x, self.two(current))]

    def crossed(self, x):
        current = self.a(x)
        self.one(self.b(x))
        return [(x, self.one(current))]

    def looped(self, x, detach=False):
        state, steps = None, []
        for step in x:
            fired, state = self.one.scan((self.b(step) + (self.a(steps[-1][0]) if steps else 0))[None], state)
            steps, state = [*steps, fired], tree_map_only(torch.Tensor, torch.Tensor.detach, state) if detach else state
        return [(torch.cat([0 * x[:1], *steps[:-1]]), torch.cat(steps))]

    def detached(self, x):
        return self.looped(x, detach=True)

    def early(self, x):
        currents = [self.a(x), self.a(1 - x)]
        return [(x, self.one(current)) for current in currents]


@pytest.mark.parametrize("wiring", ["twice", "forked", "crossed", "looped"])
def test_each_use_of_a_synapse_learns_from_the_neurons_that_it_feeds(wiring, tmp_path):
    torch.manual_seed(0)
    net, expected = Wired(wiring), 0
    samples = [spikes(6 if wiring == "looped" else length, 6).float() for length in (6, 3, 4, 6)]
    config = {"rule.layers": ["a"]} | ({"data.layout": "NTF"} if wiring == "looped" else {})
    model = one_update(net, samples, torch.arange(4) % 2, tmp_path, config)
    for x in samples:
        net(x[:, None])
        expected += sum(snn.STDP(**KEYS).change(net.a, *pair) for pair in net.pairs) / len(x) / 4
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(model.body.a.weight, net.a.weight + expected)


@pytest.mark.parametrize(("wiring", "reason"), [("early", "after each use"), ("detached", "sees one of 4 steps")])
def test_uses_that_cannot_be_followed_are_refused(wiring, reason, tmp_path):
    config = {"rule.layers": ["a"], "data.layout": "NTF"}
    with pytest.raises(InputError, match=reason):
        one_update(Wired(wiring), spikes(4, 4, 6).float(), torch.arange(4) % 2, tmp_path, config)


def test_a_reward_alone_teaches_a_frozen_module_an_association(tmp_path):
    torch.manual_seed(0)
    net, y = snn.Sequential(nn.Linear(20, 4, bias=False), snn.Recurrent(snn.LIF(), 4)), torch.arange(160) % 4
    net.requires_grad_(False)[0].weight.uniform_(0.1, 0.3)
    net[1].feedback.weight.copy_(5 * (torch.eye(4) - 1))  # The neurons compete, so the reward goes to the winner.
    x = (torch.rand(160, 30, 20) < 0.02 + 0.3 * (torch.arange(20) // 5 == y[:, None, None])).float()
    config = {"trainer.epochs": 3, "data.batch_size": 8, "data.layout": "NTF", "data.val_fraction": 0}
    data = (x[:120], y[:120]), (x[120:], y[120:])
    with pytest.raises(InputError, match="no parameter to train"):
        snn.fit(config | {"run_dir": str(tmp_path / "bptt")}, model=net, data=data)
    assert (net(x.transpose(0, 1)).mean(0).argmax(1) == y).float().mean() < 0.4
    config |= {"rule": "stdp", "rule.layers": ["0"], "rule.reward": True, "run_dir": str(tmp_path / "stdp")}
    config |= {"rule.a_plus": 1, "rule.a_minus": 0, "rule.tau_pre": 2, "rule.bounds": [0.1, 0.6]}
    assert snn.fit(config, model=net, data=data).results["test_accuracy"] > 0.8
    assert "rule stdp, with no gradient" in next((tmp_path / "stdp").glob("*.log")).read_text()


def test_a_mixed_image_is_rewarded_for_its_larger_share():
    layers = {"a": nn.Linear(6, 3), "b": snn.LIF(0.1, backend="reference")}
    model, x = snn.models.Network(layers, (6,), 4), spikes(4, 5, 6).float()
    answers, learner = model(x).argmax(1), Mock(model=model, lengths=None, forward=lambda x: model(x, True))
    labels = (answers + torch.tensor([0, 1, 0, 0, 1])) % 3
    expected = snn.STDP(**KEYS).change(model.a, x, model(x, True), reward=torch.tensor([1, -1, 1, 1, -1])) / 20
    expected += model.a.weight.detach()
    (rule := STDPRule(**KEYS, layers=["a"], reward=True)).prepare(model)
    rule(learner, x, 0.1 + 0.7 * torch.eye(3)[labels])
    rule.update(learner, 1)
    torch.testing.assert_close(model.a.weight, expected)


def test_it_goes_on_after_a_callback_has_pruned_another_layer(tmp_path):
    torch.manual_seed(0)
    net, data, seen = Own(), ([spikes(3 + n % 2, 6).float() for n in range(8)], torch.arange(8) % 2), []

    def on_epoch(row):
        seen.append(net.b.weight.detach().clone())
        prune.l1_unstructured(net.out, "weight", 2)

    config = {"rule": "stdp", "trainer.epochs": 2, "data.val_fraction": 0, "run_dir": str(tmp_path)}
    snn.fit(config | {"rule.a_plus": 0.5, "scheduler": "constant"}, model=net, data=(data, data), on_epoch=on_epoch)
    assert not torch.equal(*seen)
    with pytest.raises(InputError, match="pruning"):
        snn.STDP().apply(net.out, torch.zeros(2, 8))


def prepared(chain, shape, encoder=None, **keys):
    model = snn.models.Network(dict(zip("abcdefg", chain, strict=False)), shape, 4, encoder)
    model.use_reference()
    STDPRule(**keys).prepare(model)
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]


def test_by_default_it_takes_the_last_synapse_from_spikes_to_neurons():
    def layers():
        recurrent = snn.Recurrent(snn.LIF(), 16)
        return nn.Linear(6, 16), snn.LIF(), nn.Linear(16, 16), nn.LayerNorm(16), recurrent, nn.Linear(16, 2)

    assert prepared(layers(), (6,)) == ["e.feedback.weight"]
    assert prepared(layers(), (6,), layers=["all"]) == ["a.weight", "c.weight", "e.feedback.weight"]
    assert prepared(layers()[:2], (6,), snn.PoissonEncoder()) == ["a.weight"]
    with pytest.raises(InputError, match=r"Give rule.layers among \[a\]"):
        prepared(layers()[:2], (6,))
    with pytest.raises(InputError, match="Give rule=bptt"):
        prepared([nn.Identity()], (6,))
    assert prepared(layers(), (6,), layers=["a", "e"]) == ["a.weight", "e.feedback.weight"]


@pytest.mark.parametrize("config", [{}, pytest.param({"recompute": True, "precision": "bf16"}, marks=pytest.mark.slow)])
def test_it_sees_each_spike_where_a_container_would_fuse_and_leaves_a_silent_layer(config, tmp_path):
    torch.manual_seed(0)
    first, pool = snn.OverTime(nn.Conv2d(1, 4, 3, padding=1, bias=False)), snn.OverTime(nn.MaxPool2d(2), nn.Flatten())
    net = snn.Sequential(first, snn.LIF(0.5), pool, nn.Linear(16, 3), snn.LIF(1000), nn.Linear(3, 2))
    first[0].weight.data = torch.randint(-2, 3, (4, 1, 3, 3)) / 8
    x, y = torch.randn(8, 1, 4, 4), torch.arange(8) % 2
    model = one_update(net, x, y, tmp_path, {"rule.layers": ["all"], "data.layout": "NCHW", "timesteps": 4} | config)
    pre = model.preprocess(x).expand(4, *x.shape)
    with torch.autocast("cpu", torch.bfloat16, enabled=bool(config)):
        change = snn.STDP(**KEYS).change(first[0], pre, net[1](first(pre))) / (4 * 8 * 16)
    torch.testing.assert_close(model.body[0][0].weight, first[0].weight + change)
    assert torch.equal(model.body[3].weight, net[3].weight)


class Turned(nn.Module):
    def forward(self, x):
        return x.mT


@pytest.mark.parametrize("between", [snn.OverTime(nn.MaxPool2d(2)), Turned(), nn.Linear(6, 6)])
def test_a_synapse_whose_outputs_have_no_neurons_of_their_own_is_refused(between):
    with pytest.raises(InputError, match=r"a is no synapse with a spiking neuron.*before any pool"):
        prepared([snn.OverTime(nn.Conv2d(1, 4, 3)), between, snn.LIF()], (1, 8, 8), layers=["a"])


@pytest.mark.slow
def test_a_stopped_run_ends_as_one_left_alone(train, folder, before_step):
    options = ["rule=stdp", "encoder=poisson", "trainer.accumulate=2", "trainer.ema_decay=0.9", "model=rsnn"]
    options += ["precision=bf16", "rule.bounds=[-0.1,0.1]", "rule.mu=1", "data.train_limit=60", "data.test_limit=8"]
    train(*options, run_dir="alone")
    before_step(2, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(*options)
    train(*options)
    folder("run").assert_same_as("alone")
    assert folder("run").weights()["neuron1.feedback.weight"].abs().max() <= 0.1
