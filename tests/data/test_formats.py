import numpy as np
import pytest
from PIL import Image

from snn.data.sources.audio import LogMel, load_audio
from snn.data.sources.folder import load_folder
from snn.errors import InputError
from snn.runs import migrate
from tests.data.sources.test_folder import save, values, write


def counts(dataset):
    labels = [label for split in dataset.splits for label in split.labels.tolist()]
    return {name: labels.count(number) for number, name in enumerate(dataset.classes)}


def test_a_class_of_avif_files_is_read(tmp_path):
    write(tmp_path, ("ant",))
    for number in range(5):
        save(np.full((6, 8), 200 + 10 * number, np.uint8), tmp_path / "bee" / f"{number}.avif")
    dataset = load_folder(tmp_path)
    assert sorted(values(dataset.train) + values(dataset.test))[5:] == pytest.approx(range(200, 250, 10), abs=2)


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ant/photo.HEIC", b""),
        ("dog/a.jxl", b""),
        ("ant/a.jpg_large", b"\xff\xd8\xff"),
        ("dog/IM1", bytes(128) + b"DICM"),
    ],
)
def test_an_image_that_cannot_be_read_is_not_skipped(tmp_path, split, name, content):
    for folder in ("train", "test"):
        write(tmp_path / folder, each=1)
    (file := tmp_path / split / name).parent.mkdir(exist_ok=True)
    file.write_bytes(content)
    with pytest.raises(InputError, match=f"{file.name} would be missing from its class"):
        load_folder(tmp_path)


def test_an_original_gives_way_to_its_converted_copy_and_a_folder_without_images_is_named(tmp_path):
    write(tmp_path)
    (tmp_path / "ant" / "0.png").rename(tmp_path / "ant" / "0.heic.png")
    (tmp_path / "labels").mkdir()
    for name in ("ant/0.heic", "ant/1.heic", "ant/2.avif", "labels/all.json"):
        (tmp_path / name).touch()
    dataset = load_folder(tmp_path)
    assert counts(dataset) == {"ant": 5, "bee": 5, "cat": 5}
    assert "are no classes: labels." in dataset.note


def test_a_class_of_m4a_files_is_read(tmp_path):
    from tests.data.sources.test_audio import write
    from tests.data.test_decoding import encoded, tone

    write(tmp_path, 3)
    (tmp_path / "memo").mkdir()
    for name, hertz in (("memo/a", 400), ("memo/b", 500), ("memo/c", 600), ("low/0", 300)):
        (tmp_path / f"{name}.m4a").write_bytes(encoded(tone(hertz, seconds=0.1), "ipod", "aac"))
    assert counts(load_audio(tmp_path, None)) == {"high": 3, "low": 3, "memo": 3}
    (tmp_path / "low" / "call.gsm").touch()
    with pytest.raises(InputError, match=r"call\.gsm would be missing"):
        load_audio(tmp_path, None)


def test_sounds_are_whole_unless_one_is_far_longer_than_the_others(tmp_path):
    from tests.data.sources.test_audio import soundfile, write

    write(tmp_path, 3)
    soundfile.write(tmp_path / "low" / "long.wav", np.zeros(48000), 8000)
    with pytest.raises(InputError, match=r"long\.wav has 600 frames.*median of 6.*data\.truncate=true"):
        load_audio(tmp_path, None)
    for file in tmp_path.glob("*/[01].wav"):
        soundfile.write(file, np.random.default_rng(len(str(file))).uniform(-1, 1, 8000), 8000)
    assert max(length for split in load_audio(tmp_path, None).splits for length in split.lengths) == 600


def test_a_long_sounds_frames_are_those_of_its_parts():
    log_mel, wave = LogMel(8000, 4, 8, 1), np.random.default_rng(0).uniform(-1, 1, 8 * 5000)
    np.testing.assert_allclose(log_mel.frames(wave)[4000:], log_mel.frames(wave[8 * 4000 :]), rtol=1e-6)


def test_the_folder_of_a_released_run_is_read_as_it_was(tmp_path):
    for number in range(4):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("L", (2, 2), number).save(folder / f"{number}.png")
    (tmp_path / "a" / "photo.heic").touch()
    options = migrate.config({"data": {"name": "folder"}})["data"]
    assert sum(map(len, load_folder(tmp_path, strict=options["strict"]).splits)) == 4
