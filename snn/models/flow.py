"""A tensor on its way through a container, with what the container knows of it."""

from dataclasses import dataclass

from torch import Tensor

from snn.ops.compact import Compact


@dataclass
class Flow:
    """Each layer replaces ``x`` in place, so that no frame of a nested container keeps an old activation alive."""

    x: Tensor
    any_layout: bool = False
    """Whether all layers take any strides, as the shipped models' do. Otherwise a user's may count on ``.view()``."""
    steps: int = 0
    """If not 0, the input is static: ``x`` is one step, and stands for this many."""
    compact: Compact | None = None
    """How backward can keep ``x`` in less space."""
    rearranged: bool = False
    """Whether a fusion has left ``x`` with other strides than the contiguous ones that a user's layer is owed."""
    pooled: bool = False
    """Whether the neuron's kernel has already done the work of the pool that comes next."""

    def put(self, x: Tensor) -> None:
        """Take a layer's output. If that is a view of its input, it can be kept in the same way."""
        self.x = x
        if self.compact is not None and not self.compact.holds(x):
            self.compact = None

    def expand(self) -> Tensor:
        """The whole sequence: that of a static input takes no memory."""
        if self.steps:
            # Backward sums the steps into a contiguous tensor, so expand in the order of the memory.
            axis = 2 if self.x.dim() == 5 and self.x.stride(2) == 1 else -1
            x = self.x.movedim(axis, -1)
            self.x, self.steps = x.expand(self.steps, *x.shape[1:]).movedim(-1, axis), 0
        return self.x

    def release(self) -> Tensor:
        """The whole sequence, for code that may do anything with it."""
        if self.compact is not None:
            self.compact.revoke()  # also for the other path of a residual block
        x = self.expand()
        self.x, self.compact, self.rearranged = x.contiguous() if self.rearranged else x, None, False
        return self.x

    def fork(self) -> "Flow":
        return Flow(self.x, self.any_layout, self.steps, self.compact, self.rearranged)
