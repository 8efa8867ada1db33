"""Scoring a model on a whole split."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from snn.analysis.cost import cost_per_sample
from snn.analysis.counting import Operations, by_module, count_operations
from snn.analysis.running import count_samples, without_padding
from snn.analysis.spikes import SpikeFinder, following, may_hide_neurons
from snn.data import Batches
from snn.data.batches import Batch, unpack
from snn.errors import NotFiniteError
from snn.hardware import autocast
from snn.layers.padding import masked, valid_steps
from snn.seeds import derive_seed
from snn.tasks.base import Task
from snn.train.distributed import Processes
from snn.train.monitor import Readings, first_not_finite, kept, peak, watch
from snn.train.progress import Totals


@dataclass(frozen=True)
class Score:
    means: dict[str, float]
    """The loss and the task's metrics, by name."""
    samples: int
    firing_rate: float | None
    """``None`` where no layer of neurons was found."""
    firing_rates: dict[str, float]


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
    """On at ``most`` so many batches.

    While ``operations`` are counted, the sequences of each length run by themselves: a synapse cannot tell padding.
    """
    model.eval()
    sums, samples = [], 0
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
            targets, samples = task.targets(labels), samples + count_samples(model, inputs)
            readings.peaks.append(("the logits", kept(peak(predictions))))
            sums.append((task.evaluation_loss(predictions, targets), *task.tally(predictions, targets)))
    if fault := next(filter(None, processes.gather(first_not_finite(readings.peaks))), None):
        raise NotFiniteError(f"In evaluation, a value that is not finite first appeared in {fault}.")

    added = [functools.reduce(torch.add, column).item() for column in zip(*sums, strict=True)]
    loss, *tallies = added or [0.0]  # A process may get no batch.
    totals = sum(processes.gather(Totals(loss, tuple(tallies), samples)), Totals())
    spikes, places, _ = (sum(processes.gather(counter), Counter[str]()) for counter in readings.spike_counts())
    rates = {name: spikes[name] / size for name, size in places.items()}
    means = totals.means(task) | {"loss": totals.loss / task.count(totals.tallies, totals.samples)}
    return Score(means, totals.samples, spikes.total() / places.total() if rates else None, rates)


def final_scores(
    model: nn.Module, task: Task, batches: Batches, precision: str, processes: Processes
) -> dict[str, Any]:
    """A test split's scores and a sample's cost, from one pass, under the keys of ``results.json``."""
    with count_operations(model) as operations:
        score = evaluate(model, task, batches, precision, processes, operations)
    return as_results(score, operations, task, processes)


def as_results(score: Score, operations: Operations, task: Task, processes: Processes) -> dict[str, Any]:
    totals = sum(processes.gather(operations.totals()), Counter[str]())
    return {
        **{f"test_{name}": score.means[name] for name in (*(metric.name for metric in task.metrics), "loss")},
        "test_samples": score.samples,
        "firing_rate": score.firing_rate,
        "firing_rates": score.firing_rates,
        **cost_per_sample(totals),
        "neuron_updates": totals["updates"] / totals["samples"],
        "cost_left_out": by_module(set().union(*processes.gather(operations.omissions))),
    }
