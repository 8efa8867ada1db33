"""How many multiplications one call makes, and how many accumulates they come to where a factor is spikes.

Both are sums of the call's own result, on ones or on the counts of spikes, with 1 for each weight that is not 0. That
holds under any stride, padding, dilation or broadcasting. It is done in float64, which autocast leaves alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snn.graph.calls import OPERATORS, Role, name_of, tensors_in
from snn.private import tree_flatten, tree_unflatten

WITH_BIAS = ("addmm", "addbmm", "baddbmm", "addmv", "addr")
CONTRACTIONS = (*OPERATORS[Role.CONTRACTION], *WITH_BIAS, "tensordot", "mv", "dot", "inner", "outer", "sparse_mm")


def fan_out(func: Callable[..., Tensor], shape: torch.Size, weight: Tensor, transposed: bool = False) -> Tensor:
    """For each position of one input of ``shape``, the weights that it meets in ``func(x, weight)``, on the CPU."""
    present = weight.detach().to_dense().ne(0)
    if weight.dim() < 3:
        return present.reshape(-1, shape[-1]).sum(0).cpu()
    # One output channel stands for all of its group.
    groups = present if transposed else present.unflatten(0, (shape[0] // weight.shape[1], -1))
    kernel = groups.sum(1, keepdim=transposed).cpu()
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(1, *shape, dtype=torch.float64, device="cpu", requires_grad=True)
        (uses,) = torch.autograd.grad(func(x, kernel.double()).sum(), x)  # The gradient counts each input's uses.
    return uses[0].round().long()


def factors_of(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Of one of the ``CONTRACTIONS``."""
    return tensors_in((args, kwargs))[name_of(func) in WITH_BIAS :]


def total_with(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], factors: list[Tensor]) -> int:
    """The sum of the call's result, with these ``factors`` in the places of its own and no bias."""
    kwargs = {key: value for key, value in kwargs.items() if key not in ("alpha", "beta", "out")}
    leaves, structure = tree_flatten((args, kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    if name_of(func) in WITH_BIAS:
        factors = [torch.zeros_like(leaves[places[0]]), *factors]
    for place, factor in zip(places, factors, strict=True):
        leaves[place] = factor.double()
    args, kwargs = tree_unflatten(leaves, structure)
    return round(float(func(*args, **kwargs).sum()))
