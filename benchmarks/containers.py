"""What a training step of VGG9-BNTT costs in each way of holding its layers."""

from collections.abc import Sequence

from benchmarks import options, tables
from benchmarks.cases import Case
from benchmarks.results import Race

CASE = Case("containers", "containers", 4, 64, 1, rounds=12, heats=1)


def markdown(result: Race) -> str:
    shipped, *others = result.rows
    lines = [["The shipped model", "1"], *([row.name, tables.times(row, shipped)] for row in others)]
    for line, row in zip(lines, result.rows, strict=True):
        line.append(tables.number((row.tensors or 0) / 1e6))
    header = ["The layers are held by", "Time, against the shipped model (95% interval)", "Peak MB"]
    return f"{result.case.title}; {tables.machine(result.environment)}\n\n{tables.table(header, lines)}"


def main(arguments: Sequence[str] | None = None) -> None:
    options.race_alone("benchmarks.containers", __doc__, CASE, markdown, arguments)


if __name__ == "__main__":
    main()
