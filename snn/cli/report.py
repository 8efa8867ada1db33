"""``snn report``: turn the runs of a sweep into tables and figures."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from snn.report.formats import to_terminal
from snn.report.write import write_report


def main(arguments: Sequence[str]) -> None:
    description = "Average runs over their seeds, and write tables (Markdown, CSV, LaTeX, HTML) and figures."
    parser = argparse.ArgumentParser("snn report", description=description, allow_abbrev=False)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="a run, or a folder with runs under it")
    parser.add_argument(
        "--baseline",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="compare each group with the one that has these values and agrees with it on the other keys",
    )
    parser.add_argument(
        "--columns",
        type=lambda text: text.split(","),
        metavar="NAME,...",
        help="the columns, in order: accuracy, val_accuracy (or the task's metrics), parameters, timesteps, "
        "firing_rate, synops, macs, energy, energy_without_spikes, time, memory, n, or any config key",
    )
    parser.add_argument(
        "--row",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME KEY=VALUE", "KEY=VALUE"),
        help="name the groups that have these values; repeat it for each row, in the order that you want",
    )
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="where to write (default: the first FOLDER)")
    parser.add_argument(
        "--force", action="store_true", help="replace files that are edited, or not of an earlier report"
    )
    flags = parser.parse_intermixed_args(arguments)
    folders = [folder.expanduser() for folder in flags.folders]
    output = (flags.output or folders[0]).expanduser()
    document = write_report(
        folders, flags.baseline, output, column_names=flags.columns, rows=flags.row, force=flags.force
    )
    text = f"{to_terminal(document)}\n\nWrote {output / 'report.html'}, and beside it report.md, .csv and .tex."
    encoding = sys.stdout.encoding or "utf-8"  # Not every terminal has ± and µ.
    print(text.encode(encoding, "replace").decode(encoding))
