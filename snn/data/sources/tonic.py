"""Any classification dataset of Tonic (Lenz et al., 2021), by name. Tonic reads the events, and we bin them."""

import importlib
from pathlib import Path
from typing import Any

from snn.data.dataset import Dataset
from snn.data.events import BinBy, Binning
from snn.data.frames import Recordings, from_recordings
from snn.data.io.class_folders import files_under
from snn.data.io.extras import require
from snn.data.io.libraries import download_guard, find_class, split_arguments
from snn.data.io.tonic_files import with_our_files
from snn.data.labels import class_name
from snn.errors import InputError
from snn.registry import register

NOT_CLASSIFICATION = ("DAVISDATA", "DSEC", "EBSSA", "MVSEC", "NERDD", "ThreeET_Eyetracking", "TUMVIE", "VPR")
LARGEST_RECORDING = (240, 180, 2)  # of N-Caltech101, the one dataset whose recordings differ in size


@register("data", "tonic")
def load_tonic(
    root: Path,
    timesteps: int,
    dataset: str,
    options: dict[str, Any] | None = None,
    bin_by: BinBy = "time",
    downsample: int = 1,
    test_fraction: float = 0.2,
    bin_ms: float | None = None,
) -> Dataset:
    """``dataset`` is a class of ``tonic.datasets``, and ``options`` are further arguments to it."""
    cls = find_class(require("tonic.datasets", 'pip install ".[events]"'), dataset, NOT_CLASSIFICATION)
    if cls.__name__ == "CIFAR10DVS":  # Tonic would find this out only after a long download.
        require("aedat", "pip install aedat")
    if root.name == cls.__name__ and not (root / root.name).is_dir():
        root = root.parent
    arguments = split_arguments(cls, _with_classes(cls, options or {}))
    with download_guard(cls, root):
        splits = [with_our_files(cls)(str(root), **each) for each in arguments]
    width, height, polarities = splits[0].sensor_size or LARGEST_RECORDING
    binning = Binning((width, height, polarities), timesteps, bin_by, downsample, bin_ms)
    names = [class_name(name) for name in getattr(splits[0], "classes", getattr(cls, "class_map", ()))]
    if cls.__name__ == "ASLDVS":  # Tonic lists the alphabet, but j and z are signed with a movement and are left out.
        splits[0].target_transform, names = names.__getitem__, []
    recordings = [_recordings(split, each) for split, each in zip(splits, arguments, strict=True)]
    return from_recordings(recordings, binning, names or None, test_fraction)


def _with_classes(cls: type, options: dict[str, Any]) -> dict[str, Any]:
    if cls.__name__ != "NTIDIGITS18":
        return options
    if not options.get("single_digits", True):
        raise InputError(
            "data.options.single_digits=false labels each recording of NTIDIGITS18 with a string of digits, "
            "which is no class: leave it out."
        )
    return options | {"single_digits": True}


def _recordings(split: Any, arguments: dict[str, Any]) -> Recordings:
    folder, order = Path(split.location_on_system), list(range(len(split)))
    names = [f"recording {index} of {folder} with {arguments}" for index in order]
    paths = getattr(split, "data", ())
    if isinstance(paths, list) and len(paths) == len(order) and all(isinstance(path, str) for path in paths):
        order.sort(key=paths.__getitem__)  # Tonic lists files as the file system does, differently on each.
        names = sorted(paths)
    options = (arguments, importlib.import_module("tonic").__version__)
    return Recordings(lambda index: split[order[index]], names, list(files_under(folder)), options)
