"""``snn eval``: score a saved run on a test set, and analyse it."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from snn.analysis.result import result_files
from snn.cli.eval_analyses import add_analysis_arguments, chosen_analyses, output_folder, run_analyses
from snn.cli.saved import add_run_arguments, open_from
from snn.config.building import build_task
from snn.conversion.binary import BinaryForm, described, to_binary
from snn.files import json_bytes
from snn.hardware import algorithms
from snn.neurons.base import backend_in_use
from snn.outputs import check_outputs, printing_beside, write_output
from snn.tasks.base import spell_scores
from snn.train.checks import explaining_out_of_memory
from snn.train.distributed import Processes
from snn.train.evaluation import final_scores

_SUMMARY = """{checkpoint} on {data}: T={timesteps}, {precision}, {backend} back end
Test {metrics} on {test_samples:,} samples, firing rate {firing_rate:.2%}."""


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "snn eval", description="Score and analyse a run on its test set.", allow_abbrev=False
    )
    add_run_arguments(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the scores to this file")
    parser.add_argument("--binary", action="store_true", help="run integer spikes as binary ones, over more steps")
    add_analysis_arguments(parser)
    flags, run = open_from(parser, arguments)
    run = replace(run, model=to_binary(run.model)) if flags.binary else run
    chosen, folder, json = (
        chosen_analyses(flags, run),
        output_folder(flags, run),
        flags.json and flags.json.expanduser(),
    )
    outputs = [(json, "scores")] if json else []
    outputs += [file for name in chosen for file in result_files(folder / name)]
    named = " or ".join(flag for flag, used in (("--json", json), ("--output", chosen)) if used)
    check_outputs(outputs, f"Name another with {named}", force=flags.force, inputs=run.checkpoints)
    batches, task = run.test_batches(), build_task(run.config, run.model)
    with (
        printing_beside(json),
        algorithms(run.device, run.config.deterministic),
        explaining_out_of_memory(run.config, training=False),
    ):
        scores = {
            "checkpoint": str(run.path),
            "data": run.config.dataset.name,
            "timesteps": run.config.timesteps,
            "precision": run.precision,
            "backend": backend_in_use(run.model, run.device),
            **final_scores(run.model, task, batches, run.precision, Processes()),
        }
        print(_SUMMARY.format(**scores, metrics=spell_scores(task.metrics, scores, "test_")))
        if isinstance(form := run.model, BinaryForm):
            scores |= {"binary_steps": form.binary_steps, "latency_steps": form.latency}
            print(f"{described(form)}\nFiring rates are for each step of the integer model.")
        if json:
            write_output(json, json_bytes(scores), "scores", force=flags.force)
        if chosen:
            run_analyses(run, batches, chosen, folder, force=flags.force)
