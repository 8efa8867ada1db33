"""One training step: the objective, the learning rule on each of the step's batches, and the optimiser's update."""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn.analysis.running import count_samples
from snn.config.build import build_rule, build_task
from snn.config.schema import Config
from snn.data.batches import Batch, unpack
from snn.errors import InputError
from snn.hardware import autocast
from snn.layers.padding import masked, valid_steps, with_lengths
from snn.layers.state import State, scan
from snn.losses import distillation_loss
from snn.models import Network
from snn.neurons.base import neuron_layers
from snn.optim.optimizers import update_average
from snn.private import inductor_options, tree_map_only
from snn.tasks.base import Task
from snn.train.distributed import Processes
from snn.train.monitor import Readings, Scalar, fetch, first_not_finite, gradient_norms, peak
from snn.train.progress import Totals
from snn.train.teacher import Teacher


class Objective:
    """The loss of the batch that ``begin`` names, for all of its steps or for a window of them."""

    def __init__(self, model: Network, task: Task, config: Config, readings: Readings, processes: Processes) -> None:
        self._model, self._task, self._readings, self._processes = model, task, readings, processes
        self._penalty, self._distill = config.loss.shared["rate_penalty"], config.distill
        self._spikes: dict[str, list[Tensor]] = defaultdict(list)
        self._logged_rate: Tensor | None = None
        self.keeping = True
        """Whether the loss is to get the spikes of the pass under way."""

    @property
    def wants_spikes(self) -> bool:
        """Whether the user's loss takes each layer's spikes. The rate penalty needs only their sums."""
        return "spikes" in self._task.named

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around the whole run. No container fuses across these hooks, so they get the spikes before any pool."""
        with ExitStack() as hooks:
            for name, layer in neuron_layers(self._model).items() if self.wants_spikes else ():
                hooks.enter_context(layer.register_forward_hook(partial(self._keep, name)))
            yield

    def begin(self, inputs: Tensor, lengths: Tensor | None, taught: Tensor | None) -> None:
        """Before a batch. ``taught`` is the teacher's predictions for it."""
        self._inputs, self._lengths, self._taught = inputs, lengths, taught
        self.forget_spikes()

    def forget_spikes(self) -> None:
        """The next loss gets only those that come after this."""
        self._readings.sums, self._logged_rate = [], None
        self._spikes.clear()

    def replace_spikes(self) -> None:
        """The same, but the penalty keeps the value of those so far. What stands for them may be no spikes to count."""
        rate = self._readings.firing_rate().detach() if self._readings.sums else None
        self.forget_spikes()
        self._logged_rate = rate

    def __call__(self, steps: Tensor, targets: Tensor, window: slice) -> Tensor:
        """``steps`` are the outputs for the ``window`` of the batch's steps."""
        return self._penalized(self._over_processes(self._fit(steps, targets, window), targets), 1)

    def part(self, steps: Tensor, targets: Tensor, window: slice, total: int) -> Tensor:
        """From all of the batch's ``targets``, the ``window``'s share of a mean over the ``total`` steps."""
        share = len(steps) / total
        if (weight := self._task.weight(targets)) is None:
            return self._penalized(share * self._fit(steps, targets, window), share)
        own = self._task.weight(targets[window])
        assert own is not None
        loss = self._fit(steps, targets[window], window) * own / weight.clamp_min(1)
        return self._penalized(self._over_processes(loss, targets), share)

    def _fit(self, steps: Tensor, targets: Tensor, window: slice) -> Tensor:
        loss = self._task.loss(steps, targets, self._lengths, **self._named(window))
        if self._taught is None:
            return loss
        return loss + self._distill.weight * self._distance(steps, targets, self._taught, window)

    def _over_processes(self, loss: Tensor, targets: Tensor) -> Tensor:
        if self._processes.count > 1 and (weight := self._task.weight(targets)) is not None:
            return loss * self._processes.share_of_mean(weight)  # Each step then counts alike, whoever has it.
        return loss

    def _penalized(self, loss: Tensor, share: float) -> Tensor:
        if not self._penalty:
            return loss
        rate = self._readings.firing_rate()
        if self._logged_rate is not None:
            rate = self._logged_rate + (rate - rate.detach())
        return loss + share * self._penalty * rate

    def _distance(self, steps: Tensor, targets: Tensor, taught: Tensor, window: slice) -> Tensor:
        model, known, regression = self._model, self._task.known(targets), bool(self._model.targets.mean)
        if regression:
            steps, taught = model._standardized(steps), model._standardized(taught)
        return distillation_loss(
            steps,
            taught if known is None else taught[window],
            temperature=None if regression else self._distill.temperature,
            per_step=self._distill.per_step,
            lengths=self._lengths,
            known=known,
        )

    def _named(self, window: slice) -> dict[str, Any]:
        named: dict[str, Any] = {}
        if "inputs" in self._task.named:
            named["inputs"] = self._unpadded(self._inputs[window]) if self._model.sequence else self._inputs
        if self.wants_spikes:
            joined = {name: torch.cat(calls) if calls[1:] else calls[0] for name, calls in self._spikes.items()}
            named["spikes"] = {name: self._unpadded(spikes) for name, spikes in joined.items()}
        return named

    def _unpadded(self, sequence: Tensor) -> Tensor:
        return sequence if self._lengths is None else masked(sequence, valid_steps(self._lengths, len(sequence)))

    def _keep(self, name: str, layer: nn.Module, args: object, spikes: Tensor) -> None:
        if self._readings.listening and self.keeping:  # and not in evaluation
            self._spikes[name].append(spikes)


class Update:
    """Loss scaling, clipping, the learning rates, the optimiser's step, and the average of the weights."""

    def __init__(self, model: Network, config: Config, device: torch.device, precision: str) -> None:
        self._model, self._clip, self._decay = model, config.trainer.clip_grad_norm, config.trainer.ema_decay
        self.scored = model if self._decay is None else copy.deepcopy(model)
        """The model that is validated and saved: the one that trains, or the average of its weights."""
        self.optimizer: torch.optim.Optimizer = config.optimizer.build(model=model, precision=precision)
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        self.gradient_norms: dict[str, Tensor] = {}
        """Of the latest update, before clipping, by parameter."""
        self._parameters = dict(model.named_parameters())
        self._rates = [group["lr"] for group in self.optimizer.param_groups]

    @property
    def learning_rate(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def apply(self, number: int, factor: float) -> None:
        """Make update ``number`` from the gradients that the parameters hold, at ``factor`` times the rates."""
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor
        self.gradient_norms = self._descend()
        if self._decay is not None:
            update_average(self.scored, self._model, self._decay, number)

    def state_dict(self) -> dict[str, Any]:
        """All but the weights of ``scored``, which every checkpoint holds."""
        weights = None if self.scored is self._model else self._model.state_dict()
        state = {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict(), "weights": weights}
        return tree_map_only(Tensor, Tensor.cpu, state)  # A plain torch.load then needs no GPU.

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if state["weights"]:
            self._model.load_state_dict(state["weights"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _descend(self) -> dict[str, Tensor]:
        """Returns the gradients' norms."""
        self.scaler.unscale_(self.optimizer)
        norms = gradient_norms(self._parameters)
        if self._clip is not None:
            total = torch.stack(list(norms.values())).norm()
            nn.utils.clip_grads_with_norm_(self._parameters.values(), self._clip, total)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return norms


class Measured(NamedTuple):
    """Of one batch, as scalars on the device. The lists are those of ``Readings``."""

    loss: Tensor
    tallies: Sequence[Tensor]
    peaks: list[tuple[str, Scalar]]
    counts: list[tuple[str, Scalar, Scalar]]
    fired: list[tuple[str, Scalar]]


class TrainingStep:
    """It is the rule's ``Learner``. What it measures stays on the device until ``read`` is called."""

    _update_type = Update

    def __init__(
        self,
        model: Network,
        config: Config,
        device: torch.device,
        precision: str,
        processes: Processes,
        teacher: Teacher | None = None,
    ) -> None:
        self.model, self.task = model, build_task(config, model)
        self.update = self._update_type(model, config, device, precision)
        self.readings = Readings(keeping=config.loss.shared["rate_penalty"] > 0, listening=False)
        self.objective, self._teacher = Objective(model, self.task, config, self.readings, processes), teacher
        self._rule = build_rule(config, model)
        self._autocast = functools.partial(autocast, device, precision)
        self._graphs = config.compile and config.cuda_graphs
        reproducible = config.deterministic or device.type == "cpu"
        self._parallel = processes.parallelize(model, sync_norm=config.trainer.sync_norm, reproducible=reproducible)
        self._wrapped = _compiled(self._parallel, config) if config.compile else self._parallel
        for parameter in model.parameters() if self._graphs else ():
            # A graph's next replay overwrites its outputs, so gradients are added to tensors that lie outside it.
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        self._batches = 1
        self._lengths: Tensor | None = None
        """Of the batch under way, if it is padded."""
        self._whole: int | None = None
        """How many steps ``forward`` gave for it."""
        self._losses: list[Tensor] = []
        self._checks: list[tuple[str, Scalar]] = []
        self._sums: list[tuple[Tensor, Sequence[Tensor], int]] = []

    def run(self, batches: Iterable[Batch], count: int, number: int, factor: float) -> None:
        """Make update ``number`` on the mean gradient of ``count`` batches, at ``factor`` times the rates."""
        self.readings.listening = True
        self._begin(count)
        for index, batch in enumerate(batches, 1):
            inputs, labels, lengths = unpack(batch)
            taught = self._teacher(inputs, lengths) if self._teacher else None
            self._checks += [] if taught is None else [("the teacher's outputs", peak(taught))]
            with self._exchanging(index == count):
                measured = self._learn(inputs, labels, lengths, taught)
            self._checks += [*measured.peaks, ("the loss", measured.loss)]
            self._sums.append((measured.loss, measured.tallies, count_samples(self.model, inputs)))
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
        self.objective.keeping = True
        with self._autocast():
            steps = self._wrapped(inputs, per_step=True, **with_lengths(self._lengths))
        self._whole = len(steps)
        return steps

    def scan(self, inputs: Tensor, state: State, last: bool = True) -> tuple[Tensor, State]:
        if self._lengths is not None:
            raise InputError(
                "A learning rule that runs pieces of a sequence needs sequences of one length. Give rule=bptt."
            )
        self.objective.keeping = torch.is_grad_enabled()  # A pass without a graph is to hold no steps.
        with self._autocast(), self._exchanging(last):
            return scan(self._wrapped, inputs, state)

    @contextmanager
    def unlogged(self) -> Iterator[None]:
        self.objective.replace_spikes()
        counting, self.readings.counting = self.readings.counting, False
        try:
            yield
        finally:
            self.readings.counting = counting

    def loss(self, steps: Tensor, targets: Tensor, start: int = 0) -> Tensor:
        whole = start == 0 and len(steps) == self._whole  # A user's model may give fewer steps than it takes.
        return self.objective(steps, targets, slice(None) if whole else slice(start, start + len(steps)))

    def part_of_loss(self, steps: Tensor, targets: Tensor, start: int, total: int) -> Tensor:
        return self.objective.part(steps, targets, slice(start, start + len(steps)), total)

    def backward(self, loss: Tensor) -> None:
        self.update.scaler.scale(self._share(loss)).backward()
        self._losses.append(loss.detach())
        self.objective.forget_spikes()

    def _exchanging(self, now: bool) -> AbstractContextManager[None]:
        """Around a forward pass: whether the processes exchange the gradients after its backward pass."""
        waits = not now and isinstance(self._parallel, nn.parallel.DistributedDataParallel)
        return self._parallel.no_sync() if waits else nullcontext()  # type: ignore[operator]

    def _begin(self, count: int) -> None:
        self._batches = count
        self.update.optimizer.zero_grad(set_to_none=not self._graphs)

    def _share(self, loss: Tensor) -> Tensor:
        """A batch's part of the update's loss."""
        return loss if self._batches == 1 else loss / self._batches

    def _learn(self, inputs: Tensor, labels: Tensor, lengths: Tensor | None, taught: Tensor | None) -> Measured:
        readings, self._lengths, self._whole = self.readings, lengths, None
        readings.clear()
        readings.expect(inputs, lengths)
        self.objective.begin(inputs, lengths, taught)
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        targets, self._losses = self.task.targets(labels), []
        steps = self._rule(self, inputs, targets).detach()
        peaks = tree_map_only(Tensor, Tensor.clone, readings.peaks) if self._graphs else readings.peaks
        loss = functools.reduce(torch.add, self._losses)
        tallies = self.task.tally(self.task.read_out(steps, lengths), targets)
        return Measured(loss, tallies, [*peaks, ("the logits", peak(steps))], readings.counts, readings.fired)

    def _check_gradients(self) -> None:
        self._checks += [(f"the gradient of {key}", norm) for key, norm in reversed(self.update.gradient_norms.items())]


def _compiled(model: nn.Module, config: Config) -> Any:
    torch.compiler.reset()  # Earlier cells of a sweep would use up its allowance of recompilations.
    options: dict[str, Any] = {"triton.cudagraphs": config.cuda_graphs}
    if config.deterministic and "deterministic" in inductor_options():
        options["deterministic"] = True  # Otherwise timings choose among kernels that sum in different orders.
    return torch.compile(model, dynamic=False, options=options)
