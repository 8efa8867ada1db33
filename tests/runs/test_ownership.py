"""A run changes no file in its folder that it did not write."""

import shutil
from pathlib import Path

import pytest
from torch.utils.tensorboard import SummaryWriter

from snn.cli import main
from snn.outputs import RECORD
from tests.cli.test_outputs import RELEASED
from tests.conftest import TINY
from tests.release.stored import FIRST

QUICK = ("backend=reference", "trainer.epochs=1", "trainer.log_every=1", "scheduler=constant")
LONGER = (*QUICK, "trainer.epochs=2")
THEIRS = {
    "config.yaml": "lr: 0.1\n",
    "metrics.csv": "epoch,train_loss,val_loss\n1,0.5,0.6\n",
    "results.json": '{"accuracy": 0.9}\n',
    "error.txt": "RuntimeError: another tool's failure.\n",
    "train.log": "Epoch 1: loss 0.5\n",
    ".lock": "held by a backup\n",
    "best.pt": "their weights",
    "last.pt": "their weights",
}


class Killed(BaseException):
    pass


def kill(*_, **__):
    raise Killed


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    main(["train", *TINY.split(), *QUICK, f"run_dir={folder}"])
    return folder


def files(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def put(folder, name, text):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, name).write_text(text)


def steps(folder):
    return [step for step, _ in folder("run").curves()["train/loss"]]


def test_other_tools_files_lie_beside_a_run(train, folder, before_step):
    with SummaryWriter("run", filename_suffix=".0") as earlier:
        earlier.add_scalar("theirs", 1, 1)
    for name in (".video.mp4.1a2b3c4d.partial", ".last.pt.rsync.partial", "notes.txt"):
        put("run", name, "theirs")
    before = files()
    with SummaryWriter("run") as running:  # It goes on writing after the run's checkpoint.
        before_step(3, kill)
        with pytest.raises(Killed):
            train(*QUICK)
        running.add_scalar("theirs", 2, 2)
    train(*QUICK)
    assert before.items() <= files().items()
    assert folder("run").curves()["theirs"] == [(1, 1), (2, 2)]
    assert steps(folder) == [1, 2, 3, 4, 5]


def test_every_clash_is_named_and_nothing_is_touched(train, refusal):
    for name, text in THEIRS.items():
        put("run", name, text)
    put("run", "train.log", "2025-01-01 10:00:00 INFO Another program's line.\n")
    before = files()
    message = refusal(train)
    assert [name for name in THEIRS if f"run/{name}" not in message] == []
    assert files() == before


@pytest.mark.parametrize("name", [name for name in THEIRS if name != "config.yaml"])
def test_a_file_put_into_a_run_is_kept(trained, train, refusal, name):
    shutil.copytree(trained, "run")
    put("run", name, THEIRS[name])
    before = files()
    assert f"run/{name}" in refusal(train, *LONGER)
    assert files() == before


@pytest.mark.parametrize("name", ["metrics.csv", "results.json"])
def test_an_edited_file_of_a_run_is_kept(trained, train, refusal, name):
    shutil.copytree(trained, "run")
    put("run", name, Path("run", name).read_text() + "\n")
    before = files()
    assert f"run/{name} is in the way: edited" in refusal(train, *LONGER)
    assert files() == before
    Path("run", name).unlink()
    assert train(*LONGER)["epochs"] == 2


def test_an_edit_during_a_run_is_kept(train, folder, before_step):
    before_step(7, lambda _: put("run", "metrics.csv", "saved;by;a;spreadsheet\n"))
    train(*LONGER)
    assert Path("run/metrics.csv.bak").read_text() == "saved;by;a;spreadsheet\n"
    assert len(folder("run").epochs()) == 2


def test_a_copy_without_hidden_files_goes_on_and_is_then_on_record(trained, train):
    shutil.copytree(trained, "run", ignore=shutil.ignore_patterns(".*"))
    assert train(*LONGER)["epochs"] == 2
    assert not list(Path("run").glob("*.bak"))
    put("run", "config.yaml", Path("run/config.yaml").read_text() + "# A note\n")
    assert train(*QUICK, "trainer.epochs=3")["epochs"] == 3
    assert Path("run/config.yaml.bak").read_text().endswith("# A note\n")


def test_another_runs_events_are_kept(trained, train):
    Path("run").mkdir()
    copied = Path(shutil.copy(next(trained.glob("events.*")), "run/events.out.tfevents.1700000000.elsewhere.1.0.0"))
    train(*QUICK)
    train(*LONGER)
    assert copied.read_bytes() == next(trained.glob("events.*")).read_bytes()


@pytest.mark.parametrize("pattern", ["train.log", "events.*", "metrics.csv", "last.pt", ".lock"])
def test_a_run_whose_file_is_a_link_is_not_resumed(trained, train, refusal, pattern):
    shutil.copytree(trained, "run")
    link = next(Path("run").glob(pattern))
    link.symlink_to(link.rename("target").absolute())
    before = files(".")
    assert f"{link} (a link)" in refusal(train, *LONGER)
    assert files(".") == before


def test_a_finished_run_is_only_read_whatever_lies_in_it(trained, train, capsys):
    shutil.copytree(trained, "run")
    put("run", "metrics.csv", "saved;by;a;spreadsheet\n")
    Path("run/best.pt").symlink_to(Path("run/best.pt").rename("stored").absolute())
    train(*QUICK)
    assert "already finished" in capsys.readouterr().out


@pytest.mark.parametrize("moment", ["runs.folder.write_config", "train.loop.write_checkpoint", "train.loop.calibrate"])
def test_a_run_killed_before_its_first_checkpoint_or_without_it_goes_on(train, folder, monkeypatch, moment):
    options = (*QUICK, "trainer.calibration_batches=1")
    with monkeypatch.context() as patch:
        patch.setattr(f"snn.{moment}", kill)
        with pytest.raises(Killed):
            train(*options)
    Path("run/last.pt").unlink(missing_ok=True)
    train(*options)
    assert steps(folder) == [1, 2, 3, 4, 5]


def test_a_failure_keeps_what_was_put_there_meanwhile(train, refusal, monkeypatch):
    def fail(config, device, processes, folder, *_):
        put(folder, "error.txt", "theirs")
        raise OSError("No data")

    monkeypatch.setattr("snn.train.fit._train", fail)
    for run_dir in ("run", None):
        refusal(train, run_dir=run_dir, status=1)
    assert [path.read_text() for path in Path().rglob("error.txt")] == ["theirs"] * 2


def test_the_releases_error_is_cleared_but_no_other(train, refusal):
    shutil.copytree(FIRST / "unfinished", ".", dirs_exist_ok=True)
    command = Path("command.txt").read_text().split()[1:]
    put("run", "error.txt", "ask about this\n")
    assert "run/error.txt" in refusal(main, command)
    put("run", "error.txt", "OutOfMemoryError: CUDA out of memory\n")
    main(command)
    assert not Path("run/error.txt").exists()


def sweep(train, *overrides):
    train("-m", *QUICK, "sweep_dir=sweep", *overrides, run_dir=None)


def test_a_sweep_replaces_only_its_own_record(train, refusal, configs):
    put("sweep", "multirun.yaml", "hydra:\n  job:\n    name: another_app\n")
    before = files("sweep")
    assert "sweep/multirun.yaml" in refusal(sweep, train)
    assert (files("sweep"), configs) == (before, [])
    shutil.copy(RELEASED / "multirun.yaml", "sweep")
    sweep(train)
    sweep(train)
    assert len(configs) == 2
    put("sweep", "multirun.yaml", edited := Path("sweep/multirun.yaml").read_text() + "# A note\n")
    sweep(train)
    kept = [path.read_text() for path in sorted(Path("sweep").glob("*.bak*"))]
    assert kept == [(RELEASED / "multirun.yaml").read_text(), edited]


def test_a_failed_cell_replaces_only_its_own_error(train, refusal):
    refusal(sweep, train, "neuron.leak=1.5", "cell_names=long")  # as the releases named it
    (error,) = Path("sweep").glob("*/error.txt")
    refusal(sweep, train, "neuron.leak=1.5")
    for earlier in ("It failed\n# Written by snn.\n", "device=cuda, but there is no CUDA device.\n"):  # 0.2.0 and 0.1.0
        error.with_name(RECORD).unlink()
        error.write_text(earlier)
        refusal(sweep, train, "neuron.leak=1.5")
        assert "neuron.leak=1.5" in error.read_text()
    error.write_text("my notes\n")
    assert "neuron.leak=1.5" in refusal(sweep, train, "neuron.leak=1.5")
    assert error.read_text() == "my notes\n"


def test_each_run_of_a_script_under_torchrun_gets_a_folder_and_finds_it_again(train, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / "attempt_0" / "0" / "error.json"))
    for seed in (0, 1, 0):
        train(*QUICK, f"seed={seed}", run_dir=None)
    assert len([*Path("checkpoints").glob("*/results.json")]) == 2
