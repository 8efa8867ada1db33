import json
from pathlib import Path

import pytest

from snn.cli import main


@pytest.fixture
def results(train):
    return train("backend=reference", "encoder=poisson", "trainer.epochs=1")


def read(path):
    return json.loads(Path(path).read_text())


def test_all_analyses_agree_with_the_runs_own_score(results, capsys):
    main(["eval", "run", "--all", "--epsilons", "4", "--pgd-steps", "2", "--noise", "none", "--accumulate-pj", "2"])
    names = ("activity", "cost", "latency", "robustness", "errors")
    written = {path.name for path in Path("run/analysis").glob("[!.]*")}
    assert written == {f"{name}.{kind}" for name in names for kind in ("json", "png", "pdf")}
    printed = capsys.readouterr().out
    assert all(name.capitalize() in printed for name in names)

    activity, cost, latency, robustness, errors = (read(f"run/analysis/{name}.json") for name in names)
    assert errors["accuracy"] == robustness["accuracy"] == latency["accuracy_by_step"][-1] == results["test_accuracy"]
    assert activity["firing_rate"] == pytest.approx(results["firing_rate"])
    assert cost["energy_pj"] == 2 * cost["accumulates"] > 0
    assert (list(robustness["pgd"]), robustness["noise"]) == (["4"], {})
    assert errors["classes"][1] == "Trouser"


def test_files_are_written_only_on_request_and_changed_keys_get_their_own_folder(results, monkeypatch):
    monkeypatch.setattr("snn.analysis.result.save_figure", lambda figure, stem, force: None)
    main(["eval", "run"])
    main(["eval", "run", "--cost", "timesteps=2"])
    main(["eval", "run", "--cost", "--output", "else/where"])
    assert [path.name for path in Path("run").glob("analysis*")] == ["analysis-timesteps=2"]
    assert read("run/analysis-timesteps=2/cost.json")["accumulates"] < read("else/where/cost.json")["accumulates"]


def test_mistakes(results, refusal):
    assert "--bits has no effect without --robustness" in refusal(main, ["eval", "run", "--cost", "--bits", "4"])
    assert "--output has no effect" in refusal(main, ["eval", "run", "--output", "out"])
    assert "confidences=90" in refusal(main, ["eval", "run", "--latency", "--confidences", "90"])
    assert "Name another with --output" in refusal(main, ["eval", "run", "--cost", "--output", "run/best.pt"])
