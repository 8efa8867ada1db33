"""A neuron, or a value of one of its keys, for each layer."""

from functools import partial
from pathlib import Path

import pytest
import torch

import snn
from snn.cli import main
from snn.config.build import build_model
from snn.config.objects import read_given
from snn.config.resolve import resolve
from snn.errors import InputError
from snn.neurons.base import neuron_layers
from snn.registry import PARTS
from snn.report.groups import Sweep
from snn.report.runs import find_runs
from snn.runs.saved import open_run
from snn.train.start import configure

MLP = {"model": "mlp", "model.hidden": [4, 4], "backend": "reference"}
QUICK = {"trainer.epochs": 1, "data.train_limit": 64, "data.test_limit": 8, "backend": "reference"}
MIXED = {"neuron.layers.neuron1.reset": "hard", "neuron.layers.neuron2": partial(snn.PLIF, tau=4.0, threshold=0.5)}


class Mine(snn.LIF):
    pass


@pytest.fixture(autouse=True)
def _quickly(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snn.train.loop.snapshot", lambda *_: ({}, {}))


def built(config):
    return build_model(resolve(read_given(config).request(trust=False)), (3, 32, 32), 10)


def test_the_model_is_the_one_that_a_list_of_neurons_builds():
    keys = {
        "neuron.threshold": [0.3, 0.4, 0.5],
        "neuron.detach_reset": False,
        "neuron.per_channel": [True, False, False],
    }
    keys |= {"neuron.layers.neuron2.name": "plif", "neuron.layers.neuron3.leak": 0.5, "neuron.reset": "soft"}
    neurons = [partial(snn.LIF, 0.3, channels=4), partial(snn.PLIF, 0.4, reset="soft"), partial(snn.LIF, 0.5, leak=0.5)]
    neurons, x, found = [partial(each, detach_reset=False) for each in neurons], torch.randn(5, 3, 32, 32), []
    for build in (
        lambda: built(MLP | keys | {"model.hidden": [4, 4, 4]}),
        lambda: snn.models.mlp(3, 32, hidden=[4, 4, 4], neuron=neurons),
    ):
        torch.manual_seed(0)
        (model := build()).use_reference()
        model(x).square().sum().backward()
        found.append({key: (value, value.grad) for key, value in model.named_parameters()})
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in PARTS["model"] if name != "diehl_cook"])  # It takes no neuron.
def test_a_name_reaches_that_layer_of_every_model(name):
    config = {"model": name, "neuron": "lif", "norm": "none", "backend": "reference"}
    config |= {"model.depth": 3} if "former" in name else {}
    with torch.device("meta"):
        names = list(neuron_layers(built(config)))
        chosen = names[len(names) // 2]
        model = built(config | {f"neuron.layers.{chosen}.name": "if"})
    changed = [key for key, layer in neuron_layers(model).items() if type(getattr(layer, "neuron", layer)) is snn.IF]
    assert changed == [chosen]


def test_a_layers_values_are_recorded_in_their_types():
    model = built(MLP | {"neuron.layers.neuron1": {"threshold": "0.75", "learn_leak": "no"}})
    assert model.spec.config["neuron"]["layers"] == {"neuron1": {"threshold": 0.75, "learn_leak": False}}


def test_the_narrowest_name_wins():
    config = {"model": "sew_resnet18", "neuron": "lif", "model.width": 0.1}
    chosen = next(name for name in neuron_layers(built(config)) if name.count(".") > 1)
    stage = chosen.partition(".")[0]
    model = built(config | {f"neuron.layers.{chosen}.leak": 0.25, f"neuron.layers.{stage}.leak": 0.5})
    for name, layer in neuron_layers(model).items():
        assert layer.leak.item() == pytest.approx(0.25 if name == chosen else 0.5 if name.startswith(stage) else 0.95)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"neuron.layers.neuron3.leak": 0.5}, "neuron3 names no layer.* neuron1, neuron2"),
        ({"neuron.leak": [0.5]}, "neuron.leak has 1 values, but model=mlp has 2"),
        ({"neuron.reset": ["hard", "sofd"]}, "neuron.reset=sofd"),
        ({"neuron.layers.neuron1.leek": 0.5}, "Did you mean neuron.layers.neuron1.leak"),
        ({"neuron.layers.neuron1.leak": 2}, "neuron.layers.neuron1.leak=2.* out of range"),
        ({"neuron.layers.neuron1.name": "pilf"}, "Did you mean plif"),
        ({"neuron.layers.neuron1": "plif"}, "needs a layer and a key"),
        ({"neuron.layers": ["lif", "plif"]}, "needs a layer and a key"),
        ({"neuron": [snn.LIF, snn.PLIF]}, "Name each layer"),
        ({"neuron.layers.neuron1": {"name": "psn", "per_channel": True}}, "does not go with neuron=psn"),
    ],
)
def test_a_mistake_is_named(keys, reason):
    with pytest.raises(InputError, match=reason):
        built(MLP | keys)


def test_a_checkpoint_keeps_the_layers_and_a_given_value_wins():
    run = snn.fit(MLP | QUICK | MIXED | {"run_dir": "run"})
    assert snn.fit(MLP | QUICK | MIXED | {"run_dir": "run"}).results == run.results
    model, learnt = snn.load("run"), run.model.neuron1.threshold.item()
    assert (model.neuron1.reset, type(model.neuron2)) == ("hard", snn.PLIF)
    for changes, expected in (({"neuron.layers.neuron2.threshold": 2}, [learnt, 2]), ({"neuron.threshold": 2}, [2, 2])):
        assert [layer.threshold.item() for layer in neuron_layers(open_run("run", changes).model).values()] == expected
    more = snn.fit(QUICK | {"finetune": "run", "neuron.layers.neuron1.leak": 0.5, "trainer.epochs": 0}).model
    assert (more.neuron1.reset, more.neuron1.leak.item()) == ("hard", 0.5)
    torch.testing.assert_close(more.neuron2.state_dict(), model.neuron2.state_dict())
    wider = snn.fit(QUICK | {"finetune": "run", "neuron.layers.neuron1.per_channel_leak": True, "trainer.epochs": 0})
    assert wider.model.neuron1.leak.tolist() == [model.neuron1.leak.item()] * 4
    with pytest.raises(InputError, match=r"trained with neuron\.layers\.neuron1\.reset=hard"):
        snn.fit(MLP | QUICK | {"init_from": "run"})


def test_the_defaults_follow_a_layers_neuron():
    def configured(name, keys):
        return configure(read_given(MLP | keys | {"neuron.layers.neuron2": name}).request(trust=False))

    kinds = (snn.LIF, Mine, torch.nn.ReLU)
    assert [configured(kind, {"neuron": "relu"}).timesteps for kind in kinds] == [4, 4, 1]
    for keys, detached in (({}, False), ({"neuron.detach_reset": True}, True)):
        model = build_model(configured(PARTS["neuron"]["rlif"], keys), (3, 4, 4), 2)
        assert (model.neuron1.detach_reset, model.neuron2.neuron.detach_reset) == (True, detached)


def test_a_layers_own_code_needs_trust():
    snn.fit(MLP | QUICK | {"neuron.layers.neuron2": Mine, "run_dir": "run"})
    with pytest.raises(InputError, match="would import and run code"):
        snn.load("run")
    for model in (snn.load("run", trust=True), snn.load("run", **{"neuron.layers.neuron2": Mine})):
        assert [type(layer) for layer in neuron_layers(model).values()] == [snn.LIF, Mine]


@pytest.mark.slow
def test_a_sweep_over_a_files_layers_shows_in_the_report():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\nneuron: {layers: {neuron1: {reset: hard}}}\n")
    keys = [f"{key}={value}".replace(" ", "") for key, value in (MLP | QUICK).items()]
    main(["train", "-m", "-cd", "conf", "experiment=mine", *keys, "neuron.layers.neuron2.name=if,plif", "sweep_dir=s"])
    assert {snn.load(cell).neuron1.reset for cell in Path("s").glob("*neuron2*")} == {"hard"}
    settings = [run.settings for run in find_runs([Path("s")])]
    assert Sweep(find_runs([Path("s")]), [], []).keys == ["neuron.layers.neuron2"]
    assert [each["neuron.layers.neuron2"] for each in settings] == ["if", "plif"]
