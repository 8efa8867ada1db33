import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import snn
from snn.errors import InputError


def test_soft_reset_keeps_the_overshoot():
    lif = snn.LIF(threshold=1.0, leak=0.5)
    currents = torch.tensor([1.8, 0.7, 0.5, 0.5]).view(4, 1, 1)  # charges to 1.8, 1.1, 0.55, 0.775
    assert lif(currents).flatten().tolist() == [1, 1, 0, 0]


def test_checkpoints_move_between_fixed_and_learnable():
    learnt, fixed = snn.LIF(0.5, 0.25, learn_leak=True, channels=3), snn.LIF(learn_threshold=False, channels=3)
    assert [name for name, _ in learnt.named_parameters()] == ["threshold", "leak"]
    assert not list(fixed.parameters())
    fixed.load_state_dict(learnt.state_dict())
    assert (fixed.threshold.tolist(), fixed.leak.item()) == ([0.5] * 3, 0.25)


def test_a_threshold_that_is_pushed_down_hard_can_rise_again(backend):
    lif, x = snn.LIF(backend=backend), torch.linspace(0, 2, 400).view(1, -1)
    optimizer = torch.optim.SGD(lif.parameters(), lr=1.0)

    def step(sign):
        optimizer.zero_grad()
        (sign * lif(x).sum()).backward()
        optimizer.step()
        return lif.threshold.item()

    sunk = step(-1)
    assert sunk < 0
    assert lif.effective_threshold().item() == pytest.approx(0.01)
    assert torch.equal(lif(x), (x > 0.01).float())
    assert step(-1) == sunk
    assert sunk < step(+1) < math.inf


@pytest.mark.parametrize(("stored", "in_effect", "way_back"), [(1.5, 1.0, 1), (-0.5, 0.0, -1)])
def test_a_learnt_leak_stays_from_0_to_1_and_can_return(backend, stored, in_effect, way_back):
    lif, x = snn.LIF(learn_leak=True, backend=backend), torch.full((3, 1), 0.3)
    lif.leak.data.fill_(stored)
    with snn.record(lif, membrane=True) as trace:
        count = lif(x).sum()
    assert trace.membranes[""][1].item() == pytest.approx(0.3 + 0.3 * in_effect)
    assert torch.autograd.grad(way_back * count, lif.leak, retain_graph=True)[0] * way_back > 0
    assert torch.autograd.grad(-way_back * count, lif.leak)[0] == 0


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize("weights", [torch.float32, torch.float64], ids=str)
def test_counts_and_truth_values_take_the_type_of_the_layer(backend, dtype, weights):
    lif, x = snn.LIF(norm=snn.BNTT(3, 2), backend=backend).to(weights), torch.rand(2, 9, 3) < 0.3
    torch.testing.assert_close(lif(x.to(dtype)), lif(x.to(weights)), rtol=0, atol=0)
    assert lif.scan(x.to(dtype))[1][0].dtype == weights


@pytest.mark.parametrize("static", [False, True])
def test_contiguous_steps_give_spikes_that_can_be_viewed(backend, static):
    x = torch.randn(4, 3, 5, 5).expand(2, -1, -1, -1, -1)
    assert snn.LIF(norm=snn.BNTT(3, 2), backend=backend)(x if static else x.contiguous()).is_contiguous()


def test_an_empty_batch(backend):
    lif = snn.LIF(norm=snn.BNTT(3, 2), backend=backend)
    assert lif(torch.ones(2, 0, 3)).shape == (2, 0, 3)
    assert (lif.norm.running_var == 1).all()


@pytest.mark.parametrize(
    "options",
    [
        {"threshold": -0.001},
        {"threshold": 0.001},
        {"threshold": math.nan},
        {"leak": 1.5},
        {"reset": "zero"},
        {"backend": "cuda"},
        {"channels": 0},
        {"min_threshold": 0},
        {"surrogate": snn.surrogate.Triangle},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=f"^{next(iter(options))}="):
        snn.LIF(**options)


@pytest.mark.parametrize("shape", [(5,), (0, 2, 3), (2, 3), (2, 3, 4)])
def test_a_wrong_shape_is_named_beside_the_right_one(shape):
    with pytest.raises(InputError, match=r"\[T, B, 3, \.\.\.\]") as error:
        snn.LIF(channels=3)(torch.ones(shape))
    assert str(list(shape)) in str(error.value)


def test_input_on_another_device():
    with pytest.raises(InputError, match="is on cpu, but its input is on meta"):
        snn.LIF()(torch.ones(2, 3, device="meta"))


def test_an_ordinary_norm_needs_over_time(backend):
    with pytest.raises(InputError, match=r"OverTime\(BatchNorm1d"):
        snn.LIF(norm=nn.BatchNorm1d(3))
    x = torch.randn(2, 30, 3)
    ordinary = snn.LIF(norm=snn.OverTime(nn.BatchNorm1d(3)), backend=backend)
    assert torch.equal(ordinary(x), snn.LIF(norm=snn.TdBN(3))(x))


def silence(module, args, output):
    return output * 0 if isinstance(module, snn.BNTT) else None


class Negated(nn.Module):
    def forward(self, value):
        return -value


class SilentBNTT(snn.BNTT):
    def forward(self, x):
        return super().forward(x) * 0


@pytest.mark.parametrize("way", ["hook", "pre-hook", "global hook", "pruning", "subclass", "patched forward"])
def test_the_kernel_does_not_go_around_a_changed_norm(backend, way, request):
    lif, x = snn.LIF(norm=snn.BNTT(3, 2), backend=backend), torch.randn(2, 30, 3)
    assert lif(x).any()
    if way == "hook":
        lif.norm.register_forward_hook(silence)
    elif way == "pre-hook":
        lif.norm.register_forward_pre_hook(lambda _, args: args[0] * 0)
    elif way == "global hook":
        request.addfinalizer(nn.modules.module.register_module_forward_hook(silence).remove)
    elif way == "pruning":
        prune.l1_unstructured(lif.norm, "weight", 1.0)
    elif way == "subclass":
        lif.norm = SilentBNTT(3, 2)
    else:
        lif.norm.forward = torch.zeros_like
    assert not lif(x).any()


def test_a_backward_hook_on_the_norm_runs_and_changes_nothing(backend):
    lif, x, seen = snn.LIF(norm=snn.BNTT(3, 2), backend=backend), torch.randn(2, 30, 3, requires_grad=True), []
    (expected,) = torch.autograd.grad(lif(x).sum(), x)
    lif.norm.register_full_backward_hook(lambda _, inputs, __: seen.append(inputs[0]))
    lif(x).sum().backward()
    torch.testing.assert_close(seen, [expected])


def test_parametrised_threshold_and_scale(backend):
    lif, x = snn.LIF(norm=snn.BNTT(3, 2), backend=backend), torch.randn(2, 30, 3)
    parametrize.register_parametrization(lif, "threshold", nn.Sigmoid())
    parametrize.register_parametrization(lif.norm, "weight", Negated())
    spikes = lif(x)
    assert torch.equal(spikes, snn.LIF(1 / (1 + math.exp(-1)), norm=snn.BNTT(3, 2))(-x))
    assert all(grad.any() for grad in torch.autograd.grad(spikes.sum(), list(lif.parameters())))


def test_a_pruned_threshold_falls_to_the_floor(backend):
    lif = snn.LIF(channels=2, backend=backend)
    prune.custom_from_mask(lif, "threshold", torch.tensor([0, 1]))
    for _ in range(2):
        spikes = lif(torch.full((1, 1, 2), 0.5))
        spikes.sum().backward()
        assert spikes.flatten().tolist() == [1, 0]
