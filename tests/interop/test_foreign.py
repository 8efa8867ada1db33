"""A sound file of another tool is named for what it is, whatever its name."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import snn
from snn.cli import main
from snn.errors import InputError

WEIGHTS = {"conv1.weight": torch.zeros(1)}


def write_nir(file):
    nir = pytest.importorskip("nir")
    nir.write(file, nir.NIRGraph.from_list(nir.Linear(np.eye(2))))


def write_hdf5(file):
    with pytest.importorskip("h5py").File(file, "w") as contents:
        contents["labels"] = [1]


def write_onnx(file):
    helper = pytest.importorskip("onnx.helper")
    file.write(helper.make_model(helper.make_graph([], "empty", [], [])).SerializeToString())


def write_safetensors(file):
    header = json.dumps({"weight": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    file.write(len(header).to_bytes(8, "little") + header + bytes(4))


def write_pt2(file):
    torch.export.save(torch.export.export(nn.ReLU(), (torch.zeros(1),)), file)


def saving(contents):
    return lambda file: torch.save(contents, file)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("write", "kind", "cure"),
    [
        (saving({"global_step": 1, "state_dict": WEIGHTS, "accuracy": np.float64(90)}), "BNTT", "snn.from_bntt"),
        (saving({"module.bntt1.0.running_mean": torch.zeros(1)}), "BNTT", "snn.from_bntt"),
        (saving(WEIGHTS), "plain state_dict", "load_state_dict"),
        (saving({"net": WEIGHTS, "best": np.float32(1)}), "another program's", "load_state_dict"),
        (write_nir, "NIR graph", "snn.from_nir"),
        (write_hdf5, "HDF5", "run folder"),
        (write_onnx, "ONNX model", "ONNX Runtime"),
        (write_pt2, "pt2", "torch.export.load"),
        (write_safetensors, "safetensors", "load_state_dict"),
        (lambda file: torch.jit.save(torch.jit.script(nn.ReLU()), file), "TorchScript", "torch.jit.load"),
        (lambda file: np.savez(file, x=[1]), "NumPy", "run folder"),
    ],
)
def test_eval_names_the_format_and_the_way_forward(write, kind, cure, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (tmp_path / "model").open("w+b") as file:
        write(file)
    message = refusal(main, ["eval", "model"])
    assert kind in message
    assert cure in message
    assert "damaged" not in message


def test_from_bntt_names_another_format_too(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        write_safetensors(file)
    with pytest.raises(InputError, match="but a safetensors file"):
        snn.from_bntt(tmp_path / "model.safetensors")
