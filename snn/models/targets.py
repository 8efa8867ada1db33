"""What a model's outputs stand for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Targets:
    """The default is one class for each sample.

    Attributes:
        each_step: Whether there is a target for each step, and not one for the whole sample.
        mean: In regression, that of each target in training. The layers work on standardised targets.
        std: The same for the standard deviation.
    """

    each_step: bool = False
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @property
    def task(self) -> str:
        """The built-in task that has such targets."""
        return "regression" if self.mean else "per_step" if self.each_step else "classification"
