import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from snn.data import Augment, Batches
from snn.data.dataset import Stream
from snn.data.images import read_image
from snn.data.sources.folder import load_folder
from snn.errors import InputError

GREY = np.random.default_rng(0).integers(256, size=(6, 8), dtype=np.uint8)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def write(folder, classes=("ant", "bee", "cat"), each=5):
    """A pixel's value is 50 times its class's place in "abc...", plus its file's number."""
    for name in classes:
        for number in range(each):
            save(np.full((6, 8), 50 * (ord(name[0]) - 97) % 250 + number, np.uint8), folder / name / f"{number}.png")


def values(split):
    return split.inputs.load()[:, 0, 0, 0].tolist()


def test_a_messy_folder_gives_what_a_clean_one_does(tmp_path):
    image, even, exif = Image.fromarray(GREY), np.full((6, 8), 128, np.uint8), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    palette = Image.fromarray(255 - GREY)
    palette.putpalette([255 - value for value in range(256) for _ in range(3)])
    for split, name in (("Train", "a"), ("Train", "b"), ("TEST", "a")):
        clean, messy = tmp_path / "clean" / split.lower() / name, tmp_path / "messy" / split / name
        for number, pixels in enumerate([GREY] * 5 + [even] * 2):
            save(Image.fromarray(pixels).convert("RGB"), clean / f"{number}.png")
        save(image, messy / "0.PNG")
        save(palette, messy / "1.png")
        save(image.convert("RGBA"), messy / "2.png")
        save(GREY.astype(np.uint16) * 257, messy / "3.png")
        save(np.rot90(GREY), messy / "4.png", exif=exif)
        save(even, messy / "5.JPG")
        save(np.full((300, 170), 128, np.uint8), messy / "6.jpeg")
        for place in (messy, messy.parent, messy.parent.parent):
            for litter in (".DS_Store", "Thumbs.db", "._0.png", "__MACOSX/a/0.png", ".ipynb_checkpoints/0.png"):
                (place / litter).parent.mkdir(parents=True, exist_ok=True)
                (place / litter).write_bytes(b"litter")
    clean, messy = load_folder(tmp_path / "clean"), load_folder(tmp_path / "messy")
    assert (messy.classes, messy.input_shape, messy.preprocess) == (("a", "b"), (1, 6, 8), clean.preprocess)
    assert messy.train.inputs.load()[:, 0].tolist() == ([GREY.tolist()] * 5 + [even.tolist()] * 2) * 2
    assert messy.train.fingerprint() == clean.train.fingerprint()
    assert messy.test.fingerprint() == clean.test.fingerprint()
    assert "Left out" not in messy.note


def test_colour_keeps_its_channels_and_what_is_transparent_is_white(tmp_path):
    save(np.array([[[10, 20, 30, 255], [1, 2, 3, 0]]], np.uint8), tmp_path / "a.png")
    assert read_image(tmp_path / "a.png", (3, 1, 2))[:, 0].T.tolist() == [[10, 20, 30], [255, 255, 255]]


def test_large_colour_images_are_scaled_down_unless_a_size_is_given(tmp_path):
    for name in ("a/0", "a/1", "b/0", "b/1"):
        save(Image.new("RGB", (200, 100), "red"), tmp_path / f"{name}.png")
    assert load_folder(tmp_path).input_shape == (3, 64, 64)
    assert load_folder(tmp_path, image_size=(5, 7), channels=1).test.inputs.load().shape == (2, 1, 5, 7)


def test_labels_keep_their_meaning_when_the_test_split_lacks_a_class(tmp_path):
    write(tmp_path / "train")
    write(tmp_path / "test", ("ant", "cat"), each=1)
    dataset = load_folder(tmp_path)
    assert [dataset.classes[label] for label in dataset.test.labels] == ["ant", "cat"]
    assert values(dataset.test) == [0, 100]


def test_a_class_that_training_lacks_is_named(tmp_path):
    write(tmp_path / "train")
    write(tmp_path / "test", ("ant", "dog"))
    with pytest.raises(InputError, match="class 'dog', which the training split lacks"):
        load_folder(tmp_path)


@pytest.mark.parametrize("below", ["", "train"])
def test_without_a_test_folder_a_part_of_each_class_is_held_out(tmp_path, below):
    write(tmp_path / below)
    (tmp_path / below / "ant" / "notes.txt").touch()
    dataset = load_folder(tmp_path, test_fraction=0.4)
    assert dataset.test.labels.tolist() == [value // 50 for value in values(dataset.test)] == [0, 0, 1, 1, 2, 2]
    assert sorted(values(dataset.train) + values(dataset.test)) == [50 * a + b for a in range(3) for b in range(5)]
    assert dataset.test_fraction == 0.4
    assert "notes.txt" in dataset.note


def test_a_class_may_be_called_train(tmp_path):
    write(tmp_path, ("bus", "train"))
    assert load_folder(tmp_path).classes == ("bus", "train")


def test_a_streamed_folder_gives_the_same_batches_and_knows_its_data(tmp_path, monkeypatch):
    def epoch():
        dataset = load_folder(tmp_path / "a")
        batches = Batches(dataset.train, dataset.preprocess, batch_size=4, device="cpu")
        return dataset.train, [*batches.train(0, 0, Augment(1, mixup=1.0, num_classes=3)), *batches.evaluate()]

    write(tmp_path / "a")
    _, expected = epoch()
    monkeypatch.setattr("snn.data.dataset.MEMORY_BYTES", 0)
    split, batches = epoch()
    assert isinstance(split.inputs.cached, Stream)
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)

    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert load_folder(tmp_path / "b").train.fingerprint() == split.fingerprint()
    save(GREY, tmp_path / "b" / "bee" / "0.png")
    assert load_folder(tmp_path / "b").train.fingerprint() != split.fingerprint()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    save(GREY, tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    (tmp_path / "a.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"a\.png has more than 150,000,000 pixels"):
        read_image(tmp_path / "a.png", (1, 6, 8))


@pytest.mark.parametrize("damage", [lambda content: content[:60], lambda _: b"<html>", lambda _: b""])
def test_a_damaged_image_is_named(tmp_path, damage):
    write(tmp_path)
    save(GREY, file := tmp_path / "bee" / "3.png")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=r"bee.3\.png"):
        load_folder(tmp_path)


def test_images_outside_class_folders_are_refused_with_the_layout(tmp_path):
    save(GREY, tmp_path / "0.png")
    with pytest.raises(InputError, match="Give each class a folder"):
        load_folder(tmp_path)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainingSet", "TestSet"),
        ("trainset", "testset"),
        ("traindata", "valdata"),
        ("train2017", "val2017"),
        ("train_images", "test-set"),
    ],
)
def test_splits_under_longer_names_are_no_classes(tmp_path, train, test):
    write(tmp_path / train, each=2)
    write(tmp_path / test, ("bee",), each=1)
    save(GREY, tmp_path / "seg_pred" / "seg_pred" / "0.png")
    dataset = load_folder(tmp_path)
    assert (dataset.classes, dataset.test.labels.tolist()) == (("ant", "bee", "cat"), [1])
    assert (values(dataset.train), values(dataset.test)) == ([0, 1, 50, 51, 100, 101], [50])


def test_classes_may_have_a_splits_word_but_unclear_splits_are_refused(tmp_path):
    write(tmp_path / "a", ("bullet_train", "test_tube"), each=2)
    assert load_folder(tmp_path / "a").classes == ("bullet_train", "test_tube")
    write(tmp_path / "b", ("train_images", "test_images"), each=2)
    with pytest.raises(InputError, match="train_images has no class folders"):
        load_folder(tmp_path / "b")
    write(tmp_path / "c", ("train_1/ant", "train_2/ant", "test_1/ant"), each=2)
    with pytest.raises(InputError, match=r"several training folders \(train_1, train_2\)"):
        load_folder(tmp_path / "c")


@pytest.mark.parametrize("other", ["unknown", "test_tube", "prediction"])
def test_a_train_of_images_is_a_class_whatever_the_others_are_called(tmp_path, other):
    write(tmp_path, ("bus", "train", other))
    assert set(load_folder(tmp_path).classes) == {"bus", "train", other}


@pytest.mark.parametrize("other", ["seg_eval", "seg_dev", "seg_holdout"])
def test_a_split_that_may_not_be_for_testing_is_left_out_and_is_no_class(tmp_path, other):
    for name in ("seg_train", other):
        write(tmp_path / name)
    dataset = load_folder(tmp_path)
    assert dataset.classes == ("ant", "bee", "cat")
    assert f"15 file(s), such as {tmp_path / other}" in dataset.note


def test_tiny_imagenets_layout(tmp_path):
    write(tmp_path / "train", ("ant/images", "bee/images"), each=2)
    for split in ("val", "test"):
        write(tmp_path / split, ("images",), each=3)
    table = tmp_path / "val" / "val_annotations.txt"
    table.write_text("2.png\tant\t0\t0\t5\t5\n0.png\tbee\t0\t0\t5\t5\n")
    with pytest.raises(InputError, match=r"val_annotations\.txt gives no class for .*1\.png"):
        load_folder(tmp_path)
    table.write_text(table.read_text() + '"1.png"\t"bee"\t0\t0\t5\t5\n')  # as a spreadsheet may save it
    dataset = load_folder(tmp_path)
    assert (dataset.classes, len(dataset.train)) == (("ant", "bee"), 4)
    assert (values(dataset.test), dataset.test.labels.tolist()) == ([150, 151, 152], [1, 1, 0])


def test_a_test_folder_without_labels_is_passed_over(tmp_path):
    write(tmp_path / "train", each=2)
    save(GREY, tmp_path / "test" / "0.png")
    assert load_folder(tmp_path).test_fraction == 0.2
    write(tmp_path / "val", each=1)
    dataset = load_folder(tmp_path)
    assert (len(dataset.train), values(dataset.test)) == (6, [0, 50, 100])
    assert f"1 file(s), such as {tmp_path / 'test' / '0.png'}" in dataset.note
