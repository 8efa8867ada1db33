"""Every option of every config group trains. A new option is found by its file."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import snn
from snn.cli.overrides import CONFIGS
from snn.config.parts import PARTS
from tests.data.conftest import cache, refused_hosts  # noqa: F401
from tests.data.sources import test_cifar, test_fashion, test_folder, test_nmnist, test_tonic

OPTIONS = sorted(f"{path.parent.name}={path.stem}" for path in CONFIGS.glob("*/*.yaml"))
SHORT = (
    "backend=reference trainer.epochs=1 data.train_limit=36 data.test_limit=4 data.val_fraction=0 data.batch_size=12"
)


def write_arrays(path, *shape):
    x, y = np.random.default_rng(0).normal(size=(12, *shape)), np.arange(12) % 3
    np.savez(path, x_train=x, y_train=y, x_test=x[:4], y_test=y[:4])
    return f"data.root={path}"


def write_data(data, root, monkeypatch):
    """A few samples where the reader of the config node ``data`` looks for them. Returns the overrides."""
    name = data["dataset"] if data["name"] == "tonic" else data["name"]
    if data["name"] == "tonic":
        monkeypatch.setattr(getattr(pytest.importorskip("tonic").datasets, name), "_check_exists", lambda self: True)
    if name == "arrays":
        return [write_arrays(root / "x.npz", 7)]
    if name == "torchvision":
        test_fashion.write(root / data["dataset"] / "raw")
    else:
        writers = {
            "fashion_sample": lambda: None,
            "fashion_mnist": lambda: test_fashion.write(root),
            "mnist": lambda: test_fashion.write(root),
            "cifar10": lambda: test_cifar.write(root, "cifar-10-binary"),
            "cifar100": lambda: test_cifar.write(root, "cifar-100-binary"),
            "folder": lambda: test_folder.write(root),
            "nmnist": lambda: test_nmnist.write(root),
            "NMNIST": lambda: test_nmnist.write(root / "NMNIST"),
            "DVSGesture": lambda: test_tonic.write_dvs_gesture(root),
            "SHD": lambda: test_tonic.write_shd(root),
            "CIFAR10DVS": lambda: test_tonic.write_cifar10_dvs(root, monkeypatch),
        }
        assert name in writers, f"Add a writer of a few samples of {name} here."
        writers[name]()
    return [f"data.root={root}"]


def data_of(option):
    """The ``data`` node that an option chooses, by itself or in its defaults."""
    group, name = option.split("=")
    node = yaml.safe_load((CONFIGS / group / f"{name}.yaml").read_text())
    if group == "data":
        return node["data"]
    chosen = [entry["override /data"] for entry in node.get("defaults", []) if "override /data" in entry]
    return data_of(f"data={chosen[0] if chosen else 'fashion_sample'}")


@pytest.mark.parametrize("option", OPTIONS)
def test_it_trains(option, train, tiny, tmp_path, monkeypatch, before_step):
    (root := tmp_path / "data").mkdir()
    overrides = [*SHORT.split(), *write_data(data_of(option), root, monkeypatch), option]
    if option.startswith("experiment="):  # With its own model, which the fixture's would replace.
        defaults = yaml.safe_load((CONFIGS / f"{option.replace('=', '/')}.yaml").read_text()).get("defaults", [])
        overrides += [f"model={entry['override /model']}" for entry in defaults if "override /model" in entry]
        overrides += ["timesteps=2"]
    start = {}
    before_step(1, lambda stepper: start.update({k: v.clone() for k, v in stepper.model.named_parameters()}))
    results = train(*overrides, "model.init_gain=3", "optimizer.weight_decay=0")
    model = snn.load("run")
    first, weight = next((key, value) for key, value in model.named_parameters() if value.dim() > 1)
    assert results["test_samples"] > 0
    assert weight.isfinite().all()
    assert not torch.equal(weight, start[first])


def test_every_built_in_part_has_a_config_file():
    assert {f"{group}={name}" for group, table in PARTS.items() for name in table} <= set(OPTIONS)


@pytest.mark.parametrize(
    "overrides",
    [
        "model=rsnn neuron=alif norm=tab encoder=delta neuron.per_channel=true loss.rate_penalty=0.1",
        "model=rsnn neuron=rlif norm=tebn model.hidden=[80,80] neuron.threshold=[0.5,1] surrogate.sharpness=[1,2]",
        "model=mlp neuron=plif norm=bn model.readout_leak=0.5 model.dropout=0.1 trainer.ema_decay=0.9"
        " neuron.threshold=0.3",
    ],
)
def test_options_combine_on_sequences(train, tmp_path, overrides):
    sequences = write_arrays(tmp_path / "x.npz", 4, 7)
    results = train(
        *SHORT.split(), "data=arrays", sequences, "data.layout=NTF", "data.batch_size=4", *overrides.split()
    )
    assert results["firing_rate"] > 0
    assert snn.load("run")(torch.randn(4, 2, 7)).shape == (2, 3)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("model=rsnn neuron=psn", "cannot be recurrent"),
        ("model=rsnn neuron=relu", "cannot be recurrent"),
        ("neuron=alif backend=cpu", "has no kernel for neuron=alif"),
        ("neuron=psn +neuron.per_channel=true", "does not go with neuron=psn"),
        ("neuron=if +neuron.leak=0.5", "neuron.leak is not a key"),
        ("neuron=plif neuron.tau=1", "neuron.tau=1.0 is out of range"),
        ("model.dropout=1", "model.dropout=1.0 would drop everything"),
        ("model.readout_leak=2", "model.readout_leak=2.0 is out of range"),
    ],
)
def test_what_cannot_go_together_is_refused_before_data_loads(train, refusal, monkeypatch, overrides, reason):
    monkeypatch.setattr("snn.train.fit.load_splits", lambda config: pytest.fail("data was loaded"))
    assert reason in refusal(train, *overrides.split(), run_dir=None)
    assert not list(Path().glob("checkpoints/*"))


@pytest.mark.parametrize(("option", "reason"), [("model=vgg16", "model=mlp"), ("encoder=latency", "encoder=delta")])
def test_what_does_not_suit_the_data_is_refused(train, refusal, tmp_path, option, reason):
    sequences = write_arrays(tmp_path / "x.npz", 4, 7)
    assert reason in refusal(train, *SHORT.split(), "data=arrays", sequences, "data.layout=NTF", option)
