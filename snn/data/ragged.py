"""Lists of sequences, and of their labels, padded to one array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from snn.data.conversion import as_array
from snn.errors import InputError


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
