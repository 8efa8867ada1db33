"""Where a run stands, and the lines that tell people so, on the console and in its folder."""

import dataclasses
import logging
import math
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from snn.config.schema import ARCHITECTURE, Config
from snn.files import shell_word, writing
from snn.layers.introspection import written_in
from snn.plot.style import printable
from snn.runs.folder import LOG, STOPPED, recorded_metrics
from snn.runs.ownership import record_log
from snn.tasks.base import Metric, Task, spell_scores, to_show

_log = logging.getLogger(__name__)
_COLUMNS, _BAR = 100, "{l_bar}{bar}| {remaining} left{postfix}"


@dataclass(frozen=True)
class Totals:
    """Sums over samples, which add up over batches and over processes."""

    loss: float = 0.0
    tallies: tuple[Any, ...] = ()
    """The task's, as numbers or arrays."""
    samples: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Totals", sign: int = 1) -> "Totals":
        tallies = tuple(a + sign * b for a, b in zip_longest(self.tallies, other.tallies, fillvalue=0))
        samples, seconds = self.samples + sign * other.samples, self.seconds + sign * other.seconds
        return Totals(self.loss + sign * other.loss, tallies, samples, seconds)

    def __sub__(self, other: "Totals") -> "Totals":
        return self.__add__(other, -1)

    def means(self, task: Task) -> dict[str, float]:
        """The loss and the metrics that the task tallies, by name."""
        scores = task.scores(self.tallies, self.samples)
        return {"loss": self.loss / self.samples} | {name: float(value) for name, value in scores.items()}


@dataclass
class Progress:
    """With the weights and the optimiser, it is all that resuming needs."""

    step: int = 0
    epochs: list[dict[str, float]] = field(default_factory=list)
    """The CSV's row for each finished epoch."""
    best_epoch: int = 0
    outdated: int = 0
    """How many of the epochs came before a callback changed the model."""
    sums: Totals = Totals()
    """Of the epoch under way."""
    logged: Totals = Totals()
    """The same when they were last logged."""
    warnings: list[str] = field(default_factory=list)
    without_gradient: dict[str, list[str]] | None = None
    """By a trainable neuron parameter's name, the layers where it has had no gradient. ``None`` before any look."""
    step_bytes: int | None = None
    """What an update adds at its peak, once that is measured."""
    initial_means: dict[str, float] = field(default_factory=dict)
    """The ``neuron_means`` before the first update."""

    def warn(self, text: str) -> None:
        """Once in a run, in its log and in its results."""
        if text not in self.warnings:
            self.warnings.append(text)
            _log.warning(text)

    def select(self, metric: Metric) -> None:
        """After an epoch. A tie beats the best so far, so with no validation split the last one wins."""
        merits = self._merits(metric)
        if not self.best_epoch or merits[-1] >= merits[self.best_epoch - 1]:
            self.best_epoch = len(merits)
        if "val_loss" in self.epochs[-1] and f"val_{metric.name}" not in self.epochs[-1]:
            self.warn(f"val_{metric.name} is undefined on the validation split, so it cannot pick the best epoch.")

    def stalled(self, metric: Metric) -> int:
        """The epochs since ``metric`` last got better."""
        merits = self._merits(metric)
        return len(merits) - 1 - merits.index(merits[self.best_epoch - 1], self.outdated) if self.best_epoch else 0

    def _merits(self, metric: Metric) -> list[float]:
        values = (row.get(f"val_{metric.name}", math.nan) for row in self.epochs)
        return [-math.inf if math.isnan(value) else metric.merit(value) for value in values]

    def state_dict(self) -> dict[str, Any]:
        totals = {"sums": self.sums, "logged": self.logged}
        return dataclasses.asdict(self) | {
            key: [t.loss, *(np.asarray(tally).tolist() for tally in t.tallies), t.samples, t.seconds]
            for key, t in totals.items()
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Progress":
        values = dict(state)
        for key in ("sums", "logged"):
            loss, *tallies, samples, seconds = state[key]
            tallies = [np.array(tally) if isinstance(tally, list) else tally for tally in tallies]
            values[key] = Totals(loss, tuple(tallies), samples, seconds)
        return cls(**values)


class _Bar(tqdm):
    """tqdm's own would leave a thread behind, and its lock would fix the start method of ``multiprocessing``."""

    monitor_interval = 0
    _lock = threading.RLock()


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Above the progress bar, and at once, as a scheduler's log is read while the job runs."""
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        _Bar.write(f"{'warning: ' if warning else ''}{record.getMessage()}", stream)
        stream.flush()


class _File(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        if self.stream and not self.stream.tell():
            record_log(Path(self.baseFilename).parent, self.format(record))
        with writing(Path(self.baseFilename)):
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        if isinstance(error := sys.exc_info()[1], OSError):  # A full disk would print a traceback for each line.
            raise error
        super().handleError(record)

    def close(self) -> None:
        with writing(Path(self.baseFilename)):
            super().close()


def progress_bar(title: str, done: int, steps: int, enabled: bool) -> tqdm:
    """As text, in a terminal or in Jupyter, which needs no widget for that and would colour standard error red."""
    notebook = written_in(type(sys.stdout), "ipykernel")
    stream, shown = sys.stdout if notebook else sys.stderr, enabled and (notebook or sys.stderr.isatty())
    return _Bar(desc=title, initial=done, total=steps, bar_format=_BAR, leave=False, file=stream, disable=not shown)


def log_step(bar: tqdm, title: str, step: str, parts: Sequence[str]) -> None:
    """As many ``parts`` as fit, after the 24 columns that a progress bar needs, or else in a line of the log."""
    room = _COLUMNS - len(f"{title}, step {step}") if bar.disable else (bar.ncols or _COLUMNS) - len(title) - 24
    line = ", ".join(parts[: max(1, sum(end <= room for end in accumulate(len(part) + 2 for part in parts)))])
    bar.set_postfix_str(line, refresh=False)
    if bar.disable:
        _log.info("%s, step %s: %s", title, step, line)


def log_layers(thresholds: Mapping[str, float], rates: Mapping[str, float]) -> None:
    """A column for each layer from the input on, or for as many evenly spaced ones as fit, under their numbers."""
    layers, forms = list({**rates, **thresholds}), (("threshold", thresholds, "#.3g"), ("firing", rates, ".1%"))
    rows = {f"{name} by layer": {key: format(of[key], form) for key in of} for name, of, form in forms if of}
    width = 1 + max((len(cell) for cells in rows.values() for cell in cells.values()), default=0)
    if layers[(most := max(1, (min(_COLUMNS, shutil.get_terminal_size((_COLUMNS, 0))[0]) - 20) // width)) :]:
        rows = {f"layer, of {len(layers)}": {layer: str(at) for at, layer in enumerate(layers, 1)}} | rows
        layers = [layers[round(at)] for at in np.linspace(0, len(layers) - 1, most)]
    for name, cells in rows.items():
        _log.info("  %-18s%s", name, "".join(cells.get(layer, "-").rjust(width) for layer in layers))


@contextmanager
def handling(handler: logging.Handler, name: str = "snn") -> Iterator[None]:
    logger = logging.getLogger(name)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        handler.close()


def log_to_console(enabled: bool = True) -> Any:
    return handling(_Console() if enabled else logging.NullHandler())


def log_to_file(folder: Path) -> Any:
    handler = _File(folder / LOG, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    return handling(handler)


def log_outputs(names: Sequence[str], kind: str, most: int = 20) -> None:
    _log.info("%d %s: %s", len(names), kind, printable(", ".join([*names[:most], *(["..."] if names[most:] else [])])))


def log_recipe(config: Config, batches: int, descends: bool) -> None:
    """What a reader of its score must know, and which of that nobody chose."""
    parts = [f"{config.encoder.name} coding"]
    if ARCHITECTURE not in config.values["model"] and config.model.takes("neuron"):  # Others have their own layers.
        surrogate = [f"{config.surrogate.name} surrogate"] * config.neuron.takes("surrogate")
        others = "".join(f" ({part.name} in {name})" for name, part in config.layer_neurons.items())
        parts[:0] = f"{config.neuron.name} neurons{others}", *surrogate, f"norm {config.norm.name}"
    smoothing, rate = config.loss.options.get("label_smoothing"), config.optimizer.options.get("lr")
    trainer = config.trainer
    descent = (
        f"{config.loss.name}{f', label smoothing {smoothing:g}' if smoothing else ''}; "
        f"{config.optimizer.name}{'' if rate is None else f' at {rate}'}, {config.scheduler.name} schedule"
    )
    _log.info(
        f"Recipe: {', '.join(parts)}; {descent if descends else f'rule {config.rule.name}, with no gradient'}, "
        f"{trainer.epochs * math.ceil(batches / trainer.accumulate):,} updates in {trainer.epochs} epoch(s) "
        f"at batch size {config.data.batch_size}."
    )
    followed = config.request.followed
    if keys := [f"{key}={followed[key]}" for key in ("model", "timesteps", "trainer.epochs") if key in followed]:
        _log.info("Chosen for this data: %s", " ".join(keys))


def log_conclusion(config: Config, folder: Path, results: Mapping[str, Any]) -> None:
    metrics = to_show(recorded_metrics(results), config.selected)
    best = spell_scores([config.selected], results, "val_")
    chosen = f"validation {best}" if best else "the last"
    weights = f"epoch {results['best_epoch']}, {chosen}" if config.trainer.epochs else "the weights as given"
    _log.info(f"Test {spell_scores(metrics, results, 'test_')} on {results['test_samples']:,} samples ({weights}).")
    if results.get(STOPPED):
        _log.info("It was stopped after %d of %d epochs.", results["epochs"], config.trainer.epochs)
    _log.info("Run folder:  %s", folder)
    if config.trainer.epochs:
        _log.info("TensorBoard: %s --logdir %s", _command("tensorboard"), shell_word(config.sweep_dir or str(folder)))
        _log.info("             http://localhost:6006/#custom_scalars then has training and validation in one chart.")
    if config.sweep_dir is not None:
        _log.info("Report:      %s report %s\n", _command("snn"), shell_word(config.sweep_dir))
    elif config.dataset.name == "fashion_sample":
        _log.info("This was a sample. For the full dataset: %s train data=fashion_mnist", _command("snn"))


def _command(name: str) -> str:
    """How to call one of this environment's programs, also when the environment is not activated."""
    own, found = Path(sys.executable).with_name(name), shutil.which(name)
    if not own.exists() or (found and own.samefile(found)):
        return name
    return shell_word(str(own.relative_to(Path.cwd()) if own.is_relative_to(Path.cwd()) else own))
