"""The results as Markdown: a summary of ratios, and the figures behind it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from benchmarks.cases import ALIF, ALIF_COMMAND_LINE, COMMAND_LINE, RECOMPUTE, SNN, Group
from benchmarks.ratios import paired_ratio
from benchmarks.results import Race, Row

Line = list[str]


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] + ["--:"] * (len(header) - 1), *lines))


def machine(environment: dict[str, Any]) -> str:
    facts = environment["hardware"]
    return f"{facts['cpu']}, threads: {facts['threads']}" if facts["device"] == "cpu" else facts["device"]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times(above: Row | None, below: Row | None) -> str:
    return str(paired_ratio(above.turns, below.turns)) if above and below else ""


def _speed(race: Race, label: str, group: Group, names: tuple[str, str]) -> Iterator[Line]:
    if peers := [row for row in race.group(group) if row.turns]:
        best = min(peers, key=lambda row: row.seconds)
        name = f"{best.name}, tuned malloc" if best.tuned else best.name
        yield [f"{race.case.title}: {label}", *(times(best, race.row(ours)) for ours in names), name]


def _memory(race: Race, label: str, ours: Row | None, others: Sequence[Row], against: str = "") -> Iterator[Line]:
    for key in ("tensors", "resident"):
        if ours and getattr(ours, key) and (measured := [row for row in others if getattr(row, key)]):
            best = min(measured, key=lambda row: getattr(row, key))
            share = getattr(ours, key) / getattr(best, key)
            yield [f"{race.case.title}: {label}, {key}", f"{share:.2f}", "", against or best.name]


def _against_lif(race: Race) -> Iterator[Line]:
    pairs = ((ALIF, SNN), (ALIF_COMMAND_LINE, COMMAND_LINE))
    yield [f"{race.case.title}: time", *(times(race.row(a.name), race.row(b.name)) for a, b in pairs), "snn, LIF"]
    lif = [row for row in race.rows if row.name == SNN.name]
    yield from _memory(race, "memory", race.row(ALIF.name), lif, "snn, LIF")


def summary(races: Sequence[Race]) -> list[Line]:
    """Speed in each case, then memory in training."""
    lines: list[Line] = []
    for race in races:
        if race.case.kind == "alif":
            lines += _against_lif(race)
        lines += _speed(race, "speed", "PyTorch", (SNN.name, COMMAND_LINE.name))
        lines += _speed(race, "speed", "JAX", (SNN.name, COMMAND_LINE.name))
    for race in (race for race in races if race.case.kind == "train"):
        lines += _memory(race, "memory", race.row(SNN.name), race.group("PyTorch"))
    return lines


def saving(races: Sequence[Race]) -> Iterator[Line]:
    for race in races:
        if (ours := race.row(RECOMPUTE.name)) and (peers := race.group("saving")):
            sizes = ((ours.tensors, peers[0].tensors), (ours.resident, peers[0].resident))
            yield [race.case.title, times(peers[0], ours), *(f"{a / b:.2f}" if a and b else "" for a, b in sizes)]


def _time(row: Row) -> str:
    text = number(1e3 * row.seconds) + "†" * (row.tuned and row.group != "ours")
    return text if row.turns else f"({text})"


def _sizes(row: Row) -> str:
    return " / ".join(number(size / 1e6) for size in (row.tensors, row.resident) if size is not None)


def _by_contender(races: Sequence[Race], cell: Callable[[Row], str]) -> str:
    names = list(dict.fromkeys(row.name for race in races for row in race.rows))
    cells = {(race.case, row.name): "failed" if row.error else cell(row) for race in races for row in race.rows}
    lines = [[name, *(cells.get((race.case, name), "") for race in races)] for name in names]
    return table(["", *(f"{race.case.name} {race.case.precision}" for race in races)], lines)


def _settings(races: Sequence[Race]) -> str:
    """Cases can be measured again one by one, so each machine and commit is named with its cases."""
    groups: dict[str, list[Race]] = {}
    for race in races:
        groups.setdefault(f"{machine(race.environment)}; commit {race.environment['git_commit']}", []).append(race)
    lines = []
    for setting, own in groups.items():
        versions = {f"{name} {version}": 0 for race in own for name, version in race.environment["versions"].items()}
        cases = ", ".join(f"{race.case.name} {race.case.precision}" for race in own)
        lines.append(f"{f'For {cases}: ' if len(groups) > 1 else ''}{setting}; {', '.join(versions)}.")
    return "\n\n".join(lines)


def markdown(races: Sequence[Race]) -> str:
    rounds = " to ".join(map(str, sorted({pick(race.case.rounds for race in races) for pick in (min, max)})))
    parts = [
        _settings(races),
        "### Against the best peer in the same run",
        f"Speed is the peer's time over ours, with its 95% interval from {rounds} paired turns. "
        "Time and memory are ours over the other's.",
        table(["", SNN.name, COMMAND_LINE.name, "Against"], summary(races)),
    ]
    if lines := list(saving(races)):
        header = ["", "Speed", "Memory, tensors", "Memory, resident"]
        parts += ["### `recompute` against SpikingJelly's `memopt`", table(header, lines)]
    parts += [
        "### Milliseconds a step",
        _by_contender(races, _time),
        "† A peer that was faster with the tuned malloc. A time in brackets is from the heats, after which it left.",
    ]
    if measured := [race for race in races if race.case.is_vgg]:
        parts += ["### Peak MB that a step adds: tensors / resident", _by_contender(measured, _sizes)]
    return "\n\n".join(parts) + "\n"
