"""Any classification dataset of torchvision or of Tonic (Lenz et al., 2021), by name.

Their classes find and read the files. Tonic's events are binned here.
"""

import copy
import inspect
import socket
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from snn.data.arrays import class_name
from snn.data.dataset import Dataset, Preprocess
from snn.data.download import STALL_SECONDS, RemoteFile, damaged, download, md5_of, require
from snn.data.events import BinBy, Binning, Recordings, cache_entry, from_recordings
from snn.data.images import ImageSize, from_samples, pairs
from snn.data.sources.folder import files_under
from snn.errors import InputError, suggest
from snn.registry import register

UNSUITED_IN_TORCHVISION = """
    CelebA Cityscapes CLEVRClassification CocoCaptions CocoDetection DatasetFolder FakeData Flickr8k Flickr30k
    ImageFolder Kitti LFWPairs LSUNClass PhotoTour SBDataset SBU VisionDataset VOCDetection VOCSegmentation WIDERFace
    HMDB51 Kinetics MovingMNIST UCF101 FlyingChairs FlyingThings3D HD1K KittiFlow Sintel
"""
TESTED_ON_VAL = ("ImageNet", "Imagenette", "Places365")

UNSUITED_IN_TONIC = ("DAVISDATA", "DSEC", "EBSSA", "MVSEC", "NERDD", "ThreeET_Eyetracking", "TUMVIE", "VPR")
LARGEST_RECORDING = (240, 180, 2)  # of N-Caltech101, the one dataset whose recordings differ in size

BY_HAND = {
    "DVSLip": "Tonic cannot download it from Google Drive. Fetch it from {0.base_url}",
    "POKERDVS": "Tonic has no working address for it, and this installation does not include it. Get a copy",
}

SUPPLIED = {"root", "save_to", "train", "download", "loader", "kwargs", "transform", "target_transform", "transforms"}


@register("data", "torchvision")
def load_torchvision(
    root: Path,
    dataset: str,
    options: dict[str, Any] | None = None,
    image_size: ImageSize = None,
    channels: int | None = None,
    test_fraction: float = 0.2,
) -> Dataset:
    """``dataset`` is a class of ``torchvision.datasets``, and ``options`` are further arguments to it."""
    from torchvision import datasets

    unsuited = UNSUITED_IN_TORCHVISION.split() + [name for name in datasets.__all__ if "Stereo" in name]
    cls = find_class(datasets, dataset, unsuited)
    if root.name == cls.__name__ and (root / "raw").is_dir():
        root = root.parent
    splits = _build_splits(_build, cls, root, _image_split_arguments(cls, options or {}))
    images = partial(from_samples, image_size=image_size, channels=channels, test_fraction=test_fraction)

    def read(splits: list[Any]) -> Dataset:
        names = getattr(splits[0], "classes", None) or getattr(splits[0], "categories", None)
        classes = names and [name if isinstance(name, str) else ", ".join(name) for name in names]
        # As a list, files are decoded on several threads, and ahead of their step.
        splits = [list(pairs(split)) if getattr(split, "loader", None) is Path else split for split in splits]
        return images(*splits, classes=classes)

    if cls.__name__ != "EMNIST":
        return read(splits)
    upright = read([_upright(split) for split in splits])

    def reread(trained: Preprocess) -> Dataset:
        if not trained.transposed:
            return upright
        stored = read(splits)
        note = "They are transposed, as EMNIST stores them, since this run began so."
        return stored.noted(note, preprocess=replace(stored.preprocess, transposed=True))

    return replace(upright, reread=reread)


def _image_split_arguments(cls: type, options: dict[str, Any]) -> list[dict[str, Any]]:
    """Such that no test image is trained on."""
    if cls.__name__ == "LFWPeople":  # Its default split holds its test split, whose people its training split lacks.
        return split_arguments(cls, options, test=None)
    arguments = split_arguments(cls, options, "val" if cls.__name__ in TESTED_ON_VAL else "test")
    if cls.__name__ != "QMNIST":
        return arguments
    (train, test), what = arguments, options.get("what")  # It overrules train=, and would give both splits the same.
    if what == "nist":
        return [train]
    return [train | {"what": "train"}, test | {"what": None if what == "train" else what}]


def _upright(stored: Any) -> Any:
    """EMNIST's files hold each image transposed, and count the letters from 1."""
    split = copy.copy(stored)
    split.data = stored.data.transpose(1, 2)
    if stored.split == "letters":
        split.targets, split.classes = stored.targets - 1, stored.classes[1:]
    return split


def _build(cls: type, root: Path, arguments: dict[str, Any]) -> Any:
    takes = parameters(cls)
    if "loader" in takes:  # Paths in place of images: the labels are then read without decoding any.
        arguments = arguments | {"loader": Path}
    if "download" not in takes:
        return cls(str(root), **arguments)
    with suppress(RuntimeError, FileNotFoundError):  # Some download, or extract, even what they have.
        return cls(str(root), **arguments, download=False)
    return cls(str(root), **arguments, download=True)


@register("data", "tonic")
def load_tonic(
    root: Path,
    timesteps: int | None,
    dataset: str,
    options: dict[str, Any] | None = None,
    bin_by: BinBy = "time",
    downsample: int = 1,
    test_fraction: float = 0.2,
    bin_ms: float | None = None,
) -> Dataset:
    """``dataset`` is a class of ``tonic.datasets``, and ``options`` are further arguments to it."""
    cls = find_class(require("tonic.datasets", 'pip install -e ".[events]"'), dataset, UNSUITED_IN_TONIC)
    if cls.__name__ == "CIFAR10DVS":  # Tonic would find this out only after a long download.
        require("aedat", "pip install aedat")
    if root.name == cls.__name__ and not (root / root.name).is_dir():
        root = root.parent
    if cls.__name__ == "NTIDIGITS18":
        options = {**(options or {})}
        if not options.setdefault("single_digits", True):
            raise InputError("data.options.single_digits=false gives a string of digits, which is no class: omit it.")
    arguments = split_arguments(cls, options or {})
    splits = _build_splits(_build_with_our_files, cls, root, arguments)
    width, height, polarities = splits[0].sensor_size or LARGEST_RECORDING
    binning = Binning((width, height, polarities), timesteps, bin_by, downsample, bin_ms)
    names = [class_name(name) for name in getattr(splits[0], "classes", getattr(cls, "class_map", ()))]
    if cls.__name__ == "ASLDVS":  # Tonic lists the alphabet, but j and z are signed with a movement and are left out.
        splits[0].target_transform, names = names.__getitem__, []
    recordings = [_recordings(split, each) for split, each in zip(splits, arguments, strict=True)]
    return from_recordings(
        dict(zip(("train", "test"), recordings, strict=False)), binning, names or None, test_fraction
    )


def _recordings(split: Any, arguments: dict[str, Any]) -> Recordings:
    from tonic import __version__

    folder, order = Path(split.location_on_system), list(range(len(split)))
    names = [f"recording {index} of {folder} with {arguments}" for index in order]
    paths = getattr(split, "data", ())
    if isinstance(paths, list) and len(paths) == len(order) and all(isinstance(path, str) for path in paths):
        order.sort(key=paths.__getitem__)  # Tonic lists files as the file system does, differently on each.
        names = sorted(paths)
    return Recordings(lambda row: split[order[row]], names, list(files_under(folder)), (arguments, __version__))


def _build_with_our_files(cls: Any, root: Path, arguments: dict[str, Any]) -> Any:
    """Through a subclass of the same name, since Tonic names the dataset's folder after its class."""
    from tonic.dataset import Dataset

    if cls.__name__ in BY_HAND:
        cls = type(cls.__name__, (cls,), {"_check_exists": _unpack})
    elif cls.download is Dataset.download:
        cls = type(cls.__name__, (cls,), {"download": _download})
    return cls(str(root), **arguments)


def _download(dataset: Any) -> None:
    from tonic.download_utils import extract_archive

    archive = Path(dataset.location_on_system, dataset.filename)
    if archive.is_file() and archive.stat().st_size == 0:  # what Tonic leaves of figshare's answer
        archive.unlink()
    if archive.is_file() and (found := md5_of(archive)) != dataset.file_md5:
        raise damaged(archive, f"is cut short, or is another file: its MD5 checksum is {found}, not {dataset.file_md5}")
    # Under the first address, figshare answers a script with an empty 202.
    url = dataset.url.replace("//figshare.com/ndownloader/", "//ndownloader.figshare.com/")
    download([RemoteFile(url, dataset.file_md5, f"{archive.parent.name}/{archive.name}")], archive.parent)
    extract_archive(str(archive))


def _unpack(dataset: Any) -> bool:
    """Without an archive, DVSLip would call ``exit``. With one, it would delete it."""
    from tonic.download_utils import extract_archive

    folder = Path(dataset.location_on_system)
    if any((folder / dataset.folder_name).rglob("*.npy")):
        return True
    included = Path(inspect.getfile(type(dataset).__bases__[0])).with_name(dataset.filename)  # in Tonic's repository
    for archive in (folder / dataset.filename, included):
        if archive.is_file():
            extract_archive(str(archive), str(folder))
            return True
    raise InputError(
        f"{dataset.filename} is missing. {BY_HAND[folder.name].format(dataset)} and put it in {folder}, "
        f"or its recordings in {folder / dataset.folder_name}."
    )


def find_class(library: Any, name: str, excluded: Collection[str]) -> Any:
    """The class in ``library`` that is called ``name``. Those in ``excluded`` have no class for each sample."""
    suited = [key for key in library.__all__ if inspect.isclass(getattr(library, key)) and key not in excluded]
    names = {key.lower(): key for key in suited}
    if name in excluded:
        raise InputError(f"data.dataset={name} is no classification dataset. Choose from: {', '.join(suited)}.")
    if name.lower() not in names:
        raise InputError(f"data.dataset={name} is not in {library.__name__}. {suggest(name, names)}")
    return getattr(library, names[name.lower()])


def split_arguments(cls: type, options: Mapping[str, Any], test: str | None = "test") -> list[dict[str, Any]]:
    """The arguments for the training split, then those for the test split if the dataset has one to use."""
    takes = parameters(cls)
    if unknown := [key for key in options if key not in takes - SUPPLIED]:
        cure = suggest(unknown[0], takes - SUPPLIED) or "Leave it out."
        raise InputError(f"data.options.{unknown[0]} is no option of {cls.__name__}. {cure}")
    for key, parameter in list(inspect.signature(cls).parameters.items())[1:]:
        if key not in options and parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
            raise InputError(f"data.dataset={cls.__name__} needs its {key}: give +data.options.{key}=VALUE.")
    if "train" in takes:
        return [{**options, "train": True}, {**options, "train": False}]
    if "split" not in takes or test is None:
        return [dict(options)]
    if options.get("split") == test:
        raise InputError(f"data.options.split={test} would train on the test split of {cls.__name__}: leave it out.")
    return [dict(options), {**options, "split": test}]


def parameters(cls: type) -> set[str]:
    """The arguments that ``cls`` takes, with those that it passes on to its base class."""
    own = inspect.signature(cls).parameters
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())
    return set(own) | (parameters(cls.__mro__[1]) if passes_on else set())


def _build_splits(build: Callable[..., Any], cls: type, root: Path, arguments: list[dict[str, Any]]) -> list[Any]:
    """One process at a time, no endless wait for a server, and an error that says what to do."""
    with cache_entry("download", (cls.__name__, root)):
        before = socket.getdefaulttimeout()
        socket.setdefaulttimeout(STALL_SECONDS)  # Neither library sets one, or takes one.
        try:
            return [build(cls, root, each) for each in arguments]
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            urls = [url for key, url in inspect.getmembers(cls) if "url" in key.lower() and isinstance(url, str)]
            raise InputError(
                f"Cannot load or download {cls.__name__} under data.root={root}: {str(error).strip().rstrip('.')}.\n"
                "Check data.options, the network and any archive there, or set data.root to the library's own copy."
                + "".join(f"\n  {url}" for url in urls)
            ) from error
        finally:
            socket.setdefaulttimeout(before)
