"""Each operation in the kernels against PyTorch's own, and so its gradient.

Where it must be exact, that is the CPU's. On CUDA, PyTorch's hardsigmoid has a 1/6 in float32 whatever the type, and
its floor division by a number multiplies by the reciprocal.
"""

import pytest
import torch
from torch.nn import functional

import snn
from snn.ops.codegen import recorder
from snn.ops.codegen.formulas import FORMULAS
from tests.ops import operations

GRID = torch.cartesian_prod(torch.arange(-12, 13) / 4, torch.arange(-5, 6) / 2).T  # with every tie and kink
CHANNELS = 31  # Each of eight uses falls into a whole vector, and most also into the rest after it.


class Uses(snn.StepNeuron):
    """At the second step, ``use`` of that step's input and the first one's."""

    def __init__(self, use, backend):
        super().__init__(backend=backend)
        self.use = use

    def step(self, x, state):
        return self.use(state[0], x).to(x.dtype), x, (x,)


class Picks(snn.StepNeuron):
    """Each channel has one of the ``uses``, so that they share the time that a kernel takes to compile."""

    def __init__(self, uses, backend):
        super().__init__(backend=backend)
        self.uses = uses
        self.register_buffer("which", torch.arange(CHANNELS).float() % len(uses))

    def step(self, x, state):
        output = x
        for number, use in enumerate(self.uses):
            output = torch.where(self.which == number, use(state[0], x).to(x.dtype), output)
        return output, x, (x,)


def results(layer, x):
    x = x.clone().requires_grad_()
    output = layer.to(x)(x)[1]
    return output, torch.autograd.grad(output.sum(), x)[0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 5e-6)], ids=["64", "32"])
@pytest.mark.parametrize("group", range(5))
def test_it_equals_pytorch(kernels, group, dtype, tolerance):
    x, uses = GRID.to(kernels.device, dtype), dict(list(operations.ALL.items())[group::5])
    if kernels.interpreted:  # It compiles nothing, and pays for each operation on each tile.
        ours = {(name, 0): results(Uses(use, kernels.backend), x) for name, use in uses.items()}
    else:
        names, layer = list(uses), Picks(list(uses.values()), kernels.backend)
        found = results(layer, x[..., None].expand(-1, -1, CHANNELS))
        ours = {(names[n % len(names)], n): tuple(tensor[..., n] for tensor in found) for n in range(CHANNELS)}
    expected = {name: results(Uses(use, "reference"), x.cpu()) for name, use in uses.items()}
    expected = {key: expected[key[0]] for key in ours}
    torch.testing.assert_close(ours, expected, rtol=tolerance, atol=10 * tolerance, check_device=False)


@pytest.mark.parametrize("name", ["exp", "log", "exp2", "log2", "sqrt", "sigmoid", "tanh", "atan"])
def test_the_whole_range_of_float32(kernels, name):
    sizes = torch.cat([torch.logspace(-30, 30, 241), torch.linspace(0, 86, 173), torch.tensor([torch.inf, torch.nan])])
    x = torch.cat([sizes, -sizes]).to(kernels.device)
    with torch.no_grad():
        ours = Uses(lambda first, _: getattr(first, name)(), kernels.backend).to(x)(x.expand(2, -1))[1]
    torch.testing.assert_close(ours, getattr(x, name)(), rtol=1e-5, atol=torch.finfo().tiny, equal_nan=True)


# In each, a sum with 1 would lose the digits that a logarithm or a division then needs.
SMALL = {
    "softplus": lambda x, _: functional.softplus(x).log(),
    "expm1": lambda x, _: x / x.expm1(),
    "log1p": lambda x, _: x.abs().log1p().log(),
    "hyperbolic": lambda x, _: (x.tanh() * x.sinh()).log(),
    "erfc": lambda x, _: (x / 10).erfc().log(),
    "elus": lambda x, _: functional.elu(x).abs().log() + functional.celu(x, 2.0).abs().log(),
    "mish": lambda x, _: functional.mish(x).abs().log(),
    "logaddexp": lambda x, y: x.logaddexp(y).log(),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 1e-5)], ids=["64", "32"])
def test_small_results_keep_their_digits(kernels, dtype, tolerance):
    sizes = torch.tensor([1e-15, 1e-8, 1e-4, 0.2, 0.3, 3, 14, 16, 19, 40, 80], dtype=dtype)
    x = functional.pad(torch.cat([sizes, -sizes])[None, :, None], (0, 0, 0, 0, 0, 1)).expand(-1, -1, CHANNELS)
    x = x.to(kernels.device)
    ours, expected = (results(Picks(list(SMALL.values()), backend), x) for backend in (kernels.backend, "reference"))
    torch.testing.assert_close(ours[0], expected[0], rtol=tolerance, atol=tolerance)
    # PyTorch's gradient of a ratio is itself a difference of two terms of the size 1 / x.
    error = (ours[1][0] - expected[1][0]).abs() / (expected[1][0].abs() + 1 / x[0].abs())
    assert error.max() < 10 * tolerance


def test_results_just_under_the_largest_float(kernels):
    def use(x, _):
        return (x - 1).exp() / 4 + x.cosh() / 4 + (x + 38.5).exp2() / 4

    x = torch.tensor([[89.0, 89.2, 89.4]] * 2, device=kernels.device)
    with torch.no_grad():
        torch.testing.assert_close(Uses(use, kernels.backend).to(x)(x)[1], use(*x), rtol=1e-5, atol=0)


def assert_same_on_counts(kernels, use, dtype, on="cpu"):
    x = torch.arange(1, 100).expand(2, -1).to(kernels.device, dtype)
    with torch.no_grad():
        assert torch.equal(Uses(use, kernels.backend).to(x)(x)[1].cpu(), use(*x.to(on)).cpu())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_powers_of_two_and_roots_are_exact(kernels, dtype):
    """Phase codes and quantisers meet these at their jumps."""
    assert_same_on_counts(
        kernels, lambda t, _: (2**-t * t.exp2()) + (2**t).log2() + ((t * t) ** 0.5 - t), dtype, kernels.device
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_remainder_wraps_where_pytorchs_does(kernels, dtype):
    if kernels.interpreted:
        pytest.skip("the interpreter rounds a fused multiply-add twice")
    assert_same_on_counts(kernels, lambda t, _: t % 0.1 + t % -0.1 + -t // 0.1 + (-t).fmod(0.1) + 7 % (t / 10), dtype)


def test_a_number_keeps_all_its_digits_in_a_cards_float32_arguments():
    launch = pytest.importorskip("snn.ops.triton.launch")
    numbers = (0.1, -1 / 3, 1e10 / 7, torch.inf)
    heads, tails = (torch.tensor(parts, dtype=torch.float32).double() for parts in launch.in_parts(*numbers))
    assert (heads + tails.view(-1, len(numbers)).sum(0)).tolist() == list(numbers)


def test_remainders_of_large_numbers_are_exact(kernels):
    if kernels.interpreted:
        pytest.skip("the interpreter rounds a fused multiply-add twice")
    assert_same_on_counts(kernels, lambda t, _: (t * 1e30) % 7 + (t * -1e9).long() % 11, torch.float32)


LARGE = {
    "product": lambda s, x: (x.long() * 1103515245 + 12345) % 7,
    "sum": lambda s, x: ((x * 2**24).long() + 1) % 2,
    "in place": lambda s, x: (x * 2**24).long().add_(1) % 2,
    "power": lambda s, x: x.long().clamp(0, 9) ** 9 % 7,
    "quotient": lambda s, x: (x * 2**26).long() // 3 % 2,
    "narrowing": lambda s, x: (x * 2**31).long().int() > 0,
    "number": lambda s, x: (x * 2**24).long() == 2**24 + 1,
    "buffer": lambda s, x: s.seed % 2 * x,
    "float64": lambda s, x: (s.seed.double() % 2).float() * x,
}


@pytest.mark.parametrize("name", LARGE)
def test_integers_that_float32_cannot_hold_give_pytorchs_result(name):
    class Hashes(snn.StepNeuron):
        def step(self, x, state):
            return self.use(self, x).to(x.dtype), x, state

    layer, x = Hashes(), torch.arange(1.0, 10).view(1, 1, -1)
    layer.use, layer.seed = LARGE[name], torch.tensor(2**24 + 1)
    assert torch.equal(layer(x), layer.use(layer, x).float())


class Periodic(snn.StepNeuron):
    def __init__(self):
        super().__init__(leak=torch.rand(3), learn_leak=True)
        self.declare("period", 2.0, learn=False)
        self.gain = torch.nn.Parameter(torch.ones(1))

    def step(self, x, state, threshold, leak, period, t):
        charge = torch.lerp(self.gain[0] * x, state[0], leak) + 0.1 * (t // period)
        return self.fire(charge, threshold), charge, (charge,)


def test_operations_on_the_neurons_values(kernels):
    kernels.assert_exact(Periodic(), 3 * torch.randn(5, 4, 3, 2))


def test_the_uses_cover_the_table(monkeypatch):
    seen = set()
    watched = {name: lambda *args, name=name: seen.add(name) or FORMULAS[name](*args) for name in FORMULAS}
    monkeypatch.setattr(recorder, "FORMULAS", watched)
    for use in operations.ALL.values():
        assert Uses(use, "cpu").backend_for(GRID) == "cpu"
    assert seen == set(FORMULAS)
