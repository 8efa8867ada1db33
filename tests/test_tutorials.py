"""The tutorials on signals. Their commands pass the schema in ``test_docs``."""

import re
import sys
from pathlib import Path

import pytest

from tests.data.sources import test_qtdb
from tests.test_docs import ROOT, python_blocks, run_python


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
