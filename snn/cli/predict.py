"""``snn predict``: classify image files with a saved run."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from snn.cli.saved import add_run_arguments, checkpoints
from snn.data.images import read_image
from snn.errors import InputError, NotFiniteError, check_count
from snn.files import json_bytes
from snn.hardware import algorithms, autocast
from snn.outputs import check_outputs, json_with, printing_beside, write_output
from snn.runs.saved import SavedRun, open_run
from snn.train.evaluation import seed_noise

_is_predictions = json_with({"image", "class", "probabilities"})


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("snn predict", description="Classify image files.", allow_abbrev=False)
    add_run_arguments(parser, changes=False)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="of any size, in grey or in colour")
    parser.add_argument("--top", type=int, default=3, metavar="K", help="how many classes to print (default: 3)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every class's probability to this file")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    flags = parser.parse_intermixed_args(arguments)
    check_count("--top", flags.top)
    run = open_run(flags.run, {"device": flags.device}, trust=flags.trust)
    paths, json = [Path(name).expanduser() for name in flags.images], flags.json and flags.json.expanduser()
    if json:
        inputs = [*checkpoints(run), *paths]
        check_outputs([(json, _is_predictions)], "Name another with --json", force=flags.force, inputs=inputs)
    classes = list(run.model.classes or ())
    if len(run.model.input_shape) != 3 or not getattr(run.model.preprocess, "pixels", True):
        raise InputError(
            f"{run.path} was trained on data={run.config.dataset.name}, whose samples are not 8-bit images. "
            "Call the model from snn.load on your own tensors instead."
        )
    channels, height, width = run.model.input_shape
    bits = getattr(run.model.preprocess, "bits", None)
    images = [read_image(path, (channels, height, width), bits) for path in paths]

    predictions = []
    with printing_beside(json), algorithms(run.device, run.config.deterministic):
        for name, image in zip(flags.images, images, strict=True):
            probabilities = _probabilities(run, image, name)
            ranked = sorted(zip(classes, probabilities, strict=True), key=lambda pair: -pair[1])
            print(f"{name}: " + ", ".join(f"{label} {probability:.1%}" for label, probability in ranked[: flags.top]))
            predictions.append({"image": name, "class": ranked[0][0], "probabilities": dict(ranked)})
    if json:
        write_output(json, json_bytes(predictions))


@torch.no_grad()
def _probabilities(run: SavedRun, image: Tensor, name: str) -> list[float]:
    """One image at a time and with fixed noise, so that its answer does not depend on the other files."""
    assert run.model.preprocess is not None
    seed_noise(run.device, 0, "prediction")
    with autocast(run.device, run.precision):
        logits = run.model(run.model.preprocess(image[None].to(run.device)))[0]
    if not logits.isfinite().all():
        raise NotFiniteError(f"The scores for {name} are not finite: {run.path} may hold a NaN.")
    return logits.float().softmax(0).tolist()
