"""Small sequences of unequal length, with something to learn for every task."""

import numpy as np

import snn

OPTIONS = (
    f"+data._target_={__name__}.signals model=rsnn model.width=0.25 norm=bn model.readout_leak=0 timesteps=12 "
    "optimizer.lr=0.03 trainer.epochs=3"
).split()


def labels(kind, x):
    if kind == "class":
        return "up" if x[:, 0].mean() > 0 else "down"
    if kind == "classes":
        return np.where(x[:, 2] > 1, -100, x[:, 0] > 0)
    numbers = np.array([300, -2]) + np.array([20, 0.01]) * x[:, :2]
    return numbers.mean(0) if kind == "number" else np.where(x[:, 2:] > 1, np.nan, numbers)


def split(kind, count):
    rng = np.random.default_rng(count)
    x = [rng.normal(size=(rng.integers(2, 10), 3)).astype(np.float32) for _ in range(count)]
    return x, [labels(kind, sequence) for sequence in x]


def signals(kind):
    return snn.data.from_arrays(*split(kind, 100), *split(kind, 21))
