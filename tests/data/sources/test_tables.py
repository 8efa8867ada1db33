"""What a table's columns mean: forecasts, missing values, counters, names and sizes."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import snn
from snn.cli import main
from snn.config.build import load_splits
from snn.data import DATASETS, Batches, from_arrays, ragged
from snn.data.dataset import materialize
from snn.data.splits.making import make_splits
from snn.data.splits.roles import DataSettings
from snn.errors import InputError
from snn.losses import CrossEntropy, SquaredError
from snn.runs.saved import open_run
from snn.tasks.classification import Classification, PerStep
from snn.tasks.regression import Regression

WAVE = [7 * row % 11 for row in range(40)]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(timesteps=100, *, columns, **keys):
        pd.DataFrame(columns).to_csv("a.csv", index=False)
        return DATASETS["csv"](Path("a.csv"), timesteps, **{"target": "y"} | keys)

    return read


def rows(dataset):
    """The inputs and the targets of all rows."""
    x = torch.cat([split.inputs[split.valid_steps()] for split in dataset.splits])
    return x.T.tolist(), np.concatenate([y for split in dataset.splits for y in split.own_steps()]).ravel().tolist()


def test_a_target_among_the_features_is_refused_unless_it_is_forecast(load):
    columns = {"x": WAVE[::-1], "y": WAVE}
    with pytest.raises(InputError, match=r"y is both .*data\.horizon=1"):
        load(columns=columns, features=["x", "y"])
    x, y = rows(load(columns=columns, horizon=2))
    assert (x, y[:-2], np.isnan(y[-2:]).all()) == ([WAVE[::-1], WAVE], WAVE[2:], True)
    assert load(columns=columns, horizon=2, features="x").preprocess.features == ("x",)
    with pytest.raises(InputError, match="leaves no target"):
        load(columns=columns, horizon=40)
    table = pd.DataFrame(columns)
    with pytest.raises(InputError, match="y is a column of both"):
        from_arrays(table, table.y)
    assert from_arrays(table, table.y > 5).classes == ("0", "1")


def test_a_forecast_stays_within_its_sequence(load):
    columns = {"s": list("aaabbbccc"), "x": WAVE[:9], "y": list("pqpqpqppq")}
    dataset = load(columns=columns, sequence="s", horizon=1)
    assert (dataset.preprocess.features, rows(dataset)[1]) == (("x",), ["q", "p", "", "p", "q", "", "p", "q", ""])


def test_missing_values_are_no_targets_and_carry_the_last_feature_forward(load):
    columns = {"x": ["-200", "1", "-200.0", "?", "5", "", "3"], "y": [1.5, -200, 2.5, 0.5, 1.5, 3.5, 0.5]}
    [x], y = rows(load(columns=columns, missing=(-200, "?")))
    assert x[1:] == [1, 1, 1, 5, 5, 3]
    assert np.isnan(y).tolist() == [False, True] + [False] * 5
    with pytest.raises(InputError, match=r"line 5: x is '\?'.*data\.missing"):
        load(columns=columns)


def gapped(names="ba"):
    """24 sequences of 8 people, each of 3 or 4 rows. Every other begins with a gap in ``b``."""
    ids = np.repeat(np.arange(24), 3 + np.arange(24) % 2)
    x = {name: np.random.default_rng(ord(name)).normal(50, 9, len(ids)).round(2) for name in names}
    x["b"][np.flatnonzero(np.diff(ids, prepend=-1))[::2]] = np.nan
    return {"id": ids, "person": ids // 3, **x, "y": np.array(["p", "q"])[ids % 2]}


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(("group", "folds"), [(None, {}), ("person", {}), ("person", {"folds": 4, "fold": 1})])
def test_a_first_gap_and_its_scale_owe_nothing_to_held_out_rows(load, monkeypatch, apart, group, folds):
    monkeypatch.setattr(ragged, "is_wasteful", lambda lengths: apart)

    def splits(columns):
        dataset = load(columns=columns, sequence="id", features=("b", "a"), missing="NA", group=group)
        return make_splits(dataset, DataSettings(val_fraction=None if folds else 0.2, **folds))

    dataset, train, *held_out = splits(columns := gapped())
    trained = np.isin(columns["id"], train.origin.places)
    mean = np.nanmean(columns["b"][trained])
    assert dataset.preprocess.mean[0] == pytest.approx(mean)
    for split in (train, *held_out):
        first = materialize(split.inputs)[split.origin.places % 2 == 0, 0, 0]
        assert first.tolist() == pytest.approx([mean] * max(1, len(first)))
    other, again, *_ = splits(columns | {"b": columns["b"] + 100 * ~trained})
    assert (other.preprocess, again.fingerprint()) == (dataset.preprocess, train.fingerprint())


def test_a_feature_that_only_held_out_rows_have_is_refused(load):
    columns = {"x": [np.nan] * 36 + WAVE[:4], "y": WAVE}
    with pytest.raises(InputError, match="x has no value to train on"):
        load(4, columns=columns, missing="NA")


def test_a_run_with_first_gaps_keeps_its_data_and_fills_new_data_as_it_did_its_own(train):
    pd.DataFrame(gapped()).to_csv("a.csv", index=False)
    keys = ("data=csv", "data.root=a.csv", "data.sequence=id", "data.group=person", "data.target=y", "data.missing=NA")
    train(*keys, "timesteps=4")
    run = open_run("run", {})
    dataset, *splits = load_splits(run.config, run.checkpoint.spec, own=run.checkpoint.spec.learnt)
    assert [split.fingerprint() for split in splits] == run.checkpoint.spec.setup["data"]
    pd.DataFrame((new := gapped("ab")) | {"b": new["b"] + 100}).to_csv("b.csv", index=False)
    run = open_run("run", {"data.root": "b.csv", "data.test_fraction": 1})
    test = load_splits(run.config, run.checkpoint.spec, trains=False)[-1]
    assert test.inputs[::2, 0, 0].tolist() == pytest.approx([dataset.preprocess.mean[0]] * 12)


def test_a_label_that_may_be_a_class_or_none_is_asked_about(load):
    for labels in (["EU", "NA", "AS"], ["walk", "null", "run"]):
        columns = {"x": WAVE[:9], "y": labels * 3}
        with pytest.raises(InputError, match=f"line 3: y is '{labels[1]}', which may be a class"):
            load(columns=columns)
        assert rows(load(columns=columns, missing=()))[1] == labels * 3
        assert rows(load(columns=columns, missing=labels[1]))[1] == [labels[0], "", labels[2]] * 3
    assert rows(load(columns={"x": WAVE[:9], "y": ["walk", "NA", "run"] * 3}))[1] == ["walk", "", "run"] * 3


@pytest.mark.parametrize("slip", ["Ann", "ann.", "\uff41nn"])
@pytest.mark.parametrize("key", ["sequence", "group", "target"])
def test_two_spellings_of_a_name_are_refused(load, key, slip):
    columns = {"x": WAVE[:8], "y": list("aAaAaAaA"), "name": ["ann", slip, "bob", "bob", "cy", "cy", "di", "di"]}
    with pytest.raises(InputError, match=f"line 3: name is '{slip}', and elsewhere 'ann'"):
        load(columns=columns, features="x", **{key: "name"})
    assert rows(load(columns=columns, features="x"))[1] == columns["y"]


@pytest.mark.parametrize("clock", [range(40), range(40, 0, -1), np.arange(40) // 2])
def test_a_column_that_only_counts_is_no_feature_unless_it_is_named(load, clock):
    columns = {"clock": clock, "x": WAVE, "y": WAVE[::-1]}
    with pytest.raises(InputError, match=r"clock only counts .*data\.time=clock.*data\.features=\[x\]"):
        load(columns=columns)
    assert load(columns=columns, features=["clock", "x"]).input_shape == (2,)


def test_a_time_that_begins_anew_in_each_sequence_may_be_a_feature(load):
    columns = {"s": np.arange(40) // 20, "clock": np.arange(40) % 20, "x": WAVE, "y": np.linspace(0, 1, 40)}
    assert load(columns=columns, sequence="s").input_shape == (2,)


def test_a_series_with_few_targets_sees_no_later_row(load):
    y = [row // 10 % 2 if row % 10 == 3 else None for row in range(50)]
    dataset = load(10, columns={"x": np.resize(WAVE, 50) + 1, "y": y})
    stepwise = Regression(SquaredError(), None).read(dataset).train
    assert stepwise.each_step
    assert stepwise.labels.isfinite().nonzero()[:, 1].tolist() == [3] * 4
    for task in (Classification(CrossEntropy()), Regression(SquaredError(), None, per_step=False)):
        train = task.read(dataset).train
        assert (train.lengths.tolist(), train.inputs.count_nonzero().item()) == ([4] * 4, 16)


def test_a_feature_far_from_zero_is_centred_before_it_is_rounded(load, capsys):
    clock = 1_700_000_000 + np.random.default_rng(0).permutation(800)
    for dataset in (load(columns={"x": clock, "y": clock % 7 + 0.5}), from_arrays(clock[:, None], clock % 2)):
        batches = Batches(dataset.train, dataset.preprocess, batch_size=1000, device="cpu")
        [(_, x, *_)] = batches.evaluate()
        assert x.dtype == torch.float32
        assert len(x[x.abs() < 3].unique()) == 640
    keys = {"data": "csv", "data.root": "a.csv", "data.target": "y", "task": "regression", "timesteps": 1}
    snn.fit(keys | {"model": "mlp", "neuron": "relu", "trainer.epochs": 1, "run_dir": "run", "precision": "fp32"})
    Path("b.csv").write_text("x\n1700000400\n1700000401\n")
    main(["predict", "run", "b.csv", "--json", "out.json"])
    first, second = (each["predicted"]["y"] for each in json.loads(Path("out.json").read_text()))
    assert first != second


def test_the_columns_of_pandas_tables_are_matched_by_name():
    x, y = pd.DataFrame(np.random.default_rng(0).normal(size=(8, 3)), columns=list("abc")), np.arange(8) % 2
    dataset = from_arrays(x, x[["a", "b"]].add_prefix("y"), x[list("cab")], x[["b", "a"]].add_prefix("y"))
    assert dataset.preprocess.features == ("a", "b", "c")
    assert torch.equal(dataset.train.inputs, dataset.test.inputs)
    assert np.array_equal(dataset.train.y, dataset.test.y)
    sequences = from_arrays([x, x[:5][list("cba")]], [0, 1], [x[list("bca")]], [0])
    assert torch.equal(sequences.train.inputs[1, :5], sequences.test.inputs[0, :5])
    with pytest.raises(InputError, match="The column 'c' must be once in both x_train and x_test"):
        from_arrays(x, y, x.rename(columns={"c": "d"}), y)


@pytest.mark.parametrize("kind", [np.uint8, np.int64, np.float32])
def test_counts_of_events_stay_as_they_are(kind):
    rng, y = np.random.default_rng(0), np.arange(20) % 2
    counts, grades = rng.poisson(0.4, (20, 5, 30)).astype(kind), rng.integers(7, size=(20, 5, 30)).astype(kind)
    assert counts.max() > 1
    preprocess = from_arrays(counts, y, layout="NTF").preprocess
    assert ({*preprocess.mean}, {*preprocess.std}) == ({0}, {1})
    assert min(from_arrays(grades, y, layout="NTF").preprocess.mean) > 2


def test_sequences_may_have_their_steps_last(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(6, 2, 9)).astype(np.float32), np.arange(6) % 2
    np.savez(tmp_path / "a.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    assert np.array_equal(DATASETS["arrays"](tmp_path / "a.npz", None, "NCT").train.inputs, x.swapaxes(1, 2))
    np.savez(tmp_path / "b.npz", x=x, y=y, lengths=[9, 4, 9, 9, 9, 9])
    for dataset in (
        DATASETS["arrays"](tmp_path / "b.npz", None, "NCT"),
        from_arrays([x[0], x[1, :, :4], *x[2:]], y, layout="NCT"),
    ):
        assert np.array_equal(dataset.train.inputs[1], np.pad(x[1].T[:4], ((0, 5), (0, 0))))


def test_one_long_sequence_among_short_ones_takes_memory_in_proportion(load):
    names = np.r_[np.arange(2000) // 2, np.full(4000, 9999)]
    columns = {
        "s": names,
        "x": np.random.default_rng(0).normal(size=6000),
        "y": np.array(["walking", "run"])[names % 2],
    }
    tracemalloc.start()
    dataset = Classification(CrossEntropy()).read(load(None, columns=columns, sequence="s"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20  # The padded labels alone would be 112 MB.
    assert dataset.train.inputs.cached is dataset.train.inputs


@pytest.mark.parametrize(
    "task", [Classification(CrossEntropy()), PerStep(CrossEntropy()), Regression(SquaredError(), None)]
)
def test_sequences_that_are_kept_apart_give_what_padded_ones_do(task, monkeypatch):
    x = [np.random.default_rng(length).normal(size=(length, 2)) for length in (*range(1, 9), 30)]
    y = [np.full(len(each), len(each) % 2) for each in x]
    padded = task.read(from_arrays(x, y))
    monkeypatch.setattr(ragged, "_ANY_PADDING", 0)
    monkeypatch.setattr(ragged, "_MOST_PADDING", 1)
    apart = task.read(from_arrays(x, y))
    assert torch.equal(apart.train.inputs.load(), padded.train.inputs)
    assert apart.preprocess == padded.preprocess
    assert [split.fingerprint() for split in apart.splits] == [split.fingerprint() for split in padded.splits]
