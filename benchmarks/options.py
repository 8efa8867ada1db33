"""The flags that the benchmark's commands share."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from benchmarks.cases import Case
from benchmarks.processes import WorkerDied
from benchmarks.race import race
from benchmarks.results import Race
from snn import hardware
from snn.errors import InputError


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return count


def parser(module: str, description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(f"python -m {module}", description=description)
    flags.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    flags.add_argument("--precision", nargs="+", choices=["fp32", "bf16"], help="default: fp32, and bf16 where fast")
    flags.add_argument("--threads", type=at_least(1), help="for each contender; default: PyTorch's")
    flags.add_argument("--rounds", type=at_least(2), help="the turns of each contender, in place of the default")
    return flags


def set_up(flags: argparse.Namespace) -> tuple[str, list[str]]:
    """Apply the thread count, and return the device and the precisions."""
    tuning = [name for name in os.environ if name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_"))]
    if tuning or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        raise InputError(f"Unset {', '.join(tuning) or 'GLIBC_TUNABLES'}: the benchmark needs the default malloc.")
    if flags.threads:
        torch.set_num_threads(flags.threads)
    device = hardware.choose_device(flags.device)
    for precision in flags.precision or ():
        if advice := hardware.precision_advice(precision, device):
            print(f"warning: {advice}", file=sys.stderr)
    return str(device), list(dict.fromkeys(flags.precision or ["fp32", hardware.choose_precision("auto", device)]))


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, WorkerDied, OSError) as error:
        raise SystemExit(f"error: {error}") from None


def race_alone(
    module: str, description: str | None, case: Case, markdown: Callable[[Race], str], arguments: Sequence[str] | None
) -> None:
    """The whole command of a case that prints its own table, and saves nothing."""
    flags = parser(module, description).parse_args(arguments)
    with short_errors():
        device, precisions = set_up(flags)
        for precision in precisions:
            chosen = replace(case, device=device, precision=precision, rounds=flags.rounds or case.rounds)
            print(f"\n{markdown(race(chosen, chosen.contenders))}\n")
