"""NumPy's .npz format, read without pickles and within a limit on its unpacked size."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from snn.data.arrays import KEYS, Layout, from_arrays, from_sequences
from snn.data.dataset import Dataset
from snn.data.readers import found_by_path
from snn.errors import InputError, check_positive
from snn.registry import register

SAVE_COMMAND = "numpy.savez(FILE, x_train=..., y_train=..., x_test=..., y_test=...)"
LENGTHS = ("lengths_train", "lengths_test")


@register("data", "arrays")
@found_by_path
def load_arrays(root: Path, timesteps: int, layout: Layout = "auto", max_gib: float = 16.0) -> Dataset:
    check_positive("data.max_gib", max_gib)
    if not root.is_file():
        raise InputError(f"data.root={root} is not a file: give data.root=FILE.npz, written with {SAVE_COMMAND}.")
    try:
        with root.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
            _check_contents(arrays, max_gib)
            if not set(LENGTHS) & set(arrays.files):
                return from_arrays(*(_read(arrays, key) for key in KEYS), layout=layout, timesteps=timesteps)
            return from_sequences(*_cut(arrays, "train"), *_cut(arrays, "test"), layout=layout, timesteps=timesteps)
    except InputError as error:
        raise InputError(f"In {root}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(
            f"{root} is cut short, or is no .npz file ({error}): write it again with {SAVE_COMMAND}."
        ) from None


def _check_contents(arrays: NpzFile, max_gib: float) -> None:
    if missing := [key for key in KEYS if key not in arrays.files]:
        raise InputError(
            f"it lacks {', '.join(missing)}, and has {', '.join(arrays.files) or 'nothing'}. "
            f"Write it with {SAVE_COMMAND}."
        )
    assert arrays.zip is not None
    sizes = {member.filename.removesuffix(".npy"): member.file_size for member in arrays.zip.infolist()}
    if (gib := sum(sizes.get(key, 0) for key in (*KEYS, *LENGTHS)) / 2**30) > max_gib:
        raise InputError(
            f"the arrays unpack to {gib:.3g} GiB, over data.max_gib={max_gib:g}. Raise that if the memory is there."
        )


def _cut(arrays: NpzFile, split: str) -> tuple[list[np.ndarray], Any]:
    """The sequences without their padding, and so too a ``y`` that has a row for each step."""
    if f"lengths_{split}" not in arrays.files:
        raise InputError(f"it has the lengths of one split, and lacks lengths_{split}: give both.")
    x, y, lengths = (_read(arrays, f"{name}_{split}") for name in ("x", "y", "lengths"))
    whole = lengths.dtype.kind in "iu" and x.ndim > 1 and lengths.shape == x.shape[:1] == y.shape[:1]
    if not whole or ((lengths < 1) | (lengths > x.shape[1])).any():
        raise InputError(
            f"lengths_{split} does not fit x_{split}, {list(x.shape)}, and y_{split}, {list(y.shape)}: "
            "give x as [N, T, ...], and for each sequence a whole number from 1 to T."
        )
    inputs = [sequence[:length] for sequence, length in zip(x, lengths, strict=True)]
    by_step = y.shape[:2] == x.shape[:2]
    return inputs, [labels[:length] for labels, length in zip(y, lengths, strict=True)] if by_step else y


def _read(arrays: NpzFile, key: str) -> np.ndarray:
    try:
        return arrays[key]
    except (ValueError, OverflowError, MemoryError) as error:
        raise InputError(
            f"{key} is damaged, too large, or holds pickled Python objects, which could run code ({error}). "
            "Save numbers or strings (names.astype(str)), and pad sequences to one length, with their own in "
            "lengths_train and lengths_test."
        ) from None
