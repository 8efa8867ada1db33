"""A user's script, which hands its own objects to ``snn.fit``, ``snn.save`` and ``snn.load``."""

import functools

import numpy as np
import torch
from torch import nn

import snn

SHORT = {"data.batch_size": 8, "data.val_fraction": 0.25, "trainer.epochs": 2, "precision": "fp32", "device": "cpu"}
MLP = {"model": "mlp", "model.hidden": [8], "norm": "bn", "norm.momentum": 0.5}


class Gated(snn.StepNeuron):
    def __init__(self, gain: float = 1.0, **options):
        super().__init__(**options)
        self.gain = gain

    def step(self, x, state, threshold, leak):
        charge = leak * state[0] + self.gain * x
        spikes = self.fire(charge, threshold)
        return spikes, charge, (self.discharge(charge, spikes, threshold),)


def last_step_loss(steps, labels):
    return nn.functional.cross_entropy(steps[-1], labels)


def module():
    torch.manual_seed(0)
    return snn.Sequential(snn.OverTime(nn.Linear(10, 8)), snn.LIF(), snn.OverTime(nn.Linear(8, 3)))


def family():
    torch.manual_seed(0)
    return snn.models.mlp(10, (), 3, hidden=[8], neuron=functools.partial(snn.PLIF, 0.5, tau=3.0))


def vectors():
    arrays = np.load("vectors.npz")
    return (arrays["x_train"], arrays["y_train"]), (arrays["x_test"], arrays["y_test"])


def measurements():
    """Sequences of unequal length, with two named targets for each."""
    x = [sequence[: 4 + index % 3] for index, sequence in enumerate(np.load("sequences.npz")["x_train"])]
    y = [20 + 5 * sequence[0, :2] for sequence in x]
    return snn.data.from_arrays(x, y, x[:8], y[:8], layout="NTF", classes=["depth", "speed"])


FITS = {
    "runs/fit_module": lambda: ({}, {"model": module(), "data": vectors()}),
    "runs/fit_family": lambda: ({"data": "arrays", "data.root": "vectors.npz"}, {"model": family()}),
    "runs/fit_class": lambda: (MLP | {"neuron": Gated, "neuron.gain": 1.5}, {"data": vectors()}),
    "runs/fit_partial": lambda: (
        MLP | {"neuron": functools.partial(snn.LIF, leak=0.8), "loss": last_step_loss},
        {"data": vectors()},
    ),
    "runs/fit_regression": lambda: (MLP | {"task": "regression"}, {"data": measurements()}),
}


def fit(folder):
    config, objects = FITS[folder]()
    return snn.fit(SHORT | config | {"run_dir": folder}, **objects)


def save():
    model = family()
    with torch.no_grad():
        for _ in range(30):  # for the norms' statistics
            model(torch.from_numpy(vectors()[0][0]))
    snn.save(model, "checkpoints/saved_bare.pt")
    described = {"classes": ["ant", "bee", "fly"], "config": {"data": "arrays", "data.root": "vectors.npz"}}
    snn.save(model, "checkpoints/saved_described.pt", preprocess=(0.25, 0.75), **described)
    snn.save(snn.load("runs/regression"), "checkpoints/saved_loaded.pt")
    snn.save(snn.load("runs/fit_module", model=module()), "checkpoints/saved_module.pt")
    ann = snn.load("runs/qcfs")
    inputs = ann.preprocess(torch.from_numpy(vectors()[0][0]))
    snn.save(snn.convert(ann, [inputs], timesteps=4), "checkpoints/saved_conversion.pt")


def parts(source):
    """What ``snn.load`` needs to open this."""
    return {"model": module()} if "module" in source else {"neuron": Gated} if "fit_class" in source else {}
