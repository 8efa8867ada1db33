"""Each kind of network as a user of ``snn`` writes it, with its sizes, weights and input drawn from the seed."""

import random
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import snn
from benchmarks.cases import RULES, Case

CLASSES = 10
LEAK, DECAY = 15 / 16, 7 / 8  # exact in float32, in which some libraries keep them
ON_A_GPU = 4  # times the batch that is drawn, which would leave a card waiting for Python

State = tuple[Tensor, ...]


class Problem(NamedTuple):
    model: nn.Module
    x: Tensor
    """``[T, B, ...]``. A static input is expanded."""
    sizes: str


class Adaptive(snn.StepNeuron):
    """No library ships it. Each channel learns its gain."""

    variables = 2

    def __init__(self, channels: int) -> None:
        super().__init__(leak=LEAK, learn_threshold=False)
        self.declare("gain", 0.1 + 0.02 * torch.randn(channels), axes="C")

    def step(self, x: Tensor, state: State, threshold: Tensor, leak: Tensor, gain: Tensor) -> Any:
        u, a = state
        h = leak * u + x - gain * a
        s = self.fire(h, threshold)
        return s, h, (self.discharge(h, s, threshold), DECAY * a + s)


class Noisy(snn.StepNeuron):
    sigma = 0.25

    def step(self, x: Tensor, state: State, threshold: Tensor, leak: Tensor) -> Any:
        h = leak * state[0] + x + self.sigma * torch.randn_like(x)
        s = self.fire(h, threshold)
        return s, h, (self.discharge(h, s, threshold),)


class OwnForward(nn.Module):
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


class Draw:
    """A tiny case has the same layers, at sizes that only show whether everything runs and agrees."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.random = random.Random(f"{'conv' if case.kind == 'own-forward' else case.kind} {case.seed}")

    def one(self, *choices: Any, tiny: Any = None) -> Any:
        choice = self.random.choice(choices)
        return tiny if self.case.tiny and tiny is not None else choice

    def batch(self, *choices: int) -> int:
        factor = ON_A_GPU if self.case.device.startswith("cuda") else 1
        drawn = self.one(*(factor * choice for choice in choices), tiny=3)
        return self.case.batch or drawn

    def widths(self, *choices: int, layers: int) -> list[int]:
        return [self.one(*choices, tiny=8) for _ in range(layers)]

    def images(self, steps: int, batch: int, side: int) -> Tensor:
        return torch.randn(batch, 3, side, side).expand(steps, -1, -1, -1, -1)


def spikes(density: float, *shape: int) -> Tensor:
    return (torch.rand(shape) < density).float()


def lif(leak: float = 0.5, reset: str = "hard", kind: type = snn.LIF) -> nn.Module:
    return kind(leak=leak, reset=reset, learn_threshold=False, surrogate=snn.surrogate.ArcTan())


def scaled(layer: Any, deviation: float, mean_square: float) -> Any:
    """With currents of that ``deviation``. Without a norm, the default weights would leave later layers silent."""
    nn.init.normal_(layer.weight, std=deviation / (layer.weight[0].numel() * mean_square) ** 0.5)
    return layer


def listed(widths: Sequence[int]) -> str:
    return "-".join(map(str, widths))


def _convolutions(widths: Sequence[int], side: int, dims: int = 2, kernel: int = 3) -> list[nn.Module]:
    conv, norm, pool = (getattr(nn, f"{name}{dims}d") for name in ("Conv", "BatchNorm", "MaxPool"))
    layers = []
    for before, after in pairwise(widths):
        layers += [snn.OverTime(conv(before, after, kernel, padding=kernel // 2), norm(after)), lif()]
        layers.append(snn.OverTime(pool(2)))
        side //= 2
    return [*layers, snn.OverTime(nn.Flatten(), nn.Linear(widths[-1] * side**dims, CLASSES))]


def conv(draw: Draw) -> Problem:
    first, side = draw.one(32, 48, 64, tiny=4), draw.one(24, 28, 32, tiny=8)
    widths = [3, first, 2 * first, draw.one(2, 4) * first]
    steps, batches = draw.one(4, 6, 8), (48, 64) if draw.case.kind == "eval" else (12, 16, 24)
    layers, x = _convolutions(widths, side), draw.images(steps, draw.batch(*batches), side)
    model = OwnForward(layers) if draw.case.kind == "own-forward" else snn.Sequential(*layers)
    return Problem(model, x, f"{listed(widths)}, {side} px")


def events(draw: Draw) -> Problem:
    first, side, density = draw.one(16, 32, tiny=4), draw.one(32, 34, 48, tiny=8), draw.one(0.02, 0.05, 0.1)
    widths = [2, first, 2 * first, draw.one(2, 4) * first]
    x = spikes(density, 16, draw.batch(4, 6, 8), 2, side, side)
    return Problem(snn.Sequential(*_convolutions(widths, side)), x, f"{listed(widths)}, {side} px, {density:.0%} on")


def conv1d(draw: Draw) -> Problem:
    widths = [draw.one(1, 4, 12), *sorted(draw.widths(32, 48, 64, 96, layers=3))]
    length, kernel = draw.one(64, 96, 128, tiny=8), draw.one(3, 5, 7)
    x = torch.randn(draw.one(8, 16, 24), draw.batch(16, 24, 32), widths[0], length)
    model = snn.Sequential(*_convolutions(widths, length, 1, kernel))
    return Problem(model, x, f"{listed(widths)}, length {length}, kernel {kernel}")


def _dense(widths: Sequence[int], density: float, synapse: Any = nn.Linear, deviation: float = 0.3) -> nn.Module:
    """Some 5 to 15% of the neurons fire at a step. The time of a synapse that skips zeros depends on that."""
    layers = []
    for before, after in pairwise(widths):
        layers += [scaled(synapse(before, after), deviation, density), lif(LEAK, "soft")]
        density = 0.1
    return snn.Sequential(*layers, nn.Linear(widths[-1], CLASSES))


def dense(draw: Draw) -> Problem:
    widths = [draw.one(512, 700, 1024, tiny=40), *draw.widths(256, 384, 512, layers=2)]
    density = draw.one(0.02, 0.05, 0.1)
    x = spikes(density, draw.one(100, tiny=20), draw.batch(32, 48, 64), widths[0])
    return Problem(_dense(widths, density), x, f"{listed(widths)}, {density:.0%} on")


def small(draw: Draw) -> Problem:
    widths = draw.widths(32, 64, 96, 128, layers=3)
    return Problem(_dense(widths, 1, deviation=0.7), torch.randn(4, draw.batch(16), widths[0]), listed(widths))


def stream(draw: Draw) -> Problem:
    widths = draw.widths(64, 96, 128, 256, layers=3)
    x = spikes(0.1, draw.one(100, tiny=20), draw.case.batch or 1, widths[0])
    return Problem(_dense(widths, 0.1), x, listed(widths))


def delays(draw: Draw) -> Problem:
    widths, longest = [draw.one(70, 140, tiny=20), *draw.widths(128, 192, 256, layers=2)], draw.one(10, 16, 24, tiny=4)
    x = spikes(0.1, draw.one(60, 80, 100, tiny=20), draw.batch(16, 24, 32), widths[0])
    model = _dense(widths, 0.1, partial(snn.DelayedLinear, max_delay=longest))
    return Problem(model, x, f"{listed(widths)}, delays to {longest}")


def neuron_alone(draw: Draw) -> Problem:
    """Its currents get a gradient, as they would behind a synapse."""
    width, noisy = draw.one(256, 512, 768, tiny=CLASSES), draw.case.kind == "noise"
    steps = draw.one(200, tiny=20) if noisy else draw.one(150, 250, 400, tiny=20)
    x = 0.1 + 0.5 * torch.randn(steps, draw.batch(32, 48, 64), width)
    return Problem(lif(LEAK, "soft", Noisy) if noisy else Adaptive(width), x.requires_grad_(), f"{width} wide")


def recurrent(draw: Draw) -> Problem:
    widths, layers = [draw.one(4, 16, 40), *draw.widths(32, 64, 128, layers=2)], []
    for before, after in pairwise(widths):
        layers += [scaled(nn.Linear(before, after, bias=False), 0.5, 0.1), snn.Recurrent(Adaptive(after), after)]
    x = spikes(0.1, draw.one(200, 300, 500, tiny=20), draw.batch(32, 48, 64), widths[0])
    return Problem(snn.Sequential(*layers, nn.Linear(widths[-1], CLASSES)), x, listed(widths))


def long(draw: Draw) -> Problem:
    """Only the input's width is drawn."""
    widths = [draw.one(16, 40, 64), draw.one(128, tiny=8)]
    synapse, neurons = scaled(nn.Linear(*widths, bias=False), 0.5, 0.1), snn.Recurrent(lif(LEAK, "soft"), widths[1])
    x = spikes(0.1, draw.one(256, tiny=20), draw.case.batch or draw.one(256, tiny=3), widths[0])
    return Problem(snn.Sequential(synapse, neurons, nn.Linear(widths[1], CLASSES)), x, listed(widths))


def conv_recurrent(draw: Draw) -> Problem:
    width, side = draw.one(16, 32, 48, tiny=4), draw.one(16, 20, 24, tiny=4)
    model = snn.Sequential(
        snn.OverTime(scaled(nn.Conv2d(2, width, 3, padding=1), 0.8, 0.1)),
        snn.Recurrent(lif(), width, feedback=nn.Conv2d(width, width, 3, padding=1, bias=False)),
        snn.OverTime(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(width * (side // 2) ** 2, CLASSES)),
    )
    x = spikes(0.1, draw.one(10, 20, 30, tiny=10), draw.batch(8, 12, 16), 2, side, side)
    return Problem(model, x, f"{width} channels, {side} px")


def for_rule(draw: Draw) -> Problem:
    """Without norms, as the online rules are published."""
    first, side, layers = draw.one(32, 48, 64, tiny=4), draw.one(16, 24, 32, tiny=8), []
    widths = [3, first, 2 * first, 2 * first]
    for before, after in pairwise(widths):
        synapse = scaled(nn.Conv2d(before, after, 3, padding=1), 0.8, 0.05 if layers else 1)
        layers += [snn.OverTime(synapse), lif(0.5, "soft"), snn.OverTime(nn.AvgPool2d(2))]
    layers.append(snn.OverTime(nn.Flatten(), nn.Linear(widths[-1] * (side // 8) ** 2, CLASSES)))
    x = draw.images(draw.one(4, 6, 8), draw.batch(12, 16, 24), side)
    model = snn.models.Network({f"layer{n}": layer for n, layer in enumerate(layers)}, x.shape[2:], len(x))
    return Problem(model, x, f"{listed(widths)}, {side} px")


def built_in(name: str, channels: int, draw: Draw, **options: int) -> Problem:
    width, side = draw.one(*((32, 48, 64) if channels == 64 else (64, 96, 128)), tiny=8), draw.one(24, 32, tiny=16)
    x = draw.images(draw.one(4, 6, tiny=4), draw.batch(4, 6, 8), side)
    model = getattr(snn.models, name)(image_size=side, timesteps=len(x), width=width / channels, **options)
    return Problem(model, x, f"{width} channels, {side} px")


def vgg(steps: int, batch: int, draw: Draw, neuron: type = snn.LIF) -> Problem:
    """As shipped, and so with gradients for its thresholds, which the peers are spared."""
    x = draw.images(draw.one(steps, tiny=min(steps, 10)), draw.batch(batch), 32)
    model = snn.models.vgg9_bntt(timesteps=len(x), width=draw.one(1, tiny=1 / 16), neuron=neuron)
    return Problem(model, x, "32 px")


BUILDERS = {
    **dict.fromkeys(("conv", "own-forward", "eval"), conv),
    **dict.fromkeys(("noise", "adaptive"), neuron_alone),
    **dict.fromkeys(RULES, for_rule),
    **{build.__name__: build for build in (events, dense, small, stream, delays, conv1d, recurrent, long)},
    "conv-recurrent": conv_recurrent,
    "sew": partial(built_in, "sew_resnet18", 64),
    "spikformer": partial(built_in, "spikformer", 384, depth=2),
    "qkformer": partial(built_in, "qkformer", 384, depth=3),
    "spike-driven": partial(built_in, "spike_driven_transformer", 512, depth=2),
    **dict.fromkeys(("vgg4", "vgg-eval"), partial(vgg, 4, 16)),
    "vgg25": partial(vgg, 25, 4),
}


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.children() if not isinstance(layer, snn.DirectEncoder)]


def problem(case: Case, variant: str = "") -> Problem:
    torch.manual_seed(case.seed)
    if variant == "ilif":
        return vgg(1, 16 if case.kind == "vgg4" else 4, Draw(case), snn.ILIF)
    model, x, sizes = BUILDERS[case.kind](Draw(case), **({"neuron": snn.ALIF} if variant == "alif" else {}))
    if variant == "recompute":
        model.recompute = True
    if case.kind.endswith("eval"):  # With the initial statistics, the later layers would be silent.
        for norm in (layer for layer in model.modules() if hasattr(layer, "momentum")):
            norm.momentum = 1.0
        with torch.no_grad():
            model(x[:, :4])
    model.train(not case.kind.endswith(("eval", "stream")))
    return Problem(OwnForward(layers_of(model)) if variant == "own-forward" else model, x, sizes)
