"""What an export says of itself: in its metadata, and in words."""

import json

from snn.data import Preprocess
from snn.interop.agreement import BATCH_SIZES, Agreement
from snn.interop.ports import output_name, takes_lengths
from snn.models import Network
from snn.models.binary.form import BinaryForm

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
