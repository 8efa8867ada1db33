"""The built-in datasets, by name."""

from collections.abc import Callable
from pathlib import Path

from snn.data.cifar import CIFAR10, CIFAR100
from snn.data.dataset import Dataset
from snn.data.fashion import load_fashion_mnist, load_fashion_sample
from snn.data.folder import load_folder
from snn.data.mnist import load_mnist
from snn.data.nmnist import load_nmnist
from snn.data.npz import load_arrays
from snn.data.plain import as_dataset
from snn.data.tonic_sets import load_tonic
from snn.data.torchvision_sets import load_torchvision
from snn.errors import InputError

DATASETS: dict[str, Callable[..., Dataset]] = {
    "fashion_sample": load_fashion_sample,
    "fashion_mnist": load_fashion_mnist,
    "cifar10": CIFAR10.load,
    "cifar100": CIFAR100.load,
    "mnist": load_mnist,
    "torchvision": load_torchvision,
    "folder": load_folder,
    "arrays": load_arrays,
    "nmnist": load_nmnist,
    "tonic": load_tonic,
}

from snn.registry import PARTS

PARTS["data"].update(DATASETS)
FOUND_BY_PATH: tuple[str, ...] = ("folder", "arrays")
"""The options for which ``data.root`` says which data it is, and not only where it lies."""


def read_from(root: str | Path, reader: Callable[[Path], object], timesteps: int | None = None) -> Dataset:
    """Call a reader, ours or the user's. Sequences of another length than ``timesteps`` are refused."""
    try:
        folder = Path(root).expanduser().absolute()
    except RuntimeError as error:
        raise InputError(f"data.root={root} names a home folder that does not exist: give the full path.") from error
    try:
        return as_dataset(reader(folder), timesteps)
    except OSError as error:
        raise InputError(f"Cannot read data.root={root}: {error}. Fix that, or give another data.root.") from error
