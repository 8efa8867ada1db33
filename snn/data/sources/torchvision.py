"""Any classification dataset of torchvision, by name."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from snn.data.dataset import Dataset
from snn.data.io.libraries import download_guard, find_class, parameters, split_arguments
from snn.data.samples import ImageSize, from_samples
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
    arguments = split_arguments(cls, options or {}, "val" if cls.__name__ in TESTED_ON_VAL else "test")
    with download_guard(cls, root):
        splits = [_build(cls, root, each) for each in arguments]
    names = getattr(splits[0], "classes", None) or getattr(splits[0], "categories", None)
    classes = names and [name if isinstance(name, str) else ", ".join(name) for name in names]
    return from_samples(*splits, classes=classes, image_size=image_size, channels=channels, test_fraction=test_fraction)


def _build(cls: type, root: Path, arguments: dict[str, Any]) -> Any:
    takes = parameters(cls)
    if "loader" in takes:  # Paths in place of images: the labels are then read without decoding any.
        arguments = arguments | {"loader": Path}
    if "download" not in takes:
        return cls(str(root), **arguments)
    with suppress(RuntimeError, FileNotFoundError):  # Some download, or extract, even what they have.
        return cls(str(root), **arguments, download=False)
    return cls(str(root), **arguments, download=True)
