"""The tutorials. Their commands pass the schema in ``test_docs``."""

import csv
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

from snn.cli import main
from snn.data.sources.events import load_nmnist
from tests.data.sources import test_nmnist, test_qtdb
from tests.test_docs import PAGES, ROOT, python_blocks, run_python


def test_the_notebook_is_the_page_and_beats_the_linear_model_in_jupyter(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "docs" / "tutorial-forecasting.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.source for cell in cells] == [block.strip() for block in python_blocks("tutorial-forecasting")]

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("JUPYTER_PATH", str(Path(sys.prefix, "share", "jupyter")))  # this environment's kernel
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    _, training, comparison, picture = (cell.outputs for cell in cells)
    assert re.search(r"epoch 1/10: +0%\|", "".join(output.get("text", "") for output in training))  # the progress bar
    spiking, linear = map(float, re.findall(r"\d\.\d+", comparison[0].text))
    assert spiking < linear / 2
    assert "image/png" in picture[-1].data


def test_the_picture_of_an_electrocardiogram(train):
    test_qtdb.write(Path("data"), 40)
    train("experiment=ecg", "model=rsnn", "timesteps=40", "trainer.epochs=1", run_dir="checkpoints/ecg")
    names = run_python("tutorial-ecg")
    names["plt"].close(names["figure"])
    assert names["predicted"].shape == (40,)
    assert Path("ecg.png").exists()


def command(page, start):
    return shlex.split(re.search(rf"^snn ({start}.*)", PAGES[page].replace("\\\n", " "), re.MULTILINE)[1])


def test_from_a_new_neuron_to_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    neuron, figure = python_blocks("tutorial-neuron")
    Path("my_neuron.py").write_text(neuron)
    Path("conf/neuron").mkdir(parents=True)
    Path("conf/neuron/adaptive.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGES["tutorial-neuron"], re.S)[1])
    small = {"seed=0,1,2": "seed=0", "trainer.epochs=3": "trainer.epochs=1"}
    sweep = [small.get(word, word) for word in command("tutorial-neuron", "train")]
    main([*sweep, "data.train_limit=16", "data.test_limit=8", "data.val_fraction=0", "precision=fp32", "device=cpu"])
    main(command("tutorial-neuron", "report"))

    rows = list(csv.DictReader(Path("checkpoints/paper/report.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["name"], row["synops_mean"] != "") for row in rows] == [("Ours", True), ("LIF", True), ("ANN", False)]
    ours, lif, _ = (float(row["parameters_mean"]) for row in rows)
    assert ours - lif == 2 * 8 + 2 * 16 + 3 * 32 + 128  # a gain for each channel
    names = {}
    exec(figure.replace("+seed-0", ""), names)
    names["plt"].close(names["figure"])
    assert names["model"].neuron8.backend_for(torch.zeros(4, 1, 128)) == "cpu"
    assert Path("adaptive.pdf").exists()


def test_the_event_tutorial_bins_as_the_trainer_does(train, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    test_nmnist.write(Path("data/N-MNIST"))
    small = ["model=vgg9_bntt", "trainer.epochs=1", "data.val_fraction=0"]
    train(*command("tutorial-events", "train")[1:], *small, run_dir=None)
    names = run_python("tutorial-events")
    names["plt"].close(names["figure"])
    assert torch.equal(names["frames"][:, 0], load_nmnist(Path("data"), 10).test.inputs.load()[1].float())
    assert Path("events.png").exists()
