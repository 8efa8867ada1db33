import inspect
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import snn
from snn.cli import main

SMALL = ("model.hidden=[512]", "timesteps=2")


def export(kind, *arguments, output=None):
    main(["export", "run", "--format", kind, "--output", output or f"model.{kind}", *arguments])


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def session(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    return lambda: runtime.InferenceSession(Path("model.onnx").read_bytes())  # Bytes: it can need no other file.


@pytest.fixture
def on_sequences(trained):
    """Make a run on sequences of 3 frames of real numbers."""
    x, y = randn(60, 3, 2, 4, 4).numpy(), np.arange(60) % 2
    np.savez("data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    return partial(trained, "data=arrays", "data.root=data.npz", "data.layout=NTCHW", "timesteps=3")


@pytest.fixture(params=["shallow", pytest.param("whole", marks=pytest.mark.slow)])
def vgg_run(request, trained, monkeypatch):
    """An export's time grows with the layers. The shallow VGG has one of each kind."""
    shallow = request.param == "shallow"
    if shallow:
        monkeypatch.setitem(vars(inspect.unwrap(snn.models.vgg9_bntt)), "stages", ((64,),))
    trained("model=vgg9_bntt", "model.width=0.03", "timesteps=2", f"seed={int(shallow)}")
    assert hasattr(snn.load("run"), "conv2") != shallow


def test_onnx_takes_any_batch_and_says_only_what_it_checked(vgg_run, session, capfd):
    capfd.readouterr()
    export("onnx")
    printed = capfd.readouterr()
    assert not printed.err
    assert [line.split()[0] for line in printed.out.splitlines()[:2]] == ["Wrote", "Ran"]

    model, file = snn.load("run"), session()
    assert [(port.name, port.shape) for port in file.get_outputs()] == [("logits", ["batch", 10])]
    for batch in (1, 5):
        x = randn(batch, 1, 28, 28)
        np.testing.assert_allclose(file.run(None, {"input": x.numpy()})[0], model(x).detach(), atol=1e-5)
    metadata = {key: json.loads(value) for key, value in file.get_modelmeta().custom_metadata_map.items()}
    assert metadata["classes"] == list(model.classes)
    assert metadata["preprocess"] == {"mean": [0.286], "std": [0.353], "pixels": True, "axes": 2}
    assert str(Path(snn.__file__).parent).encode() not in Path("model.onnx").read_bytes()


def test_an_onnx_step_streams_a_sequence_from_a_state_of_zeros(on_sequences, session):
    on_sequences()
    export("onnx", "--step")
    file, x = session(), randn(3, 4, 2, 4, 4)
    state = {"neuron1_state": np.zeros((4, 26), "f"), "step": np.array(0), "neuron2_state": np.zeros((4, 26), "f")}
    assert [port.name for port in file.get_inputs()] == ["input", *state]
    for piece, expected in zip(x, snn.load("run")(x, per_step=True).detach(), strict=True):
        scores, *after = file.run(["scores", *(f"next_{name}" for name in state)], {"input": piece.numpy(), **state})
        state = dict(zip(state, after, strict=True))
        np.testing.assert_allclose(scores, expected, atol=1e-5)
    assert state["step"] == 3


@pytest.mark.parametrize("flags", [[], ["--step"]])
def test_onnx_draws_its_own_poisson_spikes(trained, session, capsys, flags):
    trained(*SMALL, "encoder=poisson", "norm=tdbn")
    export("onnx", *flags)
    assert "draws new Poisson spikes" in capsys.readouterr().out
    file = session()
    feed = {port.name: np.zeros((8, 26), "f") if port.shape else np.array(0) for port in file.get_inputs()}
    feed["input"] = randn(8, 1, 28, 28).numpy()
    # In a single step no spike need reach the logits, but the first layer's membranes always show the draw.
    assert not all(map(np.array_equal, file.run(None, feed), file.run(None, feed)))


def test_pt2_needs_no_module_and_no_operator_of_snn(vgg_run, monkeypatch):
    export("pt2")
    model, x, files = snn.load("run"), randn(5, 1, 28, 28), {"classes": ""}
    logits = model(x)
    for name in [name for name in sys.modules if name.partition(".")[0] == "snn"]:
        monkeypatch.setitem(sys.modules, name, None)  # Now importing it fails.
    program = torch.export.load("model.pt2", extra_files=files)
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {getattr(call, "namespace", None) or call.__module__ for call in calls} <= {"aten", "_operator"}
    for batch in (1, 5):
        torch.testing.assert_close(program.module()(x[:batch]), logits[:batch])
    assert json.loads(files["classes"]) == list(model.classes)


@pytest.mark.slow
def test_pt2_runs_in_a_process_without_snn(trained):
    trained(*SMALL)
    export("pt2")
    model, x = snn.load("run"), randn(5, 1, 28, 28)
    torch.save((x, model(x).detach()), "case.pt")
    script = """
import sys
sys.modules["snn"] = None  # Now importing it fails.
import torch
files = {"classes": ""}
module = torch.export.load("model.pt2", extra_files=files).module()
x, logits = torch.load("case.pt")
for batch in (1, 5):
    torch.testing.assert_close(module(x[:batch]), logits[:batch])
print(files["classes"])
"""
    printed = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(printed) == list(model.classes)


def test_a_run_on_sequences_takes_sequences_and_needs_no_data(on_sequences, refusal):
    on_sequences("model.hidden=[]")
    data = Path("data.npz").read_bytes()
    Path("data.npz").unlink()
    export("pt2", output="known.pt2")
    contents = torch.load("run/best.pt")
    contents["sequence"] = None  # as in one of an earlier release
    torch.save(contents, "run/best.pt")
    Path("data.npz").write_bytes(data)
    export("pt2", output="with-data.pt2")
    Path("data.npz").unlink()
    assert "--input sequence" in refusal(export, "pt2")
    export("pt2", "--input", "sequence", output="new/without-data.pt2")
    x = randn(3, 4, 2, 4, 4)
    for name in ("known.pt2", "with-data.pt2", "new/without-data.pt2"):
        torch.testing.assert_close(torch.export.load(name).module()(x), snn.load("run")(x))


def test_a_network_without_spikes_exports_too(trained):
    trained(*SMALL, "neuron=topk_tanh")  # Its last operation is a mask for backward, not its output.
    export("pt2")
    x = randn(3, 1, 28, 28)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(x), snn.load("run")(x))


def test_a_wrong_export_leaves_an_existing_file_as_it_was(trained, refusal, monkeypatch):
    from snn.interop import pt2_file

    trained(*SMALL, "model.width=1")
    write, other = pt2_file.write, snn.load("run")
    other.neuron1.leak.fill_(0.9)
    monkeypatch.setattr(pt2_file, "write", lambda model, *rest: write(other, *rest))
    Path("model.pt2").write_text("older")
    before = sorted(Path().iterdir())
    assert "outputs of neuron1 differ" in refusal(export, "pt2", "--force", status=1)
    assert Path("model.pt2").read_text() == "older"
    assert sorted(Path().iterdir()) == before


def test_mistakes_name_their_cure(trained, refusal, monkeypatch):
    trained(*SMALL)
    assert "export as onnx" in refusal(export, "pt2", "--step")
    assert "float32" in refusal(export, "pt2", "precision=bf16")
    assert "is a folder" in refusal(export, "pt2", output="run")
    assert "the run's checkpoint" in refusal(export, "pt2", output="run/last.pt")
    for package, extra in (("onnxscript", "onnx"), ("nir", "nir")):
        monkeypatch.setitem(sys.modules, package, None)
        assert f'pip install -e ".[{extra}]"' in refusal(export, extra)
