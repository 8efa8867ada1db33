"""``snn predict``: a saved run's answers for images, sound files, tables and arrays."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snn.cli.predict_inputs import Sample, read_samples, takes_images
from snn.cli.saved import add_run_arguments
from snn.errors import InputError, NotFiniteError, check_count
from snn.files import json_bytes
from snn.hardware import algorithms, autocast
from snn.outputs import check_outputs, printing_beside, write_output
from snn.runs.saved import SavedRun, open_run
from snn.train.evaluation import seed_noise

MOST_RUNS = 12  # of equal labels, on one line
MOST_VALUES = 6

Answer = tuple[str, dict[str, Any]]
"""What is printed, and what ``--json`` holds."""


def main(arguments: Sequence[str]) -> None:
    flags = _parser().parse_intermixed_args(arguments)
    check_count("--top", flags.top)
    run = open_run(flags.run, {"device": flags.device}, trust=flags.trust)
    json = flags.json and flags.json.expanduser()
    if json:
        inputs = [*run.checkpoints, *(Path(name).expanduser() for name in flags.files)]
        check_outputs([(json, "predictions")], "Name another with --json", force=flags.force, inputs=inputs)
    spelling = {key: value for key in ("decimal", "encoding") if (value := getattr(flags, key))}
    samples = [sample for name in flags.files for sample in read_samples(run, name, spelling)]

    names, targets, predictions = list(run.model.classes or ()), run.model.targets, []
    with printing_beside(json), algorithms(run.device, run.config.deterministic):
        for sample in samples:
            outputs = _outputs(run, sample)
            if targets.mean:
                text, answer = _values(outputs, names)
            else:
                text, answer = _steps(outputs, names) if targets.each_step else _classes(outputs, names, flags.top)
            print(f"{sample.name}: {text}")
            lines = {"lines": sample.lines} if sample.lines else {}
            predictions.append({"image" if takes_images(run) else "input": sample.name, **answer, **lines})
    if json:
        write_output(json, json_bytes(predictions), "predictions", force=flags.force)


def _parser() -> argparse.ArgumentParser:
    description = "Predict classes or values for images, sound files, CSV files or arrays."
    parser = argparse.ArgumentParser("snn predict", description=description, allow_abbrev=False)
    add_run_arguments(parser, changes=False)
    parser.add_argument("files", nargs="+", metavar="FILE", help="of the kind that the run was trained on, or .npy")
    parser.add_argument("--top", type=int, default=3, metavar="K", help="how many classes to print (default: 3)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every probability or value to this file")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    parser.add_argument("--decimal", choices=("auto", "point", "comma"), help="of CSV files (default: the run's)")
    parser.add_argument("--encoding", metavar="NAME", help="of CSV files (default: the run's)")
    return parser


@torch.no_grad()
def _outputs(run: SavedRun, sample: Sample) -> Tensor:
    """``[K]`` or ``[T, K]``. One sample at a time and with fixed noise, so that it does not depend on the others."""
    assert run.model.preprocess is not None
    seed_noise(run.device, 0, "prediction")
    x = run.model.preprocess(sample.values.unsqueeze(int(sample.sequence)).to(run.device))
    try:
        with autocast(run.device, run.precision):
            outputs = run.model(x).squeeze(-2)
    except InputError as error:
        raise InputError(f"For {sample.name}: {error}") from None
    if not outputs.isfinite().all():
        raise NotFiniteError(f"The scores for {sample.name} are not finite: {run.path} may hold a NaN.")
    return outputs.float().cpu()


def _classes(logits: Tensor, names: list[str], top: int) -> Answer:
    ranked = sorted(zip(names, logits.softmax(0).tolist(), strict=True), key=lambda pair: -pair[1])
    text = ", ".join(f"{label} {probability:.1%}" for label, probability in ranked[:top])
    return text, {"class": ranked[0][0], "probabilities": dict(ranked)}


def _steps(logits: Tensor, names: list[str]) -> Answer:
    labels = [names[number] for number in logits.argmax(1).tolist()]
    runs = []
    for label, group in itertools.groupby(range(len(labels)), labels.__getitem__):
        first, *rest = group
        runs.append(f"{label} (steps {first}-{rest[-1]})" if rest else f"{label} (step {first})")
    more = f", and {len(runs) - MOST_RUNS} more runs, which --json holds" if len(runs) > MOST_RUNS else ""
    probabilities = dict(zip(names, logits.softmax(1).T.tolist(), strict=True))
    return ", ".join(runs[:MOST_RUNS]) + more, {"classes": labels, "probabilities": probabilities}


def _values(outputs: Tensor, names: list[str]) -> Answer:
    predicted = dict(zip(names, outputs.movedim(-1, 0).tolist(), strict=True))
    return ", ".join(f"{name} {_shown(value)}" for name, value in predicted.items()), {"predicted": predicted}


def _shown(value: float | list[float]) -> str:
    if not isinstance(value, list):
        return f"{value:.6g}"
    if len(value) <= MOST_VALUES:
        return f"[{' '.join(map(_shown, value))}]"
    ends = (" ".join(map(_shown, end)) for end in (value[: MOST_VALUES // 2], value[-MOST_VALUES // 2 :]))
    return f"[{' ... '.join(ends)}] ({len(value)} steps)"
