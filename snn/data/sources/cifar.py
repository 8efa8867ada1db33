"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), extracted or not, in either of their versions.

The binary one has records of one or two label bytes, then 3,072 pixel bytes. The Python one has pickles, which are read
without importing or calling anything that they name.
"""

import io
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snn.data.dataset import Dataset, Preprocess, Split, materialize
from snn.data.download import RemoteFile, check_not_web_page, checked_split, damaged, download, read_matching
from snn.registry import register

PIXELS = 3 * 32 * 32

URL = "https://www.cs.toronto.edu/~kriz"
# The numbers of the BNTT recipe, which takes CIFAR-10's for CIFAR-100 too.
PREPROCESS = Preprocess(mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.2010))


def read_records(file: Path, content: bytes, label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Pixels ``[N, 3072]`` and labels. Of CIFAR-100's two labels, the second is the fine one."""
    size = label_bytes + PIXELS
    if len(content) % size:
        raise damaged(file, f"is cut short: {len(content):,} bytes are not a whole number of {size:,}-byte records")
    records = np.frombuffer(content, np.uint8).reshape(-1, size)
    return records[:, label_bytes:], records[:, label_bytes - 1]


def check_lengths(counts: dict[Path, int]) -> None:
    """Catch a file that was cut between two records. ``counts`` has the training files, then the test file.

    The format has no header, so only the other files can tell. A set that is small throughout passes.
    """
    *train, test = counts
    expected = dict.fromkeys(train, 50_000 // len(train)) | {test: 10_000}
    if sum(counts[file] != expected[file] for file in counts) != 1:
        expected = dict.fromkeys(train, max(counts[file] for file in train))
    for file, count in expected.items():
        if counts[file] < count:
            raise damaged(file, f"is cut short: it has {counts[file]:,} images, and the other files imply {count:,}")


# NumPy's own constructors trust a pickle's flags and can build object arrays. So the names that an array needs map to
# these stand-ins, which only keep its bytes for ``np.frombuffer``.
class _Dtype:
    def __init__(self, code: str | bytes, *flags: object) -> None:
        self.code, self.byte_order = _text(code), "="

    def __setstate__(self, state: tuple) -> None:
        self.byte_order = _text(state[1])


class _Array:
    def __init__(self, *placeholder: object) -> None:
        pass

    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, fortran, content = state
        self.values = _from_buffer(content, dtype, shape, "F" if fortran else "C")


def _from_buffer(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(content, dtype.byte_order + dtype.code).reshape(shape, order=order)


def _text(value: str | bytes) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.replace("numpy._core", "numpy.core"), name:
            case ("numpy", "ndarray") | ("numpy.core.multiarray", "_reconstruct"):
                return _Array
            case "numpy", "dtype":
                return _Dtype
            case "numpy.core.numeric", "_frombuffer":
                return lambda *arguments: _from_buffer(*arguments)
            case "numpy.core.multiarray", "scalar":
                return lambda dtype, content: _from_buffer(content, dtype, (), "C").item()
            case "_codecs", "encode":  # how Python 3 writes bytes under protocol 2
                return lambda text, encoding: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no array needs")


def read_pickle(file: Path, content: bytes, label_key: str) -> tuple[np.ndarray, np.ndarray]:
    """Pixels ``[N, 3072]`` and labels."""
    try:
        batch = {_text(key): value for key, value in _Unpickler(io.BytesIO(content), encoding="bytes").load().items()}
        arrays = batch["data"], batch[label_key]
        pixels, labels = (array.values if isinstance(array, _Array) else np.array(array) for array in arrays)
    except Exception as error:  # a broken pickle can raise nearly anything
        raise damaged(file, f"is cut short, or is not a CIFAR batch ({type(error).__name__}: {error})") from error
    if pixels.dtype != np.uint8 or pixels.shape[1:] != (PIXELS,):
        raise damaged(file, f"has {pixels.dtype} data of shape {list(pixels.shape)}, not uint8 [N, {PIXELS}]")
    if labels.dtype.kind not in "iu" or labels.ndim != 1:
        raise damaged(file, f"has {label_key} that are not a list of whole numbers")
    return pixels, labels


@dataclass(frozen=True)
class Cifar:
    """``folders`` are those of the binary and the Python version, and ``remote`` is the archive of the second.

    ``files`` has the training files, then the test file. In the binary version their names end in ``.bin``.
    """

    classes: tuple[str, ...]
    folders: tuple[str, str]
    files: tuple[str, ...]
    remote: RemoteFile

    def load(self, root: Path) -> Dataset:
        parts, fine = {}, len(self.classes) == 100
        for file, content in self._find(root).items():
            check_not_web_page(file, content)
            if file.suffix == ".bin":
                pixels, labels = read_records(file, content, 2 if fine else 1)
            else:
                pixels, labels = read_pickle(file, content, "fine_labels" if fine else "labels")
            parts[file] = checked_split(file, pixels.reshape(-1, 3, 32, 32), labels, len(self.classes))
        if file.suffix == ".bin":
            check_lengths({file: len(part) for file, part in parts.items()})
        *batches, test = parts.values()
        images = torch.cat([materialize(part.inputs) for part in batches])
        return Dataset(Split(images, torch.cat([part.labels for part in batches])), test, self.classes, PREPROCESS)

    def _find(self, root: Path) -> dict[Path, bytes]:
        """The files of the first whole copy."""
        binary, incomplete = tuple(f"{name}.bin" for name in self.files), []
        for own, names in zip(self.folders, (binary, self.files), strict=True):
            for folder in (root / own, root):
                missing = [name for name in names if not (folder / name).is_file()]
                if not missing:
                    return {folder / name: (folder / name).read_bytes() for name in names}
                if len(missing) < len(names):
                    incomplete.append(damaged(folder, f"lacks {', '.join(missing)}"))
        if (archive := root / self.remote.name.replace("python", "binary")).is_file():
            return _read_archive(archive, binary)
        if not (archive := root / self.remote.name).is_file() and incomplete:
            raise incomplete[0]
        download([self.remote], root)
        return _read_archive(archive, self.files)


def _read_archive(archive: Path, names: tuple[str, ...]) -> dict[Path, bytes]:
    found = read_matching(archive, names.__contains__)
    if missing := [name for name in names if name not in found]:
        raise damaged(archive, f"lacks {', '.join(missing)}")
    return {archive / name: found[name] for name in names}


# In label order, so that a copy without its metadata files loads too.
CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
CIFAR100_CLASSES = (
    "apple", "aquarium_fish", "baby", "bear", "beaver", "bed", "bee", "beetle", "bicycle", "bottle", "bowl", "boy",
    "bridge", "bus", "butterfly", "camel", "can", "castle", "caterpillar", "cattle", "chair", "chimpanzee", "clock",
    "cloud", "cockroach", "couch", "crab", "crocodile", "cup", "dinosaur", "dolphin", "elephant", "flatfish", "forest",
    "fox", "girl", "hamster", "house", "kangaroo", "keyboard", "lamp", "lawn_mower", "leopard", "lion", "lizard",
    "lobster", "man", "maple_tree", "motorcycle", "mountain", "mouse", "mushroom", "oak_tree", "orange", "orchid",
    "otter", "palm_tree", "pear", "pickup_truck", "pine_tree", "plain", "plate", "poppy", "porcupine", "possum",
    "rabbit", "raccoon", "ray", "road", "rocket", "rose", "sea", "seal", "shark", "shrew", "skunk", "skyscraper",
    "snail", "snake", "spider", "squirrel", "streetcar", "sunflower", "sweet_pepper", "table", "tank", "telephone",
    "television", "tiger", "tractor", "train", "trout", "tulip", "turtle", "wardrobe", "whale", "willow_tree", "wolf",
    "woman", "worm",
)  # fmt: skip

CIFAR10 = Cifar(
    CIFAR10_CLASSES,
    ("cifar-10-batches-bin", "cifar-10-batches-py"),
    (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"),
    RemoteFile(f"{URL}/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),
)
CIFAR100 = Cifar(
    CIFAR100_CLASSES,
    ("cifar-100-binary", "cifar-100-python"),
    ("train", "test"),
    RemoteFile(f"{URL}/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
)
register("data", "cifar10")(CIFAR10.load)
register("data", "cifar100")(CIFAR100.load)
