"""What 0.2.0 left on a disk opens, computes what it did, and goes on. ``make.py`` says what the archive holds."""

import runpy
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import snn
from snn.cli import main
from tests.release.stored import (
    SECOND,
    TOLERANCE,
    assert_gives_logits,
    assert_holds,
    assert_same_end,
    contents,
    read,
    rows,
)

EXPECTED = torch.load(SECOND / "logits.pt")
RUNS = [source for source in EXPECTED if source.startswith("runs/")]
CONVERSIONS = ["runs/qcfs-T4", "runs/relu-T8"]
NEVER_INTERRUPTED = ["runs/audio", "runs/folder", "runs/qcfs", "runs/relu", *CONVERSIONS]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(SECOND / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def enter(stored, tmp_path, monkeypatch):
    """Work in a copy of ``finished`` or ``unfinished``. Returns the names in the user's script."""

    def copy(state):
        monkeypatch.chdir(shutil.copytree(stored / state, tmp_path / state))
        return runpy.run_path("program.py", run_name="__main__")

    monkeypatch.setattr(sys, "path", [*sys.path])  # A trusted config adds the working folder.
    yield copy
    sys.modules.pop("my_parts", None)


def begin_again(folder, program):
    """Give the command, or make the call, that began a run or a sweep."""
    if folder in program["FITS"]:
        program["fit"](folder)
    else:
        main(read("commands.json")[folder].split())


def weights(source, program):
    return snn.load(source, trust=True, **program["parts"](str(source))).state_dict()


def assert_ends_as_in_the_release(folder, stored, program):
    theirs = stored / "finished" / folder
    assert_same_end(folder, theirs)
    for name in ("last.pt", "best.pt"):
        ours = weights(Path(folder, name), program)
        torch.testing.assert_close(ours, torch.load(theirs / name)["state_dict"], **TOLERANCE)


@pytest.mark.parametrize("source", EXPECTED)
def test_a_model_gives_its_logits_and_its_scores(source, enter):
    program, expected = enter("finished"), EXPECTED[source]
    before = contents("runs")
    needs_trust = source == "runs/target"
    model = snn.load(source, trust=needs_trust, **program["parts"](source))
    assert bool(model.sequence) == expected["sequence"]
    assert_gives_logits(model, expected)
    if "scores" in expected:  # The others need objects or data that only the script has.
        main(["eval", source, "--json", "again.json", *["--trust"] * needs_trust])
        assert_holds(read("again.json"), expected["scores"])
    assert contents("runs") == before


@pytest.mark.parametrize(
    ("arguments", "recorded"),
    [
        ("runs/per_step walks.csv", "walks.json"),
        ("runs/regression plant.csv", "plant.json"),
        ("checkpoints/saved_loaded.pt plant.csv", "plant.json"),
        ("runs/folder photos/ant/0.png photos/bee/1.png", "photos.json"),
        ("runs/audio sounds/ant/0.wav sounds/bee/1.wav", "sounds.json"),
    ],
)
def test_files_are_read_and_answered_as_they_were(arguments, recorded, enter, stored):
    enter("finished")
    Path(recorded).unlink()
    main(["predict", *arguments.split(), "--json", recorded])
    assert_holds(read(recorded), read(stored / "finished" / recorded))


@pytest.mark.parametrize("folder", [run for run in RUNS if run not in NEVER_INTERRUPTED])
def test_an_unfinished_run_ends_as_it_did_in_the_release(folder, enter, stored):
    program = enter("unfinished")
    assert not Path(folder, "results.json").exists()
    (first_epoch,) = rows(f"{folder}/metrics.csv")
    begin_again(folder, program)
    assert_ends_as_in_the_release(folder, stored, program)
    # A run that began again would come to the same end.
    assert rows(f"{folder}/metrics.csv")[0]["seconds"] == first_epoch["seconds"]


def test_an_unfinished_run_goes_on_from_its_own_config(enter, stored):
    program, folder = enter("unfinished"), "runs/regression"
    main(["train", "--config-dir", folder, "--config-name", "config", f"run_dir={folder}"])
    assert_ends_as_in_the_release(folder, stored, program)


@pytest.mark.parametrize("folder", ["runs/per_step", "runs/finetune", "runs/fit_class", "sweeps/long", "sweeps/short"])
def test_what_has_finished_is_left_as_it_is(folder, enter):
    program = enter("finished")
    runs = [path.parent for path in Path(folder).rglob("results.json")]
    before = [contents(run) for run in runs]
    begin_again(folder, program)
    assert [contents(run) for run in runs] == before
    assert {path.parent for path in Path(folder).rglob("config.yaml")} == set(runs)


@pytest.mark.parametrize("sweep", ["sweeps/long", "sweeps/short"])
def test_a_half_done_sweep_is_completed_under_its_names(sweep, enter, stored):
    program = enter("unfinished")
    (finished,) = (path.parent for path in Path(sweep).glob("*/results.json"))
    (unfinished,) = {path.parent for path in Path(sweep).glob("*/last.pt")} - {finished}
    before, (first_epoch,) = contents(finished), rows(unfinished / "metrics.csv")
    begin_again(sweep, program)
    cells = {path.name for path in (stored / "finished" / sweep).iterdir() if path.is_dir()}
    assert {path.name for path in Path(sweep).iterdir() if path.is_dir()} == cells
    assert contents(finished) == before
    assert rows(unfinished / "metrics.csv")[0]["seconds"] == first_epoch["seconds"]
    assert_ends_as_in_the_release(unfinished, stored, program)

    if sweep == "sweeps/short":  # Its report dates from before the interruption, and is replaced without --force.
        figure = Path(sweep, "report-learning-curves.png")
        stale = figure.read_bytes()
        main(["report", sweep])
        assert figure.read_bytes() != stale
        table = [(row["neuron.learn_threshold"], row["n"], row["seeds"]) for row in rows(f"{sweep}/report.csv")]
        assert table == [("false", "2", "0 1"), ("true", "2", "0 1")]


def test_a_report_over_an_old_sweep_has_the_same_table(enter, monkeypatch):
    monkeypatch.setattr("snn.report.write.draw_figures", lambda *_: {})  # The test above draws them.
    enter("finished")
    stale = rows("sweeps/short/report.csv")
    main(["report", "sweeps/short"])
    assert stale != rows("report.csv")
    assert_holds(rows("sweeps/short/report.csv"), rows("report.csv"))


def test_an_old_analysis_is_on_no_record_and_so_takes_force(enter, refusal):
    enter("finished")
    table = Path("runs/sltt/analysis/cost.json")
    expected, before = read(table), contents("runs/sltt")
    assert "--force" in refusal(main, ["eval", "runs/sltt", "--cost"])
    assert contents("runs/sltt") == before
    main(["eval", "runs/sltt", "--cost", "--force"])
    assert_holds(read(table), expected)
    main(["eval", "runs/sltt", "--cost"])


def test_an_old_run_converts_as_it_did_and_its_old_conversion_is_kept(enter):
    enter("finished")
    command, before = ["convert", "runs/qcfs", "--timesteps", "4", "--per-layer"], contents("runs")
    with pytest.raises(SystemExit):
        main(command)
    assert contents("runs") == before
    main([*command, "--output", "again"])
    assert_holds(read("again/conversion.json"), read("runs/qcfs-T4/conversion.json"))
    torch.testing.assert_close(snn.load("again").state_dict(), snn.load("runs/qcfs-T4").state_dict())
