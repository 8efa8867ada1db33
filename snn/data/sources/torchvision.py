"""Any classification dataset of torchvision, by name."""

import copy
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from snn.data.dataset import Dataset, Preprocess
from snn.data.io.libraries import download_guard, find_class, parameters, split_arguments
from snn.data.samples import ImageSize, from_samples, pairs
from snn.registry import register

NOT_CLASSIFICATION = """
    CelebA Cityscapes CLEVRClassification CocoCaptions CocoDetection DatasetFolder FakeData Flickr8k Flickr30k
    ImageFolder Kitti LFWPairs LSUNClass PhotoTour SBDataset SBU VisionDataset VOCDetection VOCSegmentation WIDERFace
    HMDB51 Kinetics MovingMNIST UCF101 FlyingChairs FlyingThings3D HD1K KittiFlow Sintel
"""
TESTED_ON_VAL = ("ImageNet", "Imagenette", "Places365")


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

    cls = find_class(
        datasets, dataset, NOT_CLASSIFICATION.split() + [name for name in datasets.__all__ if "Stereo" in name]
    )
    if root.name == cls.__name__ and (root / "raw").is_dir():
        root = root.parent
    arguments = _split_arguments(cls, options or {})
    with download_guard(cls, root):
        splits = [_build(cls, root, each) for each in arguments]
    read = partial(_read, image_size=image_size, channels=channels, test_fraction=test_fraction)
    if cls.__name__ != "EMNIST":
        return read(splits)
    upright = read([_upright(split) for split in splits])

    def reread(trained: Preprocess) -> Dataset:
        if not trained.transposed:
            return upright
        stored = read(splits)
        note = f"{stored.note} They are transposed, as EMNIST stores them, since this run began so."
        return replace(stored, preprocess=replace(stored.preprocess, transposed=True), note=note)

    return replace(upright, reread=reread)


def _split_arguments(cls: type, options: dict[str, Any]) -> list[dict[str, Any]]:
    """Such that no test image is trained on."""
    if cls.__name__ == "LFWPeople":  # Its default split holds its test split, whose people its training split lacks.
        return split_arguments(cls, options, test=None)
    arguments = split_arguments(cls, options, "val" if cls.__name__ in TESTED_ON_VAL else "test")
    if cls.__name__ != "QMNIST":
        return arguments
    train, test = arguments
    what = options.get("what")  # It overrules train=, and would give both splits the same images.
    return (
        [train] if what == "nist" else [train | {"what": "train"}, test | {"what": None if what == "train" else what}]
    )


def _upright(stored: Any) -> Any:
    """EMNIST's files hold each image transposed, and count the letters from 1."""
    split = copy.copy(stored)
    split.data = stored.data.transpose(1, 2)
    if stored.split == "letters":
        split.targets, split.classes = stored.targets - 1, stored.classes[1:]
    return split


def _read(splits: list[Any], **options: Any) -> Dataset:
    names = getattr(splits[0], "classes", None) or getattr(splits[0], "categories", None)
    classes = names and [name if isinstance(name, str) else ", ".join(name) for name in names]
    # As a list, files are decoded on several threads, and ahead of their step.
    splits = [list(pairs(split)) if getattr(split, "loader", None) is Path else split for split in splits]
    return from_samples(*splits, classes=classes, **options)


def _build(cls: type, root: Path, arguments: dict[str, Any]) -> Any:
    takes = parameters(cls)
    if "loader" in takes:  # Paths in place of images: the labels are then read without decoding any.
        arguments = arguments | {"loader": Path}
    if "download" not in takes:
        return cls(str(root), **arguments)
    with suppress(RuntimeError, FileNotFoundError):  # Some download, or extract, even what they have.
        return cls(str(root), **arguments, download=False)
    return cls(str(root), **arguments, download=True)
