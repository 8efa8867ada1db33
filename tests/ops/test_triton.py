"""CUDA code without a GPU: interpreted, compiled for real cards, and run on fake tensors."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.torch_version import TorchVersion

import snn
from snn.layers.state import Carry
from snn.neurons.feedback import linear_form
from snn.ops import rows
from snn.surrogate import ArcTan, Gaussian, Sigmoid
from tests.marks import with_slow

triton = pytest.importorskip("triton")
machine_code = pytest.importorskip("benchmarks.machine_code")


@pytest.mark.skipif(
    TorchVersion(triton.__version__) < "3.6" and TorchVersion(np.__version__) >= "2.4",
    reason="Triton 3.5's interpreter needs a NumPy older than 2.4",
)
@pytest.mark.parametrize("cases", with_slow(["not slow", "slow"], "slow"))
def test_the_kernel_tests_pass_in_the_interpreter(cases):
    here = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-m", cases, "-k", "interpreter"]
    names = (
        "fused",
        "fusions",
        "pools",
        "normalized_scan",
        "formulas",
        "random_steps",
        "recurrence",
        "noise",
        "feedback",
        "tracing",
    )
    command += [here / f"test_{name}.py" for name in names]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def train_once(shape, dtype, layer, stream):
    layer, x = layer.to(torch.promote_types(dtype, torch.float32)), torch.ones(shape, dtype=dtype)
    fusions, initial, options = len(shape) == 5, torch.ones(shape[1:], requires_grad=True), {}
    if fusions:
        options["plan"] = layer._plan(x)._replace(pool=("avg_pool2d", "max_pool2d")[shape[3] % 2], static=True)
    carry = Carry(((initial,) * layer.variables, None)) if stream else None
    layer(x.requires_grad_(), carry=carry, **options).sum().backward()
    launcher, code = rows.kernels("triton"), (4, 0, 4) if fusions else (1, 0, 1)
    launcher.unpack(launcher.pack(torch.ones(8 // code[2], shape[0], dtype=dtype), *code), *code, dtype)


def build(capability, shape, dtype, layer, stream):
    built = machine_code.compiled(lambda: train_once(shape, dtype, layer, stream), capability)
    names = ["moments", "normalize", "scan", "scan_backward", "totals", "moments_backward", "pack", "unpack"]
    if stream or isinstance(layer, snn.Recurrent):
        names = [name for name in names if name not in ("normalize", "totals")]
    assert [kernel.name for kernel in built] == names
    return built


class Everything(snn.surrogate.Surrogate):
    """Each function that the printed source may call."""

    def derivative(self, x):
        return (x.abs().sqrt() + x.exp().log() + x.erf()).relu() * (x.sin() + x.cos() + x.exp2().log2() % 0.5)


class Noisy(snn.LIF):
    def step(self, x, state, threshold, leak):
        return super().step(x + torch.randn_like(x) * torch.bernoulli(x), state, threshold, leak)


def lif(channels, reset="soft", kind=snn.LIF, **options):
    return kind(reset=reset, learn_leak=True, norm=snn.TdBN(channels), **options)


EVERYTHING = lif(1, surrogate=Everything())
CARDS = {
    "sm75": (75, (4, 64, 64), torch.float16, lif(64), False),
    "sm80": (80, (25, 50, 37), torch.bfloat16, lif(37, "hard", leak=torch.ones(37), surrogate=Gaussian()), True),
    "sm90": (90, (4, 64, 256), torch.float32, lif(256, detach_reset=False, surrogate=ArcTan()), True),
    "sm100": (100, (4, 64, 3), torch.bfloat16, lif(3, "none", threshold_steps=4, surrogate=Sigmoid()), False),
    "sm75 with fusions": (75, (4, 2, 64, 8, 8), torch.float16, lif(64), False),
    "sm100 with fusions": (100, (4, 2, 37, 2, 2), torch.bfloat16, lif(37, kind=snn.ALIF), False),
    "sm90 with a max pool": (90, (4, 2, 64, 7, 7), torch.bfloat16, lif(64), False),
    "sm90 with noise": (90, (4, 64, 64), torch.float32, lif(64, kind=Noisy), False),
    "sm80 recurrent": (80, (100, 8, 32), torch.float32, snn.Recurrent(lif(32, kind=snn.ALIF), 32), False),
    "sm90 widest": (90, (100, 8, 1024), torch.bfloat16, snn.Recurrent(lif(1024, kind=snn.ALIF), 1024), False),
    # Triton turns every integer argument of 1 into a constant, which has no methods.
    "sizes of 1": (80, (1, 2, 1), torch.float64, EVERYTHING, True),
    "sizes of 1 in one node": (80, (1, 2, 1), torch.float64, snn.LIF(norm=snn.BNTT(1, 1)), False),
    "sm90 BNTT": (90, (4, 64, 64), torch.bfloat16, snn.LIF(norm=snn.BNTT(64, 4)), False),
    "sm90 TAB": (90, (4, 64, 64), torch.bfloat16, snn.LIF(norm=snn.TAB(64, 4)), False),
    "sizes of 1 in TAB": (80, (1, 2, 1), torch.float64, snn.LIF(norm=snn.TAB(1, 1)), False),
}


QUICK = ("sm75 with fusions", "sm80 recurrent", "sm90", "sm100", "sizes of 1")  # one for each card


@pytest.mark.parametrize("case", with_slow(CARDS, *CARDS.keys() - QUICK))
def test_the_kernels_compile_without_spills(case):
    for kernel in build(*CARDS[case]):
        usage = machine_code.resources(kernel)
        assert usage["LOCAL"] == 0, kernel.name
        if EVERYTHING not in CARDS[case]:  # CUDA's sine keeps a table on the stack.
            if usage["STACK"]:  # An older Triton spills a register or two, outside the loops.
                assert TorchVersion(triton.__version__) < "3.8", kernel.name
                assert not re.search(r"\b(LDL|STL)\b", str(machine_code.inner_loops(kernel))), kernel.name
            assert not re.search(r"\bfma\.rn\.f32", kernel.asm["ptx"]), "a fused multiply-add could flip a spike"


LAYERS = [*machine_code.LAYERS]


@pytest.mark.skipif(TorchVersion(triton.__version__) < "3.8", reason="the counts are those of Triton 3.8")
@pytest.mark.parametrize("layer", with_slow(LAYERS, *LAYERS[2:4], *LAYERS[5:]))
def test_the_machine_code_stays_lean(layer):
    most = (9, 9) if "Recurrent" in layer else (22, 80) if "max" in layer else (20, 80)
    for found, limit in zip(machine_code.layer_counts(layer), most, strict=True):
        assert limit / 3 < found.instructions <= limit
        assert (found.divisions, found.barriers, found.spilled_bytes) == (0, 0, 0)
        assert found.warps >= 16  # An H100 then holds all of backward's programs at once.


def test_the_counts_see_divisions_and_barriers(monkeypatch):
    launch = rows.kernels("triton")
    monkeypatch.setattr(launch, "TUNING", launch.Tuning(backward_warps=4))  # They sum through shared memory.
    layer, x = snn.LIF(surrogate=ArcTan(), norm=snn.BNTT(64, 4)), torch.ones(4, 64, 64).bfloat16()
    (kernel,) = (k for k in machine_code.compiled(lambda: layer(x).sum().backward()) if k.name == "scan_backward")
    found = machine_code.counts(kernel)
    assert found.divisions == 8  # one for each of a thread's elements
    assert found.barriers > 0


@pytest.fixture
def fake_card():
    with FakeTensorMode(), torch.no_grad():
        try:
            torch.empty(2, device="cuda")[:1].copy_(torch.empty(1, device="cuda"))
        except (RuntimeError, AssertionError):
            pytest.skip("this build of PyTorch needs a driver even for fake CUDA tensors")
        yield


@pytest.mark.usefixtures("undecided", "fake_card")
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("norm", [snn.BNTT, snn.TdBN, None])
def test_a_forward_pass_mixes_no_devices(norm, backend):
    with torch.device("cuda"):
        model = snn.models.vgg9_bntt(1, 4, 10, 2, 1 / 32, norm=norm, encoder=snn.PoissonEncoder())
        images = torch.empty(2, 1, 4, 4)
    for layer in model.modules():
        if isinstance(layer, snn.LIF):
            layer.backend = backend
    assert model.neuron1.backend_for(images) == ("triton" if backend == "auto" else "reference")
    assert model(images).is_cuda
    assert model.eval().scan(images)[0].is_cuda


@pytest.mark.gpu
def test_auto_chooses_triton_on_a_card():
    assert snn.LIF().cuda().backend_for(torch.ones(1, 1, device="cuda")) == "triton"


@pytest.mark.gpu
def test_sums_are_the_same_in_every_run():
    lif = snn.LIF(norm=snn.BNTT(37, 4), learn_leak=True, backend="triton").cuda()
    x = torch.randn(4, 64, 37, 32, 32, device="cuda")
    runs = [torch.autograd.grad((lif(x) * x).sum(), list(lif.parameters())) for _ in range(5)]
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of free GPU memory")
    x = torch.ones(3, (1 << 30) + 5, dtype=torch.float16, device="cuda", requires_grad=True)
    small = x[:, :1].detach().clone().requires_grad_()
    lif = snn.LIF(backend="triton").cuda()
    spikes, expected = lif(x), lif(small)
    torch.autograd.backward([spikes, expected], [x.detach(), small.detach()])
    assert torch.equal(spikes[:, -1:], expected)
    assert torch.equal(x.grad[:, -1:], small.grad)


def test_a_wider_recurrent_layer_calls_its_feedback():
    forms = [linear_form(torch.nn.Linear(n, n), torch.zeros(2, n), rows.Plan("triton"), 2) for n in (1024, 1025)]
    assert [form is None for form in forms] == [False, True]
