"""The norms' running statistics, measured anew before each validation, since a moving average lags the weights."""

import itertools
import math
from typing import Any

from snn.config.build import steps_in_memory
from snn.config.schema import Config
from snn.data import Augment, Batches
from snn.data.batches import unpack
from snn.hardware import autocast
from snn.layers.norms import StatisticsNorm
from snn.layers.statistics import join_batches, measuring, tracking_norms
from snn.learning.base import lengths_within, scan_piece
from snn.models import Network
from snn.train.evaluation import seed_noise
from snn.train.monitor import fetch
from snn.train.step import TrainingStep

_SHARE = 10  # One batch in so many. A forward pass costs about a third of a training step.
_FEWEST, _MOST = 128, 1024  # samples
_LATE = 4  # One epoch in so many, at the run's end, gets the most.
_STEPS = 8192  # of sequences: before the late epochs they suffice, in however few samples
_VALUES = 1 << 26  # in the largest layer: 268 MB in float32
_TAIL = 1 / 16  # of the samples


def batches_to_join(step: TrainingStep, train: Batches, epoch: int) -> int:
    """How many, after the last update of ``epoch``, counted from 0. Every process gets the same answer."""
    if (count := step.config.trainer.calibration_batches) is not None:
        return count
    size = min(train.batch_size, train.samples) // train.world_size
    share = train.steps // (2 * _SHARE if step.model.padded else _SHARE)  # All are padded to the longest.
    pooled = step.model.sequence and all(norm.running_mean.dim() == 1 for norm in tracking_norms(step.model))
    fewest = min(_FEWEST, _STEPS / step.config.timesteps) if pooled else _FEWEST
    fewest = _MOST if _is_late(step.config, epoch) else fewest  # Few can shift a new subject's score by points.
    wanted = min(max(share, math.ceil(fewest / size)), math.ceil(_MOST / size))
    outputs = [step.steps_in_one * n for n in fetch([places for _, _, places, _ in step.readings.counts])]
    inputs = size * step.config.timesteps * math.prod(step.model.input_shape)
    (largest,) = step.processes.largest(int(max([*outputs, inputs])))
    # Two batches without a graph need no more memory than one with it. Only snn's neurons tell a layer's size.
    return min(wanted, max(2, _VALUES // largest) if outputs else 4)


def _is_late(config: Config, epoch: int) -> bool:
    """Whether it is likely to be the one that is kept. Any may be, in a run that can stop early or be extended."""
    epochs = config.trainer.epochs
    return epochs - epoch <= epochs // _LATE or bool(config.trainer.patience) or config.open_ended


def shape_statistics(model: Network, config: Config) -> None:
    """Before training: a norm that is to pool only the steps of one piece keeps its statistics by step."""
    pieces = (steps_in_memory(config) or config.timesteps) < config.timesteps
    for norm in _training_norms(model):
        if isinstance(norm, StatisticsNorm) and norm.pools:
            norm.keep_rows(config.timesteps if pieces else None)


def calibrate(model: Network, train: Batches, count: int, precision: str, config: Config) -> None:
    """Set the running statistics from the same ``count`` batches each time, joined into one.

    A flat background fires or not as a whole, and can do either from one batch to the next. The next norm's mean over
    batches then fits neither case. Statistics from a single pass are just those that eval mode meets on its samples.
    Under a rule that trains on a window of steps, this pass holds no more.
    """
    if not (norms := _training_norms(model)) or not count:
        return
    # The weights have learnt under the statistics of augmented samples, and score worse under those of plain ones.
    augment = config.data.augment(len(model.classes or ())) if config.trainer.calibration_augment else Augment()
    inputs, _, lengths = zip(*map(unpack, itertools.islice(train.train(0, 0, augment), count)), strict=True)
    joined, padding = join_batches(model, inputs, None, None if lengths[0] is None else lengths)
    by_step = [norm for norm in norms if norm.running_mean.dim() == 2]
    seed_noise(train.device, 0, "calibration")
    with measuring(model, norms), autocast(train.device, precision):
        if (window := steps_in_memory(config)) is None or not by_step:
            model(joined, **padding)
            return
        sequence, state = model._encoded(joined), None
        for start in range(0, len(sequence), window):
            piece = sequence[start : start + window]
            _, state = scan_piece(model, piece, state, lengths_within(padding.get("lengths"), start, len(piece)))
    # Steps that hardly any sample reaches take the statistics of the last one that enough do.
    reached = int(padding["lengths"].float().quantile(1 - _TAIL, interpolation="lower")) if padding else len(sequence)
    for rows in (rows for norm in by_step if norm.pools for rows in (norm.running_mean, norm.running_var)):
        rows[reached:] = rows[min(reached, len(rows)) - 1].clone()


def _training_norms(model: Network) -> list[Any]:
    """Not those that the user has frozen, whose statistics training leaves as they are. It ends in eval mode."""
    norms = [norm for norm in tracking_norms(model.train()) if norm.training and norm.momentum != 0]
    model.eval()
    return norms
