"""An output replaces only an unedited one of its kind. ``outputs_0_1_0`` holds what that release wrote."""

import json
import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import snn
from snn.cli import main
from snn.errors import InputError
from snn.interop.agreement import Agreement
from snn.outputs import RECORD, may_replace, write_output
from tests.conftest import TINY
from tests.marks import with_slow

RELEASED = Path(__file__).with_name("outputs_0_1_0")
FIGURE = "report-learning-curves"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    main(
        ["train", *TINY.split(), "experiment=deployable", "backend=reference", "trainer.epochs=1", f"run_dir={folder}"]
    )
    return folder


@pytest.fixture(autouse=True)
def _workplace(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "run")
    for name in ("a.png", "b.png"):
        Image.new("L", (28, 28), 90).save(name)
    # Drawing is slow, and what a figure shows does not matter here.
    monkeypatch.setattr("snn.report.figures._learning_curves", lambda *_: Figure((1, 1)))
    for name in ("_by_depth", "_by_epoch", "_score_against_energy"):
        monkeypatch.setattr(f"snn.report.figures.{name}", lambda *_: None)
    for name in ("activity.Activity", "cost.Cost", "latency.Latency", "robustness.Robustness", "confusion.Errors"):
        monkeypatch.setattr(f"snn.analysis.{name}.figure", lambda _: Figure((1, 1)))


def run(command):
    main(command.split())


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def refused(refusal):
    """The message of a command that must stop before it has made or changed anything."""

    def message(command):
        before = files()
        text = refusal(run, command)
        assert files() == before
        return text

    return message


def test_predictions_do_not_replace_a_photo(refused, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("snn.cli.predict.read_samples", lambda *_: pytest.fail("work began"))
        message = refused("predict run --json a.png b.png")
    assert "a.png" in message
    assert "--force" in message
    assert "an input" in refused("predict run --json a.png a.png --force")
    run("predict run --json a.png b.png --force")
    assert json.loads(Path("a.png").read_text())[0]["image"] == "b.png"


@pytest.mark.parametrize("command", ["eval run --json", "predict run a.png --json", "export run --format pt2 --output"])
def test_no_flag_replaces_the_runs_checkpoints(refused, command):
    Path("link").symlink_to("run/best.pt")
    for path in ("run/best.pt", "run/last.pt", "link"):
        assert "the run's checkpoint" in refused(f"{command} {path}")
        assert "the run's checkpoint" in refused(f"{command} {path} --force")


def test_json_of_another_kind_is_kept(refused):
    run("predict run a.png --json old/predictions.json")
    run("eval run --cost --json old/scores.json --output old")
    for path in ("run/results.json", "old/predictions.json", "old/cost.json"):
        assert path in refused(f"eval run --json {path}")
    assert "old/scores.json" in refused("predict run a.png --json old/scores.json")
    assert "two outputs" in refused("eval run --cost --output new --json new/cost.json")
    assert "a.png is not a folder" in refused("eval run --json a.png/scores.json")


@pytest.mark.parametrize("kind", with_slow(["pt2", "nir", "onnx"], "pt2", "onnx"))
def test_an_export_replaces_only_an_export(refused, kind, monkeypatch):
    pytest.importorskip({"onnx": "onnxscript", "pt2": "torch"}.get(kind, kind))
    command = f"export run --format {kind} --output"
    shutil.copytree("run", "other")
    assert "other/best.pt" in refused(f"{command} other/best.pt")
    run(f"{command} model")
    monkeypatch.setattr("snn.api.export.build", lambda *_: (b"new", Agreement()))
    shutil.copy("model", "theirs")
    assert "theirs" in refused(f"{command} theirs")
    run(f"{command} model")
    run(f"{command} theirs --force")
    assert Path("model").read_bytes() == Path("theirs").read_bytes() == b"new"
    assert zipfile.is_zipfile("other/best.pt")


def test_a_report_keeps_a_paper_and_its_figures(refused):
    Path("paper").mkdir()
    Path("paper/report.tex").write_text("\\documentclass{article}\n\\begin{document}\n\\section*{Report on spikes}\n")
    Path("paper/report.md").write_text("# Report on spikes\n\nThey are sparse.\n")
    Path("paper/report.csv").write_text("group,status\n1,done\n")
    Path("paper/report.html").write_text("<!DOCTYPE html>\n<h1>Report on spikes</h1>\n")
    Figure((1, 1)).savefig(f"paper/{FIGURE}.png", dpi=200)
    names = [str(path) for path in Path("paper").iterdir()]
    message = refused("report run --output paper")
    assert [name for name in names if name not in message] == []
    run("report run --output paper --force")
    assert "1 finished run" in Path("paper/report.tex").read_text()


@pytest.mark.parametrize("name", ["report.tex", "report.md", "report.csv", "report.html", f"{FIGURE}.pdf"])
def test_an_edited_report_is_the_users(refused, name):
    run("report run --output paper")
    with Path("paper", name).open("a") as file:
        file.write("% My edit\n")
    assert refused("report run --output paper").startswith(f"error: paper/{name} is in the way: edited")
    run("report run --output paper --force")
    assert b"My edit" not in b"".join(files().values())


def test_a_report_removes_only_its_own_stale_figures(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("snn.report.figures._by_depth", lambda *_: Figure((1, 1)))
        run("report run --output paper")
    edited, theirs = "paper/report-thresholds-by-depth.png", "paper/report-thresholds-by-epoch.pdf"
    for path in (edited, theirs):
        Figure((2, 1)).savefig(path)
    run("report run --output paper --force")
    assert sorted(map(str, Path("paper").glob("report-*-by-*"))) == [edited, theirs]


def test_a_report_from_before_the_record_is_kept_beside_the_new_one(caplog):
    shutil.copytree(RELEASED, "out")
    for stem in (FIGURE, "report-thresholds-by-depth", "report-of-my-own"):
        shutil.copy("out/cost.png", f"out/{stem}.png")
    with Path("out/report.tex").open("a") as file:
        file.write("% My edit\n")
    Path("out/report.tex.bak").write_text("mine")
    before = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    for _ in range(2):
        run("report run --output out")
    moved = ["report.md", "report.csv", "report.html", f"{FIGURE}.png", "report-thresholds-by-depth.png"]
    kept = {name: name for name in before} | {name: f"{name}.bak" for name in moved} | {"report.tex": "report.tex.bak2"}
    assert {name: Path("out", kept[name]).read_bytes() for name in before} == before
    assert len(list(Path("out").glob("*.bak*"))) == 7
    assert not Path("out/report-thresholds-by-depth.png").exists()
    assert "# Report on run\n" in Path("out/report.md").read_text()
    assert "kept as report.tex.bak2" in caplog.text


def test_an_analysis_keeps_a_users_files(refused):
    run("eval run --cost --output figures")
    Figure((2, 1)).savefig("figures/cost.png", dpi=200)
    Path("figures/errors.json").write_text('{"samples": 3, "accuracy": 0.5}')
    message = refused("eval run --cost --errors --output figures --json scores.json")
    assert message.startswith("error: figures/cost.png, figures/errors.json are ")
    run("eval run --cost --errors --output figures --force")
    assert "accuracy_by_class" in json.loads(Path("figures/errors.json").read_text())


def test_saving_a_result_keeps_a_users_files():
    cost = snn.analysis.measure_cost(snn.load("run"), [(torch.ones(1, 1, 28, 28), torch.zeros(1).long())])
    before = files()
    with pytest.raises(InputError, match=r"a\.png.*force=True"):
        cost.save("a")
    assert files() == before
    cost.save("a", force=True)
    cost.save("a")
    assert json.loads(Path("a.json").read_text())["samples"] == 1


def test_commands_run_again_in_a_folder_that_was_copied_or_moved():
    for folder, carry in (("out", shutil.copytree), ("copy", shutil.move), ("moved", None)):
        few = "--noise none --epsilons none --drops none --bits none"
        run(f"eval run --json {folder}/scores.json --all --output {folder} {few}")
        run(f"predict run b.png --json {folder}/predictions.json")
        run(f"report run --output {folder}")
        if carry:
            carry(folder, {"out": "copy", "copy": "moved"}[folder])
    assert not list(Path().rglob("*.bak"))


def test_an_output_with_no_record_needs_force_once(refused):
    shutil.copytree(RELEASED, "old")
    assert "old/cost.json, old/cost.pdf, old/cost.png are in" in refused("eval run --cost --output old")
    run("eval run --cost --output old --force")
    run("eval run --cost --output old")


def test_an_edit_made_while_the_command_works_is_kept():
    path = Path("scores.json")
    write_output(path, b"first", "scores")
    path.write_text("edited")
    write_output(path, b"second", "scores")
    assert (path.read_text(), Path("scores.json.bak").read_text()) == ("second", "edited")


def test_a_kill_at_any_moment_leaves_the_output_on_record(monkeypatch):
    path, replace = Path("my scores\n.json"), os.replace

    def kill(*_):
        raise KeyboardInterrupt

    write_output(path, b"first", "scores")
    for contents, ending in ((b"first", kill), (b"second", lambda *paths: kill(replace(*paths)))):
        with Path(RECORD).open("a") as record:
            record.write("\nscores a-line-cut-sh")
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", ending)
            with pytest.raises(KeyboardInterrupt):
                write_output(path, b"second", "scores")
        assert path.read_bytes() == contents
        assert may_replace(path, "scores")


def test_writers_side_by_side_lose_no_record():
    paths = [Path("out", f"{number % 8}.json") for number in range(64)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: write_output(sorted(paths)[number], b"%d" % number, "scores"), range(64)))
    assert all(may_replace(path, "scores") for path in paths)
    assert set(Path("out").iterdir()) == {*paths, Path("out", RECORD)}


def test_an_output_that_appears_during_the_check_is_not_taken_for_the_users():
    path = Path("scores.json")

    def absent_then_written(_):
        monkeypatch.undo()
        write_output(path.absolute(), b"another process's", "scores")
        return False

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("snn.outputs._is_regular", absent_then_written)
        assert may_replace(path, "scores")


def test_a_link_is_written_through(refused):
    Path("link").symlink_to("store/scores.json")
    for _ in range(2):
        run("eval run --json link")
    assert Path("link").is_symlink()
    assert json.loads(Path("store/scores.json").read_text())["test_samples"] == 50
    Path("photo").symlink_to("a.png")
    assert "photo" in refused("eval run --json photo")
    Path("circle").symlink_to("circle")
    assert "circle" in refused("eval run --json circle --force")


def test_a_pipe_is_written_through():
    Path("out").mkdir()
    pipe = Path(f"out/{FIGURE}.png")
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        run("report run --output out")
        assert reader.read().startswith(b"\x89PNG")
    assert pipe.is_fifo()


def test_a_device_is_written_through():
    terminal, device = os.openpty()
    with os.fdopen(terminal, "rb", buffering=0) as reader, os.fdopen(device, "wb"):
        Path("screen").symlink_to(os.ttyname(device))
        run("predict run a.png --json screen")
        assert Path("screen").is_char_device()
        assert reader.read(1) == b"["


def test_the_standard_output_gets_the_file_alone_after_what_it_holds(capfd):
    Path("stdout").symlink_to("/dev/stdout")
    os.write(1, b"earlier\n")
    run("predict run a.png --json stdout")
    out, err = capfd.readouterr()
    assert out.startswith("earlier\n")
    assert json.loads(out.removeprefix("earlier\n"))[0]["image"] == "a.png"
    assert err.startswith("a.png: ")
