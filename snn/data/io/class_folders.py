"""Files in a folder for each class, without the litter that file managers leave."""

import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

from snn.errors import InputError

IGNORED = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__")


def entries(folder: Path) -> list[Path]:
    """In an order that is the same on every system."""
    paths = (path for path in folder.iterdir() if not path.name.startswith(".") and path.name.lower() not in IGNORED)
    return sorted(paths, key=_name)


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of ``names`` that is there, in any case."""
    found = {path.name.lower(): path for path in entries(folder) if path.is_dir()} if folder.is_dir() else {}
    return next((found[name] for name in names if name in found), None)


def labelled_files(folder: Path, suffixes: Collection[str]) -> list[tuple[Path, str]]:
    """Each file that has one of ``suffixes``, at any depth, with its class folder's name."""
    files = ((file, entry) for entry in entries(folder) if entry.is_dir() for file in files_under(entry))
    samples = [(file, _name(entry)) for file, entry in files if file.suffix.lower() in suffixes]
    if not samples:
        raise InputError(
            f"{folder} has no class folders with {', '.join(suffixes)} files. "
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
