"""``trainer.epochs=0``."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError
from snn.report.runs import find_runs

GIVEN = {"trainer__epochs": 0, "backend": "reference"}


def network(seed=0):
    """With statistics that no data would give it."""
    torch.manual_seed(seed)
    norm = nn.BatchNorm1d(8)
    norm.running_mean.normal_()
    return snn.Sequential(snn.OverTime(nn.Linear(6, 8), norm), snn.LIF(0.3), nn.Linear(8, 3))


def test_a_module_is_scored_as_it_is(fit, arrays):
    net = network().requires_grad_(False)
    before, (x, y) = copy.deepcopy(net.state_dict()), arrays[1]
    run = fit(model=net, **GIVEN)
    saved = snn.load("run")
    for weights in (net.state_dict(), saved.body.state_dict()):
        torch.testing.assert_close(weights, before, rtol=0, atol=0)
    logits = net(saved.preprocess(x).expand(4, -1, -1)).mean(0)
    assert run.results["test_loss"] == pytest.approx(nn.functional.cross_entropy(logits, y).item())
    assert (run.history, run.results["epochs"], run.results["val_accuracy"]) == ([], 0, None)
    (found,) = find_runs([Path("run")])
    assert (found.status, found.reason) == ("finished", "")


def test_other_weights_are_another_run_and_are_never_overwritten(fit):
    results, other = fit(model=network(), **GIVEN).results, network(1)
    assert fit(model=network(), **GIVEN).results == results
    with pytest.raises(InputError, match="another version of model"):
        fit(model=other, **GIVEN)
    torch.testing.assert_close(other.state_dict(), network(1).state_dict())
    Path("run/results.json").unlink()
    assert fit(model=network(), **GIVEN).results == results


def test_a_runs_weights_keep_their_scores_and_get_no_new_readout(fit):
    first = fit("first", backend="reference").results
    fit("given", finetune="first", **GIVEN)
    given = json.loads(Path("given/results.json").read_text())
    for key in ("test_loss", "val_loss", "val_accuracy", "firing_rates"):
        assert given[key] == first[key]
    with pytest.raises(InputError, match="does not know"):
        fit("more", finetune="first", data=((torch.randn(40, 6), torch.arange(40) % 4),) * 2, **GIVEN)


def test_weights_with_no_record_are_never_scored_on_what_came_for_training(fit, arrays):
    fit(model=(net := network()), **GIVEN)
    for number, source in enumerate(({"model": net}, {"finetune": "run"})):  # That run has held nothing out from them.
        assert fit(f"again{number}", **source, **GIVEN).results["val_loss"] is None
    for keys in ({"data": arrays[0]}, {"data": arrays[0], "data__folds": 2, "data__fold": 0}):
        with pytest.raises(InputError, match="may have learnt from"):
            fit("drawn", model=network(), **keys, **GIVEN)
