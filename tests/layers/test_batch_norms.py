import copy

import pytest
import torch
from torch import nn

import snn
from snn.errors import InputError

NORMS = [snn.BatchNorm, snn.TEBN, snn.TAB]


def varied(kind):
    norm = kind(3, 4).double()
    for parameter in norm.parameters():
        parameter.data.uniform_(0.5, 1.5)
    return norm


@pytest.fixture
def x():
    drift = torch.arange(4).view(4, 1, 1, 1, 1)
    return (torch.randn(4, 6, 3, 2, 2, dtype=torch.float64) * (1 + drift) + drift).requires_grad_()


def assert_same(ours, theirs, x):
    weights = torch.randn_like(ours)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, weights)) for y in (ours, theirs)))


def pytorchs(weight, bias):
    norm = nn.BatchNorm2d(3).double()
    norm.weight.data, norm.bias.data = weight.data, bias.data
    return norm


def test_batch_norm_equals_pytorchs_in_both_modes(x):
    ours = varied(snn.BatchNorm)
    theirs = snn.OverTime(pytorchs(ours.weight, ours.bias))
    assert_same(ours(x), theirs(x), x)
    assert_same(ours.eval()(x), theirs.eval()(x), x)


def test_tebn_equals_spikingjellys_in_both_modes(x):
    layer = pytest.importorskip("spikingjelly.activation_based.layer")
    ours, theirs = varied(snn.TEBN), layer.TemporalEffectiveBatchNorm2d(4, 3).double()
    theirs.weight.data, theirs.bias.data, theirs.scale.data = ours.weight.data, ours.bias.data, ours.step_weight.data
    assert_same(ours(x), theirs(x), x)
    assert_same(ours.eval()(x), theirs.eval()(x), x)


def test_tab_is_a_batch_norm_of_the_steps_so_far_in_both_modes(x):
    ours = varied(snn.TAB)
    norms = nn.ModuleList(snn.OverTime(pytorchs(*pair)) for pair in zip(ours.weight, ours.bias, strict=True))
    for training in (True, False):
        ours.train(training), norms.train(training)
        expected = [norm(x[: step + 1])[-1] * ours.step_weight[step] ** 2 for step, norm in enumerate(norms)]
        assert_same(ours(x), torch.stack(expected), x)


@pytest.mark.parametrize("kind", NORMS)
def test_it_runs_inside_the_kernel(kind, x, monkeypatch):
    norm = varied(kind)
    expected = snn.LIF(backend="reference").double()(norm(x))
    monkeypatch.setattr("snn.ops.reference.normalize", lambda *args: pytest.fail("the norm ran by itself"))
    assert 0.1 < expected.mean() < 0.9
    assert_same(snn.LIF(norm=norm, backend="cpu").double()(x), expected, x)


@pytest.mark.parametrize("kind", NORMS)
def test_pieces_equal_one_go_in_eval_mode(kind, x):
    norm = varied(kind)
    norm(x)
    first, state = norm.eval().scan(x[:1])
    torch.testing.assert_close(torch.cat([first, norm.scan(x[1:], state)[0]]), norm(x))


@pytest.mark.parametrize("kind", NORMS)
def test_gathered_statistics_are_those_of_the_whole_batch(kind, x):
    whole, half = kind(3, 4).double(), kind(3, 4).double()
    var, mean = torch.var_mean(x[:, 3:], dim=(1, 3, 4), correction=0)
    half.gather = lambda own: torch.stack([own, torch.stack([mean, var, own[2]])])
    torch.testing.assert_close(half(x[:, :3]), whole(x)[:, :3])
    torch.testing.assert_close(half.state_dict(), whole.state_dict())


def test_what_they_cannot_serve_is_refused(x):
    tab = snn.TAB(3, 4).double()
    with pytest.raises(InputError, match=r"^norm=tab cannot train on pieces"):
        tab.scan(x[1:], tab.scan(x[:1])[1])
    with pytest.raises(InputError, match="has values for 3 steps"):
        snn.TEBN(3, 3)(x)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("kind", [*NORMS, snn.TdBN, snn.BNTT])
def test_a_norm_by_itself_equals_its_scale_and_shift(x, kind, last):
    """Some run as PyTorch's ``batch_norm``, but none in a stream."""
    x = x.movedim(2, -1).contiguous().movedim(-1, 2) if last else x
    ours, weights = varied(kind), torch.randn_like(x)

    def results(norm, run):
        y = run(norm) + run(norm).square()
        return y, y.is_contiguous(), torch.autograd.grad(y, [x, *norm.parameters()], weights), norm.state_dict()

    expected = results(copy.deepcopy(ours), lambda norm: norm.scan(x)[0])
    torch.testing.assert_close(results(ours, lambda norm: norm(x)), expected)


def test_many_values_of_a_channel_lose_no_digits():
    x = (torch.randn(4, 64, 32, 32, 2) + 3).movedim(-1, 2)
    torch.testing.assert_close(snn.BatchNorm(2)(x).double(), snn.BatchNorm(2).double()(x.double()), atol=5e-6, rtol=0)
