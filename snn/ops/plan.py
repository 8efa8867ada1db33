"""How one call of a layer will run: on which back end, with which program, and with which fusions."""

from typing import NamedTuple

from snn.ops.codegen.tracing import Traced


class Plan(NamedTuple):
    backend: str = "reference"
    traced: Traced = Traced()
    pool: bool = False
    """Give the mean of each 2 x 2 window of spikes. The height and the width are even."""
    static: bool = False
    """The input is one step, expanded. Give every step the mean of their gradients, as their sum is all that counts."""

    @property
    def window(self) -> int:
        """The number of spikes behind each value of the output."""
        return 4 if self.pool else 1
