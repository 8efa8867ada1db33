"""Choosing columns, naming rows, and what a table says of how its rows differ."""

import csv
import shutil
import subprocess
from pathlib import Path

import pytest

import snn
from snn.cli import main

ROWS = ["--row", "Ours", "neuron=Mine", "--row", "LIF", "neuron=lif", "--row", "ANN", "neuron=relu"]
SPIKING = {"parameters": 1_250_000, "accumulates": 3e6, "multiply_accumulates": 5e5, "train_seconds": 10}
DENSE = SPIKING | {"accumulates": 0.0, "multiply_accumulates": 9e6, "thresholds": {}, "energy_pj": 41.4e6}


@pytest.fixture
def paper(make_run):
    """Three methods over two seeds. The user's class was in a script."""
    for seed in (0, 1):
        make_run(seed, 0.8, SPIKING, neuron={"name": "lif"})
        make_run(seed, 0.9, DENSE, neuron={"name": "relu"}, timesteps=1)
        own = {"_target_": "__main__.Mine", "gain": 0.5, "leak": 0.5}
        make_run(seed, 0.84 + seed / 50, SPIKING | {"accumulates": 1e6 + seed * 1e6}, neuron=own)


def text(kind="md"):
    return Path(f"sweep/report.{kind}").read_text("utf-8")


def table():
    lines = [line for line in text().split("## ")[1].splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in (lines[0], *lines[2:])]


def test_the_table_has_the_chosen_columns_and_rows_in_every_format(paper, report, capsys):
    rows = report("--columns", "synops,accuracy,timesteps,parameters,firing_rate,macs", *ROWS)
    assert table() == [
        ["Method", "SynOps (M)", "Test accuracy (%)", "T", "Parameters (M)", "Firing rate (%)", "MACs (M)"],
        ["Ours", "1.50 ± 0.71", "85.00 ± 1.41", "4", "1.25", "25.00 ± 0.00", "0.50"],
        ["LIF", "3.00 ± 0.00", "80.00 ± 0.00", "4", "1.25", "25.00 ± 0.00", "0.50"],
        ["ANN", "\N{EN DASH}", "90.00 ± 0.00", "1", "1.25", "\N{EN DASH}", "9.00"],
    ]
    for shown in (capsys.readouterr().out, text("tex"), text("html")):
        assert shown.index("Ours") < shown.index("1.50") < shown.index("LIF") < shown.index("ANN")
        assert "over 2 seeds" in shown
    assert "not recorded" not in text()
    assert [(row["name"], row["synops_mean"]) for row in rows] == [
        ("Ours", "1500000.0"),
        ("LIF", "3000000.0"),
        ("ANN", ""),
    ]
    chosen = [name.removesuffix("_mean") for name in rows[0] if name.endswith("_mean") or name == "timesteps"]
    assert chosen == ["synops", "test_accuracy", "timesteps", "parameters", "firing_rate", "multiply_accumulates"]
    assert "neuron.gain=0.5" in rows[0]["other_settings"]


def test_python_selects_a_row_by_its_class_and_the_legends_have_the_names(paper, monkeypatch):
    legends = []

    def keep(figure, stem, force):
        legends.append([entry.get_text() for entry in figure.legends[0].texts])
        return b""

    monkeypatch.setattr("snn.report.write.save_figure", keep)
    monkeypatch.setattr("snn.report.figures._neuron_figures", lambda *_: ())
    monkeypatch.setattr("__main__.Mine", mine := type("Mine", (), {"__module__": "__main__"}), raising=False)
    rows = {"_Ours": {"neuron": mine}, "LIF": {"neuron": snn.LIF}}
    snn.write_report("sweep", columns=["accuracy"], rows=rows, baseline={"neuron": snn.LIF})
    assert legends == [["_Ours", "LIF", "neuron=relu"]] * 2
    ours = next(csv.DictReader(text("csv").splitlines()))
    assert (ours["baseline_group"], float(ours["test_accuracy_diff"])) == ("2", pytest.approx(0.05))


@pytest.mark.parametrize(
    ("neuron", "results", "rate"),
    [
        ({"name": "relu"}, DENSE | {"accumulates": 7.0}, ""),  # behind a spiking encoder
        ({"name": "qcfs"}, DENSE | {"thresholds": {"neuron1": 1}}, ""),
        ({"_target_": "own.Swish"}, DENSE, ""),
        ({"_target_": "own.Silent"}, DENSE | {"firing_rate": 0, "firing_rates": {"neuron1": 0}}, "0.0"),
    ],
)
def test_only_a_spiking_row_has_a_firing_rate(make_run, report, neuron, results, rate):
    make_run(results=results, neuron=neuron)
    (row,) = report()
    assert (row["firing_rate_mean"], row["energy_pj_mean"]) == (rate, "41400000.0")


def test_a_key_that_only_one_option_has_or_that_it_implies_is_named(paper, report):
    report()
    assert "neuron.gain=0.5" in text()
    assert "The rows also differ in neuron.leak, timesteps." in text()


def test_a_name_conceals_no_difference(make_run, report):
    setups = [{"versions": {"torch": "2.1"}, "hardware": {"threads": 1}}, {"git_commit": "new"}]
    make_run(0, results=setups[0], neuron={"name": "lif"})
    setups[1] |= {"versions": {"torch": "2.2"}, "hardware": {"threads": 8}}
    make_run(1, results=setups[1], neuron={"name": "plif"}, optimizer={"name": "adamw", "lr": 0.1})
    rows = ["--row", "A", "neuron=plif", "--row", "B", "neuron=lif"]
    report(*rows)
    assert "optimizer.lr, which their names do not say: 0.1 (A); 0.002 (B)." in text()
    assert "The rows also differ in neuron.learn_leak, neuron.reset, optimizer.lr." in text()
    for difference in ("commits: new (A); abc (B)", "seeds: 1 (A); 0 (B)", "PyTorch: 2.2 (A); 2.1 (B)"):
        assert difference in text()
    assert "threads" not in text()
    report(*rows, "--columns", "time,optimizer.lr")
    assert "threads, which affects time and memory: 8 (A); 1 (B)." in text()
    assert "optimizer.lr" not in text().partition("Each row is of one seed.")[2]


def test_rows_of_one_name_keep_the_keys_that_part_them_and_uneven_seeds_show(make_run, report):
    for seed, timesteps, version in ((0, 2, "a"), (1, 2, "a"), (0, 4, "b")):
        make_run(seed, results={"provenance": {"code": {"own": version}}}, timesteps=timesteps)
    report("--row", "Ours", "optimizer=adamw", "--columns", "accuracy")
    header, *rows = table()
    assert header == ["Method", "T", "code_version", "n", "Test accuracy (%)"]
    assert [(row[0], row[1], row[3]) for row in rows] == [("Ours", "2", "2"), ("Ours", "4", "1")]


def test_a_column_that_was_not_recorded_names_the_cure(make_run, report):
    make_run(timesteps=2, results={"step_bytes": 3e6}), make_run()
    report("--columns", "memory")
    assert [row[-1] for row in table()] == ["Memory (MB)", "3.0", "\N{EN DASH}"]
    assert "Memory was not recorded by runs of group 2. Train with trainer.measure_memory=true" in text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--columns accuracy,synop", "Did you mean synops?"),
        ("--columns ,", "is empty"),
        ("--row Ours", "needs a name and then KEY=VALUE"),
        ("--row Ours neuron=Yours", "values: __main__.Mine, lif, other.Mine, relu."),
        ("--row Ours neuron=Mine", "Several classes"),
        ("--row Ours nueron=lif", "Did you mean neuron?"),
        ("--row A neuron=lif --row B timesteps=4", "both select neuron=lif"),
    ],
)
def test_a_wrong_column_or_row_is_refused_before_anything_is_written(paper, make_run, refusal, arguments, message):
    make_run(neuron={"_target_": "other.Mine"})
    assert message in refusal(main, ["report", "sweep", *arguments.split()])
    assert not list(Path("sweep").glob("report*"))


def test_a_rows_name_stays_text(paper, report):
    names = {"=1+1": "Mine", "[τ, λ] 5%": "lif", "*<b>|": "relu"}
    rows = report(*(word for name, neuron in names.items() for word in ("--row", name, f"neuron={neuron}")))
    assert [row["name"] for row in rows] == ["'=1+1", "[τ, λ] 5%", "*<b>|"]
    assert "<td>*&lt;b&gt;|</td>" in text("html")
    assert "\n" + r"{[}$\tau$, $\lambda${]} 5\% &" in text("tex")
    assert "\n" + r"{*}$<$b$>$\textbar{} &" in text("tex")
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", "report.tex"], cwd="sweep", capture_output=True, check=True)


def test_a_key_that_only_some_rows_give_is_still_flagged(make_run, report):
    make_run(neuron={"name": "lif"}), make_run(neuron={"name": "plif"}, timesteps=8)
    report("--row", "A", "neuron=plif", "--row", "B", "neuron=lif", "timesteps=4", "--columns", "accuracy")
    assert "The rows also differ in neuron.learn_leak, neuron.reset, timesteps." in text()


def test_integer_spikes_show_their_binary_steps(make_run, report):
    make_run(neuron={"name": "lif"}), make_run(neuron={"name": "ilif", "max_spikes": 3}, timesteps=1)
    report("--columns", "timesteps")
    assert [row[-1] for row in table()] == ["T", "1 \N{MULTIPLICATION SIGN} 3", "4"]
    assert "times the most spikes in one step" in text()
    assert r"1 $\times$ 3" in text("tex")


def test_wide_characters_keep_the_columns_aligned(make_run, report, capsys):
    make_run(neuron={"name": "lif"}), make_run(neuron={"name": "plif"})
    report("--row", "脉冲", "neuron=lif", "--row", "ours", "neuron=plif", "--columns", "n")
    wide, narrow = capsys.readouterr().out.partition("Method")[2].splitlines()[1:3]
    assert wide.replace("脉冲", "ours") == narrow
