"""Max pooling of rates."""

import torch
from torch import Tensor, nn

from snn.layers.checks import check_sequence, check_state
from snn.layers.state import State, Stateful
from snn.surrogate import working_dtype


class RateMaxPool(Stateful):
    """A max pool whose mean over the steps is the largest of its inputs' means.

    ```
    n[t] = x[1] + ... + x[t]
    y[t] = pool(n[t]) - pool(n[t - 1])
    ```

    So it fires when the highest count in its window rises, and spikes of 0 and 1 stay so. Pooling each step by itself
    would fire when any input does, at up to the sum of their rates.
    """

    def __init__(self, pool: nn.Module) -> None:
        super().__init__()
        self.pool = pool

    def scan(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        check_sequence(self, x)
        counts = torch.zeros_like(x[0], dtype=working_dtype(x)) if state is None else state
        check_state(counts, x)
        highest = [self.pool(counts)]
        for step in x:
            counts = counts + step
            highest.append(self.pool(counts))
        stacked = torch.stack(highest)
        return (stacked[1:] - stacked[:-1]).to(x.dtype), counts
