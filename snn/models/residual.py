"""Two paths side by side."""

from torch import Tensor, nn

from snn.layers.state import Carry, Stateful, scan


class Residual(Stateful):
    """``branch(x) + shortcut(x)``. An empty ``nn.Sequential`` is the identity."""

    def __init__(self, branch: nn.Sequential, shortcut: nn.Sequential) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        if carry is None or not carry.streaming:
            return self.branch(x) + self.shortcut(x)
        before = (None, None) if carry.state is None else carry.state
        branch, branch_state = scan(self.branch, x, before[0])
        shortcut, shortcut_state = scan(self.shortcut, x, before[1])
        carry.state = (branch_state, shortcut_state)
        return branch + shortcut
