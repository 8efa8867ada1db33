import sys
from pathlib import Path

import pytest

from snn.cli import main

SOURCE = """
import snn, torch
from tests.own_neurons import Adapting, Overshooting

class Centred(snn.LIF):
    def step(self, x, state, threshold, leak):
        return super().step(x - x.mean(1, keepdim=True), state, threshold, leak)

class Deaf(snn.LIF):
    def step(self, x, state, threshold, leak):
        return super().step(0 * x, state, threshold, leak)
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snn.cli.doctor._TIMED", (8, 8, 48))
    Path("my_file.py").write_text(SOURCE)
    yield lambda *arguments: main(["doctor", "--device", "cpu", "--neuron", *arguments])
    sys.modules.pop("my_file", None)


def test_a_neuron_from_the_working_folder_is_compared_and_timed(doctor, capsys):
    doctor("my_file.Adapting", "neuron.gain=0.3")
    text = capsys.readouterr().out
    assert text.count("\n  ok ") == 3
    assert " ms, reference " in text
    assert "All is well" in text


def test_a_kernel_that_differs_fails(doctor, capsys, monkeypatch):
    def wrong(plan, step, x, *args, right=sys.modules["snn.neurons.step"].scan, **options):
        return right(plan, step, x + 1e-6 * (x - x.detach()), *args, **options)

    monkeypatch.setattr("snn.neurons.step.scan", wrong)
    with pytest.raises(SystemExit, match="2 of the checks failed"):
        doctor("my_file.Adapting")
    assert capsys.readouterr().out.count("differs from the reference in the gradient of the input by") == 2


def test_it_says_why_a_neuron_is_not_fused(doctor, capsys):
    doctor("my_file.Centred")
    text = capsys.readouterr().out
    assert "since it uses mean" in text
    assert "my_file.py, line 7" in text
    assert "\n  ok " not in text
    assert "All is well" not in text


@pytest.mark.parametrize(("name", "reason"), [("Overshooting", "spike_range=(0, 1)"), ("Deaf", "never fired")])
def test_a_comparison_that_proves_nothing_fails(doctor, capsys, monkeypatch, name, reason):
    monkeypatch.setattr("snn.cli.doctor.NeuronUnderTest._time", lambda *args: (None, ""))
    with pytest.raises(SystemExit, match="2 of the checks failed"):
        doctor(f"my_file.{name}")
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("my_file.Adaptin", "--neuron my_file.Adaptin cannot be imported"),
        ("my_file.torch", "is no class or function"),
        ("adlf", "Did you mean adlif?"),
        ("psn", "has no kernels to check"),
        ("my_file.Adapting neuron.gian=1", "Did you mean neuron.gain?"),
    ],
)
def test_a_wrong_name_or_key_is_refused(doctor, refusal, arguments, reason):
    assert reason in refusal(doctor, *arguments.split())
