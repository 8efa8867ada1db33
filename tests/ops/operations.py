"""A use of each operation that the kernels have, on two tensors whose values lie within about ±3."""

import torch
from torch.nn import functional


def _written_in_place(x, y):
    result = x.clone().mul_(2).add_(y)
    result[x > 1] = 0.5
    return result + torch.zeros_like(x).copy_(y) + torch.empty_like(x).fill_(0.3) + x.clone().zero_()


SMOOTH = {
    "arithmetic": lambda x, y: (2 - x) * y / 3 + (-x - 0.1) - x.abs(),
    "factors": lambda x, y: torch.add(x, y, alpha=2) + torch.sub(x, y, alpha=0.5) + torch.rsub(x, 1, alpha=2),
    "division": lambda x, y: 2 / (x.abs() + 1) + x / (y * y + 1),
    "three operands": lambda x, y: x.addcmul(x, y, value=0.3) + x.addcdiv(y, x * x + 1, value=2),
    "lerp": lambda x, y: x.lerp(y, 0.2) + x.lerp(y, y.sigmoid()),
    "exponentials": lambda x, y: x.exp() + y.expm1() + (x - y).exp2(),
    "logarithms": lambda x, y: (x.abs() + 0.1).log() + 2 * y.abs().log1p() + (y * y + 1).log2(),
    "roots": lambda x, y: (x.abs() + 0.1).sqrt() + (y * y + 1).rsqrt(),
    "whole powers": lambda x, y: x**3 + x**0 + (y.abs() + 1) ** -2 + y.square(),
    "other powers": lambda x, y: (x.abs() + 0.1) ** 1.5 + 2**y + (x.abs() + 1) ** y,
    "waves": lambda x, y: x.sin() + 2 * y.cos(),
    "hyperbolic": lambda x, y: x.sinh() + y.cosh() + (30 * x).tanh() + y.tanh(),
    "erf": lambda x, y: x.erf() * y,
    "rarer functions": lambda x, y: x.atan() + (y / 3).tan() + x.erfc() + (y * y + 1).log10() + x.logaddexp(y),
    "sigmoid": lambda x, y: (50 * x).sigmoid() + y.sigmoid(),
    "relus": lambda x, y: x.relu() + functional.leaky_relu(y, 0.2) + functional.relu6(3 * x),
    "hard activations": lambda x, y: (
        functional.hardtanh(x) + functional.hardsigmoid(2 * y) + functional.hardswish(2 * x)
    ),
    "softplus": lambda x, y: functional.softplus(x) + functional.softplus(y, 3, 4),
    "elus": lambda x, y: functional.elu(x, 0.7) + functional.celu(y, 2.0) + functional.selu(x - y),
    "gates": lambda x, y: functional.silu(x) + functional.mish(y),
    "gelu": lambda x, y: functional.gelu(x) + functional.gelu(y, approximate="tanh"),
    "extremes": lambda x, y: torch.maximum(x, y) + 2 * torch.minimum(x, y * y),
    "one bound": lambda x, y: x.clamp_min(0.5) + y.clamp_max(-1) + x.clamp(min=1) + y.clamp(max=-0.5),
    "two bounds": lambda x, y: x.clamp(-1, 0.5) + y.clamp(1, -1) + x.clamp(-y.abs(), y.abs()),
    "constants": lambda x, y: x * torch.ones_like(x) + y.new_zeros(()) + torch.full_like(x, 0.3) * torch.tensor(0.5),
    "copies": lambda x, y: x.clone() + y.detach() * x + x[...] + y.data + x.contiguous().view_as(y),
}
JUMPS = {
    "signs": lambda x, y: x.sign() * y + y.sgn() + torch.heaviside(x.detach(), torch.full_like(x, 0.25)),
    "rounding": lambda x, y: x.floor() + 2 * y.ceil() + x.trunc() * y + 3 * x.round() + y.frac(),
    "straight through": lambda x, y: x + (x.round() - x).detach() + y,
    "integers": lambda x, y: x.long() * y + y.int() + (x.long().clamp(-2, 2) * (y > 0) - 1) // 2 + y.long() % 2,
    "remainders": lambda x, y: x % 0.75 + y.detach() // 0.5 + torch.div(x, 0.5, rounding_mode="trunc"),
    "shrinking": lambda x, y: functional.softshrink(x) + functional.hardshrink(y, 1.0) + x.fmod(-0.75) + y.isinf(),
    "threshold": lambda x, y: functional.threshold(x, 0.5, -2.0) + y,
    "order": lambda x, y: (x < 1) * y + (x <= y) * 2.0 + (x > -1) * 4.0 + (y >= -0.5) * x,
    "equality": lambda x, y: (x == 1) * y + (x != y) * 2.0 + y.isnan() * x,
    "operators": lambda x, y: ((x > 0) & (y < 1)) * x + ((x > 2) | (y > 1)) * y + ~(x > -1) * 4.0 + ((x > 0) ^ (y > 0)),
    "logic": lambda x, y: x.logical_and(y > 0) * x + (x > 1).logical_or(y < 0) * y + (x > 0).logical_not() * 4.0,
    "choices": lambda x, y: torch.where(x > 0, y, 0.25) + x.masked_fill(y < 1, 3.0),
    "in place": _written_in_place,
}
ALL = SMOOTH | JUMPS
