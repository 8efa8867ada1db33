"""Training images a second of Diehl and Cook's network, in snn and in BindsNET, at the same number of neurons.

Both encode the images and learn from them. snn changes its weights at each spike, so its samples take turns on one
thread. BindsNET may use all threads, and adds up a batch's updates at each step. It runs as in its own two examples
(250 steps at batch 1, and 100 at batch 32), and at snn's number of steps. Its equations are closer to the paper's.
"""

import argparse
import importlib.util
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from torch import Tensor

import snn
from benchmarks import tables
from benchmarks.race import paired_ratio, take_turns
from snn.data.sources.mnist import load_fashion_sample, load_mnist

STEPS, BATCH = 12, 100  # as in experiment=stdp_mnist
THEIRS = ((250, 1), (100, 32), (STEPS, 1), (STEPS, 32))  # steps and batch size
Train = Callable[[Tensor, Tensor], None]
"""On one batch of images from 0 to 1, with their labels."""


def ours(neurons: int) -> Train:
    model = snn.models.diehl_cook(timesteps=STEPS, neurons=neurons)
    return lambda images, labels: model.vote.label(model.neuron1(model.encoder(images.flatten(1), STEPS)), labels)


def bindsnet(neurons: int, steps: int) -> Train:
    """With the settings of its MNIST examples, but with no monitors and no labelling, which would only slow it."""
    if "bindsnet" not in sys.modules:
        if (spec := importlib.util.find_spec("bindsnet")) is None:
            sys.exit("error: BindsNET is not installed: pip install --no-deps bindsnet")
        sys.modules["bindsnet"] = importlib.util.module_from_spec(spec)  # Its __init__ needs Gymnasium and OpenCV.
    from bindsnet.network import Network  # noqa: F401, I001  Its modules import each other, and only in this order.
    from bindsnet.encoding import poisson
    from bindsnet.models import DiehlAndCook2015

    network = DiehlAndCook2015(784, n_neurons=neurons, inh=120, inpt_shape=(1, 28, 28), reduction=torch.sum)

    def train(images: Tensor, labels: Tensor) -> None:
        network.run({"X": poisson(128 * images, time=steps)}, time=steps)
        network.reset_state_variables()

    return train


def seconds(train: Train, images: Tensor, labels: Tensor, size: int, count: int, clock: Callable[[], float]) -> float:
    """For each of ``count`` random images, in batches of ``size``."""
    batches, start = torch.randint(len(images), (count // size, size)), clock()
    for chosen in batches:
        train(images[chosen] / 255, labels[chosen])
    return (clock() - start) / batches.numel()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.competitive", description=__doc__)
    parser.add_argument("--neurons", type=int, default=400)
    parser.add_argument("--root", type=Path, help="MNIST's data.root (default: the shipped sample of FashionMNIST)")
    parser.add_argument("--rounds", type=int, default=8, help="the turns of each contender")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a machine that is busy")
    flags = parser.parse_args(arguments)
    if flags.rounds < 2:
        parser.error("an interval takes two rounds or more")
    torch.manual_seed(0)
    entries = [("snn", STEPS, BATCH, ours(flags.neurons), 2000)]
    entries += [("BindsNET", steps, size, bindsnet(flags.neurons, steps), max(size, 4)) for steps, size in THEIRS]
    data = (load_mnist(flags.root) if flags.root else load_fashion_sample(Path())).train
    clock = time.process_time if flags.cpu_time else time.perf_counter
    turns = [partial(seconds, train, data.inputs, data.labels, size, n, clock) for *_, size, train, n in entries]
    times = [each[1:] for each in take_turns(turns, 1 + flags.rounds)]  # The first round warms up.
    rows = [
        [name, str(steps), str(size), f"{1 / geometric_mean(each):,.1f}", str(paired_ratio(each, times[0]))]
        for (name, steps, size, *_), each in zip(entries, times, strict=True)
    ]
    print(tables.table(["Library", "Steps", "Batch", "Images a second", "Multiple of snn's time"], rows))
    print(f"{flags.neurons} neurons, threads: {torch.get_num_threads()}.")


if __name__ == "__main__":
    main()
