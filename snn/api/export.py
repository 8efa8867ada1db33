"""``snn.export``: write a model for other tools, once the result has been run and compared."""

import importlib.util
import logging
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import snn
from snn.conversion.binary import BinaryForm, described, to_binary
from snn.conversion.trains import WAITS
from snn.errors import InputError, check_choice
from snn.interop import exporting
from snn.interop.agreement import MismatchError
from snn.interop.exporting import build, warn_of_unrolling
from snn.layers.introspection import copy_of, unwrapped
from snn.models import Network
from snn.outputs import check_outputs, write_output
from snn.runs.saved import SavedRun, open_run

_log = logging.getLogger(__name__)

FORMATS = {"onnx": ("onnx", "onnxscript", "onnxruntime"), "pt2": (), "nir": ("nir",)}
"""With the packages that each needs."""
INPUTS = ("static", "sequence")


@dataclass(frozen=True)
class Export:
    """A file that has passed its check. ``print`` shows what ``snn export`` does.

    Attributes:
        path: The file.
        size: Its bytes.
        signature: What it takes and gives, in words.
        check: How closely it agreed with the model, in words.
    """

    path: Path
    size: int
    signature: str
    check: str

    def __str__(self) -> str:
        return f"Wrote {self.path} ({self.size / 1e6:.2f} MB): {self.signature}.\n{self.check}"


def export(
    source: str | os.PathLike[str] | Network,
    output: str | os.PathLike[str],
    format: str | None = None,
    *,
    step: bool = False,
    input: str | None = None,
    changes: Mapping[str, Any] | None = None,
    trust: bool = False,
    force: bool = False,
    binary: bool = False,
) -> Export:
    """Export a model to ONNX, ``torch.export`` or the Neuromorphic Intermediate Representation (NIR).

    As with ``snn export``, the model is written in eval mode and float32, and only if the exported file computes the
    same outputs as the model.

    Args:
        source: A run folder, a ``.pt`` file, or a model, which is not changed.
        output: The file to write.
        format: ``"onnx"`` (Open Neural Network Exchange), ``"pt2"`` (``torch.export``) or ``"nir"``. The default is
            the suffix of ``output``.
        step: For ONNX, whether to export a single time step, with the state as further inputs and outputs.
        input: ``"static"`` for ``[B, ...]``, or ``"sequence"`` for ``[T, B, ...]`` and no encoder. The default is what
            the model was trained on.
        changes: Keys of a saved run to change, such as ``{"timesteps": 2}``.
        trust: Whether a checkpoint may import the code that it names.
        force: Whether to replace a file that is not an earlier export in this format.
        binary: Whether to write a model with integer spikes in the form of ``snn.to_binary``. For ONNX and pt2.

    Returns:
        The file's ``path`` and ``size``, and in words its ``signature`` and the result of its ``check``.

    Raises:
        InputError: For a bad argument, or a model that the format cannot hold.
        RuntimeError: If the file fails its check. Nothing is written.

    Example:
        ```python
        print(snn.export("runs/a", "model.pt2"))
        ```
    """
    path, changes = Path(output).expanduser(), changes or {}
    format = format or path.suffix.removeprefix(".").lower()
    if format not in FORMATS:
        raise InputError(f"format={format!r} is not an option. Give one of: {', '.join(map(repr, FORMATS))}.")
    if input is not None:
        check_choice("input", input, INPUTS)
    opened = _open(source, changes, trust)
    try:
        return export_opened(opened, path, format, step, input, changes, force, binary)
    except InputError as error:
        raise InputError(_with_keywords(str(error))).with_traceback(error.__traceback__) from None


def export_opened(
    source: SavedRun | Network,
    output: Path,
    kind: str,
    step: bool,
    input: str | None,
    changed: Collection[str],
    force: bool,
    binary: bool,
) -> Export:
    """What the function and the command share. Its messages name the command's flags."""
    one_step = step or kind == "nir"
    if binary and one_step:
        raise InputError(
            f"--binary does not go with {'--step' if step else '--format nir'}, in which every layer moves on at each "
            f"step: {WAITS}. Export all steps, with --format onnx or pt2."
        )
    _check_request(source, output, kind, step, changed, force)
    sequence = input == "sequence" if input else _is_for_sequences(source)
    model = _plain_copy(source.model if isinstance(source, SavedRun) else source)
    written = to_binary(model) if binary else model
    if not one_step:
        warn_of_unrolling(model)
    metadata = exporting.metadata(written, sequence, one_step, snn.__version__)
    try:
        contents, agreement = build(model, kind, step, sequence, metadata, written)
    except MismatchError as error:
        raise MismatchError(f"The export fails its check: {error}. {output} was not written.") from error.__cause__
    write_output(output, contents, kind, force=force)
    signature = exporting.signature(model, sequence, one_step, agreement.output_shape)
    if isinstance(written, BinaryForm):
        signature += f".\n{described(written).removesuffix('.')}"
    return Export(output, len(contents), signature, exporting.summary(agreement, kind, model))


def _open(source: Any, changes: Mapping[str, Any], trust: bool) -> SavedRun | Network:
    if isinstance(source, str | os.PathLike):
        return open_run(source, {"device": "cpu", **changes}, trust=trust).placed()
    model = unwrapped(source)
    if not isinstance(model, Network):
        raise InputError(
            f"source is of the type {type(model).__name__}: give a run folder, a .pt file or a Network, such as "
            'run.model. Wrap a module on [T, B, ...] as snn.models.Network({"body": module}, input_shape, timesteps).'
        )
    if isinstance(model, BinaryForm):
        raise InputError("source is a binary form. Give the model with integer spikes, and binary=True.")
    if changes:
        raise InputError("changes is for a saved run. On a model, set the attribute, as in model.timesteps = 2.")
    return model


def _with_keywords(message: str) -> str:
    """``--format onnx or pt2`` as ``format="onnx" or "pt2"``, and so on."""
    choice = "|".join([*FORMATS, *INPUTS])

    def keyword(match: re.Match[str]) -> str:
        return f"{match[1]}=" + re.sub(choice, r'"\g<0>"', match[2])

    message = re.sub(rf"(?<!\S)--(format|input) ((?:{choice})(?: or (?:{choice}))?)", keyword, message)
    return re.sub(r"(?<!\S)--(step|force|binary)\b", r"\1=True", message).replace("with --output", "as output")


def _check_request(
    source: SavedRun | Network, output: Path, kind: str, step: bool, changed: Collection[str], force: bool
) -> None:
    if missing := [name for name in FORMATS[kind] if importlib.util.find_spec(name) is None]:
        raise InputError(f'--format {kind} needs {", ".join(missing)}. In the clone, run: pip install ".[{kind}]"')
    if step and kind != "onnx":
        raise InputError(f"--step does not go with --format {kind}: drop it, or use --format onnx.")
    for change in changed:
        if change.partition("=")[0] in ("device", "precision", "backend"):
            raise InputError(f"{change} has no effect: an export is made in float32 on the CPU. Drop it.")
    kept = source.checkpoints if isinstance(source, SavedRun) else []
    check_outputs([(output, kind)], "Name another file with --output", force=force, inputs=kept)


def _is_for_sequences(source: SavedRun | Network) -> bool:
    """With no word from the user. A model that names no data is taken for one of static inputs."""
    if isinstance(source, SavedRun):
        model, told = source.model, source.takes_sequences()
        if told is None and not source.config.dataset.is_absent:
            raise InputError(
                f"Add --input static or --input sequence: {source.path} does not say which it was trained on, and its "
                "data cannot be read."
            )
    else:
        model, told = source, source.spec.takes_sequences
    if told is None and len(model.input_shape) != 3:
        _log.warning(
            'The model does not say what it takes, so its file is for a static input. Give input="static" or '
            'input="sequence" to choose.'
        )
    return bool(told)


def _plain_copy(model: Network) -> Network:
    model = copy_of(model).cpu().float().eval().requires_grad_(False)
    model.use_reference()  # The kernels round in their own way, which would blur the check.
    return model
