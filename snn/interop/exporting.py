"""Building an export in any format, running it beside its model, and what it says of itself."""

import importlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import torch

from snn.conversion.binary import BinaryForm
from snn.data.dataset import Preprocess
from snn.errors import InputError
from snn.interop.agreement import BATCH_SIZES, Agreement, MismatchError, compare, output_name, takes_lengths
from snn.models import Network
from snn.neurons.base import neuron_layers

_log = logging.getLogger(__name__)

_SECONDS = 0.5  # To export one step of one neuron layer, roughly.


def build(
    model: Network, kind: str, step: bool, sequence: bool, metadata: dict[str, str], written: Network
) -> tuple[bytes, Agreement]:
    """The file of ``written``, which is ``model`` or its binary form, if it agrees with ``model``."""
    padded = takes_lengths(model, sequence) and not step and kind != "nir"
    with _quiet(), torch.random.fork_rng(devices=[]):
        module = importlib.import_module(f"snn.interop.{kind}_file")
        write, read = (module.write_step, module.read_step) if step else (module.write, module.read)
        try:
            contents = write(written, sequence, metadata)
            return contents, compare(model, read(contents, model, sequence), sequence, padded)
        except (InputError, MismatchError, MemoryError):
            raise
        except Exception as error:  # A user's own layer can fail the exporters in many ways.
            cause = error.__cause__ or error
            reason = str(cause).strip().partition("\n")[0][:300]
            raise MismatchError(f"it cannot be built or run ({type(cause).__name__}: {reason})") from error


def warn_of_unrolling(model: Network) -> None:
    """Before a file of all steps, which holds each neuron's operations once for each step."""
    layers = sum(layer.streams for layer in neuron_layers(model).values())
    if (minutes := _SECONDS * layers * model.timesteps / 60) >= 1.5:
        _log.warning(
            f"A file of all {model.timesteps:,} steps repeats the neurons' operations for each, and may take "
            f"{minutes:.0f} minutes or more to build. A file of one step takes seconds, and runs sequences of any "
            "length: give --format onnx --step, or in Python step=True."
        )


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


_RUNTIMES = {"onnx": "ONNX Runtime", "pt2": "PyTorch", "nir": "a simulator of NIR's equations"}


def metadata(model: Network, sequence: bool, one_step: bool, version: str) -> dict[str, str]:
    values = {
        "task": model.targets.task,
        "each_step": model.targets.each_step,
        "classes": model.classes,
        "preprocess": model.preprocess.described() if isinstance(model.preprocess, Preprocess) else None,
        "input": "sequence" if sequence else "static",
        "input_shape": model.input_shape,
        "lengths": takes_lengths(model, sequence) and not one_step,
        "timesteps": model.timesteps,
        "max_steps": model.max_steps,
    }
    if isinstance(model, BinaryForm):
        values |= {"binary_steps": model.binary_steps, "latency_steps": model.latency}
    return {key: json.dumps(value) for key, value in (values | {"snn_version": version}).items()}


def signature(model: Network, sequence: bool, one_step: bool, output_shape: tuple[int, ...]) -> str:
    """``output_shape`` is that of one sample at one step."""
    targets, steps, sample = model.targets, model.timesteps, ", ".join(map(str, model.input_shape))
    name, units = output_name(model, one_step), " in the targets' units" if targets.mean else ""
    padded, outputs = takes_lengths(model, sequence), ", ".join(map(str, output_shape))
    if not one_step:
        given = f"input [{f'{steps}, ' if sequence else ''}B, {sample}]{' and lengths [B]' if padded else ''}"
        return f"{given} to {name} [{f'{steps}, ' if targets.each_step else ''}B, {outputs}]{units}"
    over = "its own steps" if padded else f"{steps} steps"
    if targets.each_step:
        result = f"each step has its own {'predictions' if targets.mean else 'logits, which are those scores'}"
    elif targets.mean:
        result = f"a sample's prediction is the mean over {over}"
    else:
        result = f"{'a sample has as its logits' if padded else 'the logits are'} the mean of the scores over {over}"
    return (
        f"one step, from input [B, {sample}] to {name} [B, {outputs}]{units}.\nThe state starts at zero, and {result}"
    )


def summary(agreement: Agreement, kind: str, model: Network) -> str:
    lines = [
        f"Ran it in {_RUNTIMES[kind]} beside the model, layer by layer, on {sum(BATCH_SIZES)} random inputs in batches "
        f"of {min(BATCH_SIZES)} to {max(BATCH_SIZES)}.",
        f"{agreement.flipped.total():,} of {agreement.compared.total():,} neuron outputs differ, and from the same "
        f"spikes the {output_name(model)} differ by {agreement.logit_error:.1e} at most.",
    ]
    if agreement.drew_noise:
        lines.append("Like the model, the file draws new Poisson spikes at each call. Their rates agree.")
    if silent := [name for name, count in agreement.fired.items() if not count]:
        lines.append(f"warning: {', '.join(silent)} never fired, so the weights around them are unchecked.")
    return "\n".join(lines)
