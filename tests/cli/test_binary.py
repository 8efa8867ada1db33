"""``--binary``, in ``snn eval`` and ``snn export``."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import snn
from snn.cli import main
from snn.conversion.binary import to_binary
from snn.errors import InputError
from snn.interop.agreement import MismatchError


def read(path):
    return json.loads(Path(path).read_text())


def test_the_commands(train, refusal, capsys, monkeypatch):
    monkeypatch.setattr("snn.analysis.result.save_figure", lambda figure, stem, force: None)
    results = train("neuron=ilif", "timesteps=1", "backend=reference", "trainer.epochs=1", "model.hidden=[200,100]")
    capsys.readouterr()
    main(["eval", "run", "--binary", "--all", "--json", "scores.json"])
    printed, scores, cost = capsys.readouterr(), read("scores.json"), read("run/analysis-binary/cost.json")
    assert "each layer waits for all the binary steps of the one before, so the latency is 8 steps" in printed.out
    assert {path.stem for path in Path("run/analysis-binary").glob("[!.]*")} == {"activity", "cost", "errors"}
    assert all(f"The {name} analysis does not serve a binary form" in printed.err for name in ("latency", "robustness"))
    for key in ("test_accuracy", "test_loss", "firing_rate", "accumulates", "multiply_accumulates", "energy_pj"):
        assert scores[key] == pytest.approx(results[key], rel=1e-5)
    assert (scores["binary_steps"], scores["latency_steps"], scores["cost_left_out"]) == (4, 8, {})
    assert (cost["neuron_updates"], cost["latency_steps"]) == (4 * (10 + 5), 8)
    assert cost["accumulates"] == scores["accumulates"] > 0
    assert cost["energy_without_spikes_pj"] == scores["energy_without_spikes_pj"] == results["energy_without_spikes_pj"]

    assert "Leave out --latency" in refusal(main, ["eval", "run", "--binary", "--latency"])
    for flags in (["nir"], ["onnx", "--step"]):
        assert "each layer waits" in refusal(main, ["export", "run", "--binary", "--output", "x", "--format", *flags])
    main(["export", "run", "--binary", "--format", "pt2", "--output", "model.pt2"])
    assert "the latency is 8 steps" in capsys.readouterr().out
    metadata = {"binary_steps": "", "latency_steps": ""}
    module = torch.export.load("model.pt2", extra_files=metadata).module()
    assert (metadata["binary_steps"], metadata["latency_steps"]) == ("4", "8")
    x, interpreter = torch.randn(9, 1, 28, 28), torch.fx.Interpreter(module, garbage_collect_values=False)
    torch.testing.assert_close(interpreter.run(x), snn.load("run")(x))
    _, *later = (node.args[0] for node in module.graph.nodes if node.target is torch.ops.aten.linear.default)
    assert len(later) == 2 * 4
    assert set(torch.cat([interpreter.env[node].flatten() for node in later]).tolist()) == {0, 1}


def test_a_bf16_run_is_scored_in_float32_where_both_forms_agree(train, refusal):
    train("neuron=ilif", "timesteps=1", "backend=reference", "trainer.epochs=1", "precision=bf16")
    main(["eval", "run", "--binary", "--json", "binary.json"])
    main(["eval", "run", "precision=fp32", "--json", "integer.json"])
    binary, integer = read("binary.json"), read("integer.json")
    assert (binary["precision"], read("run/results.json")["precision"]) == ("fp32", "bf16")
    for key in ("test_accuracy", "test_loss", "firing_rate"):
        assert binary[key] == pytest.approx(integer[key], rel=1e-5)
    assert "exact only in float32" in refusal(main, ["eval", "run", "--binary", "precision=bf16"])


def pooling(pool):
    layers = {
        "neuron": snn.ILIF(max_spikes=3, backend="reference"),
        "pool": snn.OverTime(pool),
        "conv": snn.OverTime(nn.Conv2d(1, 2, 2), nn.Flatten()),
    }
    return snn.models.Network(layers, (1, 4, 4), 1)


def test_the_cost_by_hand():
    model, x = pooling(nn.AvgPool2d(2)), torch.zeros(1, 1, 4, 4)
    x[0, 0, 0] = torch.tensor([3.0, 2, 0, 1])
    integer, binary = (snn.analysis.measure_cost(each, [(x, torch.zeros(1))]) for each in (model, to_binary(model)))
    assert (integer.accumulates, integer.neuron_updates, integer.latency_steps) == (6 * 2, 16, None)
    assert (binary.accumulates, binary.neuron_updates, binary.latency_steps) == (6 * 2, 3 * 16, 3)
    assert "48 neuron updates, and a latency of 3 binary steps" in str(binary)


def test_onnx_holds_a_synapse_for_each_binary_step(tmp_path):
    pytest.importorskip("onnxscript")
    onnx = pytest.importorskip("onnx")
    written = snn.export(pooling(nn.MaxPool2d(2)), tmp_path / "model.onnx", binary=True)
    nodes = onnx.load(written.path).graph.node
    assert [len(node.input) for node in nodes if node.op_type == "Conv"] == [3, 2, 2]  # The bias comes once.
    assert [node.op_type for node in nodes].count("MaxPool") == 3


def test_an_export_is_checked_against_the_integer_model(tmp_path, monkeypatch):
    model = pooling(nn.MaxPool2d(2))
    with pytest.raises(InputError, match=r"binary form does not go with --step \(step=True\)"):
        snn.export(model, tmp_path / "model.onnx", binary=True, step=True)
    with pytest.raises(InputError, match="source is a binary form"):
        snn.export(to_binary(model), tmp_path / "model.pt2")

    def with_a_bias_at_each_step(function, steps, args, kwargs):
        return sum(function(step, *args[1:], **kwargs) for step in steps)

    monkeypatch.setattr("snn.conversion.trains.through_synapse", with_a_bias_at_each_step)
    with pytest.raises(MismatchError, match="the logits differ"):
        snn.export(model, tmp_path / "model.pt2", binary=True)
    assert not list(tmp_path.iterdir())


class AddsInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.fc = snn.ILIF(), snn.ILIF(0.5), nn.Linear(3, 2)

    def forward(self, x):
        spikes = self.a(x)
        spikes += self.b(x)
        return self.fc(spikes)


@pytest.mark.parametrize("binary", [False, True])
def test_spikes_that_are_added_in_place_pass_the_check(tmp_path, binary):
    model = snn.models.Network({"body": AddsInPlace()}, (3,), 1)
    written = snn.export(model, tmp_path / "model.pt2", input="static", binary=binary)
    assert "\n0 of 384 neuron outputs differ" in written.check
