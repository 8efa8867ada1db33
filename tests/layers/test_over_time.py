import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError


def test_each_step_goes_through_the_layers():
    layers, x = [nn.Conv2d(2, 3, 3), nn.MaxPool2d(2), nn.Flatten()], torch.randn(3, 2, 2, 6, 6)
    torch.testing.assert_close(snn.OverTime(*layers)(x), torch.stack([nn.Sequential(*layers)(step) for step in x]))


@pytest.mark.parametrize("layer", [snn.LIF(), nn.Sequential(snn.BNTT(3, 2))], ids=["neuron", "nested norm"])
def test_a_layer_that_needs_the_time_axis_is_refused(layer):
    with pytest.raises(InputError, match="beside OverTime"):
        snn.OverTime(nn.Linear(3, 3), layer)
