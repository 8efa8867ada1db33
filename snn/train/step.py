"""One training step: the learning rule on each of its batches, then the update."""

import functools
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn.config.building import build_task
from snn.config.schema import Config
from snn.hardware import autocast
from snn.layers.state import State, scan
from snn.learning.base import LearningRule
from snn.models import Network
from snn.train.distributed import Processes
from snn.train.monitor import Readings, fetch, first_not_finite, peak
from snn.train.progress import Totals
from snn.train.update import Update


class Measured(NamedTuple):
    """Of one batch, as scalars on the device. The lists are those of ``Readings``."""

    loss: Tensor
    tallies: Sequence[Tensor]
    peaks: list[tuple[str, Tensor]]
    counts: list[tuple[str, Tensor, int]]
    fired: list[tuple[str, Tensor]]


class TrainingStep:
    """It is the rule's ``Learner``. What it measures stays on the device until ``read`` is called."""

    _update_type = Update

    def __init__(
        self, model: Network, config: Config, device: torch.device, precision: str, processes: Processes
    ) -> None:
        self.model, self.task = model, build_task(config)
        self.update = self._update_type(model, config, device, precision)
        self.readings = Readings(keeping=config.loss.shared["rate_penalty"] > 0, listening=False)
        self._rule: LearningRule = config.rule.build()
        self._autocast = functools.partial(autocast, device, precision)
        self._penalty, self._graphs = config.loss.shared["rate_penalty"], config.compile and config.cuda_graphs
        reproducible = config.deterministic or device.type == "cpu"
        self._parallel = processes.parallelize(model, sync_norm=config.trainer.sync_norm, reproducible=reproducible)
        self._wrapped = _compiled(self._parallel, config) if config.compile else self._parallel
        for parameter in model.parameters() if self._graphs else ():
            # A graph's next replay overwrites its outputs, so gradients are added to tensors that lie outside it.
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        self._batches = 1
        self._losses: list[Tensor] = []
        self._checks: list[tuple[str, Tensor]] = []
        self._sums: list[tuple[Tensor, Sequence[Tensor], int]] = []

    def run(self, batches: Iterable[tuple[Tensor, Tensor]], count: int, number: int, factor: float) -> None:
        """Make update ``number`` on the mean gradient of ``count`` batches, at ``factor`` times the rates."""
        self.readings.listening = True
        self._begin(count)
        for index, (inputs, labels) in enumerate(batches, 1):
            waits = index < count and isinstance(self._parallel, nn.parallel.DistributedDataParallel)
            with self._parallel.no_sync() if waits else nullcontext():  # type: ignore[operator]
                measured = self._learn(inputs, labels)
            self._checks += [*measured.peaks, ("the loss", measured.loss)]
            self._sums.append((measured.loss, measured.tallies, len(labels)))
        self.readings.listening = False
        self.update.apply(number, factor)
        if not self.update.scaler.is_enabled():  # Under fp16 an overflow only makes the scaler skip the step.
            self._check_gradients()

    def epoch(self) -> AbstractContextManager[None]:
        """Around an epoch's updates, during which nothing else uses the model."""
        return nullcontext()

    def read(self) -> tuple[str | None, Totals]:
        """Since the last call: where a value was first not finite, and the sums over the samples."""
        if self.update.scaler.get_scale() < 1:  # No scale is small enough, so the gradient itself is at fault.
            self._check_gradients()
        fault, sums = first_not_finite(self._checks), self._sums
        self._checks, self._sums = [], []
        numbers = iter(fetch([scalar for loss, tallies, _ in sums for scalar in (loss, *tallies)]))
        each = (Totals(next(numbers) * size, tuple(islice(numbers, len(tallies))), size) for _, tallies, size in sums)
        return fault, sum(each, Totals())

    def forward(self, inputs: Tensor) -> Tensor:
        with self._autocast():
            return self._wrapped(inputs, per_step=True)

    def scan(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        with self._autocast():
            return scan(self._wrapped, inputs, state)

    def loss(self, steps: Tensor, targets: Tensor) -> Tensor:
        loss = self.task.loss(steps, targets)
        return loss + self._penalty * self.readings.firing_rate() if self._penalty else loss

    def backward(self, loss: Tensor) -> None:
        self.update.scaler.scale(self._share(loss)).backward()
        self._losses.append(loss.detach())
        self.readings.sums = []

    def _begin(self, count: int) -> None:
        self._batches = count
        self.update.optimizer.zero_grad(set_to_none=not self._graphs)

    def _share(self, loss: Tensor) -> Tensor:
        """A batch's part of the update's loss."""
        return loss if self._batches == 1 else loss / self._batches

    def _learn(self, inputs: Tensor, labels: Tensor) -> Measured:
        readings = self.readings
        readings.clear()
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        targets, self._losses = self.task.targets(labels), []
        steps = self._rule(self, inputs, targets).detach()
        peaks = [(name, value.clone()) for name, value in readings.peaks] if self._graphs else readings.peaks
        loss, tallies = functools.reduce(torch.add, self._losses), self.task.tally(self.task.read_out(steps), targets)
        return Measured(loss, tallies, [*peaks, ("the logits", peak(steps))], readings.counts, readings.fired)

    def _check_gradients(self) -> None:
        self._checks += [(f"the gradient of {key}", norm) for key, norm in reversed(self.update.gradient_norms.items())]


def _compiled(model: nn.Module, config: Config) -> Any:
    torch.compiler.reset()  # Earlier cells of a sweep would use up its allowance of recompilations.
    options: dict[str, Any] = {"triton.cudagraphs": config.cuda_graphs}
    if config.deterministic and "deterministic" in torch._inductor.list_options():
        options["deterministic"] = True  # Otherwise timings choose among kernels that sum in different orders.
    return torch.compile(model, dynamic=False, options=options)
