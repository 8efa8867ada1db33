import numpy as np
import pytest
from scipy.stats import ttest_rel

from snn.cli import main


@pytest.fixture
def grid(make_run):
    """Two keys. One cell has a seed of its own, and lacks one of the others'."""
    cells = {
        (False, 2): {0: 0.60, 1: 0.70, 2: 0.80},
        (True, 2): {2: 0.83, 0: 0.62, 1: 0.725},
        (False, 4): {0: 0.81, 1: 0.85, 2: 0.80, 3: 0.83},
        (True, 4): {1: 0.83, 2: 0.84, 3: 0.84, 9: 0.10},
    }
    for (learn, timesteps), accuracies in cells.items():
        for seed, accuracy in accuracies.items():
            make_run(seed, accuracy, timesteps=timesteps, neuron={"name": "lif", "learn_threshold": learn})


def test_each_group_meets_its_counterpart_on_the_seeds_that_both_have(grid, report, capsys):
    rows = {
        (r["neuron.learn_threshold"], r["timesteps"]): r for r in report("--baseline", "neuron.learn_threshold=False")
    }
    pairs = {"2": ([0.62, 0.725, 0.83], [0.60, 0.70, 0.80]), "4": ([0.83, 0.84, 0.84], [0.85, 0.80, 0.83])}
    for timesteps, (ours, theirs) in pairs.items():
        row, expected = rows["true", timesteps], ttest_rel(ours, theirs).confidence_interval(0.95)
        assert (row["baseline_group"], row["test_accuracy_diff_n"]) == (rows["false", timesteps]["group"], "3")
        assert [float(row[f"test_accuracy_diff_{end}"]) for end in ("low", "high")] == pytest.approx(list(expected))
    printed = capsys.readouterr().out
    assert "† +2.50 (+1.26, +3.74)" in printed  # 2.5 ± 4.303 * 0.5 / sqrt(3)
    assert "  +1.00 (-6.45, +8.45)" in printed


def test_a_baseline_of_all_keys_is_one_group(grid, report):
    rows = report("--baseline", "neuron.learn_threshold=false", "timesteps=2.0")
    assert [row["baseline_group"] for row in rows] == ["", "1", "1", "1"]


def test_too_little_evidence_is_never_marked(make_run, report, capsys):
    for timesteps, accuracies in {1: {0: 0.5, 1: 0.6}, 2: {0: 0.6}, 3: {7: 0.9}, 4: {0: 0.7, 1: 0.8}}.items():
        for seed, accuracy in accuracies.items():
            make_run(seed, accuracy, timesteps=timesteps)
    _, one, none, _ = report("--baseline", "timesteps=1")
    assert (one["test_accuracy_diff_n"], one["test_accuracy_diff_low"]) == ("1", "")
    assert (none["test_accuracy_diff_n"], none["test_accuracy_diff"]) == ("0", "")
    printed = capsys.readouterr().out
    assert "  +10.00 (no interval)" in printed
    assert "  +20.00 (no interval)" in printed


def test_differences_that_are_equal_but_for_rounding_give_no_interval(make_run, report, capsys):
    base = [0.61, 0.73, 0.82]
    others = {2: [float(np.float32(each - 0.04)) for each in base], 3: [float(np.float32(each)) for each in base]}
    for timesteps, accuracies in ({1: base} | others | {4: [0.57, 0.69, 0.78001]}).items():
        for seed, accuracy in enumerate(accuracies):
            make_run(seed, accuracy, timesteps=timesteps)
    assert [bool(row["test_accuracy_diff_low"]) for row in report("--baseline", "timesteps=1")] == [0, 0, 0, 1]
    printed = capsys.readouterr().out
    assert "  -4.00 (no interval)" in printed
    assert "† -4.00 (-4.001101, -3.998232)" in printed  # -3.999667 ± 4.303 * 0.000577 / sqrt(3)


def test_a_group_with_no_counterpart_is_named(grid, make_run, report, capsys):
    make_run(timesteps=8, neuron={"name": "lif", "learn_threshold": True})
    assert report("--baseline", "neuron.learn_threshold=false")[-1]["baseline_group"] == ""
    assert "Not compared: group 5" in capsys.readouterr().out


def test_a_key_that_the_baseline_lacks_need_not_agree(make_run, report, capsys):
    make_run(results={"git_commit": "old"})
    for momentum in (0.5, 0.9):
        make_run(optimizer={"name": "sgd", "lr": 0.1, "momentum": momentum})
    assert [row["baseline_group"] for row in report("--baseline", "optimizer=adamw")] == ["", "1", "1"]
    assert "The rows differ in commits: old (group 1); abc (group 2, 3)." in capsys.readouterr().out
    assert "baseline_group" not in report("--baseline", "optimizer=sgd")[0]  # It could be either.
    assert "Not compared: group 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["timestep=2"], "Did you mean timesteps?"),
        (["timesteps=3"], "values: 2, 4."),
        (["timesteps"], "is not KEY=VALUE"),
        (["timesteps=2", "timesteps=4"], "two values"),
    ],
)
def test_a_wrong_baseline_is_refused(grid, refusal, arguments, message):
    assert message in refusal(main, ["report", "sweep", "--baseline", *arguments])
