"""The time of one STDP update from recorded spikes, against SpikingJelly's, on a dense and a convolutional layer."""

import argparse
import math
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean

import torch
from spikingjelly.activation_based.learning import STDPLearner
from torch import Tensor, nn

import snn
from benchmarks import tables
from benchmarks.race import paired_ratio, take_turns

TAU, A_PLUS, A_MINUS = 10.0, 0.01, 0.012


def draw_layers(seed: int) -> list[tuple[nn.Module, list[int]]]:
    """Each with the shape of its input."""
    pick = random.Random(seed).randint
    inputs, channels, side = pick(200, 800), pick(8, 32), pick(12, 28)
    dense = nn.Linear(inputs, pick(100, 400)), [pick(20, 100), pick(8, 32), inputs]
    return [dense, (nn.Conv2d(channels, pick(16, 48), 3, padding=1), [pick(8, 20), pick(4, 16), channels, side, side])]


def ours(synapse: nn.Module, pre: Tensor, post: Tensor) -> Tensor:
    tau = -1 / math.log(1 - 1 / TAU)  # SpikingJelly's traces decay by 1 - 1 / τ.
    return snn.STDP(a_plus=A_PLUS, a_minus=A_MINUS, tau_pre=tau, tau_post=tau).change(synapse, pre, post)


def theirs(synapse: nn.Module, pre: Tensor, post: Tensor) -> Tensor:
    learner = STDPLearner("m", synapse, nn.Identity(), TAU, TAU, lambda _: A_MINUS, lambda _: A_PLUS)
    learner.in_spike_monitor.records.append(pre)
    learner.out_spike_monitor.records.append(post)
    change = learner.step(on_grad=False)
    learner.close()
    return change


def seconds(update: Callable[..., Tensor], *given: object) -> float:
    start = time.process_time()
    update(*given)
    return time.process_time() - start


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.stdp", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes and the spikes")
    parser.add_argument("--rounds", type=int, default=5, help="the turns of each contender, on one thread")
    if (options := parser.parse_args(arguments)).rounds < 2:
        parser.error("an interval takes two rounds or more")
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    rows = []
    for synapse, shape in draw_layers(options.seed):
        pre = (torch.rand(shape) < 0.1).float()
        post = (torch.rand(len(pre), *synapse(pre[0]).shape) < 0.1).float()
        exact = synapse.double(), pre.double(), post.double()
        difference = (ours(*exact) - theirs(*exact)).abs().max()
        players = [partial(seconds, update, synapse.float(), pre, post) for update in (ours, theirs)]
        times = [each[1:] for each in take_turns(players, options.rounds + 1)]  # The first turn compiles.
        cells = [f"{geometric_mean(each) * 1e3:.1f}" for each in times]
        sizes = f"{type(synapse).__name__}, {shape} to {len(synapse.weight)}"
        rows.append([sizes, *cells, str(paired_ratio(times[1], times[0])), f"{difference:.0e}"])
    print(tables.table(["Layer", "`snn` (ms)", "SpikingJelly (ms)", "Ratio", "Largest difference, float64"], rows))


if __name__ == "__main__":
    main()
