"""The learning rules on VGG9-BNTT and CIFAR-10: a step's time beside BPTT's, and the whole command's peak memory."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean

import torch

from benchmarks import options, tables
from benchmarks.race import take_turns
from benchmarks.ratios import paired_ratio
from benchmarks.worker import now
from snn.cli import keep_freed_memory
from snn.config.build import build_model
from snn.config.objects import read_given
from snn.config.resolve import resolve
from snn.errors import InputError
from snn.train.distributed import Processes
from snn.train.step import TrainingStep

RULES, BATCH = ("bptt", "truncated", "sltt", "ottt", "rate"), 64


def stepper(rule: str, timesteps: int, device: torch.device, precision: str) -> Callable[[], float]:
    """A function that times one of the trainer's steps, with the default optimiser's update."""
    config = resolve(read_given({"rule": rule, "timesteps": timesteps}).request(trust=False))
    torch.manual_seed(0)
    step = TrainingStep(build_model(config, (3, 32, 32), 10).to(device), config, device, precision, Processes())
    batch = torch.randn(BATCH, 3, 32, 32, device=device), torch.arange(BATCH, device=device) % 10

    def turn() -> float:
        start = now(device)
        step.run([batch], 1, 1, 0.01)
        return now(device) - start

    turn()  # It compiles the kernels.
    return turn


def peak_of_command(rule: str, timesteps: int, root: str, precision: str) -> int:
    """The resident bytes of ``snn train`` on the CPU, with validation, the logs' pictures and the test."""
    words = f"rule={rule} timesteps={timesteps} precision={precision} device=cpu data=cifar10 data.batch_size={BATCH}"
    words += f" data.train_limit={4 * BATCH} data.val_fraction=0.25 data.test_limit={BATCH} trainer.epochs=1"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "snn", "train", *words.split(), f'data.root="{root}"', f'run_dir="{folder}"']
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise InputError(f"snn train rule={rule} timesteps={timesteps} failed.")
    return 1024 * usage.ru_maxrss


def times(rules: Sequence[str], timesteps: int, device: torch.device, precision: str, rounds: int) -> list[str]:
    turns = take_turns([stepper(rule, timesteps, device, precision) for rule in rules], rounds)
    return [f"{tables.number(1e3 * geometric_mean(turns[0]))} ms", *(str(paired_ratio(turns[0], t)) for t in turns[1:])]


def peaks(rule: str, root: str, precision: str) -> str:
    few, many = (peak_of_command(rule, timesteps, root, precision) for timesteps in (4, 32))
    return f"{few / 1e6:,.0f} to {many / 1e6:,.0f} ({many / few:.2f})"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = options.parser("benchmarks.rules", __doc__)
    parser.add_argument("--rules", nargs="+", choices=RULES[1:], default=RULES[1:], help="beside bptt")
    parser.add_argument("--data", help="as data.root; with it, the peak memory too (Linux)")
    flags = parser.parse_args(arguments)
    with options.short_errors():
        (device, precisions), rules = options.set_up(flags), ["bptt", *flags.rules]
        # A child's peak starts from its parent's, so these come before this process grows.
        memory = {name: [peaks(rule, flags.data, name) for rule in rules] for name in precisions if flags.data}
        keep_freed_memory()  # as the command line does
        for precision in precisions:
            timed = partial(times, rules, device=torch.device(device), precision=precision, rounds=flags.rounds or 6)
            columns = {f"Speed beside BPTT, T={timesteps}": timed(timesteps) for timesteps in (4, 25)}
            columns |= {"Peak MB, T=4 to T=32": memory[precision]} if memory else {}
            print(
                tables.table([precision, *columns], [list(row) for row in zip(rules, *columns.values(), strict=True)])
            )


if __name__ == "__main__":
    main()
