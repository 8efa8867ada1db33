"""A run is not taken for that of another model, and a model is not given weights of another in silence."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import snn
from snn.config.objects import model_node, parts_of
from snn.config.resolve import resolve
from snn.config.schema import Request, Source
from snn.errors import InputError
from snn.fingerprint import code_checksum
from snn.runs.checkpoint import read_checkpoint
from snn.runs.saved import open_run


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.factor = scale


@pytest.mark.parametrize(
    "layer",
    [
        lambda value: snn.LIF(value),
        lambda value: snn.LIF(leak=1 / value, learn_leak=True),
        lambda value: snn.LIF(leak=torch.tensor([0.1, 1 / value])),
        lambda value: snn.PLIF(tau=value),
        Scaled,
    ],
)
def test_a_module_is_known_by_the_values_that_it_was_built_with_also_after_training(layer):
    trained = nn.Sequential(nn.Linear(2, 2), layer(2.0))
    for parameter in trained.parameters():
        parameter.data.add_(0.1)
    same, other = (model_node(nn.Sequential(nn.Linear(2, 2), layer(value))) for value in (2.0, 3.0))
    assert model_node(trained) == same != other


class Noting(nn.Module):
    def __init__(self, batch=32, gain=1.0):
        super().__init__()
        self.fc, self.batch, self.gain = nn.Linear(6, 3), batch, gain
        self.calls = 0
        self.sizes = []

    def begin(self, x):
        self.steps, self.batch = x.shape[:2]

    def forward(self, x):
        self.begin(x)
        self.calls += 1
        self.sizes.append(self.batch)
        self.gain = self.gain * 1
        return self.gain * self.fc(x)


def test_what_a_forward_pass_notes_is_no_setting(fit, caplog):
    net = Noting()
    run = fit(model=net, trainer__epochs=1)
    net(torch.zeros(1, 7, 6))
    assert fit(model=net, trainer__epochs=1).results == run.results
    for module in (net, Noting()):
        snn.load("run", model=module)
    assert "other layers" not in caplog.text + (run.folder / "train.log").read_text()
    with pytest.raises(InputError, match=r"differs in model\.architecture"):
        fit(model=Noting(gain=2.0), trainer__epochs=1)


def test_a_run_whose_checksum_covers_such_notes_goes_on(fit, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("snn.config.objects.architecture", lambda module: "21242a51")  # what 0.2.0 gives for Noting()
        fit(model=Noting(), trainer__epochs=1, scheduler="constant")
    snn.load("run", model=Noting())
    assert len(fit(model=Noting(), scheduler="constant").history) == 2
    assert "other layers" not in caplog.text


def test_a_familys_config_has_the_threshold_that_its_factory_gave():
    model = snn.models.mlp(3, (), hidden=[2], neuron=lambda **options: snn.LIF(0.3, **options))
    assert parts_of(model).config["neuron"]["threshold"] == 0.3


def test_a_function_is_known_by_the_settings_that_it_reads():
    settings = {"threshold": 1.0}
    build = lambda: snn.LIF(settings["threshold"])  # noqa: E731
    before = code_checksum(build)
    settings["threshold"] = 2.0
    assert code_checksum(build) != before


def test_loading_into_a_family_of_other_settings_warns(caplog):
    mlp = partial(snn.models.mlp, 3, (), hidden=[2], norm=None)
    snn.save(mlp(timesteps=8, neuron=partial(snn.LIF, threshold=0.5, reset="hard")), "a.pt", preprocess=(0, 1))
    snn.load("a.pt", model=mlp(timesteps=8, neuron=partial(snn.LIF, reset="hard")))
    assert not caplog.text
    snn.load("a.pt", model=mlp())
    assert "neuron.reset (hard there, soft here), timesteps (8 there, 4 here)" in caplog.text


def test_finetune_keeps_the_users_part_where_the_checkpoints_has_the_same_name():
    snn.save(snn.models.mlp(3, (), hidden=[2]), "a.pt", config={"task": "regression"}, preprocess=(0, 1))
    spec = read_checkpoint("a.pt").spec
    theirs = spec.replace(config=spec.config | {"loss": {"_target_": "strangers.Scaled"}})
    values = spec.config | {"finetune": "a.pt", "task": {"name": "classification"}, "loss": {"name": "cross_entropy"}}
    own = Request(
        values | {"loss": {"_target_": "mine.Scaled"}}, {"loss._target_": Source.GIVEN}, objects={"loss": nn.Identity}
    )
    assert resolve(own, pretrained=theirs).loss.name == "mine.Scaled"
    with pytest.raises(InputError, match=r"strangers\.Scaled would import"):
        resolve(Request(values), pretrained=theirs)


def test_numbers_reach_a_model_with_no_known_normalisation_as_they_are():
    x, y = np.arange(12.0).reshape(4, 3), np.arange(4) % 2
    np.savez("a.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    config = {"data": "arrays", "data.root": "a.npz"}
    snn.save(snn.models.mlp(3, (), 2, hidden=[2]), "a.pt", preprocess=(5, 2), config=config)
    torch.save(torch.load("a.pt") | {"unknown": ["preprocess"]}, "a.pt")  # as 0.2.0 could write it
    assert next(open_run("a.pt", {}, trust=False).test_batches().evaluate())[1].tolist() == x.tolist()


def test_finetune_takes_torchvisions_tensors_as_images_with_their_names():
    snn.save(snn.models.mlp(3, 4, 2, hidden=[2]), "a.pt", preprocess=(0.25, 0.5))
    photos = TensorDataset(torch.rand(12, 3, 7, 6), torch.arange(12) % 2)
    photos.classes = ["cat", "dog"]
    model = snn.fit({"finetune": "a.pt", "trainer.epochs": 1, "device": "cpu"}, data=(photos, photos)).model
    assert (model.input_shape, model.classes) == ((3, 4, 4), ("cat", "dog"))
    assert model.preprocess(torch.full((1, 3, 4, 4), 255, dtype=torch.uint8)).unique() == 1.5
