"""The files in ``checkpoints`` are what their recipes train, and keep giving the same answers."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import snn
from snn.cli import main
from snn.config.schema import flatten

WEIGHTS = Path(__file__).parents[1] / "checkpoints" / "cifar10.pt"
T4 = WEIGHTS.with_stem("cifar10_t4")
LOGITS = {
    WEIGHTS: [0.7902, -2.35214, -0.61929, -1.44128, -1.47456, -2.04167, -2.03307, -2.25916, -1.25825, -2.21415],
    T4: [1.15891, -3.07857, -0.71099, -2.28124, -2.4216, -2.66262, -3.01126, -3.10277, -2.1667, -2.75453],
}
"""Of ``pixels``, recorded when the weights were made. In float64, so that no processor's rounding flips a spike."""


@pytest.fixture
def pixels():
    """A dark bar on a sky that pales downwards."""
    image = torch.tensor([90, 140, 190]).view(3, 1, 1) + 2 * torch.arange(32).view(32, 1).expand(32, 32)
    image[:, 14:18, 4:28] = 40
    return image.to(torch.uint8)


def test_the_file_is_small_and_comes_from_the_recipe(configs):
    assert WEIGHTS.stat().st_size < 8e6
    saved = dict(flatten(torch.load(WEIGHTS, weights_only=True)["config"]))
    main(["train", "experiment=cifar10", f"run_dir={saved['run_dir']}"])
    recipe = dict(flatten(configs[0].values))
    # These now follow the data: the same 5%, and statistics that are recalibrated. A CPU has no graphs.
    assert {key: recipe[key] for key in saved} == saved | {
        "data.val_fraction": None,
        "trainer.calibration_batches": None,
        "cuda_graphs": "auto",
    }


def test_the_best_file_is_small_and_comes_from_its_recipe(configs):
    assert T4.stat().st_size < 8e6
    saved = torch.load(T4, weights_only=True)["config"]
    main(["train", "experiment=cifar10_t4", f"run_dir={saved['run_dir']}"])
    recipe, saved = dict(flatten(configs[0].values)), dict(flatten(saved))
    assert {key: recipe[key] for key in saved} == saved | {"cuda_graphs": "auto"}


@pytest.mark.parametrize("path", LOGITS, ids=lambda path: path.stem)
def test_the_logits_stay_the_same(pixels, path):
    model = snn.load(path).double()
    model.use_reference()
    logits = model(model.preprocess(pixels[None]).double())
    assert logits[0].tolist() == pytest.approx(LOGITS[path], abs=1e-4)


def test_predicting_and_exporting_need_no_data_and_no_run_folder(pixels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save("sky.png")
    main(["predict", str(WEIGHTS), "sky.png", "--device", "cpu", "--json", "answers.json"])
    probabilities = json.loads(Path("answers.json").read_text())[0]["probabilities"]
    assert max(probabilities, key=probabilities.get) == "airplane"

    main(["export", str(WEIGHTS), "--format", "pt2", "--output", "model.pt2"])
    logits = torch.export.load("model.pt2").module()(snn.load(WEIGHTS).preprocess(pixels[None]))
    assert list(probabilities)[logits.argmax()] == "airplane"
