"""Release 0.1 read EMNIST as it is stored, and every deep image as 16-bit. Its runs go on as they began."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import snn
from snn.cli import main
from snn.outputs import RECORD
from tests.data.sources.test_torchvision import write_emnist_letters
from tests.data.test_depth import saved

IMAGES = np.random.default_rng(0).integers(256, size=(40, 28, 28), dtype=np.uint8)


def emnist():
    write_emnist_letters(Path("data"), IMAGES, np.arange(40, dtype=np.uint8) % 26 + 1)
    arguments = ["data=torchvision", "data.dataset=EMNIST", "+data.options.split=letters"]
    return arguments, ("snn.data.sources.libraries._upright", lambda stored: stored), (27, 26)


def twelve_bits():
    for number, image in enumerate(IMAGES):
        saved(f"data/{number % 2}/{number}.png", image.astype(np.uint16) * 16)
    return ["data=folder"], ("snn.data.images.DEPTHS", (16,)), (2, 2)


@pytest.mark.parametrize("write", [emnist, twelve_bits])
def test_a_run_of_the_release_resumes_and_scores_on_its_own_reading(write, train, monkeypatch, before_step):
    arguments, reading, classes = write()
    arguments += ["trainer.checkpoint_minutes=0", "data.batch_size=12", "trainer.epochs=2"]

    def stop(step):
        raise InterruptedError

    with monkeypatch.context() as release:
        release.setattr(*reading)
        release.setattr("snn.config.follow.refuse_dim", lambda dataset: None)
        expected = train(*arguments, run_dir="whole")["test_loss"]
        before_step(3, stop)
        with pytest.raises((InterruptedError, SystemExit)):
            train(*arguments)
    for path in Path().glob("*/*.pt"):
        contents = torch.load(path)
        contents["preprocess"] = {key: contents["preprocess"][key] for key in ("mean", "std", "pixels", "axes")}
        torch.save(contents | {"format": 1}, path)
        path.with_name(RECORD).unlink(missing_ok=True)  # The release kept none.

    assert train(*arguments)["test_loss"] == expected
    assert "Resuming" in Path("run/train.log").read_text()
    for run in ("whole", "run"):
        main(["eval", run, "--json", f"{run}.json"])
        assert json.loads(Path(f"{run}.json").read_text())["test_loss"] == expected
    assert train(*arguments, run_dir="new")["test_loss"] != expected
    assert (len(snn.load("run").classes), len(snn.load("new").classes)) == classes
