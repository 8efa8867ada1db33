"""One run, from a config to its results: start it, continue it, or find it finished."""

import dataclasses
import logging
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from snn import hardware
from snn.analysis.names import printable
from snn.config.building import build_model
from snn.config.schema import Config, differences, flatten
from snn.config.selection import train_only
from snn.config.splits import load_splits
from snn.data import Batches, Preprocess
from snn.errors import InputError
from snn.files import write_json
from snn.models import Network
from snn.neurons.base import backend_in_use, neuron_layers
from snn.runs import folder as folders
from snn.runs import ownership, provenance
from snn.runs.checkpoint import BEST, LAST, find_checkpoint, load_weights, read_checkpoint
from snn.runs.inherited import describe_changes, with_fixed_values
from snn.runs.provenance import Provenance
from snn.runs.transfer import transfer
from snn.seeds import derive_seed
from snn.tasks.base import Task, score_keys, spell_scores
from snn.train import origins
from snn.train.board import Board
from snn.train.captured import CapturedStep
from snn.train.checks.statistics import StatisticsCheck
from snn.train.distributed import Processes, join
from snn.train.evaluation import final_scores
from snn.train.loop import Loop
from snn.train.memory_check import check_memory, explaining_out_of_memory
from snn.train.messages import log_to_console, log_to_file
from snn.train.monitor import parameter_values, thresholds
from snn.train.progress import Progress
from snn.train.step import TrainingStep

_log = logging.getLogger(__name__)


def train(config: Config) -> dict[str, Any]:
    """Train to the end, score the best epoch on the test set, and return what ``results.json`` holds."""
    device = hardware.choose_device(config.device)
    if config.cuda_graphs and device.type != "cuda":
        raise InputError(f"cuda_graphs=true needs a CUDA device, but this run is on {device}. Leave it out.")
    with ExitStack() as stack:
        stack.enter_context(hardware.algorithms(device, config.deterministic))
        processes = stack.enter_context(join(device, _identity(config)))
        stack.enter_context(log_to_console(processes.leads))

        def open_folder() -> tuple[Path, dict[str, Any] | None, dict[str, Any] | None]:
            folder, cell = folders.choose_folder(config), config.sweep_dir is not None
            stack.enter_context(ownership.claim(folder, cell=cell))
            results, saved = folders.inspect(folder, config)
            if results is None:
                ownership.check_folder(folder, saved["training"]["events"] if saved else {}, cell=cell)
            return folder, results, saved

        folder, results, saved = processes.ask_leader(open_folder)
        if results is not None:
            _log.info("This run is already finished, so there is nothing to do.")
            if processes.leads:
                origins.check_finished(config, folder, results)
        else:
            if processes.leads:
                stack.enter_context(_recording(folder, config))
            with explaining_out_of_memory(config):
                results = _train(config, device, processes, folder, saved)
        _conclude(config, folder, results)
        return results


@contextmanager
def _recording(folder: Path, config: Config) -> Iterator[None]:
    """Keep the run's config and log in its folder, and the reason if it fails."""
    (folder / folders.ERROR).unlink(missing_ok=True)
    try:
        with log_to_file(folder):
            if not (folder / LAST).exists():
                folders.write_config(folder, config.values)
            yield
    except Exception as error:
        with suppress(OSError):  # The disk may be full, and the first error is the one to show.
            if config.run_dir is None and not (folder / LAST).exists():
                ownership.discard(folder)
            else:
                ownership.write_error(folder, error)
        raise


def _train(
    config: Config, device: torch.device, processes: Processes, folder: Path, saved: dict[str, Any] | None
) -> dict[str, Any]:
    source = None
    if config.init_from is not None and saved is None:
        source = processes.ask_leader(lambda: (path := find_checkpoint(str(config.init_from)), read_checkpoint(path)))
    dataset, *splits = load_splits(config, Preprocess(**saved["preprocess"]) if saved else None)
    config.data.augment(len(dataset.classes)).check(dataset.train, dataset.preprocess)
    if dataset.note:
        _log.info(dataset.note)
    _log.info("%d classes: %s", len(dataset.classes), _listed(dataset.classes))
    batched = partial(Batches, batch_size=config.data.batch_size, rank=processes.rank, world_size=processes.count)
    train, val, test = (
        None if split is None else batched(split, dataset.preprocess, device=device) for split in splits
    )
    assert train is not None
    assert test is not None

    torch.manual_seed(derive_seed(config.seed, "weights"))
    model = build_model(config, dataset.input_shape, len(dataset.classes))
    model.classes, model.preprocess = dataset.classes, dataset.preprocess
    progress = Progress()
    if source is not None:
        transfer(model, config, source[1], source[0], config.init_skip, trains=True)
        if changes := describe_changes(model, config, source[1], source[0]):
            progress.warn(changes)
        _log.info("The weights come from %s%s.", source[0], "".join(f", not its {key}" for key in config.init_skip))
    train_only(model.to(device), config.trainer.train_only)

    setup = _choose(config, model, device, saved) | hardware.environment(device, processes.count)
    setup["data"] = provenance.fingerprints(splits)
    record = provenance.with_data(provenance.of_code(config), config, setup["data"])
    origins.check_sweep(config, folder, record)
    model.recompute = config.recompute
    if device.type == "cpu":
        check_memory(model, config, setup["precision"], train.samples, processes.count)
    if saved is not None:
        progress = _resume(config, model, folder, saved, setup, record)
        record = record.after(provenance.recorded(saved["setup"]))
    setup[provenance.KEY] = dataclasses.asdict(record)
    if config.init_from is not None:
        config = with_fixed_values(config, model)
    step_type = CapturedStep if config.cuda_graphs and not config.compile else TrainingStep
    step = step_type(model, config, device, setup["precision"], processes)
    if saved is not None:
        step.update.load_state_dict(saved["training"])
    parameters = sum(parameter.numel() for parameter in model.parameters())
    _log.info(
        f"{config.model.name} ({parameters:,} parameters) on {config.dataset.name} ({train.samples:,} to train on): "
        f"T={config.timesteps}, {device}, {setup['precision']}, {setup['backend']} back end. Run folder: {folder}"
    )

    with ExitStack() as stack:
        board = None
        if processes.leads:
            (folder / folders.RESULTS).unlink(missing_ok=True)  # An extended run is no longer finished.
            folders.write_config(folder, config.values)
            events = saved["training"]["events"] if saved else {}
            board = stack.enter_context(closing(Board(folder, events, progress.step)))
        Loop(config, step, train, val, processes, folder, board, setup, progress).fit()
        statistics = StatisticsCheck(config, step.task, train, setup["precision"], processes, progress)
        statistics.look(step.update.scored, len(progress.epochs))

        load_weights(model, processes.ask_leader(lambda: read_checkpoint(folder / BEST)["state_dict"]), folder / BEST)
        statistics.look(model, progress.best_epoch)
        results = _results(model, step.task, test, setup, progress, processes) | {"parameters": parameters}
        if board is not None:
            keys = [*score_keys(step.task.metrics), "firing_rate", "energy_pj"]
            scores = {f"final/{key}": results[key] for key in keys}
            board.conclude(config.values, {tag: v for tag, v in scores.items() if v is not None}, progress.step)
    if processes.leads:  # Last of all, since this file says that the run is finished.
        write_json(folder / folders.RESULTS, results)
    return results


def _choose(config: Config, model: Network, device: torch.device, saved: Mapping[str, Any] | None) -> dict[str, Any]:
    """The precision and the back end. What ``auto`` chose at a run's start holds while the device can do it."""
    before = saved["setup"] if saved else {}
    precision = hardware.precision_again(before, config.precision, device)
    if before.get("device") == device.type and before["backend"] == "reference":
        for layer in neuron_layers(model).values():  # The convolutions choose for themselves, as they did at the start.
            if hasattr(layer, "backend"):
                layer.backend = "reference"
    return {"device": device.type, "precision": precision, "backend": backend_in_use(model, device)}


def _resume(
    config: Config, model: Network, folder: Path, saved: Mapping[str, Any], setup: dict[str, Any], record: Provenance
) -> Progress:
    if saved["setup"]["data"] != setup["data"]:
        raise InputError(
            f"The data under data.root={config.data.root} is not the data that run_dir={folder} began with. "
            f"Give the same data, or another run_dir and init_from={folder}."
        )
    load_weights(model, saved["state_dict"], folder / LAST)
    progress = Progress.from_state_dict(saved["training"]["progress"])
    _log.info("Resuming %s at step %d, in epoch %d.", folder, progress.step, len(progress.epochs) + 1)
    before = {key: value for key, value in saved["setup"].items() if key != provenance.KEY}
    listed = ", ".join(f"{key} ({old}, now {new})" for key, (old, new) in differences(before, setup).items())
    if listed:
        progress.warn(f"Resumed at step {progress.step} with another {listed}: not bit for bit the same.")
    if changes := record.changes(provenance.recorded(saved["setup"]).latest()):
        progress.warn(f"Resumed at step {progress.step} with {' and '.join(changes)}: its result is that of neither.")
    return progress


def _identity(config: Config) -> str:
    """What a scheduler's tasks share if they are one run. Each has its own card, and may have its own time."""
    folder = config.run_dir if config.sweep_dir is None else None
    return repr(
        [folder, *(leaf for leaf in flatten(config.values) if leaf[0] not in ("run_dir", "sweep_dir", "device"))]
    )


def _listed(classes: Sequence[str], most: int = 20) -> str:
    return printable(", ".join([*classes[:most], *(["..."] if classes[most:] else [])]))


def _results(
    model: Network, task: Task, test: Batches, setup: Mapping[str, Any], progress: Progress, processes: Processes
) -> dict[str, Any]:
    best = progress.epochs[progress.best_epoch - 1]
    return {
        **final_scores(model, task, test, setup["precision"], processes),
        **{f"val_{metric.name}": best.get(f"val_{metric.name}") for metric in task.metrics},
        folders.METRICS: [dataclasses.asdict(metric) for metric in task.metrics],
        "best_epoch": progress.best_epoch,
        "epochs": len(progress.epochs),
        "train_seconds": sum(row["seconds"] for row in progress.epochs),
        "thresholds": {name: value.tolist() for name, value in thresholds(model).items()},
        "neuron_parameters": parameter_values(model),
        "without_gradient": progress.without_gradient or {},
        **{key: value for key, value in setup.items() if key != "data"},
        "warnings": progress.warnings,
    }


def _conclude(config: Config, folder: Path, results: Mapping[str, Any]) -> None:
    metrics = folders.recorded_metrics(results)
    validated = results[f"val_{metrics[0].name}"] is not None
    chosen = f"validation {spell_scores(metrics[:1], results, 'val_')}" if validated else "the last"
    _log.info(
        f"Test {spell_scores(metrics, results, 'test_')} on {results['test_samples']:,} samples "
        f"(epoch {results['best_epoch']}, {chosen})."
    )
    _log.info("Run folder:  %s", folder)
    if config.sweep_dir is not None:
        _log.info("Report:      %s report %s\n", _command("snn"), shlex.quote(config.sweep_dir))
        return
    _log.info("TensorBoard: %s --logdir %s", _command("tensorboard"), shlex.quote(str(folder)))
    if config.dataset.name == "fashion_sample":
        _log.info("This was a sample. For the full dataset: %s train data=fashion_mnist", _command("snn"))


def _command(name: str) -> str:
    """How to call one of this environment's programs, also when the environment is not activated."""
    own, found = Path(sys.executable).with_name(name), shutil.which(name)
    if not own.exists() or (found and own.samefile(found)):
        return name
    return shlex.quote(str(own.relative_to(Path.cwd()) if own.is_relative_to(Path.cwd()) else own))
