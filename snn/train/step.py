"""One training step: the loss, the learning rule on each of the step's batches, and the optimiser's update."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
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
from snn.layers.introspection import copy_of
from snn.layers.padding import masked, valid_steps, with_lengths
from snn.layers.passes import asking, watching
from snn.layers.state import State
from snn.layers.statistics import gather_with
from snn.learning.base import LearningRule, lengths_within, scan_piece
from snn.losses import distillation_loss
from snn.models import Network
from snn.neurons.base import neuron_layers
from snn.optim.optimizers import update_average
from snn.private import foreach_norm, inductor_options, tree_map_only
from snn.train.distributed import Processes
from snn.train.monitor import Readings, Scalar, fetch, first_not_finite, peak, watch
from snn.train.progress import Totals
from snn.train.teacher import Teacher

_NEEDED = {
    "membranes": "a layer of snn's spiking neurons, and another rule than rate or integer",
    "extras": "a model that returns a tuple, and rule=bptt",
}


class Update:
    """Loss scaling, clipping, the learning rates, the optimiser's step, and the average of the weights."""

    def __init__(self, model: Network, config: Config, device: torch.device, precision: str) -> None:
        self._model, self._clip, self._decay = model, config.trainer.clip_grad_norm, config.trainer.ema_decay
        self.scored = model if self._decay is None else copy_of(model)
        """The model that is validated and saved: the one that trains, or the average of its weights."""
        self.descends = any(parameter.requires_grad for parameter in model.parameters())
        """Whether the rule has left the optimiser any parameter. If not, the rate is the schedule's factor."""
        idle = torch.optim.SGD([{"params": []}], lr=1.0)
        self.optimizer = config.optimizer.build(model=model, precision=precision) if self.descends else idle
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16" and self.descends)
        self.gradient_norms: dict[str, Tensor] = {}
        """Of the latest update, before clipping, by parameter."""
        self._parameters = dict(model.named_parameters())
        self.rates = [group["lr"] for group in self.optimizer.param_groups]

    @property
    def learning_rate(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def apply(self, number: int, factor: float) -> None:
        """Make update ``number`` from the gradients that the parameters hold, at ``factor`` times the rates."""
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * factor
        self.gradient_norms = self._descend() if self.descends else {}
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
        grads = {key: parameter.grad for key, parameter in self._parameters.items() if parameter.grad is not None}
        norms = foreach_norm(list(grads.values()))
        if self._clip is not None:
            nn.utils.clip_grads_with_norm_(self._parameters.values(), self._clip, torch.stack(norms).norm())
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return dict(zip(grads, norms, strict=True))


class Measured(NamedTuple):
    """Of one batch, as scalars on the device. The lists are those of ``Readings``."""

    loss: Tensor
    tallies: Sequence[Tensor]
    peaks: list[tuple[str, Scalar]]
    counts: list[tuple[str, Scalar, Scalar, Scalar]]


@dataclass(eq=False)
class TrainingStep:
    """It is the rule's ``Learner``. What it measures stays on the device until ``read`` is called."""

    model: Network
    config: Config
    device: torch.device
    precision: str
    processes: Processes
    teacher: Teacher | None = None
    _update_type = Update

    def __post_init__(self) -> None:
        model, config = self.model, self.config
        self.task = build_task(config, model)
        self._rule, self._penalty = build_rule(config, model), config.loss.shared["rate_penalty"]
        self.update = self._update_type(model, config, self.device, self.precision)
        self.readings = Readings(keeping=self._penalty > 0, listening=False)
        self._graphs = config.compile and config.demands_graphs
        self._parallel = self.processes.parallelize(model, config.trainer.sync_norm)
        self._wrapped = _compiled(self._parallel, config) if config.compile else self._parallel
        for parameter in model.parameters() if self._graphs else ():
            # A graph's next replay overwrites its outputs, so gradients are added to tensors that lie outside it.
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        # For a loss that names them: each layer's pieces, and what the model has returned after its outputs.
        self._kept = {key: defaultdict[str, list[Tensor]](list) for key in self.task.named & {"spikes", "membranes"}}
        self._extras: tuple[Any, ...] | None = None
        self._keeps = True  # Whether the loss is to get those of the pass under way.
        layers = neuron_layers(model) if "membranes" in self._kept else {}
        self._watchers: Any = {layer: functools.partial(self._keep, "membranes", n) for n, layer in layers.items()}
        self._checks: list[tuple[str, Scalar]] = []
        self._sums: list[tuple[Tensor, Sequence[Tensor], int]] = []
        self._built_for = _layout(model)

    @property
    def is_outdated(self) -> bool:
        """Whether a callback has given the model other tensors, as pruning and parametrisations do."""
        return _layout(self.model) != self._built_for

    def rebuild(self) -> None:
        """For the model as it is now. A parameter that has stayed keeps its optimiser's state."""
        old = self.update
        self.__post_init__()
        kept = set(self.model.parameters())
        self.update.optimizer.state.update({key: state for key, state in old.optimizer.state.items() if key in kept})
        self.update.scaler = old.scaler

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the whole run, since new hooks would have a compiled model compile again."""

        def keep_extras(layer: nn.Module, args: object, outputs: Any) -> None:
            if self._extras is not None and isinstance(outputs, tuple):
                self._extras = outputs[1:]

        def give_extras(layer: nn.Module, args: object, steps: Tensor) -> Any:
            return steps if self._extras is None else (steps, self._extras)  # DDP must see all that the loss uses.

        with ExitStack() as hooks, watch(self.model, self.readings):
            if isinstance(self._rule, LearningRule):
                hooks.enter_context(self._rule.attached(self.model, self.config.seed))
            if self.config.trainer.sync_norm:  # The model outlives the processes' group.
                hooks.callback(gather_with, self.model, None)
            if "spikes" in self.task.named:  # No container fuses across these hooks, so no pool comes before them.
                for name, layer in neuron_layers(self.model).items():
                    hooks.enter_context(layer.register_forward_hook(functools.partial(self._keep, "spikes", name)))
            if "extras" in self.task.named:
                hooks.enter_context(_own(self.model).register_forward_hook(keep_extras))
                hooks.enter_context(self.model.register_forward_hook(give_extras))
            yield

    def run(self, batches: Iterable[Batch], count: int, number: int, factor: float) -> None:
        """Make update ``number`` on the mean gradient of ``count`` batches, at ``factor`` times the rates."""
        self.readings.listening = True
        self._begin(count)
        for index, batch in enumerate(batches, 1):
            inputs, labels, lengths = unpack(batch)
            taught = self.teacher(inputs, lengths) if self.teacher else None
            self._checks += [] if taught is None else [("the teacher's outputs", peak(taught))]
            with self._exchanging(index == count):
                measured = self._learn(inputs, labels, lengths, taught)
            self._checks += [*measured.peaks, ("the loss", measured.loss)]
            self._sums.append((measured.loss, measured.tallies, count_samples(self.model, inputs)))
        self.readings.listening = False
        if getattr(self._rule, "writes", False):
            self._rule.update(self, factor)
        self.update.apply(number, factor)
        if not self.update.scaler.is_enabled():  # Under fp16 an overflow only makes the scaler skip the step.
            self._check_gradients()

    def latest(self, count: int) -> list[float]:
        """The loss and the gradient's norm of the update just made, of ``count`` batches. This waits for the device."""
        numbers = fetch([*(loss for loss, *_ in self._sums[-count:]), *self.update.gradient_norms.values()])
        return [sum(numbers[:count]) / count, math.hypot(*numbers[count:])]

    @property
    def repeats(self) -> bool:
        """Whether one graph serves all steps, so that each must measure what any is to log."""
        return self.config.compile

    @property
    def steps_in_one(self) -> int:
        return getattr(self._rule, "steps_in_one", 1)

    def begin_epoch(self, epoch: int) -> None:
        if isinstance(self._rule, LearningRule):
            self._rule.begin_epoch(epoch, self.config.trainer.epochs)

    def end_epoch(self) -> None:
        """Until now nothing else has used the model."""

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
        self._keeps, self._extras = True, () if "extras" in self.task.named else None
        with autocast(self.device, self.precision), self.readings.calls.one_pass(), self._asking() as lasting:
            steps = lasting(self._wrapped(inputs, per_step=True, **with_lengths(self.lengths)))
        if self._extras is not None:
            (steps, self._returned), self._extras = steps, None
        self._whole = self._done = len(steps)
        return steps

    def scan(self, inputs: Tensor, state: State, last: bool = True) -> tuple[Tensor, State]:
        start = 0 if state is None else self._done
        # What a rule runs after the batch's last step, such as its mean, has no padding.
        lengths = lengths_within(self.lengths, start, len(inputs)) if start < len(self._inputs) else None
        self._done = start + len(inputs)
        self.readings.expect(inputs, lengths)
        self._keeps = torch.is_grad_enabled()  # A pass without a graph is to hold no steps.
        with autocast(self.device, self.precision), self._exchanging(last), self._asking() as lasting:
            return lasting(scan_piece(self._wrapped, inputs, state, lengths))

    @contextmanager
    def unlogged(self) -> Iterator[None]:
        """The penalty keeps the value of the spikes so far, since what stands for them may be no spikes to count."""
        self._forget_spikes(self.readings.firing_rate().detach() if self.readings.sums else None)
        counting, self.readings.counting = self.readings.counting, False
        try:
            yield
        finally:
            self.readings.counting = counting

    def loss(self, steps: Tensor, targets: Tensor, start: int | None = None) -> Tensor:
        start = max(0, self._done - len(steps)) if start is None else start
        whole = start == 0 and len(steps) == self._whole  # A user's model may give fewer steps than it takes.
        loss = self._fit(steps, targets, slice(None) if whole else slice(start, start + len(steps)))
        return self._completed(loss, targets, 1)

    def part_of_loss(self, steps: Tensor, targets: Tensor, start: int, total: int) -> Tensor:
        window, lengths = slice(start, start + len(steps)), lengths_within(self.lengths, start, len(steps))
        whole: Any = self.lengths
        share = len(steps) / total if lengths is None else lengths.sum() / whole.sum()
        if (known := self.task.known(targets)) is not None:
            loss = self._fit(steps, targets[window], window) * known[window].sum() / known.sum().clamp_min(1)
        elif lengths is None:
            loss = share * self._fit(steps, targets, window)
        else:
            # Each sample counts alike, so here by its own share of steps. A loss takes the plain mean of the samples
            # that have a step, so that their weights can only go into the gradient.
            shares = lengths.to(steps.dtype) / whole
            weights = shares * (lengths > 0).sum() / shares.sum().clamp_min(1e-30)
            weighted = steps.detach() + weights.view(-1, *(1,) * (steps.dim() - 2)) * (steps - steps.detach())
            loss = shares.mean() * self._fit(weighted, targets, window)
        return self._completed(loss, targets, share)

    def backward(self, loss: Tensor) -> None:
        if self.update.descends:
            self.update.scaler.scale(self._share(loss)).backward()
        self._losses.append(loss.detach())
        self._forget_spikes()

    def average(self, tensors: Iterable[Tensor]) -> None:
        self.processes.average(tensors)

    def _forget_spikes(self, logged_rate: Tensor | None = None) -> None:
        """The next loss gets only those that come after this."""
        self.readings.sums, self._logged_rate, self._returned = [], logged_rate, ()
        for layers in self._kept.values():
            layers.clear()

    def _keep(self, key: str, module: str, *hooked: Any) -> None:
        if self.readings.listening and self._keeps:  # and not in evaluation
            self._kept[key][self.readings.calls.latest(module)].append(hooked[-1])  # A hook gets the output last.

    def _asking(self) -> AbstractContextManager[Any]:
        """Around a pass, whose outputs go through the function that it gives."""
        return asking(**watching(self._watchers)) if self._watchers and self._keeps else nullcontext(lambda x: x)

    def _named(self, window: slice, lengths: Tensor | None) -> dict[str, Any]:
        """What the loss asks for by name."""
        named: dict[str, Any] = {"model": _own(self.model), "extras": self._returned}
        if "inputs" in self.task.named:
            named["inputs"] = _unpadded(self._inputs[window], lengths) if self.model.sequence else self._inputs
        for key, layers in self._kept.items():
            named[key] = {name: _unpadded(torch.cat(x) if x[1:] else x[0], lengths) for name, x in layers.items()}
        for key in self.task.named & _NEEDED.keys():
            if not named[key]:
                raise InputError(f"The loss asks for {key}, and there are none. They need {_NEEDED[key]}.")
        return {key: value for key, value in named.items() if key in self.task.named}

    def _fit(self, steps: Tensor, targets: Tensor, window: slice) -> Tensor:
        """The task's loss and the teacher's. ``steps`` are the outputs for the ``window`` of the batch's steps."""
        model, distill = self.model, self.config.distill
        lengths = lengths_within(self.lengths, window.start or 0, len(steps))
        loss = self.task.loss(steps, targets, lengths, **self._named(window, lengths))
        if self._taught is None:
            return loss
        known = self.task.known(targets)
        taught = self._taught if known is None else self._taught[window]
        steps, taught = self.task.distilled(steps), self.task.distilled(taught)
        temperature = None if model.targets.mean else distill.temperature
        return loss + distill.weight * distillation_loss(
            steps, taught, temperature=temperature, per_step=distill.per_step, lengths=lengths, known=known
        )

    def _completed(self, loss: Tensor, targets: Tensor, share: Tensor | float) -> Tensor:
        """Weighted among the processes, and with a ``share`` of the rate penalty."""
        if self.processes.count > 1 and (weight := self.task.weight(targets)) is not None:
            loss = loss * self.processes.share_of_mean(weight)  # Each step then counts alike, whoever has it.
        if not self._penalty:
            return loss
        rate = self.readings.firing_rate()
        if self._logged_rate is not None:
            rate = self._logged_rate + (rate - rate.detach())
        return loss + share * self._penalty * rate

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
        self._inputs, self.lengths, self._taught = inputs, lengths, taught
        self._whole = self._done = 0  # How many steps ``forward`` gave, and how many have run in all.
        readings = self.readings
        readings.peaks, readings.counts = [], []
        readings.expect(inputs, lengths)
        self._forget_spikes()
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        targets, self._losses = self.task.targets(labels), list[Tensor]()
        steps = self._rule(self, inputs, targets).detach()
        peaks = tree_map_only(Tensor, Tensor.clone, readings.peaks) if self._graphs else readings.peaks
        loss = functools.reduce(torch.add, self._losses or [self.loss(steps, targets, 0).detach()])
        tallies = self.task.tally(self.task.read_out(steps, lengths), targets)
        return Measured(loss, tallies, [*peaks, ("the logits", peak(steps))], readings.counts)

    def _check_gradients(self) -> None:
        self._checks += [(f"the gradient of {key}", norm) for key, norm in reversed(self.update.gradient_norms.items())]


def _own(model: Network) -> nn.Module:
    """The user's module, where the trainer has put it in a ``Network``."""
    return getattr(model, "body", model) if type(model) is Network else model


def _layout(model: nn.Module) -> list[Any]:
    shapes = [(key, getattr(value, "shape", None)) for key, value in model.state_dict().items()]
    return [*shapes, *map(id, model.parameters())]  # The optimiser keeps the old ones alive.


def _unpadded(sequence: Tensor, lengths: Tensor | None) -> Tensor:
    return sequence if lengths is None else masked(sequence, valid_steps(lengths, len(sequence)))


def _compiled(model: nn.Module, config: Config) -> Any:
    torch.compiler.reset()  # Earlier cells of a sweep would use up its allowance of recompilations.
    options: dict[str, Any] = {"triton.cudagraphs": config.demands_graphs}
    if config.deterministic and "deterministic" in inductor_options():
        options["deterministic"] = True  # Otherwise timings choose among kernels that sum in different orders.
    return torch.compile(model, dynamic=False, options=options)
