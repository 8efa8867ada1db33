"""An adaptive neuron that no library ships, as a user of each would write it, with and without feedback.

    h = leak u + x - gain a,   s = [h > 1],   u = h - s,   a = decay a + s

Each channel learns its gain, and the reset is detached. A recurrent layer adds its last spikes times a matrix to x.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import snn
from benchmarks.spike import SCALE, spike

# Exact in float32, in which some libraries keep them.
LEAK, DECAY = 15 / 16, 7 / 8
CHUNK = 10  # steps that torch.compile gets as one graph

State = tuple[Tensor, ...]


class Adaptive(snn.StepNeuron):
    variables = 2

    def __init__(self, gain: Tensor) -> None:
        super().__init__(leak=LEAK, learn_threshold=False)
        self.declare("gain", gain, axes="C")

    def step(  # type: ignore[override]
        self, x: Tensor, state: State, threshold: Tensor, leak: Tensor, gain: Tensor
    ) -> tuple[Tensor, Tensor, State]:
        u, a = state
        h = leak * u + x - gain * a
        s = self.fire(h, threshold)
        return s, h, (self.discharge(h, s, threshold), DECAY * a + s)


def ours(gain: Tensor, feedback: Tensor | None) -> nn.Module:
    if feedback is None:
        return Adaptive(gain)
    layer = snn.Recurrent(Adaptive(gain), len(gain))
    layer.feedback.weight = nn.Parameter(feedback.clone())
    return layer


def _charge(x: Tensor, u: Tensor, a: Tensor, gain: Tensor) -> Tensor:
    """In as few operations as PyTorch allows, since each costs a call."""
    return torch.add(x, u, alpha=LEAK).addcmul_(gain, a, value=-1)


class Plain(nn.Module):
    def __init__(self, gain: Tensor, feedback: Tensor | None) -> None:
        super().__init__()
        self.gain = nn.Parameter(gain.clone())
        self.feedback = None if feedback is None else nn.Parameter(feedback.clone())

    def step(self, x: Tensor, u: Tensor, a: Tensor) -> State:
        h = _charge(x, u, a, self.gain)
        s = spike(h - 1)
        return s, h - s.detach(), torch.add(s, a, alpha=DECAY)

    def scan(self, x: Tensor, s: Tensor, u: Tensor, a: Tensor) -> tuple[Tensor, State]:
        spikes, matrix = [], None if self.feedback is None else self.feedback.T
        for current in x.unbind():
            s, u, a = self.step(current if matrix is None else torch.addmm(current, s, matrix), u, a)
            spikes.append(s)
        return torch.stack(spikes), (s, u, a)

    def forward(self, x: Tensor) -> Tensor:
        return self.scan(x, *x.new_zeros(3, *x.shape[1:]))[0]


class Compiled(Plain):
    """A few steps at a time: a call costs more than one step's work, and the whole sequence would take minutes."""

    def __init__(self, gain: Tensor, feedback: Tensor | None) -> None:
        super().__init__(gain, feedback)
        self.chunk = torch.compile(self.scan, dynamic=False, fullgraph=True)

    def forward(self, x: Tensor) -> Tensor:
        # With a gradient, as every later state has, so that one graph serves all chunks.
        state, pieces = tuple(x.new_zeros(x.shape[1:], requires_grad=True) for _ in range(3)), []
        for piece in x.split(CHUNK):
            spikes, state = self.chunk(piece, *state)
            pieces.append(spikes)
        return torch.cat(pieces)


class SpikingJelly(Plain):
    """A subclass of its node for users' neurons, which holds the state."""

    def __init__(self, gain: Tensor, feedback: Tensor | None) -> None:
        from spikingjelly.activation_based.neuron import SimpleBaseNode

        super().__init__(gain, feedback)
        learnt = self.gain

        class Node(SimpleBaseNode):
            v: Tensor
            a: Tensor

            def neuronal_charge(self, x: Tensor) -> None:
                self.v = _charge(x, self.v, self.a, learnt)

            def neuronal_reset(self, spike: Tensor) -> None:
                self.v, self.a = self.v - spike.detach(), torch.add(spike, self.a, alpha=DECAY)

        self.node = Node(surrogate_function=spike)
        self.node.register_memory("a", 0.0)

    def forward(self, x: Tensor) -> Tensor:
        s = self.node.v = self.node.a = x.new_zeros(x.shape[1:])
        spikes, matrix = [], None if self.feedback is None else self.feedback.T
        for current in x.unbind():
            s = self.node(current if matrix is None else torch.addmm(current, s, matrix))
            spikes.append(s)
        self.node.reset()
        return torch.stack(spikes)


class FlexSN(Plain):
    """SpikingJelly's compiler, for CUDA and without feedback. There it gets its arctan, as its LIF does."""

    def __init__(self, gain: Tensor, feedback: Tensor | None) -> None:
        from spikingjelly.activation_based import neuron, surrogate

        super().__init__(gain, feedback)
        fire = partial(surrogate.ATan.spiking_function, alpha=2.0) if gain.is_cuda else spike

        def core(x: Tensor, gain: Tensor, u: Tensor, a: Tensor) -> State:
            h = LEAK * u + x - gain * a
            s = fire(h - 1)
            return s, h - s.detach(), DECAY * a + s

        self.node = neuron.FlexSN(core, num_states=2)

    def forward(self, x: Tensor) -> Tensor:
        spikes = self.node(x, self.gain.expand_as(x))  # It takes no parameter for each channel, so this is an input.
        self.node.reset()
        return spikes


class SnnTorch(Plain):
    """Its ``Leaky``, with the adaptation and the reset around it."""

    def __init__(self, gain: Tensor, feedback: Tensor | None) -> None:
        import snntorch

        super().__init__(gain, feedback)
        self.node = snntorch.Leaky(LEAK, spike_grad=spike, reset_mechanism="none").to(gain)

    def step(self, x: Tensor, u: Tensor, a: Tensor) -> State:
        s, h = self.node(torch.addcmul(x, self.gain, a, value=-1), u)
        return s, h - s.detach(), torch.add(s, a, alpha=DECAY)


class Norse(Plain):
    """A function from input and state, with its threshold, in its cell."""

    def __init__(self, gain: Tensor, feedback: Tensor | None) -> None:
        from norse.torch.functional.threshold import threshold
        from norse.torch.module.snn import SNNCell

        def activation(x: Tensor, state: State, p: Any, dt: float) -> tuple[Tensor, State]:
            u, a = state
            h = _charge(x, u, a, p["gain"])
            s = threshold(h - 1, "triangle", SCALE)
            return s, (h - s.detach(), torch.add(s, a, alpha=DECAY))

        super().__init__(gain, feedback)
        self.cell = SNNCell(activation, None, {"gain": self.gain})

    def step(self, x: Tensor, u: Tensor, a: Tensor) -> State:
        s, state = self.cell(x, (u, a))
        return s, *state


PEERS: dict[str, type[Plain]] = {
    "plain PyTorch": Plain,
    "torch.compile": Compiled,
    "SpikingJelly": SpikingJelly,
    "SpikingJelly, FlexSN": FlexSN,
    "snnTorch": SnnTorch,
    "Norse": Norse,
}
