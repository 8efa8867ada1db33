"""Downloads that go on where they broke off, and never leave half a file under its real name."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import requests
from filelock import FileLock
from requests.adapters import HTTPAdapter
from tqdm import tqdm
from urllib3.exceptions import HTTPError
from urllib3.util import Retry

from snn.errors import InputError
from snn.files import remove_partials

MIRROR = "SNN_DATA_MIRROR"  # No key: it belongs to the machine, and a stranger's checkpoint must not choose a host.
CONNECT_SECONDS = 8.0
STALL_SECONDS = 30.0
RETRY = Retry(total=4, connect=1, backoff_factor=1, status_forcelist=(429, 500, 502, 503, 504), raise_on_status=False)

log = logging.getLogger(__name__)


def md5_of(path: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


@dataclass(frozen=True)
class RemoteFile:
    """``path`` is the file's usual place under ``data.root``, and so on a mirror. By default it is the URL's end.

    ``digest`` must give ``md5``. For an archive that its host packs anew each time, it is one of the contents.
    """

    url: str
    md5: str
    path: str = ""
    digest: Callable[[Path], str] = md5_of

    @property
    def name(self) -> str:
        return PurePosixPath(self.path or self.url).name

    def addresses(self) -> list[str]:
        mirror = os.environ.get(MIRROR)
        return [f"{mirror.rstrip('/')}/{self.path or self.name}", self.url] if mirror else [self.url]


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
                _fetch_from_any(remote, folder / remote.name)
    except (OSError, HTTPError) as error:
        urls = "".join(
            f"\n  {remote.url}" + ("" if remote.url.endswith(remote.name) else f" as {remote.name}")
            for remote in missing()
        )
        raise InputError(
            f"Data is missing from {folder}, and the download failed: {_cause(error)}.\n"
            f"Run again to go on from there, name a mirror in {MIRROR}, set data.root to a folder that has the data, "
            f"or fetch these into {folder}:{urls}"
        ) from error


def _fetch_from_any(remote: RemoteFile, path: Path) -> None:
    *mirrors, publisher = remote.addresses()
    for mirror in mirrors:
        try:
            return _fetch(mirror, remote, path)
        except (OSError, HTTPError) as error:
            log.warning("%s did not give %s (%s), so its publisher is asked.", MIRROR, remote.name, _cause(error))
    return _fetch(publisher, remote, path)


def _fetch(url: str, remote: RemoteFile, path: Path) -> None:
    md5 = remote.md5
    part = path.with_name(f".{path.name}.{md5[:8]}.download")  # By its checksum, so that any address can go on with it.
    if part.is_symlink():
        raise OSError(f"{part} is a link, which no download made")
    try:
        with part.open("ab") as file:
            _complete(url, file, path.name)
            file.flush()
            os.fsync(file.fileno())
        if (found := remote.digest(part)) != md5:
            part.unlink()
            raise OSError(f"what came as {path.name} has the MD5 checksum {found}, not {md5}")
        part.replace(path)
    finally:
        if part.is_file() and part.stat().st_size == 0:
            part.unlink()


def _complete(url: str, file: BinaryIO, name: str) -> None:
    """The session retries a request. A body that breaks off is asked for again for as long as that brings more."""
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=RETRY))
        retry = RETRY
        while True:
            before = file.tell()
            headers = {"User-Agent": "snn", "Accept-Encoding": "identity"}
            headers |= {"Range": f"bytes={before}-"} if before else {}
            with session.get(url, headers=headers, stream=True, timeout=(CONNECT_SECONDS, STALL_SECONDS)) as response:
                try:
                    return _append(response, file, name)
                except HTTPError as error:
                    retry = (RETRY if file.tell() > before else retry).increment("GET", url, error=error)
            log.info("%s broke off after %s bytes, and is asked for again.", name, f"{file.tell():,}")
            retry.sleep()


def _append(response: requests.Response, file: BinaryIO, name: str) -> None:
    if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        return  # All of it had come.
    if response.status_code not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
        raise OSError(f"the server answered {response.status_code} {response.reason}, and not with {name}")
    position = file.tell() if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0  # A server may ignore Range.
    total = response.raw.length_remaining and position + response.raw.length_remaining
    pace = 0.1 if sys.stderr.isatty() else 30  # A job's log shows the time left too.
    with tqdm(desc=name, initial=position, total=total, unit="B", unit_scale=True, mininterval=pace, miniters=1) as bar:
        while chunk := response.raw.read1(1 << 16):  # At a break, read would drop what it had gathered.
            file.write(chunk[file.tell() - position :])
            position += len(chunk)
            bar.update(len(chunk))
    if position < file.tell():  # such as a login page
        raise OSError(f"the server sent {position:,} bytes as {name}, fewer than {file.name} holds already")


def _cause(error: BaseException) -> str:
    """The first error of the chain: each layer of the libraries wraps it in a longer text."""
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    return str(error).rstrip(".")
