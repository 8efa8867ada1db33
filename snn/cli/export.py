"""``snn export``: write a saved run's model for other tools, once the result has been run and compared."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from snn.api.export import FORMATS, INPUTS, export_opened
from snn.cli.saved import add_run_arguments, open_from
from snn.interop.agreement import MismatchError
from snn.outputs import printing_beside


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "snn export", description="Write a run's model for other tools, and check the result.", allow_abbrev=False
    )
    add_run_arguments(parser)
    parser.add_argument("--format", required=True, choices=list(FORMATS), help="pt2 is torch.export")
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help="written if the check passes")
    parser.add_argument("--step", action="store_true", help="for onnx: one step, with the state as inputs and outputs")
    parser.add_argument(
        "--input", choices=INPUTS, help="[B, ...], or [T, B, ...] and no encoder (default: as the run's data)"
    )
    parser.add_argument("--binary", action="store_true", help="for onnx and pt2: integer spikes as binary ones")
    flags, run = open_from(parser, arguments)
    output = flags.output.expanduser()
    try:
        written = export_opened(
            run, output, flags.format, flags.step, flags.input, flags.changes, flags.force, flags.binary
        )
    except MismatchError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    with printing_beside(output):
        print(written)
