"""Time the neurons' Triton kernels with other tiles, warps and registers, beside the default that the code fixes."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean
from unittest import mock

import torch
from torch import Tensor, nn

import snn
from benchmarks import tables
from benchmarks.race import paired_ratio, take_turns
from snn import hardware
from snn.errors import InputError
from snn.ops.comparison import TOLERANCES, compare
from snn.ops.triton import launch

CHOICES = {
    "tile": (512, 1024, 2048),
    "channels": (32, 64, 128),
    "warps": (2, 4, 8),
    "backward_warps": (1, 2, 4),
    "run": (2, 4, 8),
    "stages": (1, 2, 4, 8),
    "registers": (None, 96, 255),
    "programs": (1024, 2048, 4096),
}
LAYERS: dict[str, tuple[Callable[[int, int], nn.Module], tuple[int, ...]]] = {
    "LIF with BNTT": (lambda steps, width: snn.LIF(norm=snn.BNTT(width, steps)), (4, 64, 64, 32, 32)),
    "The same in a deep layer": (lambda steps, width: snn.LIF(norm=snn.BNTT(width, steps)), (25, 64, 256, 8, 8)),
    "LIF": (lambda steps, width: snn.LIF(), (256, 256, 512)),
    "Recurrent LIF": (lambda steps, width: snn.Recurrent(snn.LIF(), width), (256, 256, 128)),
}
CALLS, ROUNDS = 10, 8  # A graph replays so many launches, so that none waits for Python.

Kernel = Callable[..., object]
"""It takes ``tuning=``."""


def variants() -> dict[str, launch.Tuning]:
    """The default comes first. Each other differs from it in one field."""
    changed = {f"{key}={value}": launch.TUNING._replace(**{key: value}) for key in CHOICES for value in CHOICES[key]}
    return {"default": launch.TUNING} | {name: one for name, one in changed.items() if one != launch.TUNING}


def recorded(layer: nn.Module, x: Tensor) -> list[tuple[Kernel, Tensor]]:
    """The launches of ``layer`` forward and backward, each with the tensor that it fills."""
    with (
        mock.patch.object(launch, "scan", wraps=launch.scan) as forward,
        mock.patch.object(launch, "scan_backward_in_parts", wraps=launch.scan_backward_in_parts) as backward,
    ):
        layer(x).backward(torch.randn_like(x))
    ahead, back = forward.call_args, backward.call_args
    return [
        (partial(launch.scan, *ahead.args, **ahead.kwargs), ahead.args[4].detach()),
        (partial(launch.scan_backward_in_parts, *back.args, **back.kwargs), back.args[4][2].detach()),
    ]


def timer(kernel: Kernel, calls: int) -> Callable[[], float]:
    """It gives the seconds that the card takes for one call."""
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph):
        for _ in range(calls):
            kernel()

    def seconds() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    return seconds


@torch.no_grad()
def cells(kernel: Kernel, result: Tensor, calls: int, rounds: int) -> dict[str, list[str]]:
    """For each variant its time and its ratio to the default's, or why it has none."""
    kernel()
    expected, timers, found = {"the result": result.float().clone()}, {}, {}
    for name, tuning in variants().items():
        result.fill_(torch.nan)
        try:
            kernel(tuning=tuning)
        except Exception as error:  # A card may lack the registers or the shared memory.
            found[name] = [type(error).__name__, ""]
            continue
        if compare({"the result": result.float()}, expected, TOLERANCES[result.dtype]).passed:
            timers[name] = timer(partial(kernel, tuning=tuning), calls)
        else:
            found[name] = ["wrong result", ""]
    times = dict(zip(timers, (turns[1:] for turns in take_turns([*timers.values()], 1 + rounds)), strict=True))
    for name, turns in times.items():
        ratio = "" if name == "default" else str(paired_ratio(turns, times["default"]))
        found[name] = [tables.number(1e6 * geometric_mean(turns)), ratio]
    return found


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    parser.add_argument("--tiny", action="store_true", help="sizes that only show whether everything runs")
    flags = parser.parse_args(arguments)
    try:
        device = hardware.choose_device("cuda")
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    print(f"The default is {launch.TUNING}. A ratio is a time over the default's, with its 95% interval.")
    for title, (build, shape) in LAYERS.items():
        shape = tuple(min(size, 2) for size in shape) if flags.tiny else shape
        x = torch.randn(shape, device=device, dtype=torch.bfloat16 if flags.precision == "bf16" else torch.float32)
        layer = build(shape[0], shape[2]).to(device)
        layer.backend = "triton"
        for weight in layer.parameters():  # Sums of feedback are then exact in any order, and flip no spike.
            weight.detach().mul_(64).round_().div_(64)
        forward, backward = (
            cells(*each, *((1, 2) if flags.tiny else (CALLS, ROUNDS))) for each in recorded(layer, x.requires_grad_())
        )
        header = [f"{title}, {list(shape)}", "Forward, µs", "Ratio", "Backward, µs", "Ratio"]
        print(f"\n{tables.table(header, ([name, *forward[name], *backward[name]] for name in variants()))}", flush=True)


if __name__ == "__main__":
    main()
