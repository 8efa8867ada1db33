"""A task is one class: the loop, the run folder, ``snn eval`` and the report follow its metrics."""

import csv
import json
import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import snn
from snn.analysis.running import unsuitable
from snn.cli import main
from snn.errors import InputError
from snn.tasks.base import Metric, Task
from snn.tasks.classification import Classification
from snn.train.progress import Progress

OWN = f"+task._target_={__name__}.LabelAsNumber"


class LabelAsNumber(Task):
    """Two metrics from three tallies, and less is better."""

    metrics = (Metric("rmse", maximize=False), Metric("bias", maximize=False))

    def targets(self, labels):
        return labels / 10

    def loss(self, steps, targets, lengths):
        return (self.read_out(steps) - targets).square().mean()

    def read_out(self, steps, lengths=None):
        return steps[-1, :, 0]

    def evaluation_loss(self, predictions, targets):
        return (predictions - targets).square().sum()

    def tally(self, predictions, targets):
        return self.evaluation_loss(predictions, targets), predictions.sum(), targets.sum()

    def scores(self, tallies, samples):
        return {"rmse": math.sqrt(tallies[0] / samples), "bias": (tallies[1] - tallies[2]) / samples}


def test_the_run_folder_and_eval_give_its_metrics(train, folder, capsys):
    results = train(OWN, "trainer.epochs=4", "data.test_limit=null")
    rows = folder("run").epochs()
    best = min(rows, key=lambda row: row["val_rmse"])
    assert (results["best_epoch"], results["val_rmse"]) == (best["epoch"], best["val_rmse"])
    assert rows[-1]["train_rmse"] == pytest.approx(math.sqrt(rows[-1]["train_loss"]))
    assert rows[-1]["train_rmse"] < rows[0]["train_rmse"]
    assert {"train/rmse", "val/bias", "final/test_rmse"} <= folder("run").curves().keys()

    model, test = snn.load("run", trust=True), snn.data.DATASETS["fashion_sample"](Path()).test
    errors = model(model.preprocess(test.inputs), per_step=True)[-1, :, 0].detach() - test.labels / 10
    expected = {"test_rmse": float(errors.square().mean().sqrt()), "test_bias": float(errors.mean())}
    main(["eval", "run", "--trust", "--json", "scores.json"])
    for scores in (results, json.loads(Path("scores.json").read_text())):
        assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    text = capsys.readouterr().out + Path("run/results.json").read_text() + Path("run/metrics.csv").read_text()
    assert text.count("Test rmse") == 2
    assert "accuracy" not in text


class LastStep(Classification):
    def read_out(self, steps, lengths=None):
        return steps[-1]


@pytest.mark.parametrize("task", [pytest.param(LabelAsNumber, marks=pytest.mark.slow), LastStep])
def test_its_read_out_is_that_of_the_model_of_predict_and_of_an_export(train, task):
    train(f"+task._target_={__name__}.{task.__name__}", "trainer.epochs=1", "timesteps=2")
    model, images = snn.load("run", task=task), snn.data.DATASETS["fashion_sample"](Path()).test.inputs[:2]
    steps = model(x := model.preprocess(images), per_step=True).detach()
    expected = steps[-1] if task is LastStep else steps[-1, :, 0]
    assert not torch.allclose(steps[-1], steps.mean(0))
    assert torch.equal(model(x), expected)
    np.save("x.npy", images)
    main(["predict", "run", "x.npy", "--trust", "--json", "out.json"])
    first = json.loads(Path("out.json").read_text())[0]
    if task is LastStep:
        assert max(first["probabilities"].values()) == pytest.approx(expected[0].softmax(0).max().item(), abs=1e-5)
        assert "own read_out" in unsuitable("latency", model)
        with pytest.raises(InputError, match="task=YourTask"):  # With no code for it, there is no answer.
            pickle.loads(pickle.dumps(model))(x)
    else:
        assert first["predicted"] == pytest.approx({"prediction": expected[0].item()}, abs=1e-5)
        snn.export(model, "model.pt2")
        torch.testing.assert_close(torch.export.load("model.pt2").module()(x), expected)


def test_it_resumes_in_the_middle_of_an_epoch(train, folder, before_step):
    options = (OWN, "trainer.checkpoint_minutes=0", "trainer.log_every=2")
    train(*options, run_dir="alone")
    before_step(9, lambda step: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(*options)
    train(*options)
    folder("run").assert_same_as("alone")


def test_the_report_gives_its_metrics_and_imports_nothing(train, monkeypatch):
    # Rendering takes most of a report's time, and is the same for every task.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, file, **_: file.write(b"a figure"))
    scores = [train(OWN, "trainer.epochs=1", f"seed={seed}", run_dir=f"sweep/{seed}")["test_rmse"] for seed in (0, 1)]
    for path in Path("sweep").glob("*/config.yaml"):
        path.write_text(path.read_text().replace(__name__, "no_such_module"))
    main(["report", "sweep"])
    (row,) = csv.DictReader(Path("sweep/report.csv").read_text().splitlines())
    assert float(row["test_rmse_mean"]) == pytest.approx(sum(scores) / 2)
    assert "accuracy" not in Path("sweep/report.md").read_text().lower()
    assert Path("sweep/report-rmse-against-energy.png").exists()

    shutil.copytree(Path(__file__).parents[1] / "train" / "format_1", "sweep/classifier")
    main(["report", "sweep"])
    rows = csv.DictReader(Path("sweep/report.csv").read_text().splitlines())
    assert sorted((row["test_accuracy_n"], row["test_rmse_n"]) for row in rows) == [("0", "2"), ("1", "0")]


@pytest.mark.parametrize(
    ("new", "old", "as_accuracy", "as_error"),
    [
        (2, 1, True, False),
        (1, 1, True, True),
        (None, None, True, True),
        (1, math.nan, True, True),
        (math.nan, 1, False, False),
    ],
)
def test_which_epoch_is_best(new, old, as_accuracy, as_error):
    rows = [{} if value is None else {"val_accuracy": value, "val_rmse": value} for value in (new, old)]
    for task, wins in ((Classification, as_accuracy), (LabelAsNumber, as_error)):
        progress = Progress(epochs=rows[::-1], best_epoch=1)
        progress.select(task.metrics[0])
        assert progress.best_epoch == 1 + wins


def test_a_mixed_image_counts_as_its_larger_share():
    logits, shares = torch.tensor([[2.0, 1], [2, 1], [0, 1]]), torch.tensor([[0.6, 0.4], [0.3, 0.7], [0.1, 0.9]])
    assert Classification(None).tally(logits, shares) == [2]


@pytest.mark.parametrize("name", ["../x", "<b>", "", "loss"])
def test_a_metrics_name_must_suit_a_key_and_a_file(name):
    with pytest.raises(InputError, match="cannot be named"):
        Metric(name, maximize=True)
