"""MNIST (LeCun et al., 1998), FashionMNIST (Xiao, Rasul and Vollgraf, 2017) and the sample of it in the package.

Each is a folder of four files in the IDX format, gzipped or not.
"""

import gzip
import math
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from snn.data.dataset import Dataset, Preprocess, Split
from snn.data.download import RemoteFile, check_not_web_page, checked_split, damaged, download
from snn.errors import InputError
from snn.registry import register

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
MNIST_MD5 = {  # of each file's .gz
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}
MNIST_PREPROCESS = Preprocess(mean=(0.1307,), std=(0.3081,))

FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
FASHION_MD5 = {  # of each file's .gz
    "train-images-idx3-ubyte": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte": "bb300cfdad3c16e7a12a480ee83cd310",
}
CLOTHES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
FASHION_PREPROCESS = Preprocess(mean=(0.2860,), std=(0.3530,))  # of the full training set
SAMPLE = Path(__file__).parents[1] / "fashion_sample"

# These sets share their files' names and sizes. The first labels of the training and test files tell them apart.
FIRST_LABELS = dict.fromkeys(("5041921314353617", "7210414959069015"), ("MNIST", "mnist"))
FIRST_LABELS |= dict.fromkeys(("9003027255095579", "9211614657457341"), ("FashionMNIST", "fashion_mnist"))


@register("data", "mnist")
def load_mnist(root: Path) -> Dataset:
    return read_folder(find_folder(root, "MNIST", "mnist", MNIST_URL, MNIST_MD5), tuple("0123456789"), MNIST_PREPROCESS)


@register("data", "fashion_sample")
def load_fashion_sample(root: Path) -> Dataset:
    """The sample lies in the package, so ``root`` is ignored."""
    note = "fashion_sample is a sample of FashionMNIST: 3,000 training and 1,000 test images, of 60,000 and 10,000."
    return read_folder(SAMPLE, CLOTHES, FASHION_PREPROCESS).noted(note)


@register("data", "fashion_mnist")
def load_fashion_mnist(root: Path) -> Dataset:
    folder = find_folder(root, "FashionMNIST", "fashion-mnist", FASHION_URL, FASHION_MD5)
    return read_folder(folder, CLOTHES, FASHION_PREPROCESS)


def read_idx(path: Path, ndim: int) -> np.ndarray:
    """The uint8 array in ``path``, which must have ``ndim`` axes."""
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):  # gzip, not by the name: browsers unpack a file and keep its .gz
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise damaged(path, f"is cut short or corrupt ({error})") from error
    check_not_web_page(path, content)

    header = struct.Struct(f">4s{ndim}I")
    if len(content) < header.size:
        raise damaged(path, f"is cut short: it has only {len(content)} bytes")
    magic, *shape = header.unpack_from(content)
    if magic != bytes([0, 0, 8, ndim]):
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
    for path in (_path(folder, file) for file in md5 if "labels" in file and file not in missing[folder]):
        other, option = FIRST_LABELS.get("".join(map(str, read_idx(path, ndim=1)[:16])), (name, ""))
        if other != name:
            raise InputError(f"{path} belongs to {other}, not to {name}: give data={option}, or another data.root.")
    download([RemoteFile(f"{url}/{file}.gz", md5[file], f"{name}/raw/{file}.gz") for file in missing[folder]], folder)
    return folder


def read_folder(folder: Path, classes: tuple[str, ...], preprocess: Preprocess) -> Dataset:
    def read(prefix: str) -> Split:
        image_file, label_file = (_path(folder, f"{prefix}-{kind}-ubyte") for kind in ("images-idx3", "labels-idx1"))
        images, labels = read_idx(image_file, ndim=3), read_idx(label_file, ndim=1)
        if images.shape[1:] != (28, 28):
            raise damaged(image_file, f"has images of {images.shape[1]} x {images.shape[2]} pixels, not 28 x 28")
        return checked_split(f"{label_file} (for {image_file.name})", images[:, None], labels, len(classes))

    return Dataset(read("train"), read("t10k"), classes, preprocess)


def _path(folder: Path, name: str) -> Path:
    unpacked = (folder / name, folder / name.replace("-idx", ".idx"))  # Some tools unpack to the second name.
    return next((path for path in unpacked if path.is_file()), folder / f"{name}.gz")
