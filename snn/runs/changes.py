"""Whether the run in a folder was made from today's code, data, teacher and initial weights."""

from contextlib import suppress
from pathlib import Path

from snn.config.build import load_splits
from snn.config.schema import Config
from snn.errors import InputError
from snn.registry import NETWORK
from snn.runs import provenance
from snn.runs.checkpoint import BEST, LAST, Checkpoint, read_checkpoint
from snn.runs.folder import RESULTS, changes_from, extends, read_config, read_results
from snn.runs.provenance import Provenance
from snn.runs.saved import open_teacher


def holds(folder: Path, config: Config) -> bool:
    """Whether a cell that has begun is today's run of ``config``, or has nothing to lose by becoming it."""
    try:
        saved = read_checkpoint(folder / LAST) if (folder / LAST).exists() else None
        if saved is None and not (folder / RESULTS).exists():
            return True
        changes = changes_from(folder, saved.spec.config if saved else read_config(folder), config)
        if changes and not extends(changes, config):
            return False
        return _is_blank(folder, saved) or not _changes(folder, config, saved)
    except InputError:  # The trainer says what is damaged.
        return True


def continued(folder: Path, config: Config, saved: Checkpoint | None) -> Checkpoint | None:
    """``saved``, unless the run must start anew. One that has learnt from something else than today's is refused."""
    if not (changes := _changes(folder, config, saved)):
        return saved
    if _is_blank(folder, saved):  # It failed early, and the cause has been mended.
        return None
    finished = (folder / RESULTS).exists() and saved is None
    other = "" if finished else f", with init_from={folder} to keep the weights"
    own_code = not _changes(folder, config, saved, code=False)
    accept = f" If the change does not matter to this run, add {provenance.IGNORE}=true." * own_code
    raise InputError(
        f"run_dir={folder} {'was made from' if finished else 'began with'} {' and '.join(changes)}. Restore that, or "
        f"for today's result give another run_dir{other}.{accept}"
    )


def _is_blank(folder: Path, saved: Checkpoint | None) -> bool:
    """A run is saved before its first step."""
    return not (folder / RESULTS).exists() and bool(saved and saved.training and not saved.training["progress"]["step"])


def _changes(folder: Path, config: Config, saved: Checkpoint | None, *, code: bool = True) -> list[str]:
    """In words. What is gone counts as unchanged: a finished run needs none of it."""
    if saved is None and not (folder / RESULTS).exists():
        return []
    then = provenance.recorded(read_results(folder) if (folder / RESULTS).exists() or not saved else saved.spec.setup)
    code = code and not config.ignore_code_changes
    now = provenance.of_module(config) | (provenance.of_code(config) if code else Provenance())
    if config.init_from is not None:
        with suppress(InputError):
            source = read_checkpoint(config.init_from, config.values["model"])
            now |= provenance.of_weights(f"init_from={config.init_from}", source)
    if config.teacher is not None:
        with suppress(InputError):
            teacher = read_checkpoint(config.teacher)
            now |= provenance.of_weights(f"teacher={config.teacher}", teacher)
            if code and then.versions().keys() - now.versions().keys():  # The rest may be the teacher's.
                now |= provenance.of_code(open_teacher(teacher, config).config, NETWORK)
    changes = now.changes(then.latest())
    return [*changes, *["other data"] * _has_other_data(folder, config, saved, then)]


def _has_other_data(folder: Path, config: Config, saved: Checkpoint | None, then: Provenance) -> bool:
    if not config.has_own_data or (then.files and then.files == provenance.of_files(config)):
        return False
    spec = (saved or read_checkpoint(folder)).spec if any((folder / name).exists() for name in (BEST, LAST)) else None
    if not (then.data or (spec and "data" in spec.setup)):
        return False
    try:
        dataset, *splits = load_splits(config, spec, own=spec and spec.learnt)
    except (InputError, OSError):  # Unless it is gone, it no longer fits the run.
        root = Path(config.data.root).expanduser()
        return provenance.is_fileless(config.dataset) or root.is_file() or any(root.glob("*"))
    fingerprints = provenance.fingerprints(splits)
    if not then.data:  # 0.1.0 had them only in its checkpoints.
        return bool(spec and spec.setup["data"] != fingerprints)
    return {*provenance.of_data(config, dataset, fingerprints).data.values()} != {*then.data.values()}
