"""Building an export in any format, and running it beside its model."""

import importlib
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import torch

from snn.errors import InputError
from snn.interop.agreement import Agreement, MismatchError, compare
from snn.interop.ports import takes_lengths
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
