"""Time and memory of snn beside its peers, on networks whose sizes a seed draws. The worst ratio comes first.

Each case is saved when it ends, in place of its last results.
"""

import argparse
import importlib.metadata
import importlib.util
import itertools
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import chart, tables
from benchmarks.cases import OTHER_PEERS, OURS, PACKAGES, PEERS, TITLES, VARIANTS, Case
from benchmarks.race import Race, Row, race
from benchmarks.worker import Contender, WorkerDied
from snn import hardware
from snn.errors import InputError, check_count
from snn.files import write_text


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    for flag, choices, default, text in (
        ("--kinds", [*TITLES], [*TITLES], "default: all. With none, it only writes the tables again"),
        ("--peers", [*PEERS, *OTHER_PEERS], PEERS, "default: the first four"),
        ("--variants", VARIANTS, (), "of our VGG9, to time beside it"),
    ):
        add(flag, nargs="*", choices=choices, default=default, metavar="NAME", help=f"{', '.join(choices)}; {text}")
    add("--seeds", nargs="+", type=int, default=[0])
    add("--checkouts", nargs="+", type=Path, default=[], metavar="FOLDER", help="other versions of snn to time too")
    add("--precision", nargs="+", choices=["fp32", "bf16"], default=["fp32"])
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--threads", type=int, help="for each contender; default: PyTorch's")
    add("--rounds", type=int, default=8, help="the turns of each contender")
    add("--batch", type=int, help="in place of the one that is drawn")
    add("--tuned-malloc", choices=["nobody", "peers", "all"], default="nobody", help="who gets that of the commands")
    add("--limit", type=float, default=120, help="the seconds in which a peer must have compiled")
    add("--cpu-time", action="store_true", help="each process's own, for one thread on a machine that is busy")
    add("--graphs", action="store_true", help="replay each contender's step as a CUDA graph")
    add("--tiny", action="store_true", help="sizes that only show whether everything runs")
    add("--output", type=Path, default=Path("checkpoints/benchmark"))
    return parser.parse_args(arguments)


def check(flags: argparse.Namespace) -> None:
    tuning = [name for name in os.environ if name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_"))]
    if tuning or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        raise InputError(f"Unset {', '.join(tuning) or 'GLIBC_TUNABLES'}, and give --tuned-malloc.")
    if flags.rounds < 2:
        raise InputError("An interval takes two rounds or more: give a higher --rounds.")
    for name in ("threads", "batch"):
        if getattr(flags, name) is not None:
            check_count(f"--{name}", getattr(flags, name))
    for package in filter(None, map(PACKAGES.get, flags.peers)):
        if importlib.util.find_spec(package) is None:
            raise InputError(f"{package} is not installed: pip install --group benchmark, or name fewer --peers.")
    for folder in flags.checkouts:
        if not (folder / "snn" / "__init__.py").is_file():
            raise InputError(f"{folder} is no checkout of snn: give the folder that holds snn/.")


def setting(flags: argparse.Namespace, device: torch.device) -> str:
    facts, packages = hardware.environment(device, 1), filter(None, map(PACKAGES.get, flags.peers))
    versions = {"torch": torch.__version__} | {name: importlib.metadata.version(name) for name in packages}
    machine = f"{facts['hardware']['cpu']}, threads: {torch.get_num_threads()}"
    parts = [machine if device.type == "cpu" else facts["hardware"]["device"], f"commit {facts['git_commit']}"]
    parts += [", ".join(map(" ".join, versions.items())), f"tuned malloc for {flags.tuned_malloc}"]
    return "; ".join(parts + ["CPU time"] * flags.cpu_time) + "."


def contenders(case: Case, flags: argparse.Namespace) -> list[Contender]:
    ours, peers = flags.tuned_malloc == "all", flags.tuned_malloc != "nobody"
    everyone = [Contender(name, None, ours) for name in (OURS, *flags.variants)]
    everyone += [Contender(f"snn in {folder}", folder.resolve(), ours) for folder in flags.checkouts]
    everyone += [Contender(name, None, peers) for name in flags.peers]
    return [one._replace(cpu_time=flags.cpu_time) for one in everyone if case.takes(one.name)]


def saved(path: Path) -> list[Race]:
    try:
        return [
            Race(**one | {"case": Case(**one["case"]), "rows": [Row(**row) for row in one["rows"]]})
            for one in (json.loads(path.read_text()) if path.exists() else [])
        ]
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path} holds no results of this benchmark: remove it, or give another --output.") from None


def measure(flags: argparse.Namespace) -> list[Race]:
    check(flags)
    torch.set_num_threads(flags.threads or torch.get_num_threads())
    device, races = hardware.choose_device(flags.device), saved(path := flags.output / "benchmark.json")
    if flags.cpu_time and device.type != "cpu":
        raise InputError(f"--cpu-time would leave out the work of {device}: give --device cpu, or omit it.")
    if flags.graphs and device.type != "cuda":
        raise InputError(f"--graphs needs a CUDA device, but this is {device}: give --device cuda, or omit it.")
    for advice in filter(None, (hardware.precision_advice(precision, device) for precision in flags.precision)):
        print(f"warning: {advice}", file=sys.stderr)
    flags.output.mkdir(parents=True, exist_ok=True)
    for seed, kind, precision in itertools.product(flags.seeds, flags.kinds, flags.precision):
        case = Case(kind, seed, precision, str(device), flags.batch, flags.tiny, flags.graphs)
        result = race(case, contenders(case, flags), flags.rounds, flags.limit, setting(flags, device))
        print(tables.details(result), end="\n\n", flush=True)
        races = [*(one for one in races if one.case != case), result]
        write_text(path, json.dumps([asdict(one) for one in races], indent=1) + "\n")
        write_text(flags.output / "benchmark.md", tables.markdown(races))
    return races


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parse(arguments)
    try:
        races = measure(flags)
        write_text(flags.output / "benchmark.md", tables.markdown(races))
        if outcomes := tables.outcomes(races):
            chart.draw(outcomes, flags.output / "benchmark")
            print(tables.summary(races), end="\n\n")
    except (InputError, WorkerDied, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    print(f"Written to {flags.output}")
    if failures := [f"{row.name} {row.error} in {tables.label(one)}" for one in races for row in one.rows if row.error]:
        raise SystemExit(f"error: {'; '.join(failures)}. The tables are without them.")


if __name__ == "__main__":
    main()
