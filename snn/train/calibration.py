"""Running statistics that agree from layer to layer.

A flat background fires or not as a whole, and can do either from one batch to the next. The next norm's moving average
then fits neither case. Statistics from a single pass are just those that eval mode meets on its samples.
"""

import itertools

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from snn.data import Augment, Batches
from snn.hardware import autocast
from snn.layers.norms import StatisticsNorm
from snn.models import Network
from snn.train.evaluation import seed_noise


@torch.no_grad()
def calibrate(model: Network, train: Batches, count: int, precision: str) -> None:
    """Set the norms' running statistics from the same ``count`` unaugmented batches each time, joined into one."""
    batches = [inputs for inputs, _ in itertools.islice(train.train(0, 0, Augment()), count)]
    inputs = torch.cat(batches, -len(model.input_shape) - 1)
    momenta = {norm: norm.momentum for norm in model.eval().modules() if isinstance(norm, StatisticsNorm | _BatchNorm)}
    for norm in momenta:
        norm.train().momentum = 1.0
    seed_noise(train.device, 0, "calibration")
    with autocast(train.device, precision):
        model(inputs)
    for norm, momentum in momenta.items():
        norm.eval().momentum = momentum
