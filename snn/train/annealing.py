"""What changes in a model from epoch to epoch, by a schedule and not by a gradient."""

from dataclasses import dataclass

from torch import Tensor, nn

from snn.config.schema import Config
from snn.layers.delays import narrow_delays
from snn.neurons.base import neuron_layers
from snn.surrogate import Surrogate


@dataclass(frozen=True)
class Sharpened(Surrogate):
    """``factor`` times as narrow and as high as ``base``, and so with the same area."""

    base: Surrogate
    factor: float

    def derivative(self, x: Tensor) -> Tensor:
        return self.factor * self.base.derivative(self.factor * x)


def anneal(model: nn.Module, config: Config, epoch: int) -> None:
    """Before ``epoch``, counted from 0."""
    narrow_delays(model, epoch, config.trainer.epochs)
    if ends := config.surrogate.shared["sharpness"]:
        _sharpen(model, ends, epoch, config.trainer.epochs)


def _sharpen(model: nn.Module, ends: tuple[float, float], epoch: int, epochs: int) -> None:
    """So that late gradients lie closer to the spike's own. Geometrically, as in IR-Net (Qin et al., 2020)."""
    start, end = ends
    factor = start * (end / start) ** (epoch / max(1, epochs - 1))
    for layer in neuron_layers(model).values():
        if isinstance(surrogate := getattr(layer, "surrogate", None), Surrogate):
            base = surrogate.base if isinstance(surrogate, Sharpened) else surrogate
            setattr(layer, "surrogate", Sharpened(base, factor))  # noqa: B010
