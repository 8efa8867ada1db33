"""What every fused back end owes: the CPU's here, Triton in its interpreter and on a card."""

import itertools
import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import snn
from snn import surrogate
from snn.ops import rows

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
SHIPPED = [getattr(surrogate, name)() for name in surrogate.__all__ if name != "Surrogate"]
RULES = list(itertools.product(["soft", "hard", "none"], [True, False], [True, False]))
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.movedim(2, -1).contiguous().movedim(-1, 2),
    "batch first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "static": lambda x: x[0].expand_as(x),
    "static, channels last": lambda x: x[0].movedim(1, -1).contiguous().movedim(-1, 1).expand_as(x),
}


def scramble(lif):
    """Give every threshold, scale and statistic a value of its own."""
    for key, value in lif.state_dict().items():
        if key != "leak":
            value.uniform_(*((-0.3, 0.3) if key.endswith(("mean", "bias")) else (0.5, 1.5)))
    return lif


# In the quick cases each rule meets a wide type and a narrow one, and each type meets every reset.
CASES = [
    pytest.param(case, dtype, marks=[pytest.mark.slow] * ((case + case // 2 + number + number // 2) % 2))
    for case in range(len(RULES))
    for number, dtype in enumerate(DTYPES)
]


@pytest.mark.parametrize(("case", "dtype"), CASES, ids=str)
def test_equals_the_reference(kernels, case, dtype):
    reset, detach, relative = RULES[case]
    draw = random.Random(f"{case} {dtype}")
    # Each rule meets both kinds of threshold. On the CPU the two norms share their kernels, as do float16 and float32.
    by_channel = (case // 2 + case + DTYPES.index(dtype)) % 2
    for norm in [snn.BNTT, snn.TdBN, None] if kernels.backend == "cpu" else [draw.choice([snn.BNTT, snn.TdBN, None])]:
        steps, channels = draw.choice([1, 2, 3, 5]), draw.choice([1, 3, 37, 70])
        shape = (steps, draw.choice([5, 6]), channels, *draw.choice([(), (3,), (1, 1), (3, 2), (2, 1, 2)]))
        lif = snn.LIF(
            leak=draw.uniform(0.3, 1),
            reset=reset,
            detach_reset=detach,
            relative=relative,
            learn_leak=True,
            channels=channels if by_channel else None,
            norm=norm and norm(channels, steps + draw.choice([0, 2])),
            surrogate=surrogate.Triangle(draw.uniform(0.2, 1), draw.uniform(0.5, 2)),
        )
        lif = scramble(lif.to(torch.promote_types(dtype, torch.float32))).train(draw.random() < 0.7)
        x, view = (torch.randn(shape) + 0.3).to(dtype), draw.choice(list(LAYOUTS.values()))
        kernels.assert_equal(lif, x, streaming=draw.random() < 0.5, view=view)


def assert_equal_over(kernels, steps, reset, detach, relative, dtype):
    draw = random.Random(f"{steps} {reset}")
    norm, channels = draw.choice([snn.BNTT, snn.TdBN, None]), draw.choice([3, 37])
    lif = snn.LIF(
        leak=draw.uniform(0.9, 0.99),  # Slow enough that an error is carried over many steps.
        reset=reset,
        detach_reset=detach,
        relative=relative,
        learn_leak=True,
        channels=channels,
        norm=norm and norm(channels, steps),
    )
    x = torch.randn(steps, 5, channels, *draw.choice([(), (3, 2)])) + 0.3
    kernels.assert_equal(scramble(lif.to(dtype)), x.to(dtype), streaming=True)


@pytest.mark.parametrize(("reset", "detach", "relative"), RULES)
def test_tens_and_hundreds_of_steps(kernels, reset, detach, relative):
    if kernels.interpreted:
        pytest.skip("too slow in the interpreter")
    draw = random.Random(f"{reset} {detach} {relative}")
    assert_equal_over(kernels, draw.randrange(10, 100), reset, detach, relative, torch.float32)
    assert_equal_over(kernels, draw.randrange(200, 600), reset, detach, relative, torch.float64)


@pytest.mark.parametrize("reset", ["soft", "hard"])
def test_a_long_sequence(kernels, reset):
    # In float64 no neuron is left out. In float32 too many would come near their threshold at some step.
    assert_equal_over(kernels, 35 if kernels.interpreted else 2051, reset, True, True, torch.float64)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("norm", [snn.BNTT, None])
def test_every_layout(kernels, layout, norm):
    lif = scramble(snn.LIF(norm=norm and norm(3, 2)))
    kernels.assert_equal(lif, torch.randn(2, 2, 3, 3, 5), streaming=True, view=LAYOUTS[layout])


@pytest.mark.parametrize("layout", ["contiguous", "batch first", "strided", "static"])
def test_input_without_a_channel_axis(kernels, layout):
    kernels.assert_equal(snn.LIF(), torch.randn(3, 20) + 1, streaming=True, view=LAYOUTS[layout])


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 1100), (2, 7, 3, 11, 13)])
def test_one_element_and_several_tiles(kernels, shape, monkeypatch):
    if kernels.backend == "triton":
        launch = rows.kernels("triton")
        monkeypatch.setattr(launch, "TUNING", launch.Tuning(programs=3))  # Each program then walks over several tiles.
    lif = scramble(snn.LIF(channels=shape[2], learn_leak=True, norm=snn.BNTT(shape[2], 2)).double())
    kernels.assert_equal(lif, torch.randn(shape, dtype=torch.float64), streaming=True)


@pytest.mark.parametrize("shape", [(3, 4, 70), (3, 2, 3, 2, 3)])
def test_a_leak_for_each_channel(kernels, shape):
    for norm in (None, snn.BNTT(shape[2], 3)):
        lif = scramble(snn.LIF(leak=torch.rand(shape[2]), learn_leak=True, norm=norm))
        kernels.assert_equal(lif, torch.randn(shape) + 0.3, streaming=True)


def test_variance_survives_a_large_mean(kernels):
    x = torch.randn(2, 500, 3) + 1e4
    lif = kernels.lif(norm=snn.BNTT(3, 2, momentum=1.0))
    lif(x.to(kernels.device))
    torch.testing.assert_close(lif.norm.running_var.cpu(), x.double().var(1).float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_charge_at_the_threshold_does_not_fire(kernels, dtype):
    threshold = torch.tensor(0.7, dtype=dtype)
    x = torch.stack([threshold, threshold.nextafter(threshold + 1)]).view(1, 1, 2).to(kernels.device)
    lif = kernels.lif().to(dtype)
    lif.threshold.data.copy_(threshold)
    assert lif(x).flatten().tolist() == [0, 1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reset", ["soft", "hard", "none"])
def test_a_nan_current_comes_out(kernels, reset, dtype):
    x = torch.tensor([[2, 2], [math.nan, 0], [2, 2]], dtype=dtype, device=kernels.device)
    assert kernels.lif(reset=reset)(x).isnan().tolist() == [[False, False], [True, False], [True, False]]


@pytest.mark.parametrize("name", ["threshold", "leak", "norm.weight"])
def test_a_nan_parameter_comes_out(kernels, name):
    lif = kernels.lif(norm=snn.BNTT(3, 2))
    lif.state_dict()[name].fill_(math.nan)
    assert lif(torch.randn(2, 4, 3, device=kernels.device)).isnan().all()


@pytest.mark.parametrize("shape", SHIPPED, ids=repr)
def test_shipped_surrogates(kernels, shape):
    x = torch.arange(-200, 200) / 64
    torch.testing.assert_close(kernels.derivative(shape, x), shape.derivative(x), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHIPPED, ids=repr)
def test_huge_currents(kernels, shape, dtype):
    lif = kernels.lif(0.01, surrogate=shape, learn_leak=True)
    x = torch.tensor([[1e4, -1e4]] * 3, dtype=dtype, device=kernels.device, requires_grad=True)
    lif(x).sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, lif.threshold, lif.leak))
    if isinstance(shape, surrogate.Triangle | surrogate.Rectangle | surrogate.Gaussian | surrogate.Sigmoid):
        assert not x.grad.any()


class Semicircle(surrogate.Surrogate):
    """It has no jump, but its root turns a last digit into 3e-4."""

    def derivative(self, x):
        return (1 - x * x).clamp_min(0).sqrt()


@pytest.mark.parametrize("steep", [surrogate.Rectangle(2.0), Semicircle(), surrogate.Triangle()])
def test_a_silent_neuron_lies_exactly_on_the_edge_of_a_surrogate(kernels, steep):
    lif = kernels.lif(channels=200, surrogate=steep)
    lif.threshold.data.copy_(torch.linspace(0.1, 3, 200))
    x = torch.zeros(1, 1, 200, device=kernels.device, requires_grad=True)
    lif(x).sum().backward()
    assert not x.grad.any()


def test_scaling_identity(kernels):
    lif = scramble(kernels.lif(channels=5, norm=snn.BNTT(5, 4)).double())
    x = torch.randn(4, 30, 5, dtype=torch.float64, device=kernels.device)
    (lif(x) * torch.randn_like(x)).sum().backward()
    by_threshold = lif.threshold * lif.threshold.grad
    assert by_threshold.abs().min() > 1e-3
    torch.testing.assert_close(by_threshold, -(lif.norm.weight * lif.norm.weight.grad).sum(0), rtol=0, atol=1e-11)


def test_backward_saves_only_the_input_of_the_norm(kernels):
    x = LAYOUTS["channels last"](torch.randn(4, 8, 3, 5, 5, device=kernels.device)).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        kernels.lif(norm=snn.BNTT(3, 4))(x)
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() > 4 * 3} == {x.data_ptr()}


def test_backward_twice_gives_the_same_and_leaves_the_incoming_gradient(kernels):
    x = torch.randn(2, 8, 3, device=kernels.device, requires_grad=True)
    spikes, incoming = kernels.lif(norm=snn.BNTT(3, 2))(x), torch.ones_like(x)
    first, second = (torch.autograd.grad(spikes, x, incoming, retain_graph=True)[0].clone() for _ in range(2))
    assert torch.equal(first, second)
    assert (incoming == 1).all()


def test_a_gradient_of_a_gradient(kernels):
    x = torch.randn(3, 8, 3, dtype=torch.float64, device=kernels.device, requires_grad=True)

    def penalty_gradients(backend):
        lif = snn.LIF(norm=snn.BNTT(3, 3), surrogate=surrogate.ArcTan(), backend=backend).to(x)
        (grad,) = torch.autograd.grad((lif(x) * x).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, *lif.parameters()])

    torch.testing.assert_close(penalty_gradients(kernels.backend), penalty_gradients("reference"), rtol=0, atol=1e-10)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_inclusive_fires_at_the_threshold_and_not_below(kernels, dtype):
    threshold = torch.tensor(0.7, dtype=dtype)
    x = torch.stack([threshold.nextafter(threshold - 1), threshold]).view(1, 1, 2).to(kernels.device)
    lif = kernels.lif(inclusive=True).to(dtype)
    lif.threshold.data.copy_(threshold)
    assert lif(x).flatten().tolist() == [0, 1]


class Allocations(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.total += result.numel() if func.__name__.startswith("new_") else 0
        return result


def test_scratch_memory_grows_with_the_root_of_the_steps(kernels, monkeypatch):
    launcher = rows.kernels(kernels.backend)
    original, totals = launcher.scan_backward, []

    def watched(*args):
        with Allocations() as allocations:
            result = original(*args)
        totals.append(allocations.total)
        return result

    monkeypatch.setattr(launcher, "scan_backward", watched)
    monkeypatch.setattr("snn.neurons.direct._suits", lambda *_: False)  # A planned call would go round it.
    layer = snn.ALIF(backend=kernels.backend).to(kernels.device)
    layer.backend_for(torch.zeros(1, 1, device=kernels.device))  # The check of the first use needs the kernels.
    function = "cpu.native.Kernel.__call__" if kernels.backend == "cpu" else "triton.launch.launch"
    monkeypatch.setattr(f"snn.ops.{function}", lambda *_, **__: None)
    totals.clear()
    for steps in (125, 2000):
        layer(torch.zeros(steps, 4, 64, device=kernels.device, requires_grad=True)).sum().backward()
    assert 0 < totals[1] <= 4 * totals[0]


class Millivolts(snn.StepNeuron):
    def initial_state(self, x):
        return (torch.full_like(x, -65.0),)

    def step(self, x, state, threshold):
        charge = -65.0 + 0.5 * (state[0] + 65.0) + x
        spikes = self.fire(charge, self.written or threshold)
        return spikes, charge, (torch.where(spikes > 0, -65.0, charge),)


@pytest.mark.parametrize("written", [None, -52.0])
def test_a_threshold_in_millivolts_worked_by_hand(kernels, written):
    for backend in ("reference", kernels.backend):
        layer = Millivolts(1.0 if written else -52.0, backend=backend).to(kernels.device)
        layer.written = written
        x = torch.tensor([0.0, 26.0, 0.0], device=kernels.device).view(3, 1, 1).requires_grad_()
        spikes = layer(x)  # The potential is -65, -39 and -65.
        assert spikes.flatten().tolist() == [0, 1, 0]
        spikes[1].backward()
        slope = 0.3 * (1 - 13 / 52) / 52
        assert x.grad.flatten().tolist() == pytest.approx([slope / 2, slope, 0])
        assert written or layer.threshold.grad.item() == pytest.approx(slope * -39 / 52)


def test_thresholds_of_either_sign_under_a_norm(kernels):
    class Offset(snn.LIF):
        def step(self, x, state, threshold, leak, t):
            return super().step(x, state, threshold + 0.5 * t, leak)  # It is 0 at the second step.

    kernels.assert_exact(Offset(-0.5, norm=snn.TdBN(3)), torch.randn(3, 4, 3))
