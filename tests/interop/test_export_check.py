import copy

import pytest
import torch

import snn
from snn.interop.agreement import MismatchError, compare, tapping


@pytest.fixture
def model():
    torch.manual_seed(0)
    return snn.models.mlp(1, 8, 10, 4, hidden=(512, 64), encoder=snn.PoissonEncoder()).eval().requires_grad_(False)


def as_export(model):
    def run(x):
        with tapping(model) as spikes:
            return model(x), spikes

    return run


def test_a_flipped_spike_passes_although_it_moves_the_logits(model):
    other, flipped = copy.deepcopy(model), []

    def flip_one(module, args, spikes):
        if spikes.shape[1] == 1:
            spikes[0, 0, 0] = 1 - spikes[0, 0, 0]
            flipped.append(True)

    other.neuron2.register_forward_hook(flip_one)
    agreement = compare(model, as_export(other), sequence=False)
    assert agreement.flipped.total() == len(flipped) == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: model.neuron1.threshold.mul_(1.001), "outputs of neuron1 differ"),
        (lambda model: model.neuron2.leak.mul_(0.99), "outputs of neuron2 differ"),
        (lambda model: setattr(model.neuron2, "reset", "hard"), "outputs of neuron2 differ"),
        (lambda model: model.neuron1.norm.weight[-1].mul_(1.01), "outputs of neuron1 differ"),
        (lambda model: model.fc3[0].weight.mul_(1.001), "the logits differ"),
        (lambda model: model.fc1[0].weight[0].fill_(torch.nan), "NaN"),
        (lambda model: setattr(model.encoder, "rescale", 4.0), "another rate"),
        (lambda model: model.encoder.register_forward_hook(lambda _, __, x: x[:1].expand_as(x)), "draw anew"),
    ],
)
def test_a_slightly_wrong_export_fails(model, spoil, message):
    other = copy.deepcopy(model)
    spoil(other)
    with pytest.raises(MismatchError, match=message):
        compare(model, as_export(other), sequence=False)
