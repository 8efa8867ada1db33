import re
from pathlib import Path

import pytest

from snn.cli import main
from snn.config.schema import read_settings
from snn.runs.folder import read_config

SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9}


def keys(rows):
    names = list(rows[0])
    return names[2 : names.index("n")]


def test_seeds_give_a_mean_and_a_sample_standard_deviation(make_run, report, capsys):
    for seed, accuracy in enumerate([0.7, 0.8, 0.9]):
        make_run(seed, accuracy, timesteps=10, device=f"cuda:{seed}")
    make_run(0, 0.6, timesteps=2)
    single, triple = rows = report()
    assert keys(rows) == ["timesteps"]
    assert (single["timesteps"], single["n"], single["test_accuracy_std"]) == ("2", "1", "")
    assert float(triple["test_accuracy_mean"]) == pytest.approx(0.8)
    assert float(triple["test_accuracy_std"]) == pytest.approx(0.1)
    printed = capsys.readouterr().out
    assert "80.00 ± 10.00" in printed
    assert "60.00 ±" not in printed
    assert "Energy (µJ)" in printed
    assert "2.000 ± 0.000" in printed


def test_a_missing_value_is_not_zero(make_run, report, capsys):
    make_run(0, results={"val_accuracy": None, "energy_pj": None})
    make_run(1, results={"val_accuracy": None, "firing_rate": 0})
    (row,) = report()
    assert (row["val_accuracy_mean"], row["val_accuracy_n"]) == ("", "0")
    assert (float(row["energy_pj_mean"]), float(row["firing_rate_mean"])) == (2e6, 0.125)
    assert "2.000 (n=1)" in capsys.readouterr().out


def test_keys_that_follow_from_an_option_have_no_column(make_run, report, capsys):
    make_run()
    make_run(optimizer=SGD)
    rows = report()
    assert keys(rows) == ["optimizer"]
    assert [row["optimizer"] for row in rows] == ["adamw", "sgd"]
    assert "With optimizer=sgd: optimizer.lr=0.1" in capsys.readouterr().out
    make_run(optimizer=SGD | {"momentum": 0.5})
    assert [row["optimizer.momentum"] for row in report()] == ["", "0.5", "0.9"]


def test_a_key_newer_than_a_run_counts_as_its_default(make_run, report):
    make_run(0, trainer={"epochs": 2}, neuron={"name": "lif"})
    make_run(1, trainer={"epochs": 2, "accumulate": 1}, neuron={"name": "lif", "threshold": 1, "reset": "soft"})
    make_run(2, trainer={"epochs": 2, "accumulate": 2}, neuron={"name": "lif"})
    rows = report()
    assert keys(rows) == ["trainer.accumulate"]
    assert [row["seeds"] for row in rows] == ["0 1", "2"]


def test_a_users_class_is_named_and_never_imported(make_run, report, monkeypatch):
    make_run(neuron={"name": "lif"})
    make_run(neuron={"_target_": "own_neuron.Own"})
    Path("own_neuron.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(Path.cwd())
    assert [row["neuron"] for row in report()] == ["lif", "own_neuron.Own"]


def test_a_seed_counts_once(make_run, report):
    first, second = make_run(0, 0.5), make_run(0, 0.9)
    Path("sweep/loop").symlink_to(Path("sweep").resolve())
    group, repeated = report(str(first.resolve()))
    assert (group["n"], group["test_accuracy_mean"]) == ("1", "0.5")
    assert (repeated["status"], repeated["folder"]) == ("repeated", str(second))


def test_runs_left_out_are_in_every_format_and_in_no_mean(make_run, report, capsys):
    make_run(0, 0.5)
    make_run(1, None, name="stopped")
    (make_run(2, None, name="crashed") / "error.txt").write_text("RuntimeError: out of memory\n")
    refused = make_run(3, None, name="refused")
    (refused / "config.yaml").rename(refused / "error.txt")
    (make_run(4, 0.9, name="cut") / "results.json").write_text('{"test_accuracy": 0.')
    (make_run(5, 0.9, name="tagged") / "config.yaml").write_text("!!python/object/apply:os.getcwd []")
    make_run(6, float("nan"), name="notfinite")
    make_run(7, 90, name="outofrange")
    group, *others = report()
    assert (group["n"], group["test_accuracy_mean"]) == ("1", "0.5")
    expected = {"stopped": "unfinished", "crashed": "failed", "refused": "failed"}
    expected |= dict.fromkeys(["cut", "tagged", "notfinite", "outofrange"], "damaged")
    assert {Path(row["folder"]).name: row["status"] for row in others} == expected
    files = [Path(f"sweep/report.{kind}").read_text("utf-8") for kind in ("md", "tex", "html")]
    for text in (capsys.readouterr().out, *files):
        assert all(word in text for word in (*expected, "out of memory"))


@pytest.mark.parametrize(
    "results",
    [
        {"energy_pj": "2"},
        {"energy_pj": True},
        {"energy_pj": 10**400},
        {"thresholds": {"neuron1": []}},
        {"thresholds": {"neuron1": [1, None]}},
        {"cost_left_out": ["matmul"]},
        {"provenance": {"code": 1}},
    ],
)
def test_a_value_of_the_wrong_kind_is_named(make_run, report, results):
    make_run(results=results)
    (row,) = report()
    assert row["status"] == "damaged"
    assert f" in {next(iter(results))}: " in row["reason"]


def test_a_sweep_with_no_finished_run_is_listed(make_run, report):
    make_run(accuracy=None)
    assert [row["status"] for row in report("--baseline", "timesteps=4", figures=True)] == ["unfinished"]


@pytest.mark.parametrize(("key", "name"), [("git_commit", "commits"), ("precision", "precisions")])
def test_a_mixed_group_is_flagged(make_run, report, key, name):
    for seed in (0, 1):
        make_run(seed, timesteps=2)
        make_run(seed, results={key: f"kind{seed}"})
    assert [row["flags"] for row in report()] == ["", f"mixed {name}"]
    assert f"Group 2 mixes {name}: kind0 (seed 0); kind1 (seed 1)." in Path("sweep/report.md").read_text("utf-8")


def test_what_was_not_measured_is_in_no_mean(make_run, report, capsys):
    make_run(0, timesteps=1, results={"energy_pj": 8.0, "firing_rate": 0.5})
    make_run(1, timesteps=1, results={"energy_pj": None, "firing_rate": None})
    make_run(2, timesteps=1, results={"energy_pj": 1.0, "cost_left_out": {"psn": ["tensordot"]}, "firing_rate": 0.5})
    make_run(timesteps=2, results={"cost_left_out": {"a": ["tensordot"]}, "firing_rate": 0.0, "firing_rates": {}})
    assert [(row["energy_pj_mean"], row["firing_rate_mean"]) for row in report()] == [("8.0", "0.5"), ("", "")]
    files = [Path(f"sweep/report.{kind}").read_text("utf-8") for kind in ("md", "tex", "html")]
    for text in (capsys.readouterr().out, *files):
        assert "group 1, 2 have no energies or counts of operations" in " ".join(text.split())


def test_wrong_folders_are_refused(make_run, refusal):
    run = make_run()
    Path("empty").mkdir()
    assert "absent is not a folder" in refusal(main, ["report", "absent"])
    assert "empty holds no runs" in refusal(main, ["report", "sweep", "empty"])
    assert "another --output" in refusal(main, ["report", "sweep", "--output", str(run / "config.yaml")])


def test_a_run_from_before_a_shared_key_groups_with_one_at_its_default(make_run, report):
    make_run(0, loss={"name": "tet"})
    make_run(1, loss={"name": "tet", "rate_penalty": 0.0})
    assert [row["n"] for row in report()] == ["2"]


@pytest.mark.parametrize(
    "keys",
    [
        "experiment=thresholds model=mlp optimizer.betas=[0.8,0.9]",
        "model=resnet19 model.width=0.02",  # It brings a neuron of its own.
        "model=rsnn neuron.detach_reset=true",  # The usual value, but not in this model.
    ],
)
def test_what_is_in_common_repeats_the_run(train, report, capsys, monkeypatch, keys):
    train(*keys.split(), "trainer.epochs=1", "data.train_limit=20", "backend=reference", "seed=3", run_dir="sweep/a")
    capsys.readouterr()
    report()
    common = re.search(r"In common: (.*)\.\n", capsys.readouterr().out)[1].split(", ")
    assert {"data.train_limit=20", "seed=3"} <= set(common)
    assert "trainer.accumulate=1" not in common
    again = []
    monkeypatch.setattr("snn.cli.train._run", again.append)
    main(["train", *common])
    assert read_settings(again[0].values) == read_settings(read_config(Path("sweep/a")))
