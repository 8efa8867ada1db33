"""Files of arrays: the user's .npz, read without pickles and within a limit on its size, and QTDB's MATLAB files."""

import io
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from snn.data.arrays import Layout, from_arrays, from_sequences, steps_first
from snn.data.dataset import Dataset
from snn.data.download import RemoteFile, check_not_web_page, damaged, download
from snn.data.ragged import unpadded
from snn.data.readers import found_by_path
from snn.data.splits.making import SPLITS
from snn.errors import InputError, check_positive
from snn.registry import register

SAVE_COMMAND = "numpy.savez(FILE, x_train=..., y_train=..., x_test=..., y_test=...)"


@register("data", "arrays")
@found_by_path
def load_arrays(
    root: Path,
    timesteps: int,
    layout: Layout = "auto",
    max_gib: float = 16.0,
    test_fraction: float = 0.2,
    group: str | None = None,
) -> Dataset:
    check_positive("data.max_gib", max_gib)
    if not root.is_file():
        raise InputError(f"data.root={root} is not a file: give data.root=FILE.npz, written with {SAVE_COMMAND}.")
    try:
        with root.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
            # A file of one split may call its arrays x and y.
            endings = {name: f"_{name}" for name in SPLITS if {f"x_{name}", f"y_{name}"} & {*arrays.files}}
            endings = endings if endings or "x" not in arrays.files else {"train": ""}
            padded = any(f"lengths{ending}" in arrays.files for ending in endings.values())
            kinds = ("x", "y", "lengths") if padded else ("x", "y")
            keys = [kind + end for end in ({"train": "_train"} | endings).values() for kind in kinds]
            ends = [""] if group in arrays.files else endings.values()
            grouping = [] if group is None else [group + end for end in ends]
            _check_contents(arrays, keys + grouping, max_gib)
            groups = np.concatenate([_read(arrays, key).ravel() for key in grouping]) if grouping else None
            splitting: dict[str, Any] = {"groups": groups, "test_fraction": test_fraction}
            if not padded:
                given: dict[str, Any] = {
                    f"{key}_{name}": _read(arrays, key + end) for name, end in endings.items() for key in "xy"
                }
                return from_arrays(**given, layout=layout, timesteps=timesteps, **splitting)
            cut = {name: _cut(arrays, ending, layout) for name, ending in endings.items()}
            x, y = ({name: pair[side] for name, pair in cut.items()} for side in (0, 1))
            return from_sequences(x, y, timesteps, "NTF" if layout == "NCT" else layout, **splitting)
    except InputError as error:
        raise InputError(f"In {root}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"{root} is cut short, or is no .npz file ({error}): write it with {SAVE_COMMAND}.") from None


def _check_contents(arrays: NpzFile, keys: list[str], max_gib: float) -> None:
    if missing := [key for key in keys if key not in arrays.files]:
        raise InputError(f"it lacks {', '.join(missing)}, and has {arrays.files}. Write it with {SAVE_COMMAND}.")
    # Passed over, x_valid or X_test would be replaced by a split of ours.
    if stray := [key for key in arrays.files if re.match("(?i)[xy]_(val|tes)", key) and key not in keys]:
        raise InputError(
            f"it has {stray[0]}, but the splits' arrays are called x_val, y_val, x_test and y_test. Rename it."
        )
    assert arrays.zip is not None
    sizes = {member.filename.removesuffix(".npy"): member.file_size for member in arrays.zip.infolist()}
    if (gib := sum(sizes[key] for key in keys) / 2**30) > max_gib:
        raise InputError(f"it unpacks to {gib:.3g} GiB, over data.max_gib={max_gib:g}: raise that if there is memory.")


def _cut(arrays: NpzFile, ending: str, layout: Layout) -> tuple[list[np.ndarray], Any]:
    """The sequences without their padding, and so too a ``y`` that has a row for each step."""
    x, y, lengths = (_read(arrays, name + ending) for name in ("x", "y", "lengths"))
    x = steps_first(f"x{ending}", x) if layout == "NCT" else x
    whole = lengths.dtype.kind in "iu" and x.ndim > 1 and lengths.shape == x.shape[:1] == y.shape[:1]
    if not whole or ((lengths < 1) | (lengths > x.shape[1])).any():
        raise InputError(
            f"lengths{ending} does not fit x{ending}, {list(x.shape)}, and y{ending}, {list(y.shape)}: "
            "give x as [N, T, ...], and for each sequence a whole number from 1 to T."
        )
    return unpadded(x, lengths), unpadded(y, lengths) if y.shape[:2] == x.shape[:2] else y


def _read(arrays: NpzFile, key: str) -> np.ndarray:
    try:
        return arrays[key]
    except (ValueError, OverflowError, MemoryError) as error:
        raise InputError(
            f"{key} is damaged, too large, or holds pickled Python objects, which could run code ({error}). "
            "Save numbers or strings (names.astype(str)), and pad sequences to one length, with their own in "
            "lengths_train and lengths_test."
        ) from None


QTDB_COMMIT = "bfd47cff62d26b0812bb2cc24c5f220245443a32"
QTDB_URL = f"https://raw.githubusercontent.com/byin-cwi/Efficient-spiking-networks/{QTDB_COMMIT}"
QTDB_MD5 = {"QTDB_train.mat": "39790ebc28587c94a2245fae7475e6f2", "QTDB_test.mat": "4deb6d02f9dae171ad99f2b372926cc0"}
QTDB_CHANNELS = 4
QTDB_CLASSES = tuple("012345")  # The files do not name them.


@register("data", "qtdb")
def load_qtdb(root: Path, timesteps: int) -> Dataset:
    """Electrocardiograms of the QT Database (Laguna et al., 1997), as Yin et al. (2021) encoded them in spikes."""
    folder = root if all((root / name).is_file() for name in QTDB_MD5) else root / "QTDB"
    download([RemoteFile(f"{QTDB_URL}/data/{name}", md5, f"QTDB/{name}") for name, md5 in QTDB_MD5.items()], folder)
    (x_train, y_train), (x_test, y_test) = (_read_qtdb(folder / name) for name in QTDB_MD5)
    dataset = from_arrays(
        x_train, y_train.argmax(2), x_test, y_test.argmax(2), layout="NTF", classes=QTDB_CLASSES, timesteps=timesteps
    )
    train, test = (1 - y.any(2).mean() for y in (y_train, y_test))
    note = f"{train:.0%} of the training steps and {test:.0%} of the test steps have no label in the files."
    return dataset.noted(f"{note} They count as class 0, as they do in published figures.")


def _read_qtdb(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """Spikes and one-hot labels, without the last step, which only marks the end."""
    from scipy.io import loadmat

    check_not_web_page(file, content := file.read_bytes())
    try:
        arrays = loadmat(io.BytesIO(content))
    except Exception as error:  # The decoder fails in many ways.
        raise damaged(file, f"is cut short, or is no MATLAB file ({error})") from error
    x, y = (arrays.get(name, np.empty(0)) for name in "xy")
    if x.shape[2:] != (QTDB_CHANNELS,) or y.shape != (*x.shape[:2], len(QTDB_CLASSES)):
        raise damaged(file, f"lacks an x of [N, T, {QTDB_CHANNELS}] and a y of [N, T, {len(QTDB_CLASSES)}]")
    if not np.isin(x[:, :-1], (0, 1)).all():
        raise damaged(file, "has values in x that are no spikes")
    return x[:, :-1].astype(np.uint8), y[:, :-1]
