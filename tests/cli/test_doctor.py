import pytest

from snn.cli import doctor, main
from snn.ops.cpu import launch as cpu


def test_a_sound_installation_passes(capsys):
    main(["doctor", "--device", "cpu"])
    text = capsys.readouterr().out
    assert text.count("\n  ok ") == 8
    assert "images/s" in text
    assert "torch 2." in text


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_wrong_gradient_fails_and_is_named(capsys, monkeypatch, factor):
    def wrong(*args, right=cpu.lif_backward):
        scale, shift, threshold, leak = right(*args)
        return [scale, shift, threshold * factor, leak]

    monkeypatch.setattr(cpu, "lif_backward", wrong)
    monkeypatch.setattr(doctor, "_train", lambda device: 1 / 0)
    with pytest.raises(SystemExit, match="6 of the checks failed"):
        main(["doctor", "--device", "cpu"])
    text = capsys.readouterr().out
    assert text.count("the gradient of threshold by") == 4
    assert "ZeroDivisionError" in text
