"""``snn eval``: score a saved run on a test set, and analyse it."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from snn import analysis
from snn.analysis import cost, latency, robustness
from snn.analysis.counting import Operations, count_operations
from snn.analysis.result import Result, result_files
from snn.analysis.running import unsuitable
from snn.cli.arguments import add_run_arguments, new_parser, open_from, user_path
from snn.config.build import build_task
from snn.config.modules import check_gives_targets
from snn.conversion.binary import BinaryForm, described, to_binary
from snn.data import Batches
from snn.errors import InputError
from snn.files import json_bytes
from snn.hardware import algorithms, autocast
from snn.neurons.base import backend_in_use
from snn.outputs import check_outputs, printing_beside, write_output
from snn.runs.checkpoint import BEST
from snn.runs.saved import SavedRun
from snn.tasks.base import spell_scores
from snn.train.checks import explaining_out_of_memory
from snn.train.distributed import Processes
from snn.train.evaluation import as_results, evaluate, seeded
from snn.train.progress import log_to_console

_SUMMARY = """{checkpoint} on {data}: T={timesteps}, {precision}, {backend} back end
Test {metrics} on {test_samples:,} samples{rate}."""


def main(arguments: Sequence[str]) -> None:
    parser = new_parser("eval", "Score and analyse a run on its test set.")
    add_run_arguments(parser)
    parser.add_argument("--json", type=user_path, metavar="FILE", help="also write the scores to this file")
    parser.add_argument("--binary", action="store_true", help="run integer spikes as binary ones, over more steps")
    add_analysis_arguments(parser)
    flags, run = open_from(parser, arguments)
    check_gives_targets(run.model)
    run = _in_binary(run) if flags.binary else run
    chosen, folder, json = chosen_analyses(flags, run), output_folder(flags, run), flags.json
    outputs = [(json, "scores")] if json else []
    outputs += [file for name in chosen for file in result_files(folder / name)]
    named = " or ".join(flag for flag, used in (("--json", json), ("--output", chosen)) if used)
    check_outputs(outputs, f"Name another with {named}", force=flags.force, inputs=run.checkpoints)
    with printing_beside(json), log_to_console():  # It says which samples the run has seen.
        batches, task = run.test_batches(), build_task(run.config, run.model)
    with (
        printing_beside(json),
        algorithms(run.device, run.config.deterministic),
        explaining_out_of_memory(run.config, training=False),
    ):
        with count_operations(run.model) as operations:  # --cost needs no pass of its own.
            score = evaluate(run.model, task, batches, run.precision, Processes(), operations)
        scores = {
            "checkpoint": str(run.path),
            "data": run.config.dataset.name,
            "timesteps": run.config.timesteps,
            "precision": run.precision,
            "backend": backend_in_use(run.model, run.device),
            **as_results(score, operations, task, Processes()),
        }
        rate = "" if scores["firing_rate"] is None else f", firing rate {scores['firing_rate']:.2%}"
        print(_SUMMARY.format(**scores, rate=rate, metrics=spell_scores(task.metrics, scores, "test_")))
        if isinstance(form := run.model, BinaryForm):
            scores |= {"binary_steps": form.binary_steps, "latency_steps": form.latency}
            print(f"{described(form)}\nFiring rates are for each step of the integer model.")
        if json:
            write_output(json, json_bytes(scores), "scores", force=flags.force)
        if not rate and flags.all and not flags.activity:
            print("No layer gives spikes, so there is no activity to measure.", file=sys.stderr)
            del chosen["activity"]
        if chosen:
            run_analyses(run, batches, chosen, folder, operations, force=flags.force)


def _in_binary(run: SavedRun) -> SavedRun:
    """In float32, since half precision would round each binary step's share of a sum, and so change the spikes."""
    config = run.config
    if "precision" in config.request.overrides and config.precision in ("bf16", "fp16"):
        raise InputError(f"--binary is exact only in float32, and not with precision={config.precision}. Drop that.")
    spec = run.checkpoint.spec
    checkpoint = replace(run.checkpoint, spec=spec.replace(setup=spec.setup | {"precision": "fp32"}))
    return SavedRun(checkpoint, replace(config, precision="fp32"), to_binary(run.model))


class _Analysis(NamedTuple):
    measure: Callable[..., Result]
    help: str
    settings: dict[str, tuple[Any, str]]
    """The function's keywords that have a flag, each with its default and its help."""


_ANALYSES = {
    "activity": _Analysis(analysis.measure_activity, "firing rates, silent neurons, a raster, membranes, scales", {}),
    "cost": _Analysis(
        analysis.measure_cost,
        "synaptic operations and estimated energy",
        {
            "accumulate_pj": (cost.ACCUMULATE_PJ, "the energy of an accumulate"),
            "multiply_accumulate_pj": (cost.MULTIPLY_ACCUMULATE_PJ, "the energy of a multiply-accumulate"),
        },
    ),
    "latency": _Analysis(
        analysis.measure_latency,
        "accuracy against steps, and early exit",
        {
            "confidences": (latency.CONFIDENCES, "the probabilities at which a sample exits"),
            "scale_threshold": (latency.SCALE_THRESHOLD, "exit once BNTT's scales are under this"),
        },
    ),
    "robustness": _Analysis(
        analysis.measure_robustness,
        "accuracy under noise, attacks, dropped spikes and quantised weights (slow)",
        {
            "noise": (robustness.NOISE, "standard deviations, in pixel levels of 255"),
            "epsilons": (robustness.EPSILONS, "the attacks' sizes, in pixel levels of 255"),
            "pgd_steps": (robustness.PGD_STEPS, "PGD's iterations"),
            "drops": (robustness.DROPS, "the probabilities that a spike is lost"),
            "bits": (robustness.BITS, "the sizes of a weight"),
            "input_range": ((), "for data that are no pixels, the range after normalising: --input-range=-3,3"),
        },
    ),
    "errors": _Analysis(analysis.measure_errors, "accuracy by class, and the confusion matrix", {}),
}


def add_analysis_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "analyses", "Each prints a summary, and writes JSON, PNG and PDF. A list X,Y may be none."
    )
    for name, entry in _ANALYSES.items():
        group.add_argument(f"--{name}", action="store_true", help=entry.help)
    group.add_argument("--all", action="store_true", help="all of these")
    group.add_argument(
        "--output", type=user_path, metavar="FOLDER", help="where to write (default: analysis/ in the run)"
    )
    for name, entry in _ANALYSES.items():
        group = parser.add_argument_group(f"settings of --{name}")
        for key, (default, text) in entry.settings.items():
            many = isinstance(default, tuple)
            shown = ",".join(map(str, default)) if many else default
            group.add_argument(
                _flag(key),
                type=numbers if many else type(default),
                metavar="X,Y" if many else "X",
                help=f"{text} (default: {shown})" if shown else text,
            )


def numbers(text: str) -> list[float]:
    """Argparse shows this function's name when it fails."""
    return [] if text == "none" else [int(part) if part.isdecimal() else float(part) for part in text.split(",")]


def chosen_analyses(flags: argparse.Namespace, run: SavedRun) -> dict[str, dict[str, Any]]:
    """The analyses that were asked for, with the settings that were given. ``--all`` is all that suit the task."""
    chosen = {}
    for name, entry in _ANALYSES.items():
        settings = {key: getattr(flags, key) for key in entry.settings if getattr(flags, key) is not None}
        asked = flags.all or getattr(flags, name)
        if asked and (reason := unsuitable(name, run.model)):
            if getattr(flags, name) or settings:
                raise InputError(f"{reason} Leave out --{name}.")
            print(reason, file=sys.stderr)
        elif asked:
            chosen[name] = settings
        elif settings:
            raise InputError(f"{_flag(next(iter(settings)))} has no effect without --{name}: add that.")
    if flags.output and not chosen:
        raise InputError("--output has no effect without an analysis: add --all, or write the scores with --json FILE.")
    return chosen


def output_folder(flags: argparse.Namespace, run: SavedRun) -> Path:
    """By default each checkpoint, each set of changes and the binary form have one of its own."""
    parts = ["analysis", *([] if run.path.name == BEST else [run.path.stem]), *flags.changes]
    parts += ["binary"] if flags.binary else []
    name = "".join(letter if letter.isalnum() or letter in "=._-" else "_" for letter in "-".join(parts))
    return flags.output or run.path.parent / name


def run_analyses(
    run: SavedRun, batches: Batches, chosen: dict[str, dict[str, Any]], folder: Path, counted: Operations, force: bool
) -> None:
    count = -(-batches.samples // batches.evaluation_size)
    for name, settings in chosen.items():
        if name == "cost":
            result: Result = cost.counted_cost(counted, **settings)
        else:
            progress = tqdm(seeded(batches), name, count, leave=False, unit="batch", disable=None)
            with progress, autocast(run.device, run.precision):
                result = _ANALYSES[name].measure(run.model, progress, **settings)
        print(f"\n{result}")
        result.save(folder / name, force=force)
    print(f"\nWrote {', '.join(chosen)} as JSON, PNG and PDF to {folder}")


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
