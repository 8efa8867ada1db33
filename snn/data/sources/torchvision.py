"""Any classification dataset of torchvision, by name."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from snn.data.dataset import Dataset
from snn.data.io.libraries import fetching, find_class, parameters, split_arguments
from snn.data.samples import ImageSize, from_samples
from snn.registry import register

UNFIT = """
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

    kind = find_class(datasets, dataset, UNFIT.split() + [name for name in datasets.__all__ if "Stereo" in name])
    if root.name == kind.__name__ and (root / "raw").is_dir():
        root = root.parent
    arguments = split_arguments(kind, options or {}, "val" if kind.__name__ in TESTED_ON_VAL else "test")
    with fetching(kind, root):
        splits = [_build(kind, root, each) for each in arguments]
    names = getattr(splits[0], "classes", None) or getattr(splits[0], "categories", None)
    classes = names and [name if isinstance(name, str) else ", ".join(name) for name in names]
    return from_samples(*splits, classes=classes, image_size=image_size, channels=channels, test_fraction=test_fraction)


def _build(kind: type, root: Path, arguments: dict[str, Any]) -> Any:
    takes = parameters(kind)
    if "loader" in takes:  # Paths in place of images: the labels are then read without decoding any.
        arguments = arguments | {"loader": Path}
    if "download" not in takes:
        return kind(str(root), **arguments)
    with suppress(RuntimeError, FileNotFoundError):  # Some download, or extract, even what they have.
        return kind(str(root), **arguments, download=False)
    return kind(str(root), **arguments, download=True)
