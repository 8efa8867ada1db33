"""Optimisers of PyTorch's, and losses with arguments of their own."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn
from snn.errors import InputError

X, Y = torch.linspace(-2, 2, 32).view(8, 4).sin(), torch.arange(8) % 2


@pytest.fixture
def fit(tmp_path):
    def run(config, model=None):
        keys = {"trainer.epochs": 2, "data.val_fraction": 0, "scheduler": "constant", "precision": "fp32"}
        return snn.fit(keys | {"run_dir": tmp_path / "run"} | config, model=model or net(), data=((X, Y), (X, Y)))

    return run


def net():
    torch.manual_seed(0)
    return snn.Sequential(nn.Linear(4, 6), snn.LIF(threshold=0.3, backend="reference"), nn.Linear(6, 2))


def entropy(steps, labels):
    return F.cross_entropy(steps.mean(0), labels)


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"optimizer": torch.optim.Adamax}, torch.optim.Adamax),
        ({"optimizer": torch.optim.Rprop, "optimizer.lr": 0.02}, partial(torch.optim.Rprop, lr=0.02)),
        ({"optimizer": (sgd := partial(torch.optim.SGD, lr=0.5, momentum=0.5, weight_decay=0.1))}, sgd),
        ({"optimizer": lambda params: torch.optim.RMSprop(params, 0.03)}, partial(torch.optim.RMSprop, lr=0.03)),
        ({"optimizer": lambda p: torch.optim.RMSprop(p, 0.03)}, partial(torch.optim.RMSprop, lr=0.03)),
    ],
)
def test_an_optimiser_of_pytorchs_steps_as_in_a_plain_loop(fit, config, kind):
    ours, plain = net(), net()
    x = fit(config | {"loss": entropy}, ours).model.preprocess(X).expand(4, 8, 4)
    matrices, others = ([p for p in plain.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
    optimizer = kind([{"params": matrices}, {"params": others, "weight_decay": 0}])
    for _ in range(2):
        optimizer.zero_grad()
        entropy(plain(x), Y).backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def test_its_run_opens_and_goes_on_without_trust(fit):
    config = {"optimizer": torch.optim.NAdam, "optimizer.betas": [0.8, 0.9], "optimizer.threshold_lr": 0}
    fit(config | {"trainer.epochs": 1})
    assert snn.load(fit(config).folder).body[1].threshold.item() == pytest.approx(0.3)


def weighted(steps, labels, weight):
    return weight * entropy(steps, labels)


def by_keyword(steps, labels, scale=1.0, *, weight):
    return scale * weighted(steps, labels, weight)


class Weighted(nn.Module):
    def forward(self, steps, labels, weight):
        return weighted(steps, labels, weight)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"loss": weighted}, "loss.weight has no value"),
        ({"loss": by_keyword}, "loss.weight has no value"),
        ({"loss": partial(by_keyword, scale=torch.ones(()))}, "loss.weight has no value"),
        ({"loss": Weighted}, "The loss needs weight"),
        ({"loss": Weighted()}, "The loss needs weight"),
        ({"optimizer": torch.optim.LBFGS}, "LBFGS.step needs a closure"),
        ({"optimizer": torch.optim.Adam, "optimizer.eps": -1}, "Invalid epsilon"),
        ({"scheduler": torch.optim.lr_scheduler.StepLR}, "scheduler.step_size has no value"),
    ],
)
def test_the_argument_that_is_missing_is_named(fit, config, reason):
    with pytest.raises(InputError, match=reason):
        fit(config)


@pytest.mark.parametrize("loss", [torch.nn.CrossEntropyLoss(), torch.nn.functional.cross_entropy])
def test_pytorchs_cross_entropy_is_told_of_the_time_axis(fit, loss):
    with pytest.raises(InputError, match=r"steps\.mean\(0\)"):
        fit({"loss": loss})


def test_a_key_supplies_it(fit):
    assert fit({"loss": by_keyword, "loss.weight": 0, "trainer.epochs": 1}).history[0]["train_loss"] == 0


def test_a_key_of_distillation_needs_a_word_on_the_teacher(fit):
    with pytest.raises(InputError, match=r"distill\.weight has no effect without a teacher"):
        fit({"distill.weight": 0.5})
    assert fit({"distill.weight": 0.5, "teacher": None}).results["epochs"] == 2
