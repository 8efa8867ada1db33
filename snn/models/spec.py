"""What a model is: written down when it is built, trained or loaded, and read by everything else."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Targets:
    """The default is one class for each sample.

    Attributes:
        each_step: Whether there is a target for each step, and not one for the whole sample.
        mean: In regression, that of each target in training. The layers work on standardised targets.
        std: The same for the standard deviation.
        size: The height and the width, where each output is a map, as for a mask or an image.
        shape: The axes into which a regression's outputs are folded, such as horizons and variables.
        span: The least and the greatest value of a regression's maps in training, which a picture of one spans.
        kind: The task, where the other fields do not tell it.
        own_read_out: Whether a user's task makes the predictions from the steps in its own way.
    """

    each_step: bool = False
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    size: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    span: tuple[float, ...] = ()
    kind: Literal["", "multilabel", "segmentation", "own"] = ""
    own_read_out: bool = False

    @property
    def task(self) -> str:
        """The built-in task that has such targets, or ``own``."""
        return self.kind or ("regression" if self.mean else "per_step" if self.each_step else "classification")


@dataclass(frozen=True)
class Spec:
    """All that a checkpoint says of a model, but for its weights. A ``Network`` has one as ``spec``.

    Attributes:
        input_shape: The shape of one sample at one time step.
        outputs: The number of outputs, where that is known.
        config: The parts and their arguments. A trained or loaded model has the whole config of its run.
        layers: For a saved network of plain layers that no config describes, their classes and arguments.
        classes: The names of the outputs.
        preprocess: The function from stored samples to inputs, with the names of a table's columns.
        targets: What the outputs stand for.
        sequence: Whether the model was trained on sequences, or ``None`` where that is not known.
        padded: Whether those sequences were of unequal length.
        unknown: Which of ``classes``, ``preprocess`` and ``timesteps`` are placeholders, since nobody has told them.
        setup: What it was trained on: the device, the precision, and the checksums of the code and the data.
        learnt: Checksums of the samples that it was trained and validated on, which no later score counts as held out.
        objects: By group, your classes and functions that the config names. They are never saved.
        read_out: Your task's, where the targets have their ``own_read_out``. It is not saved either.
    """

    input_shape: tuple[int, ...]
    outputs: int | None = None
    config: dict[str, Any] = field(default_factory=dict)
    layers: dict[str, Any] | None = field(default=None, repr=False)
    classes: tuple[str, ...] | None = None
    preprocess: Any = None
    targets: Targets = Targets()
    sequence: bool | None = None
    padded: bool = False
    unknown: tuple[str, ...] = ()
    setup: dict[str, Any] = field(default_factory=dict, repr=False)
    learnt: Any = field(default=None, repr=False, compare=False)
    objects: Mapping[str, Callable[..., Any]] = field(default_factory=dict, repr=False, compare=False)
    read_out: Callable[..., Any] | None = field(default=None, repr=False, compare=False)

    @property
    def takes_sequences(self) -> bool | None:
        """Also for a model that no run has trained, as far as its targets and its preprocessing tell."""
        if self.sequence is not None:
            return self.sequence
        if self.targets.each_step or self.padded:
            return True
        return False if getattr(self.preprocess, "pixels", False) else None

    def replace(self, **facts: Any) -> "Spec":
        """With these ``facts``, which are then no placeholders."""
        known: dict[str, Any] = {"unknown": tuple(name for name in self.unknown if name not in facts)}
        return dataclasses.replace(self, **known | facts)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"objects": {}, "read_out": None}  # A lambda cannot be pickled.

    def __deepcopy__(self, memo: object) -> "Spec":
        return self
