"""Telling samples apart: checksums by which one is known again, copies, and windows that overlap."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from snn.data.dataset import Split, Stream, evenly_spaced, materialize

_PIECE = 1 << 14  # bytes
_TELLING = 24  # So many changes in a row seldom recur by chance, even if each is from 0 to 1 or back.
_PAUSE = 1024  # rows
_HEAD = 256  # numbers, by which a window is looked up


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
    scaled = False
    if inputs.dtype.is_floating_point and len(split):
        probes = materialize(inputs[evenly_spaced(len(split), 16)]).numpy()
        scaled = _holds_bytes(probes * 255) and not _holds_bytes(probes)
    samples = (sample[:length] for sample, length in zip(x, lengths, strict=True))
    with np.errstate(invalid="ignore"):
        return np.array([mark(_as_bytes(sample, scaled)) for sample in samples], np.int64)[:, None]


def _holds_bytes(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and 0.5 < values.max() < 255.5 and (np.abs(values - values.round()) < 1e-4).all())


def _as_bytes(sample: np.ndarray, scaled: bool) -> np.ndarray:
    if scaled and _holds_bytes(sample * 255):
        return (sample * 255).round().astype(np.uint8)
    whole = sample.astype(np.uint8, copy=False)
    return whole if whole is sample or (whole == sample).all() else sample


def of_rows(rows: np.ndarray) -> np.ndarray:
    """For each row of a series ``[rows, F]``, a mark of it and the next few, which holds however the series is cut.

    A pause, or a stretch that keeps recurring, tells nothing, and gets 0.
    """
    changes = np.concatenate([[0], (rows[1:] != rows[:-1]).sum(1).cumsum()])
    ends = (changes.searchsorted(changes + _TELLING) + 1).tolist()
    marks = [mark(rows[first:end]) if end - first < _PAUSE else 0 for first, end in enumerate(ends)]
    return without_common(np.array(marks, np.int64), 2)


def without_common(marks: np.ndarray, most: float) -> np.ndarray:
    """With 0, which matches nothing, for those that occur over ``most`` times."""
    values, counts = np.unique(marks, return_counts=True)
    return np.where(np.isin(marks, values[counts > most]), 0, marks)


def among(marks: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which samples have one of the ``known`` marks."""
    return np.any(np.isin(marks, known[known != 0]), axis=1)


def overlap(split: Split) -> int:
    """If the samples are windows that slide along a signal, with how many on each side one shares values. Else 0."""
    if isinstance(split.inputs, Stream) or len(split) < 2:
        return 0
    firsts = evenly_spaced(len(split) - 1, 16).tolist()
    for view in _timed(split.inputs):
        shifts = Counter(_shift(view[first], view[first + 1]) for first in firsts)
        if (found := max(shifts, key=lambda shift: shifts[shift] * (shift > 0))) and 2 * shifts[found] > len(firsts):
            return (view.shape[1] - 1) // found
    return 0


def lined_up(splits: Sequence[Split]) -> tuple[np.ndarray, int] | None:
    """Where along their signal windows begin that may have been shuffled or thinned out, and how long they are."""
    inputs = [split.inputs for split in splits if isinstance(split.inputs, Tensor)]
    if len(inputs) < len(splits) or len({x.shape[1:] for x in inputs}) > 1:
        return None
    for views in list(zip(*map(_timed, inputs), strict=True))[: min(2, inputs[0].dim() - 1)]:
        windows = [window for view in views for window in view.numpy()]
        if not (followers := _followers(windows)):
            continue
        steps, position, starts = len(windows[0]), 0, dict[int, int]()
        followed = {follower for follower, _ in followers}
        for index in sorted(range(len(windows)), key=followed.__contains__):
            while index >= 0 and index not in starts:
                starts[index] = position
                index, shift = followers[index]
                position += steps if index in starts else shift
        return np.array([starts[index] for index in range(len(windows))]), steps
    return None


def _timed(x: Tensor) -> list[Tensor]:
    """As ``[N, T, ...]``. Time may be a sample's first axis or its last, and a flat one may join its channels."""
    if x.dim() > 2:
        return [x, x.movedim(-1, 1)]
    counts = [count for count in range(2, min(_HEAD, x.shape[1] // 4) + 1) if x.shape[1] % count == 0]
    return [x, *(x.unflatten(1, (count, -1)).movedim(-1, 1) for count in counts)]


def _followers(windows: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """For each, the first that goes on from it, or -1, and by how many steps. Empty unless most have one."""
    steps = len(windows[0])
    head = min(steps // 2, -(-_HEAD * steps // windows[0].size))
    by_head = {hash(window[:head].tobytes()): index for index, window in enumerate(windows)}
    # Among few samples, or where many begin alike, one may go on from another by chance.
    if len(by_head) < max(32, 0.9 * len(windows)):
        return []

    def follower(window: np.ndarray, stride: int) -> tuple[int, int]:
        for shift in range(stride, steps - head + 1, stride):
            index = by_head.get(hash(window[shift : shift + head].tobytes()), -1)
            if index >= 0 and np.array_equal(window[shift:], windows[index][:-shift]) and window[shift:].std() > 0:
                return index, shift
        return -1, steps

    probes = [follower(windows[index], 1) for index in evenly_spaced(len(windows), 16).tolist()]
    shifts = [shift for index, shift in probes if index >= 0]
    return [follower(window, math.gcd(*shifts)) for window in windows] if 2 * len(shifts) > len(probes) else []


def _shift(first: Tensor, second: Tensor) -> int:
    """The fewest steps by which ``second`` goes on from ``first``, where what they share is not all one value."""
    ends = (second == first[-1]).reshape(len(second), -1).all(1)[:-1].nonzero().flatten()
    for shared in (ends + 1).flip(0)[:64].tolist():
        if torch.equal(first[-shared:], second[:shared]) and len(second[:shared].unique()) > 1:
            return len(first) - shared
    return 0
