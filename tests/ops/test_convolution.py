"""Winograd's convolution against PyTorch's own, in float64."""

import pytest
import torch
import torch.nn.functional as F

import snn
from snn.layers.introspection import Observer
from snn.ops import convolution
from snn.ops.cpu import winograd as launch
from tests.marks import with_slow


def results(convolve, x, weight, upstream):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    y = convolve(x, weight)
    return y, *torch.autograd.grad(y, [x, weight], upstream)


def plain(x, weight):
    return F.conv2d(x, weight, padding=1)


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


@pytest.mark.parametrize("threads", [2, 3, 4], indirect=True)
@pytest.mark.parametrize("outputs", [256, 384])
def test_workers_that_share_out_a_wide_layers_outputs(threads, outputs, monkeypatch):
    monkeypatch.setattr(launch, "_WIDE", 32 * 256)
    tensors = [torch.randn(shape) for shape in ((51, 32, 8, 7), (outputs, 32, 3, 3), (51, outputs, 8, 7))]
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


def test_a_gradient_of_a_gradient():
    x, weight = torch.randn(2, 32, 5, 5, requires_grad=True), torch.randn(32, 32, 3, 3, requires_grad=True)

    def second(convolve):
        first = torch.autograd.grad(convolve(x, weight).square().mean(), [x, weight], create_graph=True)
        return torch.autograd.grad(first[0].square().sum() + first[1].square().sum(), [x, weight])

    torch.testing.assert_close(second(convolution.convolve), second(plain), rtol=1e-3, atol=1e-4)


def test_the_operators_are_registered_rightly():
    x, weight = torch.randn(2, 5, 6, 32, requires_grad=True), torch.randn(64, 32, 3, 3, requires_grad=True)
    torch.library.opcheck(torch.ops.snn.convolve, (x, weight, False))
    torch.library.opcheck(torch.ops.snn.convolve_weight_gradient, (x, torch.randn(2, 5, 6, 64)))


@pytest.fixture
def chosen(monkeypatch):
    """Whether a layer takes Winograd's method on a processor with AVX2, having checked its result either way."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)

    calls = []
    monkeypatch.setattr(launch, "convolve", lambda *args, real=launch.convolve: calls.append(None) or real(*args))

    def run(shape=(128, 32, 8, 8), dtype=torch.float32, backend="auto", hook=None, **options):
        options = {"out_channels": 32, "kernel_size": 3, "padding": 1, "bias": False} | options
        layer, x = torch.nn.Conv2d(shape[1], **options).to(dtype), torch.randn(shape, dtype=dtype)
        net, seen = snn.Sequential(snn.OverTime(layer), snn.LIF().to(dtype)), []
        net[0].backend = backend
        if hook:
            layer.register_forward_hook(hook)
        net[1].register_forward_hook(Observer(lambda module, args, spikes: seen.extend(args)))
        calls.clear()
        net(x[None])
        y = seen[0][0]
        torch.testing.assert_close(y, layer(x), rtol=0, atol=2e-2 if y.dtype == torch.bfloat16 else 1e-4)
        assert hook or y.is_contiguous(memory_format=torch.channels_last)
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
    assert not any(chosen(shape) for shape in [(95, 32, 8, 8), (128, 3, 8, 8), (256, 32, 5, 5), (1024, 32, 2, 2)])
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
