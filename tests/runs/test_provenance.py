"""Runs made from other code or data are never taken for seeds of one experiment."""

import csv
import importlib
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import snn
from snn.cli import main

NEURON = """import snn

class Mine(snn.LIF):
    def __init__(self, gain: float = 2.0, **options):
        from mine_helpers.values import SCALE
        super().__init__(**options)
"""
OWN = ("+neuron._target_=mine.Mine", "trainer.epochs=1")


@pytest.fixture
def write(train, monkeypatch):
    """Write the user's modules, as between two commands."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in ("mine", "mine_helpers", "mine_helpers.values"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def files(neuron=NEURON, scale=1):
        Path("mine_helpers").mkdir(exist_ok=True)
        Path("mine.py").write_bytes(neuron.encode())
        Path("mine_helpers/values.py").write_text(f"SCALE = {scale}\n")
        forget()

    files()
    yield files
    forget()


@pytest.fixture
def sweep(train, capsys):
    def run(*overrides):
        capsys.readouterr()
        # One cell at a time, as a job array does, since -m would compose each config twice more.
        swept = [[f"{key}={value}" for value in values.split(",")] for key, values in (o.split("=") for o in overrides)]
        for cell in itertools.product(*swept):
            train("sweep_dir=sweep", *cell, run_dir=None)
        return capsys.readouterr().err

    return run


@pytest.fixture
def groups(monkeypatch):
    monkeypatch.setattr("snn.report.write.draw_figures", lambda *_: {})

    def seeds():
        main(["report", "sweep"])
        return sorted(row["seeds"] for row in csv.DictReader(Path("sweep/report.csv").read_text().splitlines()))

    return seeds


def write_data(shift):
    x, y = np.random.default_rng(0).normal(size=(100, 5)) + shift, np.arange(100) % 2
    np.savez("x.npz", x_train=x, y_train=y, x_test=x[:50], y_test=y[:50])
    return "data=arrays", "data.root=x.npz", "trainer.epochs=1"


@pytest.mark.parametrize(
    ("change", "module"),
    [({"neuron": NEURON + "        self.reset = 'hard'\n"}, "mine"), ({"scale": 2}, "mine_helpers.values")],
)
def test_changed_code_is_named_and_parts_the_groups(write, sweep, groups, change, module):
    assert "made from" not in sweep(*OWN, "seed=0,1")
    write(**change)
    assert sweep(*OWN, "seed=0,2").count(f"made from another version of {module}") == 2
    assert groups() == ["0 1", "2"]
    assert "versions of your code" in Path("sweep/report.md").read_text()


def test_changed_data_is_named_and_parts_the_groups(sweep, groups):
    sweep(*write_data(0), "seed=0")
    assert "made from" not in sweep(*write_data(0), "seed=0,1")
    assert sweep(*write_data(1), "seed=0,2").count("made from other data") == 2
    assert groups() == ["0 1", "2"]


def test_what_runs_the_same_code_on_the_same_data_is_no_change(write, sweep, groups):
    sweep(*OWN, "seed=0", "data.train_limit=100,80")
    write(NEURON.replace("\n", "\r\n"))
    Path("unrelated.py").write_text("")
    assert "made from" not in sweep(*OWN, "seed=1", "data.train_limit=100")
    Path("mine.py").write_text("This process runs what it has imported.")
    assert "made from" not in sweep(*OWN, "seed=1", "data.train_limit=80")
    assert groups() == ["0 1", "0 1"]


def test_a_run_without_a_record_groups_as_before(write, sweep, groups):
    sweep(*OWN, "seed=0")
    (old,) = Path("sweep").glob("*seed-0*")
    results = json.loads((old / "results.json").read_text())
    del results["provenance"]
    (old / "results.json").write_text(json.dumps(results))
    (old / "config.yaml").write_text((old / "config.yaml").read_text().replace("  gain: 2.0\n", "", 1))
    assert "made from" not in sweep(*OWN, "seed=0,1")
    sweep(*OWN, "seed=0", "+neuron.gain=3")
    assert groups() == ["0", "0 1"]


def test_resuming_with_other_code_warns_and_records_both_with_the_commit(write, train):
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    for command in ("init -q", "add mine.py", "commit -qm first"):
        subprocess.run([*git, *command.split()], check=True)
    options = (OWN[0], "scheduler=constant")
    first = train(*options, "trainer.epochs=1")["provenance"]
    assert first["commits"] == {"mine": subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()}
    write(scale=2)
    results = train(*options, "trainer.epochs=2")
    assert [text for text in results["warnings"] if "another version of mine_helpers.values" in text]
    code = results["provenance"]["code"]
    assert code["mine"] == first["code"]["mine"]
    assert code["mine_helpers.values"].startswith(first["code"]["mine_helpers.values"] + "+")


def test_scoring_a_run_with_other_code_warns(write, train, caplog):
    train(*OWN)
    main(["eval", "run", "--trust"])
    assert "another version" not in caplog.text
    write(scale=2)
    main(["eval", "run", "--trust"])
    assert "trained with another version of mine_helpers.values" in caplog.text


def test_scoring_a_run_on_changed_data_warns(train, caplog):
    train(*write_data(0))
    for changes in ([], ["data.test_limit=10"], ["timesteps=2"], ["data.batch_size=7"]):
        main(["eval", "run", *changes])
    assert "has changed" not in caplog.text
    write_data(1)
    main(["eval", "run"])
    assert "data.root=x.npz has changed, so this is not the run's own test split" in caplog.text


def test_a_neuron_in_the_script_that_trains_it_is_recorded(write, train, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "__main__", importlib.import_module("mine"))
    code = train("+neuron._target_=__main__.Mine", "trainer.epochs=1")["provenance"]["code"]
    assert code.keys() == {"__main__", "mine_helpers.values"}


def test_a_neuron_in_a_file_of_its_own_takes_and_records_its_inherited_keys(write, train, refusal):
    write(
        NEURON.replace("super().__init__(", 'options.setdefault("leak", 0.5)\n        super().__init__(reset="hard", ')
    )
    Path("conf/neuron").mkdir(parents=True)
    Path("conf/neuron/mine.yaml").write_text("_target_: mine.Mine\n")
    own = ("--config-dir", "conf", "neuron=mine", "trainer.epochs=1")
    train(*own, "neuron.threshold=0.25", "optimizer.lr=0")
    node = yaml.safe_load(Path("run/config.yaml").read_text())["neuron"]
    assert {"threshold": 0.25, "gain": 2.0, "learn_threshold": True, "relative": True}.items() <= node.items()
    assert not {"leak", "reset"} & node.keys()  # Their defaults are not what this neuron runs with.
    layer = snn.load("run", trust=True).neuron1
    assert (layer.threshold, layer.leak, layer.reset) == (0.25, 0.5, "hard")
    assert "Did you mean neuron.threshold?" in refusal(train, *own, "neuron.treshold=1", run_dir="other")
