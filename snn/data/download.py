"""Published files: fetching them, reading their archives, and naming one that is damaged.

A download goes on where it broke off, and never leaves half a file under its real name.
"""

import gzip
import importlib
import logging
import os
import re
import sys
import tarfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np
import torch
from filelock import FileLock

from snn.data.dataset import Split
from snn.errors import InputError
from snn.files import patiently, writing
from snn.outputs import file_checksum

MIRROR = "SNN_DATA_MIRROR"  # No key: it belongs to the machine, and a stranger's checkpoint must not choose a host.
CONNECT_SECONDS = 8.0
STALL_SECONDS = 30.0
BACKOFF_SECONDS = 1.0
PASSING_FAULTS = (429, 500, 502, 503, 504)
WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body)", re.IGNORECASE)

log = logging.getLogger(__name__)
md5_of = partial(file_checksum, algorithm="md5")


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
                _fetch_from_any(remote, folder / remote.name)
    except OSError as error:
        urls = "".join(f"\n  {r.url}" + ("" if r.url.endswith(r.name) else f" as {r.name}") for r in missing())
        raise InputError(
            f"Data is missing from {folder}, and the download failed: {_cause(error)}.\n"
            f"Run again to go on from there, name a mirror in {MIRROR}, set data.root to a folder that has the data, "
            f"or fetch these into {folder}:{urls}"
        ) from error


def _fetch_from_any(remote: RemoteFile, path: Path) -> None:
    if mirror := os.environ.get(MIRROR):
        try:
            return _fetch(f"{mirror.rstrip('/')}/{remote.path or remote.name}", remote, path)
        except OSError as error:
            log.warning("%s did not give %s (%s), so its publisher is asked.", MIRROR, remote.name, _cause(error))
    return _fetch(remote.url, remote, path)


def _fetch(url: str, remote: RemoteFile, path: Path) -> None:
    part = path.with_name(f".{path.name}.{remote.md5[:8]}.download")  # Any address can go on with it.
    if part.is_symlink():
        raise OSError(f"{part} is a link, which no download made")
    try:
        with writing(part), part.open("ab") as file:
            _complete(url, file, path.name)
            file.flush()
            os.fsync(file.fileno())
        if (found := remote.digest(part)) != remote.md5:
            part.unlink()
            raise OSError(f"what came as {path.name} has the MD5 checksum {found}, not {remote.md5}")
        patiently(os.replace, part, path)
    finally:
        if part.is_file() and part.stat().st_size == 0:
            part.unlink()


def _complete(url: str, file: BinaryIO, name: str) -> None:
    """The session retries a request. A body that breaks off is asked for again for as long as that brings more."""
    import requests
    from requests.adapters import HTTPAdapter
    from urllib3.exceptions import HTTPError
    from urllib3.util import Retry

    retry = fresh = Retry(
        total=4, connect=1, backoff_factor=BACKOFF_SECONDS, status_forcelist=PASSING_FAULTS, raise_on_status=False
    )
    try:
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, HTTPAdapter(max_retries=fresh))
            while True:
                before = file.tell()
                headers = {"User-Agent": "snn", "Accept-Encoding": "identity"}
                headers |= {"Range": f"bytes={before}-"} if before else {}
                with session.get(url, headers=headers, stream=True, timeout=(CONNECT_SECONDS, STALL_SECONDS)) as answer:
                    try:
                        return _append(answer, file, name)
                    except HTTPError as error:
                        retry = (fresh if file.tell() > before else retry).increment("GET", url, error=error)
                log.info("%s broke off after %s bytes, and is asked for again.", name, f"{file.tell():,}")
                retry.sleep()
    except HTTPError as error:  # Those of requests are OSErrors already.
        raise OSError from error


def _append(response: Any, file: BinaryIO, name: str) -> None:
    from tqdm import tqdm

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


def damaged(file: Path | str, cause: str) -> InputError:
    return InputError(f"{file} {cause}. Replace it with a whole copy, or remove the dataset to download it again.")


def check_not_web_page(file: Path | str, content: bytes) -> None:
    """Login portals and error pages get saved under the name of the file that was asked for."""
    if WEB_PAGE.match(content):
        raise damaged(file, "is a web page, not data")


def checked_split(file: Path | str, images: np.ndarray, labels: np.ndarray, num_classes: int) -> Split:
    """A copy of ``images`` and ``labels`` as a split. ``file`` is where the labels came from."""
    if len(labels) != len(images):
        raise damaged(file, f"has {len(labels):,} labels for {len(images):,} images")
    if len(labels) == 0:
        raise damaged(file, "holds no samples")
    if len(wrong := labels[(labels < 0) | (labels >= num_classes)]):
        raise damaged(file, f"has the label {wrong[0]}, but the classes are 0 to {num_classes - 1}")
    return Split(torch.from_numpy(images.copy()), torch.from_numpy(labels.astype(np.int64)))


def read_matching(archive: Path, wanted: Callable[[str], object]) -> dict[str, bytes]:
    """The contents of the files whose names are ``wanted``, by their names without the folders."""
    with archive.open("rb") as file:
        check_not_web_page(archive, file.read(1024))
    found = {}
    try:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            for member in tar:
                name = PurePosixPath(member.name).name
                if wanted(name) and member.isfile() and (content := tar.extractfile(member)):
                    found[name] = content.read()
            while stream.read(1 << 20):  # gzip checks its CRC only at the very end
                pass
    except (EOFError, gzip.BadGzipFile, zlib.error, tarfile.TarError) as error:
        raise damaged(archive, f"is cut short or corrupt ({error})") from error
    return found


def require(module: str, command: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"This dataset needs {module.partition('.')[0]} ({error}). Install it: {command}") from None
