"""Which files in a run's or a sweep's folder are its own, and holding the folder. No other file is changed."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from snn.errors import InputError, NotFiniteError
from snn.files import remove_partials
from snn.outputs import (
    RECORD,
    RUN,
    Record,
    check_outputs,
    checksum,
    file_checksum,
    may_replace,
    set_aside,
    write_output,
)
from snn.runs.checkpoint import BEST, LAST
from snn.runs.folder import CONFIG, DEFAULTS, EPOCHS, ERROR, LOG, RESULTS
from snn.runs.migrate import unrecorded_outputs

_FILES = (CONFIG, DEFAULTS, LAST, BEST, EPOCHS, RESULTS, ERROR)
_LOCK, _SWEEP_FILE, _SWEEP = ".lock", "multirun.yaml", "sweep"
_EVENTS = re.compile(r"events\.out\.tfevents\.\d+\..+\.\d+\.\d+\.(?P<start>\d+)")
"""TensorBoard's name, with the time, host, process and a count, and then the step at which the file starts."""
_BY_NAME = "-"
"""In place of a checksum, for events: they grow, and no other file has their name."""
_CURE = "Give another run_dir"


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder against other runs. The system lets go of it however the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        released = _released(folder)
        if not ((folder / RESULTS).is_file() and (released or Record(folder, RUN))):  # A finished run is only read.
            _check(folder, (), released)
        lock = locked(folder / _LOCK, _CURE).acquire(timeout=0)
    except Timeout:
        raise InputError(f"run_dir={folder} is in use by another run. Wait for it, or give another.") from None
    except OSError as error:
        raise InputError(f"Cannot write to run_dir={folder}: {error.strerror}. Give another folder.") from None
    with lock:
        for name in _FILES:
            remove_partials(folder, name)
        yield


def locked(path: Path, cure: str) -> FileLock:
    """A lock on ``path``, not yet acquired. Taking one may empty or delete the file."""
    check_outputs([(path, RUN)], cure, through=False, allowed=[path] if _is_lock(path) else [])
    return FileLock(path)


def check_folder(folder: Path, events: Collection[str]) -> None:
    """Refuse a claimed folder in which a run would change what is not its own. ``events`` are its checkpoint's.

    Call it before the first write, since it puts a run that has no record on record.
    """
    released = _released(folder)
    _check(folder, events, released)
    Record(folder, RUN).add({path.name: _checksum(path) for path in released})


def claim_sweep(folder: Path, text: str) -> None:
    """Hydra is about to write ``text``, its config as YAML, into the sweep's folder."""
    path, record = folder / _SWEEP_FILE, Record(folder, _SWEEP)
    known = record.has(path.name) or unrecorded_outputs(folder, _SWEEP)
    check_outputs([(path, _SWEEP)], "Give another sweep_dir", through=False, allowed=[path] if known else [])
    if not may_replace(path, _SWEEP):  # No refusal: Hydra writes in place, so a kill or a second sweep can garble it.
        set_aside(path)
    folder.mkdir(parents=True, exist_ok=True)
    record.add({path.name: checksum(text.replace("\n", os.linesep).encode())})


def record_log(folder: Path, text: str) -> None:
    """The run's log is about to begin with ``text``."""
    Record(folder, RUN).add({LOG: checksum(text.encode().splitlines()[0])})


def record_events(path: Path) -> None:
    Record(path.parent, RUN).add({path.name: _BY_NAME})


def event_files(folder: Path) -> set[Path]:
    """Those that are named as a run's are."""
    return {path for path in folder.iterdir() if _EVENTS.fullmatch(path.name)}


def is_lost_attempt(path: Path, step: int) -> bool:
    """Whether these events, which no checkpoint lists, are of an attempt that began at ``step`` or later."""
    name = _EVENTS.fullmatch(path.name)
    return name is not None and int(name["start"]) >= step and Record(path.parent, RUN).has(path.name, _BY_NAME)


def write_error(folder: Path, error: Exception) -> None:
    """Leave the reason of a failure in a claimed folder, unless another's file has that name."""
    Record(folder, RUN).add({path.name: _checksum(path) for path in _released(folder)})
    if may_replace(folder / ERROR, RUN, through=False):
        kind = "" if isinstance(error, InputError | NotFiniteError) else f"{type(error).__name__}: "
        write_output(folder / ERROR, f"{kind}{error}\n".encode(errors="backslashreplace"), RUN)


def discard(folder: Path) -> None:
    """Remove a folder that was made for a run that never began. It stays if anything else has been put in it."""
    record = Record(folder, RUN)
    for path in (folder / CONFIG, folder / DEFAULTS, folder / LOG, *event_files(folder)):
        if path.is_file() and (not path.stat().st_size or record.has(path.name, _checksum(path))):
            path.unlink()
    for name in (_LOCK, RECORD):
        (folder / name).unlink(missing_ok=True)
    folder.rmdir()


def _check(folder: Path, events: Collection[str], released: Collection[Path]) -> None:
    record, log, lock = Record(folder, RUN), folder / LOG, folder / _LOCK
    listed = [folder / name for name in events]
    allowed = [*released, *listed, record.path, *([lock] if _is_lock(lock) else [])]
    if record or released:  # The run goes on from it, edited or not, and a fault in it gets its own message.
        allowed.append(folder / LAST)
        if (folder / LAST).exists():  # An edited config is then set aside, and the defaults are only read.
            allowed += [folder / CONFIG, folder / DEFAULTS]
    if log.is_file() and (not log.stat().st_size or record.has(LOG, _checksum(log))):
        allowed.append(log)
    paths = [*(folder / name for name in _FILES), log, lock, record.path, *listed]
    check_outputs([(path, RUN) for path in paths], _CURE, through=False, allowed=allowed)


def _checksum(path: Path) -> str:
    """The log is only added to, so its first line stands for it."""
    if path.name == LOG:
        with path.open("rb") as file:
            return checksum(file.readline().rstrip(b"\r\n"))
    return _BY_NAME if _EVENTS.fullmatch(path.name) else file_checksum(path)


def _is_lock(path: Path) -> bool:
    """It is empty, or on a file system without locks has the holder's process and host."""
    try:  # Windows lets nobody read a lock that is held, not even its holder.
        return not path.stat().st_size or bool(re.match(rb"\d+\n\S+\n", path.read_bytes()))
    except OSError as error:
        return isinstance(error, FileNotFoundError)  # Another process may take it at any moment.


def _released(folder: Path) -> list[Path]:
    return [] if Record(folder, RUN) else unrecorded_outputs(folder, RUN)
