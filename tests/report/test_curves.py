import numpy as np
import pytest

from snn.report.runs import find_runs
from snn.runs.folder import write_epochs

CHANGES = {
    "empty": lambda text: "",
    "no rows": lambda text: text.partition("\n")[0] + "\n",
    "a title": lambda text: f"My run\n{text}",
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "a decimal comma": lambda text: text.replace("1.25", '"1,25"'),
    "a percentage": lambda text: text.replace("0.25", "25%"),
    "a short row": lambda text: text.replace(",0.75,1.5", ""),
    "cut within a number": lambda text: text[:-2],
    "an epoch skipped": lambda text: text.replace("\n2,", "\n3,"),
    "sorted": lambda text: "".join(sorted(text.splitlines(keepends=True), reverse=True)),
    "a loss deleted": lambda text: text.replace("1,1.5,", "1,,"),
    "a column twice": lambda text: text.replace("neuron2", "neuron1"),
}


def read(folder):
    (run,) = find_runs([folder])
    assert not run.reason
    return run.curves


def test_every_column_that_the_trainer_wrote_comes_back(make_run):
    rows = [{"epoch": 1, "train_loss": 1 / 3, "r2": -7.0}, {"epoch": 2, "train_loss": 1e-9, "r2": 0.5, "late": 2.0}]
    write_epochs(folder := make_run(), rows)
    expected = {"epoch": [1, 2], "train_loss": [1 / 3, 1e-9], "r2": [-7, 0.5], "late": [np.nan, 2]}
    np.testing.assert_equal(read(folder), expected)


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(make_run):
    epochs = make_run() / "metrics.csv"
    expected = read(epochs.parent)
    epochs.write_text(epochs.read_text(), encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_equal(read(epochs.parent), expected)


@pytest.mark.parametrize(("change", "encoding"), [*((change, "utf-8") for change in CHANGES), (None, "utf-16")])
def test_a_changed_file_is_named_and_its_run_still_counts(make_run, report, capsys, change, encoding):
    epochs = make_run() / "metrics.csv"
    epochs.write_text(CHANGES.get(change, str)(epochs.read_text()), encoding=encoding)
    assert report()[0]["n"] == "1"
    assert f"The curves leave out {epochs}" in capsys.readouterr().out
