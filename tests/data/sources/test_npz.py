import dataclasses
import io
import re
import zipfile

import numpy as np
import pytest
import torch

from snn.data import Batches
from snn.data.dataset import Preprocess
from snn.data.sources.array_files import load_arrays
from snn.errors import InputError

X = np.random.default_rng(0).integers(256, size=(6, 3, 5, 7), dtype=np.uint8)
Y = np.array([0, 1, 2, 0, 1, 2])


def load(folder, x=X, y=Y, timesteps=3, arrays=(), **options):
    np.savez_compressed(
        folder / "a.npz", **{"x_train": x, "y_train": y, "x_test": x[:2], "y_test": y[:2], **dict(arrays)}
    )
    return load_arrays(folder / "a.npz", timesteps, **options)


def first_batch(dataset):
    saved = Preprocess(**dataclasses.asdict(dataset.preprocess))
    return next(Batches(dataset.train, saved, batch_size=6, device="cpu").evaluate())[1]


@pytest.mark.parametrize("x", [X, X.transpose(0, 2, 3, 1), X.astype(">i4"), X / 255, np.asfortranarray(X - 300.0)])
def test_images_in_any_order_and_type_are_standardised_alike(tmp_path, x):
    expected = (X - X.mean((0, 2, 3), keepdims=True)) / X.std((0, 2, 3), keepdims=True)
    torch.testing.assert_close(first_batch(load(tmp_path, x)), torch.from_numpy(expected).float())


def test_sequences_come_time_first_and_spikes_stay_spikes(tmp_path):
    vectors = load(tmp_path, X[:, :, 0] > 127, layout="NTF")
    assert vectors.input_shape == (7,)
    assert first_batch(vectors).tolist() == (X[:, :, 0] > 127).transpose(1, 0, 2).tolist()
    frames = load(tmp_path, (X > 127)[..., None])
    assert first_batch(frames).tolist() == (X > 127).transpose(1, 0, 2, 3)[:, :, None].tolist()


def test_each_feature_is_standardised_and_a_constant_one_is_zero(tmp_path):
    batch = first_batch(load(tmp_path, np.stack([Y * 1e3, Y * -1e-3, np.full(6, 0.1)], 1)))
    torch.testing.assert_close(batch, torch.tensor((Y[:, None] - 1) * [1, -1, 0] * 1.5**0.5).float())


@pytest.mark.parametrize(
    ("x", "choices"), [(X[:, :, :, :3], "NCHW.*NHWC"), (X[:, 0], "NHW.*NTF"), (X[:, 0, :, :5] / 255, "NHW.*NTF")]
)
def test_a_shape_that_could_be_either_says_how_to_choose(tmp_path, x, choices):
    with pytest.raises(InputError, match=rf"data\.layout={choices}"):
        load(tmp_path, x)
    assert load(tmp_path, x, layout=choices.partition(".")[0]).input_shape[1:] == x.shape[-2:]


def test_squares_of_bytes_are_grey_images(tmp_path):
    assert load(tmp_path, X[:, 0, :, :5]).input_shape == (1, 5, 5)


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (Y[:, None], "012"),
        (np.eye(3)[Y], "012"),
        (Y + 1.0, "123"),
        (np.array(list("abc"))[Y], "abc"),
        (np.array(list("abc"), "S")[Y], "abc"),
    ],
)
def test_labels_as_people_write_them(tmp_path, y, classes):
    dataset = load(tmp_path, y=y, arrays={"y_test": y[1:3]})
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == (Y.tolist(), [1, 2])
    assert dataset.classes == tuple(classes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": X[:, :, 0], "layout": "NTF", "timesteps": 4}, "give timesteps=3"),
        ({"layout": "NTF"}, "does not fit"),
        ({"y": Y[:5]}, "6 samples but y_train has 5"),
        ({"y": Y.astype(object)}, "pickled"),
        ({"x": np.where(X > 250, np.nan, X)}, "NaN"),
        ({"arrays": {"x_test": X[:2] / 255}}, "one shape and one type"),
        ({"max_gib": 1e-7}, r"data\.max_gib"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, options, message):
    with pytest.raises(InputError, match=rf"a\.npz.*{message}"):
        load(tmp_path, **options)


@pytest.mark.parametrize(("y_train", "y_test", "message"), [(Y / 2, Y, "not classes"), (Y, Y + 7, "class 7")])
def test_labels_that_are_no_classes_are_for_the_task_to_refuse(train, refusal, y_train, y_test, message):
    np.savez("a.npz", x_train=X, y_train=y_train, x_test=X, y_test=y_test)
    assert re.search(rf"a\.npz.*{message}", refusal(train, "data=arrays", "data.root=a.npz"))


def test_files_that_are_incomplete_or_claim_a_vast_shape(tmp_path):
    file, header = tmp_path / "a.npz", io.BytesIO()
    np.savez(file, x_train=X, y_train=Y, x_test=X)
    with pytest.raises(InputError, match="lacks y_test"):
        load_arrays(file, 4)
    np.lib.format.write_array_header_1_0(header, {"descr": "<i8", "fortran_order": False, "shape": (10**13,)})
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("y_test.npy", header.getvalue())
    with pytest.raises(InputError, match=r"a\.npz: y_test is damaged, too large"):
        load_arrays(file, 4)
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(InputError, match=r"a\.npz is cut short"):
        load_arrays(file, 4)


@pytest.mark.parametrize("each_step", [False, True])
def test_padded_sequences_come_with_their_lengths(tmp_path, each_step):
    lengths = np.array([3, 1, 2, 3, 2, 1])
    valid = np.arange(3) < lengths[:, None]
    x, y = np.where(valid[..., None], X[:, :, 0], np.nan), np.tile(Y[:, None], 3) if each_step else Y
    arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y, "lengths_train": lengths}
    np.savez(tmp_path / "a.npz", **arrays, lengths_test=lengths)
    test = load_arrays(tmp_path / "a.npz", 4).test
    assert (test.lengths.tolist(), test.inputs.tolist()) == (lengths.tolist(), np.nan_to_num(x).tolist())
    np.testing.assert_array_equal(test.y, np.where(valid, y, np.nan)[..., None] if each_step else Y)
    for more, message in (({}, "lacks lengths_test"), ({"lengths_test": lengths + 1}, "from 1 to T")):
        np.savez(tmp_path / "a.npz", **arrays, **more)
        with pytest.raises(InputError, match=message):
            load_arrays(tmp_path / "a.npz", 4)
