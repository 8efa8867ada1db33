"""A dataset from arrays: images, feature vectors, or sequences of either."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
import torch

from snn.data.conversion import as_array
from snn.data.dataset import Dataset, Preprocess, Split
from snn.data.labels import encode_labels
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
    """A dataset from arrays, tensors or pandas's tables. Labels are whole numbers, names or one-hot rows.

    ``layout`` names the axes: N samples, T steps, C channels, H height, W width and F features. ``classes`` names the
    labels 0, 1, 2 and so on. Sequences of another length than ``timesteps`` are refused.
    """
    check_choice("layout", layout, get_args(Layout))
    x_train, x_test = _numbers("x_train", x_train), _numbers("x_test", x_test)
    train_labels, test_labels, classes = encode_labels(y_train, y_test, classes)
    for split, x, labels in (("train", x_train, train_labels), ("test", x_test, test_labels)):
        if len(x) != len(labels):
            raise InputError(f"x_{split} has {len(x):,} samples but y_{split} has {len(labels):,}: put samples first.")
    if x_train.shape[1:] != x_test.shape[1:] or _is_float(x_train) != _is_float(x_test):
        raise InputError(
            f"x_train is {x_train.dtype} {list(x_train.shape)} but x_test is {x_test.dtype} {list(x_test.shape)}: "
            "give their samples one shape and one type."
        )

    axes = _choose_axes(x_train, layout, timesteps)
    sequence = "T" in axes
    if sequence:
        check_steps(x_train.shape[1], timesteps)
    as_bytes = all(x.dtype.kind in "iu" and x.min() >= 0 and x.max() <= 255 for x in (x_train, x_test))
    pixels = as_bytes and "H" in axes and not sequence
    train = Split(_tensor(x_train, axes, as_bytes), train_labels, sequence)
    test = Split(_tensor(x_test, axes, as_bytes), test_labels, sequence)
    spikes = sequence and all(((sample == 0) | (sample == 1)).all() for sample in x_train)
    preprocess = Preprocess.unchanged(train.input_shape) if spikes else Preprocess.fitted(train, pixels=pixels)
    note = f"x_train {list(x_train.shape)} is read as {LAYOUT_NAMES[axes]} ({axes})." if layout == "auto" else ""
    return Dataset(train, test, classes, preprocess, note)


def check_steps(steps: int, timesteps: int | None) -> None:
    if timesteps not in (None, steps):
        raise InputError(f"The sequences have {steps} steps, but timesteps={timesteps}: give timesteps={steps}.")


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
