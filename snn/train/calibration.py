"""The norms' running statistics, measured anew before each validation, since a moving average lags the weights."""

import itertools
import math

from snn.data import Augment, Batches
from snn.data.batches import unpack
from snn.hardware import autocast
from snn.layers.statistics import join_batches, measuring, tracking_norms
from snn.models import Network
from snn.train.evaluation import seed_noise
from snn.train.monitor import fetch
from snn.train.step import TrainingStep

_SHARE = 10  # One batch in so many. A forward pass costs about a third of a training step.
_FEWEST, _MOST = 128, 1024  # samples
_VALUES = 1 << 26  # in the largest layer: 268 MB in float32


def batches_to_join(step: TrainingStep, train: Batches) -> int:
    """How many, after an epoch's last update. Every process gets the same answer."""
    if (count := step.config.trainer.calibration_batches) is not None:
        return count
    size = min(train.batch_size, train.samples) // train.world_size
    wanted = min(max(train.steps // _SHARE, math.ceil(_FEWEST / size)), math.ceil(_MOST / size))
    outputs = fetch([places for _, _, places, _ in step.readings.counts])
    inputs = size * step.config.timesteps * math.prod(step.model.input_shape)
    (largest,) = step.processes.largest(int(max([*outputs, inputs])))
    # Two batches without a graph need no more memory than one with it. Only snn's neurons tell a layer's size.
    return min(wanted, max(2, _VALUES // largest) if outputs else 4)


def calibrate(model: Network, train: Batches, count: int, precision: str) -> None:
    """Set the running statistics from the same ``count`` unaugmented batches each time, joined into one.

    A flat background fires or not as a whole, and can do either from one batch to the next. The next norm's mean over
    batches then fits neither case. Statistics from a single pass are just those that eval mode meets on its samples.
    """
    # Where training leaves a norm's statistics as they are, the user has frozen them.
    norms = [norm for norm in tracking_norms(model.train()) if norm.training and norm.momentum != 0]
    model.eval()
    if not (norms and count):
        return
    inputs, _, lengths = zip(*map(unpack, itertools.islice(train.train(0, 0, Augment()), count)), strict=True)
    joined, padding = join_batches(model, inputs, None, None if lengths[0] is None else lengths)
    seed_noise(train.device, 0, "calibration")
    with measuring(model, norms), autocast(train.device, precision):
        model(joined, **padding)
