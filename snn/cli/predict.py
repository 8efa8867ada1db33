"""``snn predict``: a saved run's answers for images, sound files, tables and arrays."""

import argparse
import io
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from snn.cli.arguments import add_run_arguments, new_parser, read_changes, user_path
from snn.config.modules import check_gives_targets
from snn.config.resolve import IMPORTING
from snn.data.arrays import as_floats
from snn.data.images import MODES, open_image, read_image
from snn.data.sources.audio import LogMel
from snn.data.table import INPUT_KEYS, Table, carried, windows
from snn.errors import InputError, NotFiniteError, check_count
from snn.files import json_bytes, reading
from snn.hardware import algorithms, autocast
from snn.models.spec import Targets
from snn.outputs import check_outputs, printing_beside, write_output
from snn.runs.provenance import IGNORE
from snn.runs.saved import SavedRun, open_run
from snn.train.evaluation import seed_noise

MOST_RUNS = 12  # of equal labels, on one line
MOST_VALUES = 6
_PALETTE = [label * factor % 256 for label in range(256) for factor in (229, 101, 59)]  # Neighbours differ, 0 is black.

Answer = tuple[str, dict[str, Any]]
"""What is printed, and what ``--json`` holds."""


@dataclass(frozen=True)
class Sample:
    """``values`` are not yet preprocessed, and start with the steps if they are a ``sequence``."""

    name: str
    values: Tensor
    sequence: bool
    lines: list[int] | None = None
    """Of a table's rows, one for each step."""
    size: tuple[int, int] | None = None
    """Of an image's file, before it was resized."""


def main(arguments: Sequence[str]) -> None:
    flags = _parser().parse_intermixed_args(arguments)
    check_count("--top", flags.top)
    keys = tuple(f"{key}=" for key in (IGNORE, *(f"model.{key}" for key in IMPORTING)))  # as other commands take them
    changes = {"device": flags.device} | read_changes([name for name in flags.files if name.startswith(keys)])
    flags.files = [name for name in flags.files if not name.startswith(keys)]
    run = open_run(flags.run, changes, trust=flags.trust).placed()
    check_gives_targets(run.model)
    names, targets, predictions = list(run.model.classes or ()), run.model.targets, []
    if targets.own_read_out:
        run.config.task.require()
    if not (suffixes := _suffixes(targets, len(names))) and flags.output:
        raise InputError("--output is for masks, images and arrays. Write these predictions with --json FILE.")
    inputs = [*run.checkpoints, *(Path(name).expanduser() for name in flags.files)]
    if json := flags.json:
        check_outputs([(json, "predictions")], "Name another with --json", force=flags.force, inputs=inputs)
    spelling = {key: value for key in ("decimal", "encoding") if (value := getattr(flags, key))}
    folder, samples = flags.output or run.path.parent / "predictions", []
    for name in flags.files:
        for sample in read_samples(run, name, spelling):
            stem = Path(name).stem + re.sub(r"\W+", "-", sample.name.removeprefix(name)).rstrip("-")
            samples.append((sample, [folder / (stem + suffix) for suffix in suffixes]))
    planned = [(file, "predictions") for _, files in samples for file in files]
    check_outputs(planned, "Rename the inputs, or name another folder with --output", force=flags.force, inputs=inputs)

    with printing_beside(json), algorithms(run.device, run.config.deterministic):
        for sample, files in samples:
            outputs = _outputs(run, sample)
            text, answer = _answer(outputs, names, targets, flags.top)
            for file in files:
                write_output(file, _encoded(outputs, file.suffix, names, targets), "predictions", force=flags.force)
            if files:
                text, answer = f"{text} -> {', '.join(map(str, files))}", answer | {"files": list(map(str, files))}
            print(f"{sample.name}: {text}")
            lines = {"lines": sample.lines} if sample.lines else {}
            predictions.append({"image" if takes_images(run) else "input": sample.name, **answer, **lines})
    if json:
        write_output(json, json_bytes(predictions), "predictions", force=flags.force)


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("predict", "Predict classes, values or masks for images, sound files, CSV files or arrays.")
    add_run_arguments(parser, changes=False)
    parser.add_argument("files", nargs="+", metavar="FILE", help="of the kind that the run was trained on, or .npy")
    parser.add_argument("--top", type=int, default=3, metavar="K", help="how many classes to print (default: 3)")
    parser.add_argument(
        "--json", type=user_path, metavar="FILE", help="also write every probability or value to this file"
    )
    parser.add_argument(
        "--output", type=user_path, metavar="FOLDER", help="for masks and images (default: predictions/ in the run)"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    parser.add_argument("--decimal", choices=("auto", "point", "comma"), help="of CSV files (default: the run's)")
    parser.add_argument("--encoding", metavar="NAME", help="of CSV files (default: the run's)")
    return parser


@torch.no_grad()
def _outputs(run: SavedRun, sample: Sample) -> Tensor:
    """Without the batch's axis. One sample at a time and with fixed noise, so that it does not depend on the others."""
    assert run.model.preprocess is not None
    seed_noise(run.device, 0, "prediction")
    x = run.model.preprocess(sample.values.unsqueeze(int(sample.sequence)).to(run.device))
    try:
        with autocast(run.device, run.precision):
            outputs = run.model(x).squeeze(int(run.model.targets.each_step)).float().cpu()
    except InputError as error:
        raise InputError(f"For {sample.name}: {error}") from None
    if not outputs.isfinite().all():
        raise NotFiniteError(f"The scores for {sample.name} are not finite: {run.path} may hold a NaN.")
    if sample.size and run.model.targets.size == run.model.input_shape[1:]:  # It is to lie over the user's image.
        return F.interpolate(outputs[None], sample.size, mode="bilinear")[0]
    return outputs


def _answer(outputs: Tensor, names: list[str], targets: Targets, top: int) -> Answer:
    if targets.task == "segmentation":
        shares = _ranked(names, outputs.argmax(0).flatten().bincount(minlength=len(names)) / outputs[0].numel())
        return _percentages([pair for pair in shares.items() if pair[1]][:top]), {"shares": shares}
    if targets.own_read_out and not targets.size and outputs.shape[targets.each_step :] != (len(names),):
        return _values(outputs[..., None] if outputs.dim() < 2 else outputs.flatten()[:, None], ["prediction"])
    if targets.size or targets.shape:
        text = f"{list(outputs.shape)} values from {outputs.min():.6g} to {outputs.max():.6g}"
        return text, {} if targets.size else {"predicted": outputs.tolist()}
    if targets.task == "multilabel":
        return _labels(outputs, names)
    if targets.task == "classification":
        ranked = _ranked(names, outputs.softmax(0))
        return _percentages([*ranked.items()][:top]), {"class": next(iter(ranked)), "probabilities": ranked}
    return _steps(outputs, names) if targets.task == "per_step" else _values(outputs, names)


def _suffixes(targets: Targets, outputs: int) -> list[str]:
    """Of the files that a sample's prediction goes to."""
    if targets.task == "segmentation":
        return [".png"]
    pictured = bool(targets.span) and outputs in MODES and not targets.each_step
    return [".npy"] * bool(targets.size or targets.shape) + [".png"] * pictured


def _encoded(outputs: Tensor, suffix: str, names: list[str], targets: Targets) -> bytes:
    """A mask has the labels of the training masks as its pixels, and a palette to be looked at."""
    file = io.BytesIO()
    if suffix == ".npy":
        np.save(file, outputs.numpy())
    elif targets.span:
        shades = np.interp(outputs.permute(1, 2, 0).squeeze(2).numpy(), targets.span, (0, 255))
        Image.fromarray(shades.round().astype(np.uint8)).save(file, "PNG")
    else:
        numbered = all(name.isdecimal() and int(name) < 2**16 for name in names)
        labels = np.array(list(map(int, names)) if numbered else range(len(names)))
        image = Image.fromarray(labels[outputs.argmax(0).numpy()].astype(np.uint8 if labels.max() < 256 else np.uint16))
        if image.mode == "L":
            image.putpalette(_PALETTE)
        image.save(file, "PNG")
    return file.getvalue()


def _ranked(names: list[str], values: Tensor) -> dict[str, float]:
    return dict(sorted(zip(names, values.tolist(), strict=True), key=lambda pair: -pair[1]))


def _percentages(pairs: list[tuple[str, float]]) -> str:
    return ", ".join(f"{name} {share:.1%}" for name, share in pairs)


def _labels(logits: Tensor, names: list[str]) -> Answer:
    if logits.dim() > 1:
        text, answer = _values(logits.sigmoid(), names)
        return text, {"probabilities": answer["predicted"]}
    ranked = _ranked(names, logits.sigmoid())
    held = [pair for pair in ranked.items() if pair[1] > 0.5]
    return _percentages(held) or "no label", {"labels": [name for name, _ in held], "probabilities": ranked}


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


def takes_images(run: SavedRun) -> bool:
    return len(run.model.input_shape) == 3 and getattr(run.model.preprocess, "pixels", True)


def read_samples(run: SavedRun, name: str, spelling: Mapping[str, str]) -> list[Sample]:
    """``spelling`` has those of a table's ``decimal`` and ``encoding`` that differ from the run's."""
    path, data = Path(name).expanduser(), run.config.dataset
    if path.suffix.lower() == ".npy":
        return _from_array(run, path, name)
    if takes_images(run):
        channels, height, width = run.model.input_shape
        bits = getattr(run.model.preprocess, "bits", None)
        return [Sample(name, read_image(path, (channels, height, width), bits), False, size=_size(run, path))]
    if data.name in ("audio", "spoken_digits"):
        log_mel = LogMel.of(data.options)
        [frames] = log_mel.read([path], run.config.timesteps if log_mel.truncate else run.model.max_steps)
        return [Sample(name, torch.from_numpy(frames), True)]
    if data.name == "csv":
        keys: dict[str, Any] = data.options | {"features": getattr(run.model.preprocess, "features", ()), **spelling}
        try:
            table = Table(path, **{key: keys[key] for key in INPUT_KEYS})
            if (group := run.config.data.group) in [column.name for column in table.columns]:
                table.group = group
            return _from_table(run, name, table)
        except InputError as error:
            message = str(error).replace("data.decimal=", "--decimal=").replace("data.encoding=", "--encoding=")
            raise InputError(message) from None
    raise InputError(
        f"{run.path} was trained on data={data.name}, whose samples are not 8-bit images, sounds or a table's rows, so "
        f"it cannot take {name}. Give a .npy file from numpy.save, with {list(run.model.input_shape)} numbers a step."
    )


def _size(run: SavedRun, path: Path) -> tuple[int, int] | None:
    if not run.model.targets.size:  # Turning a photo upright decodes all of it.
        return None
    with open_image(path) as image:
        return (ImageOps.exif_transpose(image) or image).size[::-1]


def _from_table(run: SavedRun, name: str, table: Table) -> list[Sample]:
    x, lines, samples = table.inputs(), table.lines, []
    usual: Any = getattr(run.model.preprocess, "mean", None)
    for label, rows in table.sequences(np.arange(len(x))).items():
        x[rows] = np.nan_to_num(carried(x[rows]), nan=usual)
        for own in [rows] if table.sequence else windows(rows, run.config.timesteps):
            part = label if table.sequence else f"lines {lines[own[0]]} to {lines[own[-1]]}"
            samples.append(Sample(f"{name}, {part}", torch.from_numpy(as_floats(x[own])), True, lines[own].tolist()))
    return samples


def _from_array(run: SavedRun, path: Path, name: str) -> list[Sample]:
    stored, shape, layout = _load(path), run.model.input_shape, run.config.dataset.options.get("layout")
    x = stored.swapaxes(-1, -2) if layout == "NCT" and stored.ndim > 1 else stored
    x = _channels_first(x, shape, layout in ("NHWC", "NTHWC"))
    leading, sequence = x.ndim - len(shape), run.takes_sequences()
    if sequence is None and leading == 1:
        raise InputError(
            f"{name} could hold one sequence or {len(x)} static samples, and {run.path} does not say which it takes: "
            "save a sequence with a first axis of 1, or each static sample in its own file."
        )
    sequence = leading == 2 if sequence is None else sequence
    if leading - sequence not in (0, 1) or x.shape[leading:] != shape:
        one = ", ".join(["T"] * sequence + [str(size) for size in shape])
        raise InputError(f"{name} has the shape {list(stored.shape)}: give [{one}], or [N, {one}] for several.")
    if takes_images(run) and not (x.dtype.kind in "iu" and x.min() >= 0 and x.max() <= 255):
        raise InputError(f"{name} is {x.dtype}, but {run.path} takes pixels: give whole numbers from 0 to 255.")
    values = torch.from_numpy(np.array(x, np.uint8, order="C") if takes_images(run) else as_floats(x))
    if leading == sequence:
        return [Sample(name, values, sequence)]
    return [Sample(f"{name}[{index}]", each, sequence) for index, each in enumerate(values)]


def _load(path: Path) -> np.ndarray:
    with reading(path), path.open("rb") as file:
        try:
            x = np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, EOFError, MemoryError) as error:
            raise InputError(
                f"{path} is damaged, is no .npy file, or holds pickled Python objects, which could run code ({error}). "
                "Write numbers with numpy.save, and sequences of unequal length each to its own file."
            ) from None
    if x.dtype.kind not in "biuf" or x.size == 0:
        raise InputError(f"{path} is {x.dtype} {list(x.shape)}: give real numbers, and no empty axis.")
    if not max(-float(x.min()), float(x.max())) <= float(np.finfo(np.float32).max):
        raise InputError(f"{path} holds NaN, or a value that is infinite in float32: fill in or drop those samples.")
    return x


def _channels_first(x: np.ndarray, shape: tuple[int, ...], trained_last: bool) -> np.ndarray:
    """As training does, this takes channels last too, and no axis for a single channel."""
    if len(shape) == 3 and x.shape[-3:] == (*shape[1:], shape[0]) and (trained_last or x.shape[-3:] != shape):
        return np.moveaxis(x, -1, -3)
    if shape[0] == 1 and x.shape[-len(shape) :] != shape and x.shape[-2:] == shape[1:]:
        return x[..., None, :, :]
    return x[:, None] if shape == (1,) and x.ndim == 1 else x
