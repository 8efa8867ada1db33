import csv
import json
from pathlib import Path

import pytest
import yaml

from snn.cli import main
from snn.plot import style
from snn.runs.folder import HEADER

EPOCHS = """epoch,train_loss,train_accuracy,val_accuracy,threshold/neuron1,threshold/neuron2
1,1.5,0.5,0.25,1.0,1.25
2,0.5,0.75,0.5,0.75,1.5
"""


@pytest.fixture(autouse=True)
def _small_pictures(monkeypatch):
    monkeypatch.setitem(style._SETTINGS, "savefig.dpi", 40)


@pytest.fixture
def make_run(tmp_path, monkeypatch):
    """Write a run under ``sweep``. With ``accuracy=None`` it is unfinished."""
    monkeypatch.chdir(tmp_path)

    def make(seed=0, accuracy=0.5, results=None, name=None, **config):
        folder = Path("sweep", name or f"run{len(list(Path().glob('sweep/*'))):03}")
        folder.mkdir(parents=True)
        base = {"seed": seed, "timesteps": 4, "run_dir": str(folder), "optimizer": {"name": "adamw", "lr": 0.002}}
        (folder / "config.yaml").write_text(HEADER + yaml.safe_dump(base | config))
        (folder / "metrics.csv").write_text(EPOCHS)
        scores = {"test_accuracy": accuracy, "test_samples": 100, "val_accuracy": 0.5, "firing_rate": 0.25}
        scores |= {"energy_pj": 2e6, "thresholds": {"neuron1": 0.75, "neuron2": [1.0, 2.0]}}
        scores |= {"git_commit": "abc", "precision": "fp32"}
        if accuracy is not None:
            (folder / "results.json").write_text(json.dumps(scores | (results or {})))
        return folder

    return make


@pytest.fixture
def report(monkeypatch):
    """Run ``snn report sweep``, and return the CSV's rows. Figures are slow, so they are drawn only on request."""

    def run(*arguments, figures=False):
        with monkeypatch.context() as patch:
            if not figures:
                patch.setattr("snn.report.write.draw_figures", lambda *_: {})
            main(["report", "sweep", *arguments])
        with Path("sweep/report.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return run
