"""PyTorch's optimisers and schedulers, against a loop of one's own."""

import copy
import itertools
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lr

import snn
from snn.cli import main
from snn.config.objects import read_given
from snn.config.options import OF_PYTORCH
from snn.errors import InputError
from snn.runs.folder import read_config, read_epochs
from snn.train.start import configure
from snn.train.step import Update

Y = torch.arange(40) % 2
DATA = (torch.randn(40, 3, generator=torch.Generator().manual_seed(0)) + Y[:, None], Y)
SMALL = {"trainer.epochs": 4, "data.batch_size": 10, "data.val_fraction": 0.25, "precision": "fp32", "device": "cpu"}
REFUSED = {"LBFGS": "closure", "SparseAdam": "sparse", "Muon": "2D"}


@pytest.fixture(autouse=True)
def _quickly(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snn.train.loop.snapshot", lambda *_: ({}, {}))


def linear():
    torch.manual_seed(0)
    return nn.Linear(3, 2)


def configured(config):
    return configure(read_given(config, linear()).request(trust=False))


def fit(config, run_dir="run", **callbacks):
    return snn.fit(SMALL | config | {"run_dir": run_dir}, model=linear(), data=(DATA, DATA), **callbacks)


@pytest.mark.parametrize("name", ["adam", *(name for group, name in OF_PYTORCH if group == "optimizer")])
def test_an_optimiser_by_name_is_pytorchs_also_after_a_checkpoint(name):
    if name in REFUSED:
        with pytest.raises(InputError, match=REFUSED[name]):
            configured({"optimizer": name})
        return
    config, ours, theirs = configured({"optimizer": name}), linear(), linear()
    kind, state = getattr(torch.optim, "Adam" if name == "adam" else name), None
    plain = kind([{"params": [theirs.weight]}, {"params": [theirs.bias], "weight_decay": 0}])
    for number in range(1, 4):
        update = Update(ours, config, torch.device("cpu"), "fp32")
        if state:
            update.load_state_dict(torch.load("state.pt", weights_only=True))
        for model in (ours, theirs):
            model.zero_grad()
            model(DATA[0]).square().mean().backward()
        update.apply(number, 1)
        plain.step()
        torch.save(state := update.state_dict(), "state.pt")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def warm_then_cosine(optimizer):
    return lr.SequentialLR(optimizer, [lr.LinearLR(optimizer, 0.1), lr.CosineAnnealingLR(optimizer, 3)], [2])


SCHEDULERS = [  # In five epochs of three updates, with a plain loop's scheduler, and the updates between its steps.
    ({"scheduler": "OneCycleLR"}, partial(lr.OneCycleLR, max_lr=0.1, total_steps=15), 1),
    ({"scheduler": partial(lr.OneCycleLR, epochs=6, steps_per_epoch=3)}, lambda o: lr.OneCycleLR(o, 0.1, 18), 1),
    ({"scheduler": "CyclicLR", "scheduler.base_lr": 0.01}, partial(lr.CyclicLR, base_lr=0.01, max_lr=0.1), 1),
    ({"scheduler": lr.CosineAnnealingLR}, partial(lr.CosineAnnealingLR, T_max=5), 3),
    ({"scheduler": "CosineAnnealingLR", "scheduler.interval": "update"}, partial(lr.CosineAnnealingLR, T_max=15), 1),
    ({"scheduler": "PolynomialLR", "scheduler.interval": "update"}, partial(lr.PolynomialLR, total_iters=15), 1),
    ({"scheduler": "LinearLR", "scheduler.interval": "update"}, lr.LinearLR, 1),
    ({"scheduler": "MultiStepLR", "scheduler.milestones": [1, 3]}, partial(lr.MultiStepLR, milestones=[1, 3]), 3),
    ({"scheduler": lambda opt: lr.StepLR(opt, 2, 0.5)}, partial(lr.StepLR, step_size=2, gamma=0.5), 3),
    ({"scheduler": partial(lr.LambdaLR, lr_lambda=lambda n: 0.5**n)}, partial(lr.ExponentialLR, gamma=0.5), 3),
    ({"scheduler": warm_then_cosine}, warm_then_cosine, 3),
]


@pytest.mark.parametrize(("keys", "build", "every"), SCHEDULERS)
def test_a_scheduler_gives_the_rates_and_momenta_of_a_plain_loop(keys, build, every):
    ours = torch.optim.Adam(linear().parameters(), 0.1)
    theirs = copy.deepcopy(ours)
    scheduler = build(theirs)
    factors = configured(keys).scheduler.build().factors(ours, [0.1], 3, 5, "max", iter(()))
    for step, factor in enumerate(itertools.islice(factors, 15), 1):
        assert 0.1 * factor == pytest.approx(theirs.param_groups[0]["lr"])
        assert ours.param_groups[0]["betas"] == theirs.param_groups[0]["betas"]
        theirs.step()
        if step % every == 0:
            scheduler.step()


@pytest.mark.parametrize(
    ("keys", "column", "sign"),
    [
        ({}, "val_accuracy", 1),
        ({"trainer.select": "val_loss"}, "val_loss", -1),
        ({"data.val_fraction": 0}, "train_loss", -1),
    ],
)
def test_the_plateau_follows_the_selected_metric(keys, column, sign):
    keys = {"optimizer": "adam", "optimizer.lr": 1, "scheduler": "plateau", "scheduler.patience": 0} | keys
    rate, best = 1, -1e9
    for row in fit(keys | {"trainer.epochs": 6}).history:
        assert row["learning_rate"] == rate
        rate, best = (rate, sign * row[column]) if sign * row[column] > best else (rate / 2, best)
    assert rate < 1


@pytest.mark.parametrize("keys", [{"scheduler": "OneCycleLR"}, {"scheduler": "plateau", "scheduler.patience": 0}])
def test_a_run_resumes_exactly_from_within_an_epoch(keys):
    keys = keys | {"optimizer": "Adamax", "optimizer.lr": 0.5, "trainer.checkpoint_minutes": 0}
    whole, resumed = [], []
    fit(keys, "whole", on_step=whole.append)
    with pytest.raises(ZeroDivisionError):
        fit(keys, on_step=lambda values: 1 / (values["step"] - 11))
    fit(keys, on_step=resumed.append)
    assert resumed == whole[10:]
    assert whole[10]["learning_rate"] != whole[0]["learning_rate"]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"scheduler": "OneCycleLR", "scheduler.total_steps": 5}, "ends after 5 of 12 steps"),
        ({"scheduler": "ReduceLROnPlateau", "scheduler.mode": "min"}, "needs max"),
        ({"scheduler": "ReduceLROnPlateau", "scheduler.interval": "update"}, "only an epoch has a score"),
        ({"scheduler": "plateau", "scheduler.factor": 2}, "Factor should be"),
        ({"scheduler": lr.StepLR(torch.optim.SGD([torch.zeros(1)]), 1)}, "builds each scheduler itself"),
    ],
)
def test_a_scheduler_that_does_not_fit_is_refused(keys, reason):
    with pytest.raises(InputError, match=reason):
        fit(keys)


def test_the_command_takes_the_names_with_pytorchs_defaults():
    small = "model=mlp model.hidden=[4] backend=reference trainer.epochs=2 data.train_limit=64 data.test_limit=8"
    main(["train", *small.split(), "optimizer=RMSprop", "scheduler=StepLR", "scheduler.step_size=1", "run_dir=run"])
    assert read_config(folder := Path("run"))["optimizer"]["alpha"] == 0.99
    assert [row["learning_rate"] for row in read_epochs(folder)] == pytest.approx([0.01, 0.001])
    assert snn.load("run").spec.config["scheduler"]["step_size"] == 1  # It needs no trust.


def test_a_target_has_pytorchs_defaults_and_not_those_of_the_option_that_it_replaces():
    for given, decay in (({}, 0), ({"optimizer.weight_decay": 0.05}, 0.05)):
        optimizer = configured({"optimizer._target_": "torch.optim.Adam"} | given).optimizer.build(model=linear())
        assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]) == (1e-3, decay)


def test_a_schedule_may_give_a_tensor():
    run = fit({"scheduler": partial(lr.LambdaLR, lr_lambda=lambda n: torch.tensor(0.5) ** n), "trainer.epochs": 2})
    assert [row["learning_rate"] for row in run.history] == pytest.approx([2e-3, 1e-3])
