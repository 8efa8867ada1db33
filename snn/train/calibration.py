"""Running statistics that agree from layer to layer.

A flat background fires or not as a whole, and can do either from one batch to the next. The next norm's moving average
then fits neither case. Statistics from a single pass are just those that eval mode meets on its samples.
"""

import itertools

from snn.data import Augment, Batches
from snn.data.batches import unpack
from snn.hardware import autocast
from snn.layers.statistics import recalibrate_norms
from snn.models import Network
from snn.train.evaluation import seed_noise


def calibrate(model: Network, train: Batches, count: int, precision: str) -> None:
    """Set the norms' running statistics from the same ``count`` unaugmented batches each time, joined into one."""
    inputs, _, lengths = zip(*map(unpack, itertools.islice(train.train(0, 0, Augment()), count)), strict=True)
    seed_noise(train.device, 0, "calibration")
    with autocast(train.device, precision):
        recalibrate_norms(model.eval(), inputs, lengths=None if lengths[0] is None else lengths)
