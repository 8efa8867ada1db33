"""Scoring a model on a whole split."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snn.analysis.cost import cost_per_sample
from snn.analysis.counting import Operations, by_module, count_operations
from snn.analysis.running import count_samples, without_padding
from snn.analysis.spikes import SpikeFinder, following, may_hide_neurons
from snn.data import Batches
from snn.data.batches import Batch, unpack
from snn.errors import NotFiniteError
from snn.hardware import autocast
from snn.layers.padding import masked, valid_steps
from snn.runs.folder import METRICS
from snn.seeds import derive_seed
from snn.tasks.base import LOSS, Metric, Task
from snn.train.distributed import Processes
from snn.train.monitor import Readings, fetch, first_not_finite, kept, peak, watch
from snn.train.progress import Totals

MOST_KEPT = 2**26  # numbers that a metric's score gets. ImageNet's validation logits are fewer.


@dataclass(frozen=True)
class Score:
    means: dict[str, float]
    """The loss and those of the task's metrics that are defined, by name."""
    samples: int
    firing_rate: float | None = None
    """``None`` where no layer of neurons was found."""
    firing_rates: dict[str, float] = field(default_factory=dict)
    metrics: Sequence[Metric] = ()
    """The task's, each knowing whether this split shows it."""


class Scoring:
    """A task's loss and ``metrics``, by default all, over the batches that are added."""

    def __init__(self, task: Task, metrics: Sequence[Metric] | None = None) -> None:
        self._task, self._metrics = task, task.metrics if metrics is None else metrics
        self._sums: Sequence[Tensor] = ()
        self._samples, self._sizes = 0, Counter[bool]()
        self._kept = {metric.argmax: list[tuple[Tensor, Tensor]]() for metric in self._metrics if metric.score}

    def add(self, predictions: Tensor, targets: Tensor, samples: int) -> None:
        sums = self._task.evaluation_loss(predictions, targets), *self._task.tally(predictions, targets)
        self._sums = [old + new for old, new in zip(self._sums, sums, strict=True)] if self._sums else sums
        self._samples += samples
        if self._kept and (known := self._task.known(targets)) is not None:
            predictions, targets = predictions[known], targets[known]
        for argmax, parts in self._kept.items():  # A copy, since a view would keep all the steps.
            parts.append((targets, predictions.argmax(-1) if argmax else predictions.to(torch.float32, copy=True)))
            self._sizes[argmax] += parts[-1][1].numel()
            if self._sizes[argmax] > MOST_KEPT:
                parts.clear()

    def result(self, processes: Processes = Processes()) -> Score:  # noqa: B008
        task, (loss, *tallies) = self._task, fetch(self._sums) or [0.0]  # A process may get no batch.
        totals = sum(processes.gather(Totals(loss, tuple(tallies), self._samples)), Totals())
        means, metrics = totals.means(task), list(self._metrics)
        whole = {argmax: self._joined(argmax, processes) for argmax in self._kept}
        for index, metric in enumerate(metrics):
            if metric.score and (arrays := whole[metric.argmax]):
                means[metric.name] = float(metric.score(*arrays))
            if callable(metric.shown):
                metrics[index] = replace(metric, shown=bool(metric.score and arrays and metric.shown(arrays[0])))
        means = {name: value for name, value in means.items() if math.isfinite(value)}
        means["loss"] = totals.loss / task.count(totals.tallies, totals.samples)
        return Score(means, totals.samples, metrics=metrics)

    def _joined(self, argmax: bool, processes: Processes) -> list[np.ndarray]:
        """All processes' targets and predictions, or nothing."""
        if not 0 < sum(processes.gather(self._sizes[argmax])) <= MOST_KEPT:
            return []
        own = [torch.cat(column).cpu().numpy() for column in zip(*self._kept[argmax], strict=True)]
        self._kept[argmax].clear()
        return [np.concatenate(column) for column in zip(*filter(None, processes.gather(own)), strict=True)]


def seed_noise(device: torch.device, seed: int, *labels: int | str) -> None:
    """Seed the generator that encoders and dropout draw from."""
    seed = derive_seed(seed, "noise", *labels)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":  # torch.manual_seed takes a millisecond to seed devices that are not there.
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type != "cpu":
        torch.manual_seed(seed)


def seeded(batches: Batches) -> Iterator[Batch]:
    """A split's batches, each with its fixed noise: the same in every run and every process."""
    for number, *batch in batches.evaluate():
        seed_noise(batches.device, 0, "evaluation", number)
        yield tuple(batch)


@torch.no_grad()
def evaluate(
    model: nn.Module,
    task: Task,
    batches: Batches,
    precision: str,
    processes: Processes,
    operations: Operations | None = None,
    most: int | None = None,
) -> Score:
    """On at ``most`` so many batches, which then give only the tallied metrics.

    While ``operations`` are counted, the sequences of each length run by themselves: a synapse cannot tell padding.
    """
    model.eval()
    scoring = Scoring(task, () if most else None)
    given = without_padding(model, seeded(batches)) if operations else seeded(batches)
    finder, looks = operations or SpikeFinder(model), not operations and may_hide_neurons(model)
    with watch(model, Readings()) as readings:
        for inputs, labels, lengths in map(unpack, itertools.islice(given, most)):
            readings.expect(inputs, lengths)
            with autocast(batches.device, precision), following(finder) if looks else nullcontext():
                predictions = task.predict(model, inputs, lengths)
            looks = looks and bool(finder.found)  # A layer shows even where it is silent.
            for name, (fired, neurons) in finder.found.items():
                valid = torch.ones(fired.shape[:2], dtype=torch.bool, device="cpu")
                valid = valid if lengths is None else valid_steps(lengths.cpu(), len(fired))
                count = int(masked(fired, valid).sum(dtype=torch.float64))
                readings.counts.append((name, count, neurons * int(valid.sum()), count))
            readings.peaks.append(("the logits", kept(peak(predictions))))
            scoring.add(predictions, task.targets(labels), count_samples(model, inputs))
    if fault := next(filter(None, processes.gather(first_not_finite(readings.peaks))), None):
        raise NotFiniteError(f"In evaluation, a value that is not finite first appeared in {fault}.")

    spikes, places, _ = (sum(processes.gather(counter), Counter[str]()) for counter in readings.spike_counts())
    rates = {name: spikes[name] / size for name, size in places.items()}
    rate = spikes.total() / places.total() if rates else None
    return replace(scoring.result(processes), firing_rate=rate, firing_rates=rates)


def final_scores(
    model: nn.Module, task: Task, batches: Batches, precision: str, processes: Processes
) -> dict[str, Any]:
    """A test split's scores and a sample's cost, from one pass, under the keys of ``results.json``."""
    with count_operations(model) as operations:
        score = evaluate(model, task, batches, precision, processes, operations)
    metrics = [{key: getattr(m, key) for key in ("name", "maximize", "fraction", "shown")} for m in score.metrics]
    return as_results(score, operations, task, processes) | {METRICS: metrics}


def as_results(score: Score, operations: Operations, task: Task, processes: Processes) -> dict[str, Any]:
    totals = sum(processes.gather(operations.totals()), Counter[str]())
    return {
        **{f"test_{metric.name}": score.means.get(metric.name) for metric in (*task.metrics, LOSS)},
        "test_samples": score.samples,
        "firing_rate": score.firing_rate,
        "firing_rates": score.firing_rates,
        **cost_per_sample(totals),
        "neuron_updates": totals["updates"] / totals["samples"],
        "cost_left_out": by_module(set().union(*processes.gather(operations.omissions))),
    }
