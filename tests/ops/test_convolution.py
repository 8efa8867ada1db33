"""Winograd's convolution against PyTorch's own, in float64."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import snn
from snn.layers.introspection import Observer
from snn.ops import convolution
from snn.ops.cpu import winograd as launch
from snn.private import DispatchMode
from tests.marks import with_slow


def results(convolve, x, weight, upstream):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    y = convolve(x, weight)
    return y, *torch.autograd.grad(y, [x, weight], upstream)


def plain(x, weight, stride=1):
    return F.conv2d(x, weight, None, stride, [size // 2 for size in weight.shape[2:]])


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 2], indirect=True)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-8)], ids=str)
def test_all_three_passes_over_random_shapes(threads, dtype, tolerance):
    for images, height, width in [(1, 1, 1), (49, 4, 4), *torch.randint(1, 20, (6, 3)).tolist()]:
        inputs, outputs = (32 * torch.randint(1, 4, (2,))).tolist()
        shapes = [(images, inputs, height, width), (outputs, inputs, 3, 3), (images, outputs, height, width)]
        tensors = [torch.randn(shape).to(dtype) for shape in shapes]
        expected = results(plain, *(tensor.double() for tensor in tensors))
        for ours, exact in zip(results(convolution.convolve, *tensors), expected, strict=True):
            assert ours.dtype == dtype
            torch.testing.assert_close(ours.double(), exact, rtol=0, atol=tolerance * exact.abs().max().item())


@pytest.mark.parametrize("threads", [1, 2], indirect=True)
@pytest.mark.parametrize(
    ("taps", "stride", "sizes"),
    [
        ((3, 3), 2, [(6, 6), (10, 12)]),
        ((1, 5), 1, [(1, 2), (1, 37), (3, 8)]),
        pytest.param((3, 3), 2, [(8, 8), (14, 16), (2, 2), (4, 20)], marks=pytest.mark.slow),
        pytest.param((1, 3), 1, [(1, 1), (1, 37)], marks=pytest.mark.slow),
        pytest.param((1, 7), 1, [(1, 2), (1, 37)], marks=pytest.mark.slow),
    ],
)
def test_strides_and_filters_of_one_row(threads, taps, stride, sizes):
    for height, width in sizes:
        images, (inputs, outputs) = torch.randint(1, 60, ()).item(), (32 * torch.randint(1, 4, (2,))).tolist()
        shapes = (images, inputs, height, width), (outputs, inputs, *taps)
        tensors = [torch.randn(shape) for shape in (*shapes, (images, outputs, height // stride, width // stride))]
        expected = results(partial(plain, stride=stride), *(tensor.double() for tensor in tensors))
        for ours, exact in zip(results(partial(convolution.convolve, stride=stride), *tensors), expected, strict=True):
            torch.testing.assert_close(ours.double(), exact, rtol=0, atol=1e-5 * exact.abs().max().item())


@pytest.mark.parametrize("threads", [1, 2, 3, 4], indirect=True)
@pytest.mark.parametrize(("images", "outputs"), [(5, 256), (51, 256), (131, 384)])
def test_workers_that_share_out_a_wide_layers_outputs(threads, images, outputs, monkeypatch):
    monkeypatch.setattr(launch, "_WIDE", 32 * 64)
    tensors = [torch.randn(shape) for shape in ((images, 32, 8, 7), (outputs, 32, 3, 3), (images, outputs, 8, 7))]
    expected = results(plain, *(tensor.double() for tensor in tensors))
    for ours, exact in zip(results(convolution.convolve, *tensors), expected, strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=1e-5 * exact.abs().max().item())


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("channels", with_slow([(32, 64), (16, 48), (24, 40)], (16, 48), (24, 40)))
def test_the_vectors_of_avx2_and_of_avx512(monkeypatch, lanes, channels):
    inputs, outputs = channels
    monkeypatch.setattr(launch, "vector_lanes", lambda _: lanes)
    tensors = [torch.randn(shape) for shape in ((13, inputs, 7, 5), (outputs, inputs, 3, 3), (13, outputs, 7, 5))]
    for ours, exact in zip(results(convolution.convolve, *tensors), results(plain, *tensors), strict=True):
        torch.testing.assert_close(ours, exact, rtol=0, atol=1e-5 * exact.abs().max().item())


def test_a_sample_depends_on_no_other_and_silence_stays_zero():
    x, weight = torch.rand(9, 32, 7, 12).round(), torch.randn(32, 32, 3, 3)
    x[3], x[4, 0, 0, 0] = 0, torch.nan
    y = convolution.convolve(x, weight)
    assert torch.equal(y[5:], convolution.convolve(x[5:], weight))
    assert not y[3].any()
    assert y.flatten(1).isnan().any(1).tolist() == [sample == 4 for sample in range(9)]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_gradient_of_a_gradient(stride):
    x = torch.randn(2, 32, 5 * stride, 5 * stride, requires_grad=True)
    weight = torch.randn(32, 32, 3, 3, requires_grad=True)

    def second(convolve):
        first = torch.autograd.grad(convolve(x, weight, stride=stride).square().mean(), [x, weight], create_graph=True)
        return torch.autograd.grad(first[0].square().sum() + first[1].square().sum(), [x, weight])

    torch.testing.assert_close(second(convolution.convolve), second(plain), rtol=1e-3, atol=1e-4)


def test_only_a_watched_pass_takes_the_operators():
    x, weight = torch.randn(2, 32, 5, 5, requires_grad=True), torch.randn(32, 32, 3, 3, requires_grad=True)
    with mock.patch.multiple(convolution, _convolve=None, _weight_gradient=None):
        loss = convolution.convolve(x, weight).square().sum()
        alone = torch.autograd.grad(loss, [x, weight], retain_graph=True)
    seen = []

    class Seeing(DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **(kwargs or {}))

    with Seeing():
        torch.testing.assert_close(torch.autograd.grad(loss, [x, weight]), alone, rtol=0, atol=0)
    assert {"snn::convolve", "snn::convolve_weight_gradient"} <= set(seen)


def test_the_operators_are_registered_rightly():
    x, weight = torch.randn(2, 10, 12, 32, requires_grad=True), torch.randn(64, 32, 3, 3, requires_grad=True)
    torch.library.opcheck(torch.ops.snn.convolve, (x, weight, 2, False))
    torch.library.opcheck(torch.ops.snn.convolve_weight_gradient, (x, torch.randn(2, 5, 6, 64), 2, [3, 3]))


@pytest.fixture
def chosen(monkeypatch):
    """Whether a layer takes Winograd's method on a processor with AVX2, having checked its result either way."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)

    def rounded(x, weight, *rest, real=F.conv2d):
        """Without instructions for bfloat16, PyTorch's own takes seconds."""
        if not torch.is_autocast_enabled("cpu"):
            return real(x, weight, *rest)
        with torch.autocast("cpu", enabled=False):
            return real(x.bfloat16().float(), weight.bfloat16().float(), *rest).bfloat16()

    monkeypatch.setattr(F, "conv2d", rounded)
    calls = []
    monkeypatch.setattr(launch, "convolve", lambda *args, real=launch.convolve: calls.append(None) or real(*args))

    def run(shape=(128, 32, 8, 8), dtype=torch.float32, backend="auto", hook=None, **options):
        options = {"out_channels": 32, "kernel_size": 3, "padding": 1, "bias": False} | options
        layer = getattr(torch.nn, f"Conv{len(shape) - 2}d")(shape[1], **options).to(dtype)
        x = torch.randn(shape, dtype=dtype)
        net, seen = snn.Sequential(snn.OverTime(layer), snn.LIF().to(dtype)), []
        net[0].backend = backend
        if hook:
            layer.register_forward_hook(hook)
        net[1].register_forward_hook(Observer(lambda module, args, spikes: seen.extend(args)))
        calls.clear()
        net(x[None])
        y = seen[0][0]
        torch.testing.assert_close(y, layer(x), rtol=0, atol=2e-2 if y.dtype == torch.bfloat16 else 1e-4)
        assert hook or y.movedim(1, -1).is_contiguous()
        return bool(calls)

    return run


def test_it_is_chosen_only_where_it_applies_and_wins(chosen, monkeypatch):
    assert chosen()
    assert chosen((128, 32, 7, 7))
    assert chosen(padding="same")
    assert chosen((256, 32, 6, 6))
    assert chosen(bias=True, hook=Observer(lambda *_: None))
    assert not chosen(hook=lambda *_: None)
    outputs = []
    assert chosen(hook=Observer(lambda module, args, y: outputs.append(y)))
    assert len(outputs) == 2  # the container's call, and the plain one
    assert not any(chosen(shape) for shape in [(95, 32, 8, 8), (128, 3, 8, 8), (1024, 32, 1, 1), (1, 512, 4, 4)])
    assert chosen((256, 64, 2, 2), out_channels=64)
    assert chosen((32, 64, 12, 12), out_channels=128, stride=2)
    assert not any(chosen((32, 64, side, 12), out_channels=128, stride=by) for side, by in [(11, 2), (12, (2, 1))])
    line = partial(chosen, (64, 32, 64), out_channels=64, kernel_size=5, bias=True)
    assert line(padding=2)
    assert not any([line(padding=1), line(padding=2, stride=2), line(padding="same", dilation=2)])
    others = [{"stride": 2}, {"groups": 2}, {"padding_mode": "reflect"}, {"out_channels": 36}]
    assert not any(chosen(**options) for options in [*others, {"backend": "reference"}, {"dtype": torch.float64}])
    with torch.autocast("cpu", torch.bfloat16):
        assert not chosen()
        assert not chosen((127, 256, 8, 8), out_channels=256)
        assert chosen((256, 128, 8, 8), out_channels=128)
        monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
        assert not chosen((256, 128, 8, 8), out_channels=128)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert not chosen()
