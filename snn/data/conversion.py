"""From what a user holds to arrays: inputs, padded sequences, labels and their class numbers.

What NumPy would drop, or fail on, is refused for what it is.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from snn.errors import InputError


def as_array(name: str, values: Any) -> np.ndarray:
    """Arrays, tensors, lists, and whatever has ``__array__``, as pandas's tables do."""
    refuse_packed(name, values)
    if np.ma.is_masked(values):
        raise InputError(f"{name} has masked values: fill them in with its filled(), or drop those samples.")
    if hasattr(values, "toarray") or (isinstance(values, torch.Tensor) and values.layout != torch.strided):
        raise InputError(f"{name} is sparse or nested: give it as a dense array of one shape.")
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} has samples of several shapes: pad or cut them to one.") from None
    if array.dtype.kind == "c":
        raise InputError(f"{name} is complex: give its magnitude, or its real and imaginary parts as two channels.")
    # A table whose columns differ in type gives objects, and so do h5py's strings.
    if array.dtype == object and any(all(isinstance(v, kind) for v in array.flat) for kind in (Real | np.bool_, bytes)):
        return np.array(array.tolist())
    return array


def refuse_packed(name: str, values: Any) -> None:
    if isinstance(values, PackedSequence):
        raise InputError(f"{name} is a PackedSequence: give pad_packed_sequence(..., batch_first=True)[0].")


def item_lengths(values: Any) -> list[int] | None:
    """The items' lengths, if ``values`` is a list of sequences and no array of one shape."""
    objects = getattr(getattr(values, "dtype", None), "kind", None) == "O" and values.ndim == 1
    listed = objects or isinstance(values, list | tuple)
    if not listed or hasattr(values, "batch_sizes") or len(values) == 0:  # A PackedSequence is a tuple.
        return None
    nested = all(isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0 for item in values)
    return [len(item) for item in values] if nested else None


def lengths_of(name: str, sequences: Any) -> list[int]:
    try:
        return [len(item) for item in sequences] if len(sequences) else []  # A generator would be used up.
    except TypeError:
        raise InputError(f"{name} is no list of sequences: give each sample as [steps, features].") from None


def pad_inputs(name: str, sequences: Any, steps: int) -> np.ndarray:
    """``[N, steps, ...]``, with zeros. A sequence of plain numbers has one feature."""
    arrays = _alike(name, [as_array(f"{name}[{index}]", item) for index, item in enumerate(sequences)])
    return _padded(arrays, steps, 0)


def pad_labels(name: str, labels: Any, lengths: Sequence[int], steps: int) -> np.ndarray:
    """``[N, steps, K]``, with NaN or an empty string."""
    arrays = [as_labels(f"{name}[{index}]", item, whole=False) for index, item in enumerate(labels)]
    if len(arrays) != len(lengths):
        raise InputError(f"There are {len(lengths):,} sequences, but {name} has {len(arrays):,}: give one for each.")
    for index, (array, length) in enumerate(zip(arrays, lengths, strict=True)):
        if len(array) != length:
            raise InputError(
                f"{name}[{index}] has {len(array):,} values, but its sequence has {length:,} steps: "
                "give one for each step, or the same number for every sequence."
            )
    named = {array.dtype.kind in "US" for array in arrays if not is_missing(array).all()}
    if len(named) > 1:
        raise InputError(f"{name} holds names in some sequences and numbers in others: give one kind.")
    kind, fill = (str, "") if True in named else (float, np.nan)
    arrays = [np.full(array.shape, fill) if is_missing(array).all() else array.astype(kind) for array in arrays]
    return _padded(_alike(name, arrays), steps, fill)


def as_labels(name: str, values: Any, *, whole: bool = True) -> np.ndarray:
    """Numbers or strings. ``None``, pandas's NA, and a NaN among strings become that kind's mark for none.

    Only a step may have none: ``values`` are those of a ``whole`` split, or else of one sequence.
    """
    labels = as_array(name, values)
    if labels.dtype.kind == "U" and isinstance(values, list | tuple):  # NumPy has spelt each NaN out.
        return np.where(_gaps(name, np.array(values, object), whole), "", labels)
    if labels.dtype != object:
        return labels
    gaps = _gaps(name, labels, whole)
    if len(named := {isinstance(label, str) for label in labels[~gaps]}) > 1:
        raise InputError(f"{name} holds both names and numbers: give one kind.")
    return np.array(np.where(gaps, "" if True in named else np.nan, labels).tolist())


def _gaps(name: str, labels: np.ndarray, whole: bool) -> np.ndarray:
    gaps = [label is None or type(label).__name__ == "NAType" or label != label for label in labels.flat]
    if whole and labels.ndim == 1 and any(gaps):
        raise InputError(f"{name}[{gaps.index(True)}] has no label: give it one, or drop that sample.")
    return np.array(gaps, bool).reshape(labels.shape)


def is_missing(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind in "US":
        return np.char.str_len(labels) == 0
    return np.isnan(labels) if labels.dtype.kind == "f" else np.zeros(labels.shape, bool)


def _alike(name: str, arrays: list[np.ndarray]) -> list[np.ndarray]:
    arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    for index, array in enumerate(arrays):
        if len(array) == 0:
            raise InputError(f"{name}[{index}] has no steps: drop it.")
        if array.shape[1:] != arrays[0].shape[1:]:
            raise InputError(
                f"{name} has samples of several shapes, such as {list(arrays[0].shape)} and {list(array.shape)}. "
                "Sequences may differ in their first axis, the steps, alone: give each as [steps, features]."
            )
    return arrays


def _padded(arrays: list[np.ndarray], steps: int, fill: Any) -> np.ndarray:
    padded = np.full((len(arrays), steps, *arrays[0].shape[1:]), fill, np.result_type(*{a.dtype for a in arrays}))
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return padded


def encode_labels(train: Any, test: Any, names: Sequence[str] | None = None) -> tuple[Tensor, Tensor, tuple[str, ...]]:
    """Both splits' class numbers, and the classes: ``names``, or else the distinct training labels in order."""
    train, test = _flat(train, "training"), _flat(test, "test")
    known = np.unique(train).tolist()
    if train.dtype.kind == "S":  # Checkpoints rely on this order.
        known.sort(key=lambda label: label.decode("utf-8", "replace"))
    train, test, known = _text(train), _text(test), _text(np.array(known)).tolist()
    if names is not None:
        known = list(names) if train.dtype.kind == "U" else list(range(len(names)))
    numbers = {label: number for number, label in enumerate(known)}
    for split, labels in (("training", train), ("test", test)):
        if unknown := [label for label in np.unique(labels).tolist() if label not in numbers]:
            lacking = "the training split lacks" if names is None else f"is not among the {len(names)} named classes"
            raise InputError(f"The {split} split has the class {unknown[0]!r}, which {lacking}: add it, or remove it.")
    if len(known) < 2:
        raise InputError(f"The training split has only the class {known[0]!r}: give samples of two classes or more.")
    first, second = (
        torch.tensor([numbers[label] for label in labels.tolist()], dtype=torch.int64, device="cpu")
        for labels in (train, test)
    )
    return first, second, tuple(map(class_name, known if names is None else names))


def class_name(label: object) -> str:
    """Text that can be printed. A byte that is not UTF-8, in a label or a folder's name, becomes ``\\xe9``."""
    raw = label if isinstance(label, bytes) else str(label).encode("utf-8", "surrogateescape")
    return raw.decode("utf-8", "backslashreplace")


def _text(labels: np.ndarray) -> np.ndarray:
    return np.char.decode(labels, "utf-8", "surrogateescape") if labels.dtype.kind == "S" else labels


def _flat(values: Any, split: str) -> np.ndarray:
    labels = as_array(f"The {split} split's column of labels", values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "biuf" and np.isin(labels, (0, 1)).all():
        labels = labels.argmax(1) if (labels.sum(1) == 1).all() else labels
    if labels.ndim == 1 and labels.dtype.kind == "S":
        return labels
    if labels.ndim == 1 and labels.dtype.kind in "UO" and all(isinstance(label, str) for label in labels):
        return labels.astype(str)
    if labels.ndim == 1 and labels.dtype.kind in "biuf" and np.isfinite(labels).all() and not (labels % 1).any():
        return labels.astype(np.int64)
    raise InputError(
        f"The {split} labels ({labels.dtype}, of shape {list(labels.shape)}) are not classes: "
        "give each sample a whole number, a name or a one-hot row. For real numbers, give task=regression."
    )
