import hashlib
import pickle
import shutil
import struct
import tarfile
from dataclasses import replace

import numpy as np
import pytest

from snn.data import DATASETS, read_from
from snn.data.download import RemoteFile
from snn.data.sources.cifar import CIFAR10, check_lengths, read_pickle
from snn.errors import InputError

BATCHES = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]
LAYOUTS = {  # the archive's stem: dataset, folder, files
    "cifar-10-binary": ("cifar10", "cifar-10-batches-bin", [f"{name}.bin" for name in BATCHES]),
    "cifar-10-python": ("cifar10", "cifar-10-batches-py", BATCHES),
    "cifar-100-binary": ("cifar100", "cifar-100-binary", ["train.bin", "test.bin"]),
    "cifar-100-python": ("cifar100", "cifar-100-python", ["train", "test"]),
}
PIXELS = np.random.default_rng(0).integers(256, size=(18, 3072), dtype=np.uint8)


def python2_pickle(pixels, labels, label_key):
    """A batch as Python 2 and an old NumPy wrote it: Python 3 cannot emit its 8-bit strings."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    def numbers(*values):
        return b"".join(b"J" + struct.pack("<i", value) for value in values)

    empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN" + numbers(-1, -1, 0) + b"tb"
    array = empty + b"(K\x01" + numbers(*pixels.shape) + b"\x86" + dtype + b"\x89" + text(pixels.tobytes()) + b"tb"
    return b"\x80\x02}(" + text(b"data") + array + text(label_key.encode()) + b"](" + numbers(*labels) + b"eu."


def write(root, layout):
    """Write three images a file, and return the folder and all labels."""
    name, folder, files = LAYOUTS[layout]
    folder = root / folder
    folder.mkdir(parents=True)
    labels = [(17 * index + 3) % (10 if name == "cifar10" else 100) for index in range(3 * len(files))]
    for number, file in enumerate(files):
        pixels, part = PIXELS[3 * number : 3 * number + 3], labels[3 * number : 3 * number + 3]
        if "binary" in layout:
            coarse = b"" if name == "cifar10" else b"\x13"
            content = b"".join(coarse + bytes([label]) + row.tobytes() for label, row in zip(part, pixels, strict=True))
        else:
            content = python2_pickle(pixels, part, "labels" if name == "cifar10" else "fine_labels")
        (folder / file).write_bytes(content)
    return folder, labels


def pack(folder, layout):
    archive = folder.parent / f"{layout}.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    shutil.rmtree(folder)
    return archive


@pytest.mark.parametrize("place", ["parent", "own folder", "archive"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_loads_from_every_root_with_no_write_or_download(
    tmp_path, monkeypatch, refused_hosts, layout, place
):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    folder, labels = write(tmp_path / "mes données", layout)
    if place == "archive":
        pack(folder, layout)
    before = set(tmp_path.rglob("*"))  # permissions do not bind the superuser, so look for writes instead
    dataset = read_from("~/mes données/" + (folder.name if place == "own folder" else ""), DATASETS[LAYOUTS[layout][0]])

    assert dataset.train.labels.tolist() == labels[:-3]
    assert dataset.test.labels.tolist() == labels[-3:]
    assert dataset.train.inputs.numpy().tobytes() == PIXELS[: len(labels) - 3].tobytes()
    assert dataset.test.inputs[0, 2, 5, 7] == PIXELS[len(labels) - 3, 2 * 1024 + 5 * 32 + 7]
    assert dataset.input_shape == (3, 32, 32)
    assert len(set(dataset.classes)) == (100 if "100" in layout else 10)
    assert set(tmp_path.rglob("*")) == before
    assert refused_hosts == []


def test_a_missing_set_is_downloaded_once(tmp_path, server):
    folder, labels = write(tmp_path / "publisher", "cifar-10-python")
    archive = pack(folder, "cifar-10-python")
    server.files[archive.name] = archive.read_bytes()
    remote = RemoteFile(f"{server.url}/{archive.name}", hashlib.md5(archive.read_bytes()).hexdigest())
    for _ in range(2):
        assert replace(CIFAR10, remote=remote).load(tmp_path / "new").test.labels.tolist() == labels[-3:]
    assert server.requests == [archive.name]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-5], "cut short"),
        (lambda content: b"", "cut short|no samples|lacks"),
        (lambda content: b"\n<!DOCTYPE html><title>404</title>".ljust(len(content)), "web page"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, layout, packed, damage, cause):
    name, _, files = LAYOUTS[layout]
    folder, _ = write(tmp_path, layout)
    path = pack(folder, layout) if packed else folder / files[-1]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=cause) as error:
        read_from(tmp_path, DATASETS[name])
    assert str(error.value).startswith(f"{path} ")


def test_a_cut_between_records_is_seen_from_the_other_batches(tmp_path):
    path = write(tmp_path, "cifar-10-binary")[0] / "data_batch_1.bin"
    path.write_bytes(path.read_bytes()[: 2 * 3073])
    with pytest.raises(InputError, match=r"data_batch_1\.bin is cut short: it has 2 images"):
        read_from(tmp_path, DATASETS["cifar10"])


@pytest.mark.parametrize(
    ("counts", "culprit"), [([10_000] * 5 + [9_999], 5), ([50_000, 4_000], 1), ([49_000, 10_000], 0)]
)
def test_a_cut_between_records_is_seen_when_all_other_files_have_the_published_size(counts, culprit):
    with pytest.raises(InputError, match=f"^file{culprit} is cut short"):
        check_lengths({f"file{number}": count for number, count in enumerate(counts)})


def test_half_an_extraction_is_named_unless_its_archive_is_there(tmp_path, refused_hosts):
    archive = pack(write(tmp_path, "cifar-10-python")[0], "cifar-10-python")
    (write(tmp_path, "cifar-10-python")[0] / "data_batch_4").unlink()
    assert len(read_from(tmp_path, DATASETS["cifar10"]).train) == 15
    archive.unlink()
    with pytest.raises(InputError, match="cifar-10-batches-py lacks data_batch_4"):
        read_from(tmp_path, DATASETS["cifar10"])
    assert refused_hosts == []


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ({"data": PIXELS[:2], "labels": [0, 10]}, "has the label 10"),
        ({"data": PIXELS[:2], "labels": [0, -1]}, "has the label -1"),
        ({"data": PIXELS[:2], "labels": [0]}, "has 1 labels for 2 images"),
        ({"data": PIXELS[:2], "labels": [0.5, 1]}, "whole numbers"),
        ({"data": PIXELS[:2] / 255, "labels": [0, 1]}, "float64"),
        ({"data": PIXELS[:2].astype(object), "labels": [0, 1]}, "not a CIFAR batch"),
        ({"data": PIXELS[:2]}, "labels"),
        ([1, 2], "not a CIFAR batch"),
    ],
)
def test_a_pickle_with_wrong_contents_is_named(tmp_path, batch, cause):
    (write(tmp_path, "cifar-10-python")[0] / "data_batch_2").write_bytes(pickle.dumps(batch))
    with pytest.raises(InputError, match=f"data_batch_2 .*{cause}"):
        read_from(tmp_path, DATASETS["cifar10"])


@pytest.mark.filterwarnings("ignore:dtype")  # NumPy 2.4 dislikes how its ancestors pickled a dtype
def test_the_python2_pickles_of_these_tests_are_what_numpy_reads():
    batch = pickle.loads(python2_pickle(PIXELS[:2], [4, 9], "labels"), encoding="latin1")
    assert np.array_equal(batch["data"], PIXELS[:2])
    assert batch["labels"] == [4, 9]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("labels", [[4, 9], np.array([4, 9], ">i4"), list(np.array([4, 9]))])
def test_batches_saved_again_by_python3_load(protocol, order, labels):
    batch = {b"data": np.array(PIXELS[:2], order=order), b"labels": labels, b"filenames": [b"a.png", b"b.png"]}
    pixels, read = read_pickle("batch", pickle.dumps(batch, protocol), "labels")
    assert np.array_equal(pixels, PIXELS[:2])
    assert read.tolist() == [4, 9]


def test_a_pickle_cannot_call_a_function(tmp_path):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "called"), "w")

    with pytest.raises(InputError, match=r"asks for _?io\.open"):
        read_pickle("batch", pickle.dumps({"data": Call()}), "labels")
    assert not (tmp_path / "called").exists()


def test_an_archive_with_a_wrong_checksum_is_named(tmp_path):
    archive = pack(write(tmp_path, "cifar-10-binary")[0], "cifar-10-binary")
    content = bytearray(archive.read_bytes())
    content[-8] ^= 1  # gzip's CRC, which lies beyond the last byte that tarfile reads
    archive.write_bytes(content)
    with pytest.raises(InputError, match=r"binary\.tar\.gz is cut short or corrupt \(CRC"):
        read_from(tmp_path, DATASETS["cifar10"])
