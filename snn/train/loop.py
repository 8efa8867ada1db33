"""The training loop: epochs of steps, each ending where the run can be saved and taken up again."""

import dataclasses
import itertools
import logging
import math
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from snn.analysis.snapshot import snapshot
from snn.config.schema import Config
from snn.data import Batches
from snn.errors import NotFiniteError
from snn.runs.checkpoint import BEST, LAST, describe, write_checkpoint
from snn.train.board import Board, write_epochs
from snn.train.calibration import calibrate
from snn.train.distributed import Processes
from snn.train.evaluation import evaluate, seed_noise, seeded
from snn.train.monitor import Readings, first_not_finite, thresholds, watch
from snn.train.sharpness import sharpen
from snn.train.signals import Signals
from snn.train.step import Stepper

_log = logging.getLogger(__name__)


class Stopped(SystemExit):
    """A signal stopped the run, after it was saved. Not an ``Exception``, so that it ends a whole sweep."""


@dataclass
class Progress:
    """Where a run stands. With the weights and the optimiser, it is all that resuming needs."""

    step: int = 0
    epochs: list[dict[str, float]] = field(default_factory=list)
    """The CSV's row for each finished epoch."""
    best_epoch: int = 0
    sums: list[float] = field(default_factory=lambda: [0.0, 0, 0, 0.0])
    """The loss, hits, samples and seconds of the epoch under way."""
    logged: list[float] = field(default_factory=lambda: [0.0, 0, 0, 0.0])
    """The same when they were last logged."""
    warnings: list[str] = field(default_factory=list)


@dataclass
class Loop:
    config: Config
    stepper: Stepper
    train: Batches
    val: Batches | None
    processes: Processes
    folder: Path
    board: Board | None
    """Only the first process has one."""
    setup: dict[str, Any]
    """What the run runs on, which every checkpoint records."""
    progress: Progress

    def __post_init__(self) -> None:
        self._steps = math.ceil(self.train.steps / self.config.trainer.accumulate)
        self._saved = self._clock = time.monotonic()

    def fit(self) -> None:
        # The hooks stay for the whole run, since new ones would have a compiled model compile again.
        with Signals() as signals, watch(self.stepper.model) as readings:
            self._save()  # A new run can now be resumed, and one that was killed between two files is made whole.
            while len(self.progress.epochs) < self.config.trainer.epochs:
                self._end_epoch(self._train_epoch(signals, readings))
                self._pause(signals)

    def _train_epoch(self, signals: Signals, readings: Readings) -> dict[str, float]:
        """Train to the end of the epoch under way. Returns the last batch's firing rates."""
        progress, settings, schedule = self.progress, self.config.trainer, self.config.scheduler.build()
        epoch, done = len(progress.epochs), progress.step % self._steps
        batches = self._batches(epoch, done * settings.accumulate)
        hidden = not (self.processes.leads and sys.stderr.isatty())
        bar = tqdm(desc=self._title(), initial=done, total=self._steps, unit="step", leave=False, disable=hidden)
        if ends := self.config.surrogate.shared["sharpness"]:
            sharpen(self.stepper.model, ends, epoch, settings.epochs)
        self.stepper.model.train()
        self._clock = time.monotonic()
        with bar:
            for step in range(done + 1, self._steps + 1):
                count = min(settings.accumulate, self.train.steps - (step - 1) * settings.accumulate)
                factor = schedule(progress.step, self._steps, settings.epochs)
                progress.step += 1
                logs = progress.step % settings.log_every == 0 or progress.step == 1 or step == self._steps
                readings.counting = logs or self.config.compile  # one graph for all steps
                self.stepper.step(itertools.islice(batches, count), count, progress.step, factor, readings)
                bar.update()
                if logs:
                    rates = self._log_step(readings, bar)
                if step < self._steps:
                    self._pause(signals)
        return rates

    def _batches(self, epoch: int, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        augment = self.config.data.augment(len(self.stepper.model.classes or ()))
        for number, batch in enumerate(self.train.train(self.config.seed, epoch, augment, start), start):
            seed_noise(self.train.device, self.config.seed, epoch, number, self.processes.rank)
            yield batch

    def _title(self) -> str:
        return f"epoch {len(self.progress.epochs) + 1}/{self.config.trainer.epochs}"

    def _collect(self) -> None:
        """Add what the steps measured to the epoch's sums, and stop if any of it was not finite."""
        faults, *totals = zip(*self.processes.gather(self.stepper.read()), strict=True)
        self._refuse(next(filter(None, faults), None))
        now = time.monotonic()
        added = [*map(sum, totals), now - self._clock]
        self.progress.sums, self._clock = [a + b for a, b in zip(self.progress.sums, added, strict=True)], now

    def _refuse(self, fault: str | None) -> None:
        if fault:
            raise NotFiniteError(
                f"By step {self.progress.step}, a value that is not finite first appeared in {fault}. "
                f"{self.folder / LAST} is the last good checkpoint. Check the data, or try a lower optimizer.lr, "
                "trainer.clip_grad_norm=1 or precision=fp32."
            )

    def _log_step(self, readings: Readings, bar: tqdm) -> dict[str, float]:
        self._collect()
        progress = self.progress
        loss, hits, samples, seconds = (now - then for now, then in zip(progress.sums, progress.logged, strict=True))
        progress.logged = progress.sums
        rates = {name: int(spikes) / places for name, spikes, places in readings.counts}
        if not progress.epochs:
            self._warn_of(rates)
        if self.board:
            values = {"loss": loss / samples, "accuracy": hits / samples, "images_per_second": samples / seconds}
            values["learning_rate"] = self.stepper.optimizer.param_groups[0]["lr"]
            layers = self.stepper.by_layer() | {f"firing_rate/{name}": rate for name, rate in rates.items()}
            self.board.scalars({f"train/{tag}": value for tag, value in values.items()} | layers, progress.step)
        line = f"loss {loss / samples:.4f}, accuracy {hits / samples:.1%}, {samples / seconds:.0f} images/s"
        bar.set_postfix_str(line, refresh=False)
        if bar.disable:
            _log.info("%s, step %d/%d: %s", self._title(), (progress.step - 1) % self._steps + 1, self._steps, line)
        return rates

    def _warn_of(self, rates: dict[str, float]) -> None:
        for name in filter(rates.__contains__, thresholds(self.stepper.model)):
            if rates[name] == 0:
                text = f"{name} never fires. Try a lower neuron.threshold, a norm, or a larger model.init_gain."
            elif rates[name] == 1:
                text = f"{name} always fires. Try a higher neuron.threshold, a norm, or a lower optimizer.lr."
            else:
                continue
            if text not in self.progress.warnings:
                self.progress.warnings.append(text)
                _log.warning(text)

    def _end_epoch(self, rates: dict[str, float]) -> None:
        progress, model = self.progress, self.stepper.scored
        loss, hits, samples, seconds = progress.sums
        row = {"epoch": len(progress.epochs) + 1, "train_loss": loss / samples, "train_accuracy": hits / samples}
        line = f"{self._title()}: loss {loss / samples:.4f}, accuracy {hits / samples:.2%}"
        if count := self.config.trainer.calibration_batches:
            calibrate(model, self.train, count, self.setup["precision"])
        self.processes.share_buffers(model)
        self._check_weights()
        if self.val:
            score = evaluate(model, self.val, self.setup["precision"], self.processes)
            row |= {"val_loss": score.loss, "val_accuracy": score.accuracy}
            rates, line = score.firing_rates, f"{line}, validation accuracy {score.accuracy:.2%}"
            if self.board:
                self.board.scalars({"val/loss": score.loss, "val/accuracy": score.accuracy}, progress.step)
        if self.board:
            self.board.pictures(*snapshot(model, next(seeded(self.val or self.train))[0]), progress.step)
        row |= {"learning_rate": self.stepper.optimizer.param_groups[0]["lr"], "seconds": seconds}
        row |= {f"threshold/{name}": float(value.mean()) for name, value in thresholds(model).items()}
        row |= {f"firing_rate/{name}": rate for name, rate in rates.items()}
        # A tie goes to the later epoch, and so with no validation split the last one wins.
        if all(row.get("val_accuracy", 0) >= earlier.get("val_accuracy", 0) for earlier in progress.epochs):
            progress.best_epoch = len(progress.epochs) + 1
        progress.epochs.append(row)
        progress.sums, progress.logged = Progress().sums, Progress().logged
        self._save()
        _log.info("%s, %.0f s", line, seconds)

    def _pause(self, signals: Signals) -> None:
        """Between two steps: save if a signal or the clock asks for it. All processes decide alike."""
        due = time.monotonic() - self._saved >= 60 * self.config.trainer.checkpoint_minutes
        number, due = self.processes.largest(signals.pending, due)  # type: ignore[assignment]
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
        state = self.stepper.model.state_dict()
        peaks = [(key, tensor.abs().amax().float()) for key, tensor in state.items() if tensor.numel()]
        self._refuse(next(filter(None, self.processes.gather(first_not_finite(peaks))), None))

    def _save(self) -> None:
        self.processes.ask_leader(self._write)
        self._saved = time.monotonic()

    def _write(self) -> None:
        assert self.board is not None
        progress = self.progress
        contents = describe(self.stepper.scored, self.config) | {"setup": self.setup, "step": progress.step}
        training = {"progress": dataclasses.asdict(progress), "events": self.board.sizes(), **self.stepper.state_dict()}
        # In this order, the other files can always be written again from the first.
        write_checkpoint(self.folder / LAST, contents | {"training": training})
        if progress.epochs and progress.step == progress.best_epoch * self._steps:
            write_checkpoint(self.folder / BEST, contents)
        write_epochs(self.folder, progress.epochs)
