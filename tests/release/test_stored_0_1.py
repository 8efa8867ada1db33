"""The checkpoints of 0.1.0 compute what they did, and its unfinished run and sweep go on by their commands."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import snn
from snn.cli import main
from tests.release.stored import FIRST, TOLERANCE, assert_gives_logits, rows

EXPECTED = torch.load(FIRST / "logits.pt")


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("name", EXPECTED)
def test_a_checkpoint_gives_its_logits(name, backend):
    model = snn.load(FIRST / "checkpoints" / f"{name}.pt")
    if backend == "reference":
        model.use_reference()
    assert_gives_logits(model, EXPECTED[name])


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Work in a copy of a fixture's folder. Returns the arguments of its command."""

    def enter(name):
        monkeypatch.chdir(shutil.copytree(FIRST / name, tmp_path / name))
        return Path("command.txt").read_text().split()[1:]

    return enter


def assert_ends_as_in_the_release():
    weights = torch.load("run/last.pt")["state_dict"]
    torch.testing.assert_close(weights, torch.load(FIRST / "resumed" / "weights.pt"), **TOLERANCE)
    for ours, theirs in zip(rows("run/metrics.csv"), rows(FIRST / "resumed" / "metrics.csv"), strict=True):
        for key in (key for key in theirs if key != "seconds"):
            assert float(ours[key]) == pytest.approx(float(theirs[key]), rel=1e-5), key
    ours, theirs = (json.loads((folder / "results.json").read_text()) for folder in (Path("run"), FIRST / "resumed"))
    assert ours.keys() >= theirs.keys()
    for key in ("epochs", "best_epoch", "parameters", "val_accuracy", "test_accuracy", "test_loss", "energy_pj"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-5), key


@pytest.mark.parametrize("command", ["", "train --config-dir run --config-name config run_dir=run --trust"])
def test_an_unfinished_run_ends_as_it_did_in_the_release(command, copy):
    arguments = copy("unfinished")
    main(command.split() or arguments)
    assert_ends_as_in_the_release()
    # A run that began again would come to the same end.
    first_epochs = [rows(folder / "run" / "metrics.csv")[0] for folder in (Path(), FIRST / "unfinished")]
    assert first_epochs[0]["seconds"] == first_epochs[1]["seconds"]


@pytest.mark.parametrize("lost", ["momentum_buffer", "exp_avg", "sums"])
def test_the_comparison_notices_lost_state(lost, copy):
    arguments, saved = copy("unfinished"), torch.load("run/last.pt")
    for state in [*saved["training"]["optimizer"]["state"].values(), saved["training"]["progress"]]:
        if lost in state:
            state[lost] = [0.0, 0, 0, 0.0] if lost == "sums" else torch.zeros_like(state[lost])
    torch.save(saved, "run/last.pt")
    main(arguments)
    with pytest.raises(AssertionError, match="train_loss" if lost == "sums" else "not close"):
        assert_ends_as_in_the_release()


def test_a_half_done_sweep_is_completed_and_reported_as_one(copy):
    arguments = copy("half_done")
    finished, unfinished, missing = cells = [Path("sweep", name) for name in Path("cells.txt").read_text().split()]
    assert [(cell / "results.json").exists() for cell in cells] == [True, False, False]
    assert not missing.exists()
    files = {path: path.read_bytes() for path in finished.iterdir()}
    begun = (unfinished / "train.log").read_text("utf-8")

    main(arguments)
    assert sorted(path for path in Path("sweep").iterdir() if path.is_dir()) == cells
    assert {path: path.read_bytes() for path in finished.iterdir() if path.name != ".lock"} == files
    assert [json.loads((cell / "results.json").read_text())["epochs"] for cell in cells] == [2, 2, 2]
    assert "at step 4" in (unfinished / "train.log").read_text("utf-8").removeprefix(begun)

    main(["report", "sweep"])
    assert [(row["n"], row["seeds"]) for row in rows("sweep/report.csv")] == [("3", "0 1 2")]
