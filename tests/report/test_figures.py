import json
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from snn.cli import main
from snn.plot.style import save_figure


@pytest.fixture
def drawn(report, monkeypatch):
    """Run the report, and return its figures by name in place of saving them."""

    def run():
        figures = {}

        def keep(figure, stem, force):
            figures[stem.name.removeprefix("report-")] = figure
            return b""

        monkeypatch.setattr("snn.report.write.save_figure", keep)
        report(figures=True)
        return figures

    return run


def test_figures_show_means_and_standard_deviations(make_run, drawn):
    make_run(0, 0.6)
    epochs = make_run(1, 0.8, results={"energy_pj": 4e6}) / "metrics.csv"
    epochs.write_text(epochs.read_text().replace("1,1.5,", "1,2.5,"))
    figures = drawn()
    loss, _, validation = figures["learning-curves"].axes
    assert loss.lines[0].get_xydata().tolist() == [[1, 2.0], [2, 0.5]]
    assert loss.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(2 + 0.5**0.5)
    assert validation.lines[0].get_ydata().tolist() == [25, 50]
    assert figures["thresholds-by-depth"].axes[0].lines[0].get_ydata().tolist() == [0.75, 1.5]
    assert figures["thresholds-by-epoch"].axes[1].lines[0].get_ydata().tolist() == [1.25, 1.5]
    energy = figures["accuracy-against-energy"].axes[0]
    np.testing.assert_allclose(energy.lines[0].get_xydata(), [[3, 70]])
    assert "µJ" in energy.get_xlabel()


START = {"initial_means": {"threshold/neuron1": 1.0, "threshold/neuron2": 2.0}}


def test_thresholds_show_their_change_and_firing_rates_their_layer(make_run, drawn):
    make_run(results=START | {"firing_rates": {"neuron1": 0.25, "neuron2": 0.5}})
    make_run(
        results={"thresholds": {}, "firing_rates": {"neuron1": 0.75}, "neuron_updates": 0}, neuron={"name": "relu"}
    )
    figures = drawn()
    value, change = (axes.lines[0].get_ydata().tolist() for axes in figures["thresholds-by-depth"].axes)
    assert (value, change) == ([0.75, 1.5], [-0.25, -0.5])
    assert figures["thresholds-by-epoch"].axes[1].lines[0].get_xydata().tolist() == [[0, 0], [1, -0.75], [2, -0.5]]
    assert [line.get_ydata().tolist() for line in figures["firing-rates-by-depth"].axes[0].lines] == [[25, 50]]


@pytest.mark.parametrize("runs", [[START, {}], [START | {"thresholds": {"neuron1": 1 + 1e-7, "neuron2": 2.0}}]])
def test_no_change_is_drawn_of_fixed_thresholds_or_beside_a_run_that_has_no_record(make_run, drawn, runs):
    for seed, results in enumerate(runs):
        make_run(seed, results=results)
    figures = drawn()
    assert [axes.get_ylabel() for axes in figures["thresholds-by-depth"].axes] == ["Threshold"]
    assert figures["thresholds-by-epoch"].axes[1].lines[0].get_xydata().tolist() == [[1, 1.25], [2, 1.5]]


def test_figures_show_the_metric_that_ranks_the_groups(make_run, drawn):
    run = make_run(results={"test_loss": 0.75, "val_loss": 0.5}, trainer={"select": "val_loss"})
    (run / "metrics.csv").write_text("epoch,train_loss,val_loss,val_accuracy\n1,2,0.5,0.25\n")
    figures = drawn()
    validation, energy = figures["learning-curves"].axes[-1], figures["loss-against-energy"].axes[0]
    assert (validation.get_ylabel(), validation.lines[0].get_ydata().tolist()) == ("Validation loss", [0.5])
    assert (energy.get_ylabel(), energy.lines[0].get_ydata().tolist()) == ("Test loss", [0.75])


def test_a_loss_alone_gets_its_panel(make_run, drawn):
    (make_run() / "metrics.csv").write_text("epoch,train_loss\n1,0.5\n")
    assert [axes.get_ylabel() for axes in drawn()["learning-curves"].axes] == ["Training loss"]


def test_of_many_groups_the_best_on_validation_are_coloured(make_run, drawn):
    for timesteps in range(1, 21):
        make_run(accuracy=1 - timesteps / 100, results={"val_accuracy": timesteps / 100}, timesteps=timesteps)
    figure = drawn()["learning-curves"]
    *names, others = (text.get_text() for text in figure.legends[0].texts)
    assert names == [f"{timesteps}: timesteps={timesteps}" for timesteps in range(13, 21)]
    assert others.startswith("Other groups (12)")
    assert len(figure.axes[0].collections[0].get_segments()) == 12


def test_a_figure_with_no_data_is_named_and_its_old_file_removed(make_run, drawn, capsys):
    make_run(results={"energy_pj": None})
    old = Path("sweep/report-accuracy-against-energy.pdf")
    save_figure(Figure(), old.with_suffix(""))
    assert len(drawn()) == 3
    assert not old.exists()
    assert "no figure of accuracy against energy" in capsys.readouterr().out


def test_from_a_real_sweep_to_every_file(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["train", "-m", *tiny("neuron.learn_threshold=true,false", "seed=0,1", "backend=reference", "sweep_dir=s")])
    capsys.readouterr()
    main(["report", "s", "--baseline", "neuron.learn_threshold=false", "--output", "paper/tables"])
    printed = capsys.readouterr().out
    one, two = (100 * json.loads(p.read_text())["test_accuracy"] for p in Path("s").glob("*-true*/results.json"))
    assert "4 finished runs in 2 groups; 0 left out." in printed
    assert f"{(one + two) / 2:.2f} ± {abs(one - two) / 2**0.5:.2f}" in printed
    assert "The curves leave out" not in printed
    figures = ["learning-curves", "thresholds-by-depth", "thresholds-by-epoch", "accuracy-against-energy"]
    figures.append("firing-rates-by-depth")
    names = {f"report.{kind}" for kind in ("md", "csv", "tex", "html")}
    names |= {f"report-{figure}.{kind}" for figure in figures for kind in ("pdf", "png")}
    assert names <= {path.name for path in Path("paper/tables").iterdir()}
