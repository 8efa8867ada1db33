from functools import partial

import pytest
import torch

import snn
from snn.models.convnets import VGG

SHALLOW_VGG = VGG(((64,), (128,)), hidden=(256,))
"""Three layers of neurons, for tools whose cost grows with each. Slow tests take the whole VGG9."""


@pytest.fixture
def build():
    """A small model for 8 x 8 images, with the same weights at every call."""

    def build(family="vgg9_bntt", backend="auto", **options):
        torch.manual_seed(0)
        defaults = {"image_size": 8, "timesteps": 3, "width": 1 / 16, "neuron": partial(snn.LIF, backend=backend)}
        return (SHALLOW_VGG if family == "shallow_vgg" else getattr(snn.models, family))(**defaults | options)

    return build


@pytest.fixture
def images():
    return torch.randn(6, 3, 8, 8, generator=torch.Generator().manual_seed(1))
