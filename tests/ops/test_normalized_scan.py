"""A batch norm and a neuron in training, which Triton runs as one node of autograd."""

import copy
import random

import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError
from snn.ops.comparison import disagreement

NORMS = {
    "bntt": lambda channels, **options: snn.BNTT(channels, 4, **options),
    "tdbn": lambda channels, **options: snn.TdBN(channels, alpha=0.7, **options),
    "bn": snn.BatchNorm,
    "tebn": lambda channels, **options: snn.TEBN(channels, 4, **options),
    "tab": lambda channels, **options: snn.TAB(channels, 4, **options),
}


class Bounded(snn.StepNeuron):
    """A value of each kind, with entries inside its bounds, at them and past them."""

    def __init__(self, width, **options):
        super().__init__(learn_leak=True, **options)
        for name, axes, shape in (("a", "C", [width]), ("b", "T", [4]), ("c", "TC", [4, width])):
            self.declare(name, torch.randint(-2, 3, shape) / 4, axes, bounds=(-0.25, 0.25))
        self.gain = nn.Parameter(torch.ones(()))

    def step(self, x, state, threshold, leak, a, b, c, t):
        charge = leak * state[0] + (self.gain + a) * x + b + 0.1 * t
        spikes = self.fire(charge, threshold + c)
        return spikes, charge, (self.discharge(charge, spikes, threshold),)


def scrambled(layer):
    for value in layer.norm.state_dict().values():
        value.uniform_(0.5, 1.5)
    return layer.double()


def both(kernels, layer):
    layers = [copy.deepcopy(layer).to(kernels.device) for _ in range(2)]
    layers[0].backend, layers[1].backend = kernels.backend, "reference"
    return layers


def is_one_node(spikes):
    nodes = [spikes.grad_fn]
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent is not None]
    ours = {type(node).__name__ for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)}
    return ours == {"_NormalizedScanBackward"}


def results(layer, x, spikes):
    upstream = torch.arange(spikes.numel()).sin().view(spikes.shape).to(spikes)
    leaves = {name: leaf for name, leaf in [("x", x), *layer.named_parameters()] if leaf.requires_grad}
    grads = torch.autograd.grad(spikes, list(leaves.values()), upstream)
    return {"spikes": spikes, **dict(layer.named_buffers()), **dict(zip(leaves, grads, strict=True))}


@pytest.mark.parametrize("seed", range(20))
def test_it_equals_the_reference(kernels, seed, monkeypatch):
    if kernels.backend == "triton":
        monkeypatch.setattr("snn.ops.triton.launch._TABLE_TILE", (2, 32))  # The partial sums take several tiles.
    draw = random.Random(seed)
    torch.manual_seed(seed)
    steps, channels = draw.randint(1 + seed // 12, 4), draw.choice([1, 3, 37])
    static, pool, norm = seed % 2 == 0, seed % 4 < 2, list(NORMS.values())[seed % 3 if seed < 12 else seed // 4]
    options = {"learn_scale": draw.random() < 0.8, "momentum": draw.choice([0.1, 0.9, 1.0])}
    layer = scrambled(Bounded(channels, norm=norm(channels, **options)))
    layer.leak.data.fill_(draw.choice([-0.5, 0.0, 0.6, 1.0, 1.5]))
    layer.threshold.data.fill_(draw.choice([-1.0, 0.7]))
    x = torch.randn(1 if static else steps, 3, channels, 2, 4).double().to(kernels.device)
    x.requires_grad_(seed not in (10, 11))
    (ours, plain), whole = both(kernels, layer), x.expand(steps, -1, -1, -1, -1)
    spikes = ours(whole, plan=ours._plan(whole)._replace(static=static, pool="avg_pool2d" * pool))
    expected = snn.OverTime(nn.AvgPool2d(2) if pool else nn.Identity())(plain(whole))
    assert is_one_node(spikes) == (kernels.backend == "triton")
    assert expected.unique().numel() > 1
    torch.testing.assert_close(results(ours, x, spikes), results(plain, x, expected), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("norm", NORMS)
def test_each_step_of_an_expanded_input_gets_its_own_gradient(kernels, norm):
    x = torch.randn(1, 5, 3).double().to(kernels.device).expand(4, -1, -1).requires_grad_()
    found = [results(layer, x, layer(x)) for layer in both(kernels, scrambled(snn.LIF(norm=NORMS[norm](3))))]
    torch.testing.assert_close(*found, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("norm", NORMS)
def test_a_gradient_of_its_gradient(kernels, norm):
    x = torch.randn(3, 5, 2).double().to(kernels.device).requires_grad_()

    def second(layer):
        leaves = [x, *layer.parameters()]
        first = torch.autograd.grad((layer(x) * x).sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    layer = scrambled(Bounded(2, norm=NORMS[norm](2), surrogate=snn.surrogate.ArcTan()))
    torch.testing.assert_close(*(second(each)[0] for each in both(kernels, layer)), rtol=1e-9, atol=1e-9)
    # What passes a bound goes by the gradient's sign, which has no derivative. So the second is compared inside them.
    for value in (layer.a, layer.b, layer.c):
        value.data *= 0.4
    torch.testing.assert_close(*map(second, both(kernels, layer)), rtol=1e-9, atol=1e-9)


def test_backward_takes_the_threshold_that_forward_had(kernels):
    x = torch.randn(3, 5, 2).double().to(kernels.device).requires_grad_()

    def changed(layer):
        spikes = layer(x)
        layer.threshold.detach().fill_(3.0)
        return results(layer, x, spikes)

    torch.testing.assert_close(*map(changed, both(kernels, scrambled(snn.LIF(norm=snn.BNTT(2, 3))))))


class Halved(snn.BNTT):
    def _affine(self, x, steps, backend):
        x, (scale, shift) = super()._affine(x, steps, backend)
        return x, (scale / 2, shift / 2)


class Doubled(snn.LIF):
    def effective_threshold(self):
        return 2 * super().effective_threshold()


class Charged(snn.LIF):
    def initial_state(self, x):
        return (torch.ones_like(x),)


def changed(layer, **attributes):
    for name, value in attributes.items():
        setattr(layer.norm, name, value)
    return layer


def by_step(layer):
    layer.norm.keep_rows(3)
    return layer


OTHERS = {
    "a subclass of the norm": lambda: snn.LIF(norm=Halved(2, 3)),
    "a threshold of its own": lambda: Doubled(0.3, norm=snn.BNTT(2, 3)),
    "a state of its own": lambda: Charged(norm=snn.BNTT(2, 3)),
    "no momentum": lambda: changed(snn.LIF(norm=snn.BNTT(2, 3)), momentum=None),
    "one scale": lambda: changed(snn.LIF(norm=snn.BNTT(2, 3)), weight=nn.Parameter(torch.ones(3, 1))),
    "statistics kept by step": lambda: by_step(snn.LIF(norm=snn.TEBN(2, 3))),
    "frozen statistics": lambda: changed(snn.LIF(0.2, norm=snn.BNTT(2, 3)), training=False),
}


@pytest.mark.parametrize("case", OTHERS)
def test_what_the_node_does_not_know_keeps_its_meaning(kernels, case):
    x = torch.randn(3, 5, 2).double().to(kernels.device).requires_grad_()
    torch.testing.assert_close(*(results(layer, x, layer(x)) for layer in both(kernels, scrambled(OTHERS[case]()))))


def test_too_many_steps_or_channels_are_refused(kernels):
    lif = kernels.lif(norm=snn.BNTT(2, 3))
    for shape, reason in (((4, 5, 2), "has values for 3 steps"), ((3, 5, 4), r"expects \[T, B, 2")):
        with pytest.raises(InputError, match=reason):
            lif(torch.ones(shape, device=kernels.device))


def test_the_first_use_check_covers_the_node(kernels, monkeypatch):
    assert not disagreement(kernels.backend, torch.device(kernels.device))
    if kernels.backend == "triton":
        monkeypatch.setattr("snn.ops.triton.launch.moments_backward", lambda *_: None)
        assert "differ from the reference" in disagreement("triton", torch.device(kernels.device))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"momentum": 0.3}, {"affine": False}, {"momentum": None}, {"track_running_stats": False}, None],
    ids=str,
)
def test_pytorchs_norm_and_the_bias_before_it_go_into_the_kernel(kernels, monkeypatch, options, static):
    monkeypatch.setattr("snn.layers.folding._LEAST", 0)
    norm = nn.BatchNorm2d(3).eval() if options is None else nn.BatchNorm2d(3, **options)
    for value in norm.parameters():
        nn.init.uniform_(value, 0.5, 1.5)
    ours = snn.Sequential(snn.OverTime(nn.Conv2d(2, 3, 1), norm), snn.LIF(0.5, backend=kernels.backend))
    plain = copy.deepcopy(ours.double().to(kernels.device))
    plain.use_reference()
    x = torch.randn(1 if static else 3, 2, 2, 2, 3).double().to(kernels.device).expand(3, -1, -1, -1, -1)
    expected = results(plain, x, plain(x))
    monkeypatch.delattr(nn.functional, "batch_norm")
    spikes = ours(x)
    torch.testing.assert_close(results(ours, x, spikes), expected, rtol=1e-9, atol=1e-10)
    joined = kernels.backend == "triton" and options is not None
    assert is_one_node(spikes) == joined
