"""The results as Markdown, with the worst ratio first."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmarks.cases import TITLES
from benchmarks.race import Race, Ratio, Row, paired_ratio


class Outcome(NamedTuple):
    speed_up: Ratio
    race: Race
    fastest: Row


def table(header: Sequence[str], lines: Iterable[Sequence[str]], words: int = 1) -> str:
    """The first columns hold ``words``, and the others numbers."""
    rule = ["---"] * words + ["--:"] * (len(header) - words)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *lines))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def megabytes(size: int | None) -> str:
    return "" if size is None else number(size / 1e6)


def label(race: Race) -> str:
    return f"{race.case.kind}, seed {race.case.seed}, {race.case.precision}" + ", graphs" * race.case.graphs


def outcomes(races: Sequence[Race]) -> list[Outcome]:
    found = []
    for race in races:
        if race.rows[0].turns and (peers := [row for row in race.rows if row.is_peer and row.turns]):
            fastest = min(peers, key=lambda row: row.seconds)
            found.append(Outcome(paired_ratio(fastest.turns, race.rows[0].turns), race, fastest))
    return sorted(found, key=lambda outcome: outcome.speed_up)


def summary(races: Sequence[Race]) -> str:
    lines = []
    for speed_up, race, fastest in outcomes(races):
        ours, case = race.rows[0], race.case
        least = min((row.tensors for row in race.rows if row.is_peer and row.tensors), default=None)
        sizes = race.sizes + ("" if case.precision == "fp32" else f", {case.precision}") + ", graphs" * case.graphs
        name = fastest.name + "".join(f" (without {row.name})" for row in race.rows if row.is_peer and row.error)
        times = [str(speed_up), number(1e3 * ours.seconds)]
        lines.append([TITLES[case.kind], sizes, name, *times, megabytes(ours.tensors), megabytes(least)])
    header = ["Network", "Sizes", "Fastest peer", "Speed-up (95% interval)", "`snn`, ms", "`snn`, MB"]
    return table([*header, "Leanest peer, MB"], lines, words=3)


def details(race: Race) -> str:
    lines, ours = [], race.rows[0]
    for row in race.rows:
        ratio = str(paired_ratio(row.turns, ours.turns)) if row.turns and ours.turns and row is not ours else ""
        time = row.error or number(1e3 * row.seconds)
        lines.append([row.name, time, ratio, megabytes(row.tensors), f"{row.start:.1f}"])
    return table([f"{label(race)}: {race.sizes}", "ms", "Time over that of `snn`", "MB", "Start, s"], lines)


def markdown(races: Sequence[Race]) -> str:
    """Cases can be measured again one by one, so each setting is named with its cases."""
    settings = {race.setting: [label(one) for one in races if one.setting == race.setting] for race in races}
    notes = [f"{'; '.join(cases)}: {setting}" if len(settings) > 1 else setting for setting, cases in settings.items()]
    return "\n\n".join([summary(races), *notes, *map(details, races)]) + "\n"
