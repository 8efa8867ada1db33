import hashlib

import numpy as np
import pytest
from scipy.io import savemat

from snn.data.sources import array_files
from snn.data.sources.array_files import load_qtdb
from snn.errors import InputError
from snn.losses import CrossEntropy
from snn.tasks.classification import PerStep


def write(root, steps=1300):
    """Returns each file's spikes, and its labels with -1 for a row of zeros."""
    (root / "QTDB").mkdir(parents=True)
    rng, written = np.random.default_rng(0), []
    for split, count in (("train", 12), ("test", 4)):
        x, labels = rng.integers(2, size=(count, steps + 1, 4), dtype=np.int16), rng.integers(-1, 6, (count, steps + 1))
        x[:, -1] = -1
        savemat(root / "QTDB" / f"QTDB_{split}.mat", {"x": x, "y": (labels[..., None] == np.arange(6)).astype("u1")})
        written.append((x, labels))
    return written


@pytest.mark.parametrize("folder", ["", "QTDB"])
def test_the_marker_is_dropped_and_a_row_of_zeros_is_class_0(tmp_path, folder):
    written = write(tmp_path, 20)
    dataset = PerStep(CrossEntropy()).read(load_qtdb(tmp_path / folder, 20))
    for split, (x, labels) in zip((dataset.train, dataset.test), written, strict=True):
        assert dataset.preprocess(split.inputs.float()).tolist() == x[:, :20].tolist()
        assert split.labels.tolist() == labels[:, :20].clip(0).tolist()
    assert f"{np.mean(written[1][1][:, :20] < 0):.0%} of the test steps have no label" in dataset.note
    with pytest.raises(InputError, match="give timesteps=20"):
        load_qtdb(tmp_path, 30)


def test_it_downloads_what_is_missing(tmp_path, server, monkeypatch):
    write(tmp_path / "publisher", 20)
    monkeypatch.setattr(array_files, "QTDB_URL", server.url)
    for name in array_files.QTDB_MD5:
        server.files[f"data/{name}"] = content = (tmp_path / "publisher" / "QTDB" / name).read_bytes()
        monkeypatch.setitem(array_files.QTDB_MD5, name, hashlib.md5(content).hexdigest())
    assert [len(load_qtdb(tmp_path / "data", 20).test) for _ in range(2)] == [4, 4]
    assert server.requests == ["data/QTDB_train.mat", "data/QTDB_test.mat"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:300]), "is cut short"),
        (lambda file: file.write_text("<!DOCTYPE html>"), "is a web page"),
        (lambda file: savemat(file, {"x": np.zeros((2, 21, 4))}), "lacks an x"),
        (lambda file: savemat(file, {"x": np.full((2, 21, 4), 2), "y": np.zeros((2, 21, 6))}), "has values in x"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, spoil, cause):
    write(tmp_path, 20)
    spoil(tmp_path / "QTDB" / "QTDB_test.mat")
    with pytest.raises(InputError, match=f"QTDB_test.mat {cause}"):
        load_qtdb(tmp_path, 20)
