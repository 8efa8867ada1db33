"""Attention's arithmetic between activations. Each step is a module, so that the cost analysis can see it."""

from torch import Tensor, nn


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
