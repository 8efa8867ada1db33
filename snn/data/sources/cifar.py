"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009): finding them, in either version, extracted or not."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from snn.data.dataset import Dataset, Preprocess, Split
from snn.data.io.archive import read_members
from snn.data.io.cifar_binary import check_lengths, read_records
from snn.data.io.cifar_pickle import read_pickle
from snn.data.io.download import RemoteFile, download
from snn.data.io.integrity import check_not_web_page, checked_split, damaged
from snn.data.stream import materialize
from snn.registry import register

URL = "https://www.cs.toronto.edu/~kriz"
# The numbers of the BNTT recipe, which takes CIFAR-10's for CIFAR-100 too.
PREPROCESS = Preprocess(mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.2010))


@dataclass(frozen=True)
class Layout:
    """One published version of a dataset. ``files`` has the training files, then the test file."""

    archive: str
    folder: str
    files: tuple[str, ...]
    parse: Callable[[str, bytes], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Cifar:
    """``remote`` is the archive of the ``python`` layout, which is the one that torchvision downloads."""

    classes: tuple[str, ...]
    binary: Layout
    python: Layout
    remote: RemoteFile

    def load(self, root: Path) -> Dataset:
        layout, contents = self._find(root)
        parts = {}
        for file, content in contents.items():
            check_not_web_page(file, content)
            pixels, labels = layout.parse(file, content)
            parts[file] = checked_split(file, pixels.reshape(-1, 3, 32, 32), labels, len(self.classes))
        if layout is self.binary:
            check_lengths({file: len(part) for file, part in parts.items()})
        *batches, test = parts.values()
        images = torch.cat([materialize(part.inputs) for part in batches])
        train = Split(images, torch.cat([part.labels for part in batches]))
        return Dataset(train, test, self.classes, PREPROCESS)

    def _find(self, root: Path) -> tuple[Layout, dict[str, bytes]]:
        """The first whole copy, with its files' contents under the names that errors give them."""
        layouts = (self.binary, self.python)
        incomplete = []
        for layout in layouts:
            for folder in (root / layout.folder, root):
                missing = [name for name in layout.files if not (folder / name).is_file()]
                if not missing:
                    return layout, {str(folder / name): (folder / name).read_bytes() for name in layout.files}
                if len(missing) < len(layout.files):
                    incomplete.append(damaged(folder, f"lacks {', '.join(missing)}"))
        for layout in layouts:
            if (root / layout.archive).is_file():
                return layout, _read_archive(root, layout)
        if incomplete:
            raise incomplete[0]
        download([self.remote], root)
        return self.python, _read_archive(root, self.python)


def _read_archive(root: Path, layout: Layout) -> dict[str, bytes]:
    archive = root / layout.archive
    contents = read_members(archive, layout.files)
    return {f"{name} in {archive}": content for name, content in zip(layout.files, contents, strict=True)}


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
_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")

CIFAR10 = Cifar(
    CIFAR10_CLASSES,
    binary=Layout(
        "cifar-10-binary.tar.gz",
        "cifar-10-batches-bin",
        tuple(f"{name}.bin" for name in _BATCHES),
        partial(read_records, label_bytes=1),
    ),
    python=Layout("cifar-10-python.tar.gz", "cifar-10-batches-py", _BATCHES, partial(read_pickle, label_key="labels")),
    remote=RemoteFile(f"{URL}/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),
)
CIFAR100 = Cifar(
    CIFAR100_CLASSES,
    binary=Layout(
        "cifar-100-binary.tar.gz", "cifar-100-binary", ("train.bin", "test.bin"), partial(read_records, label_bytes=2)
    ),
    python=Layout(
        "cifar-100-python.tar.gz", "cifar-100-python", ("train", "test"), partial(read_pickle, label_key="fine_labels")
    ),
    remote=RemoteFile(f"{URL}/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
)


@register("data", "cifar10")
def load_cifar10(root: Path) -> Dataset:
    return CIFAR10.load(root)


@register("data", "cifar100")
def load_cifar100(root: Path) -> Dataset:
    return CIFAR100.load(root)
