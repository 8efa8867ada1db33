"""Finding run folders, and reading each as plain data."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from snn.config.build import idle_among
from snn.config.options import OBJECT
from snn.config.schema import Settings, flatten, read_settings, spell
from snn.errors import InputError
from snn.neurons.base import Neuron
from snn.neurons.lif import FusedQCFS
from snn.quantization.weights import QUANTIZATION
from snn.registry import GROUPS, PARTS
from snn.runs.checkpoint import LAST
from snn.runs.folder import CONFIG, ERROR, RESULTS, read_config, read_epochs, read_error, read_results, recorded_metrics
from snn.runs.provenance import Provenance
from snn.runs.sweep import Neighbour
from snn.tasks.base import LOSS, Metric, score_keys

FINISHED, SUPERSEDED = "finished", "superseded"
COSTS = ("firing_rate", "energy_pj", "energy_without_spikes_pj", "accumulates", "multiply_accumulates")
"""What every run measures, whatever its task."""
RESOURCES = ("train_seconds", "step_bytes")
"""What training took."""
CONDITIONS = {
    "git_commit": "commits",
    "precision": "precisions",
    "test_samples": "test set sizes",
    "snn_version": "versions of snn",
}
"""What the runs of a group should have in common, though no config holds it."""
SETUP = {"torch": "versions of PyTorch", "device": "devices", "processes": "numbers of processes"}
"""What else may change a result. Runs that differ in it get a warning."""
OF_SPEED = {
    "cpu": "processors",
    "threads": "numbers of threads",
    "backend": "back ends",
    "recompute": "recompute",
    "trainer.measure_memory": "trainer.measure_memory",
}
"""The same for time and memory."""
SYNOPS = "synops"
OF_COST = (*COSTS[1:], SYNOPS)
"""The scores that come from counting operations."""
OF_SPIKES = ("firing_rate", SYNOPS)
"""The scores that mean nothing without spikes."""
THRESHOLD, CHANGE, FIRING = "threshold", "threshold_change", "firing_percent"
FOLDS, FOLD = "data.folds", "data.fold"

_Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_Values = TypeAdapter[Any](_Number | list[_Number] | list[list[_Number]])
_Mean = Annotated[float, BeforeValidator(lambda values: fmean(np.ravel(_Values.validate_python(values))))]
_DAMAGED = "Delete it, and repeat the run's command."


class Run(BaseModel):
    """All that a report knows of a run. The fields from ``metrics`` on are those of its results."""

    folder: Path
    status: str
    reason: str = ""
    """Why it is in no average, or if it is finished why it has no ``curves``."""
    settings: Settings = {}
    seed: int | None = None
    fold: int | None = None
    """Of a cross-validation. Like the seed, it is none of the ``settings``."""
    outdated: bool = False
    """Whether its code or data has since been replaced, in another cell of its sweep."""
    scores: dict[str, _Number] = {}
    """Only those that it recorded."""
    curves: dict[str, Any] = {}
    """An array for each column, from epoch 1 on. It is NaN where an epoch did not record it."""
    spiking: bool = True
    conditions: dict[str, str] = {}
    setup: dict[str, str] = {}
    """What it recorded of ``SETUP`` and ``OF_SPEED``."""

    metrics: tuple[Metric, ...] = ()
    thresholds: dict[str, _Mean] = {}
    neuron_parameters: dict[str, dict[str, _Mean]] = {}
    initial_means: dict[str, _Number] = {}
    without_gradient: dict[str, list[str]] = {}
    firing_rates: dict[str, float] = {}
    cost_left_out: dict[str, list[str]] = {}
    neuron_updates: float | None = None
    epochs: int | None = None
    stopped_early: bool = False
    versions: dict[str, Any] = {}
    hardware: dict[str, Any] = {}
    provenance: Provenance = Provenance()

    @property
    def draw(self) -> tuple[int | None, int | None]:
        """What tells it from the other runs of its group, and pairs it with a baseline's."""
        return self.fold, self.seed

    def curve(self, column: str) -> np.ndarray:
        return self.curves.get(column, np.empty(0))

    def layers(self, tag: str) -> dict[str, float]:
        """Each layer's mean of ``THRESHOLD``, its ``CHANGE``, ``FIRING`` or ``parameter/NAME``, from input to output.

        It is NaN in a layer that lacks the parameter, and where it got no gradient and would pass for a learnt value.
        """
        if tag == FIRING:
            return {layer: 100 * rate for layer, rate in self.firing_rates.items() if self.spiking}
        if tag == CHANGE:
            return {k: v - self.initial_means.get(f"threshold/{k}", np.nan) for k, v in self.layers(THRESHOLD).items()}
        name, means = tag.removeprefix("parameter/"), self.thresholds if tag == THRESHOLD else {}
        if tag != THRESHOLD and name in self.neuron_parameters:
            means = dict.fromkeys(self.firing_rates, math.nan) | self.neuron_parameters[name]
        idle = self.without_gradient.get(name, [])
        return {layer: math.nan if layer in idle else mean for layer, mean in means.items()}

    def by_depth(self, tag: str) -> np.ndarray:
        return np.array(list(self.layers(tag).values()))

    def by_epoch(self, tag: str, depth: int) -> np.ndarray:
        """The curve of one of the ``layers``. It is empty where the mean is NaN, or the run is not so deep."""
        known = {at: layer for at, (layer, mean) in enumerate(self.layers(tag).items()) if not math.isnan(mean)}
        curve = self.curve(column := f"{THRESHOLD if tag == CHANGE else tag}/{known[depth]}" if depth in known else "")
        return np.r_[0, curve - self.initial_means[column]] if tag == CHANGE and len(curve) else curve  # from epoch 0


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """The runs at any depth under ``folders``, each once, however many paths lead to it."""
    unique: dict[Path, Path] = {}
    for folder in folders:
        if folder.is_file() and folder.suffix == ".pt":
            raise InputError(
                f"{folder} is a checkpoint, which holds no scores to report. Score it with snn eval, or give run "
                f"folders: snn train finetune={folder} data=... makes one."
            )
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give a sweep's sweep_dir, or run folders.")
        found = list(_walk(folder, set()))
        if not found:
            raise InputError(f"{folder} holds no runs: there is no {CONFIG} under it. Give a sweep's sweep_dir.")
        for path in found:
            unique.setdefault(path.resolve(), path)
    runs, named = [_read(path) for path in unique.values()], {folder.resolve() for folder in folders}
    _supersede([run for run in runs if run.settings and run.folder.resolve() not in named])
    return runs


def _supersede(runs: Sequence[Run]) -> None:
    """A sweep that is repeated with other code or data trains new cells, and only those count."""
    cells = {run.folder: Neighbour.of(run.folder) for run in runs}
    turns = {folder: cell.turn for folder, cell in cells.items()}
    runs = sorted(runs, key=lambda run: -turns[run.folder])
    first: dict[object, Run] = {}
    for run in runs:
        sweep = _sweep_of(run)
        newer = first.setdefault((sweep, run.draw, frozenset(run.settings.items())), run)
        if overrides := cells[run.folder].overrides:  # The defaults that follow the data may have changed with it.
            namesake = first.setdefault((sweep, frozenset(overrides.items())), run)
            newer = namesake if newer is run and namesake.provenance.data != run.provenance.data else newer
        if turns[newer.folder] > turns[run.folder]:
            changes = " and ".join(run.provenance.changes(newer.provenance)) or "other code or data"
            run.status = SUPERSEDED
            run.reason = f"It was made from {changes} than {newer.folder}. To compare them, list the cells' folders."
    latest: dict[object, Provenance] = {}  # by sweep, of all cells that were asked for after this one
    for run in (run for run in runs if run.status != SUPERSEDED):
        record, later = run.provenance.latest(), latest.get(_sweep_of(run), Provenance())
        run.outdated = bool(record.changes(later))
        latest[_sweep_of(run)] = record | later if turns[run.folder] else later


def _sweep_of(run: Run) -> object:
    """Within it, one cell replaces another. Objects have no names, so those of a loop are no versions of each other."""
    objects = {name: checksum for name, checksum in run.provenance.code.items() if OBJECT in name}
    objects |= run.provenance.data if OBJECT in run.settings.get("data", "") else {}
    return run.folder.parent, frozenset(objects.items())


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in seen:  # A link may lead back up.
        return
    seen.add(real)
    entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    if any(entry.name in (CONFIG, RESULTS, ERROR, LAST) for entry in entries):
        yield folder
    for entry in entries:
        if entry.is_dir() and not entry.name.startswith("."):
            yield from _walk(folder / entry.name, seen)


def _read(folder: Path) -> Run:
    run = Run(folder=folder, status="unfinished", reason=f"It has no {RESULTS}: it is running, or was stopped.")
    finished = (folder / RESULTS).is_file()
    failed = not finished and (folder / ERROR).is_file()
    try:
        if not failed or (folder / CONFIG).exists():  # A refused config is never written.
            config = read_config(folder)
            if type(seed := config.get("seed")) is not int:
                raise InputError(f"{CONFIG} has seed={seed!r}, which is no whole number. Restore the file.")
            settings, run.seed = read_settings(config), seed
            idle = idle_among(GROUPS, settings.get("model", ""), settings.get("rule", ""))
            run.settings = {key: value for key, value in settings.items() if key.partition(".")[0] not in idle}
            folds, fold = run.settings.get(FOLDS, "null"), run.settings.pop(FOLD, "null")
            if (folds, fold) != ("null", "null"):
                if not (folds.isdecimal() and fold.isdecimal() and int(fold) < int(folds) <= 10_000):
                    raise InputError(f"{CONFIG} has {FOLD}={fold} of {FOLDS}={folds}. Restore the file.")
                run.fold = int(fold)
        if finished:
            return _with_results(run, config, read_results(folder))
        if failed:
            run.status, run.reason = "failed", " ".join(read_error(folder).split()) or f"Its {ERROR} is empty."
    except (InputError, OSError) as error:
        run.status, run.reason = "damaged", str(error).replace(f"{folder}{os.sep}", "")
    return run


def _with_results(begun: Run, config: dict[str, Any], results: dict[str, Any]) -> Run:
    metrics, known = recorded_metrics(results), {key: value for key, value in results.items() if value is not None}
    keys = (*score_keys([*metrics, LOSS]), *COSTS, *RESOURCES, "parameters")
    scores = {key: results[key] for key in keys if key in known or key == keys[0]}  # The others may be undefined.
    fields = {key: getattr(begun, key) for key in ("folder", "settings", "seed", "fold")} | {"scores": scores}
    try:
        run = Run.model_validate(known | fields | {"status": FINISHED})
    except ValidationError as error:
        fault = error.errors()[0]
        key = fault["loc"][1] if fault["loc"][0] == "scores" else fault["loc"][0]
        raise InputError(f"{RESULTS} has {fault['input']!r} in {key}: {fault['msg'].lower()}. {_DAMAGED}") from None
    for key in score_keys(metric for metric in metrics if metric.fraction):
        if not 0 <= scores.get(key, 0) <= 1:
            raise InputError(f"{RESULTS} has {key}={scores[key]!r}, which is not from 0 to 1. {_DAMAGED}")

    if isinstance(record := results.get(QUANTIZATION), dict):  # Its config is that of the run that it was made from.
        run.settings[QUANTIZATION] = str(record.get("form"))
    run.spiking = _is_spiking(run)
    # Activations record as their firing rate the share that is not zero, and with no layer there is no rate.
    if not run.spiking or results.get("firing_rates") == {}:
        run.scores.pop("firing_rate", None)
    if run.cost_left_out:  # A part of the work would pass for all of it.
        run.scores = {key: score for key, score in run.scores.items() if key not in OF_COST}
    # An encoder may spike where no neuron does.
    if "accumulates" in run.scores and (run.spiking or scores["accumulates"]):
        run.scores[SYNOPS] = run.scores["accumulates"]
    known["snn_version"] = run.versions.get("snn")
    run.conditions = {key: str(known.get(key) or "unknown") for key in CONDITIONS}
    # The config has only the device that was asked for, such as auto. Only neurons have a back end.
    setup = dict(flatten(config)) | {"device": None, "backend": known.get("backend") if run.spiking else None}
    setup |= run.versions | run.hardware
    run.setup = {key: spell(setup[key]) for key in SETUP | OF_SPEED if setup.get(key) is not None}
    try:
        rows = [] if run.epochs == 0 else read_epochs(run.folder)  # A converted run was not trained.
        run.curves = {key: np.array([row.get(key, math.nan) for row in rows]) for key in set().union(*rows)}
    except InputError as error:
        run.reason = str(error)
    return run


def _is_spiking(run: Run) -> bool:
    """Where no updates of spiking neurons are recorded, other results tell: with no spikes, nothing is accumulated."""
    if run.neuron_updates is not None:
        return run.neuron_updates > 0
    built_in = PARTS["neuron"].get(run.settings.get("neuron", ""))
    if isinstance(built_in, type) and (not issubclass(built_in, Neuron) or built_in is FusedQCFS):
        return False
    silent = bool(run.firing_rates) and not run.scores.get("firing_rate")
    return run.scores.get("accumulates") != 0 or silent or bool(run.thresholds)
