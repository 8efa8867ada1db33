import copy
import logging
import math
import pickle
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

import snn
from snn import surrogate
from snn.errors import InputError
from snn.ops.codegen import lowering
from snn.ops.codegen.specialize import specialize
from snn.surrogate import Surrogate

X = torch.arange(-40, 41) / 16

USES = {
    "arithmetic": lambda x: (2 - x) * x / 3 + (-x - 0.1) - x.abs(),
    "reciprocal": lambda x: 2 / (x.abs() + 1),
    "sign": lambda x: x.sign(),
    "exp": lambda x: (3 * x).exp(),
    "logarithms": lambda x: (x + 3).log() + 2 * x.abs().log1p(),
    "roots": lambda x: x.abs().sqrt() + (x + 3).rsqrt(),
    "waves": lambda x: x.sin() + 2 * x.cos(),
    "erf": lambda x: x.erf(),
    "sigmoid": lambda x: (50 * x).sigmoid(),
    "tanh": lambda x: (30 * x).tanh() + x.tanh(),
    "cosh": lambda x: x.cosh(),
    "relu": lambda x: x.relu() + functional.threshold(x, 0.5, -2.0),
    "extremes": lambda x: torch.maximum(x, x * x) + 2 * torch.minimum(x, x * x),
    "one bound": lambda x: x.clamp_min(0.5) + x.clamp_max(-1) + x.clamp(min=1) + x.clamp(max=-0.5),
    "two bounds": lambda x: x.clamp(-1, 0.5) + x.clamp(1, -1),
    "order": lambda x: (x < 1) * 1.0 + (x <= 0.5) * 2.0 + (x > -1) * 4.0 + (x >= -0.5) * 8.0,
    "equality": lambda x: (x == 1) * 1.0 + (x != 2) * 2.0,
    "operators": lambda x: ((x > 0) & (x < 1)) * 1.0 + ((x > 2) | (x > 1)) * 2.0 + ~(x > -1) * 4.0,
    "logic": lambda x: x.logical_and(x - 1) * 1.0 + x.logical_or(-x) * 2.0 + x.logical_not() * 4.0,
    "choices": lambda x: torch.where(x > 0, x, 0.25) + x.masked_fill(x < 1, 3.0),
    "constants": lambda x: torch.ones_like(x) + torch.zeros_like(x) + torch.full_like(x, 0.3),
    "copies": lambda x: x.clone().mul_(2) + x.detach() + x[...] + (x > 0).to(x.dtype),
    "powers": lambda x: x**3 + x**0 + (x - 3) ** -2 + x.abs() ** 1.5 + 2**x,
}


class AllUses(Surrogate):
    """In one kernel, since each costs a compilation. With these weights no two errors cancel."""

    def derivative(self, x):
        return sum(math.log(index) * use(x).to(x.dtype) for index, use in enumerate(USES.values(), 2))


class Formula(Surrogate):
    def __init__(self, function):
        self.function = function

    def derivative(self, x):
        return self.function(x)


def triangle(x, scale):
    """Of the shipped triangle's form, whose kernel it shares."""
    return scale * (1 - x.abs() / 1.0).clamp_min(0)


def test_every_formula_in_the_kernels(kernels):
    x = X.double()
    torch.testing.assert_close(kernels.derivative(AllUses(), x), AllUses().derivative(x), rtol=1e-13, atol=1e-12)


def test_the_uses_cover_the_table(monkeypatch):
    seen, check = set(), lowering._is_plain
    monkeypatch.setattr(lowering, "_is_plain", lambda node, name: seen.add(name) or check(node, name))
    assert not lowering.lower(AllUses()).obstacle
    assert set(lowering._FORMULAS) - seen <= {"detach"}  # Only some versions of PyTorch trace that one.


def test_other_numbers_compile_nothing(kernels):
    kernels.derivative(surrogate.Triangle(), X)
    loaded = specialize.cache_info().currsize
    for scale, width in [(1, 1), (0.5, 2), (2.0, 0.25)]:
        shape = surrogate.Triangle(scale, width)
        torch.testing.assert_close(kernels.derivative(shape, X), shape.derivative(X))
    assert specialize.cache_info().currsize == loaded


@pytest.mark.parametrize("name", sorted(set(surrogate.__all__) - {"Surrogate", "StraightThrough"}))
def test_no_shipped_number_reaches_the_source(name):
    assert len({lowering.lower(getattr(surrogate, name)(value)).source for value in (0.37, 1, 2.0)}) == 1


@pytest.mark.parametrize("place", ["field", "slot", "class", "list", "closure", "tensor", "another surrogate"])
def test_a_number_that_changes_after_use(kernels, place):
    @dataclass(slots=place == "slot")
    class Scheduled(Surrogate):
        scale: object
        shared = 1.0

        def derivative(self, x):
            kept = self.scale[0] if isinstance(self.scale, list) else self.scale
            return triangle(x, float(kept) * self.shared * outside)

    outside = 1.0
    shape = Scheduled({"list": [1.0], "tensor": torch.ones(1)}.get(place, 1.0))
    lif = kernels.lif(surrogate=shape)
    x = torch.ones(1, 1, device=kernels.device, requires_grad=True)
    assert torch.autograd.grad(lif(x), x)[0] == 1
    if place == "class":
        Scheduled.shared = 2.0
    elif place == "closure":
        outside = 2.0
    elif place == "list":
        shape.scale[0] = 2.0
    elif place == "tensor":
        shape.scale.fill_(2.0)
    elif place == "another surrogate":
        lif.surrogate = surrogate.Triangle(2.0)
    else:
        shape.scale = 2.0
    assert torch.autograd.grad(lif(x), x)[0] == 2


def test_an_unchanged_surrogate_is_not_traced_again():
    lif = snn.LIF(surrogate=Formula(torch.cos))
    for layer in (lif, copy.deepcopy(lif), pickle.loads(pickle.dumps(lif))):
        assert layer._derivative.describes(layer.surrogate)


UNFUSABLE = {
    "an operation outside the table": lambda x: torch.lgamma(x.abs() + 1),
    "a reduction": lambda x: x / (1 + x.abs().max()),
    "a branch on the data": lambda x: x if x.sum() > 0 else -x,
    "a tensor": lambda x: x * torch.tensor([2.0]),
    "NumPy": lambda x: torch.from_numpy(x.detach().numpy() ** 2),
    "alpha": lambda x: torch.add(x, x, alpha=2),
    "alpha in rsub": lambda x: torch.rsub(x, 1, alpha=2),
    "floor division": lambda x: torch.div(x, 2, rounding_mode="floor"),
    "rounding to an integer": lambda x: x.long(),
    "rounding to float16": lambda x: (x / 3).half(),
    "a sum of truth values": lambda x: (x > 0) + (x > 1),
    "a tensor to the power of a tensor": lambda x: x ** torch.full_like(x, 2),
    "an infinite power": lambda x: x.sigmoid() ** math.inf,
}


@pytest.mark.parametrize("name", UNFUSABLE)
def test_what_cannot_be_fused(kernels, name, caplog, undecided):
    shape = Formula(UNFUSABLE[name])
    x = (X + 1).view(1, 1, -1).to(kernels.device).requires_grad_()
    with pytest.raises(InputError, match=rf"backend={kernels.backend} cannot serve: Formula\.derivative"):
        kernels.lif(surrogate=shape)(x)
    if name == "NumPy" and kernels.device == "cuda":
        return
    with caplog.at_level(logging.WARNING):
        snn.LIF(surrogate=shape).to(kernels.device)(x).sum().backward()
    assert "reference back end: Formula.derivative cannot be fused" in caplog.text
    torch.testing.assert_close(x.grad.flatten().cpu(), shape.derivative(X).float())
