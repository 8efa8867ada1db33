"""A run that was made from other code or data is never taken for today's, nor for a seed of today's experiment."""

import csv
import importlib
import itertools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

import snn
from snn.cli import main
from snn.report.runs import find_runs
from snn.runs.sources import checksums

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
def sweep(train):
    """Returns how many cells were trained."""

    def finished():
        return {path: path.stat().st_mtime_ns for path in Path().glob("sweep/*/results.json")}

    def run(*overrides):
        before, overrides = finished(), (*overrides, "backend=reference")
        # One cell at a time, as a job array does, since -m would compose each config twice more.
        swept = [[f"{key}={value}" for value in values.split(",")] for key, values in (o.split("=") for o in overrides)]
        for cell in itertools.product(*swept):
            train("sweep_dir=sweep", *cell, run_dir=None)
        return sum(time != before.get(path) for path, time in finished().items())

    return run


@pytest.fixture
def groups(monkeypatch):
    monkeypatch.setattr("snn.report.write.draw_figures", lambda *_: {})

    def seeds(*folders):
        main(["report", *(folders or ["sweep"]), "--output", "sweep"])
        rows = csv.DictReader(Path("sweep/report.csv").read_text().splitlines())
        return sorted(f"{row['seeds']} {row['flags']}".strip() for row in rows if row["status"] == "finished")

    return seeds


def reported():
    """The folders whose scores the report holds."""
    return {run.folder for run in find_runs([Path("sweep")]) if run.status == "finished"}


def write_data(shift):
    x, y = np.random.default_rng(0).normal(size=(100, 5)) + shift, np.arange(100) % 2
    np.savez("x.npz", x_train=x, y_train=y, x_test=x[:50], y_test=y[:50])
    return "data=arrays", "data.root=x.npz", "trainer.epochs=1"


def test_a_mended_neuron_gets_new_cells_and_the_report_shows_those(write, sweep, groups):
    assert sweep(*OWN, "seed=0,1") == 2
    old = reported()
    write(NEURON + "        self.reset = 'hard'\n")
    assert [sweep(*OWN, "seed=0", "ignore_code_changes=true"), sweep(*OWN, "seed=0"), sweep(*OWN, "seed=0")] == [
        0,
        1,
        0,
    ]
    ((new,), (replaced,)) = reported() - old, old - reported()
    assert new.name == f"{replaced.name}+v2"
    assert groups() == ["0", "1 old code or data"]
    assert "It was made from another version of mine than" in Path("sweep/report.md").read_text()
    assert groups(*map(str, [*old, new])) == ["0", "0 1"]
    write()  # The user goes back.
    assert (sweep(*OWN, "seed=0,1"), reported(), groups()) == (0, old, ["0 1"])


def test_changed_data_gets_a_new_cell_and_is_no_finished_runs(train, sweep, groups, refusal):
    assert [sweep(*write_data(shift), "seed=0") for shift in (0, 0)] == [1, 0]
    (old,) = reported()
    assert "was made from other data" in refusal(train, *write_data(1), "seed=0", "backend=reference", run_dir=old)
    assert (sweep(*write_data(1), "seed=0"), groups()) == (1, ["0"])
    (new,) = reported() - {old}
    Path("x.npz").unlink()  # A finished run needs no data.
    assert (sweep("data=arrays", "data.root=x.npz", "trainer.epochs=1", "seed=0"), reported()) == (0, {new})


def test_folds_are_one_row_only_if_their_data_is_one(sweep, groups):
    def folds(shift, *numbers):
        x, y = np.random.default_rng(0).normal(size=(41, 5)) + shift, np.arange(41) % 2
        np.savez("x.npz", x=x, y=y)
        sweep("data=arrays", "data.root=x.npz", "trainer.epochs=1", "data.folds=2", f"data.fold={','.join(numbers)}")
        return groups()

    assert folds(0, "0", "1") == ["0"]
    assert folds(1, "1") == ["0 missing folds", "0 missing folds, old code or data"]


@pytest.mark.parametrize("key", ["teacher", "init_from"])
def test_so_do_other_weights_under_the_same_name(train, sweep, refusal, key):
    def save():
        model = snn.models.mlp(5, (), 2, width=0.05)
        snn.save(model, "a.pt", classes=["0", "1"], preprocess=(0, 1))

    options = (*write_data(0), f"{key}=a.pt", "norm=bntt", "backend=reference")
    save()
    assert sweep(*options) == 1
    (old,) = reported()
    save()
    assert f"another version of {key}=a.pt" in refusal(train, *options, "ignore_code_changes=true", run_dir=old)
    assert [sweep(*options), sweep(*options), old in reported()] == [1, 0, False]


@pytest.mark.parametrize(
    ("edit", "counts"),
    [
        (lambda text: f'"""Mine."""\n# A remark\n{text.replace("2.0", "2.00")}\n\n', False),
        (lambda text: f"import math\n{text}\nclass Other(Mine):\n    gain = math.pi\n", False),
        (lambda text: f"{text}\nif __name__ == '__main__':\n    print(Mine())\n", False),
        (lambda text: text.replace("2.0", "2"), True),
        (lambda text: text.replace("return 1", "return 2"), True),
        (lambda text: text.replace("import snn", "import math as snn"), True),
        (lambda text: f"{text}\nMine.variables = 2\n", True),
    ],
)
def test_only_the_code_that_a_part_uses_counts(tmp_path, monkeypatch, edit, counts):
    first = f"{NEURON}        self.gain = twice()\n\ndef once():\n    return 1\n\ndef twice():\n    return 2 * once()\n"
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(__file__=tmp_path / "mine.py"))
    logic = []
    for text in (first, edit(first)):
        (tmp_path / "mine.py").write_text(text)
        logic.append(checksums("mine.Mine", object())[1])
    assert (logic[0] != logic[1]) == counts


def test_what_runs_the_same_code_on_the_same_data_is_no_change(write, sweep, groups):
    sweep(*OWN, "seed=0", "data.train_limit=100,80")
    write(NEURON.replace("\n", "  # A remark\r\n"))
    Path("unrelated.py").write_text("")
    assert sweep(*OWN, "seed=0,1", "data.train_limit=100") == 1
    Path("mine.py").write_text("This process runs what it has imported.")
    assert sweep(*OWN, "seed=0,1", "data.train_limit=80") == 1
    assert groups() == ["0 1", "0 1"]


def test_a_run_without_a_record_groups_as_before(write, sweep, groups):
    sweep(*OWN, "seed=0")
    (old,) = Path("sweep").glob("*seed-0*")
    results = json.loads((old / "results.json").read_text())
    del results["provenance"]
    (old / "results.json").write_text(json.dumps(results))
    (old / "config.yaml").write_text((old / "config.yaml").read_text().replace("  gain: 2.0\n", "", 1))
    assert sweep(*OWN, "seed=0,1") == 1
    sweep(*OWN, "seed=0", "+neuron.gain=3")
    assert groups() == ["0", "0 1"]


def test_a_run_goes_on_with_other_code_only_if_the_user_says_so_and_records_both(write, train, tiny, refusal):
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    for command in ("init -q", "add mine.py", "commit -qm first"):
        subprocess.run([*git, *command.split()], check=True)
    options = (OWN[0], "scheduler=constant")
    first = train(*options, "trainer.epochs=1")["provenance"]
    assert first["commits"] == {"mine": subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()}
    write(scale=2)
    for command in (["train", *tiny(*options, "trainer.epochs=1", "run_dir=run")], ["eval", "run", "--trust"]):
        assert "another version of mine_helpers.values" in refusal(main, command)
    np.save("image.npy", np.zeros((1, 1, 28, 28), np.uint8))
    main(["predict", "run", "image.npy", "ignore_code_changes=true", "--trust"])
    main(["eval", "run", "--trust", "ignore_code_changes=true"])
    assert "add ignore_code_changes=true" in refusal(train, *options, "trainer.epochs=2")
    results = train(*options, "trainer.epochs=2", "ignore_code_changes=true")
    assert train(*options, "trainer.epochs=2") == results
    code = results["provenance"]["code"]
    assert code["mine"] == first["code"]["mine"]
    assert code["mine_helpers.values"].startswith(first["code"]["mine_helpers.values"] + "+")


def test_a_run_is_scored_after_a_change_that_cannot_be_shown_to_alter_its_outputs(write, train, refusal):
    loss = "def loss(steps, labels):\n    return {} * steps.square().mean()\n"
    write(NEURON + loss.format(1))
    train(*OWN, "+loss._target_=mine.loss", "backend=reference", run_dir="run")
    write(NEURON + loss.format(2))
    main(["eval", "run", "--trust"])
    write(NEURON + "        self.reset = 'hard'\n" + loss.format(1))
    assert "another version of mine" in refusal(main, ["eval", "run", "--trust"])
    saved = torch.load("run/best.pt")
    del saved["setup"]["provenance"]["logic"]  # as in format 1
    torch.save(saved, "run/best.pt")
    write(NEURON + loss.format(1) + "# A comment.\n")
    assert "add ignore_code_changes=true" in refusal(main, ["eval", "run", "--trust"])
    main(["eval", "run", "--trust", "ignore_code_changes=true"])


def test_a_loop_over_objects_loses_no_result(train, groups):
    def scaled(factor):
        return lambda steps, labels: factor * steps.square().mean()

    keys = {"model.hidden": [2], "trainer.epochs": 1, "backend": "reference", "sweep_dir": "sweep"}
    for shift, factor in ((0, 1), (1, 1), (1, 2)):
        x, y = np.random.default_rng(0).normal(size=(30, 3)) + shift, np.arange(30) % 2
        snn.fit(keys | {"loss": scaled(factor)}, data=((x[:20], y[:20]), (x[20:], y[20:])))
    assert groups() == ["0", "0", "0"]


def test_a_run_that_had_learnt_nothing_starts_anew_with_mended_code(write, train, before_step, refusal):
    before_step(1, lambda training: training.model.fc1[0].weight.data.fill_(float("nan")))
    refusal(train, *OWN, status=1)
    write(scale=2)
    assert "+" not in train(*OWN)["provenance"]["code"]["mine_helpers.values"]


def test_scoring_a_run_on_changed_data_says_so(train, capsys):
    train(*write_data(0))
    for changes in ([], ["data.test_limit=10"], ["timesteps=2"], ["data.batch_size=7"]):
        main(["eval", "run", *changes])
    assert "has changed" not in capsys.readouterr().out
    write_data(1)
    main(["eval", "run"])
    assert "data.root=x.npz has changed, so this is not the run's own test split" in capsys.readouterr().out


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
