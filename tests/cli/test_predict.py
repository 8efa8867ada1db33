import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import snn
from snn.cli import main


@pytest.fixture
def pixels(tmp_path):
    images = torch.randint(256, (2, 1, 28, 28), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    Image.fromarray(images[0, 0].numpy()).save(tmp_path / "grey.png")
    Image.fromarray(images[1, 0].numpy()).convert("RGB").save(tmp_path / "a=b {c}.png")
    return images


def predict(*arguments):
    main(["predict", "run", *arguments, "--json", "out/predictions.json"])
    return json.loads(Path("out/predictions.json").read_text())


def test_probabilities_are_the_loaded_models_own(train, pixels, capsys):
    train("backend=reference", "trainer.epochs=1")
    model = snn.load("run")
    expected = model((pixels / 255 - 0.2860) / 0.3530).softmax(1)
    assert not torch.allclose(expected[0], expected[1])

    capsys.readouterr()
    predictions = predict("grey.png", "--top", "1", "a=b {c}.png")
    lines = capsys.readouterr().out.splitlines()
    for name, prediction, row, line in zip(("grey.png", "a=b {c}.png"), predictions, expected, lines, strict=True):
        assert [prediction["probabilities"][label] for label in model.classes] == pytest.approx(row.tolist(), abs=1e-5)
        assert line == f"{name}: {model.classes[row.argmax()]} {row.max():.1%}"


def test_a_random_encoder_gives_an_image_the_same_answer_in_any_company(train, pixels):
    train("backend=reference", "encoder=poisson", "trainer.epochs=1")
    (alone,) = predict("grey.png")
    other, together = predict("a=b {c}.png", "grey.png")
    assert alone == together
    assert other["probabilities"] != alone["probabilities"]


def test_mistakes(train, pixels, refusal):
    train("backend=reference", "trainer.epochs=1")
    assert "missing.png" in refusal(main, ["predict", "run", "grey.png", "missing.png"])
    assert "config.yaml is not a" in refusal(main, ["predict", "run", "run/config.yaml"])
    assert "--top=0" in refusal(main, ["predict", "run", "grey.png", "--top", "0"])
    assert "give a run folder" in refusal(main, ["predict", "nowhere", "grey.png"])

    contents = torch.load("run/best.pt", weights_only=True)
    contents["preprocess"]["pixels"] = False
    torch.save(contents, "events.pt")
    assert "not 8-bit images" in refusal(main, ["predict", "events.pt", "grey.png"])
