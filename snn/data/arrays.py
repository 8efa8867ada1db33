"""A dataset from arrays: images, feature vectors, or sequences of either."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
import torch

from snn.data.conversion import as_array, as_labels, encode_labels, item_lengths, lengths_of, pad_inputs, pad_labels
from snn.data.dataset import Dataset, Preprocess, Split
from snn.errors import InputError, check_choice

KEYS = ("x_train", "y_train", "x_test", "y_test")
Layout = Literal["auto", "NF", "NHW", "NCHW", "NHWC", "NTF", "NTCHW", "NTHWC"]
LAYOUT_NAMES = {
    "NF": "feature vectors",
    "NHW": "grey images",
    "NCHW": "images with channels first",
    "NHWC": "images with channels last",
    "NTF": "sequences of feature vectors",
    "NTCHW": "sequences of frames with channels first",
    "NTHWC": "sequences of frames with channels last",
}


def from_arrays(
    x_train: Any,
    y_train: Any,
    x_test: Any,
    y_test: Any,
    *,
    layout: Layout = "auto",
    classes: Sequence[str] | None = None,
    timesteps: int | None = None,
) -> Dataset:
    """Build a dataset for ``snn.fit`` from NumPy arrays, tensors or pandas tables, or from lists of sequences.

    The task decides what ``y`` means. Classes are integers, names or one-hot rows, and a regression's targets are
    ``[N]`` or ``[N, K]``. For a target at each time step, give ``[N, T, ...]``, or a list of ``[T_i, ...]``.

    Args:
        x_train: The training inputs ``[N, ...]``, or a list of sequences ``[T_i, ...]`` of unequal length.
        y_train: Their targets.
        x_test: The test inputs, in the same layout.
        y_test: Their targets.
        layout: The inputs' axes, such as ``"NTF"``: N samples, T time steps, C channels, H height, W width and F
            features. ``"auto"`` infers them, and refuses a shape that can be read in several ways.
        classes: The names of the labels 0, 1, 2 and so on, or of a regression's targets.
        timesteps: If given, sequences of equal length must have this many steps, and others at most this many.

    Example:
        ```python
        x, y = torch.randn(100, 20, 12), torch.arange(100) % 3  # 100 sequences of 20 steps and 12 features
        data = snn.data.from_arrays(x[:80], y[:80], x[80:], y[80:], layout="NTF", classes=["rest", "walk", "run"])
        ```
    """
    check_choice("layout", layout, get_args(Layout))
    found = [item_lengths(x) or _dense_lengths(x, layout) for x in (x_train, x_test)]
    if len({length for lengths in found for length in lengths}) > 1 and (layout == "auto" or "T" in layout):
        return from_sequences(x_train, y_train, x_test, y_test, timesteps=timesteps, classes=classes, layout=layout)
    x = _numbers("x_train", x_train), _numbers("x_test", x_test)
    axes = _choose_axes(x[0], layout, timesteps)
    dataset = _dataset(x, (y_train, y_test), (None, None), axes, classes)
    check_steps(dataset, timesteps)
    note = f"x_train {list(x[0].shape)} is read as {LAYOUT_NAMES[axes]} ({axes})." if layout == "auto" else ""
    return replace(dataset, note=note)


def from_sequences(
    x_train: Any,
    y_train: Any,
    x_test: Any,
    y_test: Any,
    *,
    timesteps: int | None,
    classes: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    spikes: bool | None = None,
    layout: Layout = "auto",
) -> Dataset:
    """``from_arrays`` for lists of sequences of up to ``timesteps`` steps, whether their lengths differ or not.

    ``columns`` names the targets. ``spikes`` are not standardised; by default, inputs of only 0 and 1 are such.
    """
    x, y = [x_train, x_test], [y_train, y_test]
    lengths = [lengths_of("x_train", x_train), lengths_of("x_test", x_test)]
    if not all(lengths):
        raise InputError(f"The {'test' if lengths[0] else 'training'} split has no sequence: add some.")
    longest = list(map(max, lengths))
    if longest[0] != longest[1] and [tuple(getattr(labels, "shape", ()))[1:2] for labels in y] == [
        (n,) for n in longest
    ]:
        # Each split's labels are padded to its own longest sequence.
        y = [
            [row[:n] for row, n in zip(as_labels("y", labels), own, strict=False)]
            for labels, own in zip(y, lengths, strict=True)
        ]
    steps, sizes = max(longest), [item_lengths(labels) for labels in y]
    by_step = sizes == lengths or any(len(set(each or ())) > 1 for each in sizes)
    for index, split in enumerate(("train", "test")):
        x[index] = _numbers(f"x_{split}", pad_inputs(f"x_{split}", x[index], steps))
        if by_step:
            y[index] = pad_labels(f"y_{split}", y[index], lengths[index], steps)
    axes = "NTF" if layout == "auto" and x[0].ndim == 3 else _choose_axes(x[0], layout, timesteps)
    if "T" not in axes:
        raise InputError("The samples differ in their first axis, so they are no images of one size: resize them.")
    dataset = _dataset(x, y, [torch.tensor(each, device="cpu") for each in lengths], axes, classes, spikes)
    check_steps(dataset, timesteps)
    shortest = min(map(min, lengths))
    note = f"The sequences have {shortest:,} to {steps:,} steps of {list(dataset.input_shape)}." * (shortest < steps)
    return replace(dataset, note=note, columns=columns or dataset.columns)


def check_steps(dataset: Dataset, timesteps: int | None) -> None:
    if not dataset.train.sequence or timesteps is None:
        return
    steps, unequal = max(split.inputs.shape[1] for split in (dataset.train, dataset.test)), dataset.train.lengths
    if unequal is not None and steps > timesteps:
        raise InputError(f"The longest sequence has {steps} steps, but timesteps={timesteps}: give timesteps={steps}.")
    if unequal is None and steps != timesteps:
        raise InputError(f"The sequences have {steps} steps, but timesteps={timesteps}: give timesteps={steps}.")


def _dense_lengths(x: Any, layout: str) -> list[int]:
    """The training and the test sequences may each have one length, and not the same."""
    return [x.shape[1]] if "T" in layout and getattr(x, "ndim", 0) == len(layout) else []


def _dataset(
    x: Sequence[np.ndarray],
    y: Sequence[Any],
    lengths: Sequence[torch.Tensor | None],
    axes: str,
    names: Sequence[str] | None,
    spikes: bool | None = None,
) -> Dataset:
    """Each of the first three arguments has the training split's, then the test split's."""
    columns = [str(name) for name in getattr(y[0], "columns", ())] or None
    y = [as_labels(f"y_{split}", labels) for split, labels in zip(("train", "test"), y, strict=True)]
    for split, inputs, labels in zip(("train", "test"), x, y, strict=True):
        if labels.shape[:1] != inputs.shape[:1]:
            count = len(labels) if labels.ndim else 0
            raise InputError(f"x_{split} has {len(inputs):,} samples but y_{split} has {count:,}: put samples first.")
    if x[0].shape[1:] != x[1].shape[1:] or _is_float(x[0]) != _is_float(x[1]):
        raise InputError(
            f"x_train is {x[0].dtype} {list(x[0].shape)} but x_test is {x[1].dtype} {list(x[1].shape)}: "
            "give their samples one shape and one type."
        )
    try:
        *numbers, classes = encode_labels(y[0], y[1], names)
    except InputError:
        if y[0].ndim == 1 and y[0].dtype.kind in "US":
            raise
        # They may suit another task, and classification gives this message. No loss takes -1 for a class.
        numbers, classes = [torch.full((len(labels),), -1, device="cpu") for labels in y], ()

    sequence = "T" in axes
    as_bytes = all(inputs.dtype.kind in "iu" and inputs.min() >= 0 and inputs.max() <= 255 for inputs in x)
    train, test = (Split(_tensor(x[i], axes, as_bytes), numbers[i], sequence, lengths[i], y=y[i]) for i in (0, 1))
    if spikes is None:
        spikes = sequence and all(((sample == 0) | (sample == 1)).all() for sample in x[0])
    pixels = as_bytes and "H" in axes and not sequence
    preprocess = Preprocess.unchanged(train.input_shape) if spikes else Preprocess.fitted(train, pixels=pixels)
    return Dataset(train, test, classes, preprocess, names=names, columns=columns)


def _is_float(x: np.ndarray) -> bool:
    return x.dtype.kind == "f"


def _numbers(name: str, values: Any) -> np.ndarray:
    x = as_array(name, values)
    if x.dtype == object and (odd := [value for value in x.flat if not isinstance(value, Real | np.bool_)]):
        raise InputError(f"{name} holds {odd[0]!r:.60}, which is no number: encode it, fill it in, or drop it.")
    if x.dtype.kind not in "biuf" or x.size == 0 or not 2 <= x.ndim <= 5:
        raise InputError(f"{name} is {x.dtype} {list(x.shape)}: give real numbers in 2 to 5 axes, none of them empty.")
    if _is_float(x) and not max(-float(x.min()), float(x.max())) <= float(np.finfo(np.float32).max):
        raise InputError(f"{name} holds NaN, or a value that is infinite in float32: fill in or drop those samples.")
    return x


def _choose_axes(x: np.ndarray, layout: str, timesteps: int | None) -> str:
    possible = [axes for axes in LAYOUT_NAMES if len(axes) == x.ndim]
    if layout in possible:
        return layout
    if layout == "auto" and len(likely := [axes for axes in possible if _is_likely(x, axes, timesteps)]) == 1:
        return likely[0]
    cause = "which can be read in more than one way" if layout == "auto" else f"which does not fit the layout {layout}"
    choices = ", or ".join(f"data.layout={axes} for {LAYOUT_NAMES[axes]}" for axes in possible)
    raise InputError(
        f"x_train has the shape {list(x.shape)}, {cause}. Give {choices}. In Python, that is from_arrays(layout=...)."
    )


def _is_likely(x: np.ndarray, axes: str, timesteps: int | None) -> bool:
    if "C" in axes:
        return x.shape[axes.index("C")] <= 4
    # Three axes could be either. Only squares of bright bytes, as in Keras's mnist.npz, are plainly pictures.
    picture = axes == "NHW" and x.dtype == np.uint8 and x.shape[1] == x.shape[2] != timesteps and x.max() > 127
    return bool(picture) or axes == "NF"


def _tensor(x: np.ndarray, axes: str, as_bytes: bool) -> torch.Tensor:
    x = x[:, None] if axes == "NHW" else np.moveaxis(x, -1, -3) if axes.endswith("C") else x
    return torch.from_numpy(np.require(x, np.uint8 if as_bytes or x.dtype == bool else np.float32, ["C", "W"]))
