import struct
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import snn
from snn.cli import main
from snn.data import from_samples
from snn.data.images import read_image, refuse_dim
from snn.data.sources.folder import load_folder
from snn.errors import InputError

RAMP = np.arange(256).reshape(16, 16)


def saved(path, pixels, dtype=np.uint16):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(dtype)).save(path)
    return Path(path)


@pytest.mark.parametrize(("suffix", "dtype"), [("png", np.uint16), ("tif", np.int32)])
@pytest.mark.parametrize("factor", [1, 16, 256])
def test_deep_images_keep_their_contrast_and_a_dark_one_stays_dark(tmp_path, suffix, dtype, factor):
    files = [saved(tmp_path / f"{n}.{suffix}", RAMP // n * factor, dtype) for n in (1, 5)]
    samples = list(zip(files, "ab", strict=True))
    assert from_samples(samples, samples).test.inputs.load()[:, 0].tolist() == [RAMP.tolist(), (RAMP // 5).tolist()]
    assert read_image(files[0], (1, 16, 16))[0].tolist() == RAMP.tolist()


def test_one_bright_image_may_not_cost_most_their_contrast(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(12):
        saved(f"scans/{'ab'[number % 2]}/{number}.png", (RAMP + number) * (200 if number == 7 else 8))
    with pytest.raises(InputError, match=r"16 grey levels or fewer.* 16-bit; \S+7\.png uses 16 bits"):
        snn.fit({"data": "folder", "data.root": "scans", "run_dir": "run"})
    for number in (1, 3, 5, 9, 11, 0):
        saved(f"scans/{'ab'[number % 2]}/{number}.png", (RAMP + number) * 200)
    refuse_dim(load_folder(Path("scans")))


def colour_png(path, pixels):
    """Pillow cannot write 16-bit colour."""
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in pixels)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


@pytest.mark.parametrize("factor", [1, 16])
def test_deep_colour_that_would_lose_its_contrast_is_refused(tmp_path, factor):
    assert read_image(colour_png(tmp_path / "a.png", RAMP * 256), (3, 16, 16))[1].tolist() == RAMP.tolist()
    with pytest.raises(InputError, match=r"a\.png has 16-bit colour.*save it with 8 bits"):
        read_image(colour_png(tmp_path / "a.png", RAMP * factor), (3, 16, 16))


def test_prediction_reads_at_the_depth_of_training(train, refusal):
    for number in range(12):
        saved(f"scans/{'ab'[number % 2]}/{number}.png", RAMP * (16 if number % 2 else 4))
    train("data=folder", "data.root=scans", "trainer.epochs=1")
    files = [
        saved("deep.png", RAMP // 4 * 16),
        saved("dark.png", RAMP // 4, np.uint8),
        saved("lit.png", RAMP, np.uint8),
    ]
    with mock.patch("snn.cli.predict._outputs", return_value=torch.zeros(2)) as score:
        main(["predict", "run", *map(str, files)])
    assert [call.args[1].values.max().item() for call in score.call_args_list] == [63, 63, 255]
    saved("bright.png", RAMP * 256)
    assert "uses 16 bits, but the model was trained on 12" in refusal(main, ["predict", "run", "bright.png"])
