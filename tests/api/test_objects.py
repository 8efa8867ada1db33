"""Classes, modules and data that are given to ``snn.fit`` as objects."""

import csv
import functools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import snn
from snn.cli import main
from snn.errors import InputError
from snn.fingerprint import code_checksum

CELL = """
import snn
SCALE = {scale}

def scaled(x):
    return SCALE * x

class Mine(snn.StepNeuron):
    def __init__(self, gain: float = 0.5, **options):
        super().__init__(**options)
        self.gain = gain

    def step(self, x, state, threshold, leak):
        charge = leak * state[0] + self.gain * {input}
        spikes = self.fire(charge, threshold)
        return spikes, charge, (self.discharge(charge, spikes, threshold),)
"""
PLAIN = {"backend": "reference"}  # No kernel is compiled for a neuron that is used once.


def define(scale=2, input="scaled(x)", above=""):
    names = {"__name__": "__main__"}
    exec(above + CELL.format(scale=scale, input=input), names)
    return names["Mine"]


def network(width=8, leak=0.9, outputs=3):
    return snn.Sequential(
        snn.OverTime(nn.Linear(6, width)), snn.LIF(leak=leak), snn.OverTime(nn.Linear(width, outputs))
    )


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x):
        return self.layers(x).mean(0)


def report(monkeypatch):
    monkeypatch.setattr("snn.report.write.draw_figures", lambda *_: {})
    snn.write_report(".")
    return list(csv.DictReader(Path("report.csv").read_text().splitlines()))


def test_a_class_counts_by_what_it_computes_and_not_by_where_it_stands():
    same = [define(), define(above="\n\nother = 1\n")]
    others = [define(scale=3), define(input="x"), *(functools.partial(define(), leak=torch.rand(2)) for _ in "ab")]
    assert len(set(map(code_checksum, same))) == 1
    assert len(set(map(code_checksum, [same[0], *others]))) == 5


def test_a_notebooks_neuron_trains_loads_and_is_evaluated(fit, arrays, refusal, monkeypatch):
    run = fit(neuron=functools.partial(define(), gain=0.4), neuron__leak=0.5, **PLAIN)
    assert (run.model.neuron1.gain, run.model.neuron1.leak.item()) == (0.4, 0.5)
    node = yaml.safe_load(Path("run/config.yaml").read_text())["neuron"]
    assert (node["_target_"], node["gain"]) == ("<object>.Mine", 0.4)

    with pytest.raises(InputError, match=r"snn.load\(RUN, neuron=\.\.\.\)"):
        snn.load("run", trust=True)
    loaded = snn.load("run", neuron=define())
    assert loaded.neuron1.gain == 0.4
    torch.testing.assert_close(loaded.state_dict(), run.model.state_dict())

    assert "neuron._target_=module.Name" in refusal(main, ["eval", "run"])
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("moved_from_a_notebook.py").write_text(CELL.format(scale=2, input="scaled(x)"))
    command = ["eval", "run", "neuron._target_=moved_from_a_notebook.Mine"]
    assert "data=arrays data.root=FILE.npz" in refusal(main, command)
    np.savez("data.npz", **dict(zip(("x_train", "y_train", "x_test", "y_test"), sum(arrays, ()), strict=True)))
    main([*command, "data=arrays", "data.root=data.npz", "--json", "scores.json"])
    assert json.loads(Path("scores.json").read_text())["test_loss"] == pytest.approx(run.results["test_loss"])
    moved = sys.modules.pop("moved_from_a_notebook").Mine
    assert fit("tuned", finetune="run", neuron=moved, trainer__epochs=1, **PLAIN).model.neuron1.gain == 0.4


def test_other_code_or_data_is_noticed_and_kept_apart(fit, arrays, monkeypatch):
    first = fit(neuron=define(), **PLAIN)
    assert fit(neuron=define(), **PLAIN).results == first.results
    with pytest.raises(InputError, match=r"another version of neuron=<object>\.Mine"):
        fit(neuron=define(scale=3), **PLAIN)
    with pytest.raises(InputError, match="other data"):
        fit(neuron=define(), data=arrays[::-1], **PLAIN)

    Path("run/results.json").unlink()
    with pytest.raises(InputError, match="began with other data"):
        fit(neuron=define(), data=arrays[::-1], **PLAIN)
    with pytest.raises(InputError, match="add ignore_code_changes=true"):
        fit(neuron=define(scale=3), **PLAIN)
    fit(neuron=define(scale=3), ignore_code_changes=True, **PLAIN)
    fit("other", neuron=define(), seed=1, **PLAIN)
    assert len({row["code_version"] for row in report(monkeypatch)}) == 2


def test_a_module_is_trained_in_place_and_its_run_knows_it(fit, arrays, monkeypatch, caplog):
    net, x = network(), arrays[1][0]
    first, last = net[0][0].weight.clone(), net[2][0].weight.clone()
    keys = {"trainer__train_only": ["2"], "surrogate__sharpness": [1, 2]}
    run = fit(model=net, **keys)
    assert run.model.body is net
    assert torch.equal(net[0][0].weight, first)
    assert not torch.equal(net[2][0].weight, last)
    assert all(parameter.requires_grad for parameter in net.parameters())
    assert net[1].surrogate == snn.surrogate.Triangle()
    logits = run.model(run.model.preprocess(x))
    assert (logits.argmax(1) == arrays[1][1]).float().mean() == pytest.approx(run.results["test_accuracy"])

    snn.save(run.model, "copy.pt")
    for model in (
        fit(model=net, **keys).model,
        fit(model=network(), **keys).model,
        snn.load("copy.pt", model=network()),
    ):
        assert torch.equal(model(model.preprocess(x)), logits)
        assert model.classes == ("0", "1", "2")
    for other in (network(width=9), network(leak=0.5)):
        with pytest.raises(InputError, match=r"differs in model\.architecture"):
            fit(model=other, **keys)
    assert "other layers or settings" not in caplog.text
    snn.load("run", model=network(leak=0.5))
    assert "other layers or settings" in caplog.text
    wide = network(width=9)
    before = wide[2][0].bias.clone()
    with pytest.raises(InputError, match=r"body.0.0.weight is \[8, 6\] in run/best.pt, but \[9, 6\]"):
        snn.load("run", model=wide)
    assert torch.equal(wide[2][0].bias, before)

    fit("wide", model=wide, **keys)
    assert len({row["model.architecture"] for row in report(monkeypatch)}) == 2
    assert "neuron=lif" not in Path("report.md").read_text()


def test_a_module_may_average_the_steps_itself_unless_they_are_needed(fit):
    own, stepwise = Averaging(), network()
    stepwise.load_state_dict(own.layers.state_dict())
    assert fit(model=own).results["test_loss"] == pytest.approx(fit("steps", model=stepwise).results["test_loss"])
    assert snn.load("run", model=Averaging())(torch.zeros(5, 6)).shape == (5, 3)
    sequences = [(torch.randn(2 + index % 4, 6), index % 3) for index in range(30)]
    with pytest.raises(InputError, match=r"padding needs the outputs at every step"):
        fit("ragged", model=Averaging(), data=(sequences, sequences))
    assert fit("longest", model=stepwise, data=(sequences, sequences)).model.timesteps == 5


def test_a_shipped_family_goes_by_its_config(fit):
    net = snn.models.mlp(6, (), 3, timesteps=3, hidden=[8], neuron=functools.partial(snn.PLIF, tau=3.0))
    run = fit(model=net)
    assert run.model is net
    x = torch.randn(5, 6)
    assert torch.equal(snn.load("run")(x), net(x))
    assert fit(model=net).results == run.results


def test_datasets_losses_and_factories(fit, arrays):
    def factory(input_shape, num_classes, neuron, norm, timesteps, size: int = 4):
        layers = snn.OverTime(nn.Linear(*input_shape, size)), neuron(norm=norm(size, timesteps))
        return snn.Sequential(*layers, snn.OverTime(nn.Linear(size, num_classes)))

    def loss(steps, labels):
        return nn.functional.cross_entropy(steps.mean(0), labels)

    keys = {"model": factory, "model__size": 5, "norm": snn.TdBN, "surrogate": snn.surrogate.Triangle(scale=0.5)}
    run = fit(data=tuple(TensorDataset(*split) for split in arrays), loss=loss, **keys)
    assert run.history[-1]["train_loss"] == fit("plain", loss__label_smoothing=0, **keys).history[-1]["train_loss"]
    layer = snn.load("run", model=factory).body[1]
    assert (type(layer.norm), layer.norm.channels, layer.surrogate.scale) == (snn.TdBN, 5, 0.5)


def test_the_axes_of_sequences_are_found_or_named(fit):
    x, y = torch.randn(30, 5, 6), torch.arange(30) % 3
    arrays, one = ((x[:20], y[:20]), (x[20:], y[20:])), {"trainer__epochs": 1}
    with pytest.raises(InputError, match=r"data\.layout=NTF"):
        fit(data=arrays)
    named = fit(data=arrays, data__layout="NTF", **one)
    assert (named.model.timesteps, named.model.input_shape) == (5, (6,))
    assert fit(data=[DataLoader(TensorDataset(*split)) for split in arrays], **one).results == named.results
    whole = fit("whole", data=TensorDataset(x, y), data__layout="NHW", **one)
    assert (whole.model.input_shape, whole.results["test_samples"]) == ((1, 5, 6), 6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": network(), "neuron__leak": 0.5}, "neuron.leak would have no effect"),
        ({"model": network(), "norm": "tdbn"}, "norm would have no effect"),
        ({"model": network(outputs=4)}, r"into \[4, 2, 4\]. The data has 3 classes"),
        ({"model": network().double()}, "weights in torch.float64"),
        ({"model": nn.Linear(5, 3)}, "fails on a batch of the data"),
        ({"model": snn.models.mlp(6, (), 3, timesteps=3, hidden=[2]), "timesteps": 2}, "built with timesteps=3"),
        ({"neuron": snn.LIF()}, "neuron is a LIF, but the trainer builds each"),
        ({"neuron": define(), "neuron__gian": 1}, "Did you mean neuron.gain"),
        ({"neuron__leak": torch.ones(3)}, "functools.partial"),
        ({"data": 3}, "data is a int. Give a PyTorch dataset"),
        ({"data__name": "mnist"}, "given twice"),
        ({"data__root": "elsewhere"}, "data.root would have no effect"),
    ],
)
def test_what_cannot_work_is_refused(keys, message, fit):
    with pytest.raises(InputError, match=message):
        fit(**keys)
