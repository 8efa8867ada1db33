"""Sequences of unequal length: padded to the longest, or kept apart where the padding would dwarf them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from snn.data.dataset import Stream
from snn.errors import InputError

Lengths = Mapping[str, Sequence[int]]
"""For each split, those of its sequences."""

_MOST_PADDING = 8  # times the steps themselves
_ANY_PADDING = 1 << 16  # steps
_ANY_LENGTH, _MOST_UNEQUAL = 500, 10


def is_wasteful(lengths: Lengths) -> bool:
    every = [length for own in lengths.values() for length in own]
    return len(every) * max(every) > max(_ANY_PADDING, _MOST_PADDING * sum(every))


def in_rows(steps: Tensor, split: str, lengths: Lengths) -> Tensor | Stream:
    """``[N, T, ...]`` with zeros at the ends, from all the ``steps`` of a split's sequences one after another."""
    sequences = steps.split(list(lengths[split]))
    shape = (max(map(max, lengths.values())), *steps.shape[1:])

    def read(row: int) -> Tensor:
        sample = steps.new_zeros(shape)
        sample[: len(sequences[row])] = sequences[row]
        return sample

    stream = Stream(read, torch.arange(len(sequences), device="cpu"), shape, steps.dtype, in_memory=True)
    return stream if is_wasteful(lengths) else stream.load()


def padded(labels: Sequence[np.ndarray], steps: int) -> np.ndarray:
    """``[N, steps, K]``, with NaN or an empty string."""
    kind = np.result_type(*{own.dtype for own in labels})
    result = np.full((len(labels), steps, *labels[0].shape[1:]), "" if kind.kind == "U" else np.nan, kind)
    for row, own in zip(result, labels, strict=True):
        row[: len(own)] = own
    return result


def unpadded(rows: np.ndarray, lengths: Iterable[int]) -> list[np.ndarray]:
    return [row[:length] for row, length in zip(rows, lengths, strict=False)]


def as_objects(labels: Sequence[np.ndarray]) -> np.ndarray:
    return np.fromiter(labels, object, len(labels))


def refuse_outlier(lengths: Sequence[int] | np.ndarray, names: Sequence[object], cure: str) -> None:
    """Where ``timesteps`` follows the recordings, one that is far longer than most would set it for all."""
    longest, usual = int(np.argmax(lengths)), int(np.median(lengths))
    if lengths[longest] > max(_ANY_LENGTH, _MOST_UNEQUAL * usual):
        raise InputError(
            f"{names[longest]} has {lengths[longest]:,} frames, over {_MOST_UNEQUAL} times the median of {usual:,}. "
            f"Leave it out, or {cure}, or pad all to it with timesteps={lengths[longest]}."
        )
