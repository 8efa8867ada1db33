import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError


def assert_same(ours, theirs, x):
    """In two training calls and in eval mode, forward and backward."""
    for training in (True, True, False):
        x = (x.detach() * 1.5 + 1).requires_grad_()
        outputs = [function(x, training) for function in (ours, theirs)]
        grads = [torch.autograd.grad(output, x, x.detach().sin()) for output in outputs]
        torch.testing.assert_close((outputs[0], grads[0]), (outputs[1], grads[1]), rtol=0, atol=1e-11)


@pytest.mark.parametrize(("pixels", "kind"), [((), nn.BatchNorm1d), ((4, 3), nn.BatchNorm2d)])
def test_bntt_is_a_batch_norm_for_each_step(pixels, kind):
    bntt, norms = snn.BNTT(5, 3).double(), [kind(5, eps=1e-4).double() for _ in range(3)]
    for norm, weight in zip(norms, bntt.weight.data.uniform_(0.5, 2), strict=True):
        norm.weight.data.copy_(weight)
    assert_same(
        lambda x, training: bntt.train(training)(x),
        lambda x, training: torch.stack([norm.train(training)(step) for norm, step in zip(norms, x, strict=True)]),
        torch.randn(3, 6, 5, *pixels, dtype=torch.float64),
    )


def test_tdbn_is_one_batch_norm_scaled_to_the_threshold():
    tdbn, norm = snn.TdBN(5, alpha=0.5, threshold=3.0).double(), nn.BatchNorm2d(5).double()
    norm.weight.data.copy_(1.5 * tdbn.weight.data.uniform_(0.5, 2))
    norm.bias.data.copy_(tdbn.bias.data.normal_())
    assert_same(
        lambda x, training: tdbn.train(training)(x),
        lambda x, training: snn.OverTime(norm).train(training)(x),
        torch.randn(3, 6, 5, 4, 3, dtype=torch.float64),
    )


def test_tdbn_takes_the_initial_threshold_as_a_constant(backend):
    lif = snn.LIF(0.5, norm=snn.TdBN(3), backend=backend)
    lif(torch.randn(2, 50, 3)).sum().backward()
    assert lif.threshold.grad < -1
    lif.threshold.data.fill_(2.0)
    assert lif.norm(torch.randn(2, 50, 3)).std(correction=0).item() == pytest.approx(0.5, abs=1e-4)
    assert snn.LIF(0.5, norm=snn.TdBN(3, threshold=2.0)).norm.gain == 2


@pytest.mark.parametrize("kind", [snn.BNTT, snn.TdBN])
def test_a_fixed_scale_keeps_its_key(kind):
    fixed = kind(3, 2, learn_scale=False)
    assert "weight" not in dict(fixed.named_parameters())
    assert fixed.state_dict().keys() == kind(3, 2).state_dict().keys()


def test_fewer_steps_train_only_the_first_rows(backend):
    lif = snn.LIF(norm=snn.BNTT(3, 4), backend=backend)
    lif(torch.randn(2, 9, 3)).sum().backward()
    for table in (lif.norm.running_mean, lif.norm.weight.grad):
        assert table.any(1).tolist() == [True, True, False, False]


def test_a_single_value_takes_the_running_statistics():
    norm, x = snn.BNTT(3, 2), torch.randn(2, 1, 3)
    assert torch.equal(norm(x), norm.eval()(x))
    assert not norm.running_mean.any()


def test_a_training_step_between_forward_and_backward_of_an_evaluation(backend):
    lif, x = snn.LIF(norm=snn.BNTT(3, 2), backend=backend).eval(), torch.randn(2, 9, 3)
    expected, spikes = torch.autograd.grad(lif(x).sum(), lif.norm.weight), lif(x)
    lif.train()(x + 5)
    torch.testing.assert_close(torch.autograd.grad(spikes.sum(), lif.norm.weight), expected)


def test_half_precision_is_normalised_in_float32_and_counts_are_not_truncated():
    x = torch.randint(0, 2000, (2, 9, 3))  # Their variance overflows float16.
    expected = snn.BNTT(3, 2)(x.float())
    assert torch.equal(snn.BNTT(3, 2)(x.half()), expected.half())
    assert torch.equal(snn.BNTT(3, 2)(x), expected)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((5, 2, 3), r"BNTT has values for 4 steps, but got the shape \[5, 2, 3\]"),
        ((4, 2, 7), r"\[T, B, 3, \.\.\.\] with T of 1 or more, but got the shape \[4, 2, 7\]"),
        ((4, 3), r"\[T, B, 3, \.\.\.\] with T of 1 or more, but got the shape \[4, 3\]"),
    ],
)
def test_a_wrong_shape_is_named_beside_the_right_one(shape, message):
    with pytest.raises(InputError, match=message):
        snn.BNTT(3, 4)(torch.ones(shape))
