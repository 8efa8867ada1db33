"""Finding run folders, and reading each as plain data."""

import dataclasses
import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from snn.config.schema import flatten, read_settings
from snn.errors import InputError
from snn.neurons.base import Neuron
from snn.neurons.converted import FusedQCFS
from snn.registry import PARTS
from snn.report.settings import Settings, spell
from snn.runs import provenance
from snn.runs.checkpoint import LAST
from snn.runs.folder import CONFIG, ERROR, RESULTS, STOPPED, read_config, read_error, read_results, recorded_metrics
from snn.runs.provenance import Provenance, digest
from snn.tasks.base import Metric, score_keys

FINISHED = "finished"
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
    **{"cpu": "processors", "threads": "numbers of threads", "backend": "back ends"},
    **{key: key for key in ("recompute", "trainer.measure_memory")},
}
"""The same for time and memory."""
SYNOPS = "synops"
OF_SPIKES = ("firing_rate", SYNOPS)
"""The scores that mean nothing without spikes."""


@dataclass(frozen=True)
class Run:
    folder: Path
    status: str
    reason: str = ""
    """Why it is in no average."""
    settings: Settings = field(default_factory=dict)
    seed: int | None = None
    metrics: tuple[Metric, ...] = ()
    """Its task's."""
    scores: dict[str, float] = field(default_factory=dict)
    """Only those that it recorded."""
    thresholds: list[float] = field(default_factory=list)
    """Each layer's mean, from input to output. NaN where it was to be learnt, and got no gradient."""
    neuron_parameters: dict[str, list[float]] = field(default_factory=dict)
    """The same for the neurons' other parameters, by name. NaN also in a layer that has no such parameter."""
    without_gradient: frozenset[tuple[str, str]] = frozenset()
    """The name and the layer of each that got none."""
    uncounted: frozenset[str] = frozenset()
    """The kinds of work that its energies leave out, such as ``matmul``."""
    stopped_early: bool = False
    trained: bool = True
    """A converted run was not, and so has no curves."""
    spiking: bool = True
    conditions: dict[str, str] = field(default_factory=dict)
    setup: dict[str, str] = field(default_factory=dict)
    """What it recorded of ``SETUP`` and ``OF_SPEED``."""
    provenance: Provenance = field(default_factory=Provenance)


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
    return [_read(path) for path in unique.values()]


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
    """All that a report knows of a run, but for its curves, is read here."""
    finished = (folder / RESULTS).is_file()
    failed = not finished and (folder / ERROR).is_file()
    settings, seed = {}, None
    try:
        if not failed or (folder / CONFIG).exists():  # A refused config is never written.
            config = read_config(folder)
            settings, seed = read_settings(config), _seed(folder, config)
        if finished:
            return Run(folder, FINISHED, "", settings, seed, **_measurements(config, read_results(folder), settings))
        if failed:
            error = read_error(folder)
            return Run(folder, "failed", " ".join(error.split()) or f"Its {ERROR} is empty.", settings, seed)
    except (InputError, OSError) as error:
        return Run(folder, "damaged", str(error).replace(f"{folder}{os.sep}", ""), settings, seed)
    return Run(folder, "unfinished", f"It has no {RESULTS}: it is running, or was stopped.", settings, seed)


def _seed(folder: Path, config: Mapping[str, Any]) -> int:
    if type(seed := config.get("seed")) is not int:
        raise InputError(f"{folder / CONFIG} has seed={seed!r}, which is no whole number. Restore the file.")
    return seed


def _items(values: Any) -> list[Any]:
    return values if values and isinstance(values, list) else [values]


def _is_spiking(neuron: str | None, results: Mapping[str, Any]) -> bool:
    """A user's class is never imported, so there the results tell: with no spikes, nothing is accumulated."""
    built_in = PARTS["neuron"].get(str(neuron))
    if isinstance(built_in, type) and (not issubclass(built_in, Neuron) or built_in is FusedQCFS):
        return False
    silent = bool(results.get("firing_rates")) and not results.get("firing_rate")
    return results.get("accumulates") != 0 or silent or bool(results.get("thresholds"))


def _setup(config: Mapping[str, Any], results: Mapping[str, Any], spiking: bool) -> dict[str, str]:
    found = dict(flatten(config)) | {"device": None}  # The config has only what was asked for, such as auto.
    found["backend"] = results.get("backend") if spiking else None  # Only neurons have one.
    for node in (results.get("versions"), results.get("hardware")):
        found |= node if isinstance(node, dict) else {}
    return {key: spell(found[key]) for key in SETUP | OF_SPEED if found.get(key) is not None}


def _measurements(config: Mapping[str, Any], results: dict[str, Any], settings: Settings) -> dict[str, Any]:
    metrics = recorded_metrics(results)
    fractions = score_keys(metric for metric in metrics if metric.fraction)

    def number(key: str, value: Any) -> float:
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            cause = "is no finite number"
        elif key in fractions and not 0 <= value <= 1:
            cause = "is not from 0 to 1"
        else:
            return float(value)
        raise InputError(f"{RESULTS} has {key}={value!r}, which {cause}. Delete it, and repeat the run's command.")

    recorded = [
        key
        for key in (*score_keys(metrics), *COSTS, *RESOURCES, "parameters")
        if key.startswith("test_") or results.get(key) is not None
    ]

    def table(key: str, value: Any, kind: type = object) -> dict[str, Any]:
        if isinstance(value or {}, dict) and all(isinstance(item, kind) for item in (value or {}).values()):
            return value or {}
        raise InputError(f"{RESULTS} has {key}, but not by name and layer. Delete it, and repeat the run's command.")

    def mean(key: str, name: str, layer: str, values: Any) -> float:
        value = fmean(number(key, value) for row in _items(values) for value in _items(row))
        return math.nan if (name, layer) in idle else value

    listed = table("without_gradient", results.get("without_gradient"), list)
    idle = frozenset((name, str(layer)) for name, layers in listed.items() for layer in layers)
    thresholds = table("thresholds", results.get("thresholds"))
    parameters = table("neuron_parameters", results.get("neuron_parameters"), dict)
    depth = table("firing_rates", results.get("firing_rates"))
    uncounted = table("cost_left_out", results.get("cost_left_out"), list)
    version = {"snn_version": versions.get("snn")} if isinstance(versions := results.get("versions"), dict) else {}
    spiking = _is_spiking(settings.get("neuron"), results)
    # Without spikes, a run records as its firing rate the share of activations that are not zero.
    scores = {key: number(key, results[key]) for key in recorded if spiking or key != "firing_rate"}
    if "accumulates" in scores and (spiking or scores["accumulates"]):  # An encoder may spike where no neuron does.
        scores[SYNOPS] = scores["accumulates"]
    return {
        "metrics": metrics,
        "scores": scores,
        "spiking": spiking,
        "setup": _setup(config, results, spiking),
        "thresholds": [mean("thresholds", "threshold", *layer) for layer in thresholds.items()],
        "neuron_parameters": {
            name: [
                mean("neuron_parameters", name, layer, layers[layer]) if layer in layers else math.nan
                for layer in depth | layers
            ]
            for name, layers in parameters.items()
        },
        "without_gradient": idle,
        "uncounted": frozenset(str(work) for works in uncounted.values() for work in works),
        "trained": results.get("epochs") != 0,
        "stopped_early": results.get(STOPPED) is True,
        "conditions": {key: str((results | version).get(key) or "unknown") for key in CONDITIONS},
        "provenance": provenance.recorded(results),
    }


CODE, DATA = "code_version", "data_version"


def with_versions(runs: Sequence[Run]) -> list[Run]:
    """The runs with a setting for the version of each module or dataset that occurs in several."""
    contested_code = _contested(run.provenance.code for run in runs)
    contested_data = _contested(run.provenance.data for run in runs)
    defaults = _defaults(runs)
    versioned = []
    for run in runs:
        inherited = {key: value for target in run.settings.values() for key, value in defaults.get(target, {}).items()}
        settings = run.settings | {key: value for key, value in inherited.items() if key not in run.settings}
        for key, own, contested in (
            (CODE, run.provenance.code, contested_code),
            (DATA, run.provenance.data, contested_data),
        ):
            if checksums := [own[name] for name in sorted(contested & own.keys())]:
                settings[key] = digest(checksums)
        versioned.append(dataclasses.replace(run, settings=settings))
    return versioned


def _contested(records: Iterable[Mapping[str, str]]) -> set[str]:
    values = defaultdict(set)
    for record in records:
        for name, value in record.items():
            values[name].add(value)
    return {name for name, seen in values.items() if len(seen) > 1}


def _defaults(runs: Sequence[Run]) -> dict[str, dict[str, str]]:
    """By ``_target_``, those on which the runs agree. They complete the config of a run that has no record."""
    records = defaultdict(list)
    for run in runs:
        for target, values in run.provenance.defaults.items():
            records[target].append({key: spell(value) for key, value in values.items()})
    contested = {target: _contested(each) for target, each in records.items()}
    return {
        target: {key: value for record in each for key, value in record.items() if key not in contested[target]}
        for target, each in records.items()
    }
