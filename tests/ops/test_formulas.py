"""Each operation in the kernels against PyTorch's own, and so its gradient."""

import pytest
import torch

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
    expected = {name: results(Uses(use, "reference"), x) for name, use in uses.items()}
    torch.testing.assert_close(ours, {key: expected[key[0]] for key in ours}, rtol=tolerance, atol=10 * tolerance)


@pytest.mark.parametrize("name", ["exp", "log", "exp2", "log2", "sqrt", "sigmoid", "tanh", "atan"])
def test_the_whole_range_of_float32(kernels, name):
    sizes = torch.cat([torch.logspace(-30, 30, 241), torch.linspace(0, 86, 173), torch.tensor([torch.inf, torch.nan])])
    x = torch.cat([sizes, -sizes]).to(kernels.device)
    with torch.no_grad():
        ours = Uses(lambda first, _: getattr(first, name)(), kernels.backend).to(x)(x.expand(2, -1))[1]
    atol = 2e-7 if name == "tanh" else torch.finfo().tiny
    torch.testing.assert_close(ours, getattr(x, name)(), rtol=1e-5, atol=atol, equal_nan=True)


def assert_same_on_counts(kernels, use, dtype):
    x = torch.arange(1, 100).expand(2, -1).to(kernels.device, dtype)
    with torch.no_grad():
        assert torch.equal(Uses(use, kernels.backend).to(x)(x)[1], use(*x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_powers_of_two_and_roots_are_exact(kernels, dtype):
    """Phase codes and quantisers meet these at their jumps."""
    assert_same_on_counts(kernels, lambda t, _: (2**-t * t.exp2()) + (2**t).log2() + ((t * t) ** 0.5 - t), dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_remainder_wraps_where_pytorchs_does(kernels, dtype):
    if kernels.interpreted:
        pytest.skip("the interpreter rounds a fused multiply-add twice")
    assert_same_on_counts(kernels, lambda t, _: t % 0.1 + t % -0.1 + -t // 0.1 + (-t).fmod(0.1) + 7 % (t / 10), dtype)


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
