"""The IDX format, gzipped or not, and the folder of four such files that MNIST and its relatives share."""

import gzip
import math
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from snn.data.dataset import Dataset, Preprocess, Split
from snn.data.io.download import RemoteFile, download
from snn.data.io.integrity import check_not_web_page, checked_split, damaged
from snn.errors import InputError

GZIP_MAGIC = b"\x1f\x8b"
UINT8_MAGIC = b"\x00\x00\x08"
# These sets share their files' names and sizes. The first labels of the training and test files tell them apart.
FIRST_LABELS = {
    "MNIST": ("data=mnist", "5041921314353617", "7210414959069015"),
    "FashionMNIST": ("data=fashion_mnist", "9003027255095579", "9211614657457341"),
}


def read_idx(path: Path, ndim: int) -> np.ndarray:
    """The uint8 array in ``path``, which must have ``ndim`` axes."""
    content = path.read_bytes()
    if content.startswith(GZIP_MAGIC):  # not by the name: browsers unpack a file and keep its .gz
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise damaged(path, f"is cut short or corrupt ({error})") from error
    check_not_web_page(path, content)

    header = struct.Struct(f">4s{ndim}I")
    if len(content) < header.size:
        raise damaged(path, f"is cut short: it has only {len(content)} bytes")
    magic, *shape = header.unpack_from(content)
    if magic != UINT8_MAGIC + bytes([ndim]):
        raise damaged(path, f"is not an IDX file of bytes in {ndim} dimension(s)")
    found, promised = len(content) - header.size, math.prod(shape)
    if found != promised:
        fault = "cut short" if found < promised else "too long"
        raise damaged(path, f"is {fault}: it has {found:,} bytes of data, and its header says {promised:,}")
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)


def find_folder(root: Path, name: str, alias: str, url: str, md5: Mapping[str, str]) -> Path:
    """The folder with the four files, after downloading those that it lacks. ``name`` is torchvision's for it."""
    usual = root / name / "raw"
    if root.name == name:
        folders = [root / "raw", root, usual]
    elif root.parts[-2:] == (name, "raw"):
        folders = [root]
    else:
        folders = [usual, usual.parent, root / alias, root / "raw", root]
    missing = {folder: [file for file in md5 if not _path(folder, file).is_file()] for folder in folders}
    # The fullest folder wins. A tie goes to the first, so a download lands where torchvision would put it.
    folder = min(folders, key=lambda folder: len(missing[folder]))
    _check_is(name, folder)
    download([RemoteFile(f"{url}/{file}.gz", md5[file], f"{name}/raw/{file}.gz") for file in missing[folder]], folder)
    return folder


def _check_is(name: str, folder: Path) -> None:
    for prefix in ("train", "t10k"):
        if (path := _path(folder, f"{prefix}-labels-idx1-ubyte")).is_file():
            first = "".join(map(str, read_idx(path, ndim=1)[:16]))
            for other, (option, *known) in FIRST_LABELS.items():
                if other != name and first in known:
                    raise InputError(f"{path} belongs to {other}, not to {name}: give {option}, or another data.root.")


def read_folder(folder: Path, classes: tuple[str, ...], preprocess: Preprocess) -> Dataset:
    train, test = (_read_split(folder, prefix, len(classes)) for prefix in ("train", "t10k"))
    return Dataset(train, test, classes, preprocess)


def _path(folder: Path, name: str) -> Path:
    unpacked = (folder / name, folder / name.replace("-idx", ".idx"))  # Some tools unpack to the second name.
    return next((path for path in unpacked if path.is_file()), folder / f"{name}.gz")


def _read_split(folder: Path, prefix: str, num_classes: int) -> Split:
    image_file, label_file = _path(folder, f"{prefix}-images-idx3-ubyte"), _path(folder, f"{prefix}-labels-idx1-ubyte")
    images, labels = read_idx(image_file, ndim=3), read_idx(label_file, ndim=1)
    if images.shape[1:] != (28, 28):
        raise damaged(image_file, f"has images of {images.shape[1]} x {images.shape[2]} pixels, not 28 x 28")
    return checked_split(f"{label_file} (for {image_file.name})", images[:, None], labels, num_classes)
