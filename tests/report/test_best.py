"""The best group, and the rounding of values in labels."""

import random
from pathlib import Path

import pytest

from snn.config.schema import spell
from snn.report.groups import short_spellings


def at(rate):
    return {"optimizer": {"name": "adamw", "lr": rate}}


def test_the_best_group_has_the_best_mean_on_validation(make_run, report):
    for rate, test, scores in ((0.0031622776601, 0.2, (0.7, 0.7)), (0.1, 0.9, (0.9, 0.4))):
        for seed, score in enumerate(scores):
            make_run(seed, test, {"val_accuracy": score}, **at(rate))
    rows = report("--baseline", "optimizer.lr=0.00316")
    assert [(row["optimizer.lr"], row["best"]) for row in rows] == [("0.0031622776601", "true"), ("0.1", "false")]
    text = Path("sweep/report.md").read_text()
    assert "Group 1 (optimizer.lr=0.00316) has the highest validation accuracy, 70.00% over 2 seeds." in text
    assert "0.0031622" not in text


@pytest.mark.parametrize("data", [{"name": "mnist"}, {"name": "arrays", "root": "other.npz"}])
def test_ties_are_named_and_other_data_is_no_rival(make_run, report, data):
    own = {"data": {"name": "arrays", "root": "a.npz"}}
    make_run(**at(0.1), **own), make_run(**at(0.2), **own, results={"stopped_early": True})
    assert [row["flags"] for row in report()] == ["", "stopped early"]
    assert "It ties with group 2." in Path("sweep/report.md").read_text()
    make_run(data=data)
    assert {row["best"] for row in report()} == {"false"}


def test_rounding_keeps_values_apart_and_typed_ones_whole():
    def shown(*values):
        return list(map(short_spellings([{"key": spell(value)} for value in values])["key"].get, map(spell, values)))

    assert shown(0.9995, 0.123456789, 1234567, 1.23456789e-7, [0.1 + 0.2, 1]) == [
        *("0.9995", "0.123", "1234567", "1.23e-07", "[0.3,1]")
    ]
    assert shown(0.12341111, 0.12349999) == ["0.1234", "0.1235"]
    generator = random.Random(0)
    for _ in range(100):
        values = {0.3, 0.1 + 0.2, *(0.3 + 10 ** generator.uniform(-16, 0) for _ in range(3))}
        assert len(set(shown(*values))) == len(values)


def test_the_selected_metric_ranks_the_groups_and_a_score_may_be_undefined(make_run, report, capsys):
    metrics = [{"name": name, "maximize": True, "fraction": True} for name in ("accuracy", "auc")]
    for steps, accuracy, loss in ((2, 0.9, 0.7), (4, 0.6, 0.3)):
        scores = {"metrics": metrics, "val_accuracy": accuracy, "val_loss": loss, "test_auc": None, "val_auc": None}
        make_run(results=scores | {"test_loss": 0.5}, timesteps=steps, trainer={"select": "val_loss"})
    assert [(row["best"], row["test_auc_n"]) for row in report()] == [("false", "0"), ("true", "0")]
    assert "lowest validation loss, 0.3000 over 1 seed. Its test loss is 0.5000." in capsys.readouterr().out


@pytest.mark.parametrize(("rare", "best"), [(True, ["false", "true"]), (False, ["true", "false"])])
def test_where_a_class_is_rare_the_best_group_does_not_ignore_it(make_run, report, rare, best):
    metrics = [{"name": "accuracy", "maximize": True}, {"name": "balanced_accuracy", "maximize": True, "shown": rare}]
    for steps, accuracy, balanced in ((2, 0.95, 0.5), (4, 0.8, 0.8)):
        scores = {"val_accuracy": accuracy, "val_balanced_accuracy": balanced, "test_balanced_accuracy": balanced}
        make_run(results=scores | {"metrics": metrics}, timesteps=steps)
    assert [row["best"] for row in report()] == best
