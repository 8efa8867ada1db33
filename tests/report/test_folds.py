"""The folds of a cross-validation are one row."""

from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_rel

import snn.report.figures
from snn.report.groups import Sweep
from snn.report.runs import find_runs

SCORES = {  # by timesteps, fold and seed
    2: np.array([[0.50, 0.54], [0.70, 0.72], [0.90, 0.84]]),
    4: np.array([[0.55, 0.57], [0.71, 0.79], [0.91, 0.93]]),
}


@pytest.fixture
def folds(make_run):
    def make(seeds, without=()):
        for timesteps, scores in SCORES.items():
            for (fold, seed), score in np.ndenumerate(scores[:, :seeds]):
                results = {"test_samples": 30 + fold, "provenance": {"data": {f"fold{fold}": str(fold)}}}
                results["val_accuracy"] = score
                score = None if (timesteps, fold, seed) in without else score
                make_run(seed, score, results, timesteps=timesteps, data={"name": "csv", "folds": 3, "fold": fold})

    return make


@pytest.mark.parametrize("seeds", [1, 2])
def test_the_deviation_and_the_interval_are_over_folds(folds, report, seeds):
    folds(seeds)
    rows, means = report("--baseline", "timesteps=2"), [scores[:, :seeds].mean(1) for scores in SCORES.values()]
    assert [(row["n"], row["folds"], row["test_samples"], row["flags"]) for row in rows] == [
        ("3", "0 1 2", "93", "")
    ] * 2
    for row, scores in zip(rows, means, strict=True):
        found = float(row["test_accuracy_mean"]), float(row["test_accuracy_std"])
        assert found == pytest.approx((scores.mean(), scores.std(ddof=1)))
    ends = [float(rows[1][f"test_accuracy_diff_{end}"]) for end in ("low", "high")]
    assert ends == pytest.approx(list(ttest_rel(*means[::-1]).confidence_interval()))
    text = Path("sweep/report.md").read_text("utf-8")
    assert "deviation over n folds" in text
    assert "over the n folds that both have" in text
    assert ("is the mean of its 2 seeds" in text) == (seeds == 2)
    assert "Warnings" not in text


def test_the_figures_spread_over_folds_too(folds):
    folds(2)
    sweep = Sweep(find_runs([Path("sweep")]), [], [])
    series = snn.report.figures._series(sweep, lambda run: np.array([run.scores["test_accuracy"]]))
    np.testing.assert_allclose(list(series.values()), [scores.mean(1, keepdims=True) for scores in SCORES.values()])


def test_a_missing_fold_shows_and_wins_nothing(folds, report):
    folds(2, without=[(4, 0, 0), (4, 0, 1), (4, 2, 1)])
    whole, partial, *left_out = report("--baseline", "timesteps=2")
    assert (partial["folds"], partial["flags"], whole["flags"], whole["best"]) == ("1 2", "missing folds", "", "true")
    assert float(partial["test_accuracy_diff"]) == pytest.approx(((0.01 + 0.07) / 2 + 0.01) / 2)
    assert [row["folds"] for row in left_out] == ["0", "0", "2"]
    assert "Group 2 has no finished run of fold 0, 2 (seed 1)" in Path("sweep/report.md").read_text("utf-8")
