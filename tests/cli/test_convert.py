import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import snn
from snn.cli import main
from snn.outputs import write_output

DATA = "data.train_limit=400 data.test_limit=100 data.batch_size=32 precision=fp32 device=cpu trainer.epochs=1"


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run of QCFS with BNTT, as ``ann``, and its conversion."""
    root = tmp_path_factory.mktemp("conversion")
    main(["train", *DATA.split(), "model=mlp", "model.width=0.1", "neuron=qcfs", f"run_dir={root / 'ann'}"])
    main(["convert", str(root / "ann"), "--timesteps", "6"])
    return root


def test_the_folder_has_the_scores_that_eval_finds_and_their_curve(runs, tmp_path):
    folder = runs / "ann-T6"
    curve, scores = json.loads((folder / "conversion.json").read_text()), tmp_path / "scores.json"
    assert (curve["timesteps"], curve["ann_score"]) == ([1, 2, 4, 6], results(runs / "ann")["test_accuracy"])
    assert curve["scores"][-1] == results(folder)["test_accuracy"] > max(0.4, curve["ann_score"] - 0.05)
    assert results(runs / "ann")["accumulates"] == 0 < results(folder)["accumulates"]
    assert (folder / "conversion.png").stat().st_size
    for steps, score in ((6, curve["scores"][3]), (2, curve["scores"][1])):
        main(["eval", str(folder), f"timesteps={steps}", "--json", str(scores)])
        assert json.loads(scores.read_text())["test_accuracy"] == score


def test_the_other_commands_take_it(runs, tmp_path, capsys, refusal):
    folder, model = str(runs / "ann-T6"), snn.load(runs / "ann-T6")
    assert (model.timesteps, model.classes) == (6, snn.load(runs / "ann").classes)
    main(["report", str(runs), "--output", str(tmp_path / "report")])
    report = (tmp_path / "report" / "report.md").read_text()
    assert "converted" in report
    assert "metrics.csv" not in report
    main(["export", folder, "--format", "pt2", "--output", str(tmp_path / "a.pt2")])
    assert "subtracting" in refusal(main, ["export", folder, "--format", "nir", "--output", str(tmp_path / "a.nir")])
    assert "neuron=relu" in refusal(main, ["convert", folder])


def test_it_is_fine_tuned(runs, tmp_path):
    start = f"finetune={runs / 'ann-T6'} optimizer=adamw optimizer.lr=0.0001 run_dir={tmp_path / 'tuned'}"
    main(["train", *DATA.split(), *start.split()])
    before, after = (snn.load(folder).state_dict() for folder in (runs / "ann-T6", tmp_path / "tuned"))
    for key in ("fc1.0.weight", "neuron1.bias"):
        assert 0 < (after[key] - before[key]).abs().max() < 0.01
    assert snn.load(tmp_path / "tuned").neuron1.surrogate.scale == 1
    assert torch.equal(after["neuron2.threshold"], before["neuron2.threshold"])


def test_a_change_to_when_its_neurons_fire_is_not_ignored(runs, tmp_path):
    main(
        [
            "train",
            *DATA.split(),
            "model=mlp",
            "model.width=0.01",
            "neuron=converted",
            "neuron.inclusive=false",
            "timesteps=1",
            "backend=reference",
            f"run_dir={tmp_path / 'run'}",
        ]
    )
    assert (snn.load(runs / "ann-T6").neuron1.inclusive, snn.load(tmp_path / "run").neuron1.inclusive) == (True, False)


def test_only_an_earlier_conversion_is_replaced(runs, tmp_path, refusal):
    def convert(folder):
        main(["convert", str(runs / "ann"), "--timesteps", "1", "--output", str(folder)])

    (tmp_path / "notes.txt").write_text("mine")
    for folder in (runs / "ann", tmp_path):
        assert "did not write" in refusal(convert, folder)
    assert "not a folder" in refusal(convert, tmp_path / "notes.txt")
    earlier = shutil.copytree(runs / "ann-T6", tmp_path / "earlier")
    for name in ("cost.json", "errors.json"):
        write_output(earlier / "analysis" / name, b"{}", "analysis")
    (earlier / "analysis" / "errors.json").write_text("edited")
    convert(earlier)
    assert [path.name for path in earlier.glob("analysis/*.json")] == ["errors.json"]
    assert snn.load(earlier).timesteps == 1
    (earlier / "config.yaml").write_text("mine: 1")
    assert "config.yaml is in the way" in refusal(convert, earlier)


def test_a_regression_keeps_its_units_and_the_test_split_plays_no_part(train, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 5)).astype(np.float32)
    y = 100 + 20 * x[:, :1]

    def write(test):
        np.savez(tmp_path / "x.npz", x_train=x[:100], y_train=y[:100], x_test=test, y_test=y[100:])

    write(x[100:])
    train("data=arrays", f"data.root={tmp_path / 'x.npz'}", "task=regression", "neuron=relu", "norm=bn")
    main(["convert", "run", "--per-layer"])
    assert results("run-T32")["test_mse"] == pytest.approx(results("run")["test_mse"], rel=0.1)
    write(5 * x[100:])
    main(["convert", "run", "--per-layer", "--output", "other"])
    torch.testing.assert_close(snn.load("other").state_dict(), snn.load("run-T32").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"timesteps": 2}, "BNTT, with other values at each of 2 steps"),
        ({"encoder": snn.PoissonEncoder()}, "encoder=direct"),
        ({"readout_leak": 0.5}, "integrator (LeakyIntegrator)"),
    ],
)
def test_a_run_without_a_rate_form_is_refused(options, reason, tmp_path, refusal):
    def relu(norm):
        return snn.Activation(torch.nn.ReLU(), norm)

    model = snn.models.mlp(1, 28, **{"timesteps": 1} | options, width=0.01, neuron=relu)
    snn.save(model, tmp_path / "a.pt", preprocess=(0, 1))
    assert reason in refusal(main, ["convert", str(tmp_path / "a.pt")])
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["a.pt"]
