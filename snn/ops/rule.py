"""What a LIF neuron does at a spike: all of its settings that are not tensors, and the kernels' own."""

from typing import Literal, NamedTuple

from snn.ops.codegen.lowering import Derivative

Reset = Literal["soft", "hard", "none"]


class Rule(NamedTuple):
    reset: Reset
    detach_reset: bool
    relative: bool
    derivative: Derivative


class Fusion(NamedTuple):
    """What a kernel may do besides, where a container knows that nobody looks at the tensors in between."""

    pool: bool = False
    """Give the mean of each 2 x 2 window of spikes. The height and the width are even."""
    static: bool = False
    """The input is one step, expanded. Give every step the mean of their gradients, as their sum is all that counts."""

    @property
    def window(self) -> int:
        """The number of spikes behind each value of the output."""
        return 4 if self.pool else 1
