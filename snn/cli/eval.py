"""``snn eval``: score a saved run on a test set, and analyse it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from snn.cli.eval_analyses import add_analysis_arguments, chosen_analyses, output_folder, run_analyses
from snn.cli.saved import add_run_arguments, open_from
from snn.config.building import build_task
from snn.files import write_json
from snn.hardware import algorithms
from snn.neurons.base import backend_in_use
from snn.tasks.base import spell_scores
from snn.train.distributed import Processes
from snn.train.evaluation import final_scores
from snn.train.memory_check import explaining_out_of_memory

_SUMMARY = """{checkpoint} on {data}: T={timesteps}, {precision}, {backend} back end
Test {metrics} on {test_samples:,} samples, firing rate {firing_rate:.2%}."""


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "snn eval", description="Score and analyse a run on its test set.", allow_abbrev=False
    )
    add_run_arguments(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the scores to this file")
    add_analysis_arguments(parser)
    flags, run = open_from(parser, arguments)
    chosen, batches, task = chosen_analyses(flags), run.test_batches(), build_task(run.config)
    folder = output_folder(flags, run) if chosen else None
    with algorithms(run.device, run.config.deterministic), explaining_out_of_memory(run.config, training=False):
        scores = {
            "checkpoint": str(run.path),
            "data": run.config.dataset.name,
            "timesteps": run.config.timesteps,
            "precision": run.precision,
            "backend": backend_in_use(run.model, run.device),
            **final_scores(run.model, task, batches, run.precision, Processes()),
        }
        print(_SUMMARY.format(**scores, metrics=spell_scores(task.metrics, scores, "test_")))
        if flags.json:
            write_json(flags.json, scores)
        if folder:
            run_analyses(run, batches, chosen, folder)
