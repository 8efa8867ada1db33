"""Step functions drawn from the supported operations, with drawn values, norms, shapes and streams."""

import random

import pytest
import torch

import snn
from snn import surrogate
from tests.marks import with_slow
from tests.ops import operations

SURROGATES = [surrogate.Triangle(), surrogate.ArcTan(), surrogate.Sigmoid(), surrogate.MultiGaussian()]


class Drawn(snn.StepNeuron):
    def __init__(self, draw, steps, channels, **options):
        super().__init__(
            draw.uniform(0.2, 0.6),
            torch.rand(channels) if draw.random() < 0.3 else draw.uniform(0.3, 0.9),
            draw.choice(["soft", "hard", "none"]),
            learn_leak=draw.random() < 0.5,
            channels=draw.choice([None, channels]),
            threshold_steps=draw.choice([None, steps]),
            surrogate=draw.choice(SURROGATES),
            **{name: draw.random() < 0.5 for name in ("detach_reset", "relative", "inclusive")},
            **options,
        )
        for name in ("a", "b"):
            axes = draw.choice(["", "C", "T", "TC"])
            value = torch.randn([{"T": steps, "C": channels}[axis] for axis in axes])
            self.declare(name, value, axes, draw.choice([None, (-0.5, 0.5)]), learn=draw.random() < 0.8)
        self.variables = draw.randint(1, 3)
        self.starts = [draw.uniform(-1, 1) for _ in range(self.variables)]
        known = self.variables + 4
        uses = list(operations.ALL.values())
        self.lines = [(draw.choice(uses), *draw.sample(range(known + n), 2)) for n in range(draw.randint(2, 5))]
        self.detached = draw.randrange(3 * known)

    def initial_state(self, x):
        return tuple(torch.full_like(x, start) for start in self.starts)

    def step(self, x, state, threshold, leak, a, b, t):
        # Each is bounded, and offset by the input so that no rounding decides at a jump.
        terms = [(term + 0.1 * x).tanh() for term in (x, *state, a * x, b, (0.3 * t).sin())]
        for use, first, second in self.lines:
            term = (0.3 * use(2 * terms[first], 2 * terms[second]) + 0.1 * x).sin()
            terms.append(term.detach() if len(terms) == self.detached else term)
        charge = leak * state[0] + x + 0.2 * sum(terms[1:])
        spikes = self.fire(charge, threshold)
        others = (0.5 * terms[-n] + 0.3 * spikes for n in range(1, self.variables))
        return spikes, charge, (self.discharge(charge, spikes, threshold), *others)


@pytest.mark.parametrize("seed", with_slow(range(40), *range(9, 40)))
def test_a_drawn_step_equals_the_reference(kernels, seed):
    if kernels.interpreted and seed >= 12:
        pytest.skip("too slow in the interpreter")
    draw = random.Random(seed)
    torch.manual_seed(seed)
    steps, channels = draw.choice([2, 3, 5] if kernels.interpreted else [2, 5, 33, 70]), draw.choice([1, 3, 21, 70])
    norm = draw.choice([snn.BNTT, snn.TdBN, None, None])
    layer = Drawn(draw, steps, channels, norm=norm and norm(channels, steps))
    layer = snn.Recurrent(layer, channels) if draw.random() < 0.25 else layer
    x = 2 * torch.randn(steps, draw.choice([5, 6]), channels, *draw.choice([(), (), (3,), (2, 3)]), dtype=torch.float64)
    kernels.assert_exact(layer, x, cut=draw.choice([None, draw.randrange(1, steps)]))
