"""The columns that a report can have, and which of them it shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from snn.analysis.cost import energy_unit
from snn.errors import InputError, suggest
from snn.report.groups import Sweep
from snn.report.runs import SYNOPS
from snn.runs.folder import RESULTS
from snn.tasks.base import LOSS, score_keys

SEEDS = "n"
_SCORE_AGAIN = f"Delete each run's {RESULTS} and repeat its command, which scores it again without training."
_MEASURE = "Train with trainer.measure_memory=true, in a new sweep_dir: a finished run is not trained again."
_VALIDATE = "Train with a validation split, such as data.val_fraction=0.1."


@dataclass(frozen=True)
class Quantity:
    """Something that runs measure."""

    key: str
    """In a run's scores, and in the CSV."""
    words: str
    unit: str
    factor: float
    digits: str
    meaning: str = ""
    """For the caption."""
    cure: str = _SCORE_AGAIN
    """For a run that did not record it."""
    exact: bool = False
    """Whether it is the same for every seed, and so needs no spread."""

    def heading(self, percent: str = "%") -> str:
        return f"{self.words} ({percent if self.unit == '%' else self.unit})" if self.unit else self.words

    def format(self, value: float, sign: str = "") -> str:
        return f"{value * self.factor:{sign}{self.digits}}"


@dataclass(frozen=True)
class Columns:
    keys: list[str]
    """Those of the ``quantities`` and of the config, and ``n``."""
    quantities: dict[str, Quantity]
    chosen: bool
    """By the user."""


def choose_columns(sweep: Sweep, names: Sequence[str] | None) -> Columns:
    known = {}
    for metric in (*sweep.metrics, LOSS):
        scale = ("%", 100, ".2f") if metric.fraction else ("", 1, "#.4g")
        test, val = score_keys([metric])
        known[test if metric == LOSS else metric.name] = Quantity(test, f"Test {metric.words}", *scale)  # loss is a key
        known[val] = Quantity(val, f"Val. {metric.words}", *scale, cure=_VALIDATE)
    scores = [name for name, quantity in known.items() if quantity.key in score_keys(sweep.shown_metrics)]
    # A run that has measured its memory is there to compare the cost of training.
    resources = ["time", "memory"] if any("step_bytes" in run.scores for run in sweep.runs) else []
    usual = [SEEDS, *scores, *resources, "firing_rate", "energy", "energy_without_spikes"]
    known |= _costs(sweep)
    chosen, names = names is not None, usual if names is None else names
    names = list(dict.fromkeys(name.strip() for name in names if name.strip()))
    listed = [*known, "timesteps", SEEDS]
    choices = f"Choose among {', '.join(listed)}, and the keys of the runs' configs."
    if not names:
        raise InputError(f"--columns is empty. {choices}")
    for name in names if sweep.groups else ():  # Until a run has finished, its task's metrics are unknown.
        if name not in listed and name not in sweep.all_keys:
            hint = suggest(name.removeprefix("test_"), [*listed, *sweep.all_keys], list_all=False)
            raise InputError(" ".join(f"--columns {name} is not a column. {hint} {choices}".split()))
    quantities = {known[name].key: known[name] for name in names if name in known}
    return Columns([known[name].key if name in known else name for name in names], quantities, chosen)


def energy_scale(sweep: Sweep) -> tuple[str, float]:
    """The largest unit in which every energy is 0.1 or more, and the factor from picojoules."""
    unit, picojoules = energy_unit(10 * _least(sweep, "energy_pj"))
    return unit, 1 / picojoules


def _costs(sweep: Sweep) -> dict[str, Quantity]:
    def count(key: str, words: str, meaning: str = "", *, exact: bool = False) -> Quantity:
        """In the largest of thousands, millions and billions in which every row has 0.1 or more."""
        power = min(3, max(0, int(math.log10(10 * _least(sweep, key))) // 3))
        digits = ".2f" if power else ".0f" if exact else ".1f"
        return Quantity(key, words, ("", "k", "M", "G")[power], 1000**-power, digits, meaning, exact=exact)

    def resource(key: str, words: str, unit: str, factor: float, meaning: str, cure: str = _SCORE_AGAIN) -> Quantity:
        digits = ".1f" if _least(sweep, key) * factor >= 0.1 else ".3f"
        return Quantity(key, words, unit, factor, digits, meaning, cure)

    energy = (*energy_scale(sweep), ".3f")
    synops = "SynOps are the synaptic operations (accumulates) that spikes cause for one sample."
    macs = "MACs are the multiply-accumulates on inputs that are not spikes, for one sample."
    without = "Non-spiking is the energy of the same network with no spikes."
    memory = "Memory is that of the tensors which one training step adds at its peak."
    return {
        "parameters": count("parameters", "Parameters", exact=True),
        "firing_rate": Quantity("firing_rate", "Firing rate", "%", 100, ".2f"),
        "synops": count(SYNOPS, "SynOps", synops),
        "macs": count("multiply_accumulates", "MACs", macs, exact=True),
        "energy": Quantity("energy_pj", "Energy", *energy, "Energy is an estimate for one sample."),
        "energy_without_spikes": Quantity("energy_without_spikes_pj", "Non-spiking", *energy, without, exact=True),
        "time": resource("train_seconds", "Time", "s", 1, "Time is that of all training steps."),
        "memory": resource("step_bytes", "Memory", "MB", 1e-6, memory, _MEASURE),
    }


def _least(sweep: Sweep, key: str) -> float:
    return min((run.scores[key] for run in sweep.runs if run.scores.get(key, 0) > 0), default=1e6)
