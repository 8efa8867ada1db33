"""The commands that write: each reads its flags, and calls the function that does the work."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from snn.api.convert import CONVERSION, convert_run
from snn.api.export import FORMATS, INPUTS
from snn.api.export import export as export_model
from snn.api.quantize import quantize_run
from snn.cli.arguments import add_run_arguments, new_parser, open_from, user_path
from snn.conversion.procedure import SAMPLES
from snn.errors import InputError, check_count
from snn.hardware import algorithms
from snn.interop.agreement import MismatchError
from snn.outputs import printing_beside
from snn.runs.checkpoint import BEST, LAST
from snn.runs.saved import SavedRun
from snn.train.checks import explaining_out_of_memory
from snn.train.progress import log_to_console


def report(arguments: Sequence[str]) -> None:
    # Only this command needs Matplotlib and SciPy.
    from snn.report.formats import to_terminal
    from snn.report.write import write_report

    description = "Average runs over their seeds, and write tables (Markdown, CSV, LaTeX, HTML) and figures."
    parser = new_parser("report", description)
    parser.add_argument(
        "folders", nargs="+", type=user_path, metavar="FOLDER", help="a run, or a folder with runs under it"
    )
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
    parser.add_argument("--output", type=user_path, metavar="FOLDER", help="where to write (default: the first FOLDER)")
    parser.add_argument(
        "--force", action="store_true", help="replace files that are edited, or not of an earlier report"
    )
    flags = parser.parse_intermixed_args(arguments)
    output = flags.output or flags.folders[0]
    document = write_report(
        flags.folders, flags.baseline, output, column_names=flags.columns, rows=flags.row, force=flags.force
    )
    text = f"{to_terminal(document)}\n\nWrote {output / 'report.html'}, and beside it report.md, .csv and .tex."
    encoding = sys.stdout.encoding or "utf-8"  # Not every terminal has ± and µ.
    print(text.encode(encoding, "replace").decode(encoding))


def convert(arguments: Sequence[str]) -> None:
    parser = new_parser("convert", "Convert a neuron=relu or neuron=qcfs run to a spiking network.")
    add_run_arguments(parser, force=False)
    parser.add_argument("--timesteps", type=int, default=32, metavar="T", help="the steps to run for (default: 32)")
    parser.add_argument(
        "--output", type=user_path, metavar="FOLDER", help="the new run folder (default: RUN-T32 for T=32)"
    )
    parser.add_argument("--per-layer", action="store_true", help="one threshold for a layer, and not for each channel")
    parser.add_argument("--no-bias-calibration", action="store_true", help="keep the biases that folding gives")
    about = f"training samples to calibrate on (default: {SAMPLES})"
    parser.add_argument("--samples", type=int, default=SAMPLES, metavar="N", help=about)
    flags, run = open_from(parser, arguments)
    check_count("--samples", flags.samples)
    for change in flags.changes:
        if change.startswith("timesteps=") and change != "timesteps=1":
            raise InputError(f"{change} would change the run before it is converted. Give --timesteps instead.")
    folder = flags.output or _beside(run, f"T{flags.timesteps}")
    options = {"per_channel": not flags.per_layer, "calibrate_bias": not flags.no_bias_calibration}
    with _working_on(run):
        curve = convert_run(run, folder, flags.timesteps, **options, samples=flags.samples)
    print(f"On {curve.samples:,} test samples:\n{curve}\nRun folder: {folder}\nFigure:     {folder / CONVERSION}.png")


def quantize(arguments: Sequence[str]) -> None:
    parser = new_parser("quantize", "Quantise a run's weights, and make a run of the result.")
    add_run_arguments(parser, force=False)
    parser.add_argument("--bits", type=int, default=8, choices=range(2, 9), help="the size of a weight (default: 8)")
    parser.add_argument("--integer", action="store_true", help="the state too, with no floating point in between")
    about = "the new run folder (default: RUN-8bit, or RUN-8bit-integer)"
    parser.add_argument("--output", type=user_path, metavar="FOLDER", help=about)
    flags, run = open_from(parser, arguments)
    folder = flags.output or _beside(run, f"{flags.bits}bit" + "-integer" * flags.integer)
    with _working_on(run):
        scores = quantize_run(run, folder, flags.bits, flags.integer)
    print(f"{scores}\nRun folder: {folder}")


def _beside(run: SavedRun, suffix: str) -> Path:
    source = run.path.resolve()
    source = source.parent if source.name in (BEST, LAST) else source.with_suffix("")
    return source.with_name(f"{source.name}-{suffix}")


@contextmanager
def _working_on(run: SavedRun) -> Iterator[None]:
    config = run.config
    with (
        log_to_console(),
        algorithms(run.device, config.deterministic),
        explaining_out_of_memory(config, training=False),
    ):
        yield


def export(arguments: Sequence[str]) -> None:
    parser = new_parser("export", "Write a run's model for other tools, and check the result.")
    add_run_arguments(parser)
    parser.add_argument("--format", required=True, choices=list(FORMATS), help="pt2 is torch.export")
    parser.add_argument("--output", required=True, type=user_path, metavar="FILE", help="written if the check passes")
    parser.add_argument("--step", action="store_true", help="for onnx: one step, with the state as inputs and outputs")
    parser.add_argument(
        "--input", choices=INPUTS, help="[B, ...], or [T, B, ...] and no encoder (default: as the run's data)"
    )
    parser.add_argument("--binary", action="store_true", help="for onnx and pt2: integer spikes as binary ones")
    flags, run = open_from(parser, arguments)
    changes = dict(change.partition("=")[::2] for change in flags.changes)
    options = {name: getattr(flags, name) for name in ("format", "step", "input", "force", "binary")}
    try:
        written = export_model(run, flags.output, changes=changes, **options)
    except MismatchError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    with printing_beside(flags.output):
        print(written)
