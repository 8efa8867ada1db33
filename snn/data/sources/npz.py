"""NumPy's .npz format, read without pickles and within a limit on its unpacked size."""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np

from snn.data.arrays import KEYS, Layout, from_arrays
from snn.data.dataset import Dataset
from snn.data.readers import found_by_path
from snn.errors import InputError, check_positive
from snn.registry import register

HOW = "numpy.savez(FILE, x_train=..., y_train=..., x_test=..., y_test=...)"


@register("data", "arrays")
@found_by_path
def load_arrays(root: Path, timesteps: int, layout: Layout = "auto", max_gib: float = 16.0) -> Dataset:
    check_positive("data.max_gib", max_gib)
    if not root.is_file():
        raise InputError(f"data.root={root} is not a file: give data.root=FILE.npz, written with {HOW}.")
    try:
        with zipfile.ZipFile(root) as archive:
            members = _members(archive, max_gib)
            arrays = [_read(archive, member) for member in members]
        return from_arrays(*arrays, layout=layout, timesteps=timesteps)
    except InputError as error:
        raise InputError(f"In {root}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"{root} is cut short, or is no .npz file ({error}): write it again with {HOW}.") from None


def _members(archive: zipfile.ZipFile, max_gib: float) -> list[zipfile.ZipInfo]:
    found = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    if missing := [key for key in KEYS if key not in found]:
        raise InputError(
            f"it lacks {', '.join(missing)}, and has {', '.join(found) or 'nothing'}. Write it with {HOW}."
        )
    if (gib := sum(found[key].file_size for key in KEYS) / 2**30) > max_gib:
        raise InputError(
            f"the arrays unpack to {gib:.3g} GiB, over data.max_gib={max_gib:g}. Raise that if the memory is there."
        )
    return [found[key] for key in KEYS]


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    npy = np.lib.format
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(
                f"{member.filename} holds pickled Python objects, which could run code, so it was not loaded. "
                "Save numbers or strings (names.astype(str)), and pad sequences to one length."
            )
        if math.prod(shape) * max(1, dtype.itemsize) > member.file_size:  # NumPy would first allocate it all.
            raise EOFError(f"{member.filename} is too small for its shape {list(shape)}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
