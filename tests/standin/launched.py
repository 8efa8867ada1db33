"""Every variant of the kernels through Triton's compiler and launcher. ``tests/test_standin.py`` starts these tests.

They need ``STANDIN_COMPILE=1``. The mock driver checks each launch, and the interpreter computes its values.
"""

import copy

import pytest
import torch
from torch import nn
from triton.backends.nvidia.driver import CudaLauncher

import snn
from snn.errors import InputError
from snn.ops.comparison import TOLERANCES, compare, with_gradients
from snn.ops.triton import launch
from tests.marks import with_slow
from tests.standin.step_cost import step_cost

SCANS = {"scan", "scan_backward"}
APART = SCANS | {"moments", "moments_backward"}
JOINED = APART | {"normalize", "totals"}


class Noisy(snn.LIF):
    """Its noise is drawn in the kernel, but too small to tell it from the reference's."""

    def step(self, x, state, threshold, leak):
        return super().step(x + 1e-12 * (torch.randn_like(x) + torch.rand_like(x)), state, threshold, leak)


def pooled(pool, norm=None):
    return snn.Sequential(snn.LIF(norm=norm), snn.OverTime(pool(2)))


VARIANTS = {
    "plain": (lambda: snn.LIF(learn_leak=True), (3, 5, 37), SCANS),
    "sizes of 1": (snn.LIF, (1, 1, 1), SCANS),
    "two variables": (snn.ALIF, (40, 2, 5), SCANS),
    "noise": (Noisy, (3, 5, 37), SCANS),
    "BNTT": (lambda: snn.LIF(norm=snn.BNTT(37, 3), channels=37), (3, 5, 37), JOINED),
    "tdBN on one channel": (lambda: snn.LIF(norm=snn.TdBN(1)), (3, 2, 1, 4, 4), JOINED),
    "TEBN": (lambda: snn.LIF(norm=snn.TEBN(37, 3)), (3, 5, 37), APART),
    "running statistics": (lambda: snn.LIF(norm=snn.BNTT(37, 3)).eval(), (3, 5, 37), SCANS),
    "average pool": (lambda: pooled(nn.AvgPool2d, snn.BNTT(16, 3)), (3, 2, 16, 4, 4), JOINED),
    "max pool at an odd edge": (lambda: pooled(nn.MaxPool2d), (3, 2, 5, 5, 3), SCANS),
    "1-d average pool": (lambda: pooled(nn.AvgPool1d), (3, 2, 5, 7), SCANS),
    "1-d max pool": (lambda: pooled(nn.MaxPool1d, snn.TdBN(5)), (3, 2, 5, 8), JOINED),
    "recurrent": (lambda: snn.Recurrent(snn.LIF(norm=snn.TdBN(20)), 20), (4, 3, 20), APART),
    "recurrent and wide": (lambda: snn.Recurrent(snn.LIF(backend="triton"), 260), (2, 2, 260), SCANS),
    "integrator": (snn.LeakyIntegrator, (3, 5, 37), SCANS),
}


@pytest.fixture(autouse=True)
def _without_the_first_use_check(monkeypatch):
    """It would fall back to the reference, and its launches would count."""
    monkeypatch.setattr("snn.ops.backend.disagreement", lambda *_: "")


def launched(card):
    return {name.removeprefix("triton ") for name, _ in card.launches if name.startswith("triton ")}


def results(layer, x):
    leaves = {"x": x.clone().requires_grad_(), **dict(layer.named_parameters())}
    return with_gradients({"the output": layer(leaves["x"])}, leaves)


CASES = [(name, dtype) for name in VARIANTS for dtype in ("float32", "bfloat16")]
CASES += [(name, dtype) for name in ("average pool", "recurrent") for dtype in ("float16", "float64")]


@pytest.mark.parametrize("case", with_slow(CASES, *set(CASES) - {("max pool at an odd edge", "bfloat16")}), ids=str)
def test_a_variant_gives_the_references_results(card, case):
    (build, shape, kernels), dtype = VARIANTS[case[0]], getattr(torch, case[1])
    torch.manual_seed(0)
    layer, x = build().to("cuda:1", torch.promote_types(dtype, torch.float32)), torch.randn(shape).to("cuda:1", dtype)
    plain = copy.deepcopy(layer)
    for part in (part for part in plain.modules() if hasattr(part, "backend")):
        part.backend = "reference"
    found = results(layer, x + 1)
    assert launched(card) >= kernels
    assert not any("pool" in name for name, _ in card.launches)
    passed, text = compare(found, results(plain, x + 1), TOLERANCES[dtype])
    assert passed, text


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("window", "low", "bits"), [(1, 0, 1), (1, -1, 2), (4, 0, 4), (1, 1, 8)])
def test_packing(dtype, window, low, bits):
    planes = (torch.randint(2**bits, (8 // bits, 1100)) / window + low).to("cuda", dtype)
    assert torch.equal(launch.unpack(launch.pack(planes, window, low, bits), window, low, bits, dtype), planes)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["model=vgg9_bntt", "model=vgg9_bntt cuda_graphs=true", "model=rsnn timesteps=10"])
def test_a_training_step_at_its_real_sizes(card, job):
    cost = step_cost(card, [*job.split(), "data.batch_size=8", "data.train_limit=100", "data.test_limit=8"])
    assert {name for name, _ in cost.launches} & {"triton scan_backward", "graph"}


def test_the_driver_refuses_what_a_card_would_and_notices_a_changed_argument(monkeypatch):
    planes, call = torch.ones(8, 16, device="cuda"), CudaLauncher.__call__
    with monkeypatch.context() as patch:
        patch.setattr(CudaLauncher, "__call__", lambda self, x, y, *rest: call(self, x, 1 << 16, *rest))
        with pytest.raises(InputError, match=r"cannot run the kernel pack on cuda:0 .*invalid argument.*=reference"):
            launch.pack(planes, 1, 0, 1)

    def with_another_size(self, *args):
        call(self, *[17 if type(value) is int and value == 16 else value for value in args])

    monkeypatch.setattr(CudaLauncher, "__call__", with_another_size)
    with pytest.raises(ValueError, match=r"pack was given \[.*16, 0\], but would have found \[.*17, 0\]"):
        launch.pack(planes, 1, 0, 1)
