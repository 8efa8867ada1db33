"""Telling samples apart: checksums by which one is known again, copies, and windows that overlap."""

import hashlib
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from snn.data.dataset import Split, Stream, evenly_spaced, materialize

_PIECE = 1 << 14  # bytes
_TELLING = 16  # So many numbers in a row seldom recur by chance.


@dataclass(frozen=True, eq=False)
class Learnt:
    """What a run has seen of its data. It holds checksums, and no sample."""

    trained: Tensor
    """The marks of what it was trained on, and of what its teacher and the runs that it began from were."""
    validated: Tensor
    """The marks of what chose their epochs."""
    data: int
    """A checksum of all its samples, and of what decided its test split."""
    roles: Tensor
    """For each of those samples, its ``Role``."""


def mark(*contents: bytes | np.ndarray) -> int:
    """A checksum that fits int64."""
    digest = hashlib.blake2b(digest_size=8)
    for content in contents:
        digest.update(content if isinstance(content, bytes) else np.ascontiguousarray(content).data)
    return int.from_bytes(digest.digest(), "big", signed=True)


def of_file(path: str | os.PathLike[str]) -> int:
    """Of its size, start, middle and end, since reading a million photos whole would take an epoch."""
    size, pieces = Path(path).stat().st_size, []
    with Path(path).open("rb") as file:
        for start in (0, size // 2, max(0, size - _PIECE)):
            file.seek(start)
            pieces.append(file.read(_PIECE))
    return mark(str(size).encode(), *pieces)


def of_inputs(split: Split) -> np.ndarray:
    """``[N, 1]``, without the padding. Bytes have the same marks as floats, also after torchvision's ``ToTensor``."""
    inputs, lengths = split.inputs, [None] * len(split) if split.lengths is None else split.lengths.tolist()
    x = (inputs.read(row).numpy() for row in inputs.ids.tolist()) if isinstance(inputs, Stream) else inputs.numpy()
    scale = None
    if inputs.dtype.is_floating_point:
        probes = materialize(inputs[evenly_spaced(len(split), 16)]).numpy()
        scale = next((scale for scale in (1, 255) if _holds_bytes(probes * scale)), None)
    samples = (sample[:length] for sample, length in zip(x, lengths, strict=True))
    return np.array([[mark(each if scale is None else _as_bytes(each, scale))] for each in samples], np.int64)


def _holds_bytes(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and 0.5 < values.max() < 255.5 and (np.abs(values - values.round()) < 1e-4).all())


def _as_bytes(sample: np.ndarray, scale: int) -> np.ndarray:
    return (sample * scale).round().astype(np.uint8) if _holds_bytes(sample * scale) else sample


def of_rows(rows: np.ndarray) -> np.ndarray:
    """For each row of a series ``[rows, F]``, a mark of it and the next few, which holds however the series is cut.

    A stretch that recurs, as in a pause, tells nothing, and gets 0.
    """
    count = -(-_TELLING // rows.shape[1])
    stretches = sliding_window_view(np.pad(rows, ((0, count - 1), (0, 0))), count, axis=0)
    marks = np.array([mark(stretch) for stretch in stretches], np.int64)
    return without_common(marks, 2)


def without_common(marks: np.ndarray, most: float) -> np.ndarray:
    """With 0, which matches nothing, for those that occur over ``most`` times."""
    values, counts = np.unique(marks, return_counts=True)
    return np.where(np.isin(marks, values[counts > most]), 0, marks)


def among(marks: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which samples have one of the ``known`` marks."""
    return np.any(np.isin(marks, known[known != 0]), axis=1)


def overlap(split: Split) -> int:
    """If the samples are windows that slide along a signal, with how many on each side one shares values. Else 0."""
    inputs = split.inputs
    if isinstance(inputs, Stream) or len(split) < 2 or split.lengths is not None:
        return 0
    firsts = evenly_spaced(len(split) - 1, 16).tolist()
    # Time is the first axis of a sequence, and may be the last of anything else.
    views = [inputs] if inputs.dim() == 2 else [inputs, inputs.movedim(-1, 1)]
    for view in views:
        shifts = Counter(_shift(view[first], view[first + 1]) for first in firsts)
        if (found := max(shifts, key=lambda shift: shifts[shift] * (shift > 0))) and 2 * shifts[found] > len(firsts):
            return (view.shape[1] - 1) // found
    return 0


def _shift(first: Tensor, second: Tensor) -> int:
    """The fewest steps by which ``second`` goes on from ``first``, where what they share is not all one value."""
    ends = (second == first[-1]).reshape(len(second), -1).all(1)[:-1].nonzero().flatten()
    for shared in (ends + 1).flip(0)[:64].tolist():
        if torch.equal(first[-shared:], second[:shared]) and len(second[:shared].unique()) > 1:
            return len(first) - shared
    return 0
