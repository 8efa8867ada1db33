import numpy as np
import pytest
import torch

from snn.data import Batches
from snn.data.sources.nmnist import load_nmnist, parse_events
from snn.errors import InputError


def events(*rows):
    return np.array(list(rows), [("x", int), ("y", int), ("p", int), ("t", int)])


def encoded(recording):
    return b"".join(bytes([x, y]) + (p << 23 | t).to_bytes(3, "big") for x, y, p, t in recording.tolist())


def write(root):
    """Digit ``d`` has an event at x=d, then two at y=d."""
    for split in ("Train", "Test"):
        for digit in (3, 7):
            (root / split / str(digit)).mkdir(parents=True)
            recording = events((digit, 0, 1, 5), (0, digit, 0, 15), (0, digit, 0, 300_000))
            (root / split / str(digit) / "00001.bin").write_bytes(encoded(recording))


def test_nmnists_records_are_read_as_tonic_reads_them(tmp_path):
    io = pytest.importorskip("tonic.io")
    recording = events((18, 16, 1, 893), (0, 240, 0, 0), (33, 1, 0, 2**23 - 1))
    (tmp_path / "a.bin").write_bytes(encoded(recording))
    expected = io.read_mnist_file(str(tmp_path / "a.bin"), np.dtype([(name, int) for name in "xytp"]))
    parsed = parse_events(encoded(recording))
    assert parsed.tolist() == expected[list("xypt")].tolist() == [(18, 16, 1, 893), (33, 1, 0, 2**23 - 1 + 2**13)]


@pytest.mark.parametrize("root", ["", "N-MNIST"])
def test_nmnist_comes_time_first_and_leaves_its_folder_alone(tmp_path, root):
    write(tmp_path / "N-MNIST")
    before = set(tmp_path.rglob("*"))
    dataset = load_nmnist(tmp_path / root, 3)
    [(_, frames, labels)] = Batches(dataset.test, dataset.preprocess, batch_size=2, device="cpu").evaluate()
    expected = torch.zeros(3, 2, 2, 34, 34)
    for row, digit in enumerate((3, 7)):
        expected[0, row, 1, 0, digit] = expected[0, row, 0, digit, 0] = expected[2, row, 0, digit, 0] = 1
    torch.testing.assert_close(frames, expected)
    assert (labels.tolist(), dataset.input_shape) == ([3, 7], (2, 34, 34))
    assert set(tmp_path.rglob("*")) == before


def test_the_cache_serves_only_the_same_files_and_options(tmp_path, monkeypatch, cache):
    def load(timesteps=3, **options):
        reads.clear()
        return load_nmnist(tmp_path, timesteps, **options).train.fingerprint(), len(reads)

    reads = []
    monkeypatch.setattr(
        "snn.data.sources.nmnist.parse_events", lambda content: reads.append(1) or parse_events(content)
    )
    write(tmp_path)
    first, count = load()
    assert (count, load()) == (4, (first, 0))
    for options in ({"timesteps": 2}, {"bin_by": "count"}, {"downsample": 2}, {"bin_ms": 1}, {"bin_ms": 2}):
        other, count = load(**options)
        assert (other != first, count) == (True, 4)
    for file in cache.glob("*.bin"):
        file.write_bytes(file.read_bytes()[:200])
    assert load() == (first, 4)
    (tmp_path / "Train" / "3" / "00001.bin").write_bytes(b"")
    other, count = load()
    assert (other != first, count) == (True, 2)


@pytest.mark.parametrize(
    ("content", "cause"), [(bytes(7), "cut short"), (b"<html>....", "web page"), (bytes([34, 0, 0, 0, 0]), "x=34")]
)
def test_a_damaged_recording_is_named_and_leaves_no_cache(tmp_path, cache, content, cause):
    write(tmp_path)
    (tmp_path / "Train" / "7" / "00001.bin").write_bytes(content)
    with pytest.raises(InputError, match=rf"7.00001\.bin .*{cause}"):
        load_nmnist(tmp_path, 3)
    assert {file.suffix for file in cache.iterdir()} <= {".lock"}


def test_missing_nmnist_says_where_from_and_where_to(tmp_path):
    with pytest.raises(InputError, match=r"Train\.zip .* https://.*N-MNIST"):
        load_nmnist(tmp_path / "absent", 3)
