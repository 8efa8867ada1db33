"""A file of many steps holds one loop for each layer."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

import snn

slow = partial(pytest.param, marks=pytest.mark.slow)


def layers_of(name):
    if name == "recurrent":
        return [snn.OverTime(nn.Linear(3, 8)), snn.Recurrent(snn.SEAdLIF(features=8), 8), snn.LeakyIntegrator(0.8)]
    if name == "by step":
        neuron = snn.LIF(norm=snn.BNTT(3, timesteps=40), threshold_steps=40, channels=3)
        neuron.threshold.data.uniform_(0.5, 2)
        return [neuron]
    if name == "images":
        return [nn.Unflatten(2, (3, 1, 1)), snn.OverTime(nn.Conv2d(3, 4, 2, padding=1)), snn.LIF(), nn.Flatten(2)]
    return [layer for size in range(3, 13) for layer in (nn.Linear(size, size + 1), snn.LIF(threshold=0.2))]


def network(layers):
    return snn.models.Network({"body": snn.Sequential(*layers)}, (3,), 40).eval()


@pytest.mark.parametrize("kind", ["pt2", slow("onnx")])
@pytest.mark.parametrize(("name", "loops"), [("by step", 1), slow("recurrent", 2), slow("images", 1), slow("deep", 10)])
def test_a_long_file_loops_and_gives_the_models_outputs(name, loops, kind, tmp_path, monkeypatch):
    torch.manual_seed(0)
    model, path, static = network(layers_of(name)), tmp_path / f"model.{kind}", name == "images"
    x = torch.randn(5, 3) if static else torch.randn(40, 5, 3)
    if kind == "onnx":
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
        onnx, runtime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))
    snn.export(model, path, input="static" if static else "sequence")
    if kind == "onnx":
        operators = [node.op_type.lower() for node in onnx.load(path).graph.node]
        y = torch.from_numpy(runtime.InferenceSession(path).run(None, {"input": x.numpy()})[0])
    else:
        program = torch.export.load(path)
        operators, y = [str(node.target) for node in program.graph.nodes], program.module()(x)
    assert operators.count("scan") == loops
    assert y.any()
    torch.testing.assert_close(y, model(x))


@pytest.mark.slow
def test_a_looping_program_runs_without_snn(tmp_path):
    snn.export(network(layers_of("by step")), tmp_path / "model.pt2", input="sequence")
    script = "import torch; assert torch.export.load('model.pt2').module()(torch.ones(40, 3, 3)).shape == (3, 3)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_a_step_that_no_loop_can_hold_is_written_out(tmp_path):
    class Untraceable(snn.LIF):
        @torch.compiler.disable
        def step(self, x, state, threshold, leak):
            return super().step(x, state, threshold, leak)

    snn.export(network([Untraceable()]), tmp_path / "model.pt2", input="sequence")
    assert "scan" not in str(torch.export.load(tmp_path / "model.pt2").graph)
