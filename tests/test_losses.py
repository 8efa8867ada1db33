import math

import pytest
import torch
import torch.nn.functional as F

from snn import losses

# Two steps, one sample, two classes: the mean is (1, 1) and the maximum (2, 3).
STEPS = torch.tensor([[[2.0, -1.0]], [[0.0, 3.0]]], dtype=torch.float64)
LABEL = torch.tensor([0])


def softplus(x):
    return math.log1p(math.exp(x))


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (losses.CrossEntropy(), math.log(2)),
        (losses.MaxCrossEntropy(), softplus(1)),
        (losses.MaxCrossEntropy(0.2), 0.9 * softplus(1) + 0.1 * softplus(-1)),
        (losses.TET(mse_weight=0), (softplus(-3) + softplus(3)) / 2),
        (losses.TET(mse_weight=0.25), 0.75 * (softplus(-3) + softplus(3)) / 2 + 0.25 * (1 + 4 + 1 + 4) / 4),
        (losses.RateMSE(), (0 + 1) / 2),
        (losses.RateMSE(0.2), (0.1**2 + 0.9**2) / 2),
    ],
)
def test_values_worked_by_hand_for_hard_and_soft_labels(loss, expected):
    assert loss(STEPS, LABEL).item() == pytest.approx(expected)
    assert loss(STEPS, F.one_hot(LABEL, 2).double()).item() == pytest.approx(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("smoothing", [0.1, 1.0])
@pytest.mark.parametrize("pixels", [(), (3,)])
def test_label_smoothing_on_a_card_equals_pytorchs(smoothing, pixels):
    steps, labels = torch.randn(2, 6, 5, *pixels).double().requires_grad_(), torch.randint(5, (6, *pixels))
    labels[0] = -100  # which PyTorch leaves out
    found = losses.CrossEntropy(smoothing)(steps.cuda(), labels.cuda()).cpu()
    expected = F.cross_entropy(steps.mean(0), labels, label_smoothing=smoothing)
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, steps)] for loss in (found, expected)))


def test_against_the_peers():
    functional = pytest.importorskip("spikingjelly.activation_based.functional")
    theirs = pytest.importorskip("snntorch.functional")
    generator = torch.Generator().manual_seed(0)
    steps, labels = torch.randn(5, 7, 4, generator=generator), torch.randint(4, (7,), generator=generator)
    tet = functional.temporal_efficient_training_cross_entropy(steps, labels)
    torch.testing.assert_close(losses.TET(mse_weight=0)(steps, labels), tet)
    torch.testing.assert_close(losses.MaxCrossEntropy()(steps, labels), theirs.ce_max_membrane_loss()(steps, labels))


@pytest.mark.parametrize("kind", [losses.CrossEntropy, losses.MaxCrossEntropy, losses.TET, losses.RateMSE])
@pytest.mark.parametrize("lengths", [None, torch.tensor([3, 1, 2, 0, 3, 2])])
def test_a_class_weight_counts_as_so_many_copies_of_its_samples(kind, lengths):
    steps, labels, copies = torch.randn(3, 6, 3), torch.tensor([0, 1, 2, 0, 0, 2]), torch.tensor([1, 4, 2])
    keys = {"label_smoothing": 0.2} | ({"mse_weight": 0} if kind is losses.TET else {})
    counted = torch.arange(6) if lengths is None else lengths.nonzero()[:, 0]
    weights = kind(**keys, class_weights=copies.tolist()).weights_for(labels[counted], 3)
    rows = counted.repeat_interleave(copies[labels[counted]])
    expected = kind(**keys)(steps[:, rows], labels[rows], None if lengths is None else lengths[rows])
    for given in (labels, F.one_hot(labels).float()):
        torch.testing.assert_close(kind(**keys, class_weights=weights)(steps, given, lengths), expected)


def test_weighted_losses_add_up_over_batches_and_over_a_mixed_samples_classes():
    steps, labels = torch.randn(2, 8, 3), torch.tensor([0, 0, 0, 0, 0, 1, 2, 2])
    loss = losses.CrossEntropy(0.1, class_weights=torch.tensor([0.5, 3, 2]))
    halves = loss(steps[:, :4], labels[:4]) + loss(steps[:, 4:], labels[4:])
    torch.testing.assert_close(halves / 2, loss(steps, labels))
    mixed = 0.3 * F.one_hot(labels) + 0.7 * F.one_hot(labels.flip(0))
    torch.testing.assert_close(loss(steps, mixed), 0.3 * loss(steps, labels) + 0.7 * loss(steps, labels.flip(0)))


def test_balanced_weights_leave_out_ignored_steps_and_absent_classes():
    weights = losses.CrossEntropy(class_weights="balanced").weights_for(torch.tensor([[0, 0, 0], [2, -100, -100]]), 3)
    assert (weights[0], weights[2]) == pytest.approx((4 / (2 * 3), 4 / (2 * 1)))
