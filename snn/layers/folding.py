"""PyTorch's batch norms and a convolution's bias as one scale and shift, which a later kernel applies."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn.layers.introspection import has_hooks
from snn.layers.norms import pooled
from snn.ops.compact import is_unwatched
from snn.ops.images import has_kernels, rescale
from snn.ops.normalized_scan import standardized
from snn.ops.reference import Affine, BatchNormTerms, fold_statistics
from snn.ops.rows import moments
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
        alike = all(t.shape == x.shape[2:3] and t.device == x.device and t.dtype == own[0].dtype for t in own)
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
        norm, working = self.norm, working_dtype(x)
        if norm is None:
            assert self.bias is not None
            scale, shift = torch.ones_like(self.bias, dtype=working), self.bias.to(working)
        elif backend == "cpu" and (terms := self.terms(x, working)) is not None:
            return standardized(x, terms, repeats)
        elif self._uses_batch():
            x, mean, var = moments(x, backend)
            mean, var = pooled(mean, var)
            scale, shift = fold_statistics(self._weight_and_bias(x), mean, (var + norm.eps).rsqrt())
            if self._tracks():
                count, momentum = x.numel() // x.shape[2] * repeats, self._count_batch()
                batch = (mean if self.bias is None else mean + self.bias, var * (count / (count - 1)))
                # Through .data, since PyTorch's own update leaves their versions too, which its backward checks.
                for running, new in zip((norm.running_mean.data, norm.running_var.data), batch, strict=True):
                    running.copy_(running.to(working).lerp(new.detach().to(working), momentum))
        else:
            mean = norm.running_mean.to(working, copy=True)  # Training may update it before this pass's backward.
            mean = mean if self.bias is None else mean - self.bias.to(working)
            inverse = (norm.running_var.to(working) + norm.eps).rsqrt()
            scale, shift = fold_statistics(self._weight_and_bias(x), mean, inverse)
        return x, (scale.expand(len(x), -1), shift.expand(len(x), -1))

    def terms(self, x: Tensor, dtype: torch.dtype | None = None) -> BatchNormTerms | None:
        """For kernels that take the statistics and track them too, if in ``dtype``. The batch then counts as seen."""
        if (norm := self.norm) is None or not self._tracks() or dtype not in (None, norm.running_mean.dtype):
            return None
        if not (norm.running_mean.is_contiguous() and norm.running_var.is_contiguous()) or norm.momentum in (None, 1):
            return None
        affine, momentum = tuple(value.contiguous() for value in self._weight_and_bias(x)), self._count_batch()
        if self.bias is not None:  # The kernel's mean lacks it, and the kernel shrinks what is there by 1 - momentum.
            norm.running_mean.data.add_(self.bias.detach(), alpha=momentum / (1 - momentum))
        return BatchNormTerms(affine, (norm.running_mean, norm.running_var), norm.eps, momentum)

    def _uses_batch(self) -> bool:
        return self.norm.training or self.norm.running_mean is None

    def _tracks(self) -> bool:
        return self.norm.training and self.norm.track_running_stats and self.norm.running_mean is not None

    def _count_batch(self) -> float:
        """Returns its weight in the running statistics."""
        momentum, batches = self.norm.momentum, self.norm.num_batches_tracked
        if batches is None:
            return momentum or 0.0
        batches.add_(1)
        return 1 / float(batches) if momentum is None else momentum

    def _weight_and_bias(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias, working = self.norm.weight, self.norm.bias, working_dtype(x)
        weight = x.new_ones(x.shape[2], dtype=working) if weight is None else weight
        bias = torch.zeros_like(weight) if bias is None else bias
        if self.bias is not None and self._uses_batch():  # It cancels, but optimisers and DDP expect its gradient.
            bias = bias.add(self.bias.to(bias.dtype), alpha=0)
        return weight, bias
