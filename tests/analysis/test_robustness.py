from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import snn
from snn.analysis import measure_robustness
from snn.analysis.robustness import (
    PixelRange,
    loss_gradient,
    pgd,
    quantize,
    with_dropped_spikes,
    with_quantized_weights,
)
from snn.data.dataset import Preprocess
from snn.errors import InputError
from snn.models import Network

only = partial(measure_robustness, noise=[], epsilons=[], drops=[], bits=[])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def brighter_pixel(encoder=None):
    """Its class is the brighter of two pixels."""
    model = Network({"flatten": snn.OverTime(nn.Flatten())}, (1, 1, 2), 2, encoder)
    model.preprocess = Preprocess(mean=(0.4,), std=(0.2,))
    return model


def batch(model, *pixels):
    images = torch.tensor(pixels, dtype=torch.uint8).view(-1, 1, 1, 2)
    return model.preprocess(images), torch.zeros(len(pixels), dtype=torch.long)


def test_attacks_are_sized_in_pixel_levels():
    model = brighter_pixel()
    leads = batch(model, (103, 100), (107, 100), (115, 100), (90, 100))  # An attack closes a lead by twice its size.
    result = only(model, [leads], epsilons=[1, 2, 4, 8])
    assert result.accuracy == 0.75
    assert result.fgsm == result.pgd == {1: 0.75, 2: 0.5, 4: 0.25, 8: 0}
    assert not result.notes


def test_pgd_stays_near_the_image_and_between_black_and_white():
    model = brighter_pixel()
    inputs, labels = batch(model, (3, 250), (100, 100))
    attacked = pgd(model, inputs, labels, PixelRange(model, inputs, None), 8, 10, torch.zeros_like(inputs))
    torch.testing.assert_close(attacked, batch(model, (0, 255), (92, 108))[0])


def test_noise_is_sized_in_pixel_levels_and_is_seeded():
    model = brighter_pixel()
    batches = [batch(model, *[(134, 120)] * 4000)]  # A lead of one deviation of the difference, 10 * sqrt(2).
    first, again, other = (only(model, batches, noise=[0, 10], seed=seed).noise for seed in (0, 0, 1))
    assert first == {0: 1, 10: pytest.approx(0.839, abs=0.02)}
    assert first == again != other


def test_the_gradient_passes_a_poisson_encoder():
    model = brighter_pixel(snn.PoissonEncoder())
    assert loss_gradient(model, *batch(model, (150, 140))).sign().flatten().tolist() == [-1, 1]


def test_a_disturbance_of_size_zero_changes_nothing_even_with_a_random_encoder():
    model = brighter_pixel(snn.PoissonEncoder())
    result = only(model, [batch(model, *[(150, 140)] * 500)], noise=[0], epsilons=[0], drops=[0], pgd_steps=1)
    assert 0.5 < result.accuracy < 0.9
    assert result.noise == result.fgsm == result.pgd == result.dropped_spikes == {0: result.accuracy}


def test_a_missing_gradient_is_reported():
    model = Network({"lif": snn.LIF(threshold=0.01, backend="reference")}, (2,), 1)
    result = only(model, [(torch.tensor([[0.9, 0.5], [0.011, 0.5]]), torch.tensor([0, 0]))], epsilons=[1])
    assert "No gradient on 1 of the samples" in str(result)


def test_inputs_that_are_no_pixels_need_their_range():
    model, batches = brighter_pixel(), [(torch.tensor([[[[5.0, 2.0]]]]), torch.tensor([0]))]
    model.preprocess = Preprocess.unchanged((1, 1, 2))
    result = only(model, batches, epsilons=[1], bits=[8])
    assert (result.fgsm, result.weight_bits) == ({}, {8: 1})
    assert "no pixels" in str(result)
    assert only(model, batches, epsilons=[1, 2], input_range=(0, 255)).fgsm == {1: 1, 2: 0}
    model.preprocess = None
    with pytest.raises(InputError, match="from 2 to 5, but black and white are 0 and 1"):
        only(model, batches, noise=[1])


def test_spikes_are_dropped_with_the_given_probability():
    model = Network({"lif": snn.LIF(backend="reference")}, (1000,), 8)
    rates = with_dropped_spikes(model, torch.full((1, 1000), 2.0), 0.25, torch.Generator().manual_seed(0))
    assert rates.mean().item() == pytest.approx(0.75, abs=0.02)


def test_weights_are_rounded_channel_by_channel():
    weight = torch.tensor([[3.0, -1.4, 0.6], [0.1, -0.3, 0.24], [0, 0, 0]])
    torch.testing.assert_close(quantize(weight, 3), torch.tensor([[3.0, -1, 1], [0.1, -0.3, 0.2], [0, 0, 0]]))


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda layer: layer, 9),
        (parametrizations.weight_norm, 9),
        (partial(prune.custom_from_mask, name="weight", mask=torch.tensor([[0, 1, 1]])), 3),
    ],
)
def test_the_weights_in_effect_are_quantized_and_then_restored(wrap, expected):
    layer = nn.Linear(3, 1, bias=False)
    layer.weight.data = torch.tensor([[9.0, 3.0, 1.0]])
    model = Network({"fc": snn.OverTime(wrap(layer))}, (3,), 1)
    before = layer.weight.clone()
    assert with_quantized_weights(model, torch.ones(1, 3), 2).item() == pytest.approx(expected)
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize(
    "sizes", [{"noise": [-1]}, {"epsilons": [300]}, {"drops": [5]}, {"bits": [1]}, {"bits": [2.5]}]
)
def test_sizes_out_of_range(sizes):
    with pytest.raises(InputError, match=f"{next(iter(sizes))}="):
        only(brighter_pixel(), [], **sizes)


def test_an_attack_freezes_the_weights_only_while_it_runs():
    model, seen = snn.models.mlp(4, (), 2, hidden=[8]).eval(), []
    model.fc1.requires_grad_(False)
    before = [parameter.requires_grad for parameter in model.parameters()]
    model.register_forward_hook(lambda *_: seen.extend(parameter.requires_grad for parameter in model.parameters()))
    loss_gradient(model, torch.randn(3, 4), torch.tensor([0, 1, 0]))
    assert seen == [False] * len(before)
    assert [parameter.requires_grad for parameter in model.parameters()] == before
