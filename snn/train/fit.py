"""One run, from a config to its results: start it, continue it, or find it finished."""

import dataclasses
import logging
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snn import hardware
from snn.config.build import build_model, build_task, evaluation_size, load_splits, train_only, with_class_weights
from snn.config.defaults import Defaults
from snn.config.matching import spec_of
from snn.config.modules import check_gives_steps, describe_layers
from snn.config.schema import ARCHITECTURE, Config, Request, Source, differences, flatten
from snn.data.batches import Batches
from snn.data.dataset import Dataset, Origin, Split
from snn.errors import InputError
from snn.files import json_bytes, write_text
from snn.interop.porting import check_needs_no_reset
from snn.models import Network
from snn.models.spec import Spec, Targets
from snn.neurons.base import backend_in_use, neuron_layers
from snn.outputs import RUN, write_output
from snn.registry import NETWORK
from snn.runs import folder as folders
from snn.runs import ownership, provenance
from snn.runs.changes import continued
from snn.runs.checkpoint import (
    BEST,
    LAST,
    Checkpoint,
    contents_of,
    load_weights,
    prepare_for,
    read_checkpoint,
    write_checkpoint,
)
from snn.runs.learnt import learnt_by
from snn.runs.migrate import FORMAT
from snn.runs.saved import SavedRun, open_teacher, read_teacher
from snn.runs.transfer import check_changes, transfer, with_fixed_values, with_units
from snn.seeds import derive_seed
from snn.tasks.base import LOSS, Task, score_keys
from snn.train.board import Board
from snn.train.calibration import shape_statistics
from snn.train.checks import check_before_building, check_memory, explaining_out_of_memory
from snn.train.distributed import Processes, join
from snn.train.evaluation import evaluate, final_scores
from snn.train.graphs import CapturedStep, captures
from snn.train.loop import Callback, Loop
from snn.train.monitor import count_parameters, parameter_values, thresholds
from snn.train.pretrained import find_scales, starting_spec
from snn.train.progress import Progress, log_conclusion, log_outputs, log_recipe, log_to_console, log_to_file
from snn.train.start import FOLDERS, configure, defaults_of
from snn.train.step import TrainingStep
from snn.train.teacher import Teacher

_log = logging.getLogger(__name__)


class CallbackError(Exception):
    """A callback has raised its cause, which is the caller's and no failure of the run."""


def train(config: Config, **callbacks: Callback) -> tuple[Path, dict[str, Any], Network | None]:
    """Train to the end, and score the best epoch on the test set.

    Returns the folder and its ``results.json``; and the model, if a callback has made it other than the config's.
    """
    with ExitStack() as stack:
        device = hardware.choose_device(config.device)
        if config.demands_graphs and device.type != "cuda":
            raise InputError(f"cuda_graphs=true needs a CUDA device, but this run is on {device}. Leave it out.")
        stack.enter_context(hardware.algorithms(device, config.deterministic))
        known = folders.known_folder(config, job := _identity(config.request))
        processes = stack.enter_context(join(device, job, known is not None and (known / LAST).exists()))
        defaults = processes.ask_leader(lambda: defaults_of(config.request))
        if not processes.leads and defaults != defaults_of(config.request):  # This node does not see the run's folder.
            config = dataclasses.replace(configure(config.request, defaults), device=config.device)
        stack.enter_context(log_to_console(processes.leads))
        claim = stack.enter_context(ExitStack())

        def open_folder() -> tuple[Path, dict[str, Any] | None, Checkpoint | None]:
            folder = known or folders.new_folder(config)
            claim.enter_context(ownership.claim(folder))
            results, saved = folders.inspect(folder, config)
            saved = continued(folder, config, saved)
            if results is None:
                ownership.check_folder(folder, _events(saved))
            return folder, results, saved

        (folder, results, saved), changed = processes.ask_leader(open_folder), None
        if config.run_dir is None and (note := folders.restart_note(job)):  # Any node may outlive a failure.
            write_text(note, str(folder))
        if results is not None:
            _log.info("This run is already finished, so there is nothing to do.")
        else:
            if processes.leads:
                stack.enter_context(_recording(folder, config, defaults.following(config.request.followed), claim))
            with explaining_out_of_memory(config):
                results, changed = _train(config, device, processes, folder, saved, callbacks)
            # Last, as it says that the run is finished. The other processes wait, since snn.fit goes on to read it.
            processes.ask_leader(partial(write_output, folder / folders.RESULTS, json_bytes(results), RUN))
        log_conclusion(config, folder, results)
        return folder, results, changed


@contextmanager
def _recording(folder: Path, config: Config, defaults: Defaults, claim: ExitStack) -> Iterator[None]:
    """Keep the run's config and log in its folder, and the reason if it fails."""
    (folder / folders.ERROR).unlink(missing_ok=True)
    try:
        with log_to_file(folder):
            if not (folder / LAST).exists():
                folders.write_config(folder, config.values)
            if not ((folder / LAST).exists() and (folder / folders.DEFAULTS).exists()):
                folders.write_defaults(folder, defaults)
            yield
    except CallbackError:
        raise
    except Exception as error:
        with suppress(OSError):  # The disk may be full, and the first error is the one to show.
            if config.run_dir is None and not (folder / LAST).exists():
                claim.close()  # Windows deletes no lock that is held.
                ownership.discard(folder)
            else:
                ownership.write_error(folder, error)
        raise


def _train(
    config: Config,
    device: torch.device,
    processes: Processes,
    folder: Path,
    saved: Checkpoint | None,
    callbacks: Mapping[str, Any],
) -> tuple[dict[str, Any], Network | None]:
    source = None
    if config.init_from is not None and saved is None:
        source = processes.ask_leader(lambda: read_checkpoint(str(config.init_from), config.values["model"]))
    teacher = _load_teacher(config, processes, folder, saved)
    old = saved.spec if saved else starting_spec(config, source)
    dataset, splits, targets = _load_data(config, old, source, teacher, saved)
    check_before_building(config, dataset, len(splits[0]), device, processes.count)
    model = _new_model(config, dataset, targets, source)
    train_only(model.to(device), config.trainer.train_only)
    if saved is None and (source is not None or config.request.module is not None):
        model.preprocess, model.targets = processes.ask_leader(
            lambda: find_scales(model, config, dataset, splits[0], old)
        )
    batched = partial(
        Batches,
        preprocess=model.spec.preprocess,
        batch_size=config.data.batch_size,
        evaluation_size=evaluation_size(config),
        device=device,
        rank=processes.rank,
        world_size=processes.count,
        one_shape=config.compile or config.demands_graphs or config.trainer.sync_norm,
    )
    train, val, test = batched(splits[0]), None if splits[1] is None else batched(splits[1]), batched(splits[2])
    progress = Progress()
    # cuDNN would search anew for each length of a sequence.
    torch.backends.cudnn.benchmark = not config.deterministic and all(s is None or s.lengths is None for s in splits)

    setup = _choose(config, model, device, saved) | hardware.environment(device, processes.count)
    setup["data"], *others = processes.gather(provenance.fingerprints(splits))
    if any(theirs != setup["data"] for theirs in others):  # Unlike processors round features, as of sound, otherwise.
        first, *rest = processes.gather(np.concatenate([split.sketch() for split in splits if split]))
        if not all(each.shape == first.shape and np.allclose(each, first, 1e-3, 0, equal_nan=True) for each in rest):
            raise InputError(f"The processes have read different data. Copy data.root={config.data.root} to each node.")
    record = provenance.of_code(config) | provenance.of_data(config, dataset, setup["data"])
    record |= provenance.of_module(config)
    if source:
        record |= provenance.of_weights(f"init_from={config.init_from}", source)
    if teacher:
        record |= provenance.of_code(teacher.config, NETWORK)
        record |= provenance.of_weights(f"teacher={config.teacher}", teacher.checkpoint)
    model.recompute = config.recompute
    if config.trainer.epochs:
        shape_statistics(model, config)
        if device.type == "cpu":
            check_memory(model, config, setup["precision"], train.samples, processes.count)
    if saved is not None:
        progress = _resume(config, model, folder, saved, setup)
        record = record.after(provenance.recorded(saved.spec.setup))
    setup[provenance.KEY] = dataclasses.asdict(record)
    if config.init_from is not None:
        config = with_fixed_values(config, model)
    model.spec = model.spec.replace(config=config.values, setup=setup)
    if not config.trainer.epochs:
        return _score_as_given(model, config, val, test, processes, folder), None

    teaching = Teacher(teacher, model, config, device, setup["precision"]) if teacher else None
    step_type = CapturedStep if captures(config, train, callbacks.get("on_step") is not None) else TrainingStep
    own = with_class_weights(config, splits[0], len(dataset.classes))
    step = step_type(model, own, device, setup["precision"], processes, teaching if config.distill.weight else None)
    if saved and saved.training:
        step.update.load_state_dict(saved.training)
    _log.info(
        f"{config.model.name} ({count_parameters(model):,} parameters) on {config.dataset.name} "
        f"({train.samples:,} to train on): T={config.timesteps}, {device}, {setup['precision']}, "
        f"{setup['backend']} back end. Run folder: {folder}"
    )
    log_recipe(config, train.steps, step.update.descends)
    with ExitStack() as stack:
        board = None
        if processes.leads:
            (folder / folders.RESULTS).unlink(missing_ok=True)  # An extended run is no longer finished.
            folders.write_config(folder, config.values)
            board = stack.enter_context(closing(Board(folder, _events(saved), progress.step, model, step.task.metrics)))
        loop = Loop(config, step, train, val, processes, folder, board, progress, **callbacks)
        loop.fit()
        return _score_best_epoch(loop, test), model if loop.changed else None


def _load_teacher(config: Config, processes: Processes, folder: Path, saved: Checkpoint | None) -> SavedRun | None:
    if config.teacher is not None:
        return open_teacher(processes.ask_leader(lambda: read_teacher(config, folder, saved)), config)
    # One config file may serve a teacher and its student, and a sweep may have teacher=null among its values.
    typed = [key for key, source in config.request.sources.items() if source is Source.GIVEN]
    idle = [key for key in typed if key.startswith("distill.")]
    if idle and "teacher" not in typed and saved is None:
        raise InputError(f"{idle[0]} has no effect without a teacher. Give teacher=RUN, or leave that key out.")
    return None


def _load_data(
    config: Config, old: Spec | None, source: Checkpoint | None, teacher: SavedRun | None, saved: Checkpoint | None
) -> tuple[Dataset, tuple[Split, Split | None, Split], Targets]:
    """The dataset; its training, validation and test splits; and what the model's outputs are to stand for."""
    if saved:
        dataset, train, val, test = load_splits(config, old, own=saved.spec.learnt)
    else:
        earlier = {
            f"{'finetune' if config.finetune else 'init_from'}={config.init_from}": source and source.spec,
            f"teacher={config.teacher}": teacher and teacher.checkpoint.spec,
            "The given model": None if config.request.module is None else spec_of(config.request.module),
        }
        records = [learnt_by(name, spec, config) for name, spec in earlier.items() if spec]
        dataset, train, val, test = load_splits(
            config, old, adapts=bool(source and config.trainer.epochs), sources=dict(ChainMap(*records[::-1]))
        )
    for key in ("select", "patience"):
        if val is None and getattr(config.trainer, key):
            raise InputError(f"trainer.{key} needs a validation split. Give data.val_fraction=0.1, or leave it out.")
    if not config.trainer.epochs:  # Weights with no record may have learnt from all that came with the training split.
        if not (old and "data" in old.setup) and (dataset.test_fraction or config.data.folds):
            raise InputError(
                "trainer.epochs=0 would draw its test split from samples that these weights may have learnt from. "
                "Give data with a test split of its own, such as (train, test), and no data.folds."
            )
        if val and not ((old and old.learnt and len(old.learnt.validated)) or Origin.of(val).validates.all()):
            learnt = dataclasses.replace(dataset.learnt, validated=dataset.learnt.validated[:0])
            dataset = dataclasses.replace(dataset, learnt=learnt)  # No later run counts them as held out either.
    targets = config.bare_task.describe(train)
    targets = targets if old is None else with_units(targets, dataset.classes, old)
    config.data.augment(len(dataset.classes)).check(dataset.train, dataset.preprocess)
    if dataset.note:
        _log.info(dataset.note)
    log_outputs(
        dataset.classes,
        {"regression": "target(s)", "multilabel": "label(s)", "own": "output(s)"}.get(targets.task, "classes"),
    )
    return dataset, (train, val, test), targets


def _new_model(config: Config, dataset: Dataset, targets: Targets, source: Checkpoint | None) -> Network:
    """With the seed's weights, or with those of ``init_from``."""
    torch.manual_seed(derive_seed(config.seed, "weights"))
    model = build_model(config, dataset.input_shape, len(dataset.classes))
    check_needs_no_reset(model)
    layers = None
    if ARCHITECTURE in config.values["model"]:
        with suppress(InputError):  # It has code of its own, so whoever loads it gives the module again.
            layers = describe_layers(model)
    model.spec = model.spec.replace(
        layers=layers,
        learnt=dataset.learnt,
        classes=tuple(dataset.classes),
        preprocess=dataset.preprocess,
        targets=targets,
        sequence=dataset.train.sequence,
        padded=dataset.train.lengths is not None,
    )
    check_gives_steps(model)
    if source is not None:
        prepare_for(model, source.state_dict)
        transfer(model, config, source, config.init_skip, trains=config.trainer.epochs > 0)
        check_changes(model, config, source)
        _log.info("The weights come from %s%s.", source.path, "".join(f", not its {key}" for key in config.init_skip))
    return model


def _score_best_epoch(loop: Loop, test: Batches) -> dict[str, Any]:
    """Load its weights into the model, and return the run's results, which TensorBoard gets too."""
    config, task, progress, processes = loop.config, loop.step.task, loop.progress, loop.processes
    model, best = loop.step.model, loop.folder / BEST
    load_weights(model, processes.ask_leader(lambda: read_checkpoint(best).state_dict), best)
    results = results_of(model, task, test, model.spec.setup, progress, processes)
    results[folders.STOPPED] = loop.cut_short or len(progress.epochs) < config.trainer.epochs
    if loop.board is not None:
        scores = {key: results[key] for key in (*score_keys(task.metrics), "firing_rate", "energy_pj")}
        loop.board.conclude(config.values, {key: v for key, v in scores.items() if v is not None}, progress.step)
        folders.write_epochs(loop.folder, progress.epochs)
    return results


def _score_as_given(
    model: Network, config: Config, val: Batches | None, test: Batches, processes: Processes, folder: Path
) -> dict[str, Any]:
    """A run of no epochs: its checkpoint and its results."""
    task, setup = build_task(config, model), model.spec.setup
    results = results_of(model, task, test, setup, Progress(), processes) | {folders.STOPPED: False}
    if val and len(model.spec.learnt.validated):
        means = evaluate(model, task, val, setup["precision"], processes).means
        results |= {f"val_{name}": mean for name, mean in means.items() if f"val_{name}" in results}
    if processes.leads:
        write_checkpoint(folder / BEST, contents_of(model.spec, model))
        folders.write_config(folder, config.values)
    return results


def _choose(config: Config, model: Network, device: torch.device, saved: Checkpoint | None) -> dict[str, Any]:
    """The precision and the back end. What ``auto`` chose at a run's start holds while the device can do it."""
    before = saved.spec.setup if saved else {}
    precision = hardware.precision_again(before, config.precision, device)
    if before.get("device") == device.type and before["backend"] == "reference":
        for layer in neuron_layers(model).values():  # The convolutions choose for themselves, as they did at the start.
            if hasattr(layer, "backend"):
                layer.backend = "reference"
    return {"device": device.type, "precision": precision, "backend": backend_in_use(model, device)}


def _resume(config: Config, model: Network, folder: Path, saved: Checkpoint, setup: dict[str, Any]) -> Progress:
    if saved.spec.setup["data"] != setup["data"]:
        where = "that is given" if provenance.is_fileless(config.dataset) else f"under data.root={config.data.root}"
        raise InputError(
            f"The data {where} is not the data that run_dir={folder} began with. "
            f"Give the same data, or another run_dir and init_from={folder}."
        )
    load_weights(model, saved.state_dict, folder / LAST)
    progress = Progress.from_state_dict((saved.training or {})["progress"])
    _log.info("Resuming %s at step %d, in epoch %d.", folder, progress.step, len(progress.epochs) + 1)
    before = {key: value for key, value in saved.spec.setup.items() if key != provenance.KEY}
    shared = dict(flatten(before)).keys() & dict(flatten(setup)).keys()
    changed = {key: pair for key, pair in differences(before, setup).items() if key in shared}
    listed = ", ".join(f"{key} ({old}, now {new})" for key, (old, new) in changed.items())
    if listed:
        progress.warn(f"Resumed at step {progress.step} with another {listed}: not bit for bit the same.")
    return progress


def _events(saved: Checkpoint | None) -> dict[str, int]:
    return saved.training["events"] if saved and saved.training else {}


def _identity(request: Request) -> str:
    """What a scheduler's tasks share if they are one run. Each has its own card, and may have its own time."""
    folder = None if request.values.get("sweep_dir") else request.values.get("run_dir")
    return repr([folder, *(leaf for leaf in flatten(request.values) if leaf[0] not in (*FOLDERS, "device"))])


def results_of(
    model: Network, task: Task, test: Batches, setup: Mapping[str, Any], progress: Progress, processes: Processes
) -> dict[str, Any]:
    """The contents of ``results.json``. A model that was not trained has a ``progress`` of no epochs."""
    best = progress.epochs[progress.best_epoch - 1] if progress.epochs else {}
    return {
        "format": FORMAT,
        **final_scores(model, task, test, setup["precision"], processes),
        **{f"val_{metric.name}": best.get(f"val_{metric.name}") for metric in (*task.metrics, LOSS)},
        "best_epoch": progress.best_epoch,
        "epochs": len(progress.epochs),
        **({"train_seconds": sum(row["seconds"] for row in progress.epochs)} if progress.epochs else {}),
        **({} if progress.step_bytes is None else {"step_bytes": progress.step_bytes}),
        "thresholds": {name: value.tolist() for name, value in thresholds(model).items()},
        "neuron_parameters": parameter_values(model),
        "initial_means": progress.initial_means,
        "without_gradient": progress.without_gradient or {},
        **{key: value for key, value in setup.items() if key != "data"},
        "warnings": progress.warnings,
        "parameters": count_parameters(model),
    }
