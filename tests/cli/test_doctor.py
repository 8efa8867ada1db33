import re

import pytest
import torch

from snn.cli import doctor, main
from snn.ops import compact
from snn.ops.codegen.program import parse
from snn.ops.cpu import launch as cpu
from snn.ops.cpu import winograd


@pytest.fixture
def avx2(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)


def test_a_sound_installation_passes(capsys, avx2):
    main(["doctor", "--device", "cpu"])
    text = capsys.readouterr().out
    assert text.count("\n  ok ") == 8
    assert "images/s" in text
    assert "torch 2." in text


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_wrong_gradient_fails_and_is_named(capsys, monkeypatch, factor):
    def wrong(program, *args, right=cpu.scan_backward):
        matrix, sums = right(program, *args)
        threshold = parse(program).axes.index("C") if "C" in parse(program).axes else 0
        return matrix, sums | {threshold: sums[threshold] * factor}

    monkeypatch.setattr(cpu, "scan_backward", wrong)
    monkeypatch.setattr("snn.neurons.direct._suits", lambda *_: False)  # A planned call would go round it.
    monkeypatch.setattr(doctor, "_train", lambda device: 1 / 0)
    monkeypatch.setattr(doctor, "winograd_wins", lambda *_: False)  # Those checks have no neuron, and take a second.
    with pytest.raises(SystemExit, match="6 of the checks failed"):
        main(["doctor", "--device", "cpu"])
    text = capsys.readouterr().out
    assert text.count("the gradient of threshold by") == 4
    assert "ZeroDivisionError" in text


@pytest.mark.parametrize(("vectors", "verdict"), [("AVX2", "FAILED"), ("DEFAULT", "unused")])
def test_winograd_is_never_called_ok_unless_it_ran(capsys, monkeypatch, avx2, vectors, verdict):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(winograd, "convolve", lambda *args, right=winograd.convolve: 1.1 * right(*args))
    passed = [
        doctor._report(title, check)
        for title, check in doctor._checks(torch.device("cpu")).items()
        if "convolution" in title
    ]
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [verdict] * 2
    assert passed == [verdict == "unused"] * 2


@pytest.mark.parametrize(("backend", "device"), [("cpu", "cpu"), pytest.param("triton", "cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("fault", "words"), [(None, "within"), ("kept", "conv2.0, .* did not run again"), ("wrong", "differs from a pass")]
)
def test_recomputing_passes_only_if_it_happens_and_is_right(monkeypatch, backend, device, fault, words):
    if fault == "kept":  # as in float64, where the neuron copies the convolution's output to its own layout
        monkeypatch.setattr(compact.Recomputed, "holds", lambda self, x: False)
    if fault == "wrong":
        monkeypatch.setattr("snn.models.fusions.Recomputed", lambda y, right: compact.Recomputed(y, lambda: -right()))
    passed, text = doctor._recompute(backend, torch.device(device), "fp32")
    assert passed == (fault is None), text
    assert re.search(words, text)


@pytest.mark.parametrize(("capability", "half"), [((7, 5), "fp16"), ((9, 0), "bf16")])
def test_a_card_recomputes_in_the_precisions_that_it_trains_in(monkeypatch, capability, half):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert {"recomputing, fp32", f"recomputing, {half}"} <= doctor._checks(torch.device("cuda", 0)).keys()
