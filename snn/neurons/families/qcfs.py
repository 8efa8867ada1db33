"""The activation of networks that are trained to be converted."""

from torch import Tensor, nn

from snn.activations import QCFS_LEVELS, QCFS_THRESHOLD, clip_floor_shift
from snn.errors import check_count
from snn.neurons.step import StepNeuron
from snn.ops.backend import Backend
from snn.ops.reference import Variables
from snn.registry import register


@register("neuron", "qcfs")
class FusedQCFS(StepNeuron):
    """``snn.activations.QCFS`` on ``[T, B, C, ...]``, in one kernel with its norm. It does not spike."""

    def __init__(
        self,
        threshold: float = QCFS_THRESHOLD,
        *,
        levels: int = QCFS_LEVELS,
        learn_threshold: bool = True,
        channels: int | None = None,
        norm: nn.Module | None = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(threshold, 0.0, learn_threshold=learn_threshold, channels=channels, norm=norm, backend=backend)
        check_count("levels", levels)
        self.levels = levels
        self.register_buffer("leak", self.leak, persistent=False)  # It has no membrane.

    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        return clip_floor_shift(x, threshold, self.levels), x, state

    def extra_repr(self) -> str:
        return f"levels={self.levels}, backend={self.backend}"
