"""Accuracy under noise, attacks, lost spikes and coarse weights.

Noise and attacks have their sizes in pixel levels: 255 is the way from black to white.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snn.analysis.result import Result
from snn.analysis.running import LabelledBatches, check_suitable, is_static, labelled, on_device, predicted_class
from snn.errors import InputError, check_count, check_range
from snn.layers.encoders import DirectEncoder
from snn.layers.introspection import evaluating
from snn.layers.synapses import synapses
from snn.models import Network
from snn.neurons.base import neuron_layers
from snn.neurons.competitive import Competitive
from snn.plot.style import REFERENCE, integer_ticks, new_figure, paper_style, series_style
from snn.quantization.weights import peaks, plain_copy, rounded
from snn.seeds import derive_seed, fork_rng

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NOISE, EPSILONS, PGD_STEPS, DROPS, BITS = (8, 16, 32, 64), (1, 2, 4, 8), 10, (0.05, 0.1, 0.2, 0.4), (8, 6, 4, 3, 2)


@dataclass(frozen=True)
class Robustness(Result):
    """Each curve maps a size to an accuracy. Noise and attacks are in pixel levels, of which white has 255."""

    accuracy: float
    noise: dict[float, float]
    fgsm: dict[float, float]
    pgd: dict[float, float]
    dropped_spikes: dict[float, float]
    weight_bits: dict[float, float]
    pgd_steps: int
    notes: list[str]
    """Why a curve is missing, or cannot be trusted."""

    def __str__(self) -> str:
        curves = (
            ("Gaussian noise", "{:g}/255", self.noise),
            ("FGSM", "{:g}/255", self.fgsm),
            (f"PGD-{self.pgd_steps}", "{:g}/255", self.pgd),
            ("dropped spikes", "{:g}", self.dropped_spikes),
            ("quantised weights", "{:g} bits", self.weight_bits),
        )
        lines = [f"Robustness: {self.accuracy:.2%} when undisturbed."]
        for name, unit, curve in curves:
            if curve:
                lines.append(f"  {name:19}" + ", ".join(f"{y:.2%} at {unit.format(x)}" for x, y in curve.items()))
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])

    @paper_style()
    def figure(self) -> "Figure":
        attacks = {"FGSM": self.fgsm, f"PGD, {self.pgd_steps} steps": self.pgd}
        panels = [
            ("Gaussian noise", "Standard deviation (levels of 255)", {"": self.noise}),
            ("Adversarial attacks", "Largest change (levels of 255)", attacks),
            ("Dropped spikes", "Probability that a spike is lost", {"": self.dropped_spikes}),
            ("Quantised weights", "Bits per weight", {"": self.weight_bits}),
        ]
        panels = [panel for panel in panels if any(panel[2].values())] or panels[:1]
        rows, columns = (2, 2) if len(panels) == 4 else (1, len(panels))
        figure = new_figure(3.5 * columns, 2.7 * rows + 0.3)
        grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
        for axes, (title, label, curves) in zip(grid.flat, panels, strict=True):
            counts_bits = curves.get("") is self.weight_bits
            clean = axes.axhline(100 * self.accuracy, **REFERENCE)
            for index, (name, curve) in enumerate(curves.items()):
                points = sorted((curve if counts_bits else {0: self.accuracy} | curve).items())
                axes.plot([x for x, _ in points], [100 * y for _, y in points], label=name, **series_style(index))
            axes.set(title=title, xlabel=label, ylim=(-2, 102))
            axes.grid()
            if counts_bits:
                integer_ticks(axes.xaxis)
                axes.invert_xaxis()  # So that the damage grows to the right, as in the other panels.
            if curves is attacks:
                axes.legend()
        for axes in grid[:, 0]:
            axes.set_ylabel("Accuracy (%)")
        label = f"Undisturbed: {self.accuracy:.1%} of {self.samples:,} samples"
        figure.legend([clean], [label], loc="outside lower center")
        return figure


def measure_robustness(
    model: Network,
    batches: LabelledBatches,
    *,
    noise: Sequence[float] = NOISE,
    epsilons: Sequence[float] = EPSILONS,
    pgd_steps: int = PGD_STEPS,
    drops: Sequence[float] = DROPS,
    bits: Sequence[int] = BITS,
    input_range: Sequence[float] | None = None,
    seed: int = 0,
) -> Robustness:
    """Measure accuracy under Gaussian noise, adversarial attacks, dropped spikes and weight quantisation.

    The attacks are the fast gradient sign method (FGSM) and projected gradient descent (PGD). Both are white-box,
    follow the surrogate gradient, and keep the input ``x`` within its valid range:

    ```
    FGSM:  x' = x + ε · sign(∂loss/∂x)
    PGD:   x' ← clip(x' + 2.5 · ε / pgd_steps · sign(∂loss/∂x'), x - ε, x + ε),  from a random start
    ```

    An empty list of sizes skips that perturbation.

    Args:
        model: A classifier. It runs in eval mode, and is left unchanged.
        batches: ``(inputs, labels)`` pairs, with preprocessed inputs ``[B, ...]`` or sequences ``[T, B, ...]``. Padded
            sequences add their lengths ``[B]``.
        noise: Standard deviations of Gaussian noise, in pixel levels: 8 is 8/255 of the way from black to white.
        epsilons: The attacks' L∞ bounds ε, in the same levels.
        pgd_steps: The number of PGD's iterations.
        drops: The probabilities that a spike is lost.
        bits: The bit widths for post-training quantisation of the weights.
        input_range: The input for black and for white. By default from ``model.preprocess``, or else 0 and 1.
        seed: Of the noise, of PGD's start and of the lost spikes.

    Returns:
        The clean ``accuracy``, and the curves ``noise``, ``fgsm``, ``pgd``, ``dropped_spikes`` and ``weight_bits``,
        each a dict from a size to an accuracy. ``print``, ``figure()`` and ``save(stem)`` show them.

    Example:
        ```python
        model = snn.models.vgg9_bntt(width=0.125)
        batches = [(torch.rand(8, 3, 32, 32), torch.arange(8))]
        snn.analysis.measure_robustness(model, batches, epsilons=[8], pgd_steps=2, noise=[], drops=[], bits=[]).pgd[8]
        ```
    """
    check_suitable("robustness", model)
    check_count("pgd_steps", pgd_steps)
    limits = (("noise", noise, 0, 255), ("epsilons", epsilons, 0, 255), ("drops", drops, 0, 1), ("bits", bits, 2, 24))
    for name, sizes, low, high in limits:
        for size in sizes:
            check_range(name, size, low, high)
    for size in bits:
        check_count("bits", size)
    notes = []
    if (noise or epsilons) and input_range is None and not getattr(model.preprocess, "pixels", True):
        noise = epsilons = ()
        notes.append("No noise or attacks: the inputs are no pixels, so give their valid range as the input range.")
    if epsilons and any(isinstance(layer, Competitive) for layer in model.modules()):
        epsilons = ()
        notes.append("No attacks: they need a gradient, and none passes a Competitive layer.")
    samples = scored = clean = without_gradient = 0
    correct = {name: Counter[float]() for name in ("noise", "fgsm", "pgd", "drops", "bits")}
    with evaluating(model):
        for number, (inputs, labels) in enumerate(on_device(model, batches)):
            generator = torch.Generator(inputs.device).manual_seed(derive_seed(seed, "robustness", number))
            # Drawn whether needed or not, so that no curve depends on which others were asked for.
            gaussian = torch.empty_like(inputs).normal_(generator=generator)
            start = torch.empty_like(inputs).uniform_(-1, 1, generator=generator)
            axis = 0 if is_static(model, inputs) else 1  # of the samples
            trials: dict[tuple[str, float], Callable[[], Tensor]] = {}
            if noise or epsilons:
                pixels = PixelRange(model, inputs, input_range)
            for size in noise:
                trials["noise", size] = partial(model, pixels.move(inputs, gaussian * size))
            if epsilons:
                with fork_rng(inputs.device):
                    torch.rand(1, device=inputs.device)  # The attacker must not know the encoder's draws in the test.
                    direction = loss_gradient(model, inputs, labels).sign()
                    for size in epsilons:
                        trials["fgsm", size] = partial(model, pixels.move(inputs, direction * size))
                        trials["pgd", size] = partial(model, pgd(model, inputs, labels, pixels, size, pgd_steps, start))
                without_gradient += int(direction.movedim(axis, 0).flatten(1).eq(0).all(1).sum())
            for size in drops:
                trials["drops", size] = partial(with_dropped_spikes, model, inputs, size, generator.clone_state())
            for size in bits:
                trials["bits", size] = partial(with_quantized_weights, model, inputs, size)
            hits = {}
            for key, trial in trials.items():
                with fork_rng(inputs.device):
                    hits[key] = predicted_class(trial()) == labels
            right = predicted_class(model(inputs)) == labels
            for (name, size), hit in hits.items():  # An attacker leaves alone what is already wrong.
                correct[name][size] += int((hit & right if name in ("fgsm", "pgd") else hit).sum())
            clean += int(right.sum())
            samples, scored = samples + inputs.shape[axis], scored + int(labelled(model, labels).sum())
    if without_gradient:
        notes.append(f"No gradient on {without_gradient:,} of the samples, so the attacks overrate the model.")
    gauss, fgsm, ascent, lost, coarse = ({size: n / scored for size, n in each.items()} for each in correct.values())
    return Robustness(samples, clean / scored, gauss, fgsm, ascent, lost, coarse, pgd_steps, notes)


class PixelRange:
    """The model's input for a black and for a white image."""

    def __init__(self, model: Network, inputs: Tensor, given: Sequence[float] | None) -> None:
        if given is not None and len(given) != 2:
            raise InputError(f"input_range={given} is no range: give the lowest and the highest valid input.")
        if given is None and model.preprocess is not None:
            images = [torch.full(model.input_shape, level, dtype=torch.uint8) for level in (0, 255)]
            black, white = (model.preprocess(image).to(inputs) for image in images)
        else:
            black, white = inputs.new_tensor((0, 1) if given is None else given)
        margin = (white - black) * 1e-3
        if not ((black < white) & (inputs >= black - margin) & (inputs <= white + margin)).all():
            raise InputError(
                f"The inputs run from {inputs.min():g} to {inputs.max():g}, but black and white are {black.min():g} "
                f"and {white.max():g}. Give their true values as input_range=(black, white), or set model.preprocess."
            )
        self.black, self.white = black, white

    def move(self, inputs: Tensor, levels: Tensor) -> Tensor:
        """``inputs`` changed by so many levels, and kept a valid image."""
        return (inputs + levels * ((self.white - self.black) / 255)).clamp(self.black, self.white)


def loss_gradient(model: Network, inputs: Tensor, labels: Tensor) -> Tensor:
    """Of the cross-entropy, with respect to the input. No parameter's ``grad`` changes."""
    inputs = inputs.detach().requires_grad_()
    direct = isinstance(model.encoder, DirectEncoder)  # A hook would cost it its fast path.
    with torch.enable_grad(), ExitStack() as undo:
        if not direct:
            undo.enter_context(model.encoder.register_forward_hook(_straight_through))
        for parameter in model.parameters():  # A kernel would compute their gradients, though nobody asks.
            if parameter.requires_grad:
                undo.callback(parameter.requires_grad_(False).requires_grad_)
        logits = model(inputs)
        return torch.autograd.grad(F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum"), inputs)[0]


def _straight_through(encoder: nn.Module, args: tuple[Tensor, int], spikes: Tensor) -> Tensor:
    """Drawing spikes has no gradient, which would pass for robustness. An encoder with weights has its own."""
    image = args[0]
    if list(encoder.parameters()) or spikes.shape[1:] != image.shape:
        return spikes
    return spikes.detach() + (image - image.detach())


def pgd(
    model: Network, inputs: Tensor, labels: Tensor, pixels: PixelRange, epsilon: float, steps: int, start: Tensor
) -> Tensor:
    """Projected gradient ascent within ``epsilon`` levels of each pixel, from ``start * epsilon``."""
    attacked = pixels.move(inputs, start * epsilon)
    low, high = (pixels.move(inputs, inputs.new_tensor(bound)) for bound in (-epsilon, epsilon))
    for _ in range(steps):
        direction = loss_gradient(model, attacked, labels).sign()
        attacked = pixels.move(attacked, direction * (2.5 * epsilon / steps)).clamp(low, high)
    return attacked


def with_dropped_spikes(model: nn.Module, inputs: Tensor, probability: float, generator: torch.Generator) -> Tensor:
    """The logits when each spike is lost on its way with ``probability``. Its neuron is still reset."""

    def drop(layer: nn.Module, args: object, spikes: Tensor) -> Tensor:
        draws = torch.empty_like(spikes, dtype=torch.float32).uniform_(generator=generator)
        return spikes * (draws >= probability)

    with ExitStack() as hooks:
        for layer in neuron_layers(model).values():
            hooks.enter_context(layer.register_forward_hook(drop))
        return model(inputs)


def quantize(weight: Tensor, bits: int) -> Tensor:
    """Round to ``2**bits - 1`` even levels around zero, which reach each output channel's largest weight."""
    top = 2 ** (bits - 1) - 1
    return rounded(weight, peaks(weight) / top, top)


def with_quantized_weights(model: nn.Module, inputs: Tensor, bits: int) -> Tensor:
    """The logits when the weights of all convolutions and linear layers, delayed ones too, have ``bits`` bits."""
    for layer in synapses(model := plain_copy(model)).values():
        layer.weight.data = quantize(layer.weight.data, bits)
    return model(inputs)
