"""A trained model meets data: classes and columns go by name, and its input stays as it was."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn
from snn.cli import main
from snn.config.matching import places
from snn.errors import InputError
from snn.models import Network
from snn.runs.saved import open_run

STILL = {"trainer.epochs": 1, "optimizer.lr": 0, "precision": "fp32", "device": "cpu", "backend": "reference"}
ANIMALS = ("dog", "ant", "cat")  # not in the order in which a reader sorts them


@pytest.fixture(autouse=True)
def _quickly(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snn.train.loop.snapshot", lambda *_: ({}, {}))


def oracle(features=()):
    """It knows the ``ANIMALS`` by their features, once those are normalised by its own mean and deviation."""
    model = Network({"hidden": nn.Linear(3, 3), "neuron": snn.LIF(), "out": nn.Linear(3, 3)}, (3,), 2)
    with torch.no_grad():
        model.hidden.weight.copy_(3 * torch.eye(3))
        model.out.weight.copy_(5 * torch.eye(3) + 0.1 * torch.rand(3, 3))
    model.use_reference()
    preprocess = snn.data.dataset.Preprocess((10.0, 20.0, 30.0), (1.0, 2.0, 4.0), False, 0, features=tuple(features))
    snn.save(model, "oracle.pt", preprocess=preprocess, classes=ANIMALS, config={"data": "arrays"})
    return snn.load("oracle.pt")


def samples(*names, count=24):
    y = np.array(names)[np.arange(count) % len(names)]
    x = torch.eye(4)[[(*ANIMALS, name).index(name) for name in y], :3] + 0.05 * torch.randn(count, 3)
    return (x * torch.tensor([1, 2, 4]) + torch.tensor([10, 20, 30])).numpy(), y


def data(*names):
    return samples(*names), samples(*names)


def evaluate(*keys, run="oracle.pt"):
    main(["eval", run, *keys, "backend=reference", "--json", "scores.json"])
    return json.loads(Path("scores.json").read_text())


def written(train, test):
    np.savez("data.npz", x_train=train[0], y_train=train[1], x_test=test[0], y_test=test[1])
    return "data.root=data.npz"


@pytest.mark.parametrize(
    ("known", "given", "expected"),
    [
        ("b a c", "a c x", [1, 2, None]),
        ("b a c", "0 1 2", [0, 1, 2]),
        ("b a c", "2", [2]),
        ("b a c", "1 2 3", [None] * 3),
        ("1 0", "a b", [1, 0]),
        ("0 1 2", "a b", [None] * 2),
        ("1 2 3", "a b c", [None] * 3),
        ("1 2 3", "0 1 2", [None, 0, 1]),
        ("0 1 2", "1 2 zero", [1, 2, None]),
        ("y", "speed", [0]),
        ("y0 y1", "1 0", [1, 0]),
        ("a a b", "a a b", [0, 1, 2]),
        ("a a b", "b a", [2, None]),
    ],
)
def test_names_come_before_numbers(known, given, expected):
    assert places(known.split(), given.split()) == expected


@pytest.mark.parametrize("names", [ANIMALS, ("dog", "cat"), ("cat",)])
def test_eval_scores_by_name(names):
    model, (train, (x, y)) = oracle(), data(*names)
    labels = torch.tensor([ANIMALS.index(name) for name in y])
    loss = F.cross_entropy(model(model.preprocess(torch.from_numpy(x))), labels).item()
    scores = evaluate(written(train, (x, y)))
    assert (scores["test_accuracy"], scores["test_loss"]) == (1, pytest.approx(loss, rel=1e-4))


def test_a_renamed_class_is_refused_and_bare_numbers_count_the_outputs(refusal):
    model, splits = oracle(), data(*ANIMALS)
    renamed = [(x, np.char.replace(y, "ant", "emu")) for x, y in splits]
    assert "does not know: emu" in refusal(evaluate, written(*renamed))
    with pytest.raises(InputError, match="does not know: emu"):
        snn.fit(STILL, model=model, data=renamed)
    numbered = [(x, np.array([ANIMALS.index(name) for name in y])) for x, y in splits]
    assert evaluate(written(*numbered))["test_accuracy"] == 1
    with pytest.raises(InputError, match="only the class 'cat'"):
        snn.fit(STILL | {"finetune": "oracle.pt"}, data=data("cat"))


@pytest.mark.parametrize("way", ["init_from", "finetune", "model"])
@pytest.mark.parametrize("names", [ANIMALS, ("dog", "cat")])
def test_training_begins_where_the_model_was(way, names):
    model, splits = oracle(), data(*names)
    config = STILL | {way: model if way == "model" else "oracle.pt", "run_dir": "run", "scheduler": "constant"}
    run = snn.fit(config, data=splits)
    assert run.results["test_accuracy"] == 1
    assert (run.model.preprocess.mean, run.model.preprocess.std) == ((10, 20, 30), (1, 2, 4))
    x, y = splits[1]
    assert [run.model.classes[i] for i in run.model(run.model.preprocess(torch.from_numpy(x))).argmax(1)] == list(y)
    assert snn.fit(config, data=splits).results == run.results
    assert snn.fit(config | {"trainer.epochs": 2}, data=splits).results["test_accuracy"] == 1


def test_new_classes_start_anew_beside_those_that_stay():
    old = snn.models.mlp(3, (), 3, timesteps=2, hidden=[4])
    snn.save(old, "old.pt", preprocess=(0, 1), classes=ANIMALS)
    new = snn.fit(STILL | {"finetune": "old.pt"}, data=data("cat", "dog", "bee", "emu")).model
    assert new.classes == ("bee", "cat", "dog", "emu")
    before, after = old.fc2[0].weight, new.fc2[0].weight
    assert torch.equal(after[1:3], before[[2, 0]])
    assert not torch.isin(after[[0, 3]], before).any()


def test_the_digits_of_a_built_in_dataset_are_names():
    old = snn.models.mlp(3, (), 2, timesteps=2, hidden=[4])
    for dataset, kept in (("mnist", False), ("arrays", True)):
        snn.save(old, "old.pt", preprocess=(0, 1), classes=["0", "1"], config={"data": dataset})
        new = snn.fit(STILL | {"finetune": "old.pt"}, data=data("cat", "dog")).model
        assert (new.classes, torch.equal(new.fc2[0].weight, old.fc2[0].weight)) == (("cat", "dog"), kept)


def table(columns, names=ANIMALS):
    """With the oracle's features ``a``, ``b`` and ``c`` in that order."""
    torch.manual_seed(0)
    order = ["abc".find(name) for name in columns]
    return [(pd.DataFrame(x[:, order], columns=list(columns)), y) for x, y in data(*names)]


@pytest.mark.parametrize("way", ["finetune", "model"])
def test_columns_go_by_name(way):
    model = oracle("abc")
    config = STILL | {way: model if way == "model" else "oracle.pt"}
    for columns, message in (("ab", "lacks the model's columns c"), ("abx", "does not know: x")):
        with pytest.raises(InputError, match=message):
            snn.fit(config, data=table(columns))
    run = snn.fit(config, data=table("cab"))
    assert (run.results["test_accuracy"], run.model.preprocess.features) == (1, tuple("abc"))
    if way == "finetune":  # A table that is all new has its own normalisation.
        assert snn.fit(config, data=table("xyz")).model.preprocess.mean == pytest.approx([31.3] * 3, abs=0.5)


def test_a_teacher_gets_its_own_columns_and_may_know_more_classes():
    teacher, seen = oracle("abc"), []

    def loss(steps, labels, inputs):
        seen.append((steps.detach().mean(0), inputs))
        return 0 * steps.sum()

    config = STILL | {"model": "mlp", "model.hidden": [4], "teacher": "oracle.pt", "loss": loss}
    run = snn.fit(config | {"distill.temperature": 1, "data.batch_size": 64}, data=table("cab", ("dog", "cat")))
    (logits, inputs), own = seen[-1], run.model.preprocess
    x = (inputs * torch.tensor(own.std) + torch.tensor(own.mean))[..., [1, 2, 0]]
    taught = teacher(teacher.preprocess(x))[:, [2, 0]].softmax(1)
    expected = F.kl_div(logits.log_softmax(1), taught, reduction="batchmean").item()
    assert run.history[0]["train_loss"] == pytest.approx(expected, rel=1e-4)


def test_samples_are_known_again_when_their_columns_move():
    config = STILL | {"model": "mlp", "model.hidden": [4]}
    folder = snn.fit(config, data=table("bac")).folder
    with pytest.raises(InputError, match="has learnt from the samples that would be the test split"):
        snn.fit(config | {"teacher": folder}, data=table("cab")[::-1])


def test_a_tables_columns_and_targets_go_by_name(refusal):
    a, b = torch.randn(2, 80).double().numpy()
    columns = {"a": a, "b": 5 + b, "u": 100 + a, "v": 3 * b}
    for file, header in (("first.csv", "abuv"), ("second.csv", "vbua")):
        rows = np.stack([columns[name] for name in header], 1)
        np.savetxt(file, rows + (file == "second.csv") * 1e-4, "%.5f", ",", header=",".join(header), comments="")
    keys = {"data": "csv", "data.root": "first.csv", "data.target": ["u", "v"], "task": "regression", "timesteps": 4}
    first = snn.fit(STILL | keys | {"model": "mlp", "model.hidden": [8], "neuron": "relu", "norm": "none"})
    mse, folder = pytest.approx(first.results["test_mse"], rel=1e-2), str(first.folder)
    assert evaluate("data.features=[b,a]", "data.target=[v,u]", run=folder)["test_mse"] == mse
    assert "lacks the model's targets v" in refusal(evaluate, "data.target=u", run=folder)

    keys |= {"finetune": folder, "data.root": "second.csv", "data.features": ["b", "a"], "data.target": "v"}
    old, new = first.model, snn.fit(STILL | keys).model
    x = torch.randn(4, 5, 2)
    torch.testing.assert_close(new(new.preprocess(x)), old(old.preprocess(x))[..., 1:])


def recordings(hop_ms: float = 10.0):
    x, y = torch.rand(24, 3, generator=torch.Generator().manual_seed(0)), torch.arange(24) % 2
    return (x[:16] * hop_ms, y[:16]), (x[16:] * hop_ms, y[16:])


def test_no_default_changes_how_recordings_are_read():
    keys = STILL | {"model": "mlp", "model.hidden": [4], "data": recordings}
    folder = snn.fit(keys | {"data.hop_ms": 5.0}).folder
    with pytest.raises(InputError, match=r"trained with data\.hop_ms=5\.0"):
        snn.fit(keys | {"finetune": folder})
    snn.fit(keys | {"finetune": folder, "data.hop_ms": 10.0})

    snn.save(oracle(), "sound.pt", config={"data": "spoken_digits", "data.hop_ms": 5.0})
    assert open_run("sound.pt", {"data": "audio"}).config.dataset.options["hop_ms"] == 5
    assert open_run("sound.pt", {"data": "audio", "data.hop_ms": 8}).config.dataset.options["hop_ms"] == 8


def test_convert_calibrates_and_scores_by_name():
    layers = {"hidden": nn.Linear(3, 3), "neuron": snn.Activation(nn.ReLU()), "out": nn.Linear(3, 3)}
    ann, spiking = Network(layers, (3,), 1), oracle()
    ann.load_state_dict(spiking.state_dict(), strict=False)
    snn.save(ann, "ann.pt", preprocess=spiking.preprocess, classes=ANIMALS, config={"data": "arrays"})
    main(["convert", "ann.pt", written(*data("dog", "cat")), "backend=reference", "--timesteps=2", "--output=out"])
    assert json.loads(Path("out/results.json").read_text())["test_accuracy"] == 1
    assert snn.load("out").classes == ANIMALS


def by_hand():
    """What a user's own loop might have learnt on raw values: whether the first is over 8."""
    x, net = 10 * torch.rand(120, 2), nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    weights = [torch.eye(2), torch.zeros(2), torch.tensor([[0.0, 0], [3, 0]]), torch.tensor([0.0, -24])]
    net.load_state_dict(dict(zip(net.state_dict(), weights, strict=True)))
    return x, net


def test_a_converted_network_keeps_its_input():
    x, ann = by_hand()
    y, spiking = (x[:, 0] > 8).long(), snn.convert(ann, [x], timesteps=16)
    before = F.cross_entropy(spiking(x[80:]), y[80:]).item()
    run = snn.fit(STILL, model=spiking, data=((x[:80], y[:80]), (x[80:], y[80:])))
    assert run.results["test_loss"] == pytest.approx(before, rel=1e-4)


def test_a_plain_module_keeps_the_input_that_it_was_trained_on():
    x, net = by_hand()
    y, fresh = (x[:, 0] > 8).long(), nn.Sequential(nn.Linear(2, 2))
    splits = (x[:80], y[:80]), (x[80:], y[80:])
    assert snn.fit(STILL, model=copy.deepcopy(net), data=splits).results["test_accuracy"] == 1

    values = net(x).detach()
    run = snn.fit(STILL | {"task": "regression"}, model=net, data=((x[:80], values[:80]), (x[80:], values[80:])))
    assert run.results["test_mse"] < 1e-8

    first = snn.fit(STILL, model=fresh, data=splits).model.preprocess
    assert first.mean == pytest.approx((5, 5), abs=1)
    assert snn.fit(STILL, model=fresh, data=[(x + 50, y) for x, y in splits]).model.preprocess == first


def test_pixels_are_the_same_input_as_bytes_and_from_0_to_1(refusal):
    images, y = torch.randint(256, (40, 1, 5, 5), dtype=torch.uint8), torch.arange(40) % 2
    floats = (images[:20] / 255, y[:20]), (images[20:] / 255, y[20:])
    run = snn.fit(STILL | {"model": "mlp", "model.hidden": [8], "neuron": "relu", "norm": "none"}, data=floats)
    keys = "data=arrays", written((images[:20], y[:20]), (images[20:], y[20:]))
    assert evaluate(*keys, run=str(run.folder))["test_loss"] == pytest.approx(run.results["test_loss"], rel=1e-5)
    snn.save(run.model, "other.pt", preprocess=replace(run.model.preprocess, mean=(0.0,), std=(1.0,)))
    assert "8-bit images" in refusal(evaluate, *keys, run="other.pt")
