import pytest
import torch

import snn

SMALL = {"trainer.epochs": 2, "data.batch_size": 16, "data.val_fraction": 0.2, "precision": "fp32", "device": "cpu"}


@pytest.fixture(autouse=True)
def _quickly(monkeypatch, tmp_path):
    """In an empty folder, and with no pictures for TensorBoard."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snn.train.loop.snapshot", lambda *_: ({}, {}))


@pytest.fixture
def arrays():
    """Three classes of six features, as ``(x, y)`` for training and for the test."""
    y = torch.arange(60) % 3
    x = torch.randn(60, 6, generator=torch.Generator().manual_seed(1)) + 2 * torch.eye(6)[y]
    return (x[:40], y[:40]), (x[40:], y[40:])


@pytest.fixture
def fit(arrays):
    """``snn.fit`` for two epochs of two steps on ``arrays``. ``a__b`` stands for the key ``a.b``."""

    def run(run_dir="run", *, model=None, data=arrays, on_epoch=None, trust=False, **keys):
        built = model is not None or "finetune" in keys
        config = SMALL | ({} if built else {"model": "mlp", "model.hidden": [8]}) | {"run_dir": run_dir}
        config |= {key.replace("__", "."): value for key, value in keys.items()}
        return snn.fit(config, model=model, data=data, on_epoch=on_epoch, trust=trust)

    return run
