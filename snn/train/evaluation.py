"""Scoring a model on a whole split."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snn.analysis.cost import cost_per_sample
from snn.analysis.operations import count_operations
from snn.data import Batches
from snn.errors import NotFiniteError
from snn.hardware import autocast
from snn.seeds import derive_seed
from snn.train.distributed import Processes
from snn.train.monitor import first_not_finite, watch


@dataclass(frozen=True)
class Score:
    accuracy: float
    loss: float
    """Plain cross-entropy, whatever the training loss, so that it compares across runs."""
    samples: int
    firing_rate: float
    firing_rates: dict[str, float]


def seed_noise(device: torch.device, seed: int, *labels: int | str) -> None:
    """Seed the generator that encoders and dropout draw from."""
    seed = derive_seed(seed, "noise", *labels)
    if device.type == "cpu":  # torch.manual_seed takes a millisecond to seed devices that are not there.
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


def seeded(batches: Batches) -> Iterator[tuple[Tensor, Tensor]]:
    """A split's inputs and labels, each batch with its fixed noise: the same in every run and every process."""
    for number, inputs, labels in batches.evaluate():
        seed_noise(batches.device, 0, "evaluation", number)
        yield inputs, labels


@torch.no_grad()
def evaluate(model: nn.Module, batches: Batches, precision: str, processes: Processes) -> Score:
    model.eval()
    totals: Counter[str] = Counter()
    losses = []
    with watch(model) as readings:
        for inputs, labels in seeded(batches):
            with autocast(batches.device, precision):
                logits = model(inputs)
            losses.append(F.cross_entropy(logits, labels, reduction="sum"))
            readings.peaks.append(("the logits", logits.abs().amax().float()))
            totals["correct"] += (logits.argmax(1) == labels).sum()
            totals["samples"] += len(labels)
    spikes: Counter[str] = Counter()
    places: Counter[str] = Counter()
    for name, count, size in readings.counts:
        spikes[name] += int(count)
        places[name] += size

    own = (first_not_finite(readings.peaks), int(totals["correct"]), totals["samples"], float(sum(losses)))
    faults, correct, samples, loss = zip(*processes.gather(own), strict=True)
    if fault := next(filter(None, faults), None):
        raise NotFiniteError(f"In evaluation, a value that is not finite first appeared in {fault}.")
    spikes, places = (sum(processes.gather(counter), Counter[str]()) for counter in (spikes, places))
    rates = {name: spikes[name] / size for name, size in places.items()}
    overall = spikes.total() / max(1, places.total())
    return Score(sum(correct) / sum(samples), sum(loss) / sum(samples), sum(samples), overall, rates)


def final_scores(model: nn.Module, batches: Batches, precision: str, processes: Processes) -> dict[str, Any]:
    """A test split's scores and a sample's cost, from one pass, under the keys of ``results.json``."""
    with count_operations(model) as operations:
        score = evaluate(model, batches, precision, processes)
    return {
        "test_accuracy": score.accuracy,
        "test_loss": score.loss,
        "test_samples": score.samples,
        "firing_rate": score.firing_rate,
        "firing_rates": score.firing_rates,
        **cost_per_sample(sum(processes.gather(operations.totals()), Counter[str]())),
    }
