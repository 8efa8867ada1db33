"""Some samples of a stream start anew, while the others go on.

Only a layer knows its first state. So the two groups run apart, and the sizes of their states show each sample's place.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import InputError
from snn.layers.checks import check_sequence
from snn.private import TorchBatchNorm, tree_flatten, tree_leaves, tree_unflatten

Flags = Tensor | Sequence[bool]


def scan_with_reset(scan: Callable[..., Any], module: nn.Module, x: Tensor, state: Any, reset: Flags) -> Any:
    check_sequence(module, x, real=False)
    flags = torch.as_tensor(reset, device="cpu")
    if flags.dtype != torch.bool or flags.shape != x.shape[1:2]:
        raise InputError(
            f"reset is {flags.dtype} {list(flags.shape)}, but the input [T, B, ...] is {list(x.shape)}: "
            "give one bool for each of the B samples."
        )
    if state is None or flags.all() or not flags.any():
        return scan(module, x, None if flags.all() else state)
    _check_layers(module)
    anew, others = flags.nonzero()[:, 0], (~flags).nonzero()[:, 0]
    order = torch.cat([anew, others]).argsort()
    first, fresh = scan(module, _select(x, 1, anew))
    (old, structure), new = tree_flatten(state), tree_leaves(fresh)
    if len(old) != len(new):
        raise InputError("The state is not that of this model in its present mode. Start a new stream with state=None.")
    axes = [_samples_axis(*pair, len(flags), len(anew)) for pair in zip(old, new, strict=True)]
    kept = [leaf if axis is None else _select(leaf, axis, others) for leaf, axis in zip(old, axes, strict=True)]
    rest, later = scan(module, _select(x, 1, others), tree_unflatten(kept, structure))
    leaves, structure = tree_flatten(later)
    for number, axis in enumerate(axes):
        if axis is not None:
            leaves[number] = _select(torch.cat([new[number], leaves[number]], axis), axis, order)
    return _select(torch.cat([first, rest], 1), 1, order), tree_unflatten(leaves, structure)


def _select(x: Tensor, axis: int, samples: Tensor) -> Tensor:
    return x.index_select(axis, samples.to(x.device))


def _samples_axis(old: Any, new: Any, everyone: int, some: int) -> int | None:
    """``None`` for what all samples share, such as the count of steps."""
    before, after = (list(getattr(leaf, "shape", ())) for leaf in (old, new))
    if before == after:
        return None
    for axis, size in enumerate(before):
        if size == everyone and after == [*before[:axis], some, *before[axis + 1 :]]:
            return axis
    raise InputError(
        f"reset cannot find the samples in a part of the state, which is {before} for {everyone} samples, and starts "
        f"as {after} for {some}. Give the state of this batch, in tensors of a fixed size with an axis for the samples."
    )


def _check_layers(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        place = f"{name or 'The layer'}, a {type(layer).__name__},"
        if getattr(layer, "_differs_by_step", False):
            raise InputError(
                f"{place} depends on the step's number, which all samples of a stream share, so none can be reset "
                "alone. Give each sample a stream of its own, or use layers that treat all steps alike, as tdBN does."
            )
        if isinstance(layer, TorchBatchNorm) and (layer.training or layer.running_mean is None):
            raise InputError(
                f"{place} takes statistics over the batch, which reset would run in two parts. Call eval() on it."
            )
