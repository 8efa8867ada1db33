"""``snn.save`` of a model from one's own loop."""

import copy
import json
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import snn
from snn.cli import main
from snn.errors import InputError
from snn.registry import PARTS

mlp = partial(snn.models.mlp, 5, (), 3, timesteps=3, hidden=(4, 6))


def assert_round_trip(model, **parts):
    model.use_reference()
    x = 3 * torch.randn(model.timesteps, 4, *model.input_shape)
    with torch.no_grad():
        model(x)  # The norms' statistics move.
        for parameter in model.parameters():
            parameter.mul_(1 + 0.1 * torch.rand_like(parameter))
    snn.save(model, "mine.pt", preprocess=(0, 1))
    loaded = snn.load("mine.pt", **parts)
    loaded.use_reference()
    assert repr(loaded) == repr(model)
    for mode in (False, True):
        outputs = []
        for each in (model, loaded):
            torch.manual_seed(0)
            outputs.append(each.train(mode)(x, per_step=True))
        assert torch.equal(*outputs)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in PARTS["model"] if name not in ("vgg16", "vgg11_bntt")])
def test_every_family(name):
    size = {"neurons": 5} if name == "diehl_cook" else {"width": 0.04 if "resnet" in name else 0.1}
    assert_round_trip(PARTS["model"][name](2, 8, 3, timesteps=2, **size))


def test_every_neuron_norm_surrogate_and_encoder():
    for name, neuron in PARTS["neuron"].items():
        spiking = issubclass(neuron, snn.Stateful) or neuron is snn.PSN
        if name == "converted":  # Only conversion builds these.
            ann = mlp(neuron=lambda norm: snn.Activation(nn.ReLU(), norm), norm=snn.BatchNorm)
            assert_round_trip(snn.convert(ann, [torch.randn(32, 5)], 3))
        else:
            assert_round_trip(mlp(neuron=neuron if spiking else lambda norm, f=neuron: snn.Activation(f(), norm)))
    for norm in PARTS["norm"].values():
        assert_round_trip(mlp(norm=norm))
    for encoder in (snn.PoissonEncoder(1.5), snn.DeltaEncoder(0.2)):
        assert_round_trip(mlp(encoder=encoder))
    options = {"reset": "hard", "learn_threshold": False, "surrogate": snn.surrogate.ArcTan(3.0), "threshold": 0.6}
    for neuron in (
        partial(snn.LIF, **options),
        lambda norm: snn.LIF(norm=norm, channels=norm.channels, leak=torch.rand(norm.channels), **options),
        partial(snn.LIF, threshold_steps=3, inclusive=True),
        [partial(snn.LIF, threshold=0.5), partial(snn.LIF, threshold=0.7)],
    ):
        assert_round_trip(mlp(neuron=neuron, norm=partial(snn.TdBN, alpha=2.0, eps=0.1), dropout=0.2))


def test_a_neuron_that_no_file_holds():
    class Mine(snn.LIF):
        def __init__(self, gain=1.0, **options):
            super().__init__(**options)
            self.gain = gain

    assert_round_trip(mlp(neuron=partial(Mine, gain=2.0)), neuron=Mine)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.neuron2, "surrogate", snn.surrogate.Triangle(0.9)),
        lambda model: setattr(model, "fc3", snn.OverTime(nn.Linear(6, 3))),
        lambda model: setattr(model, "neuron2", snn.PLIF(norm=snn.BNTT(6, 3))),
    ],
)
def test_a_family_with_another_layer_comes_back_with_it(change):
    snn.save(mlp(), "first.pt", preprocess=(0, 1))
    assert torch.load("first.pt")["config"]["neuron"]["inclusive"] is None  # As in a run, so that init_from is silent.
    for model in (mlp(), snn.load("first.pt")):
        change(model)
        assert_round_trip(model)
        assert snn.load("mine.pt").neuron2.surrogate == model.neuron2.surrogate


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model.neuron2, "reset", "hard"), "neuron2.reset is hard, but would be soft"),
        (lambda model: model.fc2.append(Doubling()), "model.fc2.1 is a Doubling"),
        (lambda model: setattr(model.fc3[0], "forward", torch.relu), "fc3.0.forward is replaced"),
        (lambda model: setattr(model.neuron2, "threshold", model.neuron1.threshold), "shared with neuron1.threshold"),
    ],
)
def test_a_model_that_would_come_back_as_another_is_refused(change, message):
    snn.save(mlp(), "first.pt", preprocess=(0, 1))
    for model in (mlp(), snn.load("first.pt")):
        change(model)
        with pytest.raises(InputError, match=message):
            snn.save(model, "mine.pt")
    assert not Path("mine.pt").exists()


def test_a_copy_and_a_pickle_can_be_saved_though_a_lambda_built_the_model():
    model = mlp(neuron=lambda norm: snn.LIF(norm=norm))
    assert_round_trip(copy.deepcopy(model))
    assert_round_trip(pickle.loads(pickle.dumps(model)))
    with pytest.raises(InputError, match=r"snn\.models\.Network.*torch\.save\(model\.state_dict"):
        snn.save(snn.Sequential(snn.LIF()), "other.pt")


def test_it_replaces_only_what_it_wrote(fit):
    run = fit(trainer__epochs=1)
    torch.save({"theirs": 1}, "theirs.pt")
    for path in ("theirs.pt", "run/best.pt"):
        before = Path(path).read_bytes()
        with pytest.raises(InputError, match="force=True"):
            snn.save(run.model, path)
        assert Path(path).read_bytes() == before
    snn.save(run.model, "theirs.pt", force=True)
    saved, best = (torch.load(path, weights_only=True) for path in ("theirs.pt", "run/best.pt"))
    for key in ("config", "classes", "preprocess", "targets", "setup"):
        assert saved[key] == best[key]


def test_the_commands_take_it_once_its_preprocessing_is_given(caplog, refusal, capsys):
    model = snn.models.mlp(1, 28, 10, timesteps=2, hidden=(16,), norm=None).eval()
    test = snn.data.DATASETS["fashion_sample"](Path()).test

    def loss(mean, std):
        with torch.no_grad():
            logits = model((test.inputs / 255 - mean) / std)
        return pytest.approx(nn.functional.cross_entropy(logits, test.labels).item(), rel=1e-4)

    def evaluate(*keys):
        caplog.clear()
        main(["eval", "mine.pt", *keys, "--json", "scores.json"])
        return json.loads(Path("scores.json").read_text())["test_loss"]

    with pytest.raises(InputError, match=r"Give preprocess=\(mean, std\)"):
        snn.save(model, "mine.pt")
    assert not Path("mine.pt").exists()
    snn.save(model, "mine.pt", preprocess=(0, 1))
    assert "Name some, as in data=cifar10" in refusal(evaluate)
    assert evaluate("data=fashion_sample") == loss(0, 1)

    torch.save(torch.load("mine.pt") | {"unknown": ["classes", "preprocess"]}, "mine.pt")  # as 0.2.0 could write it
    assert evaluate("data=fashion_sample") == loss(0.286, 0.353)
    assert "does not say how its inputs were normalised" in caplog.text
    with pytest.raises(InputError, match="Give preprocess"):
        snn.save(snn.load("mine.pt"), "again.pt")

    config = {"data": "fashion_sample"}
    snn.save(model, "mine.pt", preprocess=(0.5, 0.1), config=config, force=True)
    assert evaluate() == loss(0.5, 0.1)
    assert "normalised" not in caplog.text
    Image.fromarray(test.inputs[0, 0].numpy()).save("one.png")
    main(["predict", "mine.pt", "one.png"])
    assert f"one.png: {model((test.inputs[:1] / 255 - 0.5) / 0.1).argmax()} " in capsys.readouterr().out
    assert "Score it with snn eval" in refusal(main, ["report", "mine.pt"])


def test_a_regression_from_ones_own_loop_keeps_its_outputs():
    model, x = mlp().eval(), 5 * torch.randn(3, 2, 5)
    snn.save(model, "mine.pt", config={"task": "regression", "task.per_step": True}, preprocess=(0, 1))
    loaded = snn.load("mine.pt")
    assert (loaded.targets.task, model.targets.task) == ("regression", "classification")
    assert torch.equal(loaded(x), model(x, per_step=True))
