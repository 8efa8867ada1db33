"""Each task on sequences of unequal length, against the saved model run on one test sequence at a time."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import snn
from snn.cli import main
from tests.tasks.signals import OPTIONS, split

TASKS = {"class": "classification", "classes": "per_step", "number": "regression", "numbers": "regression"}


def options(kind, *more):
    return *OPTIONS, f"task={TASKS[kind]}", f"+data.kind={kind}", *more


@torch.no_grad()
def scores_alone(model, kind):
    """With the firing rate, and the accumulates: a spike reaches 32 neurons by feedback, and the readout."""
    outputs, spikes, accumulates = [], [], 0
    x, y = split(kind, 21)
    for sequence in x:
        with snn.record(model) as trace:
            outputs.append(model(model.preprocess(torch.from_numpy(sequence))[:, None]).flatten(0, -2))
        spikes.append(trace.spikes["neuron1"])
        accumulates += float(32 * spikes[-1][:-1].sum() + len(model.classes) * spikes[-1].sum())
    outputs, costs = (
        torch.cat(outputs).double(),
        {"firing_rate": torch.cat(spikes).mean(), "accumulates": accumulates / 21},
    )
    if TASKS[kind] == "regression":
        y = torch.from_numpy(np.vstack(y))
        outputs, y = outputs[y[:, 0].isfinite()], y[y[:, 0].isfinite()]
        errors = (outputs - y).square().mean(0)
        loss = (errors / torch.tensor(model.targets.std) ** 2).mean()
        return costs | {
            "test_mse": errors.mean(),
            "test_r2": (1 - errors / y.var(0, correction=0)).mean(),
            "test_loss": loss,
        }
    y = torch.tensor([model.classes.index(name) for name in y]) if kind == "class" else torch.from_numpy(np.hstack(y))
    return costs | {
        "test_accuracy": (outputs.argmax(1) == y)[y >= 0].double().mean(),
        "test_loss": F.cross_entropy(outputs, y),
    }


@pytest.mark.parametrize("kind", TASKS)
def test_it_learns_and_every_score_is_that_of_the_sequences_alone(kind, train, folder, capsys):
    results = train(*options(kind, "trainer.calibration_batches=2", "loss.rate_penalty=0.01"))
    main(["eval", "run", "--trust", "--json", "scores.json"])
    expected = {key: float(value) for key, value in scores_alone(snn.load("run", trust=True), kind).items()}
    for scores in (results, json.loads(Path("scores.json").read_text())):
        assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-4)
        assert (scores["test_samples"], scores["cost_left_out"]) == (21, {})
    metric = "r2" if TASKS[kind] == "regression" else "accuracy"
    assert results[f"test_{metric}"] > {"r2": 0.4, "accuracy": 0.75}[metric]
    assert {f"train/{metric}", f"val/{metric}", f"final/test_{metric}"} <= folder("run").curves().keys()
    assert ("accuracy" in capsys.readouterr().out) == (metric == "accuracy")


def test_more_padding_and_a_break_change_no_weight(train, folder, before_step):
    given = options("numbers", "trainer.epochs=2", "trainer.checkpoint_minutes=0")
    train(*given, run_dir="alone")
    before_step(8, lambda step: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(*given)
    train(*given)
    folder("run").assert_same_as("alone")
    train(*given, "trainer.sync_norm=true", run_dir="uncut")  # Its batches all have the steps of the longest.
    torch.testing.assert_close(folder("uncut").weights(), folder("run").weights(), atol=1e-4, rtol=1e-4)


def test_an_analysis_that_makes_no_sense_says_so(train, refusal, capsys, monkeypatch):
    monkeypatch.setattr("snn.analysis.result.Result.save", lambda self, stem, force: print("saved", stem.name))
    train(*options("numbers", "trainer.epochs=1"))
    assert "makes no sense for task=regression" in refusal(main, ["eval", "run", "--trust", "--errors"])
    main(["eval", "run", "--trust", "--all"])
    out, err = capsys.readouterr()
    assert [line for line in out.splitlines() if line.startswith("saved")] == ["saved activity", "saved cost"]
    assert err.count("makes no sense") == 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (options("number", "loss=mse"), "needs loss=squared_error"),
        (options("class", "loss=squared_error"), "is for task=regression"),
        (options("class", "data.mixup=0.2"), "samples of one length"),
        (options("class", "timesteps=4"), "longest sequence has 9 steps"),
    ],
)
def test_what_does_not_go_together_is_refused(train, refusal, given, message):
    assert message in refusal(train, *given)
