"""A training step of VGG9-BNTT with integer spikes at T=1, beside one with LIF at T=4."""

from collections.abc import Sequence

from benchmarks import options, tables
from benchmarks.cases import Case
from benchmarks.results import Race

CASE = Case("integer", "integer", 4, 64, 1, rounds=10, heats=1)


def markdown(result: Race) -> str:
    lif, integer = result.rows
    lines = [[f"LIF, T={result.case.timesteps}", "1"], ["ILIF, T=1", tables.times(lif, integer)]]
    for line, row in zip(lines, result.rows, strict=True):
        line += [tables.number(row.seconds * 1e3), tables.number((row.tensors or 0) / 1e6)]
    header = ["Neuron", "Times as fast as LIF (95% interval)", "ms", "Peak MB"]
    return f"{result.case.title}; {tables.machine(result.environment)}\n\n{tables.table(header, lines)}"


def main(arguments: Sequence[str] | None = None) -> None:
    options.race_alone("benchmarks.integer", __doc__, CASE, markdown, arguments)


if __name__ == "__main__":
    main()
