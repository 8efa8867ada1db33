"""The distillation loss against ``F.kl_div``, one sample and one step at a time."""

import math

import pytest
import torch
import torch.nn.functional as F

from snn.losses import distillation_loss


def distance(student, teacher, temperature):
    if temperature is None:
        return F.mse_loss(student, teacher)
    softened = (student / temperature).log_softmax(0), (teacher / temperature).softmax(0)
    return temperature**2 * F.kl_div(*softened, reduction="sum")


def assert_same_with_gradient(found, terms, steps):
    expected = torch.stack(terms).mean()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, steps) for loss in (found, expected)))


def test_a_value_worked_by_hand():
    # At a temperature of 2 the teacher gives 3/4 and 1/4, and the student 1/2 to each.
    loss = distillation_loss(torch.zeros(1, 1, 2), torch.tensor([[2 * math.log(3), 0]]), temperature=2)
    assert loss.item() == pytest.approx(4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5)))


@pytest.mark.parametrize("temperature", [0.5, 3, None])
@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("lengths", [None, [5, 1, 3]])
def test_one_prediction_for_each_sample(temperature, per_step, lengths):
    steps, taught = torch.randn(5, 3, 4, dtype=torch.float64, requires_grad=True), torch.randn(3, 4).double()
    terms = []
    for sample, length in enumerate(lengths or [5] * 3):
        own = steps[:length, sample]
        each = [distance(step, taught[sample], temperature) for step in (own if per_step else [own.mean(0)])]
        terms.append(sum(each) / len(each))
    lengths = lengths and torch.tensor(lengths)
    found = distillation_loss(steps, taught, temperature=temperature, per_step=per_step, lengths=lengths)
    assert_same_with_gradient(found, terms, steps)


@pytest.mark.parametrize("temperature", [2, None])
def test_one_prediction_for_each_step(temperature):
    steps, taught = torch.randn(5, 3, 4, dtype=torch.float64, requires_grad=True), torch.randn(5, 3, 4).double()
    known = torch.rand(5, 3) < 0.6
    terms = [distance(*pair, temperature) for pair in zip(steps[known], taught[known], strict=True)]
    assert_same_with_gradient(distillation_loss(steps, taught, temperature=temperature, known=known), terms, steps)
    assert distillation_loss(steps, taught, temperature=temperature, known=known & False) == 0


def test_a_teacher_that_is_certain_gives_a_finite_loss():
    loss = distillation_loss(torch.zeros(1, 1, 2), torch.tensor([[1e4, -1e4]]), temperature=1)
    assert loss.item() == pytest.approx(math.log(2))
