"""The training loop: epochs of steps, each ending where the run can be saved and taken up again."""

import itertools
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm

from snn.analysis.activity import snapshot
from snn.analysis.spikes import may_hide_neurons
from snn.config.schema import Config
from snn.data import Batches
from snn.data.batches import Batch, unpack
from snn.errors import NotFiniteError
from snn.layers.synapses import narrow_delays
from snn.neurons.base import neuron_layers
from snn.optim.schedules import TorchSchedule
from snn.runs.checkpoint import BEST, LAST, contents_of, write_checkpoint
from snn.runs.folder import write_epochs
from snn.surrogate import Surrogate
from snn.tasks.base import LOSS, spell_scores, to_show
from snn.train.board import Board
from snn.train.calibration import batches_to_join, calibrate
from snn.train.checks import NeuronCheck, not_finite_advice, peak_tensors
from snn.train.distributed import Processes
from snn.train.evaluation import Score, evaluate, seed_noise, seeded
from snn.train.monitor import by_layer, first_not_finite, neuron_means
from snn.train.progress import Progress, Totals, log_layers, log_step, progress_bar
from snn.train.step import TrainingStep

_log = logging.getLogger(__name__)

Callback = Callable[[dict[str, float]], bool]
"""Gets an update's values, or an epoch's row once that is saved, and says whether the run is to end there."""


class Stopped(SystemExit):
    """A signal stopped the run, after it was saved. Not an ``Exception``, so that it ends a whole sweep."""


_WAKING_STEPS = 100
_STOPPING = ("SIGINT", "SIGTERM", "SIGBREAK")  # The last is Windows' Ctrl-Break.
_WARNING = ("SIGUSR1", "SIGUSR2")  # Schedulers send these some time before they end a job.


class Signals(ExitStack):
    """Until this is closed, signals wait in a queue."""

    def __init__(self) -> None:
        super().__init__()
        self.queue: list[int] = []
        self._previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _STOPPING + _WARNING if hasattr(signal, name)):
                self._previous[number] = signal.signal(number, self._hold)
                self.callback(signal.signal, number, self._previous[number] or signal.SIG_DFL)

    def release(self, number: int) -> bool:
        """Let a signal take its course, now that the run is saved. Returns whether the run is to stop.

        A handler that was there before, such as submitit's, which requeues the job, decides by itself.
        """
        if number in self.queue:
            self.queue.remove(number)
        handler = self._previous.get(number)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(number, None)
            return False
        return signal.Signals(number).name in _STOPPING

    def _hold(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self.queue:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self.queue.append(number)


@dataclass
class Loop:
    config: Config
    step: TrainingStep
    train: Batches
    val: Batches | None
    processes: Processes
    folder: Path
    board: Board | None
    """Only the first process has one."""
    progress: Progress
    on_epoch: Callback | None = None
    on_step: Callback | None = None
    changed: bool = False
    """Whether a callback has given the model other tensors."""
    cut_short: bool = False
    """Whether ``on_step`` has ended the run."""

    def __post_init__(self) -> None:
        self._steps = math.ceil(self.train.steps / self.config.trainer.accumulate)
        self._saved = self._clock = time.monotonic()
        self._neurons, self._factors = NeuronCheck(self.step.model, self.progress), self._schedule()

    def fit(self) -> None:
        with Signals() as signals, ExitStack() as hooks:
            hooks.enter_context(self.step.watching())
            if not self.progress.step:
                self.progress.initial_means = neuron_means(self.step.model)
            self._save()  # A new run can now be resumed, and one that was killed between two files is made whole.
            stops, progress = False, self.progress
            patience = self.config.trainer.patience or math.inf
            while len(progress.epochs) < self.config.trainer.epochs and not (stops or self.cut_short):
                if progress.stalled(self.config.selected) >= patience:
                    break
                self._end_epoch(self._train_epoch(signals))
                self._pause(signals)
                stops = bool(self.on_epoch and any(self.processes.gather(self.on_epoch(dict(progress.epochs[-1])))))
                if (self.on_epoch or self.on_step) and self.step.is_outdated:
                    hooks.close()
                    self.step.rebuild()
                    hooks.enter_context(self.step.watching())
                    self._neurons, self._factors = NeuronCheck(self.step.model, progress), self._schedule()
                    self.changed, progress.best_epoch, progress.outdated = True, 0, len(progress.epochs)
            if progress.epochs and not progress.best_epoch:  # No epoch came after that change.
                score = self._validate()
                progress.epochs[-1] |= _prefixed("val_", score.means) if score else {}
                progress.best_epoch, progress.outdated = len(progress.epochs), len(progress.epochs) - 1
                self._save()

    def _schedule(self) -> Iterator[float]:
        """The factor on the rates, for each update from the next on."""
        schedule, update, epochs = self.config.scheduler.build(), self.step.update, self.config.trainer.epochs
        if not isinstance(schedule, TorchSchedule):
            return (schedule(step, self._steps, epochs) for step in itertools.count(self.progress.step))
        split, metric = ("val", self.config.selected) if self.val else ("train", LOSS)
        scores = (row.get(f"{split}_{metric.name}", math.nan) for row in self.progress.epochs)  # as the list grows
        mode = "max" if metric.maximize else "min"
        factors = schedule.factors(update.optimizer, update.rates, self._steps, epochs, mode, scores)
        return itertools.islice(factors, self.progress.step, None)

    def _train_epoch(self, signals: Signals) -> dict[str, float]:
        """Train to the end of the epoch under way. Returns the last batch's firing rates."""
        progress, settings = self.progress, self.config.trainer
        epoch, done = len(progress.epochs), progress.step % self._steps
        batches = self._batches(epoch, done * settings.accumulate)
        bar = progress_bar(self._title(), done, self._steps, self.processes.leads)
        anneal(self.step.model, self.config, epoch)
        self.step.begin_epoch(epoch)
        self.step.model.train()
        self._clock = time.monotonic()
        with bar, closing(batches):  # Closing ends the thread that reads ahead.
            for step in range(done + 1, self._steps + 1):
                count = min(settings.accumulate, self.train.steps - (step - 1) * settings.accumulate)
                factor = float(next(self._factors))  # A user's schedule may give a tensor.
                progress.step += 1
                logs = progress.step % settings.log_every == 0 or progress.step == 1 or step == self._steps
                self.step.readings.counting = logs or self.step.repeats
                update = partial(self.step.run, itertools.islice(batches, count), count, progress.step, factor)
                # The first update also makes the optimiser's state, so the second's memory counts.
                measures = settings.measure_memory and self.step.steps_in_one == 1
                if measures and (progress.step_bytes is None or progress.step == 2):
                    self.step.model.zero_grad()  # Freeing the last gradients would hide as much of the peak.
                    progress.step_bytes = peak_tensors(update, self.train.device)
                else:
                    update()
                self._neurons.see(self.step.update.gradient_norms)
                bar.update()
                self.cut_short = bool(self.on_step and self._stops(self.on_step, count))
                if logs or self.cut_short:
                    rates = self._log_step(bar)
                if self.cut_short:
                    break
                if step < self._steps:
                    self._pause(signals)
        self.step.end_epoch()
        self._joined = batches_to_join(self.step, self.train, epoch)
        return rates

    def _stops(self, on_step: Callback, count: int) -> bool:
        """After an update of ``count`` batches."""
        step, (losses, norms) = self.progress.step, zip(*self.processes.gather(self.step.latest(count)), strict=True)
        values = {"step": step, "epoch": len(self.progress.epochs) + 1, "loss": sum(losses) / len(losses)}
        stops = on_step(values | {"gradient_norm": norms[0], "learning_rate": self.step.update.learning_rate})
        self.step.model.train()  # It may have scored the model.
        return any(self.processes.gather(stops)) and step < self._steps * self.config.trainer.epochs

    def _batches(self, epoch: int, start: int) -> Generator[Batch, None, None]:
        augment = self.config.data.augment(len(self.step.model.classes or ()))
        for number, batch in enumerate(self.train.train(self.config.seed, epoch, augment, start), start):
            seed_noise(self.train.device, self.config.seed, epoch, number, self.processes.rank)
            yield batch

    def _title(self) -> str:
        return f"epoch {len(self.progress.epochs) + 1}/{self.config.trainer.epochs}"

    def _collect(self) -> None:
        """Add what the steps measured to the epoch's sums, and stop if any of it was not finite."""
        fault, totals = self.step.read()
        self._refuse(fault)
        self._neurons.read()
        now = time.monotonic()
        self.progress.sums += sum(self.processes.gather(totals), Totals(seconds=now - self._clock))
        self._clock = now

    def _refuse(self, fault: str | None) -> None:
        """Stop every process if any has found a value that is not finite."""
        if fault := next(filter(None, self.processes.gather(fault)), None):
            raise NotFiniteError(
                f"By step {self.progress.step}, a value that is not finite first appeared in {fault}. "
                f"{self.folder / LAST} is the last good checkpoint. Check the data, or try a lower optimizer.lr, "
                "trainer.clip_grad_norm=1 or precision=fp32." + not_finite_advice(self.step.model, fault)
            )

    def _log_step(self, bar: tqdm) -> dict[str, float]:
        self._collect()
        progress, task, update = self.progress, self.step.task, self.step.update
        recent, progress.logged = progress.sums - progress.logged, progress.sums
        means, speed = recent.means(task), recent.samples / recent.seconds
        spikes, places, fired = self.step.readings.spike_counts()
        rates = {name: spikes[name] / size for name, size in places.items()}
        # A layer may begin silent and wake up, as a transformer's attention does.
        if not progress.epochs and progress.step >= min(self._steps, _WAKING_STEPS):
            self._neurons.warn_of_firing(fired, places)
        if self.board:
            values = means | {"images_per_second": speed, "learning_rate": update.learning_rate}
            layers = by_layer(self.step.model, update.gradient_norms) | _prefixed("firing_rate/", rates)
            self.board.scores("train", values, progress.step)
            self.board.scalars(layers, progress.step)
            learnt, spiking = self._neurons.telling(layers, rates)
            parts = [spell_scores(to_show([LOSS, *task.metrics], LOSS), means, decimals=1)]
            if spiking:
                parts += [f"firing {sum(spikes[name] for name in spiking) / sum(places[name] for name in spiking):.1%}"]
            parts += [f"threshold {sum(learnt.values()) / len(learnt):#.3g}"] if learnt else []
            parts += [f"{speed:.0f} {'sequences' if self.step.model.sequence else 'images'}/s"]
            log_step(bar, self._title(), f"{(progress.step - 1) % self._steps + 1}/{self._steps}", parts)
        return rates

    def _end_epoch(self, rates: dict[str, float]) -> None:
        progress, task, model = self.progress, self.step.task, self.step.update.scored
        means, seconds = progress.sums.means(task), progress.sums.seconds
        row = {"epoch": len(progress.epochs) + 1, **_prefixed("train_", means)}
        line = f"{self._title()}: {spell_scores(to_show([LOSS, *task.metrics], LOSS), means)}"
        score, logged = self._validate(), set(rates)
        self._neurons.warn_of_gradients()
        if score:
            row |= _prefixed("val_", score.means)
            shown = to_show(score.metrics, self.config.selected)
            rates, line = score.firing_rates, f"{line}, validation {spell_scores(shown, score.means)}"
            if self.board:
                self.board.scores("val", score.means, progress.step)
        elif may_hide_neurons(model):  # Layers that are not snn's are not followed through training.
            rates = evaluate(model, task, self.train, self.step.precision, self.processes, most=1).firing_rates | rates
        if self.board:
            self.board.scalars({f"firing_rate/{name}": rates[name] for name in rates.keys() - logged}, progress.step)
            inputs, _, lengths = unpack(next(seeded(self.val or self.train)))
            share = self.train.evaluation_size / self.train.batch_size
            self.board.pictures(*snapshot(model, inputs, lengths, share), progress.step)
            self.board.receptive_fields(model, progress.step)
        row |= {"learning_rate": self.step.update.learning_rate, "seconds": seconds}
        progress.epochs.append(row | neuron_means(model) | _prefixed("firing_rate/", rates))
        progress.select(self.config.selected)
        progress.sums = progress.logged = Totals()
        progress.step = len(progress.epochs) * self._steps  # If it was cut short, its other batches are skipped.
        self._save()
        _log.info("%s, %.0f s", line, seconds)
        log_layers(*self._neurons.telling(progress.epochs[-1], rates))

    def _validate(self) -> Score | None:
        """Fit the statistics to the weights, also where there is no validation split."""
        model, precision = self.step.update.scored, self.step.precision
        calibrate(model, self.train, self._joined, precision, self.config)
        self.processes.share_buffers(model)
        self._check_weights()
        return evaluate(model, self.step.task, self.val, precision, self.processes) if self.val else None

    def _pause(self, signals: Signals) -> None:
        """Between two steps: save if a signal or the clock asks for it. All processes decide alike."""
        due = time.monotonic() - self._saved >= 60 * self.config.trainer.checkpoint_minutes
        number, due = self.processes.largest(next(iter(signals.queue), 0), due)  # type: ignore[assignment]
        if (number or due) and self.progress.step % self._steps:  # An epoch's end has just saved.
            self._collect()
            self._check_weights()
            self._save()
        if number:
            _log.info("%s: saved at step %d.", signal.Signals(number).name, self.progress.step)
            if signals.release(number):
                _log.info("To go on, run the same command with run_dir=%s", self.folder)
                raise Stopped(128 + number)

    def _check_weights(self) -> None:
        state = {key: t for key, t in self.step.model.state_dict().items() if t.is_floating_point() or t.is_complex()}
        peaks = [(key, tensor.abs().amax().float()) for key, tensor in state.items() if tensor.numel()]
        self._refuse(first_not_finite(peaks))

    def _save(self) -> None:
        self.processes.ask_leader(self._write)
        self._saved = time.monotonic()

    def _write(self) -> None:
        assert self.board is not None
        progress = self.progress
        contents = contents_of(self.step.model.spec, self.step.update.scored) | {"step": progress.step}
        training = {"progress": progress.state_dict(), "events": self.board.sizes(), **self.step.update.state_dict()}
        # In this order, the other files can always be written again from the first.
        write_checkpoint(self.folder / LAST, contents | {"training": training})
        if progress.epochs and progress.step == progress.best_epoch * self._steps:
            write_checkpoint(self.folder / BEST, contents)
        with suppress(PermissionError):  # On Windows a spreadsheet holds it. The run's end writes it again.
            write_epochs(self.folder, progress.epochs)


def _prefixed(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {prefix + name: value for name, value in values.items()}


@dataclass(frozen=True)
class Sharpened(Surrogate):
    """``factor`` times as narrow and as high as ``base``, and so with the same area."""

    base: Surrogate
    factor: float

    def derivative(self, x: Tensor) -> Tensor:
        return self.factor * self.base.derivative(self.factor * x)


def anneal(model: nn.Module, config: Config, epoch: int) -> None:
    """Before ``epoch``, counted from 0."""
    narrow_delays(model, epoch, config.trainer.epochs)
    if not (ends := config.surrogate.shared["sharpness"]):
        return
    # So that late gradients lie closer to the spike's own. Geometrically, as in IR-Net (Qin et al., 2020).
    factor = ends[0] * (ends[1] / ends[0]) ** (epoch / max(1, config.trainer.epochs - 1))
    for layer in neuron_layers(model).values():
        if isinstance(surrogate := getattr(layer, "surrogate", None), Surrogate):
            base = surrogate.base if isinstance(surrogate, Sharpened) else surrogate
            setattr(layer, "surrogate", Sharpened(base, factor))  # noqa: B010
