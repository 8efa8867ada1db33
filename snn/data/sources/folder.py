"""Files in a folder for each class, with or without ``train/`` and ``test/`` above them; and images that lie so."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

from snn.data.dataset import Dataset
from snn.data.formats import IMAGES, Formats
from snn.data.images import ImageSize, from_samples
from snn.data.readers import found_by_path
from snn.errors import InputError
from snn.registry import register

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
TRAIN, VAL = SPLIT_NAMES["train"], SPLIT_NAMES["val"]
TEST = SPLIT_NAMES["test"] + VAL  # by preference
UNLABELLED = ("pred", "predict", "prediction", "unknown", "unlabeled", "unlabelled")
HELD_OUT = ("eval", "evaluation", "dev", "holdout")  # splits, but not surely for testing
ANNOTATIONS = "val_annotations.txt"  # Tiny-ImageNet's: a file's name, a tab, its class, and more

Samples = list[tuple[Path, str]]

LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__")


@register("data", "folder")
@found_by_path
def load_folder(
    root: Path,
    image_size: ImageSize = None,
    channels: int | None = None,
    test_fraction: float = 0.2,
    strict: bool = True,
    group: str | None = None,
) -> Dataset:
    parts, note = find_splits(root, IMAGES if strict else IMAGES.lenient)
    groups = groups_of(parts, root, group)
    try:
        dataset = from_samples(
            **parts, groups=groups, classes=None, image_size=image_size, channels=channels, test_fraction=test_fraction
        )
    except InputError as error:
        raise InputError(f"In {root}: {error}") from None
    return dataset.noted(note)


def find_splits(root: Path, formats: Formats) -> tuple[dict[str, Samples], str]:
    """The files of each split that some folder labels, with their classes, and a note."""
    if not root.is_dir():
        raise InputError(f"data.root={root} is not a folder: give the one that holds a folder for each class.")
    folder, held = _split_folders(root, formats)
    folder = root if folder == root else _unwrapped(folder)
    parts, note = {"train": labelled_files(folder, formats)}, ""
    if empty := sorted({*map(_name, _folders(folder))} - {label for _, label in parts["train"]}):
        note = f"These folders hold no {formats.kind}, and so are no classes: {', '.join(empty)}."
    for folder in held:
        name = "val" if "test" in parts else "test"
        if name in parts or (name == "val" and not _words(folder.name) & {*VAL}):
            continue
        if samples := _test_samples(folder, formats, {label for _, label in parts["train"]}):
            parts[name] = samples
            note += f" The {'validation' if name == 'val' else name} split is {folder}."
    used = {file for samples in parts.values() for file, _ in samples}
    if unused := [file for file in files_under(root) if file not in used]:
        note += (
            f" Left out, as no {formats.kind} of a class in these splits: {len(unused):,} file(s), such as {unused[0]}."
        )
    return {name: parts[name] for name in SPLIT_NAMES if name in parts}, note.strip()


def groups_of(parts: Mapping[str, Samples], root: Path, pattern: str | None) -> list[str] | None:
    """For each file, what the regular expression ``pattern`` finds in its path below ``root``."""
    if pattern is None:
        return None
    cure = "Give a regular expression whose brackets find the group in a path, such as \"data.group='/(.+?)_'\"."
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"data.group={pattern} cannot be read ({error}). {cure}") from None
    paths = [file.relative_to(root).as_posix() for samples in parts.values() for file, _ in samples]
    groups = [((found := expression.search(path)) and found[min(1, expression.groups)]) or "" for path in paths]
    if not all(groups):
        raise InputError(f"data.group={pattern} finds nothing in {paths[groups.index('')]}. {cure}")
    return groups


def _split_folders(root: Path, formats: Formats) -> tuple[Path, list[Path]]:
    """The training folder, and those that may be the test split."""
    if train := subfolder(root, *TRAIN):
        tests = [test for name in TEST if (test := subfolder(root, name))]
        # Among "bus" and "car", a "train" of images is a class.
        return (train, tests) if tests or not _holds_files(train, formats) else (root, [])

    folders = _folders(root)
    trains, others = _named(folders, TRAIN), _named(folders, TEST + HELD_OUT + UNLABELLED)
    # "seg_train" and "seg_test" differ in that word alone, as the classes "bullet_train" and "test_tube" do not.
    alike = set(trains.values()) & set(others.values())
    alone = len(trains | others) == len(folders) and not any(_holds_files(train, formats) for train in trains)
    if not (trains and others and (alike or alone)):
        return root, []
    if len(trains) > 1:
        raise InputError(
            f"{root} has several training folders ({', '.join(train.name for train in trains)}): "
            "rename the one to use to train, and its test folder to test."
        )
    return next(iter(trains)), list(_named(folders, TEST))


def _named(folders: list[Path], words: tuple[str, ...]) -> dict[Path, frozenset[str]]:
    """The folders that have one of ``words`` in their names, in the order of ``words``, with their other words."""
    spelt = {folder: _words(folder.name) for folder in folders}
    return {folder: spelt[folder] - {word} for word in words for folder in folders if word in spelt[folder]}


def _words(name: str) -> frozenset[str]:
    """Those of ``seg_train``, ``TrainingSet`` or ``trainset``."""
    parted = re.sub(r"(set|data|images)$", r"_\1", name)
    return frozenset(map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", parted)))


def _holds_files(folder: Path, formats: Formats) -> bool:
    return any(map(formats.reads, entries(folder)))


def _unwrapped(folder: Path) -> Path:
    """Archives often unpack to ``seg_train/seg_train/``."""
    return folder / folder.name if _folders(folder) == [folder / folder.name] else folder


def _test_samples(folder: Path, formats: Formats, classes: set[str]) -> Samples:
    """Empty if the folder's files have no labels."""
    if folder.name not in classes:
        folder = _unwrapped(folder)
    names = {entry.name for entry in _folders(folder)}
    if names & classes or not {name.lower() for name in names} <= {"images", *UNLABELLED}:
        return labelled_files(folder, formats)
    if not (table := folder / ANNOTATIONS).is_file():
        return []
    rows = csv.reader(table.read_text("utf-8-sig", "surrogateescape").splitlines(), delimiter="\t")
    labels = {row[0]: row[1] for row in rows if len(row) > 1}
    files = formats.samples(files_under(folder))
    if unlisted := [file for file in files if file.name not in labels]:
        raise InputError(f"{table} gives no class for {unlisted[0]}: add a line with its name, a tab and its class.")
    return [(file, labels[file.name]) for file in files]


def entries(folder: Path) -> list[Path]:
    """In an order that is the same on every system. What is no folder has none."""
    paths = folder.iterdir() if folder.is_dir() else ()
    return sorted((path for path in paths if path.name[0] != "." and path.name.lower() not in LITTER), key=_name)


def _folders(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.is_dir()]


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of ``names`` that is there, in any case."""
    found = {path.name.lower(): path for path in _folders(folder)}
    return next((found[name] for name in names if name in found), None)


def labelled_files(folder: Path, formats: Formats) -> list[tuple[Path, str]]:
    """Each sample, at any depth, with its class folder's name."""
    samples = [(file, _name(entry)) for entry in _folders(folder) for file in formats.samples(files_under(entry))]
    if not samples:
        raise InputError(
            f"{folder} has no class folders with {formats.usual} files. "
            f"Give each class a folder, as in {folder / 'CLASS' / 'FILE'}, or give another data.root."
        )
    return samples


def files_under(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:  # A link may lead back up.
        for entry in entries(path):
            yield from files_under(entry, (*above, real))


def _name(path: Path) -> str:
    return unicodedata.normalize("NFC", path.name)  # macOS writes an accent as a character of its own.
