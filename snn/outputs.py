"""What a command may write: an output replaces only an earlier output of its kind, which is known by its content."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from snn.errors import InputError
from snn.files import atomic_write

Kind = Callable[[Path], bool]
"""Whether a regular file is an earlier output, also of an earlier release. It may raise for a file that is not."""


def check_outputs(
    outputs: Iterable[tuple[Path, Kind]],
    cure: str,
    *,
    force: bool | None = None,
    flag: str = "--force",
    inputs: Iterable[Path] = (),
    through: bool = True,
) -> None:
    """Refuse, with the files named, unless every output may be written. Call it before any work is done.

    ``cure`` says how to write elsewhere. ``force``, which the user gives as ``flag``, allows any file but ``inputs``
    to be replaced; it is None where there is no such choice. ``through`` is as in ``may_replace``.
    """
    foreign, seen, kept = [], set(), [path for path in inputs if path.exists()]
    for path, kind in outputs:
        if not (through and _is_stream(path)):
            target = Path(os.path.realpath(path)) if through else path
            if obstacle := "two outputs would go there" if target in seen else _obstacle(target, kept):
                raise InputError(f"Cannot write {path}: {obstacle}. {cure}.")
            seen.add(target)
        if not force and not may_replace(path, kind, through=through):
            foreign.append(f"{path} (a link)" if path.is_symlink() else str(path))
    if foreign:
        verb, them = ("are", "them") if foreign[1:] else ("is", "it")
        forcing = "" if force is None else f", or add {flag} to replace {them}"
        raise InputError(
            f"{', '.join(foreign)} {verb} in the way, and not what snn writes there. {cure}, or move {them}{forcing}."
        )


def may_replace(path: Path, kind: Kind, *, through: bool = True) -> bool:
    """Whether writing ``path`` loses nothing but an earlier output.

    With ``through`` the user chose the path, so a link stands for its target, and a stream or an empty file has
    nothing to lose. Without, only a regular file of the ``kind`` will do.
    """
    if path.is_symlink() and not through:
        return False
    if not path.exists() or (through and _is_stream(path)):
        return True
    try:
        return path.is_file() and ((through and not path.stat().st_size) or kind(path))
    except Exception:  # A reader fails in many ways on a file of another format.
        return not path.exists()


def write_output(path: Path, contents: bytes) -> None:
    """Write through a link, a pipe or a device. A regular file is replaced whole or not at all."""
    if (descriptor := _descriptor(path)) is not None:
        sys.stdout.flush()
        with open(descriptor, "wb", closefd=False) as stream:  # Opened anew, a file behind ``>>`` would be emptied.
            stream.write(contents)
    elif path.exists() and not path.is_file():
        path.write_bytes(contents)
    else:
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as file:
            file.write(contents)


def printing_beside(path: Path | None) -> AbstractContextManager[Any]:
    """If ``path`` is the standard output, keep that for the file alone, and print to the standard error."""
    return redirect_stdout(sys.stderr) if path and _descriptor(path) == 1 else nullcontext()


def head(path: Path) -> bytes:
    """Enough to know a file by, however large it is."""
    with path.open("rb") as file:
        return file.read(2**16)


def begins(pattern: str) -> Kind:
    """The kind of text whose start matches ``pattern``. An editor's byte-order mark and line ends do not count."""
    return lambda path: bool(re.match(pattern, head(path).decode("utf-8-sig", "replace").replace("\r\n", "\n")))


def json_with(*choices: set[str]) -> Kind:
    """The kind of JSON object, or list of objects, that has all the keys of one of ``choices``."""

    def kind(path: Path) -> bool:
        if not begins(r"[\s\[]*\{")(path):
            return False
        value = json.loads(path.read_bytes())
        objects = value if isinstance(value, list) else [value]
        return any(all(keys <= each.keys() for each in objects) for keys in choices)

    return kind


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
