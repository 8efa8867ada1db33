"""The pool and the static input inside the neuron's kernel, and packed spikes."""

import pytest
import torch
from torch import nn

import snn
from snn.layers.state import Carry
from snn.ops import rows
from snn.ops.reference import avg_pool_2x2

FUSIONS = [{"pool": "avg_pool2d"}, {"static": True}, {"pool": "avg_pool2d", "static": True}]
CASES = [(*size, torch.float64) for size in ((1, 2, 2), (3, 4, 14), (1100, 4, 4))] + [(37, 2, 6, torch.bfloat16)]
OTHER_TYPE = {torch.float64: torch.bfloat16, torch.bfloat16: torch.float64}
CASES += [pytest.param(*size, OTHER_TYPE[dtype], marks=pytest.mark.slow) for *size, dtype in CASES]


@pytest.mark.parametrize(("channels", "height", "width", "dtype"), CASES, ids=str)
@pytest.mark.parametrize("fusion", FUSIONS, ids=str)
def test_the_pool_and_the_static_input_in_the_kernel(kernels, fusion, channels, height, width, dtype):
    channels = min(channels, 70) if kernels.interpreted else channels  # more than a tile's, on either back end
    lif = kernels.lif(0.5, norm=snn.BNTT(channels, 3), learn_leak=True).to(torch.promote_types(dtype, torch.float32))
    x = (
        torch.randn(1 if "static" in fusion else 3, 2, channels, height, width)
        .to(kernels.device, dtype)
        .requires_grad_()
    )

    def results(spikes):
        upstream = torch.arange(spikes.numel()).sin().view(spikes.shape).to(spikes)
        return spikes, *torch.autograd.grad(spikes, [x, *lif.parameters()], upstream)

    pool = snn.OverTime(nn.AvgPool2d(2)) if "pool" in fusion else nn.Identity()
    expected = results(pool(lif(x.expand(3, -1, -1, -1, -1))))
    ours = results(lif(x.expand(3, -1, -1, -1, -1), plan=lif._plan(x)._replace(**fusion)))
    assert torch.equal(ours[0], expected[0])
    for grad, plain in zip(ours[1:], expected[1:], strict=True):
        tolerance = {torch.float64: 1e-11, torch.float32: 5e-5, torch.bfloat16: 2e-2}[plain.dtype]
        torch.testing.assert_close(grad, plain, rtol=0, atol=tolerance * max(1, plain.abs().max().item()))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("window", "low", "high", "bits"), [(1, 0, 1, 1), (4, 0, 1, 4), (1, -1, 1, 2), (1, 0, 15, 4), (4, -4, 4, 8)]
)
def test_packing_is_exact(kernels, window, low, high, bits, dtype):
    planes = (torch.randint(window * low, window * high + 1, (8 // bits, 5000)) / window).to(kernels.device, dtype)
    backend = rows.kernels(kernels.backend)
    packed = backend.pack(planes, window, low, bits)
    assert packed.nbytes == planes.numel() * bits / 8
    assert torch.equal(backend.unpack(packed, window, low, bits, dtype), planes)


@pytest.mark.parametrize("fusion", FUSIONS, ids=str)
def test_they_serve_a_stream_too(kernels, fusion):
    lif = kernels.lif(0.5, norm=snn.BNTT(5, 3)).double()
    x, membrane = (
        torch.randn(n, 2, 5, 4, 6).double().to(kernels.device).requires_grad_()
        for n in (1 if "static" in fusion else 3, 1)
    )

    def results(pool, **options):
        carry = Carry((membrane[0], None))
        outputs = pool(lif(x.expand(3, -1, -1, -1, -1), carry=carry, **options)), carry.state[0]
        upstream = [torch.arange(y.numel()).sin().view(y.shape).to(y) for y in outputs]
        return outputs, torch.autograd.grad(outputs, [x, membrane, *lif.parameters()], upstream)

    expected = results(snn.OverTime(nn.AvgPool2d(2)) if "pool" in fusion else nn.Identity())
    torch.testing.assert_close(
        results(nn.Identity(), plan=lif._plan(x)._replace(**fusion)), expected, rtol=0, atol=1e-10
    )


@pytest.mark.parametrize("size", [(4, 4), (5, 6), (2, 7), (3, 3)])
def test_the_pool_outside_the_kernel_saves_nothing(size):
    x, saved = torch.randn(2, 3, *size, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ours = avg_pool_2x2(x)
    expected = nn.AvgPool2d(2)(x)
    assert not saved
    assert torch.equal(ours, expected)
    assert torch.equal(*(torch.autograd.grad(y, x, expected.detach())[0] for y in (ours, expected)))
