"""The norms' statistics fit the weights wherever a run is scored, with no key given."""

import pytest
import torch
from torch import nn

import snn
from snn.config.objects import read_given
from snn.config.resolve import resolve
from snn.data import Batches
from snn.data.dataset import Preprocess, Split
from snn.train import calibration
from snn.train.calibration import calibrate


@pytest.mark.parametrize("norm", [snn.BNTT, snn.TdBN, snn.TAB])
@pytest.mark.parametrize("sequence", [False, True])
def test_each_norm_gets_the_mean_that_it_meets_in_eval_mode(norm, sequence):
    torch.manual_seed(0)
    model = snn.models.mlp(1, 4, timesteps=2, hidden=[8, 8], norm=norm, dropout=0.5)
    inputs = torch.randn(2000, *[2] * sequence, 1, 4, 4) + 3
    split = Split(inputs, torch.zeros(2000, dtype=torch.long), sequence)
    batches = Batches(split, Preprocess.unchanged((1, 4, 4)), batch_size=500, device="cpu")
    calibrate(model, batches, 4, "fp32", resolve(read_given({}).request(trust=False)))
    assert not any(module.training for module in model.modules())
    assert model.neuron2.norm.momentum == 0.1
    met = []
    model.fc2.register_forward_hook(lambda *call: met.append(call[2]))
    model(inputs.transpose(0, 1) if sequence else inputs)
    last = model.neuron2.norm.running_mean.view(-1, 8)[-1]
    expected = met[0][-1].mean(0) if norm is snn.BNTT else met[0].mean((0, 1))
    torch.testing.assert_close(last, expected, rtol=0, atol=2e-3)


def test_it_changes_the_statistics_and_not_the_training(train, trained, folder):
    trained("encoder=poisson")
    train("encoder=poisson", "trainer.calibration_batches=0", run_dir="plain")
    plain, calibrated = (torch.load(f"{name}/last.pt")["state_dict"] for name in ("plain", "run"))
    changed = {key for key in plain if not torch.equal(plain[key], calibrated[key])}
    assert changed == {key for key in plain if "running" in key}


def fit(model, x, tmp_path, **keys):
    """On all of ``x``, which is so little that all of it is joined."""
    y = torch.arange(len(x)) % 2
    config = {"trainer.epochs": 2, "data.batch_size": 8, "data.val_fraction": 0, "timesteps": 3, "precision": "fp32"}
    return snn.fit(config | {"run_dir": tmp_path / "run"} | keys, model=model, data=((x, y), (x, y)))


def with_norm(norm):
    layers = snn.OverTime(nn.Linear(4, 6)), norm, snn.LIF(backend="reference"), snn.OverTime(nn.Linear(6, 2))
    return snn.Sequential(*layers)


@pytest.mark.parametrize(
    ("norm", "keys"),
    [
        (snn.BatchNorm(6), {}),
        (snn.BatchNorm(6), {"trainer.ema_decay": 0.9}),
        (snn.BatchNorm(6), {"trainer.train_only": ["3"]}),  # The readout learns from each batch's statistics.
        (snn.OverTime(nn.BatchNorm1d(6)), {}),
    ],
)
def test_a_short_run_ends_with_the_statistics_of_its_weights(norm, keys, tmp_path):
    net, x = with_norm(norm), torch.randn(32, 4)
    run = fit(net, x, tmp_path, **keys)
    currents = net[0][0](run.model.preprocess(x)).repeat(3, 1)
    for weights in (net.state_dict(), torch.load(run.folder / "best.pt")["state_dict"]):
        kept = [value for key, value in weights.items() if "running" in key]
        torch.testing.assert_close(kept, [currents.mean(0), currents.var(0)])


def test_the_padding_is_no_part_of_them(tmp_path):
    net, x = with_norm(snn.BatchNorm(6)), [torch.randn(2 + n % 5, 4) for n in range(32)]
    run = fit(net, x, tmp_path, timesteps=6)
    currents = net[0][0](run.model.preprocess(torch.cat(x)))
    torch.testing.assert_close([net[1].running_mean, net[1].running_var], [currents.mean(0), currents.var(0)])


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc = nn.BatchNorm1d(4), nn.Linear(4, 2)

    def forward(self, x):
        return torch.stack([self.fc(self.norm(step + number)) for number, step in enumerate(x)])


def test_a_norm_in_the_users_loop_gets_the_mean_of_all_steps(tmp_path):
    net, x = Looping(), torch.randn(32, 4)
    run = fit(net, x, tmp_path)
    torch.testing.assert_close(net.norm.running_mean, run.model.preprocess(x).mean(0) + 1)
    assert net.norm.momentum == 0.1


class Frozen(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


def test_frozen_statistics_stay(tmp_path):
    norms = Frozen(6).eval(), nn.BatchNorm1d(6, momentum=0), nn.BatchNorm1d(6)
    fit(with_norm(snn.OverTime(*norms)), torch.randn(32, 4), tmp_path)
    assert [bool((norm.running_var == 1).all()) for norm in norms] == [True, True, False]


@pytest.mark.parametrize(("values", "joined"), [(1 << 26, 160), (3 * 3 * 40 * 6, 120), (1, 80)])
def test_the_joined_batch_is_bounded_by_its_largest_layer(values, joined, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_VALUES", values)
    net, sizes = with_norm(snn.BatchNorm(6)), []
    net[0].register_forward_hook(lambda layer, args, y: sizes.append(y.shape[1]))
    fit(net, torch.randn(200, 4), tmp_path, **{"data.batch_size": 40, "trainer.epochs": 1})
    assert max(sizes) == joined


def test_long_sequences_need_fewer_samples(tmp_path):
    net, sizes = snn.Sequential(nn.Linear(4, 2), snn.BatchNorm(2)), []
    net[0].register_forward_hook(lambda layer, args, y: sizes.append(y.shape[1]))
    fit(net, torch.randn(40, 512, 4), tmp_path, **{"timesteps": 512, "data.layout": "NTF", "trainer.epochs": 1})
    assert max(sizes) == 8192 // 512


@pytest.mark.parametrize(("keys", "late"), [({}, 2), ({"trainer.patience": 9}, 8), ({"scheduler": "constant"}, 8)])
def test_the_epochs_that_may_be_kept_get_all_samples_that_there_are(keys, late, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_FEWEST", 16)
    net, x = with_norm(snn.BatchNorm(6)), torch.randn(64, 4)
    sizes, measures = [], lambda: net[1].training and not net[0].training
    net[0].register_forward_hook(lambda layer, args, y: sizes.append(y.shape[1]) if measures() else None)
    fit(net, x, tmp_path, **{"data.batch_size": 16, "data.val_fraction": 0.25, "trainer.epochs": 8}, **keys)
    assert sizes == (8 - late) * [16] + late * [48]


@pytest.mark.parametrize(("keys", "mean"), [({}, 0), ({"trainer.calibration_augment": False}, 1)])
def test_the_samples_are_augmented_as_in_training(keys, mean, tmp_path):
    """Half of the images are mirrored, which swaps their two columns."""
    net, x = snn.Sequential(snn.OverTime(nn.Flatten(), nn.BatchNorm1d(4), nn.Linear(4, 2))), torch.zeros(128, 1, 2, 2)
    x[..., 0] = 1
    fit(net, x, tmp_path, **{"data.flip": True, "data.layout": "NCHW", "data.batch_size": 64}, **keys)
    assert net[0][1].running_mean[0].item() == pytest.approx(mean, abs=0.3)
