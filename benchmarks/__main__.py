"""Time and memory of snn beside its peers. Each case is saved when it ends, in place of its last results."""

import argparse
import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import chart, options, results, tables
from benchmarks.cases import CASES, FLEXSN, JAX, JAX_CHECKPOINT, MEMOPT, PYTORCH, Case, Contender
from benchmarks.race import race
from benchmarks.results import Race
from snn.errors import InputError

NAMES = [case.name for case in CASES]
PEERS = [peer.name for peer in (*PYTORCH, FLEXSN, MEMOPT, JAX, JAX_CHECKPOINT)]


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = options.parser("benchmarks", __doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, metavar="CASE", help=", ".join(NAMES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, metavar="PEER", help="; ".join(PEERS))
    parser.add_argument("--tiny", action="store_true", help="sizes that only show whether everything runs")
    parser.add_argument("--render", action="store_true", help="measure nothing: write the tables from the JSON again")
    parser.add_argument("--output", type=Path, default=Path("checkpoints/benchmark"))
    return parser.parse_args(arguments)


def chosen_cases(flags: argparse.Namespace) -> list[Case]:
    device, precisions = options.set_up(flags)
    cases = [
        replace(case, device=device, precision=precision, rounds=flags.rounds or case.rounds)
        for case in CASES
        for precision in (precisions if case.is_vgg else ["fp32"])
        if case.name in flags.only
    ]
    if not flags.tiny:
        return cases
    return [
        replace(
            case, timesteps=min(case.timesteps, 10), batch=4, width=case.width / 8, rounds=flags.rounds or 2, heats=1
        )
        for case in cases
    ]


def chosen_contenders(case: Case, peers: Sequence[str]) -> list[Contender]:
    contenders = [one for one in case.contenders if one.group == "ours" or one.name in peers]
    for one in contenders:
        if importlib.util.find_spec(one.package) is None:
            raise InputError(f"{one.package} is not installed: pip install --group benchmark, or name fewer --peers.")
    return contenders


def saved(path: Path) -> list[Race]:
    try:
        return results.load(path)
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path} holds no results of this benchmark: remove it, or give another --output.") from None


def render(races: Sequence[Race], folder: Path) -> None:
    (folder / "benchmark.md").write_text(tables.markdown(races), encoding="utf-8")
    if training := [one for one in races if one.case.kind == "train"]:
        chart.draw(training, folder / "benchmark")


def measure(flags: argparse.Namespace, path: Path) -> list[Race]:
    plan = {case: chosen_contenders(case, flags.peers) for case in chosen_cases(flags)}
    path.parent.mkdir(parents=True, exist_ok=True)
    races = saved(path) if path.exists() else []
    for case, contenders in plan.items():
        races = [one for one in races if (one.case.name, one.case.precision) != (case.name, case.precision)]
        races.append(race(case, contenders))
        print(f"{case.title}: took {races[-1].duration:.0f} s", flush=True)
        races.sort(key=lambda one: (NAMES.index(one.case.name), one.case.precision != "fp32"))
        results.save(races, path)
    return races


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parse(arguments)
    path = flags.output / "benchmark.json"
    with options.short_errors():
        races = saved(path) if flags.render else measure(flags, path)
        render(races, flags.output)
    print(f"\n{tables.markdown(races)}\nWritten to {flags.output}")
    if failures := [f"{row.error} in {one.case.name}" for one in races for row in one.rows if row.error]:
        raise SystemExit(f"error: {'; '.join(failures)}. The tables are without them.")


if __name__ == "__main__":
    main()
