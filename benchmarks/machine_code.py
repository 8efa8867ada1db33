"""What a GPU would be asked to do, counted without one: the neuron kernels' machine code, and a step's launches."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import nn
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

import snn
from benchmarks.tables import table

STEPS = (
    "model=vgg9_bntt",
    "model=vgg9_bntt norm=tebn",
    "model=vgg9_bntt cuda_graphs=true",
    "model=sew_resnet18",
    "model=rsnn timesteps=10",
)


def compiled(run: Callable[[], object], capability: int = 90) -> list[Any]:
    """The kernels that ``run`` would launch on such a card, with their real arguments and Triton's specialisation."""
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    built, real = [], jit.JITFunction.run

    def compile_only(kernel: Any, *args: Any, **kwargs: Any) -> None:
        built.append(real(kernel, *args, **kwargs | {"warmup": True}))

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=card)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
        mock.patch("snn.ops.backend._decide_once", return_value=("triton", "")),
    ):
        run()
    return built


def _dump(kernel: Any, tool: Any, option: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        return subprocess.run([tool.path, option, file], text=True, capture_output=True, check=True).stdout


def resources(kernel: Any) -> dict[str, int]:
    """Of a thread: ``REG``, and the bytes of ``STACK`` and ``LOCAL``, where registers spill."""
    usage = _dump(kernel, knobs.nvidia.cuobjdump, "-res-usage")
    return {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", usage)}


def inner_loops(kernel: Any) -> list[list[str]]:
    """The instructions of each loop that has no loop inside. A loop ends in a branch to an earlier label."""
    code: list[str] = []
    labels, spans = {}, []
    for line in _dump(kernel, knobs.nvidia.nvdisasm, "-c").splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(code)
        elif instruction := re.match(r"\s*/\*\w+\*/\s+(?:@!?\w+\s+)?(.*?)\s*;", line):
            code.append(instruction[1])
            if (branch := re.match(r"BRA.*(\.L_\w+)", code[-1])) and labels.get(branch[1], len(code)) < len(code) - 1:
                spans.append((labels[branch[1]], len(code)))
    inner = [(a, b) for a, b in spans if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in spans)]
    return [code[start:stop] for start, stop in inner]


class Counts(NamedTuple):
    """The first three are of the loops over the time steps, or in a recurrent layer of those over the sources."""

    instructions: float
    """For one element and step, or for one product of a spike and a weight."""
    divisions: int
    barriers: int
    registers: int
    spilled_bytes: int
    warps: int
    """That a multiprocessor of an H100 can hold at once, of at most 64."""


def counts(kernel: Any) -> Counts:
    constants = {kernel.src.fn.arg_names[path[0]]: value for path, value in kernel.src.constants.items()}
    usage, warps = resources(kernel), kernel.metadata.num_warps
    loops = [loop for loop in inner_loops(kernel) if _count("FMUL", loop)]  # Another only writes zeros.
    if constants["RECURRENT"]:  # The longest is the unrolled one, and the others finish its remainder.
        instructions = len(longest := max(loops, key=len)) / _count("FMUL", longest)
    else:  # Backward has two: it recomputes the states, and goes back through them.
        instructions = sum(map(len, loops)) * 32 * warps / (constants["BN"] * constants["BC"])
    # Each quarter of a multiprocessor has 512 registers for a lane, which it gives out in eights.
    by_registers = 4 * (64 // -(-usage["REG"] // 8)) // warps
    blocks = min(32, 64 // warps, by_registers, 228 * 1024 // (kernel.metadata.shared + 1024))
    divisions, barriers = (_count(name, *loops) for name in ("MUFU.RCP", "BAR"))
    return Counts(instructions, divisions, barriers, usage["REG"], usage["STACK"] + usage["LOCAL"], blocks * warps)


def _count(operation: str, *loops: list[str]) -> int:
    return sum(instruction.startswith(operation) for loop in loops for instruction in loop)


def _lif(*pool: nn.Module) -> tuple[nn.Module, tuple[int, ...]]:
    return snn.Sequential(snn.LIF(norm=snn.BNTT(64, 4)), *map(snn.OverTime, pool)), (4, 16, 64, 8, 8)


def _recurrent(channels: int) -> tuple[nn.Module, tuple[int, ...]]:
    return snn.Recurrent(snn.LIF(detach_reset=False, backend="triton"), channels), (64, 16, channels)


LAYERS = {
    "LIF with BNTT": _lif,
    "and an average pool": lambda: _lif(nn.AvgPool2d(2)),
    "and a max pool": lambda: _lif(nn.MaxPool2d(2)),
    **{f"Recurrent LIF, {channels} channels": partial(_recurrent, channels) for channels in (128, 256, 512, 1024)},
}


def layer_counts(name: str) -> list[Counts]:
    """Of the neuron's forward and backward kernels, in bf16."""
    layer, shape = LAYERS[name]()
    x = torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)
    return [counts(kernel) for kernel in compiled(lambda: layer(x).sum().backward()) if kernel.name.startswith("scan")]


def step_counts(overrides: str) -> list[str]:
    """Launches, synchronisations and Python calls. The simulated device takes a process of its own."""
    command = [sys.executable, "-m", "tests.standin.step_cost", "data.batch_size=8", *overrides.split()]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], text=True, capture_output=True)
    if run.returncode:
        sys.exit(run.stderr)
    return re.findall(r"^ *(\d+) (?:launches|synchronisations|Python calls)$", run.stdout, re.MULTILINE)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.machine_code", description=__doc__)
    parser.add_argument("--layers", nargs="*", choices=[*LAYERS], default=[*LAYERS], help="default: all")
    parser.add_argument("--steps", nargs="*", default=STEPS, metavar="OVERRIDES", help="of snn train, in quotes")
    flags = parser.parse_args(arguments)
    print(f"For an H100, by Triton {triton.__version__}. Each cell is forward / backward.\n")
    cells = ([name, *(f"{a:.3g} / {b:.3g}" for a, b in zip(*layer_counts(name), strict=True))] for name in flags.layers)
    titles = [field.replace("_", " ").capitalize() for field in Counts._fields]
    print(table(["Layer", *titles], cells), end="\n\n", flush=True)
    cells = ([overrides, *step_counts(overrides)] for overrides in flags.steps)
    print(table(["Overrides", "Launches", "Synchronisations", "Python calls"], cells))


if __name__ == "__main__":
    main()
