"""Any module as a recurrent layer's feedback, inside the neuron's kernel or between its steps."""

import copy
import random
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import snn
from snn.neurons import feedback
from snn.ops import rows
from tests.marks import with_slow


class Own(nn.Module):
    def __init__(self, action, *shape):
        super().__init__()
        self.action, self.weight, self.calls, self.log = action, nn.Parameter(torch.randn(shape)), 0, []
        self.register_buffer("mask", torch.arange(self.weight.numel()).view(shape) % 3 > 0)

    def forward(self, spikes):
        return self.action(self, spikes)


class Masked(nn.Linear):
    def forward(self, spikes):
        return functional.linear(spikes, self.weight.tril(), self.bias)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, spikes, weight):
        return spikes * weight

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


def counts(own, spikes):
    own.calls += 1
    return spikes * (own.weight * (own.calls % 2))


def appends(own, spikes):
    own.log.append(None)
    return spikes * (own.weight * (len(own.log) % 2))


def clipped(tensor):
    if tensor.requires_grad:
        tensor.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return tensor


def pruned(layer):
    prune.l1_unstructured(layer, "weight", 0.5)
    with torch.no_grad():
        layer.weight_orig.mul_(2)  # As an optimiser would. Its weight is now stale.
    return layer


VECTORS, IMAGES = (4, 16, 3), (4, 16, 3, 2, 3)
INSIDE = {
    "bias": (lambda: nn.Linear(3, 3), IMAGES),
    "pruned": (lambda: pruned(nn.Linear(3, 3)), VECTORS),
    "parametrised": (lambda: parametrizations.weight_norm(nn.Linear(3, 3)), VECTORS),
    "masked": (lambda: Own(lambda own, s: s @ (own.weight * own.mask), 3, 3), VECTORS),
    "masked subclass": (lambda: Masked(3, 3), IMAGES),
    "wrapped": (lambda: nn.Sequential(nn.Linear(3, 3)), VECTORS),
    "one-to-one": (lambda: Own(lambda own, s: s * own.weight, 3), VECTORS),
    "one gain": (lambda: Own(lambda own, s: own.weight.tanh() * s), IMAGES),
    "one number": (lambda: Own(lambda own, s: -0.5 * s), VECTORS),
    "one-to-one on images": (lambda: Own(lambda own, s: s * own.weight, 3, 1, 1), IMAGES),
}
BETWEEN = {
    "gains along the width": (lambda: Own(lambda own, s: s * own.weight, 3), IMAGES),
    "square": (lambda: Own(lambda own, s: s * (s * own.weight), 3), VECTORS),
    "detached": (lambda: Own(lambda own, s: s.detach() * own.weight, 3), VECTORS),
    "own gradient": (lambda: Own(lambda own, s: Reversed.apply(s, own.weight), 3), VECTORS),
    "hook on the currents": (lambda: Own(lambda own, s: clipped(s @ own.weight), 3, 3), VECTORS),
    "bent": (lambda: nn.Sequential(nn.Linear(3, 3), nn.Tanh()), VECTORS),
    "normalised": (lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), VECTORS),
    "dropped weights": (lambda: Own(lambda own, s: s @ functional.dropout(own.weight), 3, 3), VECTORS),
    "random": (lambda: Own(lambda own, s: s * random.random(), 3), VECTORS),
    "counter": (lambda: Own(counts, 3), VECTORS),
    "list": (lambda: Own(appends, 3), VECTORS),
    "dilated": (lambda: nn.Conv2d(3, 3, 3, padding=2, dilation=2), IMAGES),
    "depthwise": (lambda: nn.Conv2d(3, 3, 3, padding=1, groups=3), IMAGES),
    "1-d": (lambda: nn.Conv1d(3, 3, 3, padding=1), (4, 2, 3, 5)),
}


def plain(layer, x, local=False):
    """In PyTorch alone."""
    neuron, u, steps = layer.neuron, 0, [torch.zeros_like(x[0])]
    linear = isinstance(layer.feedback, nn.Linear)
    for current in x if layer.norm is None else layer.norm(x):
        last = steps[-1].detach() if local else steps[-1]
        fed = layer.feedback(last.movedim(1, -1)).movedim(-1, 1) if linear else layer.feedback(last)
        h = neuron.leak * u + (current + fed)
        steps.append(snn.spike(h - neuron.threshold))
        u = h - neuron.threshold * steps[-1].detach()
    return torch.stack(steps[1:])


def assert_plain(kernels, make, shape, run=lambda layer, x: layer(x), twice=False, norm=False, local=False):
    def results(function):
        torch.manual_seed(0)
        random.seed(0)
        neuron = snn.LIF(0.5, relative=False, norm=snn.TdBN(shape[2]) if norm else None, backend=kernels.backend)
        layer = snn.Recurrent(neuron, shape[2], feedback=make().double()).to(kernels.device, torch.float64)
        x = torch.randn(shape, dtype=torch.float64).to(kernels.device).requires_grad_()
        assert layer.backend_for(x) == kernels.backend
        with snn.eprop(layer) if local and function is run else nullcontext():
            spikes, leaves = function(layer, x), [x, *layer.parameters()]
        upstream = torch.arange(spikes.numel()).sin().view(spikes.shape).to(x)
        grads = torch.autograd.grad(spikes, leaves, upstream, create_graph=twice, materialize_grads=True)
        again = torch.autograd.grad(grads[0].square().sum(), leaves, materialize_grads=True) if twice else ()
        return spikes, grads, again, list(layer.buffers())

    torch.testing.assert_close(results(run), results(partial(plain, local=local)), rtol=1e-9, atol=1e-9)


@pytest.fixture(autouse=True)
def no_step_is_small(monkeypatch):
    monkeypatch.setattr("snn.neurons.recurrent.SMALL", 0)


@pytest.fixture
def launches(monkeypatch):
    """Those of single steps."""
    calls, original = [], feedback.scan_stacked
    monkeypatch.setattr(feedback, "scan_stacked", lambda *args: calls.append(None) or original(*args))
    return calls


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", INSIDE | BETWEEN)
def test_it_equals_a_plain_loop(kernels, launches, name):
    if kernels.interpreted and name not in ("bias", "one-to-one on images", "bent"):
        pytest.skip("too slow in the interpreter")
    assert_plain(kernels, *(INSIDE | BETWEEN)[name])
    assert len(launches) == (0 if name in INSIDE else 4)


def test_it_is_probed_in_the_callers_mode(cpu_kernels, launches):
    layer = snn.Recurrent(snn.LIF(0.5), 3, Own(lambda own, s: s * (9.0 if torch.is_grad_enabled() else -9.0))).double()
    x = torch.randn(VECTORS, dtype=torch.float64)
    with torch.no_grad():
        assert torch.equal(layer(x), plain(layer, x))
    assert not launches


def test_small_steps_take_no_launch_each(cpu_kernels, launches, monkeypatch):
    monkeypatch.setattr("snn.neurons.recurrent.SMALL", 49)
    assert_plain(cpu_kernels, *BETWEEN["bent"], norm=True)
    assert not launches


@pytest.mark.parametrize(
    ("backend", "batch", "channels", "steps_of_launches"),
    [
        ("auto", 128, 512, [2]),
        ("auto", 129, 512, []),
        ("auto", 2048, 512, [1, 1]),
        ("auto", 4096, 128, [2]),
        ("triton", 129, 512, [2]),
        ("triton", 2, 1025, [1, 1]),
    ],
)
def test_auto_takes_no_kernel_that_a_card_would_run_slowly(monkeypatch, backend, batch, channels, steps_of_launches):
    layer, x = snn.Recurrent(snn.LIF(backend="reference"), channels), torch.randint(3, (2, batch, channels)).float()
    layer.feedback.weight.data = (layer.feedback.weight.data * 64).round() / 16  # Sums of these are exact.
    expected, layer.backend, kernels = layer(x), backend, mock.Mock(wraps=rows.kernels("cpu"))
    monkeypatch.setattr("snn.ops.backend._decide_once", lambda *_: ("triton", ""))
    monkeypatch.setattr("snn.ops.scan.kernels", lambda _: kernels)
    assert torch.equal(layer(x), expected)
    assert [len(call.args[4]) for call in kernels.scan.call_args_list] == steps_of_launches


def streamed(layer, x):
    first, state = layer.scan(x[:2])
    return torch.cat([first, layer.scan(x[2:], state)[0]])


WAYS = {
    "streamed": {"run": streamed},
    "twice, with a norm": {"twice": True, "norm": True},
    "checkpoint": {"run": lambda layer, x: checkpoint(layer, x, use_reentrant=False)},
}


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("way", with_slow(WAYS, "twice, with a norm"))
@pytest.mark.parametrize("name", ["masked subclass", "one-to-one", "dilated", "convolution"])
def test_streams_norms_second_gradients_and_checkpoints(cpu_kernels, name, way):
    cases = INSIDE | BETWEEN | {"convolution": (lambda: pruned(nn.Conv2d(3, 3, 3, padding=1)), IMAGES)}
    assert_plain(cpu_kernels, *cases[name], **WAYS[way])


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("way", with_slow(WAYS, "twice, with a norm", "checkpoint"))
@pytest.mark.parametrize("name", with_slow(["wrapped", "one-to-one", "bent", "convolution"], "convolution"))
def test_under_eprop_only_the_feedbacks_weights_get_a_gradient_from_it(kernels, name, way):
    if kernels.interpreted and (name, way) != ("wrapped", "streamed"):
        pytest.skip("too slow in the interpreter")
    cases = INSIDE | BETWEEN | {"convolution": (lambda: nn.Conv2d(3, 3, 3, padding=1), IMAGES)}
    assert_plain(kernels, *cases[name], **WAYS[way], local=True)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("seed", with_slow(range(12), *range(1, 12)))
def test_drawn_convolutions_stay_in_the_kernel(cpu_kernels, launches, seed):
    draw = random.Random(seed)
    size = draw.choice([(3, 3), (3, 3), (1, 3), (5, 3), (1, 1)])
    channels, bias = draw.choice([1, 5, 16, 19, 28]), draw.random() < 0.5
    shape = (draw.choice([2, 5, 35]), draw.randint(1, 3), channels, draw.randint(1, 6), draw.randint(1, 15))
    assert_plain(cpu_kernels, lambda: nn.Conv2d(channels, channels, size, padding="same", bias=bias), shape)
    assert not launches


@pytest.mark.parametrize("channels", [8, 64])
def test_a_container_keeps_the_images_channels_last(channels):
    """In float32, with weights whose sums are exact but for the rounding of Winograd's algorithm."""
    recurrent = snn.Recurrent(snn.LIF(0.51, 0.0), channels, feedback=nn.Conv2d(channels, channels, 3, padding=1))
    first, last = (
        snn.OverTime(nn.Conv2d(2, channels, 3, padding=1)),
        snn.OverTime(nn.AvgPool2d(2), nn.Conv2d(channels, 2, 1)),
    )
    for weight in [*first.parameters(), *recurrent.feedback.parameters()]:
        weight.data = torch.randint_like(weight, -2, 3) / 8
    model, x = snn.Sequential(first, recurrent, last), (torch.rand(3, 4, 2, 16, 16) < 0.3).float()
    twin = copy.deepcopy(model)
    twin.use_reference()
    ours, expected = model(x), twin(x)
    assert ours.is_contiguous()
    torch.testing.assert_close(ours, expected)
    for grads in zip(
        *(torch.autograd.grad(y.sum(), [*m.parameters()]) for y, m in ((ours, model), (expected, twin))), strict=True
    ):
        torch.testing.assert_close(*grads, rtol=0, atol=1e-4 * float(grads[1].abs().max()))
