"""Accuracy against the number of steps, two ways to stop early, and what they save."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from snn.analysis.result import Result, table
from snn.analysis.running import LabelledBatches, add_by_step, check_suitable, on_device, predicted_class
from snn.errors import InputError, check_positive, check_range
from snn.layers.batch_norms import BNTT
from snn.layers.introspection import evaluating
from snn.layers.norms import Norm
from snn.layers.state import State, has_state
from snn.models import Network
from snn.models.container import Container
from snn.neurons.base import Neuron
from snn.plot.style import REFERENCE, integer_ticks, new_figure, paper_style, series_style
from snn.private import tree_map, tree_map_only
from snn.seeds import fork_rng

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONFIDENCES, SCALE_THRESHOLD = (0.5, 0.7, 0.9), 0.1

_Rule = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From inputs to logits, and to the steps that each sample took."""
_Rules = dict[tuple[str, float], _Rule]


@dataclass(frozen=True)
class Exit:
    rule: str
    """``confidence`` or ``scales``."""
    threshold: float
    accuracy: float
    mean_steps: float
    seconds: float
    time_saved: float
    """As a share of the time for all steps. It is negative where stopping early was slower."""


@dataclass(frozen=True)
class Latency(Result):
    accuracy_by_step: list[float]
    seconds: float
    """The measured time of the ordinary pass, over all steps and samples."""
    exits: list[Exit]
    notes: list[str]
    """Why a rule is missing from ``exits``, or saved no time."""
    mean_steps: float | None = None
    """Of the ordinary pass, where the sequences differ in length. One that has ended keeps its last answer."""

    def __str__(self) -> str:
        steps = len(self.accuracy_by_step)
        shown = sorted({*range(1, steps, -(-steps // 8)), steps})
        curve = ", ".join(f"{self.accuracy_by_step[step - 1]:.2%} after {step}" for step in shown)
        accuracy, mean_steps = self.accuracy_by_step[-1], self.mean_steps or steps
        rows = [("none", f"{accuracy:.2%}", f"{mean_steps:.2f}", f"{self.seconds:.2f}", "")]
        for way in self.exits:
            numbers = (f"{way.accuracy:.2%}", f"{way.mean_steps:.2f}", f"{way.seconds:.2f}", f"{way.time_saved:.0%}")
            rows.append((f"{way.rule} {way.threshold:g}", *numbers))
        exits = table(("early exit", "accuracy", "mean steps", "seconds", "time saved"), *rows)
        return "\n".join([f"Latency: {curve} steps.", exits, *(f"  {note}" for note in self.notes)])

    @paper_style()
    def figure(self) -> "Figure":
        figure = new_figure(8 if self.exits else 4.5, 3.5)
        by_step, *others = figure.subplots(1, 2 if self.exits else 1, sharey=True, squeeze=False)[0]
        accuracy = 100 * np.array(self.accuracy_by_step)
        steps, every = range(1, len(accuracy) + 1), -(-len(accuracy) // 32)
        by_step.plot(steps, accuracy, label="Fixed number of steps", markevery=every, **series_style(0))
        by_step.set(title="Accuracy against steps", xlabel="Mean steps per sample", ylabel="Accuracy (%)")
        integer_ticks(by_step.xaxis)
        for by_time in others:
            by_time.axvline(100, **REFERENCE)
            by_time.plot(100, accuracy[-1], **series_style(0))
            for index, way in enumerate(self.exits, 1):
                style = series_style(index) | {"linestyle": "none", "markersize": 6}
                name = "confidence ≥" if way.rule == "confidence" else "BNTT scales <"
                by_step.plot(way.mean_steps, 100 * way.accuracy, label=f"Exit at {name} {way.threshold:g}", **style)
                by_time.plot(100 * (1 - way.time_saved), 100 * way.accuracy, **style)
            by_time.set(title="Accuracy against measured time", xlabel="Time (% of the pass over all steps)")
            by_time.set_xlim(0, 1.05 * by_time.get_xlim()[1])
            figure.legend(loc="outside lower center", ncols=2 if len(self.exits) == 3 else 3)
        for axes in figure.axes:
            axes.grid()
        return figure


def measure_latency(
    model: Network,
    batches: LabelledBatches,
    *,
    confidences: Sequence[float] = CONFIDENCES,
    scale_threshold: float = SCALE_THRESHOLD,
) -> Latency:
    """Measure accuracy against the number of time steps, and the time that early exit saves.

    ```
    prediction after t steps = argmax(mean(outputs[:t]))
    ```

    The whole curve takes one pass, and each early exit a timed pass of its own.

    Args:
        model: A classifier. It runs in eval mode, and is left unchanged.
        batches: ``(inputs, labels)`` pairs, with preprocessed inputs ``[B, ...]`` or sequences ``[T, B, ...]``. Padded
            sequences add their lengths ``[B]``.
        confidences: The softmax probabilities at which to try ``early_exit``.
        scale_threshold: With batch normalisation through time (BNTT), all samples stop before the first step at which
            every layer's mean absolute scale is below this (Kim and Panda, 2021).

    Returns:
        ``accuracy_by_step``, of length T, and under ``exits`` each rule's ``accuracy``, ``mean_steps`` and
        ``time_saved``. ``print``, ``figure()`` and ``save(stem)`` show them.

    Example:
        ```python
        model = snn.models.vgg9_bntt(width=0.125)
        batches = [(torch.rand(8, 3, 32, 32), torch.arange(8))]
        snn.analysis.measure_latency(model, batches, confidences=[0.9]).accuracy_by_step
        ```
    """
    check_suitable("latency", model)
    for confidence in confidences:
        check_range("confidences", confidence, 0, 1)
    check_positive("scale_threshold", scale_threshold)
    samples, all_steps, seconds, correct = 0, 0, 0.0, None
    totals: dict[tuple[str, float], np.ndarray] = defaultdict(lambda: np.zeros(3))
    # At a new shape, kernels are compiled and cuDNN searches for its algorithms. No pass that meets one counts.
    met: dict[str, set[object]] = defaultdict(set)
    with evaluating(model):
        for inputs, labels in on_device(model, batches):
            if samples == 0:
                rules, notes = _choose_rules(model, inputs, confidences, scale_threshold)
            if inputs.shape not in met["none"]:
                met["none"].add(inputs.shape)
                with fork_rng(inputs.device):
                    model(inputs, per_step=True)
            for key, rule in rules.items():
                logits, steps, elapsed = _time_rule(rule, inputs, met[key[0]])
                totals[key] += int((predicted_class(logits) == labels).sum()), int(steps.sum()), elapsed
            start = _now(inputs.device)
            scores = model(inputs, per_step=True)
            seconds += _now(inputs.device) - start
            correct = add_by_step(correct, (predicted_class(scores.cumsum(0)) == labels).sum(1), lasting=True)
            samples, all_steps = samples + len(labels), all_steps + scores.shape[:2].numel()
    assert correct is not None
    exits = []
    for key, total in totals.items():
        right, taken, elapsed = total.tolist()
        exits.append(Exit(*key, right / samples, taken / samples, elapsed, 1 - elapsed / seconds))
    if any(way.rule == "confidence" and way.time_saved < 0 for way in exits):
        notes.append("An exit was slower: stepping has an overhead that only larger layers or batches repay.")
    mean_steps = all_steps / samples if all_steps < samples * len(correct) else None
    return Latency(samples, [count / samples for count in correct.tolist()], seconds, exits, notes, mean_steps)


def _choose_rules(
    model: Network, inputs: Tensor, confidences: Sequence[float], scale_threshold: float
) -> tuple[_Rules, list[str]]:
    """The early exits that serve this model, and why the others do not."""
    with fork_rng(inputs.device):
        sequence = model._encoded(inputs)
        try:
            model.scan(sequence[:1])
        except InputError as error:
            return {}, [f"No early exit, and each step's accuracy may rest on later input: {error}"]
    rules: _Rules = {("confidence", each): partial(early_exit, model, confidence=each) for each in confidences}
    peaks = [max(scales) for scales in zip(*bntt_scales(model).values(), strict=False)]
    if not peaks:
        return rules, ["No exit by scales: the model has no BNTT."]
    for step in range(1, min(len(peaks), len(sequence))):  # The first step always runs.
        if peaks[step] < scale_threshold:
            return rules | {("scales", scale_threshold): partial(_first_steps, model, step)}, []
    return rules, [f"No exit by scales: at no later step are BNTT's scales under {scale_threshold:g} in all layers."]


def _first_steps(model: Network, steps: int, inputs: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(model._encoded(inputs)[:steps])
    return logits, torch.full((len(logits),), steps)


def _time_rule(rule: _Rule, inputs: Tensor, met: set[object]) -> tuple[Tensor, Tensor, float]:
    """Logits, steps and seconds. A pass that adds a shape to ``met`` is made again, on the same noise."""
    for _ in range(2):
        with fork_rng(inputs.device):
            start = _now(inputs.device)
            logits, steps = rule(inputs)
            elapsed, steps = _now(inputs.device) - start, steps.cpu()
        # The layers get the samples that still run, and after the first step a state.
        shapes = {(inputs.shape, step > 0, int((steps > step).sum())) for step in range(int(steps.max()))}
        if shapes <= met:
            break
        met |= shapes
    return logits, steps, elapsed


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def early_exit(model: Network, inputs: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """Classify with early exit: each sample runs only until the model is confident of it.

    A sample leaves the batch after the first time step t at which

    ```
    max(softmax(mean(outputs[:t]))) >= confidence
    ```

    Args:
        model: A classifier that can run step by step. It runs in eval mode.
        inputs: Preprocessed inputs ``[B, ...]``, or sequences ``[T, B, ...]``.
        confidence: A probability from 0 to 1.

    Returns:
        The logits ``[B, classes]``, which are the mean outputs so far, and the time steps ``[B]`` that they took.

    Example:
        ```python
        model = snn.models.vgg9_bntt(width=0.125)
        logits, steps = snn.analysis.early_exit(model, torch.rand(8, 3, 32, 32), confidence=0.9)
        ```
    """
    check_suitable("latency", model)
    check_range("confidence", confidence, 0, 1)
    with evaluating(model):
        sequence = model._encoded(inputs)
        running = torch.arange(sequence.shape[1], device=sequence.device)
        steps = torch.ones_like(running)
        scores, state = model.scan(sequence[:1])
        sums, select = scores[0].clone(), _selector(model, sequence)
        for step in range(1, len(sequence)):
            unsure = ((sums[running] / step).softmax(1).amax(1) < confidence).nonzero().flatten()
            if len(unsure) == 0:
                break
            if len(unsure) < len(running):
                running, state = running[unsure], select(state, unsure)
            scores, state = model.scan(sequence[step, running][None], state)
            sums[running] += scores[0]
            steps[running] += 1
    return sums / steps[:, None], steps


def _selector(model: Network, sequence: Tensor) -> Callable[[State, Tensor], State]:
    """A function that keeps some samples of a state."""
    if all(isinstance(layer, Container | Neuron | Norm) for layer in model.modules() if has_state(layer)):
        return lambda state, samples: tree_map_only(Tensor, lambda x: x[samples] if x.dim() else x, state)
    single = model.scan(sequence[:1, :1])[1]  # It shows the samples' axis: in a delay's state, the steps come first.
    return lambda state, samples: tree_map(lambda own, one: _select(own, one, samples), state, single)


def _select(state: State, single: State, samples: Tensor) -> State:
    if not isinstance(state, Tensor):
        return state
    axes = [axis for axis, sizes in enumerate(zip(state.shape, single.shape, strict=True)) if sizes[0] > sizes[1] == 1]
    return state.index_select(axes[-1], samples) if axes else state


def bntt_scales(model: nn.Module) -> dict[str, list[float]]:
    """Each BNTT layer's mean absolute scale at each step, under the name of the neuron that owns it."""
    norms = {name.removesuffix(".norm"): norm for name, norm in model.named_modules() if isinstance(norm, BNTT)}
    return {name: norm.weight.detach().float().abs().mean(1).tolist() for name, norm in norms.items()}
