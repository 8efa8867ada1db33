"""The benchmark's parts, without their timings."""

import pytest
import torch

import snn
from benchmarks import contenders, measure, tables
from benchmarks.worker import Case


@pytest.fixture
def images():
    pytest.importorskip("spikingjelly")
    torch.manual_seed(0)
    return torch.randn(4, 3, 32, 32)


def test_the_loop_and_spikingjelly_compute_our_function(images):
    assert max(contenders.differences(images).values()) < 1e-11


def test_another_function_is_noticed(images, monkeypatch):
    monkeypatch.setattr(contenders.Spike, "backward", staticmethod(lambda ctx, grad: grad))
    with pytest.raises(AssertionError, match="loop computes another function"):
        contenders.differences(images)


def test_a_race_gives_a_row_for_each_process(images, tmp_path):
    state = snn.models.vgg9_bntt().state_dict()
    weights = {"fresh": state, "trained": state}
    torch.save({"images": images, "labels": torch.arange(4), "weights": weights}, tmp_path / "inputs.pt")
    case = measure.race(["loop"], Case("train", 2, 4), ("fp32", "cpu", tmp_path / "inputs.pt"), rounds=1)
    (row,) = case["rows"]
    assert (row["name"], row["seconds"].keys()) == ("loop", weights.keys())
    assert row["bytes"] > 2 * 4 * 64 * 32 * 32 * 4  # the first layer's spikes


def test_ratios_are_to_the_best_peer_in_each(tmp_path):
    figures = {"snn": (1.0, 10e6), "loop": (4.0, 40e6), "Norse": (2.0, 80e6)}
    rows = [
        {"name": name, "batch": 8, "seconds": {"fresh": seconds}, "bytes": size, "first": 3}
        for name, (seconds, size) in figures.items()
    ]
    results = {"hardware": {"device": "Card"}, "versions": {}, "differences": {}, "scaling": [], "trainer": []}
    results["cases"] = [{"title": "Step", "kind": "train", "rows": rows}]
    assert "| snn | 8 | 2.00 | 10 | 0.25 | 3.0 |" in tables.markdown(results)
    tables.chart(results, tmp_path / "chart")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
