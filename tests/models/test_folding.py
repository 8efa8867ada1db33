"""Networks as tutorials write them, in a container and in a user's ``forward``, against plain PyTorch."""

import copy
import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import snn
from snn.layers import folding
from snn.ops import compact

CLOSE = {"rtol": 1e-8, "atol": 1e-9}


@pytest.fixture(autouse=True)
def _every_size_is_worth_it(monkeypatch):
    monkeypatch.setattr(folding, "_LEAST", 0)
    monkeypatch.setattr(compact, "_LEAST", 0)


class Own(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            y = layer(x)
            x = y.view(-1).view(y.shape) if x.is_contiguous() else y
        return x


class Plain(nn.ModuleList):
    """The same layers with nothing of snn's but the neurons' equations."""

    def forward(self, x):
        for layer in self:
            if isinstance(layer, snn.OverTime):
                x = nn.Sequential(*layer)(x.flatten(0, 1)).unflatten(0, x.shape[:2])
            else:
                layer.backend = "reference"
                x = layer(x)
        return x


def draw_norm(draw, kind, channels):
    options = {"affine": draw.random() < 0.8, "track_running_stats": draw.random() < 0.8}
    norm = kind(channels, draw.choice([1e-5, 0.1]), draw.choice([0.1, 0.1, 0.7, 1.0, None]), **options)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        if tensor is not None:
            tensor.data.uniform_(0.3, 1.2)
    return norm.train(draw.random() < 0.7)


def draw_network(draw):
    """The layers, and their input."""
    axes, channels = draw.choice([0, 1, 2, 2, 2, 2, 2, 3]), draw.choice([1, 2, 3, 5])
    shape = (draw.randint(1, 4), draw.randint(2, 3), channels, *(draw.choice([8, 9, 14, 20]) for _ in range(axes)))
    kind, layers = getattr(nn, f"BatchNorm{max(axes, 1)}d"), [[]]
    for _ in range(1 if axes == 3 else draw.randint(1, 3)):
        before, channels, bias = channels, draw.choice([1, 3, 8, 13, 20]), draw.random() < 0.8
        size, mode = draw.choice([1, 3, 3]), draw.choice(["zeros", "zeros", "replicate"])
        synapse = nn.Linear(before, channels, bias)
        if axes:
            synapse = getattr(nn, f"Conv{axes}d")(before, channels, size, 1, size // 2, bias=bias, padding_mode=mode)
        stage = [synapse, *(draw_norm(draw, kind, channels) for _ in range(draw.choice([0, 1, 1, 1, 1, 2])))]
        stage += [nn.ReLU(inplace=True)] * (draw.random() < 0.1)
        stage += [snn.LIF(0.4, norm=snn.BatchNorm(channels) if draw.random() < 0.1 else None)] * (draw.random() < 0.9)
        if axes == 2 and sum(isinstance(m, nn.MaxPool2d) for part in layers for m in nn.ModuleList(part)) < 2:
            stage.insert(draw.choice([1, len(stage) - 1, len(stage), len(stage)]) or 1, nn.MaxPool2d(2))
        for layer in stage:
            neuron = isinstance(layer, snn.LIF)
            layers += [[layer], []] if neuron else [[]] * (draw.random() < 0.3)
            layers[-1] += [] if neuron else [layer]
    modules = [part[0] if isinstance(part[0], snn.LIF) else snn.OverTime(*part) for part in layers if part]
    x = torch.randn(shape, dtype=torch.float64)
    x = x.movedim(2, -1).contiguous().movedim(-1, 2) if draw.random() < 0.25 else x
    x = x[:1].expand_as(x) if draw.random() < 0.4 else x
    return nn.ModuleList(modules).double(), x.requires_grad_(draw.random() < 0.3)


def results(net, x, run=lambda net, x: net(x), twice=False):
    """After two passes, so that the first one's statistics count, and its backward follows the second's update."""
    y = run(net, x) + run(net, x).flip(1)
    leaves = [leaf for leaf in (x, *net.parameters()) if leaf.requires_grad]
    upstream = (torch.arange(y.numel()).sin() + 0.3).view(y.shape).to(y)
    grads = torch.autograd.grad(y, leaves, upstream, create_graph=twice)
    if twice:
        penalty = sum(grad.square().sum() for grad in grads) + y.sum()
        grads = torch.autograd.grad(penalty, leaves, materialize_grads=True)
    return y, grads, list(net.buffers())


def assert_like_pytorchs(layers, x, close=CLOSE, **options):
    expected = results(Plain(copy.deepcopy(layers)), x, **options)
    for net in (snn.Sequential(*copy.deepcopy(layers)), Own(copy.deepcopy(layers))):
        torch.testing.assert_close(results(net, x, **options), expected, **close)


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 200))])
def test_any_network(seed):
    torch.manual_seed(seed)
    assert_like_pytorchs(*draw_network(random.Random(seed)))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 60))])
def test_any_1d_convolution_is_an_image_of_one_row(seed, monkeypatch):
    torch.manual_seed(seed)
    draw, layers, channels, ran = random.Random(seed), nn.ModuleList(), 4, []
    for _ in range(2):
        before, channels, padding = channels, draw.choice([2, 4, 6]), draw.choice([0, 2, "same", "valid"])
        geometry = draw.choice([3, 5]), 1 if padding == "same" else draw.choice([1, 2]), padding, draw.choice([1, 2])
        conv = nn.Conv1d(before, channels, *geometry, groups=draw.choice([1, 2]), bias=draw.random() < 0.7)
        layers.append(snn.OverTime(conv, *[draw_norm(draw, nn.BatchNorm1d, channels)] * draw.randint(0, 1)))
        layers += [snn.LIF(0.2), snn.OverTime(draw.choice([nn.MaxPool1d(2), nn.Identity()]))]
    x = torch.randn(3, 2, 4, draw.choice([96, 101]), dtype=torch.float64, requires_grad=True)
    assert_like_pytorchs(layers.double(), x, twice=seed % 2 == 1)
    monkeypatch.setattr(nn.functional, "conv1d", lambda *arguments: ran.append(arguments))
    assert snn.Sequential(*layers)(x).is_contiguous()
    assert not ran


def tutorial(channels=5):
    first = snn.OverTime(nn.Conv2d(2, channels, 3, padding=1), nn.BatchNorm2d(channels))
    second = snn.OverTime(nn.MaxPool2d(2), nn.Conv2d(channels, channels, 3, padding=1))
    return nn.ModuleList([first, snn.LIF(0.4), second, snn.OverTime(nn.BatchNorm2d(channels)), snn.LIF(0.4)]).double()


@pytest.fixture
def x():
    return torch.randn(3, 2, 2, 9, 12, dtype=torch.float64)


@pytest.mark.parametrize("kind", [lambda layers: snn.Sequential(*layers), Own])
def test_pytorchs_norm_and_pool_do_not_run_and_a_bias_gets_exactly_zero(x, kind):
    net = kind(tutorial())
    with torch.profiler.profile() as profile:
        net(x).sum().backward()
    assert not [event.name for event in profile.events() if "batch_norm" in event.name or "max_pool" in event.name]
    assert not net[0][0].bias.grad.any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradients_of_gradients(x, layout):
    x = x.flatten(0, 1).contiguous(memory_format=layout).view(x.shape)
    assert_like_pytorchs(tutorial(), x.requires_grad_(), twice=True, close={"rtol": 1e-7, "atol": 1e-6})


@pytest.mark.parametrize("watching", [nullcontext, torch.overrides.BaseTorchFunctionMode])
def test_checkpointing_also_where_only_the_first_pass_is_watched(x, watching):
    def run(net, x):
        with watching():
            return checkpoint(net, x, use_reentrant=False)

    assert_like_pytorchs(tutorial(), x, run=run)


@pytest.mark.parametrize("training", [False, True])
def test_streaming_and_recomputing(x, training):
    def in_pieces(net, x):
        first, state = net.scan(x[:1])
        return torch.cat([first, net.scan(x[1:], state)[0]])

    plain = snn.Sequential(*tutorial()).train(training)
    ours = copy.deepcopy(plain)
    plain.use_reference()
    ours.recompute = True
    torch.testing.assert_close(results(ours, x, in_pieces), results(plain, x, in_pieces), **CLOSE)


@pytest.mark.parametrize("name", ["0.0", "0.1", "1", "2.0", "2.1", "3.0", "4"])
def test_a_hook_sees_and_changes_what_it_would(x, name):
    layers = tutorial()
    layers.get_submodule(name).register_forward_pre_hook(lambda module, args: args[0].sin())
    assert_like_pytorchs(layers, x)


def test_a_pruned_convolution_and_a_norm_that_is_also_called_directly(x):
    def build():
        torch.manual_seed(0)
        layers = tutorial()
        layers[3][0] = layers[0][1]
        layers[0].append(nn.Identity())
        prune.l1_unstructured(layers[2][1], "weight", 0.5)
        return layers

    def run(net, x):
        return net[0][1](torch.ones(2, 5, 1, 1).double().cumsum(0)).square().sum() * net(x)

    for net in (snn.Sequential(*build()), Own(build())):
        torch.testing.assert_close(results(net, x, run), results(Plain(build()), x, run), **CLOSE)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(5), nn.BatchNorm2d(4), nn.BatchNorm2d(5).half()])
def test_what_pytorch_refuses_is_refused(x, norm):
    layers = tutorial()
    layers[0][1] = norm
    for net in (snn.Sequential(*layers), Own(layers)):
        with pytest.raises((ValueError, RuntimeError)):
            net(x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_pool_takes_the_first_of_equals_and_any_nan(layout):
    x = torch.randint(3, (2, 23, 7, 47)).double().log().contiguous(memory_format=layout)
    x = x.masked_fill_(torch.rand_like(x) < 0.2, torch.nan).requires_grad_()
    ours, theirs = snn.OverTime(nn.MaxPool2d(2))(x[None])[0], nn.functional.max_pool2d(x, 2)
    upstream = torch.randn_like(theirs)
    both = [(y, torch.autograd.grad(y, x, upstream)) for y in (ours, theirs)]
    torch.testing.assert_close(*both, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("norm", [False, True])
def test_winograd_with_a_bias_in_single_and_mixed_precision(autocast, norm):
    def run(net, x):
        with torch.autocast("cpu", enabled=autocast):
            return net(x)

    block = snn.OverTime(nn.Conv2d(64, 64, 3, padding=1), *[nn.BatchNorm2d(64)] * norm)
    x, tolerance = torch.randn(2, 8, 64, 15, 16, requires_grad=True), 2e-2 if autocast else 5e-5
    for last in ([], [snn.LIF(threshold=100.0, learn_threshold=False, surrogate=snn.surrogate.ArcTan())]):
        layers = nn.ModuleList([block, *last])
        y, grads, buffers = results(Plain(copy.deepcopy(layers)), x, run)
        grads = [torch.zeros(64) if norm and number == 2 else grad for number, grad in enumerate(grads)]
        for net in (snn.Sequential(*copy.deepcopy(layers)), Own(copy.deepcopy(layers))):
            own, own_grads, own_buffers = results(net, x, run)
            for ours, theirs in zip((own, *own_grads, *own_buffers), (y, *grads, *buffers), strict=True):
                torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * float(theirs.detach().abs().max()))


def test_a_norm_outside_over_time_gets_the_bias():
    layers, x = [snn.OverTime(nn.Conv2d(4, 5, 1)), nn.BatchNorm3d(2).eval()], torch.randn(3, 2, 4, 6, 6)
    torch.testing.assert_close(snn.Sequential(*layers)(x), Plain(layers)(x))
