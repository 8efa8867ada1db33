"""A user's loss that asks for ``inputs`` or ``spikes``."""

import functools
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn
from snn.errors import InputError
from snn.tasks.base import named_by
from tests.api.test_teacher import assert_follows, one_update, student
from tests.tasks import signals


def test_spikes_come_before_the_pool_and_with_their_gradients(fit):
    x, y = torch.randn(12, 2, 4, 4), torch.arange(12) % 2
    model = snn.Sequential(
        snn.OverTime(nn.Conv2d(2, 3, 1)),
        snn.LIF(threshold=0.3),
        snn.OverTime(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(12, 2)),
    )

    def loss(steps, labels, inputs, spikes):
        (fired,) = spikes.values()
        assert fired.shape == (4, 12, 3, 4, 4)
        return F.cross_entropy(steps.mean(0), labels) + (fired.mean(0) - inputs[:, :1]).square().mean()

    run, gradients = one_update(fit, model, "run", data=snn.data.from_arrays(x, y, x, y, layout="NCHW"), loss=loss)
    inputs = run.model.preprocess(x.clone())
    spikes = model[1](model[0](inputs.expand(4, *x.shape)))
    assert_follows(run, gradients, model, loss(model[2](spikes), y, inputs, {"": spikes}))
    assert not run.model.body[1]._forward_hooks


@pytest.mark.parametrize("kind", ["class", "classes", "number", "numbers"])
@pytest.mark.parametrize("takes_lengths", [False, True])
def test_every_task_on_padded_sequences(fit, kind, takes_lengths):
    def loss(steps, labels, inputs, spikes):
        return 0 * steps.sum() + (spikes["body.1"].sum(2) * inputs.square().sum(2) + inputs[..., 0]).sum(0).mean()

    def with_lengths(steps, labels, lengths, *, inputs, spikes):
        return loss(steps, labels, inputs, spikes)

    task = {"class": "classification", "classes": "per_step"}.get(kind, "regression")
    (x, y), model = signals.split(kind, 24), student(3, 2)
    keys = {"data": snn.data.from_arrays(x, y, x, y), "task": task, "timesteps": 9}
    run, gradients = one_update(fit, model, "run", **keys, loss=with_lengths if takes_lengths else loss)
    alone = [run.model.preprocess(torch.tensor(sequence))[:, None] for sequence in x]
    terms = [loss(model(inputs), None, inputs, {"body.1": model[:2](inputs)}) for inputs in alone]
    assert_follows(run, gradients, model, torch.stack(terms).mean())


class InHalves:
    def __call__(self, learner, inputs, targets):
        first, state = learner.scan(inputs[:1], None)
        second, state = learner.scan(inputs[1:2], state)
        learner.backward(learner.loss(torch.cat([first, second]), targets))
        rest, _ = learner.scan(inputs[2:], torch.utils._pytree.tree_map(torch.Tensor.detach, state))
        learner.backward(learner.loss(rest, targets, 2))
        return torch.cat([first, second, rest])


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(0)


def test_a_window_gets_its_own_steps_and_a_model_that_averages_gets_all(fit):
    x, y, seen = torch.arange(5.0).view(1, 5, 1).expand(8, 5, 3), torch.arange(8) % 2, []

    def loss(steps, labels, inputs, spikes):
        (fired,) = spikes.values()
        seen.append(((inputs[:, 0, 0] * 2**0.5 + 2).round().tolist(), len(fired)))
        return F.cross_entropy(steps.mean(0), labels)

    keys = {"data": snn.data.from_arrays(x, y, x, y, layout="NTF"), "timesteps": 5, "loss": loss, "trainer__epochs": 1}
    fit("windows", rule=InHalves, **keys)
    fit("mean", model=student(3, 2).append(Mean()), **keys)
    assert seen == [([0, 1], 2), ([2, 3, 4], 3), ([0, 1, 2, 3, 4], 5)]


def test_a_loss_that_names_nothing_costs_no_hook(fit, before_step):
    def loss(inputs, spikes):  # These are the outputs and the labels, whatever they are called.
        return F.cross_entropy(inputs.mean(0), spikes)

    kinds = []
    before_step(1, lambda step: kinds.extend(type(h).__name__ for h in step.model.neuron1._forward_hooks.values()))
    fit(loss=loss)
    assert kinds == ["Counting"]  # that of the logs


def test_what_counts_as_named():
    class Module(nn.Module):
        def forward(self, inputs, targets, spikes, **others): ...

    assert named_by(Module()) == {"spikes"}
    assert named_by(lambda *given, inputs: None) == {"inputs"}
    assert named_by(functools.partial(lambda steps, labels, inputs, spikes: None, spikes=3)) == {"inputs"}


def test_the_manuals_function_on_the_command_line(train, folder, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text().partition("## Writing a loss")[2]
    Path("my_losses.py").write_text(page.partition("```python\n")[2].partition("```")[0])
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "my_losses", raising=False)
    options = ("~loss.label_smoothing", "+loss._target_=my_losses.even_rates", "trainer.epochs=1")
    train(*options, run_dir="default")
    train(*options, "+loss.weight=100", run_dir="more")
    assert folder("default").checkpoint()["config"]["loss"]["weight"] == 1
    assert folder("more").epochs()[0]["train_loss"] > folder("default").epochs()[0]["train_loss"] + 0.1


class WithHead(nn.Module):
    """Only the loss uses its second head."""

    def __init__(self, averages=False):
        super().__init__()
        self.fc, self.lif, self.out, self.head = nn.Linear(6, 5), snn.LIF(0.3), nn.Linear(5, 3), nn.Linear(5, 1)
        self.averages = averages

    def forward(self, x):
        steps = self.out(spikes := self.lif(self.fc(x)))
        return steps.mean(0) if self.averages else steps, self.head(spikes), "a note"


@pytest.mark.parametrize("averages", [False, True])
def test_a_tuples_rest_the_membranes_and_the_model_with_their_gradients(fit, arrays, averages):
    def loss(steps, labels, extras, membranes, model):
        assert extras[1] == "a note"
        penalties = extras[0].square().mean() + membranes["body.lif"].square().mean() + model.fc.weight.abs().sum()
        return F.cross_entropy(steps.mean(0), labels) + penalties

    model, (x, y) = WithHead(averages), arrays[0]
    run, gradients = one_update(fit, model, "run", loss=loss)
    currents = model.fc(inputs := run.model.preprocess(x.clone()).expand(4, *x.shape))
    spikes, charges = model.lif(currents).detach(), [currents[0]]
    for step in range(1, 4):  # LIF, with its soft and detached reset
        charges.append(0.95 * (charges[-1] - spikes[step - 1] * model.lif.threshold) + currents[step])
    steps, *extras = model(inputs)
    expected = loss(steps[None] if averages else steps, y, extras, {"body.lif": torch.stack(charges)}, model)
    assert_follows(run, gradients, model, expected)
    assert run.model(inputs).shape == (40, 3)


@pytest.mark.parametrize(
    ("loss", "rule", "reason"),
    [
        (lambda steps, labels, extras: steps.sum(), "bptt", "a model that returns a tuple"),
        (lambda steps, labels, membranes: steps.sum(), "rate", "another rule than rate"),
    ],
)
def test_what_there_is_none_of_is_refused(fit, loss, rule, reason):
    with pytest.raises(InputError, match=reason):
        fit(loss=loss, rule=rule, backend="reference")


@pytest.mark.parametrize("rule", ["bptt", "truncated"])
def test_membranes_are_cut_as_the_spikes_are(fit, rule):
    def loss(steps, labels, spikes, membranes, model):
        fired, charges = spikes["body.1"], membranes["body.1"]
        assert torch.equal(fired > 0, charges > model[1].threshold)
        seen.append(fired.sum().item())
        return steps.mean() + charges.mean()

    (x, y), seen = signals.split("class", 24), []
    keys = {"timesteps": 9, "rule": rule, "trainer.epochs": 1, "backend": "reference"}
    fit(model=student(3, 2), data=snn.data.from_arrays(x, y, x, y), loss=loss, **keys)
    assert sum(seen) > 0
