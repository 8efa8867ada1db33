"""PyTorch's batch norms and a convolution's bias as one scale and shift, which a later kernel applies."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn.layers.introspection import has_hooks
from snn.ops.compact import is_unwatched
from snn.ops.images import has_kernels, rescale
from snn.ops.reference import Affine, BatchNormTerms, fold_statistics
from snn.ops.rows import standardized
from snn.private import function_modes
from snn.surrogate import working_dtype

_LEAST = 1 << 17  # elements, from which the passes that are saved outweigh the calls
_DIMENSIONS: dict[type, tuple[int, ...]] = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}


def may_replace(layer: nn.Module, x: Tensor) -> bool:
    """Whether nobody could tell that ``layer`` was not called. The compiler fuses such layers by itself."""
    return is_unwatched(x) and not has_hooks(layer) and not function_modes()


def is_large(elements: int) -> bool:
    return elements >= _LEAST


def is_norm(layer: nn.Module | None, x: Tensor) -> bool:
    return layer is not None and type(layer) in _DIMENSIONS and may_replace(layer, x)


class Folded(NamedTuple):
    """What is yet to be done to a tensor: add the ``bias``, and then call the ``norm``."""

    bias: Tensor | None = None
    norm: Any = None

    def suits(self, x: Tensor) -> bool:
        """For a sequence ``x``. What PyTorch would refuse is left for it to refuse."""
        if (norm := self.norm) is None:
            return True
        if x.dim() - 1 not in _DIMENSIONS[type(norm)] or not x.is_floating_point() or x.numel() <= x.shape[2]:
            return False
        own = [t for t in (norm.weight, norm.bias, norm.running_mean, norm.running_var) if t is not None]
        wanted = (x.shape[2:3], (1,), x.device)
        alike = all((t.shape, t.stride(), t.device) == wanted and t.dtype == own[0].dtype for t in own)
        usual = not own or own[0].dtype in (x.dtype, working_dtype(x))
        return alike and usual and norm.eps > 0 and (norm.running_mean is None) == (norm.running_var is None)

    def apply(self, x: Tensor, planes: bool, repeats: int = 1) -> Tensor:
        """To a batch, which stands for so many ``repeats`` of itself. ``planes`` asks for a contiguous result."""
        if not (has_kernels(x) and is_large(x.numel() * repeats) and self.suits(x[None])):
            x = x if self.bias is None else x + self.bias.to(x.dtype)[:, None, None]
            x = x if repeats == 1 else x.repeat(repeats, 1, 1, 1)
            x = (x if self.norm is None else self.norm(x))[: len(x) // repeats]
            return x.contiguous() if planes else x
        if self.norm is None:
            return rescale(x, None, None if self.bias is None else self.bias.to(working_dtype(x)), planes=planes)
        steps, (scale, shift) = self.coefficients(rescale(x, None, None, planes=False)[None], "cpu", repeats)
        return rescale(steps.squeeze(0), scale[0], shift[0], planes=planes)

    def coefficients(self, x: Tensor, backend: str, repeats: int = 1) -> tuple[Tensor, Affine]:
        """As those of an ``snn.Norm``, for a sequence."""
        if (terms := self.terms(x)) is not None:
            return standardized(x, terms, backend, repeats)
        norm, working = self.norm, working_dtype(x)
        if norm is None:
            assert self.bias is not None
            scale, shift = torch.ones_like(self.bias, dtype=working), self.bias.to(working)
        else:
            mean = norm.running_mean.to(working, copy=True)  # Training may update it before this pass's backward.
            mean = mean if self.bias is None else mean - self.bias.to(working)
            inverse = (norm.running_var.to(working) + norm.eps).rsqrt()
            scale, shift = fold_statistics(self._weight_and_bias(x), mean, inverse)
        return x, (scale.expand(len(x), -1), shift.expand(len(x), -1))

    def terms(self, x: Tensor) -> BatchNormTerms | None:
        """If the norm takes the batch's statistics. The batch then counts as seen."""
        if (norm := self.norm) is None or not (norm.training or norm.running_mean is None):
            return None
        running, momentum = (norm.running_mean, norm.running_var), norm.momentum
        weight, bias = self._weight_and_bias(x)
        if running[0] is None or not norm.track_running_stats:
            running = torch.zeros_like(weight), torch.ones_like(weight)
        elif (batches := norm.num_batches_tracked) is not None:
            batches.add_(1)
            momentum = 1 / float(batches) if momentum is None else momentum
        if self.bias is not None:  # It cancels, but optimisers and DDP expect its gradient.
            bias = bias.add(self.bias.to(bias.dtype), alpha=0)
        return BatchNormTerms((weight, bias), running, norm.eps, momentum or 0.0, self.bias)

    def _weight_and_bias(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = self.norm.weight, self.norm.bias
        weight = x.new_ones(x.shape[2], dtype=working_dtype(x)) if weight is None else weight
        return weight, torch.zeros_like(weight) if bias is None else bias
