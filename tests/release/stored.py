"""Where the releases' fixtures are, and how a run is compared with one of them."""

import csv
import json
from pathlib import Path

import pytest
import torch

FIRST, SECOND = Path(__file__).with_name("v0.1.0"), Path(__file__).with_name("v0.2.0")

# Two steps are left, so rounding has little time in which to act. On other instruction sets the weights differ by
# about 1e-7. Lost optimiser state moves them by 1e-4 and more.
TOLERANCE = {"rtol": 2e-6, "atol": 2e-6}


def rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def read(path):
    return json.loads(Path(path).read_text("utf-8"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def assert_holds(ours, theirs, where=""):
    """All that ``theirs`` has is in ``ours``, to a rounding. Ours may have more keys."""
    if isinstance(theirs, dict):
        assert ours.keys() >= theirs.keys(), where
        for key in theirs:
            assert_holds(ours[key], theirs[key], f"{where}/{key}")
    elif isinstance(theirs, list):
        for place, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_holds(*pair, f"{where}/{place}")
    else:
        assert ours == (pytest.approx(theirs, rel=1e-5, abs=1e-6) if isinstance(theirs, float) else theirs), where


def assert_same_end(ours, theirs):
    """The two folders have the same epochs and results, apart from the times and the machine."""
    logged = [
        [{key: float(value) for key, value in row.items() if value and key != "seconds"} for row in rows(path)]
        for path in (Path(ours, "metrics.csv"), theirs / "metrics.csv")
    ]
    assert_holds(*logged, "metrics.csv")
    found, expected = read(Path(ours, "results.json")), read(theirs / "results.json")
    assert found.keys() >= expected.keys() - {"provenance"}
    del found["metrics"][len(expected.get("metrics", ())) :]  # Newer ones follow the release's.
    circumstances = {"train_seconds", "versions", "hardware", "git_commit", "provenance", "warnings"}
    assert_holds(found, {key: expected[key] for key in expected.keys() - circumstances}, "results.json")


def assert_gives_logits(model, expected):
    assert list(model.classes) == expected["classes"]
    torch.testing.assert_close(model.preprocess(expected["raw"]), expected["input"])
    torch.manual_seed(0)  # for the Poisson encoder
    with torch.no_grad():  # In float32, another processor's rounding could flip a spike.
        logits = model.double()(expected["input"].double())
    torch.testing.assert_close(logits, expected["logits"], rtol=0, atol=1e-9)
