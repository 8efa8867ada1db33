"""Thresholds and firing rates on the console."""

import io
import re

import pytest
from tqdm import tqdm

from snn.train.progress import log_layers, log_step, log_to_console, progress_bar

SHORT = ("trainer.epochs=1", "backend=reference")


def test_learnt_thresholds_and_firing_rates_are_those_of_the_logs(train, folder, capsys):
    results = train(*SHORT, "neuron.threshold=[0.5,2]", "optimizer.threshold_lr=0.1")
    assert results["initial_means"] == {"threshold/neuron1": 0.5, "threshold/neuron2": 2}
    printed, (row,), curves = capsys.readouterr().out, folder("run").epochs(), folder("run").curves()
    for name, tag, scale, error in (("threshold", "threshold", 1, 0.005), ("firing", "firing_rate", 100, 0.05)):
        cells = re.search(f"  {name} by layer(.*)", printed)[1].replace("%", "").split()
        assert list(map(float, cells)) == pytest.approx([scale * row[f"{tag}/neuron{i}"] for i in (1, 2)], abs=error)
        mean = sum(curves[f"{tag}/neuron{i}"][-1][1] for i in (1, 2)) / 2  # The layers are of one size.
        assert float(re.search(rf"step 5/5: .*{name} ([\d.]+)", printed)[1]) == pytest.approx(scale * mean, abs=error)


@pytest.mark.parametrize(
    ("keys", "words"), [("neuron=relu", set()), ("neuron.learn_threshold=false trainer.ema_decay=0.9", {"firing"})]
)
def test_fixed_thresholds_and_activations_are_not_shown(train, capsys, keys, words):
    train(*SHORT, *keys.split())
    assert set(re.findall("threshold|firing", capsys.readouterr().out)) == words


@pytest.mark.parametrize("columns", [40, 80, 200])
def test_a_deep_network_shows_the_layers_that_fit_under_their_numbers(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    with log_to_console():
        log_layers({"50": -45.0}, {str(layer): layer / 100 for layer in range(1, 51)})
    lines = capsys.readouterr().out.splitlines()
    assert all(min(columns, 100) - 6 < len(line) <= min(columns, 100) for line in lines)
    numbers, thresholds, rates = (line[20:].split() for line in lines)
    assert (numbers[0], numbers[-1], thresholds[0], thresholds[-1]) == ("1", "50", "-", "-45.0")
    assert rates == [f"{number}.0%" for number in numbers]


@pytest.mark.parametrize("columns", range(70, 120, 7))
def test_the_bar_cuts_no_number_short(monkeypatch, columns):
    monkeypatch.setattr("sys.stderr", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    parts = ["loss 2.3059, accuracy 11.8%", "firing 19.2%", "threshold 1.60", "739 images/s"]
    with progress_bar("epoch 10/10", 0, 9, True) as bar:
        bar.ncols = columns
        log_step(bar, "epoch 10/10", "1/9", parts)
        line = tqdm.format_meter(**bar.format_dict | {"n": 1, "rate": 0.001})  # Hours are left.
    assert len(line) <= columns
    assert line.endswith(tuple(parts))
    assert ("images/s" in line) == (columns >= 108)
