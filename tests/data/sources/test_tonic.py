import hashlib
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from snn.data.sources.libraries import load_tonic
from snn.errors import InputError


@pytest.fixture
def tonic(monkeypatch):
    """Tonic, content with a few recordings."""
    tonic = pytest.importorskip("tonic")
    for kind in (tonic.datasets.DVSGesture, tonic.datasets.CIFAR10DVS, tonic.datasets.SHD):
        monkeypatch.setattr(kind, "_check_exists", lambda self: True)
    return tonic


def write_dvs_gesture(root):
    for split in ("Train", "Test"):
        (folder := root / "DVSGesture" / f"ibmGesture{split}" / "user01_led").mkdir(parents=True)
        for label in (4, 2, 10):
            np.save(folder / f"{label}.npy", np.array([[label, 127, 1, 0.5], [0, 1, 0, 9.0]]))


def test_dvs_gesture(tmp_path, tonic):
    write_dvs_gesture(tmp_path)
    dataset = load_tonic(tmp_path / "DVSGesture", 2, "DVSGesture")
    assert (dataset.input_shape, dataset.test.labels.tolist()) == ((2, 128, 128), [10, 2, 4])
    assert dataset.classes[2] == "Left hand wave"
    assert dataset.test.inputs.load()[1].nonzero().tolist() == [[0, 1, 127, 2], [1, 0, 1, 0]]


def write_shd(root):
    import h5py

    (root / "SHD").mkdir()
    for split, labels in (("train", [0, 1]), ("test", [1, 1])):
        with h5py.File(root / "SHD" / f"shd_{split}.h5", "w") as file:
            file["spikes/times"], file["spikes/units"] = [[0.0, 0.4, 0.9]] * 2, [[699, 5, 5], [3, 4, 600]]
            file["labels"], file["extra/keys"], file["extra/speaker"] = labels, [b"zero", b"one"], [0, 0]


def test_shd(tmp_path, tonic):
    write_shd(tmp_path)
    dataset = load_tonic(tmp_path, 3, "SHD")
    assert (dataset.input_shape, dataset.classes, dataset.test.labels.tolist()) == ((700,), ("zero", "one"), [1, 1])
    assert dataset.train.inputs.load()[0].nonzero().tolist() == [[0, 699], [1, 5], [2, 5]]


def write_cifar10_dvs(root, monkeypatch):
    """Empty files, and a stand-in for their decoder."""
    monkeypatch.setitem(sys.modules, "aedat", object())
    recording = np.array([(0, 127, 3, True)], pytest.importorskip("tonic").datasets.CIFAR10DVS.dtype)
    monkeypatch.setattr("tonic.datasets.cifar10dvs.read_aedat4", lambda path: recording.copy())
    for name in ("bird", "ship"):
        (root / "CIFAR10DVS" / name).mkdir(parents=True)
        for number in range(4):
            (root / "CIFAR10DVS" / name / f"{number}.aedat4").touch()


def test_cifar10_dvs_needs_its_decoder_and_gets_a_test_split(tmp_path, tonic, monkeypatch):
    monkeypatch.setitem(sys.modules, "aedat", None)
    with pytest.raises(InputError, match="pip install aedat"):
        load_tonic(tmp_path, 2, "CIFAR10DVS")
    write_cifar10_dvs(tmp_path, monkeypatch)
    dataset = load_tonic(tmp_path, 2, "CIFAR10DVS", downsample=4, test_fraction=0.25)
    assert [dataset.classes[label] for label in dataset.test.labels] == ["bird", "ship"]
    assert dataset.train.inputs.load().nonzero().tolist() == [[row, 0, 1, 0, 31] for row in range(6)]


def test_missing_tonic_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tonic.datasets", None)
    with pytest.raises(InputError, match=r'pip install -e "\.\[events\]"'):
        load_tonic(tmp_path, 3, "SHD")


def test_dvs_gesture_downloads_past_the_empty_file_that_tonic_left(tmp_path, server, monkeypatch):
    kind = pytest.importorskip("tonic").datasets.DVSGesture
    write_dvs_gesture(tmp_path / "publisher")
    for split in ("train", "test"):
        name = f"ibmGesture{split.title()}"
        archive = Path(shutil.make_archive(tmp_path / name, "gztar", tmp_path / "publisher" / "DVSGesture", name))
        server.files[split] = archive.read_bytes()
        monkeypatch.setattr(kind, f"{split}_url", f"{server.url}/{split}")
        monkeypatch.setattr(kind, f"{split}_md5", hashlib.md5(server.files[split]).hexdigest())
    (folder := tmp_path / "DVSGesture").mkdir()
    (archive := folder / "ibmGestureTrain.tar.gz").write_bytes(b"another file")
    with pytest.raises(InputError, match=r"Train\.tar\.gz is cut short, or is another file"):
        load_tonic(tmp_path, 2, "DVSGesture")
    archive.write_bytes(b"")
    server.statuses = [202]
    with pytest.raises(InputError, match=r"(?s)answered 202.*/train as ibmGestureTrain\.tar\.gz"):
        load_tonic(tmp_path, 2, "DVSGesture")
    assert not archive.exists()
    server.breaks = [100]
    assert load_tonic(tmp_path, 2, "DVSGesture").test.labels.tolist() == [10, 2, 4]


@pytest.mark.parametrize(
    ("name", "file"),
    [("DVSGesture", "38022171 as ibmGestureTrain.tar.gz"), ("CIFAR10DVS", "38023437 as CIFAR10DVS.zip")],
)
def test_figshare_is_asked_at_the_address_for_scripts(tmp_path, monkeypatch, refused_hosts, name, file):
    pytest.importorskip("tonic")
    monkeypatch.setitem(sys.modules, "aedat", object())
    with pytest.raises(InputError) as error:
        load_tonic(tmp_path, 2, name)
    assert str(error.value).endswith(f"into {tmp_path / name}:\n  https://ndownloader.figshare.com/files/{file}")
    assert set(refused_hosts) == {"ndownloader.figshare.com"}


def test_asl_dvs_has_columns_of_events_and_only_the_letters_that_it_holds(tmp_path, tonic, monkeypatch):
    monkeypatch.setattr(tonic.datasets.ASLDVS, "_check_exists", lambda self: True)
    for name in ("i/0", "i/1", "k/0", "k/1"):
        (path := tmp_path / "ASLDVS" / f"{name}.mat").parent.mkdir(parents=True, exist_ok=True)
        savemat(path, {"ts": [0, 9], "x": [239, 4], "y": [179, 0], "pol": [1, 0]}, oned_as="column")
    dataset = load_tonic(tmp_path, 2, "ASLDVS")
    assert (dataset.classes, dataset.test.labels.tolist()) == (("i", "k"), [0, 1])
    assert dataset.test.inputs.load()[0].nonzero().tolist() == [[0, 1, 0, 239], [1, 0, 179, 4]]


def test_dvs_lip_says_what_to_fetch_and_keeps_the_archive(tmp_path, tonic):
    with pytest.raises(InputError, match=r"DVS-Lip\.zip is missing.*drive\.google\.com.*put it in .*DVSLip"):
        load_tonic(tmp_path, 2, "DVSLip")
    for name in ("train/action", "train/allow", "test/allow"):
        (folder := tmp_path / "publisher" / "DVS-Lip" / name).mkdir(parents=True)
        np.save(folder / "0.npy", np.ones(2, tonic.datasets.DVSLip.dtype))
    archive = Path(shutil.make_archive(tmp_path / "DVSLip" / "DVS-Lip", "zip", tmp_path / "publisher"))
    dataset = load_tonic(tmp_path, 2, "DVSLip")
    assert [dataset.classes[label] for label in dataset.test.labels] == ["allow"]
    assert archive.is_file()


def test_poker_dvs_says_that_tonic_lacks_it_and_reads_a_copy(tmp_path, tonic):
    with pytest.raises(InputError, match=r"pips_train\.tar\.gz is missing\. Tonic has no working address"):
        load_tonic(tmp_path, 2, "POKERDVS")
    for name in ("pips_train/cl", "pips_train/sp", "pips_test/sp"):
        (folder := tmp_path / "POKERDVS" / name).mkdir(parents=True)
        np.save(folder / "0.npy", np.array([[0, 34, 2, 1]]))
    assert load_tonic(tmp_path, 2, "POKERDVS").test.labels.tolist() == [3]


def test_n_tidigits_gives_its_single_digits(tmp_path, tonic):
    import h5py

    (tmp_path / "NTIDIGITS18").mkdir()
    with h5py.File(tmp_path / "NTIDIGITS18" / "n-tidigits.hdf5", "w") as file:
        for split, said in (("train", [*"o1234z", "12"]), ("test", ["z", "4o7", "3"])):
            file[f"{split}_labels"] = names = [f"man-ae-a-{digits}".encode() for digits in said]
            for name in map(bytes.decode, names):
                file[f"{split}_addresses/{name}"], file[f"{split}_timestamps/{name}"] = [63, 2], [0.0, 0.5]
    dataset = load_tonic(tmp_path, 2, "NTIDIGITS18")
    assert (len(dataset.train), [dataset.classes[label] for label in dataset.test.labels]) == (6, ["z", "3"])
    with pytest.raises(InputError, match="string of digits, which is no class"):
        load_tonic(tmp_path, 2, "NTIDIGITS18", {"single_digits": False})


def test_bins_of_a_fixed_duration_in_files_of_seconds_and_of_milliseconds(tmp_path, tonic):
    write_shd(tmp_path)
    for _ in ("binned", "cached"):
        whole, cut = (load_tonic(tmp_path, 5, "SHD", bin_ms=bin_ms) for bin_ms in (250, 100))
        assert whole.train.inputs.load()[0].nonzero().tolist() == [[0, 699], [1, 5], [3, 5]]
        assert (whole.test.lengths.tolist(), whole.note) == ([4, 4], "The recordings last 4 to 4 frames of 250 ms.")
        assert cut.train.inputs.load()[0].nonzero().tolist() == [[0, 699], [4, 5]]
        assert cut.test.lengths.tolist() == [5, 5]
        assert "4 of 4 are cut to timesteps=5, and lose their later events. timesteps=10 would" in cut.note
    assert load_tonic(tmp_path, 5, "SHD").train.lengths is None
    write_dvs_gesture(tmp_path)
    assert load_tonic(tmp_path, 5, "DVSGesture", bin_ms=4).test.lengths.tolist() == [3, 3, 3]
