"""Three forms of attention between spikes, on feature maps ``[T, B, C, H, W]``. None has a softmax."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from snn.layers.introspection import Observer, has_hooks
from snn.layers.state import Carry, join, split
from snn.models.container import Container, run
from snn.models.fusions import Flow
from snn.neurons.base import Neuron
from snn.neurons.recording import declared_range
from snn.ops.compact import Spikes, as_spikes, saving


class Product(nn.Module):
    """A sum of products with one value of each factor, and no weight. The first factor holds the spikes."""

    def terms(self, spikes: Tensor) -> int:
        """How many products add up to one value of the output."""
        return spikes.shape[-1]

    def cost_of_meeting(self, other: Tensor) -> Tensor:
        """The accumulates for one spike at each value of the other factor, which stands for a synapse's weights."""
        return other.ne(0)


class MatrixProduct(Product):
    def forward(self, spikes: Tensor, matrix: Tensor) -> Tensor:
        return spikes @ matrix


class ElementwiseProduct(Product):
    def forward(self, spikes: Tensor, mask: Tensor) -> Tensor:
        return spikes * mask

    def terms(self, spikes: Tensor) -> int:
        return 1

    def cost_of_meeting(self, other: Tensor) -> Tensor:
        """Both factors are spikes, and each of one meets each of the other."""
        return other.abs().where(other.frac() == 0, 1)


class Sum(Product):
    """Over the last axis."""

    def forward(self, spikes: Tensor) -> Tensor:
        return spikes.sum(-1)


class SelfAttention(Container):
    """Spikformer's: ``out(neuron(scale · q kᵀ v))`` for each head and step.

    It is computed as ``q (kᵀ v)``, which is the same for whole numbers, and takes time and memory in proportion to the
    number of tokens.
    """

    def __init__(
        self, q: nn.Module, k: nn.Module, v: nn.Module, neuron: nn.Module, out: nn.Module, heads: int, scale: float
    ) -> None:
        super().__init__()
        self.q, self.k, self.v = q, k, v
        self.kv, self.qkv = MatrixProduct(), MatrixProduct()
        self.neuron, self.out, self.heads, self.scale = neuron, out, heads, scale

    def _run(self, flow: Flow, carry: Carry | None, following: nn.Module | None) -> None:
        parts, size = split(carry, 5), flow.x.shape[3:]
        paths = _side_by_side((self.q, self.k, self.v), flow, parts)
        factors, packed = _stacked(paths, self._by_head, (self.kv, self.qkv))
        q, k, v = factors.unbind()
        with saving(packed):
            mixed = self.qkv(q, self.kv(k.mT, v) * self.scale)
        flow.put(_as_map(mixed.transpose(2, 3).flatten(3), size))
        run(self.neuron, flow, parts[3])
        run(self.out, flow, parts[4], following)
        join(carry, parts)

    def _by_head(self, x: Tensor) -> Tensor:
        """``[T, B, heads, tokens, C / heads]``."""
        return _as_tokens(x).unflatten(3, (self.heads, -1)).transpose(2, 3)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, scale={self.scale}"


class TokenAttention(Container):
    """QKFormer's Q-K attention: ``out(k · neuron(Σ q))``, where the sum is over a head's channels at each token."""

    def __init__(self, q: nn.Module, k: nn.Module, neuron: nn.Module, out: nn.Module, heads: int) -> None:
        super().__init__()
        self.q, self.k = q, k
        self.sum, self.neuron, self.mask = Sum(), neuron, ElementwiseProduct()
        self.out, self.heads = out, heads

    def _run(self, flow: Flow, carry: Carry | None, following: nn.Module | None) -> None:
        parts, size = split(carry, 4), flow.x.shape[3:]
        q, k = _side_by_side((self.q, self.k), flow, parts)
        flow.put(_as_map(self.sum(self._by_head(q.x)), size))
        run(self.neuron, flow, parts[2])
        with saving(packed := _packing(k, (self.mask,))):
            kept = self.mask(self._by_head(k.x), _as_tokens(flow.x)[..., None])
        _put_masked(flow, _as_map(kept.flatten(3), size), packed, self.neuron)
        run(self.out, flow, parts[3], following)
        join(carry, parts)

    def _by_head(self, x: Tensor) -> Tensor:
        """``[T, B, tokens, heads, C / heads]``."""
        return _as_tokens(x).unflatten(3, (self.heads, -1))

    def extra_repr(self) -> str:
        return f"heads={self.heads}"


class SpikeDrivenAttention(Container):
    """``out(q · neuron(Σ k · v))`` of the spikes of ``neuron0``, where the sum is over the tokens of each channel."""

    def __init__(
        self, neuron0: nn.Module, q: nn.Module, k: nn.Module, v: nn.Module, neuron: nn.Module, out: nn.Module
    ) -> None:
        super().__init__()
        self.neuron0, self.q, self.k, self.v = neuron0, q, k, v
        self.kv, self.neuron, self.mask = ElementwiseProduct(), neuron, ElementwiseProduct()
        self.out = out

    def _run(self, flow: Flow, carry: Carry | None, following: nn.Module | None) -> None:
        parts, size = split(carry, 6), flow.x.shape[3:]
        run(self.neuron0, flow, parts[0])
        q, *others = _side_by_side((self.q, self.k, self.v), flow, parts[1:])
        factors, packed = _stacked(others, _as_tokens, (self.kv,))
        with saving(packed):
            flow.put(self.kv(*factors.unbind()).sum(2))
        run(self.neuron, flow, parts[4])
        with saving(packed := _packing(q, (self.mask,))):
            kept = self.mask(_as_tokens(q.x), flow.x[:, :, None])
        _put_masked(flow, _as_map(kept, size), packed, self.neuron)
        run(self.out, flow, parts[5], following)
        join(carry, parts)


def _side_by_side(layers: Sequence[nn.Module], flow: Flow, parts: Sequence[Carry | None]) -> list[Flow]:
    """Each layer's output for the same input, with the first of ``parts`` as their carries."""
    paths = [flow.fork() for _ in layers]
    for index, (layer, path) in enumerate(zip(layers, paths, strict=True)):
        run(layer, path, parts[index])
        path.expand()
    flow.steps = 0
    return paths


def _as_tokens(x: Tensor) -> Tensor:
    """``[T, B, tokens, C]``, which is a view of a channels-last map."""
    return x.flatten(3).transpose(2, 3)


def _as_map(tokens: Tensor, size: Sequence[int]) -> Tensor:
    return tokens.unflatten(2, size).movedim(4, 2)


def _packing(path: Flow, products: Sequence[Product]) -> Spikes | None:
    """How backward can keep the spikes of ``path`` as bits, unless a user's hook on a product may change them."""
    watched = any(has_hooks(product, (Observer,)) for product in products)
    return path.compact if isinstance(path.compact, Spikes) and path.compact.intact and not watched else None


def _stacked(
    paths: Sequence[Flow], arrange: Callable[[Tensor], Tensor], products: Sequence[Product]
) -> tuple[Tensor, Spikes | None]:
    """The factors as one tensor, since autograd can be told how to pack only one at a time."""
    factors = torch.stack([arrange(path.x) for path in paths])
    first, *others = (_packing(path, products) for path in paths)
    if first is None or any(other is None or other.bounds != first.bounds for other in others):
        return factors, None
    return factors, as_spikes(factors, first.backend, first.bounds, 1)


def _put_masked(flow: Flow, kept: Tensor, packed: Spikes | None, neuron: nn.Module) -> None:
    """Spikes that have passed a mask of zeros and ones can be packed as they were before."""
    flow.x, flow.compact = kept, None
    if packed is not None and packed.bounds[0] <= 0 and isinstance(neuron, Neuron) and declared_range(neuron) == (0, 1):
        flow.compact = as_spikes(kept, packed.backend, packed.bounds, 1)
