import numpy as np
import pytest

from snn.data.events import Binning
from snn.errors import InputError


def events(*rows):
    return np.array(list(rows), [("x", int), ("y", int), ("p", int), ("t", int)])


def test_no_event_is_lost_at_a_bins_edge():
    frames = Binning((9, 1, 1), 4).frames(events(*[(x, 0, 1, 1000 + 5 * x) for x in range(9)]))
    assert [frame.nonzero()[0].tolist() for frame in frames] == [[0, 1], [2, 3], [4, 5], [6, 7, 8]]


@pytest.mark.parametrize("steps", [1, 3, 7])
def test_frames_equal_numpys_histogram(steps):
    rows = np.random.default_rng(0).integers((5, 3, 2, 1000), size=(2000, 4))
    edges = [steps, np.arange(3), np.arange(0, 5, 2), np.arange(0, 7, 2)]
    expected, _ = np.histogramdd(rows[:, ::-1], edges)
    assert expected.sum() == 2000
    assert Binning((5, 3, 2), steps, downsample=2).frames(events(*map(tuple, rows))).tolist() == expected.tolist()


@pytest.mark.parametrize("bin_by", ["time", "count"])
@pytest.mark.parametrize("count", [0, 1, 300])
def test_no_events_or_all_at_one_instant(bin_by, count):
    frames = Binning((5, 3, 2), 4, bin_by).frames(events(*[(4, 2, 1, 77)] * count))
    assert frames.shape == (4, 2, 3, 5)
    assert frames.sum() == frames[:, 1, 2, 4].sum() == count


def test_binning_by_count_follows_time_and_fills_frames_equally():
    recording = events(*[(x, 0, 0, t) for x, t in enumerate([900, 1, 2, 3, 0, 4])])
    frames = Binning((6, 1, 1), 3, "count").frames(recording)
    assert [frame.nonzero()[0].tolist() for frame in frames] == [[1, 4], [2, 3], [0, 5]]


def test_a_count_never_wraps_around():
    with pytest.raises(InputError, match="raise timesteps"):
        Binning((1, 1, 1), 1).frames(events((0, 0, 0, 0)).repeat(40_000))


@pytest.mark.parametrize("bin_ms", [4, 1.1])
def test_bins_of_a_fixed_duration_start_at_the_first_event_and_leave_later_ones_out(bin_ms):
    width = round(1000 * bin_ms)
    recording = events(*[(x, 0, 1, 777 + t) for x, t in enumerate([0, width - 1, width, 3 * width - 1, 4 * width])])
    binning = Binning((5, 1, 1), 3, bin_ms=bin_ms)
    assert [frame.nonzero()[0].tolist() for frame in binning.frames(recording)] == [[0, 1], [2], [3]]
    assert [binning.length(recording[:count]) for count in range(6)] == [1, 1, 1, 2, 3, 5]
    with pytest.raises(InputError, match=r"does not go with data\.bin_by=count"):
        Binning((5, 1, 1), 3, "count", bin_ms=bin_ms)
