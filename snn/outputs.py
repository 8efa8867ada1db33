"""What a command may write: an output replaces only an earlier one of its kind that nobody has changed since.

Each folder has a record of the outputs that were written into it. A kind is a word, such as ``"scores"``.
"""

import hashlib
import itertools
import logging
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from snn.errors import InputError
from snn.files import atomic_write, writing

RECORD = ".snn-written"
RUN = "run"
"""The kind of the files of a run folder."""

_log = logging.getLogger(__name__)


class Record:
    """The files of one kind that were written into a folder: a line of kind, name and checksum for each version.

    Lines are only added, so processes side by side need no lock. A line is added before its file appears, so a kill
    leaves no output unrecorded. No line names the folder, which can therefore be copied or moved.
    """

    def __init__(self, folder: Path, kind: str) -> None:
        self.path, self.kind = folder / RECORD, kind

    def __bool__(self) -> bool:
        return f"\n{self.kind} " in self._text()

    def has(self, name: str, checksum: str = "") -> bool:
        """That version of the file, or with no checksum any."""
        return self._line(name, checksum) in self._text()

    def add(self, checksums: Mapping[str, str]) -> None:
        known = self._text()
        lines = [line for name, checksum in checksums.items() if (line := self._line(name, checksum)) not in known]
        if lines and not self.path.is_symlink():
            # In a shared folder it may be another user's. The output then counts as the user's own.
            with suppress(PermissionError), writing(self.path), self.path.open("ab", buffering=0) as file:
                file.write("".join(lines).encode())
                os.fsync(file.fileno())

    def _line(self, name: str, checksum: str) -> str:
        """It begins with its line break, so that a line which was cut short cannot spoil it."""
        return f"\n{self.kind} {quote(os.fsencode(name))} {checksum}"

    def _text(self) -> str:
        try:
            return "\n" + self.path.read_text("ascii", "replace")
        except OSError:
            return ""


def checksum(contents: bytes | memoryview) -> str:
    return hashlib.sha256(contents).hexdigest()


def file_checksum(path: Path, algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def check_outputs(
    outputs: Iterable[tuple[Path, str]],
    cure: str,
    *,
    force: bool | None = None,
    flag: str = "--force",
    inputs: Iterable[Path] = (),
    through: bool = True,
    allowed: Collection[Path] = (),
) -> None:
    """Refuse, with the files named, unless each path may get an output of its kind. Call it before any work is done.

    ``cure`` says how to write elsewhere. ``force``, which the user gives as ``flag``, allows any file but ``inputs``
    to be replaced; it is None where there is no such choice. ``through`` is as in ``may_replace``. The regular files
    among ``allowed`` pass without a record.
    """
    foreign, seen, kept = [], set(), [path for path in inputs if path.exists()]
    for path, kind in outputs:
        if not (through and _is_stream(path)):
            target = Path(os.path.realpath(path)) if through else path
            if obstacle := "two outputs would go there" if target in seen else _obstacle(target, kept):
                raise InputError(f"Cannot write {path}: {obstacle}. {cure}.")
            seen.add(target)
        if not (force or (path in allowed and _is_regular(path)) or may_replace(path, kind, through=through)):
            foreign.append(f"{path} (a link)" if path.is_symlink() else str(path))
    if foreign:
        verb, them = ("are", "them") if foreign[1:] else ("is", "it")
        forcing = "" if force is None else f", or add {flag} to replace {them}"
        raise InputError(
            f"{', '.join(foreign)} {verb} in the way: edited, or not on record as what snn writes there. "
            f"{cure}, or move {them}{forcing}."
        )


def may_replace(path: Path, kind: str, *, through: bool = True) -> bool:
    """Whether writing ``path`` loses nothing but an earlier output.

    With ``through`` the user chose the path, so a link stands for its target, and a stream or an empty file has
    nothing to lose. Without, only a regular file that is on record will do.
    """
    if through and _is_stream(path):
        return True
    path = Path(os.path.realpath(path)) if through else path
    if not os.path.lexists(path):  # Asked first, since another process may write it at any moment.
        return True
    try:
        if _is_regular(path):
            record, empty = Record(path.parent, kind), through and not path.stat().st_size
            # The record is read again after the file, which another process may be replacing.
            return empty or (record.has(path.name) and record.has(path.name, file_checksum(path)))
    except OSError:
        pass
    return not os.path.lexists(path)


def write_output(path: Path, contents: bytes | memoryview, kind: str, *, force: bool = False) -> None:
    """Write through a link, a pipe or a device. A regular file is replaced whole or not at all, and recorded.

    Without ``force``, a file that has become the user's since ``check_outputs`` is set aside first.
    """
    if (descriptor := _descriptor(path)) is not None:
        sys.stdout.flush()
        # Opened anew, a file behind ``>>`` would be emptied.
        with writing(path), open(descriptor, "wb", closefd=False) as stream:
            stream.write(contents)
    elif path.exists() and not path.is_file():
        with writing(path):
            path.write_bytes(contents)
    else:
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as file:
            file.write(contents)
            Record(target.parent, kind).add({target.name: checksum(contents)})
            if not force and not may_replace(target, kind):
                set_aside(target)


def remove_output(path: Path, kind: str) -> None:
    """Delete ``path`` if it is an earlier output."""
    if may_replace(path, kind, through=False):
        path.unlink(missing_ok=True)


def set_aside(path: Path) -> None:
    """Keep a file that may hold the user's work under a free name, and say so."""
    names = (path.with_name(f"{path.name}.bak{number if number > 1 else ''}") for number in itertools.count(1))
    with suppress(FileNotFoundError):  # Another process has done it.
        kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        _log.warning("%s may hold your edits, so it is kept as %s.", path, kept.name)


def printing_beside(path: Path | None) -> AbstractContextManager[Any]:
    """If ``path`` is the standard output, keep that for the file alone, and print to the standard error."""
    return redirect_stdout(sys.stderr) if path and _descriptor(path) == 1 else nullcontext()


def _is_regular(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _obstacle(target: Path, inputs: Iterable[Path]) -> str | None:
    """What no flag overcomes."""
    if target.is_dir():
        return "it is a folder"
    if target.is_symlink() and target == Path(os.path.realpath(target)):
        return "its links form a circle"
    if target.exists() and any(target.samefile(path) for path in inputs):
        return "it is an input of this command, or the run's checkpoint"
    folder = next(parent for parent in target.absolute().parents if parent.exists())
    if not folder.is_dir():
        return f"{folder} is not a folder"
    return None if os.access(folder, os.W_OK) else f"{folder} is read-only"


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device() or _descriptor(path) is not None


def _descriptor(path: Path) -> int | None:
    """The number of the open file that a path such as ``/dev/stdout`` or ``/dev/fd/3`` names."""
    if not path.exists():  # Nor does a circle of links.
        return None
    if os.path.realpath(path.parent) == os.path.realpath("/dev/fd") and path.name.isdecimal():
        return int(path.name)
    return _descriptor(path.parent / path.readlink()) if path.is_symlink() else None
