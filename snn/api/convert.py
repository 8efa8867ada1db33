"""``snn.convert``, and the conversion of a whole run."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from snn import hardware
from snn.analysis.result import ConversionCurve, result_files
from snn.config.build import build_task
from snn.config.defaults import current_defaults
from snn.config.objects import storable_spec
from snn.config.options import TARGET
from snn.config.schema import Config
from snn.conversion.procedure import SAMPLES, ann_graph, check_static, convert_network
from snn.data import Batches
from snn.data.augment import Augment
from snn.errors import InputError, check_count
from snn.files import json_bytes
from snn.layers.introspection import PARALLEL, unwrapped
from snn.limits import check_size
from snn.models import Network
from snn.neurons.base import backend_in_use, neuron_layers
from snn.neurons.lif import SURROGATE
from snn.outputs import RECORD, RUN, check_outputs, remove_output, write_output
from snn.runs import folder as folders
from snn.runs.checkpoint import BEST, LAST, contents_of, read_checkpoint, write_checkpoint
from snn.runs.saved import SavedRun, open_run
from snn.tasks.base import Task
from snn.train.distributed import Processes
from snn.train.evaluation import Scoring, evaluate, seeded
from snn.train.fit import results_of
from snn.train.progress import Progress

_log = logging.getLogger(__name__)

CONVERSION = "conversion"
"""The key by which a converted run's checkpoint and results are known, and the name of its figure."""
_CURE = "Name another folder with --output"


def convert(
    ann: nn.Module,
    batches: Iterable[Any],
    timesteps: int = 32,
    *,
    per_channel: bool = True,
    calibrate_bias: bool = True,
    samples: int = SAMPLES,
) -> Network:
    """Convert a trained artificial neural network (ANN) of ReLUs to a spiking network: ANN-to-SNN conversion.

    Batch normalisation is folded into the weights. Each ReLU becomes a layer of integrate-and-fire neurons with binary
    spikes, whose firing rate approximates its output. Their threshold θ moves into the weights that follow:

    ```
    ReLU(x) ≈ θ · (spikes in T steps) / T
    ```

    Thresholds and biases are calibrated on sample inputs (Li et al., 2021). A layer of ``snn.activations.QCFS``, the
    quantisation clip-floor-shift activation (Bu et al., 2022), keeps the threshold that it has learnt.

    Args:
        ann: A module on batches ``[B, ...]``, or a model of ``snn``'s with ``neuron=relu`` or ``neuron=qcfs``. It is
            not changed.
        batches: Inputs from the training set, or ``(inputs, labels)`` pairs. They are read once.
        timesteps: The number of time steps T that the network is calibrated for, and runs for.
        per_channel: Whether each channel gets a threshold of its own. Otherwise each layer gets one.
        calibrate_bias: Whether biases are corrected so that each channel's mean output is the ANN's.
        samples: The largest number of inputs that are read from ``batches``.

    Returns:
        A network in eval mode and on ``ann``'s device, which maps ``[B, ...]`` to logits ``[B, classes]``.

    Raises:
        InputError: If an operation has no spiking form. The message names each one, and where it is.

    Example:
        ```python
        ann = nn.Sequential(nn.Linear(20, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 10))
        inputs = torch.randn(64, 20)
        spiking = snn.convert(ann, inputs.split(16), timesteps=32)
        logits = spiking(inputs)  # [64, 10]
        ```
    """
    if not isinstance(ann, nn.Module):
        raise InputError(f"ann is a {type(ann).__name__}: give an nn.Module, such as snn.load(RUN).")
    ann = unwrapped(ann, *PARALLEL)
    model = convert_network(ann, batches, timesteps, per_channel, calibrate_bias, samples)
    if isinstance(ann, Network):
        objects = {group: part for group, part in ann.spec.objects.items() if group in ("model", "encoder")}
        model.spec = model.spec.replace(
            config=_values(ann.spec.config, model, calibrate_bias, samples), objects=objects
        )
    return model


def _values(values: Mapping[str, Any], model: Network, calibrate_bias: bool, samples: int) -> dict[str, Any]:
    """The config of ``model``, from that of the network which it was converted from."""
    if "neuron" not in values:  # No run has trained it.
        return dict(values)
    neuron, norm = values["neuron"], values["norm"]
    parts = [neuron.get(TARGET) or neuron["name"], norm.get(TARGET) or norm["name"]]
    parts[0] += str(neuron.get("levels", ""))
    parts += ["no_bias_calibration"] * (not calibrate_bias) + [f"{samples}_samples"] * (samples != SAMPLES)
    per_channel = any(layer.threshold.dim() for layer in neuron_layers(model).values())  # type: ignore[operator]
    own = {
        "neuron": {"name": "converted", "source": "+".join(parts), "per_channel": per_channel},
        "norm": {"name": "none"},
        "surrogate": {"name": "triangle", "scale": SURROGATE.scale},
        "timesteps": model.timesteps,
    }
    return current_defaults().complete({**values, **own})


def check_folder(folder: Path, source: SavedRun, key: str) -> None:
    """Refuse a folder unless it is new, empty, or that of an earlier run which is known by this ``key``."""
    earlier = False
    with suppress(InputError):
        earlier = (folder / BEST).is_file() and key in read_checkpoint(folder / BEST).stored
    filled = folder.is_dir() and any(path.name != RECORD for path in folder.iterdir())
    if filled and (not earlier or (folder / LAST).exists()):
        command = "convert" if key == CONVERSION else "quantize"
        raise InputError(f"{folder} holds files that snn {command} did not write. {_CURE}.")
    if earlier and (folder / BEST).samefile(source.path):
        raise InputError(f"{folder} holds the run itself. {_CURE}.")
    outputs = [(folder / name, RUN) for name in (BEST, folders.CONFIG, folders.RESULTS)]
    check_outputs([*outputs, *(result_files(folder / key) if key == CONVERSION else ())], _CURE, through=False)


def reopened(run: SavedRun, made: Network, folder: Path) -> tuple[Config, Network]:
    """A model that was ``made`` from a run's, as every command will load it from ``folder``."""
    spec = storable_spec(made)
    spec = spec.replace(config=spec.config | {"run_dir": str(folder), "sweep_dir": None})
    draft = dataclasses.replace(run.checkpoint, spec=spec, state_dict=made.state_dict())
    saved = open_run(draft, objects={**run.config.objects, **spec.objects})
    model = saved.model.to(run.device)
    setup = {"device": run.device.type, "precision": run.precision, "backend": backend_in_use(model, run.device)}
    setup |= hardware.environment(run.device, 1)
    setup |= {key: spec.setup[key] for key in ("data", "provenance") if key in spec.setup and run.tested_on is not None}
    model.spec = spec.replace(setup=setup)
    return saved.config, model


def write_run(
    folder: Path, source: SavedRun, model: Network, results: dict[str, Any], key: str, record: dict[str, Any]
) -> None:
    """The folder of such a model. Its checkpoint and its results have the ``record`` under ``key``."""
    check_folder(folder, source, key)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / folders.RESULTS).unlink(missing_ok=True)
    for path in folder.glob("analysis*/*.json"):  # They would pass for the new model's. An edited file stays.
        for file, kind in result_files(path.with_suffix("")):
            remove_output(file, kind)
    write_checkpoint(folder / BEST, contents_of(model.spec, model) | {key: record})
    folders.write_config(folder, model.spec.config)
    write_output(folder / folders.RESULTS, json_bytes(results | {key: record}), RUN)


def convert_run(run: SavedRun, folder: Path, timesteps: int, **options: Any) -> ConversionCurve:
    """Convert on the run's training split, score on its test split, and write a run folder. Nothing is trained."""
    check_count("--timesteps", timesteps)
    check_size("timesteps", timesteps)
    check_folder(folder, run, CONVERSION)
    check_static(run.model)
    ann_graph(run.model, torch.zeros(2, *run.model.input_shape, device=run.device))  # Refused before data loads.
    train, test = map(run.batches, run.splits())
    _log.info("Calibrating for T=%d on the training split.", timesteps)
    converted = convert(run.model, train.train(run.config.seed, 0, Augment()), timesteps, **options)
    config, model = reopened(run, converted, folder)
    _log.info("Scoring both networks on %s test samples.", f"{test.samples:,}")
    results, curve = _scores(run, model, config, test)
    record = {"source": str(run.path), **options, f"ann_test_{curve.metric}": curve.ann_score}
    write_run(folder, run, model, results, CONVERSION, record)
    curve.save(folder / CONVERSION)
    return curve


def _scores(run: SavedRun, model: Network, config: Config, test: Batches) -> tuple[dict[str, Any], ConversionCurve]:
    """The results, and the curve over the powers of two up to the model's steps."""
    task, processes = build_task(config, model), Processes()
    metric, steps = task.metrics[0], [2**power for power in range((config.timesteps - 1).bit_length())]
    before = evaluate(run.model, build_task(run.config, run.model), test, run.precision, processes)
    with hardware.autocast(run.device, run.precision):
        scores = [means[metric.name] for means in _scores_after(steps, model, task, test)]
    results = results_of(model, task, test, model.spec.setup, Progress(), processes)
    steps, scores = [*steps, config.timesteps], [*scores, results[f"test_{metric.name}"]]
    return results, ConversionCurve(
        test.samples, metric.name, metric.fraction, before.means[metric.name], steps, scores
    )


@torch.no_grad()
def _scores_after(counts: list[int], model: Network, task: Task, test: Batches) -> list[dict[str, float]]:
    """The task's first metric after each of these numbers of steps, from one pass over the most."""
    scorings = {count: Scoring(task, task.metrics[:1]) for count in counts}
    for inputs, labels in seeded(test) if counts else ():
        outputs, targets = model(inputs.expand(counts[-1], *inputs.shape), per_step=True), task.targets(labels)
        for count, scoring in scorings.items():
            scoring.add(task.read_out(outputs[:count]), targets, len(inputs))
    return [scoring.result().means for scoring in scorings.values()]
