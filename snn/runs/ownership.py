"""Which files in a run's folder are the run's own, and holding the folder. No other file is changed."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from snn.errors import InputError, NotFiniteError
from snn.files import remove_partials, write_text
from snn.outputs import Kind, begins, check_outputs, head, may_replace
from snn.runs.checkpoint import BEST, LAST, read_checkpoint
from snn.runs.folder import CONFIG, EPOCHS, ERROR, ERROR_MARK, ERROR_NOTE, LOG, RESULTS, read_config, read_results

_LOCK = ".lock"
_EVENTS = re.compile(r"events\.out\.tfevents\.\d+\..+\.\d+\.\d+\.(?P<start>\d+)")
"""TensorBoard's name, with the time, host, process and a count, and then the step at which the file starts."""
_LOG_LINE = re.compile(rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (INFO|WARNING) ")
_CURE = "Give another run_dir"
_is_epochs = begins(r"\n\Z|epoch,(.*,)?train_loss,.*learning_rate,.*seconds")
# An exception's name, a refusal of one line, or a failed download.
_is_unmarked_error = begins(r"[A-Z]\w*: |.*[.?]\n\Z|Data is missing from |Cannot load or download ")
# On a file system without locks, filelock writes the holder's process and host.
_is_lock = begins(r"\Z|\d+\n\S+\n")


@contextmanager
def claim(folder: Path, *, cell: bool) -> Iterator[None]:
    """Hold the folder against other runs. The system lets go of it however the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not ((folder / RESULTS).is_file() and _holds_a_run(folder)):  # A finished run may only be read.
            check_folder(folder, {}, cell=cell)
        lock = locked(folder / _LOCK, _CURE).acquire(timeout=0)
    except Timeout:
        raise InputError(f"run_dir={folder} is in use by another run. Wait for it, or give another.") from None
    except OSError as error:
        raise InputError(f"Cannot write to run_dir={folder}: {error.strerror}. Give another folder.") from None
    with lock:
        for name in (CONFIG, LAST, BEST, EPOCHS, RESULTS, ERROR):
            remove_partials(folder, name)
        yield


def locked(path: Path, cure: str) -> FileLock:
    """A lock on ``path``, not yet acquired. Taking one may empty or delete the file."""
    check_outputs([(path, _is_lock)], cure, through=False)
    return FileLock(path)


def check_folder(folder: Path, events: Mapping[str, int], *, cell: bool) -> None:
    """Refuse a folder in which a run would change what is not its own. ``events`` are those of its checkpoint."""
    begun = _holds_a_run(folder)  # The config comes first, so without one the others only look like a run's.
    kinds: dict[str, Kind] = {
        CONFIG: _is_config,
        LAST: lambda _: begun,  # It is read before it is replaced, and a fault in it gets its own message.
        BEST: lambda path: begun and _is_checkpoint(path),
        EPOCHS: lambda path: begun and _is_epochs(path),
        RESULTS: lambda _: begun and bool(read_results(folder)),
        LOG: lambda path: not path.stat().st_size or (begun and bool(_LOG_LINE.search(path.read_bytes()))),
        ERROR: lambda path: _is_error(path, cell),
        _LOCK: _is_lock,
    }
    # Another tool's events may stay. Another run's would later pass for this one's.
    kinds |= {path.name: lambda _: begun for path in event_files(folder) if path.name in events or _has_steps(path)}
    check_outputs([(folder / name, kind) for name, kind in kinds.items()], _CURE, through=False)


def event_files(folder: Path) -> set[Path]:
    """Those that are named as a run's are."""
    return {path for path in folder.iterdir() if _EVENTS.fullmatch(path.name)}


def is_lost_attempt(path: Path, step: int) -> bool:
    """Whether these events are of an attempt that began at ``step`` or later, and whose checkpoints are gone."""
    name = _EVENTS.fullmatch(path.name)
    return name is not None and int(name["start"]) >= step and _has_steps(path)


def write_error(folder: Path, error: Exception, *, cell: bool = False) -> None:
    """Leave the reason of a failure, unless another's file has that name."""
    if may_replace(folder / ERROR, lambda path: _is_error(path, cell), through=False):
        kind = "" if isinstance(error, InputError | NotFiniteError) else f"{type(error).__name__}: "
        write_text(folder / ERROR, f"{kind}{error}\n{ERROR_MARK}")


def discard(folder: Path) -> None:
    """Remove a folder that was made for a run that never began. It stays if anything else has been put in it."""
    for path in (folder / CONFIG, folder / LOG, folder / _LOCK, *event_files(folder)):
        path.unlink(missing_ok=True)
    folder.rmdir()


def _holds_a_run(folder: Path) -> bool:
    for name, kind in ((CONFIG, _is_config), (LAST, _is_checkpoint)):
        with suppress(InputError):
            if (folder / name).is_file() and kind(folder / name):
                return True
    return False


def _is_config(path: Path) -> bool:
    return bool(read_config(path.parent))


def _is_checkpoint(path: Path) -> bool:
    return bool(read_checkpoint(path))


def _has_steps(path: Path) -> bool:
    return path.is_file() and b"train/images_per_second" in head(path)


def _is_error(path: Path, cell: bool) -> bool:
    if path.read_bytes().endswith(ERROR_MARK.encode()):
        return True
    # Release 0.1.0 left no mark. It wrote beside a config that lacks the note, or alone in a sweep's refused cell.
    config = path.with_name(CONFIG)
    if config.is_file():
        expected = _is_config(config) and ERROR_NOTE.encode() not in head(config)
    else:
        expected = cell and {other.name for other in path.parent.iterdir()} <= {ERROR, _LOCK}
    return expected and _is_unmarked_error(path)
