"""Files: written so that nobody ever sees half of one, and read so that no code in them runs."""

import errno
import glob
import json
import os
import re
import shlex
import sys
import time
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from snn.errors import InputError

_PARTIAL = ".partial"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_IN_USE = (5, 32)  # what Windows answers when a file that is open is to be replaced, moved or deleted


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The system names the file when it cannot open one, but not when the disk fills up afterwards."""
    try:
        yield
    except OSError as error:
        if error.errno in _FULL and (error.filename is None or str(error.filename).endswith(_PARTIAL)):
            error.filename = str(path)
        raise


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """For a file that the user has named."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}): check the path.") from None


def patiently(change: Callable[..., object], *paths: Path) -> object:
    """Move or delete a file. On Windows that must wait for whoever has it open, as a virus scanner has a new one."""
    for pause in (0.02, 0.1, 0.4, 1.5, 3, 0):
        try:
            return change(*paths)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE:
                raise
            time.sleep(pause)
    raise PermissionError(f"{paths[-1]} is read-only, or open in another program: close that.")


def shell_word(text: str) -> str:
    """Quoted for a command that the user is to paste. Windows' cmd knows only double quotes."""
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w+:./\\-]+", text) else '"' + text.replace('"', '""') + '"'


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces ``path`` once it is whole and on disk. On an error ``path`` stays as it was."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_PARTIAL}")
    try:
        with writing(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        patiently(os.replace, partial, path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path, name: str) -> None:
    """Delete what killed writes left of the file ``name``. Hold a lock against other writers."""
    for partial in folder.glob(f".{glob.escape(name)}.*{_PARTIAL}"):
        if re.fullmatch(r"\.[0-9a-f]+", partial.suffixes[-2]):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def json_bytes(value: Any) -> bytes:
    return f"{json.dumps(value, indent=2)}\n".encode()


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_bytes(value).decode())


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "snn"


def read_tensors(path: Path, allowed: Sequence[Any] = ()) -> dict[str, Any]:
    """The dict in a ``torch.save`` file, on the CPU. Only tensors, plain values and ``allowed`` are unpickled."""
    import torch  # Writing a file needs none of it.

    if not path.is_file():
        raise InputError(f"{path} is not a file: check the path.")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums.
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
        with torch.serialization.safe_globals(list(allowed)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # A damaged file fails in many ways.
        if name := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path} holds a pickled Python object ({name[1]}), which could run code, so it was not loaded. "
                "Ask its author for a file with only tensors and plain values."
            ) from None
        raise InputError(f"{path} is damaged, or is no PyTorch checkpoint. Copy it again, or use another.") from None
    if not isinstance(contents, dict):
        raise InputError(f"{path} holds a {type(contents).__name__}, but a checkpoint is a dict.")
    return contents
