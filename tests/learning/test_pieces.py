"""Rules that take the steps in pieces: on padded batches, and with norms that pool the steps."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn
from tests.learning.plain import LEAK, SLOPE, straight, surrogate

LENGTHS, LABELS, T = torch.tensor([5, 2, 3, 5, 1, 4]), torch.arange(6) % 2, 5
ONE_UPDATE = {"optimizer": "sgd", "optimizer.lr": 1, "optimizer.weight_decay": 0, "scheduler": "constant"}
ONE_UPDATE |= {"trainer.epochs": 1, "data.val_fraction": 0, "precision": "fp32", "loss.label_smoothing": 0}


def network(norm=None, backend="reference"):
    options = {"leak": LEAK, "surrogate": snn.surrogate.Sigmoid(SLOPE), "relative": False, "learn_threshold": False}
    neuron = snn.LIF(0.3, norm=norm, backend=backend, **options)
    return snn.Sequential(snn.OverTime(nn.Linear(3, 8)), neuron, snn.OverTime(nn.Linear(8, 2)))


@pytest.fixture
def fit(tmp_path):
    def run(net, x, keys, y=LABELS):
        return snn.fit(ONE_UPDATE | {"run_dir": tmp_path / "run"} | keys, model=net, data=((x, y), (x, y)))

    return run


def one_sample(net, x, label, rule, window):
    """Its loss, as if nothing else were in the batch, from the rule's equations."""
    (first,), _, (last,) = net
    membrane, trace, rho, loss, outputs, slopes, spikes = torch.zeros(8), 0, 0, 0, [], [], []
    for step, row in enumerate(x, 1):
        distance = (charge := LEAK * membrane + first(row)) - 0.3
        fired = straight((distance > 0).float(), torch.sigmoid(SLOPE * distance))
        membrane, trace, rho = charge - 0.3 * fired.detach(), LEAK * trace + fired.detach(), 1 + LEAK * rho
        outputs.append(straight(last(fired), last(straight(trace, fired))) if rule == "ottt" else last(fired))
        slopes.append(rho * surrogate(distance.detach()))
        spikes.append(fired)
        if step % window == 0 or step == len(x):
            loss = loss + F.cross_entropy(torch.stack(outputs).mean(0), label) * len(outputs) / len(x)
            membrane, outputs = membrane.detach(), []
    if rule == "rate":
        rate = straight(torch.stack(spikes).mean(0), torch.stack(slopes).mean(0) * first(x.mean(0)))
        return F.cross_entropy(last(rate), label)
    return loss


@pytest.mark.parametrize(
    ("rule", "window", "backend"),
    [
        *(("truncated", 2, "reference"), ("sltt", 1, "reference"), ("ottt", 1, "reference"), ("rate", 1, "reference")),
        pytest.param("rate", 1, "cpu", marks=pytest.mark.slow),
    ],
)
def test_a_padded_batch_has_the_mean_gradient_of_its_samples(fit, rule, window, backend):
    net, x = network(backend=backend), [torch.randn(length, 3) for length in LENGTHS]
    plain = copy.deepcopy(net)
    run = fit(net, x, {"rule": rule} | ({"rule.window": window} if rule == "truncated" else {}))
    for sample, label in zip(x, LABELS, strict=True):
        (one_sample(plain, run.model.preprocess(sample), label, rule, window) / len(x)).backward()
    torch.testing.assert_close([*net.parameters()], [p - p.grad for p in plain.parameters()])
    assert all(p.grad.abs().max() > 1e-3 for p in plain.parameters())


def test_without_a_memory_padded_steps_train_as_under_bptt(fit, tmp_path):
    """With BNTT, the penalty, and a target at each step."""
    x = [torch.randn(length, 3) for length in (5, 5, 5, 2, 3, 4)]
    nets = [net := network(snn.BNTT(8, T)), copy.deepcopy(net)]
    for net, rule in zip(nets, ("sltt", "bptt"), strict=True):
        net[1].leak.zero_()
        keys = {"rule": rule, "task": "per_step", "loss.rate_penalty": 0.5, "run_dir": tmp_path / rule}
        fit(net, x, keys, [(sample[:, 0] > 0).long() for sample in x])
    torch.testing.assert_close(*(net.state_dict() for net in nets), rtol=1e-4, atol=1e-5)


def test_one_long_series_trains_whatever_its_rows(tmp_path):
    (tmp_path / "a.csv").write_text("\n".join(["a,b", *(f"{t % 7},{(t + 2) % 7}" for t in range(203))]))
    config = {"data": "csv", "data.root": tmp_path / "a.csv", "data.target": "b", "task": "regression", "timesteps": 8}
    config |= {"rule": "truncated", "rule.window": 3, "trainer.epochs": 1, "model.hidden": [4], "backend": "reference"}
    assert snn.fit(config | {"run_dir": tmp_path / "run"}).results["test_mse"] < 100


@pytest.mark.parametrize(
    ("rule", "window", "norm"),
    [
        *(("sltt", 1, snn.TdBN), ("ottt", 1, partial(snn.TEBN, timesteps=T))),
        *(("rate", 1, snn.BatchNorm), ("truncated", 2, snn.TdBN)),
    ],
)
def test_evaluation_normalises_each_piece_as_training_did(fit, rule, window, norm):
    net, x = network(norm(8)), torch.randn(32, T, 3) + torch.arange(T)[:, None]
    run = fit(net, x, {"rule": rule, "data.layout": "NTF"}, torch.arange(32) % 2)
    currents = net[0](run.model.preprocess(x.transpose(0, 1))).detach()
    pieces = [(piece, piece.flatten(0, 1)) for piece in currents.split(window)]
    expected = torch.cat([(piece - rows.mean(0)) / (rows.var(0) + 1e-5).sqrt() for piece, rows in pieces])
    expected = expected * net[1].norm.weight * getattr(net[1].norm, "gain", 1) + net[1].norm.bias
    expected = expected * getattr(net[1].norm, "step_weight", torch.ones(T))[:, None, None]
    torch.testing.assert_close(snn.load(run.folder).body[1].norm(currents), expected, rtol=1e-4, atol=1e-5)


def test_such_a_model_takes_any_length_and_goes_anywhere_but_into_fixed_weights(fit, tmp_path, caplog):
    net, x = network(snn.TdBN(8)), [torch.randn(length, 3) for length in (3, 3, 3, 3, 2, 1)]
    run = fit(net, x, {"rule": "sltt", "timesteps": T})
    longer = torch.randn(1, 4, 8).expand(9, 4, 8)
    normalised = net[1].norm(longer)
    assert not torch.allclose(normalised[1], normalised[2])
    torch.testing.assert_close(normalised[3:], normalised[2].expand(6, 4, 8))  # No sample had a fourth step.
    fresh = network(snn.TdBN(8))
    fresh.load_state_dict(net.state_dict())
    snn.save(run.model, tmp_path / "saved.pt")
    for other in (
        fresh.eval(),
        snn.load(tmp_path / "saved.pt").body,
        fit(network(snn.TdBN(8)), x, {"rule": "sltt", "timesteps": T}).model.body,
    ):
        torch.testing.assert_close(other[1].norm(longer), normalised)
    assert not caplog.records
    fit(net, x, {"timesteps": T, "run_dir": tmp_path / "bptt"})
    assert net[1].norm.running_mean.shape == (8,)


def test_nir_has_no_weights_for_them(train):
    pytest.importorskip("nir")
    train("rule=sltt", "norm=tdbn", "neuron.reset=hard", "trainer.epochs=1", "timesteps=2", "backend=reference")
    with pytest.raises(snn.errors.InputError, match="changes at each step"):
        snn.export("run", "model.nir")


def test_a_run_that_began_with_pooled_statistics_goes_on_with_them(fit, monkeypatch):
    x, keys = torch.randn(6, 3), {"rule": "sltt", "trainer.calibration_batches": 0}
    with monkeypatch.context() as released:
        released.setattr("snn.train.fit.shape_statistics", lambda *_: None)
        fit(network(snn.TdBN(8)), x, keys)
    assert fit(network(snn.TdBN(8)), x, keys | {"trainer.epochs": 2}).model.body[1].norm.running_mean.shape == (8,)
