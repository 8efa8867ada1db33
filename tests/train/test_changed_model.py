"""A callback gives the model other tensors in the middle of a run."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import snn
from snn.train.progress import Progress

X, Y = torch.linspace(-20, 20, 128).view(32, 4).sin(), torch.arange(32) % 2


@pytest.fixture(autouse=True)
def _the_first_epoch_is_best(monkeypatch):
    monkeypatch.setattr(Progress, "_merits", lambda self, metric: [-row["epoch"] for row in self.epochs])


def network():
    torch.manual_seed(0)
    return snn.Sequential(nn.Linear(4, 6), snn.LIF(0.3, backend="reference"), nn.Linear(6, 2))


def fit(folder, net, actions, keys=(), model=None):
    config = {"trainer.epochs": 3, "data.batch_size": 8, "precision": "fp32", "run_dir": folder, **dict(keys)}
    return snn.fit(
        config, model=model or net, data=((X, Y),) * 2, on_epoch=lambda row: actions.get(row["epoch"], id)(net)
    )


def halve(net):
    prune.l1_unstructured(net[0], "weight", 0.5)


def interrupt(net):
    raise ZeroDivisionError


def loss_of(model, run):
    return F.cross_entropy(model(run.model.preprocess(X)), Y).item()


@pytest.mark.parametrize(("epoch", "keys"), [(2, {}), (3, {}), (2, {"trainer.ema_decay": 0.9})])
def test_pruning_after_the_best_epoch_gives_a_pruned_run(tmp_path, epoch, keys):
    run = fit(tmp_path, net := network(), {epoch: halve}, keys)
    assert run.results["best_epoch"] == 3
    for model in (run.model, snn.load(tmp_path), snn.load(tmp_path, model=network())):
        assert (model.body[0].weight == 0).sum() == 12
        assert loss_of(model, run) == pytest.approx(run.results["test_loss"])
    assert run.model.body is net


@pytest.mark.parametrize("built_by_the_trainer", [False, True])
def test_a_parametrisations_new_parameters_learn(tmp_path, built_by_the_trainer):
    nets, seen = [], []

    def build():
        nets.append(network())
        return nets[-1]

    def normalise(_):
        seen.append(parametrizations.weight_norm(nets[-1][0]).weight.detach().clone())

    run = fit(tmp_path, None, {1: normalise}, model=build if built_by_the_trainer else build())
    assert not torch.allclose(run.model.body[0].weight, seen[0])
    assert loss_of(run.model, run) == pytest.approx(run.results["test_loss"])


def test_a_pruned_run_resumes_from_a_new_module(tmp_path):
    whole = fit(tmp_path / "whole", network(), {1: halve})
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path / "run", network(), {1: halve, 2: interrupt})
    fit(tmp_path / "run", network(), {})
    weights = [torch.load(folder / "last.pt")["state_dict"] for folder in (whole.folder, tmp_path / "run")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_patience_counts_from_the_pruning_though_an_earlier_epoch_scored_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(Progress, "_merits", lambda self, metric: [90, 92, 93, 90, 90, 90, 90, 90][: len(self.epochs)])
    run = fit(tmp_path, network(), {3: halve}, {"trainer.epochs": 8, "trainer.patience": 2, "data.val_fraction": 0.25})
    assert run.results["epochs"] == 6


def test_loading_a_pruned_run_leaves_no_autograd_graph(tmp_path):
    """It would tie the gradient to the default CUDA stream, which cannot be captured."""
    layer = snn.load(fit(tmp_path, network(), {1: halve}).folder, model=network()).body[0]
    assert layer.weight.grad_fn is None
    assert torch.equal(layer.weight, layer.weight_orig * layer.weight_mask)


def test_the_average_of_the_weights_keeps_a_mask_of_zeros_and_ones(tmp_path):
    fit(tmp_path, network(), {1: halve, 2: halve}, {"trainer.ema_decay": 0.9})
    assert sorted(torch.load(tmp_path / "last.pt")["state_dict"]["body.0.weight_mask"].flatten()) == [0] * 18 + [1] * 6
