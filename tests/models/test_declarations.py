"""A model says which is its readout, and what takes no weight decay."""

import numpy as np
import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError
from snn.models.network import find_readout
from snn.optim import optimizers
from snn.registry import PARTS


class HeadFirst(nn.Module):
    readout_name = "head"
    skips_weight_decay = ("position", "stem")

    def __init__(self, num_classes):
        super().__init__()
        self.head, self.position = nn.Linear(8, num_classes), nn.Parameter(torch.ones(2, 2))
        self.stem, self.stem2 = nn.Conv2d(1, 2, 14, 14), nn.Conv2d(2, 2, 1)

    def forward(self, x):
        return self.head((self.stem2(self.stem(x.flatten(0, 1))) + self.position).flatten(1)).unflatten(0, x.shape[:2])


class Watched(HeadFirst):
    def __init__(self, num_classes, **keys_of_mlp):
        super().__init__(num_classes)
        self.neuron = snn.LIF(0.1)

    def forward(self, x):
        return self.neuron(super().forward(x))


@pytest.mark.parametrize("family", PARTS["model"])
def test_a_shipped_models_readout_holds_all_that_depends_on_the_classes(family):
    with torch.device("meta"):
        model, other = (PARTS["model"][family](num_classes=classes) for classes in (3, 5))
    resized = [key for key, value in model.state_dict().items() if value.shape != other.state_dict()[key].shape]
    resized += {"delay_mlp": ["fc3.sigma"]}.get(family, [])  # New delays start with wide taps.
    assert resized == [key for key in model.state_dict() if key.startswith(f"{find_readout(model)}.")]


def test_init_from_starts_the_declared_readout_anew(train, folder):

    own = (f"+model._target_={__name__}.Watched", "trainer.epochs=1")
    train(*own, run_dir="old")
    x, y = np.random.default_rng(0).integers(256, size=(100, 28, 28), dtype=np.uint8), np.arange(100) % 3
    np.savez("x.npz", x_train=x, y_train=y, x_test=x[:50], y_test=y[:50])
    train(*own, "data=arrays", "data.root=x.npz", "init_from=old", "optimizer.lr=0")
    old, new = folder("old").weights("best.pt"), folder("run").weights()
    assert [key for key in old if not torch.equal(old[key], new[key])] == ["body.head.weight", "body.head.bias"]


@pytest.mark.parametrize("make", [optimizers.adamw, optimizers.muon, optimizers.sgd])
def test_what_is_declared_takes_no_weight_decay(make):
    layers = {"body": HeadFirst(3), "readout": snn.OverTime(nn.Linear(3, 3))}
    model = snn.models.Network(layers, (1, 28, 28), 2, skips_weight_decay=["readout.0.weight"])
    decay = {p: group["weight_decay"] for group in make(model).param_groups for p in group["params"]}
    assert [key for key, p in model.named_parameters() if decay[p]] == ["body.head.weight", "body.stem2.weight"]


@pytest.mark.parametrize("options", [{"readout_name": "fc"}, {"skips_weight_decay": ["fc"]}], ids=str)
def test_a_wrong_name_is_refused(options):
    with pytest.raises(InputError, match=f"^{next(iter(options))}.*'fc'"):
        snn.models.Network({"fc1": snn.OverTime(nn.Linear(3, 3))}, (3,), 2, **options)


def test_a_backbones_readout_is_not_the_models():
    layers = {"backbone": snn.models.mlp(4, (), hidden=[8]), "head": snn.OverTime(nn.Linear(10, 3))}
    assert find_readout(snn.models.Network(layers, (4,), 4)) == "head.0"
