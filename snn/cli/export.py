"""``snn export``: write a saved run's model for other tools, once the result has been run and compared."""

import argparse
import importlib
import importlib.util
import io
import json
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from snn import __version__
from snn.cli.saved import add_run_arguments, checkpoints, open_from
from snn.config.splits import load_splits
from snn.data import Preprocess
from snn.errors import InputError
from snn.interop.agreement import BATCH_SIZES, Agreement, MismatchError, compare
from snn.interop.exported import KINDS
from snn.models import Network
from snn.outputs import check_outputs, printing_beside, write_output
from snn.runs.saved import SavedRun

_PACKAGES = {"onnx": ("onnx", "onnxscript", "onnxruntime"), "pt2": (), "nir": ("nir",)}
_RUNTIMES = {"onnx": "ONNX Runtime", "pt2": "PyTorch", "nir": "a simulator of NIR's equations"}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "snn export", description="Write a run's model for other tools, and check the result.", allow_abbrev=False
    )
    add_run_arguments(parser)
    parser.add_argument("--format", required=True, choices=list(_PACKAGES), help="pt2 is torch.export")
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help="written if the check passes")
    parser.add_argument("--step", action="store_true", help="for onnx: one step, with the state as inputs and outputs")
    parser.add_argument(
        "--input",
        choices=["static", "sequence"],
        help="[B, ...], or [T, B, ...] and no encoder (default: as the run's data)",
    )
    flags, run = open_from(parser, arguments)
    output = flags.output.expanduser()
    _check_request(flags, run, output)
    sequence = flags.input == "sequence" if flags.input else _trained_on_sequences(run)
    model = run.model.cpu().requires_grad_(False)
    model.use_reference()  # The kernels round in their own way, which would blur the check.
    try:
        contents, agreement = _export(model, flags.format, flags.step, sequence)
    except MismatchError as error:
        print(f"error: The export fails its check: {error}. {output} was not written.", file=sys.stderr)
        raise SystemExit(1) from None
    write_output(output, contents)
    with printing_beside(output):
        print(f"Wrote {output} ({len(contents) / 1e6:.2f} MB): {_signature(model, flags, sequence)}.")
        print(_summary(agreement, _RUNTIMES[flags.format]))


def _check_request(flags: argparse.Namespace, run: SavedRun, output: Path) -> None:
    if missing := [name for name in _PACKAGES[flags.format] if importlib.util.find_spec(name) is None]:
        raise InputError(
            f'--format {flags.format} needs {", ".join(missing)}. In the clone, run: pip install ".[{flags.format}]"'
        )
    if flags.step and flags.format != "onnx":
        raise InputError(f"--step does not go with --format {flags.format}: drop it, or use --format onnx.")
    for change in flags.changes:
        if change.partition("=")[0] in ("device", "precision", "backend"):
            raise InputError(f"{change} has no effect: an export is made in float32 on the CPU. Drop it.")
    cure = "Name another file with --output"
    check_outputs([(output, KINDS[flags.format])], cure, force=flags.force, inputs=checkpoints(run))


def _trained_on_sequences(run: SavedRun) -> bool:
    """The preprocessing tells pixels and spikes apart. For other numbers only the data can tell."""
    preprocess = run.model.preprocess
    assert isinstance(preprocess, Preprocess)
    if preprocess.pixels or preprocess == Preprocess.unchanged(run.model.input_shape):
        return not preprocess.pixels
    try:
        return load_splits(run.config)[0].train.sequence
    except InputError as error:
        raise InputError(
            f"Add --input static or --input sequence: {run.path} does not say which it was trained on, and its data "
            f"cannot be read. {error}"
        ) from None


def _export(model: Network, kind: str, step: bool, sequence: bool) -> tuple[bytes, Agreement]:
    assert isinstance(model.preprocess, Preprocess)
    metadata = {
        "classes": model.classes,
        "preprocess": model.preprocess.described(),
        "input": "sequence" if sequence else "static",
        "input_shape": model.input_shape,
        "timesteps": model.timesteps,
        "max_steps": model.max_steps,
        "snn_version": __version__,
    }
    with _quiet():
        module = importlib.import_module(f"snn.interop.{kind}_file")
        write, read = (module.write_step, module.read_step) if step else (module.write, module.read)
        try:
            contents = write(model, sequence, {key: json.dumps(value) for key, value in metadata.items()})
            return contents, compare(model, read(contents, model, sequence), sequence)
        except (InputError, MismatchError, MemoryError):
            raise
        except Exception as error:  # A user's own layer can fail the exporters in many ways.
            cause = error.__cause__ or error
            reason = str(cause).strip().partition("\n")[0][:300]
            raise MismatchError(f"it cannot be built or run ({type(cause).__name__}: {reason})") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters print, log and warn about their own internals."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _signature(model: Network, flags: argparse.Namespace, sequence: bool) -> str:
    sample, classes = ", ".join(map(str, model.input_shape)), len(model.classes or ())
    if not flags.step and flags.format != "nir":
        return f"input [{f'{model.timesteps}, ' if sequence else ''}B, {sample}] to logits [B, {classes}]"
    return (
        f"one step, from input [B, {sample}] to scores [B, {classes}].\n"
        f"The state starts at zero, and the logits are the mean of the scores over {model.timesteps} steps"
    )


def _summary(agreement: Agreement, runtime: str) -> str:
    lines = [
        f"Ran it in {runtime} beside the model, layer by layer, on {sum(BATCH_SIZES)} random inputs in batches of "
        f"{min(BATCH_SIZES)} to {max(BATCH_SIZES)}.",
        f"{agreement.flipped.total():,} of {agreement.compared.total():,} neuron outputs differ, and from the same "
        f"spikes the logits differ by {agreement.logit_error:.1e} at most.",
    ]
    if agreement.drew_noise:
        lines.append("Like the model, the file draws new Poisson spikes at each call. Their rates agree.")
    if silent := [name for name, count in agreement.fired.items() if not count]:
        lines.append(f"warning: {', '.join(silent)} never fired, so the weights around them are unchecked.")
    return "\n".join(lines)
