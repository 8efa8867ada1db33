"""Image files in a folder for each class, with or without ``train/`` and ``test/`` above them."""

from dataclasses import replace
from pathlib import Path

from snn.data.dataset import Dataset
from snn.data.images import SUFFIXES
from snn.data.io.class_folders import entries, files_under, labelled_files, subfolder
from snn.data.readers import found_by_path
from snn.data.samples import ImageSize, from_samples
from snn.errors import InputError
from snn.registry import register


@register("data", "folder")
@found_by_path
def load_folder(
    root: Path, image_size: ImageSize = None, channels: int | None = None, test_fraction: float = 0.2
) -> Dataset:
    if not root.is_dir():
        raise InputError(f"data.root={root} is not a folder: give the one that holds a folder for each class.")
    folders = _split_folders(root)
    found = [labelled_files(folder, SUFFIXES) for folder in folders]
    try:
        dataset = from_samples(
            *(samples for samples, _ in found), image_size=image_size, channels=channels, test_fraction=test_fraction
        )
    except InputError as error:
        raise InputError(f"In {root}: {error}") from None

    notes = [dataset.note, *(f"The test split is {folder}." for folder in folders[1:])]
    unused = [file for _, others in found for file in others]
    if folders != [root]:
        unused += [file for entry in entries(root) if entry not in folders for file in files_under(entry)]
    if unused:
        notes.append(f"Left out, as no image of a class in these splits: {len(unused):,} file(s), such as {unused[0]}.")
    return replace(dataset, note=" ".join(notes))


def _split_folders(root: Path) -> list[Path]:
    """The training folder, then the test folder if there is one."""
    train = subfolder(root, "train", "training")
    test = subfolder(root, "test", "testing", "val", "valid", "validation")
    if train and test:
        return [train, test]
    # Among "bus" and "car", a "train" that holds images itself is a class.
    if train and not any(entry.suffix.lower() in SUFFIXES for entry in entries(train)):
        return [train]
    return [root]
