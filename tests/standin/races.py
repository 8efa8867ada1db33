"""What the rehearsal of ``make check-cuda`` leaves out. ``tests/test_standin.py`` starts these tests."""

import re

import pytest
import torch

from benchmarks import networks, steps, tuning
from benchmarks.cases import PACKAGES, TITLES, VARIANTS, Case
from benchmarks.worker import Contender, Worker
from snn.cli import doctor
from snn.ops.triton import launch

pytestmark = pytest.mark.slow

NAMES = ("snn", "loop", "SpikingJelly", "snnTorch", "memopt", *VARIANTS)
RACES = [(kind, name) for kind in TITLES for name in NAMES if Case(kind).takes(name)]


@pytest.fixture
def _without_values(card, monkeypatch):
    monkeypatch.setattr(card, "skips_triton", True)
    monkeypatch.setattr("snn.ops.backend.disagreement", lambda *_: "")  # Skipped kernels would fail it.


@pytest.mark.usefixtures("_without_values")
def test_the_doctor_comes_to_its_verdicts_on_kernels_that_do_nothing(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_STEPS", 3)
    with pytest.raises(SystemExit, match="of the checks failed"):
        doctor.main(["--device", "cuda"])
    printed = capsys.readouterr().out
    assert len(re.findall(r"FAILED +triton \w+, \w+ +differs from the reference", printed)) == 5, printed
    assert "triton back end)" in printed
    assert "Error" not in printed


@pytest.mark.usefixtures("_without_values")
@pytest.mark.parametrize(("kind", "name"), [race for race in RACES if race[0] != "vgg25"])
def test_a_contender_takes_its_steps_on_the_second_card(card, kind, name):
    pytest.importorskip(PACKAGES.get(name, "torch"))
    worker = Worker(Contender(name), Case(kind, precision="bf16", device="cuda:1", tiny=True))
    worker.step()
    card.clear()
    worker.step()
    kernels = {kernel for kernel, _ in card.launches}
    assert card.touched == {1}
    # Under a convolution's feedback, auto leaves such small steps to PyTorch.
    assert ("triton scan" in kernels) == (name in ("snn", *VARIANTS) and kind != "conv-recurrent")
    assert ("triton _forward_kernel" in kernels) == (name in ("SpikingJelly", "memopt"))


@pytest.mark.parametrize("kind", ["long", "dense", "conv"])
def test_spikingjellys_kernels_compute_what_ours_do(kind):
    pytest.importorskip("spikingjelly")

    def results(name):
        case = Case(kind, device="cuda:0", tiny=True)
        given = steps.placed(networks.problem(case), torch.device(case.device))
        model = given.model if name == "snn" else steps.peer_model(name, case, given.model)
        output = (steps.ours(case, given, kind) if name == "snn" else steps.peer(case, model, given.x))()
        return output.cpu(), [weight.grad.cpu() for weight in model.parameters() if weight.dim() > 1]

    torch.testing.assert_close(results("SpikingJelly"), results("snn"), rtol=1e-3, atol=1e-5)


def test_a_tuning_that_fails_or_computes_something_else_gets_no_time():
    result = torch.zeros(2, device="cuda")

    def kernel(tuning=launch.TUNING):
        if tuning != launch.TUNING._replace(registers=96):
            result.fill_(1 / (tuning.tile != 512))

    found = tuning.cells(kernel, result, 1, 2)
    assert (found["registers=96"], found["tile=512"]) == (["wrong result", ""], ["ZeroDivisionError", ""])
    assert found["tile=2048"][1].endswith(")")
