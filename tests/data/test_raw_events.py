import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import snn
from snn.data import from_events, read_from
from snn.data.dataset import materialize
from snn.data.readers import as_dataset
from snn.data.sources.nmnist import load_nmnist
from snn.errors import InputError
from snn.runs.saved import open_run
from tests.data.sources.test_nmnist import encoded, events, write

TINY = {"model": "mlp", "trainer.epochs": 1, "backend": "reference", "run_dir": "run"}


class Camera:
    """Like Tonic's, it is no PyTorch dataset.

    Recording ``i`` lasts ``20 + i`` ms. No event reaches the sensor's last row or column.
    """

    sensor_size = (6, 4, 2)

    def __init__(self, first=0, transform=lambda events: events):
        self.first, self.transform, self.classes = first, transform, ["left", "right"]

    def __len__(self):
        return 12

    def __getitem__(self, index):
        rows = np.random.default_rng(self.first + index).integers((5, 3, 2, 20_000), size=(200, 4))
        rows[:, 3] = np.sort(rows[:, 3])
        rows[[0, -1], 3] = 0, 1000 * (20 + index) - 1
        return self.transform(events(*map(tuple, rows))), index % 2


def histogram(recording, steps, side=1):
    edges = [steps, range(3), range(0, 5, side), range(0, 7, side)]
    return np.histogramdd([recording[axis] for axis in "tpyx"], edges)[0].tolist()


def frames(split):
    return materialize(split.inputs).tolist()


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(Subset(data, range(12)), 4)])
def test_a_readers_raw_events_become_frames(wrap):
    dataset = read_from(".", lambda root: (wrap(Camera(12)), wrap(Camera())), 3)
    assert frames(dataset.test) == [histogram(Camera()[index][0], 3) for index in range(12)]
    assert (dataset.classes, dataset.test.labels.tolist()) == (("left", "right"), [0, 1] * 6)
    assert dataset.preprocess(torch.ones(2, 4, 6)).eq(1).all()


def test_the_binning_keys_go_with_raw_events(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = snn.fit(TINY | {"data.bin_ms": 4, "data.downsample": 2}, data=Camera())
    assert (run.model.timesteps, tuple(run.model.input_shape)) == (8, (2, 2, 3))
    dataset = as_dataset((Camera(12), Camera()), None, bin_ms=4, downsample=2)
    assert frames(dataset.test) == [histogram(Camera()[index][0], range(0, 32_001, 4000), 2) for index in range(12)]
    assert dataset.test.lengths.tolist() == [5, 6, 6, 6, 6, 7, 7, 7, 7, 8, 8, 8]
    with pytest.raises(InputError, match=r"data\.bin_ms would have no effect"):
        snn.fit(TINY | {"data.bin_ms": 4}, data=(torch.randn(20, 3), torch.arange(20) % 2))


def test_without_a_sensor_size_every_splits_events_fit():
    train, test = ([({"t": [0, 9], "x": [n, last]}, n) for n in (0, 1)] for last in (2, 3))
    assert frames(from_events(train, test, timesteps=2).train)[1] == [[0, 1, 0, 0], [0, 0, 1, 0]]
    assert as_dataset([[Camera()[index] for index in range(12)]] * 2, None).train.inputs.shape == (12, 10, 2, 3, 5)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda each: each[np.random.default_rng().random(200) < 0.5], "Remove its random transforms"),
        (lambda each: {"t": each["t"] / 1e6} | {axis: each[axis] for axis in "xyp"}, "give t in microseconds"),
        (lambda each: {"pol": each["p"]} | {axis: each[axis] for axis in "txy"}, r"has the fields \['pol'"),
        (lambda each: {"t": each["t"] * 10**6} | {axis: each[axis] for axis in "xyp"}, r"raise data\.bin_ms"),
    ],
)
def test_events_that_would_be_misread_are_refused(transform, cause):
    with pytest.raises(InputError, match=cause):
        from_events(Camera(transform=transform), bin_ms=1)


@pytest.mark.parametrize("slicing", [{"n_time_bins": 3}, {"time_window": 5000}])
@pytest.mark.parametrize(("sensor", "fields"), [((6, 4, 2), "xypt"), ((6, 1, 1), "xpt")])
def test_tonics_own_frames_are_sequences(slicing, sensor, fields):
    to_frame = pytest.importorskip("tonic.transforms").ToFrame(sensor, **slicing)
    source = Camera(transform=lambda each: to_frame(each[list(fields)][each["p"] < sensor[2]]))
    source.sensor_size = sensor
    test = as_dataset((source, source), None).test
    assert (test.sequence, test.input_shape) == (True, (2, 4, 6) if "y" in fields else (6,))
    assert materialize(test.inputs)[-1].flatten().tolist() == source[11][0].flatten().tolist()


def test_the_steps_follow_the_recordings_and_the_cache_holds_no_padding(tmp_path, cache):
    write(tmp_path)
    (tmp_path / "Train" / "3" / "00001.bin").write_bytes(encoded(events((0, 0, 0, 0), (1, 1, 1, 25_000))))
    dataset = load_nmnist(tmp_path, None, bin_ms=10)
    assert (dataset.train.lengths.tolist(), materialize(dataset.train.inputs).sum()) == ([3, 30], 5)
    assert dataset.train.fingerprint() == load_nmnist(tmp_path, 30, bin_ms=10).train.fingerprint()
    assert sum(file.stat().st_size for file in cache.glob("*.bin")) == (3 + 3 * 30) * 2 * 34 * 34 * 2


def test_a_stray_timestamp_is_refused_before_anything_is_binned(tmp_path, cache):
    write(tmp_path)
    (tmp_path / "Test" / "7" / "00001.bin").write_bytes(encoded(events((0, 0, 0, 0), (1, 1, 1, 8_000_000))))
    with pytest.raises(InputError, match=r"Test.7.00001\.bin has 801 frames.*median of 30.*timesteps=801"):
        load_nmnist(tmp_path, None, bin_ms=10)
    assert not list(cache.glob("*.bin"))
    assert load_nmnist(tmp_path, 30, bin_ms=10).test.lengths.tolist() == [30, 30]


def test_a_runs_steps_cut_no_other_recordings_unasked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data")
    keys = {"data": "nmnist", "data.bin_ms": 100, "data.downsample": 4, "data.val_fraction": 0}
    assert snn.fit(TINY | keys).model.timesteps == 3
    with pytest.raises(InputError, match="timesteps=6 to keep all events, or timesteps=3 to cut"):
        open_run("run", {"data.bin_ms": 50}).splits()
    assert open_run("run", {"data.bin_ms": 50, "timesteps": 3}).splits()[1].lengths.tolist() == [3, 3]


def test_recordings_that_are_all_to_be_scored_may_be_binned_by_duration():
    dataset = from_events(Camera(), bin_ms=10, test_fraction=1)
    assert dataset.train.lengths.tolist() == [2] + [3] * 10 + [4]
