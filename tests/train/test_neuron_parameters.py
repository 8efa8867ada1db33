"""Every neuron parameter is logged, and one that gets no gradient is named."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from snn.cli import main
from tests.own_neurons import own


@pytest.fixture
def figures(monkeypatch):
    """Report on ``run``, and return the figures by name in place of saving them."""

    def report():
        drawn = {}

        def keep(figure, stem, force):
            drawn[stem.name.removeprefix("report-")] = figure
            return b""

        monkeypatch.setattr("snn.report.write.save_figure", keep)
        main(["report", "run"])
        return drawn

    return report


def fail(step):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("options", "name", "value"),
    [
        ("neuron=plif", "tau", lambda saved: 1 / (1 - saved["neuron2.leak_logit"].sigmoid())),
        ("neuron=rlif neuron.learn_leak=true neuron.leak=0.5", "leak", lambda saved: saved["neuron2.neuron.leak"]),
        ("neuron=leaky_relu", "slope", lambda saved: saved["neuron2.function.slope"]),
    ],
    ids=["plif", "rlif", "leaky_relu"],
)
def test_a_built_in_neurons_parameter_is_logged_by_layer(train, folder, options, name, value):
    results = train(*options.split(), "trainer.epochs=1")
    expected = pytest.approx(value(folder("run").weights()).item())
    assert list(results["neuron_parameters"]) == [name]
    assert results["neuron_parameters"][name]["neuron2"] == expected
    assert folder("run").epochs()[0][f"parameter/{name}/neuron2"] == expected
    assert folder("run").curves()[f"parameter/{name}/neuron2"][-1] == (5, expected)
    assert results["without_gradient"] == {}


def test_an_unused_threshold_gives_one_warning_and_the_figures_show_the_neurons_own_parameters(
    train, folder, figures, before_step
):
    options = (own("OwnBarrier"), "trainer.calibration_batches=1", "trainer.checkpoint_minutes=0")
    before_step(8, fail)
    with pytest.raises(ZeroDivisionError):
        train(*options)
    results = train(*options)
    (warning,) = results["warnings"]
    assert warning.startswith("No gradient has reached threshold of neuron1, neuron2.")
    assert Path("run/train.log").read_text("utf-8").count("No gradient") == 1
    assert results["without_gradient"] == {"threshold": ["neuron1", "neuron2"]}
    assert results["thresholds"] == {"neuron1": 1, "neuron2": 1}
    best = folder("run").weights("best.pt")
    assert results["neuron_parameters"]["gains"]["neuron1"] == best["neuron1.gains"].tolist() != [1, 1]
    assert "channel_parameter/gains/neuron1" in {value.tag for _, value in folder("run").summaries()}

    drawn = figures()
    assert not [name for name in drawn if "threshold" in name]
    barrier, gains = drawn["neuron-parameters-by-depth"].axes
    assert (barrier.get_ylabel(), gains.get_ylabel()) == ("barrier", "gains")
    assert barrier.lines[0].get_ydata().tolist() == [best[f"neuron{i}.barrier"].item() for i in (1, 2)]
    last = drawn["neuron-parameters-by-epoch"].axes[1].lines[0].get_ydata()[-1]
    assert last == folder("run").weights()["neuron2.barrier"].item()


def test_what_is_frozen_or_gets_a_gradient_only_between_two_logging_steps_gives_no_warning(train, before_step):
    def block_all_but_the_third(training):
        factors = iter([0, 0, 1, 0, 0])
        training.model.neuron1.barrier.register_hook(lambda grad: grad * next(factors))

    before_step(1, block_all_but_the_third)
    results = train(own("OwnBarrier"), "trainer.train_only=[barrier]", "trainer.epochs=1", "norm=none")
    assert (results["warnings"], results["without_gradient"]) == ([], {})


def test_a_run_from_before_the_columns_resumes_and_is_reported(train, figures, before_step):
    before_step(6, fail)
    with pytest.raises(ZeroDivisionError):
        train("neuron=plif")
    saved = torch.load("run/last.pt")
    progress = saved["training"]["progress"]
    del progress["without_gradient"], progress["initial_means"]
    progress["epochs"] = [{key: v for key, v in progress["epochs"][0].items() if not key.startswith("parameter/")}]
    torch.save(saved, "run/last.pt")
    assert train("neuron=plif")["without_gradient"] == {}
    first, second = (
        row["parameter/tau/neuron1"] for row in csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    )
    assert first == ""
    drawn = figures()
    np.testing.assert_equal(drawn["neuron-parameters-by-epoch"].axes[0].lines[0].get_ydata(), [math.nan, float(second)])
    assert len(drawn["thresholds-by-epoch"].axes[0].lines[0].get_ydata()) == 2

    results = json.loads(Path("run/results.json").read_text())
    Path("run/results.json").write_text(json.dumps(results | {"neuron_parameters": {"tau": 2}}))
    assert figures() == {}
    assert "has 2 in neuron_parameters: input should be a valid dictionary" in Path("run/report.md").read_text("utf-8")
