"""A classifier's scores, the choice of the epoch by any of them, and classes that are far from balanced."""

import itertools
import json
import re
import shutil
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from sklearn.metrics import cohen_kappa_score, f1_score, mean_absolute_error, recall_score, roc_auc_score

import snn
from snn.cli import main
from snn.cli import train as command
from snn.losses import CrossEntropy
from snn.tasks.base import Metric, Task
from snn.tasks.classification import Classification, PerStep
from snn.tasks.multilabel import Multilabel
from snn.train.evaluation import Scoring
from snn.train.progress import Progress, Totals

RARE = ("data=arrays", "data.root=rare.npz", "data.train_limit=null", "data.test_limit=null", "data.batch_size=32")


def by_definition(logits, labels):
    """In loops, over the classes that are there."""
    predicted, chances, present = logits.argmax(1), logits.double().softmax(1), set(labels.tolist())
    hits = {k: int(((predicted == k) & (labels == k)).sum()) for k in present | set(predicted.tolist())}
    pairs = {k: itertools.product(chances[labels == k, k].tolist(), chances[labels != k, k].tolist()) for k in present}
    return {
        "balanced_accuracy": fmean(hits[k] / int((labels == k).sum()) for k in present),
        "f1": fmean(2 * hits[k] / int((labels == k).sum() + (predicted == k).sum()) for k in hits),
        "auc": fmean(fmean((own > other) + (own == other) / 2 for own, other in pairs[k]) for k in present),
    }


def scored(task, *batches):
    scoring = Scoring(task)
    for predictions, targets in batches:
        scoring.add(predictions, targets, targets.shape[-1])
    return scoring.result().means


@pytest.fixture
def rare(train):
    """One sample in ten is of class 1."""
    y = (np.arange(160) % 10 == 0).astype(int)
    x = np.random.default_rng(0).normal(size=(160, 4)) + y[:, None]
    np.savez("rare.npz", x_train=x, y_train=y, x_test=x[:60] + 0.1, y_test=y[:60])
    return x[:60] + 0.1, y[:60]


@pytest.mark.parametrize("present", [[0, 1, 2, 3, 4], [0, 3], [1, 2, 4]])
@pytest.mark.parametrize("scale", [1, 6])  # At 6, many probabilities would tie at 1 in float32.
def test_the_scores_are_their_definitions_whichever_classes_are_absent(present, scale):
    logits, labels = scale * torch.randn(30, 5), torch.tensor(present)[torch.randint(len(present), (30,))]
    logits[1] = logits[0]
    expected = by_definition(logits, labels)
    found = scored(Classification(None), *zip(logits.split(8), labels.split(8), strict=True))
    assert {key: found[key] for key in expected} == pytest.approx(expected)

    steps = torch.cat([logits, torch.randn(6, 5)]).view(6, 6, 5), torch.cat([labels, torch.full((6,), -100)]).view(6, 6)
    assert scored(PerStep(None), steps) == pytest.approx(found)


def test_confident_predictions_are_still_ranked():
    logits = torch.tensor([[20.0, 0], [22, 0], [24, 0], [26, 0]])
    assert scored(Classification(None), (logits, torch.tensor([1, 1, 0, 0])))["auc"] == 1


def test_there_is_no_auc_of_one_class_or_of_too_many_logits(monkeypatch):
    logits, labels = torch.eye(4)[[0, 0, 0, 1]], torch.tensor([0, 0, 1, 1])
    one = scored(Classification(None), (logits, 0 * labels))
    assert ("auc" in one, one["balanced_accuracy"]) == (False, 0.75)
    monkeypatch.setattr("snn.train.evaluation.MOST_KEPT", 20)
    many = scored(Classification(None), (logits, labels), (logits, labels), (logits[:1], labels[:1]))
    assert ("auc" in many, many["balanced_accuracy"]) == (False, 0.75)


def test_a_rare_class_shows_in_the_console_eval_and_the_report(train, rare, capsys, monkeypatch):
    monkeypatch.setattr("snn.report.write.draw_figures", lambda *_: {})
    results, model = train(*RARE, "trainer.epochs=2", run_dir="sweep/rare"), snn.load("sweep/rare")
    expected = by_definition(model(model.preprocess(torch.tensor(rare[0]).float())).detach(), torch.tensor(rare[1]))
    assert {key: results[f"test_{key}"] for key in expected} == pytest.approx(expected)
    shown, text = f"balanced accuracy {expected['balanced_accuracy']:.2%}", capsys.readouterr().out
    assert (text.count("balanced accuracy"), f"{shown} on 60 samples" in text, "F1" in text) == (3, True, False)
    main(["eval", "sweep/rare"])
    assert f"{shown}, F1 {expected['f1']:.2%}, AUC {expected['auc']:.2%}" in capsys.readouterr().out

    shutil.copytree(Path(__file__).parents[1] / "train" / "format_1", "sweep/old")
    main(["report", "sweep"])
    text = capsys.readouterr().out
    assert ("Test balanced accuracy (%)" in text, "F1" in text) == (True, False)
    main(["report", "sweep", "--columns", "f1,val_auc,val_loss"])
    text = capsys.readouterr().out
    assert [f"{100 * expected['f1']:.2f}", f"{100 * results['val_auc']:.2f}", f"{results['val_loss']:#.4g}"] in [
        line.split()[-3:] for line in text.splitlines()
    ]
    assert "Test F1 was not recorded" in text


def test_class_weights_give_the_gradient_of_the_weighted_mean_under_accumulation(train, rare, folder):
    step = (*RARE, "optimizer=sgd", "scheduler=constant", "trainer.epochs=1", "norm=none", "data.batch_size=128")
    runs = {
        "balanced": ["loss.class_weights=balanced"],
        "pieces": ["loss.class_weights=[13,115]", "data.batch_size=32", "trainer.accumulate=4"],  # 115 and 13 samples
        "plain": [],
    }
    for name, keys in runs.items():
        train(*step, *keys, run_dir=name)
    torch.testing.assert_close(folder("pieces").weights(), folder("balanced").weights())
    assert folder("plain").epochs()[0]["train_loss"] != pytest.approx(folder("balanced").epochs()[0]["train_loss"])
    assert "class_weights: balanced" in Path("balanced/config.yaml").read_text()


class WithKappa(Classification):
    metrics = (*Classification.metrics, Metric("kappa", maximize=True, score=cohen_kappa_score, argmax=True))


class Countdown(Classification):
    values = iter(())
    metrics = (*Classification.metrics[:1], Metric("error", False, score=lambda *_: next(Countdown.values, 0)))


def test_the_users_metric_picks_the_epoch_stops_the_run_and_goes_to_the_sweeper(train, folder, monkeypatch, capsys):
    monkeypatch.setattr(Countdown, "values", iter([5, 2, 2, 3, 1]))  # A tie is the better epoch, but no progress.
    returned, run = [], command._run
    monkeypatch.setattr(command, "_run", lambda config: returned.append(run(config)))
    keys = (f"+task._target_={__name__}.Countdown", "trainer.select=val_error", "trainer.patience=2")
    for _ in range(2):
        results = train(*keys, "trainer.epochs=9")
        assert (results["epochs"], results["best_epoch"], results["stopped_early"]) == (4, 3, True)
    assert (returned, folder("run").checkpoint("best.pt")["step"]) == ([2, 2], 15)
    assert "(epoch 3, validation error 2)" in capsys.readouterr().out


def test_the_smallest_task_is_its_metrics():
    class Numbers(Task):
        metrics = (Metric("mae", maximize=False, score=mean_absolute_error),)

    outputs, y = torch.randn(5), torch.randn(5)
    task = Numbers(lambda steps, targets: (steps.mean(0) - targets).square().mean())
    expected = {"mae": float((outputs - y).abs().mean()), "loss": float((outputs - y).square().mean())}
    assert scored(task, (outputs[:2], y[:2]), (outputs[2:], y[2:])) == pytest.approx(expected)
    logits, labels = torch.eye(2)[[0, 0, 1, 1]], torch.tensor([0, 0, 1, 0])
    assert scored(WithKappa(CrossEntropy()), (logits, labels))["kappa"] == pytest.approx(0.5)


def test_tallies_that_are_arrays_are_saved_as_plain_data():
    state = json.loads(json.dumps(Progress(sums=Totals(1.0, (np.eye(2), 3), 4)).state_dict()))
    matrix, number = (Progress.from_state_dict(state).sums + Totals(0, (np.eye(2), 1))).tallies
    assert (matrix.tolist(), number) == ([[2, 0], [0, 2]], 4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("trainer.select=test_f1", "would choose on the test set.*val_f1"),
        ("trainer.select=f1", "is not known.*val_f1"),
        ("trainer.select=val_loss data.val_fraction=0", "needs a validation split"),
        ("trainer.patience=0", "trainer.patience=0 is out of range"),
        ("loss.class_weights=[1,2]", "one weight for each of its 10 classes"),
        ("loss.class_weights=[1,-2]", "loss.class_weights=-2.0 is out of range"),
        ("loss.class_weights=balance", "Did you mean balanced"),
    ],
)
def test_refusals(train, refusal, keys, message):
    assert re.search(message, refusal(train, *keys.split()))


@pytest.mark.parametrize("seed", range(5))
def test_the_scores_are_those_of_scikit_learn_with_ties_and_absent_classes(seed):
    draw = np.random.default_rng(seed)
    labels, logits = draw.choice([0, 1, 1, 3], 60), draw.normal(size=(8, 5)).astype(np.float32)[draw.choice(8, 60)]
    said, chances = logits.argmax(1), torch.from_numpy(logits).double().softmax(1).numpy()
    wanted = [
        recall_score(labels, said, labels=[0, 1, 3], average="macro"),
        f1_score(labels, said, average="macro"),
        np.mean([roc_auc_score(labels == label, chances[:, label]) for label in (0, 1, 3)]),
    ]
    assert [m.score(labels, said if m.argmax else logits) for m in Classification.metrics[1:]] == pytest.approx(wanted)
    tags = (draw.random((60, 5)) < [0.3, 0.5, 0.7, 0, 1]).astype(np.float32)
    assert Multilabel.metrics[-1].score(tags, logits) == pytest.approx(roc_auc_score(tags[:, :3], logits[:, :3]))
