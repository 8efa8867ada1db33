"""Linear synapses that skip zeros, against plain PyTorch."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import snn
from snn.ops import sparse
from snn.ops.cpu import sparse as kernel


@pytest.fixture
def products(monkeypatch):
    """Whether each call of the kernel was for a weight's gradient. Small layers take it too."""
    calls, multiply = [], kernel.multiply

    def counted(*arguments, transposed):
        calls.append(transposed)
        multiply(*arguments, transposed)

    monkeypatch.setattr(kernel, "multiply", counted)
    monkeypatch.setattr(sparse, "_LEAST", 1 << 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    torch.manual_seed(0)
    return calls


def counts(*shape, density=0.03, dtype=torch.float64):
    return ((torch.rand(shape) < density) * torch.randint(1, 4, shape)).to(dtype)


def results(model, x):
    y = model(x)
    return [y, *torch.autograd.grad(y.sin().sum(), [*model.parameters(), *[x] * x.requires_grad])]


def plain(model):
    other = copy.deepcopy(model)
    snn.Sequential(other).use_reference()
    return other


@pytest.mark.parametrize("seed", range(12))
def test_the_kernel_multiplies_any_shape_alike_on_any_threads(seed, monkeypatch):
    draw, transposed = random.Random(seed), bool(seed % 2)
    torch.manual_seed(seed)
    rows, terms = (draw.choice([1, 7, 75, 300, 769, 1100]) for _ in range(2))
    columns = draw.choice([64, 65, 127, 128, 200, 257, 400])
    x = counts(rows, terms, density=draw.choice([0.02, 0.2, 1]), dtype=torch.float32) * torch.randn(rows, terms)
    x[0, -1] = torch.nan if rows > 1 else 1
    dense, bias, outs = torch.randn(terms, columns), torch.randn(columns), []
    for workers in (1, 2, 7):
        monkeypatch.setattr(kernel, "count_parts", lambda work, least, workers=workers: workers)
        outs.append(out := torch.full((rows, columns), torch.inf))
        for start in (bias, out):
            kernel.multiply(x.T.contiguous() if transposed else x, dense, start, out, transposed)
        torch.testing.assert_close(out, outs[0], rtol=0, atol=0, equal_nan=True)
    expected = (2 * x.double() @ dense.double() + bias).float()
    torch.testing.assert_close(outs[0], expected, rtol=1e-5, atol=1e-3, equal_nan=True)


class Own(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


@pytest.mark.parametrize("seed", range(8))
def test_drawn_networks_give_plain_pytorchs_outputs_and_gradients(seed, products):
    draw, layers, kind = random.Random(seed), [], ("container", "recompute", "bare", "own")[seed % 4]
    sizes = [2 * draw.randint(50, 100) for _ in range(3)]
    for before, after in itertools.pairwise(sizes):
        linear = nn.Linear(before, after, bias=draw.random() < 0.5)
        nn.init.normal_(linear.weight, std=0.07 if not layers else 0.2)
        layers += [linear if kind == "bare" else snn.OverTime(nn.Flatten(), linear), snn.LIF(leak=0.5)]
    model = (Own if kind == "own" else snn.Sequential)(*layers).double()
    model.recompute = kind == "recompute"
    x = counts(draw.randint(60, 70), 16, sizes[0]).requires_grad_(draw.random() < 0.5)
    x = x.view(*x.shape[:2], 2, 1, -1) if seed > 3 and kind != "bare" else x
    expected = results(plain(model), x)
    assert not products
    assert expected[0].any()
    torch.testing.assert_close(results(model, x), expected)
    assert products.count(True) == 2
    assert products.count(False) == (4 if kind == "recompute" else 2)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"stride": 2}, {"padding": 1}, {"groups": 2}], ids=str)
@pytest.mark.parametrize("recompute", [False, True])
def test_a_convolution_of_one_pixel_skips_zeros(options, recompute, products):
    conv = nn.Conv2d(96, 128, 1, **options)
    model = snn.Sequential(snn.OverTime(conv, nn.BatchNorm2d(128)), snn.LIF(leak=0.5)).double()
    model.recompute, x = recompute, counts(4, 9, 96, 5, 7).requires_grad_()
    expected = results(plain(model), x)
    assert not products
    torch.testing.assert_close(results(model, x), expected)
    assert products.count(True) == (options.keys() <= {"bias"})


@pytest.mark.parametrize("training", [False, True])
def test_delays_skip_zeros(training, products):
    layer, x = snn.DelayedLinear(90, 70, max_delay=3).double().train(training), counts(80, 16, 90, density=0.02)
    ours, theirs = (model(x) for model in (layer, plain(layer)))
    torch.testing.assert_close(ours, theirs)
    grads = [torch.autograd.grad(model(x).sin().sum(), model.weight) for model in (layer, plain(layer))]
    torch.testing.assert_close(*grads)
    assert products == [False] * 8 + [True] * 4


def test_second_and_batched_gradients_and_a_change_in_place(products):
    model, x = snn.OverTime(nn.Linear(128, 128)).double(), counts(40, 16, 128).requires_grad_()

    def derivatives(model):
        y, leaves = model(x).mul_(2), [x, model[0].weight]
        batched = torch.autograd.grad(y, leaves, torch.stack([y, x]).detach(), True, is_grads_batched=True)
        first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        return batched, torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    torch.testing.assert_close(derivatives(model), derivatives(plain(model)))
    assert products


@pytest.mark.parametrize("case", ["dense", "few rows", "narrow", "hook", "pruned", "autocast", "cost", "export"])
def test_pytorch_keeps_what_would_be_slower_or_seen(case, products):
    linear = nn.Linear(256, 32 if case == "narrow" else 128)
    model = snn.Sequential(snn.OverTime(linear))
    x = counts(3 if case == "few rows" else 40, 16, 256, dtype=torch.float32)
    if case == "dense":
        x[..., 1::2] = 1  # An even stride would miss them.
    elif case == "hook":
        linear.register_forward_hook(lambda *_: None)
    elif case == "pruned":
        prune.identity(linear, "weight")
    with torch.autocast("cpu", enabled=case == "autocast"):
        if case == "cost":
            assert snn.analysis.measure_cost(model, [(x, torch.zeros(16))]).accumulates == x.sum() * 128 / 16
        elif case == "export":
            assert "aten.linear" in str(torch.export.export(model, (x,)))
        else:
            model(x)
    assert not products
