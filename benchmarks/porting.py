"""How much faster a training step of a peer's own model is on the CPU, once it is ported."""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

import snntorch
import torch
from snntorch import utils
from spikingjelly.activation_based import functional, neuron, surrogate
from spikingjelly.activation_based.model import parametric_lif_net, sew_resnet
from torch import Tensor, nn

import snn
from benchmarks import tables
from benchmarks.race import paired_ratio, take_turns

OPTIONS = {"surrogate_function": surrogate.ATan(), "detach_reset": True, "step_mode": "m"}
leaky = partial(snntorch.Leaky, beta=0.9, init_hidden=True)


def snntorch_dense() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 1000), leaky(), nn.Linear(1000, 10), leaky())


def snntorch_conv() -> nn.Module:
    stages = [[nn.Conv2d(*widths, 5), nn.MaxPool2d(2), leaky()] for widths in ((1, 12), (12, 64))]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(64 * 4 * 4, 10), leaky())


Case = tuple[Callable[[], nn.Module], tuple[int, ...], float]
CASES: dict[str, Case] = {  # The model, [T, B, ...], and the density of spikes, or 0 for one image at all steps.
    "sew_resnet18": (
        partial(sew_resnet.sew_resnet18, cnf="ADD", spiking_neuron=neuron.IFNode, num_classes=10, **OPTIONS),
        (4, 8, 3, 128, 128),
        0,
    ),
    "CIFAR10Net": (partial(parametric_lif_net.CIFAR10Net, 64, neuron.LIFNode, **OPTIONS), (4, 16, 3, 32, 32), 0),
    "DVSGestureNet": (
        partial(parametric_lif_net.DVSGestureNet, 32, neuron.ParametricLIFNode, **OPTIONS),
        (16, 4, 2, 128, 128),
        0.05,
    ),
    "snntorch-dense": (snntorch_dense, (25, 128, 1, 28, 28), 0),
    "snntorch-dense-spikes": (snntorch_dense, (25, 128, 1, 28, 28), 0.13),
    "snntorch-conv": (snntorch_conv, (50, 32, 1, 28, 28), 0),
    "snntorch-conv-spikes": (snntorch_conv, (50, 32, 1, 28, 28), 0.13),
}


def contenders(model: Any) -> list[tuple[nn.Module, Callable[[Tensor], Tensor]]]:
    """The original, run as its library's tutorials do, and the port."""

    def in_a_loop(x: Tensor) -> Tensor:
        utils.reset(model)
        return torch.stack([model(step) for step in x])

    def at_once(x: Tensor) -> Tensor:
        functional.reset_net(model)
        return model(x)

    if isinstance(model, nn.Sequential):
        return [(model, in_a_loop), (ported := snn.from_snntorch(model), ported)]
    functional.set_step_mode(model, "m")
    return [(model, at_once), (ported := snn.from_spikingjelly(model), ported)]


def measure(case: Case, rounds: int, batch: int | None, clock: Callable[[], float]) -> list[list[float]]:
    build, (steps, usual, *sample), density = case
    torch.manual_seed(0)
    shape = (steps, batch or usual, *sample)
    x = (torch.rand(shape) < density).float() if density else torch.rand(shape[1:]).expand(shape)
    labels = torch.randint(10, shape[1:2])

    def step(run: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer) -> float:
        start = clock()
        optimizer.zero_grad()
        nn.functional.cross_entropy(run(x).mean(0), labels).backward()
        optimizer.step()
        return clock() - start

    players = [partial(step, run, torch.optim.Adam(net.parameters(), fused=True)) for net, run in contenders(build())]
    take_turns(players, 2)  # It compiles.
    return take_turns(players, rounds)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.porting", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--rounds", type=int, default=8, help="the turns of each contender")
    parser.add_argument("--batch", type=int, help="in place of each model's own")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a machine that is busy")
    if (flags := parser.parse_args(arguments)).rounds < 2:
        parser.error("an interval takes two rounds or more")
    rows, clock = [], time.process_time if flags.cpu_time else time.perf_counter
    for name in flags.models:
        times = measure(CASES[name], flags.rounds, flags.batch, clock)
        rows.append([name, *(f"{1000 * geometric_mean(each):.0f}" for each in times), str(paired_ratio(*times))])
    print(tables.table(["Model", "Original, ms", "Ported, ms", "Speed-up"], rows))


if __name__ == "__main__":
    main()
