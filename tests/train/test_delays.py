"""Delays and a learnt readout in the trainer."""

import numpy as np
import pytest
import torch

import snn

KEYS = (
    "model=delay_mlp model.max_delay=4 model.anneal_epochs=2 model.readout_leak=0.5 model.learn_readout_leak=true "
    "data=arrays data.layout=NTF data.batch_size=8 data.train_limit=null data.test_limit=null timesteps=12 norm=bn"
)


def data(path, classes):
    x, y = np.random.default_rng(0).normal(size=(20, 12, 5)), np.arange(20) % classes
    np.savez(path, x_train=x, y_train=y, x_test=x[:4], y_test=y[:4])
    return f"data.root={path}"


def test_sigma_falls_and_a_resumed_run_is_the_same(train, before_step, folder, tmp_path):
    keys, seen = (*KEYS.split(), data(tmp_path / "x.npz", 2), "trainer.epochs=3", "trainer.ema_decay=0.5"), []
    for number in (1, 3, 5):
        before_step(number, lambda step: seen.append(step.model.fc1.sigma.item()))
    train(*keys, run_dir="whole")
    assert seen == pytest.approx([2, 1, 0.5])

    def fail(step):
        raise RuntimeError("power cut")

    before_step(4, fail)
    with pytest.raises((RuntimeError, SystemExit)):
        train(*keys)
    train(*keys)
    torch.testing.assert_close(folder("run").weights(), folder("whole").weights(), rtol=0, atol=0)
    assert folder("run").weights()["fc1.sigma"] < 1  # The average follows too.


def test_a_new_class_starts_its_learnt_leak_anew(train, before_step, tmp_path):
    train(*KEYS.split(), data(tmp_path / "x.npz", 2), "trainer.epochs=1", run_dir="old")
    start = {}
    before_step(1, lambda step: start.update({key: v.clone() for key, v in step.model.state_dict().items()}))
    train(*KEYS.split(), data(tmp_path / "y.npz", 3), "trainer.epochs=1", "init_from=old")
    assert torch.equal(start["fc1.delay"], snn.load("old").fc1.delay)
    log_tau = start["fc3.integrator.log_tau"]
    assert torch.equal(log_tau[:2], snn.load("old").fc3.integrator.log_tau)
    assert torch.exp(-1 / log_tau[2].exp()).item() == pytest.approx(0.5)
