"""Synaptic operations, and the energy that they stand for."""

import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from snn.analysis.counting import Operations, by_module, count_operations
from snn.analysis.result import Result
from snn.analysis.running import LabelledBatches, laid_out
from snn.conversion.binary import BinaryForm
from snn.errors import InputError, check_positive
from snn.layers.introspection import evaluating
from snn.plot.style import DARK, LIGHT, legend_below, name_rows, new_figure, paper_style

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Horowitz (2014), 32-bit floats at 45 nm: an addition takes 0.9 pJ, and a multiplication 3.7.
ACCUMULATE_PJ, MULTIPLY_ACCUMULATE_PJ = 0.9, 4.6
_UNITS = (("mJ", 1e9), ("µJ", 1e6), ("nJ", 1e3))


@dataclass(frozen=True)
class Cost(Result):
    """Means for one sample over all its steps. ``layers`` has the first four figures for each synapse.

    Their totals are ``None`` where some work is ``left_out``.
    """

    accumulates: float | None
    multiply_accumulates: float | None
    energy_pj: float | None
    energy_without_spikes_pj: float | None
    """Of the same synapses with a multiply-accumulate for each connection: once for an image, else at each step."""
    accumulate_pj: float
    multiply_accumulate_pj: float
    layers: dict[str, dict[str, float]]
    left_out: dict[str, list[str]]
    """By module, the work that cannot be counted, such as ``TorchScript``."""
    neuron_updates: float = 0.0
    """One for each spiking neuron at each step, and in a binary form at each binary step. They are not priced."""
    latency_steps: int | None = None
    """Of a binary form: the binary steps from the input to the output."""

    def __str__(self) -> str:
        if self.energy_pj is None or self.energy_without_spikes_pj is None:
            return f"The cost of one sample is unknown, since this cannot be counted: {_spell(self.left_out)}."
        unit, size = energy_unit(max(self.energy_pj, self.energy_without_spikes_pj))
        latency = "" if self.latency_steps is None else f", and a latency of {self.latency_steps:,} binary steps"
        return (
            f"Cost of one sample: {self.accumulates:,.0f} accumulates and "
            f"{self.multiply_accumulates:,.0f} multiply-accumulates.\n"
            f"  {self.neuron_updates:,.0f} neuron updates{latency}.\n"
            f"  Estimated energy {self.energy_pj / size:.3g} {unit}, which is "
            f"{self.energy_pj / self.energy_without_spikes_pj:.1%} of the "
            f"{self.energy_without_spikes_pj / size:.3g} {unit} without spikes.\n"
            f"  At {self.accumulate_pj:g} and {self.multiply_accumulate_pj:g} pJ an operation. "
            "It leaves out memory traffic, neuron updates, norms, biases and pooling."
        )

    @paper_style()
    def figure(self) -> "Figure":
        from matplotlib.ticker import EngFormatter, MaxNLocator

        figure = new_figure(8, 1.9 + 0.27 * len(self.layers))
        operations, energy = figure.subplots(1, 2, sharey=True)
        rows = np.arange(len(self.layers))
        adds, multiplies, own_pj, without_pj = np.array([list(layer.values()) for layer in self.layers.values()]).T
        unit, size = energy_unit(max(own_pj.sum(), without_pj.sum()))

        operations.barh(rows, adds, label="Accumulates", **DARK)
        operations.barh(rows, multiplies, left=adds, label="Multiply-accumulates", **LIGHT)
        operations.use_sticky_edges = False
        operations.set(title="Synaptic operations", xlabel="Operations per sample", xlim=(0, None))
        operations.xaxis.set_major_formatter(EngFormatter())
        operations.xaxis.set_major_locator(MaxNLocator(5))
        name_rows(operations, list(self.layers))

        own, without = ("" if self.left_out else f": {pj.sum() / size:.3g} {unit}" for pj in (own_pj, without_pj))
        energy.barh(rows - 0.2, own_pj / size, 0.4, color="0.1", label=f"This model{own}")
        energy.barh(rows + 0.2, without_pj / size, 0.4, color="0.7", label=f"Without spikes{without}")
        prices = f"{self.accumulate_pj:g} and {self.multiply_accumulate_pj:g} pJ"
        energy.set(title=f"Estimated energy, at {prices} an operation", xlabel=f"Energy per sample ({unit})")
        for axes in (operations, energy):
            axes.grid(axis="x")
            legend_below(axes)
        if self.left_out:
            figure.suptitle(textwrap.shorten(f"Not counted: {_spell(self.left_out)}", 125, placeholder=" …"), size=8)
        return figure


def measure_cost(
    model: nn.Module,
    batches: LabelledBatches,
    *,
    accumulate_pj: float = ACCUMULATE_PJ,
    multiply_accumulate_pj: float = MULTIPLY_ACCUMULATE_PJ,
) -> Cost:
    """Count the synaptic operations (SynOps) of each linear layer, convolution and product, and estimate their energy.

    A spike costs one accumulate (AC) for each of its outgoing weights, and a real-valued input one multiply-accumulate
    (MAC). The counts follow the values that pass, whoever wrote the neurons. They are means per sample, summed over the
    time steps:

    ```
    energy_pj = accumulate_pj · ACs + multiply_accumulate_pj · MACs
    ```

    The estimate leaves out memory traffic, membrane potential updates, normalisation, biases and pooling.

    Args:
        model: Any module. It runs in eval mode, and is left unchanged.
        batches: ``(inputs, labels)`` pairs, with preprocessed inputs ``[B, ...]`` or sequences ``[T, B, ...]``. Padded
            sequences add their lengths ``[B]``.
        accumulate_pj: The energy of an AC in picojoules. Both defaults are for 32-bit floats at 45 nm (Horowitz, 2014).
        multiply_accumulate_pj: The energy of a MAC.

    Returns:
        ``accumulates`` (the SynOps), ``multiply_accumulates``, ``energy_pj``, and ``energy_without_spikes_pj`` for the
        equivalent non-spiking network; under ``layers``, the same by layer. ``left_out`` names any work that cannot
        be counted, and the totals are then ``None``. ``print``, ``figure()`` and ``save(stem)`` show them.

    Example:
        ```python
        model = snn.models.vgg9_bntt(width=0.125)
        batches = [(torch.rand(8, 3, 32, 32), torch.arange(8))]
        synops = snn.analysis.measure_cost(model, batches).accumulates
        ```
    """
    check_positive("accumulate_pj", accumulate_pj)
    check_positive("multiply_accumulate_pj", multiply_accumulate_pj)
    with evaluating(model), count_operations(model) as operations:
        for inputs, _, operations.samples_first in laid_out(model, batches):
            model(inputs)
    return counted_cost(operations, accumulate_pj, multiply_accumulate_pj)


def counted_cost(
    operations: Operations, accumulate_pj: float = ACCUMULATE_PJ, multiply_accumulate_pj: float = MULTIPLY_ACCUMULATE_PJ
) -> Cost:
    """From what ``count_operations`` has seen."""
    check_positive("accumulate_pj", accumulate_pj)
    check_positive("multiply_accumulate_pj", multiply_accumulate_pj)
    left_out = by_module(operations.omissions)
    if not operations.totals()["dense"]:
        raise InputError(
            "The model called no linear layer, convolution or matrix product, so there is nothing to count."
            + (f" These cannot be counted: {_spell(left_out)}." if left_out else "")
        )
    prices = {"accumulate_pj": accumulate_pj, "multiply_accumulate_pj": multiply_accumulate_pj}
    layers = {name: _per_sample(totals, **prices) for name, totals in operations.by_layer().items()}
    totals: dict[str, Any] = cost_per_sample(operations.totals(), **prices)
    return Cost(
        operations.samples,
        **totals,
        **prices,
        layers=layers,
        left_out=left_out,
        neuron_updates=operations.updates / operations.samples,
        latency_steps=operations.model.latency if isinstance(operations.model, BinaryForm) else None,
    )


def _spell(left_out: dict[str, list[str]]) -> str:
    return "; ".join(f"{', '.join(work)} in {name}" for name, work in left_out.items())


def cost_per_sample(
    totals: Counter[str], accumulate_pj: float = ACCUMULATE_PJ, multiply_accumulate_pj: float = MULTIPLY_ACCUMULATE_PJ
) -> dict[str, float | None]:
    """The figures for one sample, from ``Operations.totals()`` or from their sum over processes.

    Where some work or all of it could not be counted, there are none.
    """
    known = totals["dense"] and not totals["omissions"]
    figures = _per_sample(totals, accumulate_pj, multiply_accumulate_pj)
    return {key: value if known else None for key, value in figures.items()}


def _per_sample(totals: Counter[str], accumulate_pj: float, multiply_accumulate_pj: float) -> dict[str, float]:
    accumulates, multiplies = (totals[key] / totals["samples"] for key in ("accumulates", "multiply_accumulates"))
    return {
        "accumulates": accumulates,
        "multiply_accumulates": multiplies,
        "energy_pj": accumulates * accumulate_pj + multiplies * multiply_accumulate_pj,
        "energy_without_spikes_pj": totals["dense"] / totals["samples"] * multiply_accumulate_pj,
    }


def energy_unit(picojoules: float) -> tuple[str, float]:
    """The unit that suits this energy, and its size in pJ."""
    return next((unit for unit in _UNITS if picojoules >= unit[1]), ("pJ", 1.0))
