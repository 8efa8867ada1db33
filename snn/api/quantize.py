"""``snn.quantize``, and the quantisation of a whole run."""

import logging
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import nn

from snn.api.convert import check_folder, reopened, write_run
from snn.config.build import build_task
from snn.conversion.procedure import SAMPLES, inputs_in
from snn.data.augment import Augment
from snn.errors import InputError
from snn.layers.introspection import PARALLEL, copy_of, unwrapped
from snn.layers.synapses import synapses
from snn.models import Network
from snn.quantization.integer import integer_network
from snn.quantization.layers import IntegerInput, IntegerNetwork
from snn.quantization.weights import QUANTIZATION, plain_copy, with_rounded_weights
from snn.runs.saved import SavedRun
from snn.seeds import fork_rng
from snn.train.calibration import calibrate
from snn.train.distributed import Processes
from snn.train.evaluation import evaluate, seed_noise
from snn.train.fit import results_of
from snn.train.progress import Progress

_log = logging.getLogger(__name__)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def quantize(model: nn.Module, batches: Iterable[Any] = (), bits: int = 8, *, integer: bool = False) -> Any:
    """Quantise a model's weights to a few bits, and if asked its state too: post-training quantisation (PTQ).

    Each linear layer, convolution, delayed synapse and recurrent feedback gets a scale for each output channel, times
    a whole number up to ``±(2^(bits-1) - 1)``. The result keeps its real weights, and rounds them in every call. So
    training it further is quantisation-aware training (QAT), with a straight-through estimator.

    Args:
        model: Any module, or with ``integer`` a ``Network``. It is not changed.
        batches: Inputs from the training set as the model takes them, or ``(inputs, labels)`` pairs. Only ``integer``
            needs them, for the ranges of the input and the membrane potentials. Up to 1,024 samples are read.
        bits: The size of a weight, from 2 to 8.
        integer: Whether the network computes in whole numbers alone, from an input of 8 bits to its outputs' scale.

    Returns:
        A model in eval mode, which is called as ``model`` is.

    Raises:
        InputError: If ``integer`` is asked of a layer that has no such form.

    Example:
        ```python
        model, x = snn.models.rsnn(12, (), num_classes=3, timesteps=20, hidden=[32]), torch.randn(20, 8, 12)
        small = snn.quantize(model, [x], bits=4, integer=True)
        logits = small(x)  # [8, 3]
        ```
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}: give an nn.Module, such as snn.load(RUN).")
    if not isinstance(bits, Integral) or not 2 <= bits <= 8:
        raise InputError(f"bits={bits!r} is out of range: give a whole number from 2 to 8.", key="bits")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):  # It may be meant as the bits.
        raise InputError(f"batches is a {type(batches).__name__}: give a list of inputs, and the size as bits=.")
    model, top = unwrapped(model, *PARALLEL), 2 ** (int(bits) - 1) - 1
    if isinstance(model, IntegerNetwork):
        raise InputError("The model is an integer network already. Quantise the one that it was made from.")
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise InputError("The model has weights that are not finite, and so cannot be quantised.")
    if not integer:
        return with_rounded_weights(model, top).eval()
    if not isinstance(model, Network):
        raise InputError(f"model is a {type(model).__name__}: for integer=True, put its layers in snn.models.Network.")
    inputs = [x.cpu().float() for x in inputs_in(batches, SAMPLES, axis=-1 - len(model.input_shape))]
    with fork_rng(cpu := torch.device("cpu")):
        seed_noise(cpu, 0, "calibration")  # An encoder may draw.
        small = integer_network(copy_of(plain := plain_copy(model).eval().cpu().float()), inputs, top)
        found, wanted = small(x := plain._encoded(inputs[0])), plain(x)
    if (error := (found - wanted).norm() / wanted.norm()) > 0.3:  # A few flipped spikes move them by less.
        first = getattr(small, small._layer_names[0])
        if isinstance(first, IntegerInput) and 2 * first(x).count_nonzero() < x.count_nonzero():
            raise InputError(
                f"Beside the largest input in batches, most round to 0 in 8 bits, and the outputs are {error:.0%} off. "
                "Standardise each feature, and clip outliers."
            )
        _log.warning("The integers' outputs are %.0f%% off. Fine-tune the result, or use more bits.", 100 * error)
    return small.to(next(model.parameters()).device)


def quantize_run(run: SavedRun, folder: Path, bits: int, integer: bool) -> str:
    """Quantise on the run's training split, score on its test split, and write a run folder. Returns both scores."""
    check_folder(folder, run, QUANTIZATION)
    train, test = map(run.batches, run.splits())
    small = run.model if integer and bits > 3 else quantize(run.model, bits=bits)
    pairs = zip(synapses(small).values(), synapses(run.model).values(), strict=True)
    if bits <= 3 and not all(torch.allclose(new.weight, old.weight) for new, old in pairs):  # The statistics are stale.
        calibrate(small, train, 2, run.precision, run.config)
    if integer:
        small = quantize(small, train.train(run.config.seed, 0, Augment()), bits, integer=True)
    config, model = reopened(run, small, folder)
    _log.info("Scoring both networks on %s test samples.", f"{test.samples:,}")
    before = evaluate(run.model, build_task(run.config, run.model), test, run.precision, Processes()).means
    results = results_of(model, task := build_task(config, model), test, model.spec.setup, Progress(), Processes())
    metric, form = task.metrics[0], f"{bits}-bit" + " integer" * integer
    record = {"source": str(run.path), "form": form, f"source_test_{metric.name}": before[metric.name]}
    write_run(folder, run, model, results, QUANTIZATION, record)
    style, key = ".2%" if metric.fraction else ".4g", metric.name
    return f"Test {key}: {before[key]:{style}} before, {results[f'test_{key}']:{style}} {form}"
