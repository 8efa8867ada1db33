"""Downloads that fail within seconds without a network, and never leave half a file under its real name."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from multiprocessing.pool import ThreadPool
from pathlib import Path
from urllib.request import build_opener

from filelock import FileLock
from tqdm import tqdm

from snn.errors import InputError
from snn.files import atomic_write, remove_partials

CONNECT_SECONDS = 8.0
STALL_SECONDS = 30.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RemoteFile:
    url: str
    md5: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def download(remotes: Sequence[RemoteFile], folder: Path) -> None:
    """Fetch those of ``remotes`` that ``folder`` lacks. A second process waits for the first, and uses its files."""

    def missing() -> list[RemoteFile]:
        return [remote for remote in remotes if not (folder / remote.name).is_file()]

    if not missing():
        return
    for path in (folder, *folder.parents):
        if path.is_file():
            raise InputError(f"{path} is a file, and data.root must be a folder: give the one that holds the data.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        log.info("Downloading %s to %s", ", ".join(remote.name for remote in missing()), folder)
        with FileLock(folder / ".download.lock"):
            for remote in missing():
                remove_partials(folder, remote.name)
                _fetch(remote, folder / remote.name)
    except (OSError, HTTPException) as error:
        urls = "".join(f"\n  {remote.url}" for remote in missing())
        raise InputError(
            f"Data is missing from {folder}, and the download failed: {error}.\n"
            f"Try again, set data.root to a folder that has the data, or fetch these into {folder}:{urls}"
        ) from error


def _fetch(remote: RemoteFile, path: Path) -> None:
    # On a thread, since a socket's timeout leaves out the name lookup, and starts anew for each address.
    with ThreadPool(1) as pool:
        opening = pool.apply_async(build_opener().open, (remote.url, None, STALL_SECONDS))
        opening.wait(CONNECT_SECONDS)
    if not opening.ready():
        raise TimeoutError(f"no answer within {CONNECT_SECONDS:g} seconds")
    digest = hashlib.md5(usedforsecurity=False)
    with opening.get() as response, atomic_write(path) as file:
        size = response.length
        with tqdm.wrapattr(response, "read", total=size, desc=remote.name, disable=None) as body:
            while chunk := body.read(1 << 16):
                file.write(chunk)
                digest.update(chunk)
        if size is not None and file.tell() < size:
            raise OSError(f"{remote.name} broke off after {file.tell():,} of {size:,} bytes")
        if digest.hexdigest() != remote.md5:
            raise OSError(f"what came as {remote.name} has the MD5 checksum {digest.hexdigest()}, not {remote.md5}")
