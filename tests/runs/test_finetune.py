"""``finetune=RUN``."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import snn
from snn.cli import main
from snn.data.images import read_image, with_image_shape
from snn.errors import InputError

PHOTOS = ("data=folder", "data.root=photos")
STILL = ("optimizer.lr=1e-12", "trainer.epochs=1", "precision=fp32", "device=cpu")


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    """A model for colour images of 6 x 5, and grey photos of other sizes in as many classes."""
    monkeypatch.chdir(tmp_path)
    neuron = lambda norm: snn.LIF(norm=norm, reset="hard", surrogate=snn.surrogate.ArcTan())  # noqa: E731
    model = snn.models.mlp(3, (6, 5), 2, timesteps=3, hidden=(7,), neuron=neuron, norm=snn.TdBN)
    model.neuron1.threshold.data.fill_(0.77)
    snn.save(model, "source.pt", preprocess=((0.1, 0.2, 0.3), 0.4), classes=["a", "b"])
    generator = np.random.default_rng(0)
    for index in range(12):
        Path("photos", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 255, (9 + index, 14), np.uint8)
        Image.fromarray(pixels).save(f"photos/{'ab'[index % 2]}/{index}.{'png' if index % 3 else 'jpg'}")
    return model


def edit(**nodes):
    contents = torch.load("source.pt")
    for group, keys in nodes.items():
        contents["config"][group] |= keys
    torch.save(contents, "source.pt")


def test_it_takes_the_network_the_images_and_the_weights_and_then_needs_no_source(source, refusal):
    command = ["train", "finetune=source.pt", *PHOTOS, *STILL, "run_dir=run"]
    main(command)
    model = snn.load("run")
    assert repr(model) == repr(source)
    assert (model.input_shape, model.timesteps) == ((3, 6, 5), 3)
    assert (model.preprocess.mean, model.preprocess.std) == ((0.1, 0.2, 0.3), (0.4,) * 3)
    torch.testing.assert_close(dict(model.named_parameters()), dict(source.named_parameters()))

    results = Path("run/results.json").read_text()
    Path("source.pt").unlink()
    Path("run/results.json").unlink()
    main(command)
    assert Path("run/results.json").read_text() == results
    assert "finetune=source.pt does not exist" in refusal(main, [*command[:-1], "run_dir=other"])


def test_other_names_start_the_readout_anew_and_given_values_win(source):
    shutil.move("photos/a", "photos/c")
    config = {"finetune": Path("source.pt"), "data": "folder", "data.root": "photos", "neuron.threshold": 0.5}
    model = snn.fit(config | {"optimizer.lr": 1e-12, "trainer.epochs": 1, "timesteps": 2}).model
    torch.testing.assert_close(model.fc1[0].weight, source.fc1[0].weight)
    assert not torch.allclose(model.fc2[0].weight, source.fc2[0].weight, atol=0.01)
    assert (model.neuron1.threshold.item(), model.neuron1.reset, model.timesteps) == (pytest.approx(0.5), "hard", 2)


def test_overrides_reach_options_that_only_the_run_names(configs):
    main(["train", "-m", "finetune=source.pt", "surrogate.alpha=3,4", "experiment=thresholds", *PHOTOS])
    assert [config.surrogate.options for config in configs] == [{"alpha": 3}, {"alpha": 4}]
    assert (configs[0].neuron.options["reset"], configs[0].model.options["width"]) == ("hard", 0.125)
    main(["train", "finetune=source.pt", "data=mnist", "neuron=plif", "model=mlp"])
    config = configs[-1]
    assert (config.neuron.name, config.model.options["hidden"], config.image_shape) == ("plif", [7], (3, 6, 5))


def test_a_dataset_is_resized_as_files_are():
    dataset = snn.data.DATASETS["fashion_sample"](Path())
    Image.fromarray(dataset.test.inputs[3, 0].numpy()).save("one.png")
    resized = with_image_shape(dataset, (3, 6, 5))
    assert torch.equal(resized.test.inputs[3:4].load()[0], read_image(Path("one.png"), (3, 6, 5)))
    with pytest.raises(InputError, match="takes 8-bit images"):
        with_image_shape(snn.data.from_arrays(*[torch.rand(4, 2), torch.arange(4)] * 2), (3, 6, 5))


def test_a_strangers_run_imports_and_resolves_nothing(configs, refusal, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("stranger_to_finetune.py").write_text("open('ran', 'w').close()\nfrom snn.surrogate import ArcTan\n")
    command = ["train", "finetune=source.pt", *PHOTOS]
    edit(surrogate={"_target_": "stranger_to_finetune.ArcTan"}, loss={"_target_": "stranger_to_finetune.Loss"})
    assert "--trust" in refusal(main, command)
    with pytest.raises(InputError, match="trust=True"):
        snn.fit({"finetune": "source.pt"})
    assert not Path("ran").exists()
    main([*command, "--trust"])
    assert Path("ran").exists()

    monkeypatch.setenv("RESET", "soft")
    edit(neuron={"reset": "${oc.env:RESET}"})
    assert "neuron.reset=${oc.env:RESET} is not an option" in refusal(main, [*command, "--trust"])


def test_a_regression_starts_from_the_predictions_that_it_gave():
    x, config = torch.randn(40, 3), {"trainer.epochs": 1, "precision": "fp32", "device": "cpu"}
    network = {"task": "regression", "model": "mlp", "model.hidden": [8], "norm": "none", "run_dir": "first"}
    first = snn.fit(config | network, data=((x, 50 + x[:, 0]),) * 2).model
    again = snn.fit(config | {"finetune": "first", "optimizer.lr": 0}, data=((2 * x, 60 + 3 * x[:, 0]),) * 2).model
    assert first(x).std() > 0
    torch.testing.assert_close(again(again.preprocess(x)), first(first.preprocess(x)))
