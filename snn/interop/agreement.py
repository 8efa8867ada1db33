"""What goes into an export and what comes out, and whether it computes what the model does.

In float32 one rounding can flip a spike, and the flip spreads, so logits alone cannot tell a right export from a
slightly wrong one. Here each layer of the model is fed the export's spikes, and a flip stays where it arose.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import InputError
from snn.layers.encoders import NormalizedPoissonEncoder, PoissonEncoder
from snn.layers.padding import masked, valid_steps
from snn.layers.synapses import DelayedLinear
from snn.models import Network
from snn.neurons.base import neuron_layers
from snn.neurons.calls import layer_name, module_name
from snn.quantization.layers import IntegerNetwork

FOR_SEQUENCES = 'Add --input sequence (input="sequence"), and encode the input yourself.'


def takes_lengths(model: Network, sequence: bool) -> bool:
    """Whether a file of all steps has each sample's length as a second input."""
    return sequence and model.padded


def example(model: Network, sequence: bool, batch: object) -> tuple[Tensor, dict[str, Tensor], tuple[Any, ...]]:
    """To trace a file of all steps with: an input, keyword arguments, and for each the axis that is the ``batch``."""
    if isinstance(model.encoder, NormalizedPoissonEncoder) and not sequence:
        raise InputError(f"No file can make the draws of a NormalizedPoissonEncoder. {FOR_SEQUENCES}")
    x = torch.zeros(*([model.timesteps] if sequence else []), 2, *model.input_shape)
    if takes_lengths(model, sequence):
        return x, {"lengths": torch.tensor([model.timesteps, 1])}, ({1: batch}, {0: batch})
    return x, {}, ({int(sequence): batch},)


def output_name(model: Network, one_step: bool = False) -> str:
    return "predictions" if model.targets.task in ("regression", "own") else "scores" if one_step else "logits"


ENCODER = "encoder"

Run = Callable[..., tuple[Tensor, dict[str, Tensor]]]
"""An export at work: from the model's arguments to its output, and to each tapped layer's, ``[T, B, ...]``."""


def tapped_layers(model: Network) -> dict[str, nn.Module]:
    """A random encoder, and every neuron layer."""
    encoder = {ENCODER: model.encoder} if isinstance(model.encoder, PoissonEncoder) else {}
    return {**encoder, **neuron_layers(model)}


@contextmanager
def tapping(model: Network, replacements: dict[str, Tensor] | None = None) -> Iterator[dict[str, Tensor]]:
    """Collect what each call of a tapped layer puts out. With ``replacements``, later layers see those instead."""
    outputs: dict[str, Tensor] = {}

    def keep(name: str, module: nn.Module, args: object, output: Tensor) -> Tensor:
        name = layer_name(name, sum(module_name(earlier) == name for earlier in outputs))
        outputs[name] = output
        return (output if replacements is None else replacements[name]).clone()  # for a user's x += y

    with ExitStack() as hooks:
        for name, layer in tapped_layers(model).items():
            hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
        yield outputs


BATCH_SIZES = (1, 7, 8, 8, 8, 8, 12, 12)
_TOLERANCE = 1e-4  # Of a sample's largest value.
_ROUNDINGS = 4  # Of float32 at a target's offset.
_FLIP_SHARE, _SPARE_FLIPS = 1e-5, 2  # For each layer. Rounding flips about one output in ten million.


class MismatchError(RuntimeError):
    """The export does not compute what the model does."""


@dataclass
class Agreement:
    """The counts are by layer."""

    compared: Counter[str] = field(default_factory=Counter)
    flipped: Counter[str] = field(default_factory=Counter)
    fired: Counter[str] = field(default_factory=Counter)
    logit_error: float = 0.0
    output_shape: tuple[int, ...] = ()
    """Of one sample at one step."""


@torch.no_grad()
def compare(model: Network, run: Run, sequence: bool, padded: bool = False, streams: bool = False) -> Agreement:
    """Run both on random inputs, and raise ``MismatchError`` where rounding cannot explain a difference.

    An export that ``streams`` also gets a longer sequence, which reaches each step's values and outlasts all delays.
    """
    delays = sum(layer.max_delay for layer in model.modules() if isinstance(layer, DelayedLinear))
    agreement, longer = Agreement(), model.max_steps or 2 * model.timesteps + delays
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for batch in BATCH_SIZES:
            steps = [longer if streams and batch == 1 else model.timesteps] if sequence else []
            # From faint to strong, so that every layer gets to fire, whatever data it was trained on.
            gains = 2 ** torch.empty(batch, *[1] * len(model.input_shape)).uniform_(-2, 3)
            x = gains * (torch.randn(*steps, batch, *model.input_shape) + torch.randn_like(gains) / 2)
            lengths = {"lengths": torch.randint(1, model.timesteps + 1, (batch,))} if padded else {}
            logits, theirs = run(x, **lengths)
            with tapping(model, theirs) as ours:
                expected = model(x, **lengths)
            if ENCODER in ours:
                _compare_draws(x, ours.pop(ENCODER), theirs[ENCODER])
            for name, output in ours.items():
                flips = _differing(name, output, theirs[name]).sum(2)
                # After a sample's first flip the layer's two states have parted, so its later steps prove nothing.
                in_step = flips.cumsum(0) == flips
                agreement.flipped[name] += int(flips[in_step].sum())
                agreement.compared[name] += int(in_step.sum()) * output[0, 0].numel()
                agreement.fired[module_name(name)] += int(output.count_nonzero())
            agreement.logit_error = max(agreement.logit_error, _compare_outputs(model, expected, logits, **lengths))
            agreement.output_shape = tuple(expected.shape[1 + model.targets.each_step :])
    exact = isinstance(model, IntegerNetwork)  # It rounds nothing.
    for name, flipped in agreement.flipped.items():
        if flipped > (0 if exact else _SPARE_FLIPS + _FLIP_SHARE * agreement.compared[name]):
            raise MismatchError(f"{flipped:,} of {agreement.compared[name]:,} outputs of {name} differ")
    return agreement


def _compare_outputs(model: Network, ours: Tensor, theirs: Tensor, lengths: Tensor | None = None) -> float:
    """The largest difference. Targets are compared standardised, so that neither offset nor unit hides one."""
    name, targets = f"the {output_name(model)}", model.targets
    ours, theirs = (ours, theirs) if targets.each_step else (ours[None], theirs[None])
    differing = _differing(name, ours, theirs)
    if targets.mean and not targets.own_read_out:
        scores = model._standardized(ours)
        if lengths is not None and targets.each_step:
            scores = masked(scores, valid_steps(lengths, len(scores)))
        resolution = _ROUNDINGS * torch.finfo(ours.dtype).eps * ours.abs()
        differing = (ours - theirs).abs() > _tolerance(scores) * model._target_std + resolution
    error = (ours - theirs).abs().max().item()
    if differing.any():
        raise MismatchError(f"from the same spikes, {name} differ by {error:.1e}")
    return error


def _tolerance(values: Tensor) -> Tensor:
    """For each sample of ``[T, B, ...]``."""
    return _TOLERANCE * values.abs().amax((0, *range(2, values.dim())), keepdim=True) + 1e-6


def _differing(name: str, ours: Tensor, theirs: Tensor) -> Tensor:
    """A mask ``[T, B, N]``. The tolerance is for layers whose outputs are no spikes."""
    if ours.shape != theirs.shape:
        raise MismatchError(f"the shape of {name} is {list(theirs.shape)}, not {list(ours.shape)}")
    ours, theirs = ours[..., None].flatten(2), theirs[..., None].flatten(2)
    if not (ours.isfinite().all() and theirs.isfinite().all()):
        raise MismatchError(f"{name} came out as NaN or infinite, so the checkpoint may hold a NaN")
    return (ours - theirs).abs() > _tolerance(ours)


def _compare_draws(x: Tensor, ours: Tensor, theirs: Tensor) -> None:
    """Two generators never give the same spikes, but must give as many, and new ones as often."""
    differences = {
        "fires at another rate": (ours - theirs) * x.sign(),
        "does not draw anew at each step": ours.diff(dim=0).abs() - theirs.diff(dim=0).abs(),
    }
    for fault, difference in differences.items():
        if difference.sum().abs() > 8 * difference.square().sum().sqrt():  # Eight standard deviations.
            raise MismatchError(f"the encoder {fault}")
