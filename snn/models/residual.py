"""Two paths side by side."""

from torch import nn

from snn.layers.state import Carry, join, split
from snn.models.container import Container, run
from snn.models.flow import Flow


class Residual(Container):
    """``branch(x) + shortcut(x)``. An empty ``Sequential`` is the identity."""

    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def _run(self, flow: Flow, carry: Carry | None, following: nn.Module | None) -> None:
        parts, other = split(carry, 2), flow.fork()
        run(self.branch, flow, parts[0])
        run(self.shortcut, other, parts[1])
        join(carry, parts)
        flow.put(flow.expand() + other.expand())
        flow.rearranged = flow.rearranged or other.rearranged
