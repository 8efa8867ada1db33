"""The run folder: its files, and finding out whether it holds this very run."""

import csv
import dataclasses
import io
import itertools
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from snn.config.defaults import Defaults, read_yaml
from snn.config.modules import has_architecture
from snn.config.options import OBJECT, TARGET, targets_in
from snn.config.schema import ARCHITECTURE, Config, Request, differences, listed, parse_config
from snn.errors import InputError
from snn.limits import check_yaml, refuse_nesting
from snn.outputs import RUN, Record, checksum, write_output
from snn.runs import migrate
from snn.runs.checkpoint import BEST, LAST, Checkpoint, read_checkpoint
from snn.runs.transfer import without_effect
from snn.tasks.base import Metric, score_keys

CONFIG, EPOCHS, RESULTS, ERROR, LOG = "config.yaml", "metrics.csv", "results.json", "error.txt", "train.log"
DEFAULTS = "defaults.yaml"
METRICS = "metrics"
"""The key in the results that describes the task's metrics."""
STOPPED = "stopped_early"
"""The key in the results that says whether the run ended before its last update."""
HEADER = "# The config of this snn run.\n"
DEFAULTS_HEADER = "# The defaults that this snn run began under.\n"


def restart_note(job: str) -> Path | None:
    """One for each run of a script. A node's torchrun has the error file ``<folder>/attempt_N/<rank>/error.json``."""
    parents = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
    return parents[2] / f"snn_run_dir-{checksum(job.encode())}" if len(parents) > 3 else None


def known_folder(config: Config, job: str) -> Path | None:
    """``run_dir``, or else the folder that the run had before torchrun restarted it."""
    if config.run_dir is not None:
        return Path(config.run_dir).expanduser()
    return Path(note.read_text(encoding="utf-8")) if (note := restart_note(job)) and note.exists() else None


def new_folder(config: Config) -> Path:
    stem = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{config.model.name}-{config.dataset.name}".replace(f"{OBJECT}.", "")
    names = (Path("checkpoints", stem if copy == 1 else f"{stem}-{copy}") for copy in itertools.count(1))
    while True:
        with suppress(FileExistsError):
            (folder := next(names)).mkdir(parents=True)
            return folder


def inspect(folder: Path, config: Config) -> tuple[dict[str, Any] | None, Checkpoint | None]:
    """The results if this run is finished, or else the checkpoint to go on from, if any. Another run is refused."""
    finished = (folder / RESULTS).exists()
    checkpoint = read_checkpoint(folder / LAST) if (folder / LAST).exists() else None
    if checkpoint is None and not finished and not (folder / BEST).exists():
        return None, None
    saved = checkpoint.spec.config if checkpoint else read_config(folder)
    if _check_same(folder, saved, config) and finished:
        return read_results(folder), None
    if not config.trainer.epochs:  # It has nothing to go on from, and is scored again.
        return None, None
    if checkpoint is None or checkpoint.training is None:
        raise InputError(
            f"run_dir={folder} cannot go on without the {LAST} that it wrote. Give another run_dir, "
            f"with init_from={folder} to keep the weights."
        )
    return None, checkpoint


def changes_from(folder: Path, saved: Mapping[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """The keys that make ``config`` another run than the one saved in ``folder``, with the old and the new value."""
    # Parsing spells out the defaults of a user's part. It imports no code but what the user's own config names.
    old, new = targets_in(saved), targets_in(config.values)
    if changes := {f"{group}.{TARGET}": (old[group], new[group]) for group in old if old[group] != new[group]}:
        return changes
    try:
        values = parse_config(Request(dict(saved), objects=config.objects)).values
    except InputError as error:
        raise InputError(f"In {folder}: {error}") from None
    ignored = without_effect(values, config.values)
    if (module := config.request.module) is not None and has_architecture(module, values["model"].get(ARCHITECTURE)):
        ignored.add(f"model.{ARCHITECTURE}")
    return {key: change for key, change in differences(values, config.values).items() if key not in ignored}


def _check_same(folder: Path, saved: Mapping[str, Any], config: Config) -> bool:
    """Whether the configs agree. False means that the run is extended; any other difference raises."""
    changes = changes_from(folder, saved, config)
    if not changes:
        return True
    # Another option brings other keys, so only its group is named.
    groups = {key.removesuffix(".name"): change for key, change in changes.items() if key.partition(".")[2] == "name"}
    changes = groups | {key: change for key, change in changes.items() if key.partition(".")[0] not in groups}
    cure = "Give the same values to continue it, or another run_dir."
    if extends(changes, config):
        return False
    if _is_longer(changes):
        cure = (
            f"Its schedule depends on the number of epochs, so it cannot be extended. "
            f"To train its weights further, give another run_dir and init_from={folder}."
        )
    raise InputError(f"run_dir={folder} holds a run that differs in {listed(changes)}. {cure}")


def extends(changes: Mapping[str, tuple[Any, Any]], config: Config) -> bool:
    """Whether a run can go on with these ``changes``, for more epochs."""
    return _is_longer(changes) and config.open_ended


def _is_longer(changes: Mapping[str, tuple[Any, Any]]) -> bool:
    return changes.keys() == {"trainer.epochs"} and changes["trainer.epochs"][1] > changes["trainer.epochs"][0]


def write_config(folder: Path, values: Mapping[str, Any]) -> None:
    write_output(folder / CONFIG, (HEADER + yaml.safe_dump(values, sort_keys=False, allow_unicode=True)).encode(), RUN)


def read_error(folder: Path) -> str:
    return migrate.error((folder / ERROR).read_text(encoding="utf-8-sig", errors="replace"))


def read_config(folder: Path) -> dict[str, Any]:
    """The run's config as plain data: nothing in it is resolved or imported."""
    path = folder / CONFIG
    try:
        text = path.read_text(encoding="utf-8-sig")
        check_yaml(path, text)
        values = read_yaml(text) if HEADER in text else None
    except InputError:
        raise
    except (OSError, ValueError, yaml.YAMLError):
        values = None
    if not isinstance(values, dict):
        raise InputError(f"{path} is missing, damaged, or no run's config. Give another folder.")
    return migrate.config(values)


def write_defaults(folder: Path, defaults: Defaults) -> None:
    text = yaml.dump(
        dataclasses.asdict(defaults),
        Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper),
        sort_keys=False,
        default_flow_style=None,
        width=120,
    )
    write_output(folder / DEFAULTS, (DEFAULTS_HEADER + text).encode(), RUN)


def read_defaults(folder: Path) -> Defaults | None:
    """Those under which the run in ``folder`` began, if one has."""
    path = folder / DEFAULTS
    if not any((folder / name).exists() for name in (LAST, BEST, EPOCHS)):
        return None
    if not path.is_file() or DEFAULTS_HEADER not in (text := path.read_text(encoding="utf-8-sig", errors="replace")):
        released = not Record(folder, RUN).has(DEFAULTS) and migrate.unrecorded_outputs(folder, RUN)
        return migrate.old_defaults() if released else None
    try:
        check_yaml(path, text)
        return TypeAdapter(Defaults).validate_python(read_yaml(text))
    except InputError:
        raise
    except (ValueError, yaml.YAMLError):
        raise InputError(f"{path} is damaged. Restore it, or copy that of another run of the same release.") from None


def read_results(folder: Path) -> dict[str, Any]:
    path = folder / RESULTS
    try:
        results = migrate.results(json.loads(path.read_text(encoding="utf-8-sig")))
        scores = score_keys(recorded_metrics(results))
        whole = bool(scores) and {"test_samples", *scores} <= results.keys()
    except RecursionError:
        refuse_nesting(path)
    except (OSError, ValueError, TypeError, AttributeError):
        whole = False
    if not whole:
        raise InputError(f"{path} is damaged. Delete it, and the same command scores the run again.")
    return results


def write_epochs(folder: Path, rows: Sequence[Mapping[str, float]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: None for row in rows for key in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_output(folder / EPOCHS, text.getvalue().encode(), RUN)


def read_epochs(folder: Path) -> list[dict[str, float]]:
    """The rows that the run wrote, one for each epoch. A row lacks what its epoch did not record."""
    try:
        text = (folder / EPOCHS).read_text(encoding="utf-8-sig")
        header, *lines = list(csv.reader(text.splitlines())) or [[]]
        if header[:1] != ["epoch"] or "train_loss" not in header or len(set(header)) < len(header):
            raise ValueError("its first line is not the header that the run wrote")
        if not lines or not text.endswith("\n") or any(len(line) != len(header) for line in lines):
            raise ValueError("it is cut short, or a row does not match the header")
        rows = [{key: float(cell) for key, cell in zip(header, line, strict=True) if cell} for line in lines]
        if [row.get("epoch") for row in rows] != list(range(1, len(rows) + 1)):
            raise ValueError("an epoch is missing, repeated or out of order")
        if not all(math.isfinite(row.get("train_loss", math.nan)) for row in rows):
            raise ValueError("a train_loss is missing or not finite")
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(
            f"{folder / EPOCHS}: {error.strerror if isinstance(error, OSError) else error}. Without it and {RESULTS}, "
            f"the run's command writes both again from {LAST}."
        ) from None
    return [row | {"epoch": int(row["epoch"])} for row in rows]


def recorded_metrics(results: Mapping[str, Any]) -> tuple[Metric, ...]:
    """Those of the run's task, which need not be imported."""
    return tuple(Metric(**fields) for fields in results[METRICS])
