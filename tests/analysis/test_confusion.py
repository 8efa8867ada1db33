"""The error analysis with unusual names, and with very many classes."""

import io
import json
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from matplotlib import font_manager, get_data_path
from PIL import Image
from torch import nn

from snn.analysis import measure_errors
from snn.cli import main
from snn.models import Network


def errors_of(count, true, predicted, classes=None):
    model = Network({"same": nn.Identity()}, (count,), 1)
    model.classes = classes
    return measure_errors(model, [(nn.functional.one_hot(torch.tensor(predicted), count).float(), torch.tensor(true))])


@pytest.mark.filterwarnings("error")
def test_names_in_any_script_or_encoding(tmp_path, monkeypatch):
    bundled = [font for font in font_manager.fontManager.ttflist if font.fname.startswith(get_data_path())]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", bundled)  # Of these only STIX has の, and none has 猫.
    classes = ("猫", "の", b"caf\xe9".decode(errors="surrogateescape"))
    errors = errors_of(3, [0, 1, 2], [1, 2, 0], classes)
    assert errors.classes == list(classes)
    assert str(errors).splitlines()[2:] == [
        r"  猫          0.00%        1                の (1)",
        r"  の          0.00%        1           caf\xe9 (1)",
        r"  caf\xe9     0.00%        1                猫 (1)",
    ]
    assert [label.get_text() for label in errors.figure().axes[0].get_yticklabels()] == ["#0", "の", r"caf\xe9"]
    errors.save(tmp_path / "errors")
    assert json.loads((tmp_path / "errors.json").read_text())["classes"] == ["猫", "の", r"caf\xe9"]


def test_a_command_prints_names_that_its_output_cannot_encode(train, monkeypatch):
    train("trainer.epochs=1")
    torch.save(torch.load("run/best.pt") | {"classes": [f"猫{label}" for label in range(10)]}, "run/best.pt")
    Image.new("L", (28, 28)).save("a.png")
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    main(["predict", "run", "a.png"])
    assert stream.errors == "strict"
    assert rb"\u732b" in stream.buffer.getvalue()


def test_an_ordinary_result_has_the_whole_matrix():
    assert errors_of(2, [0, 0], [0, 1]).to_json() == {
        "samples": 2,
        "accuracy": 0.5,
        "classes": ["0", "1"],
        "accuracy_by_class": [0.5, None],
        "confusion": [[1, 1], [0, 0]],
    }


def test_ten_thousand_classes_cost_no_square():
    tracemalloc.start()
    try:
        errors = errors_of(10_000, [3, 3, 3, 9_999], [3, 7_000, 7_000, 9_999])
        assert tracemalloc.get_traced_memory()[1] < 20e6  # The whole matrix takes 800e6.
    finally:
        tracemalloc.stop()
    assert errors.to_json()["pairs"] == [[3, 3, 1], [3, 7_000, 2], [9_999, 9_999, 1]]
    assert len(json.dumps(errors.to_json())) < 200_000
    assert (errors.confusion[3][7_000], sum(errors.confusion[3]), len(errors.confusion[-2:])) == (2, 3, 2)
    assert str(errors).splitlines()[2].split() == ["3", "33.33%", "3", "7000", "(2)"]
    matrix, bars = errors.figure().axes[:2]
    shares = matrix.images[0].get_array()
    assert {tuple(cell) for cell in np.argwhere(shares)} == {(0, 0), (0, 140), (199, 199)}
    assert (shares[0, 140], bars.patches[0].get_width()) == pytest.approx((200 / 3, 100 / 3))
