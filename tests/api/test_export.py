"""``snn.export``, and the exports of each task."""

import copy
import json
import logging
import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils import prune

import snn
from snn.api.export import export
from snn.errors import InputError
from snn.interop.agreement import MismatchError, compare, tapping
from snn.models.spec import Targets

UNITS = ((5000.0, -3.0), (2.0, 1e-3))


def small(family="mlp", each_step=False, units=(), padded=False, timesteps=3, **options):
    neuron = partial(snn.LIF, threshold=0.4, reset="hard")
    options = {"readout_leak": 0.6, "learn_readout_leak": True, "bias": True} | options
    model = getattr(snn.models, family)(4, (), 2, timesteps, hidden=(8,), neuron=neuron, norm=None, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("log_tau"):
            parameter.data.uniform_(0, 2)
    model.set_targets(Targets(each_step, *units))
    model.sequence, model.padded = True, padded
    return model.eval()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def session(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    pytest.importorskip("onnxscript")
    return pytest.importorskip("onnxruntime").InferenceSession


def test_a_model_from_ones_own_loop_and_the_process_are_left_as_they_were(capfd):
    model = snn.models.mlp(1, 4, 3, 2, hidden=(8,), encoder=snn.PoissonEncoder()).double()
    prune.l1_unstructured(model.fc1[0], "weight", 0.5)

    def state():
        flags = [(module.training, getattr(module, "backend", None)) for module in model.modules()]
        flags += [(parameter.requires_grad, parameter.dtype) for parameter in model.parameters()]
        return (
            flags,
            torch.get_rng_state().tolist(),
            dict(os.environ),
            logging.root.manager.disable,
            warnings.filters[:],
        )

    before = state()
    written = export(model, "model.pt2")
    assert state() == before
    assert capfd.readouterr() == ("", "")
    assert (written.path, written.signature) == (Path("model.pt2"), "input [B, 1, 4, 4] to logits [B, 3]")
    metadata = {"classes": "", "preprocess": ""}
    assert torch.export.load("model.pt2", extra_files=metadata).module()(torch.rand(5, 1, 4, 4)).shape == (5, 3)
    assert metadata["classes"] == metadata["preprocess"] == "null"


def test_a_regression_run_on_unequal_lengths_takes_them(train, session):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(24, 3, 4)), 5000 + rng.normal(size=(24, 2))
    Path("ragged.py").write_text(
        "import numpy as np, snn\n"
        "def read():\n"
        "    x, y = np.load('xy.npz').values()\n"
        "    x = [sample[: 1 + n % 3] for n, sample in enumerate(x)]\n"
        "    return snn.data.from_arrays(x, y, x, y, layout='NTF')\n"
    )
    np.savez("xy.npz", x, y)
    keys = "task=regression timesteps=3 norm=none model.hidden=[160] data.train_limit=null data.test_limit=null"
    train("+data._target_=ragged.read", "trainer.epochs=1", *keys.split())
    written = export("run", "model.onnx", format="onnx", trust=True)
    assert written.signature == "input [3, B, 4] and lengths [B] to predictions [B, 2] in the targets' units"
    file, model, x, lengths = session("model.onnx"), snn.load("run", trust=True), 3 * torch.randn(3, 3, 4), [2, 3, 1]
    (predictions,) = file.run(["predictions"], {"input": x.numpy(), "lengths": np.array(lengths)})
    alone = torch.cat([model(x[:length, n : n + 1]) for n, length in enumerate(lengths)]).detach()
    assert (alone - model(x)).abs().max() > 0.02
    np.testing.assert_allclose(predictions, alone, atol=2e-3, rtol=0)
    metadata = {key: json.loads(value) for key, value in file.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["task"], metadata["each_step"], metadata["lengths"]) == ("regression", False, True)


def test_a_long_mean_keeps_its_digits_at_a_large_offset(session):
    model, x = snn.models.mlp(4, (), 1, 1000, hidden=()), torch.randn(1000, 3, 4) + 1
    exact = model(x).detach().double() + 1e5
    model.set_targets(Targets(False, (1e5,), (1.0,)))
    export(model, "model.onnx", input="sequence")
    np.testing.assert_allclose(session("model.onnx").run(None, {"input": x.numpy()})[0], exact, atol=0.01, rtol=0)


def test_pt2_gives_each_step_of_a_model_with_delays():
    model, x, lengths = (
        small("delay_mlp", True, padded=True, max_delay=2),
        torch.randn(3, 4, 4),
        torch.tensor([3, 1] * 2),
    )
    assert export(model, "model.pt2").signature == "input [3, B, 4] and lengths [B] to logits [3, B, 2]"
    module = torch.export.load("model.pt2").module()
    torch.testing.assert_close(module(x, lengths=lengths), model(x, lengths=lengths))


def test_an_onnx_step_streams_delays_and_gives_the_targets_units(session):
    model, x = small("delay_mlp", True, UNITS, max_delay=2), torch.randn(7, 5, 4)
    export(model, "step.onnx", step=True)
    file = session("step.onnx")
    state = {
        port.name: np.zeros([5 if size == "batch" else size for size in port.shape], "f" if port.shape else "int64")
        for port in file.get_inputs()[1:]
    }
    assert state["fc1_state"].shape == (2, 5, 4)
    for piece, expected in zip(x, model(x).detach(), strict=True):
        predictions, *after = file.run(None, {"input": piece.numpy(), **state})
        state = dict(zip(state, after, strict=True))
        np.testing.assert_allclose(predictions, expected, rtol=1e-6)


def test_norse_runs_a_regression_in_its_units():
    nir, norse = pytest.importorskip("nir"), pytest.importorskip("norse.torch")
    model, x = small(each_step=True, units=UNITS, readout_leak=0, learn_readout_leak=False), 2 * torch.randn(6, 5, 4)
    export(model, "model.nir")
    network, state = norse.from_nir(nir.read("model.nir"), dt=1e-4), None
    for piece, expected in zip(x, model(x), strict=True):
        predictions, state = network(piece, state)
        torch.testing.assert_close(predictions, expected, rtol=1e-6, atol=0)


def test_nir_refuses_delays():
    pytest.importorskip("nir")
    with pytest.raises(InputError, match=r"fc1 has a delay.*The formats onnx and pt2"):
        export(small("delay_mlp"), "model.nir")


@pytest.mark.parametrize(("each_step", "padded"), [(False, False), (True, True)])
@pytest.mark.parametrize("target", [0, 1])
def test_neither_an_offset_nor_a_small_unit_hides_a_wrong_export(each_step, padded, target):
    model = small(each_step=each_step, units=UNITS, padded=padded).requires_grad_(False)
    other = copy.deepcopy(model)

    def run(x, **lengths):
        with tapping(other) as spikes:
            return other(x, **lengths), spikes

    compare(model, run, True, padded)
    other.fc2[0].weight[target] *= 1.01
    with pytest.raises(MismatchError, match="the predictions differ"):
        compare(model, run, True, padded)


def test_a_long_sequence_is_announced_before_the_work(monkeypatch):
    said = []
    monkeypatch.setattr("snn.api.export._log.warning", said.append)
    monkeypatch.setattr("snn.interop.pt2_file.write", lambda *_: said.append("work") or 1 / 0)
    for timesteps in (1300, 20):
        with pytest.raises(RuntimeError, match="was not written"):
            export(small(timesteps=timesteps), "model.pt2")
    assert "--step" in said.pop(1)  # Each is first tried as a loop, which is quick.
    assert said == ["work"] * 4
    assert not Path("model.pt2").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output": "model.bin"}, "format=bin is not an option"),
        ({"step": True}, r"\(step=True\) does not go with the format pt2"),
        ({"input": "video"}, "input=video is not an option"),
        ({"changes": {"timesteps": 2}}, "changes is for a saved run"),
        ({"source": torch.nn.Linear(2, 2)}, "snn.models.Network"),
        ({"source": "nowhere"}, "nowhere does not exist"),
        ({"output": "notes.pt2"}, "notes.pt2 is in the way.*force=True"),
    ],
)
def test_mistakes_raise_with_their_cure(arguments, message):
    Path("notes.pt2").write_text("mine")
    with pytest.raises(InputError, match=message):
        export(**{"source": small(), "output": "model.pt2"} | arguments)
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]
