"""``snn.export``: write a model for other tools, once the result has been run and compared."""

import importlib.util
import io
import json
import logging
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import snn
from snn.conversion.binary import WAITS, BinaryForm, described, to_binary
from snn.data.dataset import Preprocess
from snn.errors import InputError, check_choice
from snn.interop.agreement import BATCH_SIZES, Agreement, MismatchError, compare, output_name, takes_lengths
from snn.interop.c.files import header_of
from snn.layers.encoders import PoissonEncoder
from snn.layers.introspection import copy_of, unwrapped
from snn.layers.passes import asking
from snn.models import Network
from snn.neurons.base import neuron_layers
from snn.neurons.recurrent import Recurrent
from snn.ops import reference
from snn.ops.reference import Step, Table, Variables
from snn.outputs import check_outputs, write_output
from snn.private import graph_loop
from snn.runs.saved import SavedRun, open_run

_log = logging.getLogger(__name__)
_MOST_UNROLLED = 16
"""So many steps take only seconds to write out, and then need no runtime that has loops."""


class Format(NamedTuple):
    module: str
    """In ``snn.interop``. It has ``write`` and ``read``."""
    runtime: str
    packages: tuple[str, ...] = ()
    one_step: bool = False
    streams: bool = False
    """Whether it runs one sample at a time, for any number of steps."""


FORMATS = {
    "onnx": Format("onnx_file", "ONNX Runtime", ("onnx", "onnxscript", "onnxruntime")),
    "pt2": Format("pt2_file", "PyTorch"),
    "nir": Format("nir_file", "snn's import of NIR", ("nir",), one_step=True),
    "c": Format("c.files", "compiled C", one_step=True, streams=True),
}
INPUTS = ("static", "sequence")
_SECONDS = 0.5  # To export one step of one neuron layer, roughly.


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
    source: str | os.PathLike[str] | Network | SavedRun,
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
    """Export a model to ONNX, ``torch.export``, the Neuromorphic Intermediate Representation (NIR) or plain C.

    As with ``snn export``, the model is written in eval mode and float32, and only if the exported file computes the
    same outputs as the model.

    Args:
        source: A run folder, a ``.pt`` file, or a model, which is not changed.
        output: The file to write. A ``.c`` file gets its header beside it.
        format: ``"onnx"`` (Open Neural Network Exchange), ``"pt2"`` (``torch.export``), ``"nir"`` or ``"c"``. The
            default is the suffix of ``output``.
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
    output, changes = Path(output).expanduser(), changes or {}
    kind = format or output.suffix.removeprefix(".").lower()
    check_choice("format", kind, FORMATS)
    if input is not None:
        check_choice("input", input, INPUTS)
    source = source if isinstance(source, SavedRun) else _open(source, changes, trust)  # The command opens its own.
    one_step = step or FORMATS[kind].one_step
    if binary and one_step:
        raise InputError(
            f"A binary form does not go with {'--step (step=True)' if step else kind.upper()}, in which every layer "
            f"moves on at each step: {WAITS}. Export all steps, as onnx or pt2."
        )
    if missing := [name for name in FORMATS[kind].packages if importlib.util.find_spec(name) is None]:
        raise InputError(f'The format {kind} needs {", ".join(missing)}. In the clone, run: pip install -e ".[{kind}]"')
    if step and kind != "onnx":
        raise InputError(f"--step (step=True) does not go with the format {kind}: drop it, or export as onnx.")
    if idle := changes.keys() & {"device", "precision", "backend"}:
        raise InputError(f"{min(idle)} has no effect: an export is made in float32 on the CPU. Drop it.")
    model, kept = (source.model, source.checkpoints) if isinstance(source, SavedRun) else (source, [])
    headers = [header_of(output)] if kind == "c" else []
    outputs = [(path, kind) for path in (output, *headers)]
    check_outputs(outputs, "Name another output", force=force, flag="--force (force=True)", inputs=kept)
    if kind == "nir" and model.targets.mean and (model.targets.size or model.targets.shape):
        raise InputError("In NIR, snn can give only a vector of targets its units. Export as onnx or pt2.")
    sequence = input == "sequence" if input else _is_for_sequences(source)

    model = copy_of(model).cpu().float().eval().requires_grad_(False)
    model.use_reference()  # The kernels round in their own way, which would blur the check.
    written = to_binary(model) if binary else model
    try:
        with torch.backends.opt_einsum.flags(enabled=False):  # Where it is installed, it would fix the batch size.
            built = partial(build, model, written, kind, one_step, sequence, *headers)
            contents, agreement = built() if one_step or model.timesteps <= _MOST_UNROLLED else _in_loops(built, model)
    except MismatchError as error:
        raise MismatchError(f"The export fails its check: {error}. {output} was not written.") from error.__cause__
    signature = _signature(model, sequence, one_step, agreement.output_shape, batched=not FORMATS[kind].streams)
    for header in headers:
        write_output(header, contents.header, kind, force=force)
        signature += (
            f".\nWith {header.name}, it takes {contents.constants:,} bytes of flash besides its code, and "
            f"{contents.state.itemsize:,} bytes of RAM"
        )
        contents = contents.source
    write_output(output, contents, kind, force=force)
    if isinstance(written, BinaryForm):
        signature += f".\n{described(written).removesuffix('.')}"
    return Export(output, len(contents), signature, _summary(agreement, kind, model, sequence))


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


def _is_for_sequences(source: SavedRun | Network) -> bool:
    """With no word from the user. A model that names no data is taken for one of static inputs."""
    if isinstance(source, SavedRun):
        model, told = source.model, source.takes_sequences()
        if told is None and not source.config.dataset.is_absent:
            raise InputError(
                f"{source.path} does not say what it was trained on, and its data cannot be read. Add --input static "
                'or --input sequence (input="sequence").'
            )
    else:
        model, told = source, source.spec.takes_sequences
    if told is None and len(model.input_shape) != 3:
        _log.warning(
            'The model does not say what it takes, so its file is for a static input. Give input="static" or '
            'input="sequence" to choose.'
        )
    return bool(told)


def _in_loops(built: Callable[[], tuple[Any, Agreement]], model: Network) -> tuple[Any, Agreement]:
    """Many steps go into loops, if the exporter can follow the layers there. Otherwise each is written out."""
    layers = [layer for layer in neuron_layers(model).values() if layer.streams]
    _warn_of_unrolling(sum(isinstance(layer, Recurrent) and not layer._runs_all_steps() for layer in layers), model)
    try:
        with asking(run_steps=_looped):
            return built()
    except MismatchError as error:
        if error.__cause__ is None:  # It was built, and it is wrong.
            raise
        _log.debug("The steps do not go into a loop: %s.", error)
    _warn_of_unrolling(len(layers), model)
    return built()


def _looped(
    step: Step, x: Tensor, state: Variables, tables: Mapping[str, Table]
) -> tuple[Any, list[Tensor], Variables]:
    """As ``reference.scan``, but in an export the outputs are one tensor, and there are no charges."""
    if not torch.compiler.is_exporting() or len(x) <= _MOST_UNROLLED:
        return reference.scan(step, x, state, tables)
    shaped = reference.broadcasting(tables, x)
    timed = {name: shaped.pop(name) for name, table in tables.items() if "T" in table.axes}

    def body(before: list[Tensor], rows: tuple[Tensor, dict[str, Tensor]]) -> tuple[list[Tensor], Tensor]:
        output, _, after = step(rows[0], tuple(before), shaped | rows[1])
        return [*map(_own, after)], _own(output.to(x.dtype))

    last, outputs = graph_loop(body, [*map(_own, state)], (x, timed))
    return outputs, [], tuple(last)


def _own(x: Tensor) -> Tensor:
    """The loop's tensors must share no memory, and keep their strides from step to step."""
    return x.clone(memory_format=torch.contiguous_format)


def _warn_of_unrolling(layers: int, model: Network) -> None:
    if (minutes := _SECONDS * layers * model.timesteps / 60) >= 1.5:
        _log.warning(
            f"These neurons cannot be exported as a loop. A file of all {model.timesteps:,} steps repeats their "
            f"operations for each, and may take {minutes:.0f} minutes or more to build. A file of one step takes "
            "seconds, and runs sequences of any length: export as onnx with --step (step=True)."
        )


def build(
    model: Network, written: Network, kind: str, one_step: bool, sequence: bool, *headers: Path
) -> tuple[Any, Agreement]:
    """The file of ``written``, which is ``model`` or its binary form, if it agrees with ``model``."""
    with ExitStack() as undo, warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()  # The exporters print, log and warn about their own internals.
        warnings.simplefilter("ignore")
        file = importlib.import_module(f"snn.interop.{FORMATS[kind].module}")
        write, read = (file.write_step, file.read_step) if one_step and kind == "onnx" else (file.write, file.read)
        try:
            contents = write(written, sequence, _metadata(written, sequence, one_step), *headers)
            padded = takes_lengths(model, sequence) and not one_step
            return contents, compare(model, read(contents, model, sequence), sequence, padded, FORMATS[kind].streams)
        except (InputError, MismatchError, MemoryError):
            raise
        except Exception as error:  # A user's own layer can fail the exporters in many ways.
            cause = error.__cause__ or error
            reason = str(cause).strip().partition("\n")[0][:300]
            raise MismatchError(f"it cannot be built or run ({type(cause).__name__}: {reason})") from error


def _metadata(model: Network, sequence: bool, one_step: bool) -> dict[str, str]:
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
        "snn_version": snn.__version__,
    }
    if isinstance(model, BinaryForm):
        values |= {"binary_steps": model.binary_steps, "latency_steps": model.latency}
    return {key: json.dumps(value) for key, value in values.items()}


def _signature(model: Network, sequence: bool, one_step: bool, output_shape: tuple[int, ...], batched: bool) -> str:
    """``output_shape`` is that of one sample at one step."""
    sample, outputs = (", ".join(map(str, shape)) for shape in (model.input_shape, output_shape))
    name, each_step, own = output_name(model, one_step), model.targets.each_step, model.targets.own_read_out
    units = " in the targets' units" if model.targets.mean else ""
    if one_step:
        result = "each step has its own result" if each_step else "a sample's result is the mean over its own steps"
        result = "the result is your task's read_out of the steps" if own else result
        batch, start = ("B, ", "at zero") if batched else ("", "with a reset")
        ports = f"input [{batch}{sample}] to {name} [{batch}{outputs}]{units}"
        return f"one step, from {ports}.\nThe state starts {start}, and {result}"
    steps, lengths = f"{model.timesteps}, ", " and lengths [B]" if takes_lengths(model, sequence) else ""
    given = f"{steps * each_step}B, {outputs}".removesuffix(", ")
    return f"input [{steps * sequence}B, {sample}]{lengths} to {name} [{given}]{units}"


def _summary(agreement: Agreement, kind: str, model: Network, sequence: bool) -> str:
    lines = [
        f"Ran it in {FORMATS[kind].runtime} beside the model, layer by layer, on {sum(BATCH_SIZES)} random inputs in "
        f"batches of {min(BATCH_SIZES)} to {max(BATCH_SIZES)}.",
        f"{agreement.flipped.total():,} of {agreement.compared.total():,} neuron outputs differ, and from the same "
        f"spikes the {output_name(model)} differ by {agreement.logit_error:.1e} at most.",
    ]
    if isinstance(model.encoder, PoissonEncoder) and not sequence:
        lines.append("Like the model, the file draws new Poisson spikes at each call. Their rates agree.")
    if silent := [name for name, count in agreement.fired.items() if not count]:
        lines.append(f"warning: {', '.join(silent)} never fired, so the weights around them are unchecked.")
    return "\n".join(lines)
