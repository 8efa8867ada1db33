"""``snn convert``: turn a run without spikes into a run folder of a spiking network."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from snn.api.convert import convert_run
from snn.cli.saved import add_run_arguments, open_from
from snn.conversion.procedure import SAMPLES
from snn.errors import InputError, check_count
from snn.hardware import algorithms
from snn.runs.checkpoint import BEST, LAST
from snn.runs.converted import CONVERSION
from snn.train.checks import explaining_out_of_memory
from snn.train.progress import log_to_console


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "snn convert", description="Convert a neuron=relu or neuron=qcfs run to a spiking network.", allow_abbrev=False
    )
    add_run_arguments(parser, force=False)
    parser.add_argument("--timesteps", type=int, default=32, metavar="T", help="the steps to run for (default: 32)")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="the new run folder (default: RUN-T32 for T=32)")
    parser.add_argument("--per-layer", action="store_true", help="one threshold for a layer, and not for each channel")
    parser.add_argument("--no-bias-calibration", action="store_true", help="keep the biases that folding gives")
    parser.add_argument(
        "--samples",
        type=int,
        default=SAMPLES,
        metavar="N",
        help=f"training samples to calibrate on (default: {SAMPLES})",
    )
    flags, run = open_from(parser, arguments)
    check_count("--samples", flags.samples)
    for change in flags.changes:
        if change.startswith("timesteps=") and change != "timesteps=1":
            raise InputError(f"{change} would change the run before it is converted. Give --timesteps instead.")
    source = run.path.resolve()
    source = source.parent if source.name in (BEST, LAST) else source.with_suffix("")
    folder = flags.output.expanduser() if flags.output else source.with_name(f"{source.name}-T{flags.timesteps}")
    options = {"per_channel": not flags.per_layer, "calibrate_bias": not flags.no_bias_calibration}
    with (
        log_to_console(),
        algorithms(run.device, run.config.deterministic),
        explaining_out_of_memory(run.config, training=False),
    ):
        curve = convert_run(run, folder, flags.timesteps, **options, samples=flags.samples)
    print(f"On {curve.samples:,} test samples:\n{curve}\nRun folder: {folder}\nFigure:     {folder / CONVERSION}.png")
