"""Getting the files of Tonic's datasets, where Tonic's own way cannot resume, fails or ends the program."""

import inspect
from pathlib import Path
from typing import Any

from snn.data.io.download import RemoteFile, download, md5_of
from snn.errors import InputError

BY_HAND = {
    "DVSLip": "Tonic cannot download it from Google Drive. Fetch it from {0.base_url}",
    "POKERDVS": "Tonic has no working address for it, and this installation does not include it. Get a copy",
}


def with_our_files(cls: Any) -> type:
    """A subclass of the same name, since Tonic names the dataset's folder after its class."""
    from tonic.dataset import Dataset

    if cls.__name__ in BY_HAND:
        return type(cls.__name__, (cls,), {"_check_exists": _unpack})
    return type(cls.__name__, (cls,), {"download": _download}) if cls.download is Dataset.download else cls


def _download(dataset: Any) -> None:
    archive = Path(dataset.location_on_system, dataset.filename)
    if archive.is_file() and archive.stat().st_size == 0:  # what Tonic leaves of figshare's answer
        archive.unlink()
    if archive.is_file():
        _check(archive, dataset.file_md5)
    # Under the first address, figshare answers a script with an empty 202.
    url = dataset.url.replace("//figshare.com/ndownloader/", "//ndownloader.figshare.com/")
    download([RemoteFile(url, dataset.file_md5, f"{archive.parent.name}/{archive.name}")], archive.parent)
    _extract(archive, archive.parent)


def _unpack(dataset: Any) -> bool:
    """Without an archive, DVSLip would call ``exit``. With one, it would delete it."""
    folder = Path(dataset.location_on_system)
    if any((folder / dataset.folder_name).rglob("*.npy")):
        return True
    included = Path(inspect.getfile(type(dataset).__bases__[0])).with_name(dataset.filename)  # in Tonic's repository
    for archive in (folder / dataset.filename, included):
        if archive.is_file():
            _extract(archive, folder)
            return True
    raise InputError(
        f"{dataset.filename} is missing. {BY_HAND[folder.name].format(dataset)} and put it in {folder}, "
        f"or its recordings in {folder / dataset.folder_name}."
    )


def _check(archive: Path, md5: str) -> None:
    if (found := md5_of(archive)) != md5:
        raise InputError(
            f"{archive} is cut short, or is another file: its MD5 checksum is {found}, not {md5}. "
            "Replace it with a whole copy, or remove it to download it again."
        )


def _extract(archive: Path, folder: Path) -> None:
    from tonic.download_utils import extract_archive

    try:
        extract_archive(str(archive), str(folder))
    except Exception as error:  # Each format fails in its own way.
        raise InputError(f"Cannot unpack {archive} ({error}): give a whole copy, in a folder with room.") from error
