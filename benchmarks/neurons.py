"""A layer of ``snn``'s neurons, with its norm and feedback, in each peer. Sequences are ``[T, B, ..., C]``."""

import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import snn
from benchmarks.networks import DECAY, State

UNROLLED = 8  # the most steps that torch.compile gets as one graph, with their norm
CHUNKS = (10, 8, 5, 4, 2, 1)  # A longer sequence would take minutes, and goes in pieces of one of these lengths.


def slope(h: Tensor, threshold: float, surrogate: str) -> Tensor:
    """With ``snn``'s defaults, in as few passes over memory as PyTorch allows."""
    x = h - threshold
    if surrogate == "ArcTan":
        return torch.addcmul(x.new_ones(()), x, x, value=math.pi**2, out=x).reciprocal_()
    if surrogate == "Sigmoid":
        return x.mul_(4).sigmoid_().addcmul_(x, x, value=-1).mul_(4)
    return x.abs_().mul_(-0.3).add_(0.3).clamp_min_(0)


def above(h: Tensor, threshold: float, inclusive: bool) -> Tensor:
    return (h >= threshold if inclusive else h > threshold).to(h.dtype)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, threshold: float, inclusive: bool, surrogate: str) -> Tensor:
        ctx.save_for_backward(h)
        ctx.settings = threshold, surrogate
        return above(h, threshold, inclusive)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return slope(ctx.saved_tensors[0], *ctx.settings).mul_(grad), None, None, None


def normalized(norm: nn.Module, x: Tensor) -> Tensor:
    """PyTorch's channels-last kernel."""
    return norm(x.flatten(0, -2)).view(x.shape)


class Loop(nn.Module):
    """Plain PyTorch, with a fixed threshold. ``norms`` are none, one for all steps, or one for each."""

    def __init__(self, ours: Any, norms: Sequence[nn.Module], feedback: nn.Module | None) -> None:
        super().__init__()
        self.norm = norms[0] if len(norms) == 1 else None
        self.norms, self.feedback = nn.ModuleList(norms if len(norms) > 1 else ()), feedback
        self.leak, self.threshold, self.hard = ours.leak.item(), ours.threshold.item(), ours.reset == "hard"
        self.inclusive, self.surrogate = ours.inclusive, type(ours.surrogate).__name__
        self.averages, self.sigma = isinstance(ours, snn.PLIF), getattr(ours, "sigma", 0)
        self.gain = nn.Parameter(ours.gain.detach().clone()) if hasattr(ours, "gain") else None
        self.steps, self.streams = 0, False
        """The length to which a static input is expanded, and whether the state is kept for the next call."""
        self.state: State | None = None

    def fire(self, h: Tensor, threshold: float) -> Tensor:
        if h.requires_grad:
            return Spike.apply(h, threshold, self.inclusive, self.surrogate)
        return above(h, threshold, self.inclusive)

    def discharge(self, h: Tensor, s: Tensor) -> Tensor:
        return torch.addcmul(h, h, s.detach(), value=-1) if self.hard else h.sub(s.detach(), alpha=self.threshold)

    def step(self, x: Tensor, state: State | None) -> State:
        """The spikes, the potential, and any adaptation."""
        if state is None:
            h = x * (1 - self.leak) if self.averages else x
        else:
            h = torch.lerp(x, state[1], self.leak) if self.averages else torch.add(x, state[1], alpha=self.leak)
            h = h if self.gain is None else h.addcmul_(self.gain, state[2], value=-1)
        s = self.fire(h, self.threshold)
        if self.gain is None:
            return s, self.discharge(h, s)
        return s, self.discharge(h, s), s if state is None else torch.add(s, state[2], alpha=DECAY)

    def scan(self, x: Tensor, norms: Sequence[nn.Module], state: State | None) -> tuple[Tensor, State]:
        spikes = []
        for t, current in enumerate(x.unbind()):
            current = normalized(norms[t], current) if norms else current
            if self.feedback is not None and state is not None:
                current = current + self.feedback(state[0])
            state = self.step(current, state)
            spikes.append(state[0])
        return spikes[0][None] if len(spikes) == 1 else torch.stack(spikes), state

    def currents(self, x: Tensor) -> Tensor:
        x = x if self.norm is None else normalized(self.norm, x)
        x = x if len(x) == self.steps else x.expand(self.steps, *x.shape[1:])
        return x.add(torch.randn_like(x), alpha=self.sigma) if self.sigma else x  # One draw is faster than T.

    def run(self, x: Tensor, state: State | None) -> tuple[Tensor, State | None]:
        spikes, state = self.scan(self.currents(x), self.norms, state)
        return spikes, state if self.streams else None

    def forward(self, x: Tensor) -> Tensor:
        spikes, state = self.run(x, self.state)
        if self.streams:
            # Not in run: compiled there, a detached alias of the spikes would take their gradient away.
            self.state = tuple(part.detach() for part in state) if spikes.requires_grad else state
        return spikes


def compiled(function: Any, dynamic: bool = True) -> Any:
    """With symbolic sizes, one graph serves all layers and seeds, and is found again in the cache on disk."""
    settings = torch._dynamo.config
    settings.recompile_limit, settings.specialize_float, settings.specialize_int = 64, True, True
    settings.force_parameter_static_shapes = settings.force_nn_module_property_static_shapes = not dynamic
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True
    torch.fx.experimental._config.use_duck_shape = False
    # Otherwise the sizes and the threads of the run that filled the cache would decide whether a loop is parallel.
    return torch.compile(function, dynamic=dynamic, fullgraph=True, options={"cpp.dynamic_threads": dynamic})


class Compiled(Loop):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        dynamic = self.feedback is None or isinstance(self.feedback, nn.Linear)  # It fails on a convolution's strides.
        self.whole, self.piece = compiled(Loop.run, dynamic), compiled(Loop.scan, dynamic)

    def run(self, x: Tensor, state: State | None) -> tuple[Tensor, State | None]:
        # A view would have the compiler guard on its base too, and make more graphs.
        shape = (len(x), -1, x.shape[-1]) if self.feedback is None else x.shape
        rows = torch.ops.aten._unsafe_view(x.contiguous(), shape)
        if self.steps <= UNROLLED:
            spikes, state = self.whole(self, rows, state)
        else:
            size, pieces = next(size for size in CHUNKS if self.steps % size == 0), []
            # With a gradient, as every later state has, so that one graph serves all pieces.
            state = tuple(torch.zeros_like(rows[0], requires_grad=True) for _ in range(2 + (self.gain is not None)))
            for index, piece in enumerate(self.currents(rows).split(size)):
                fired, state = self.piece(self, piece, list(self.norms)[index * size :][:size], state)
                pieces.append(fired)
            spikes = torch.cat(pieces)
        return spikes.view(-1, *x.shape[1:]), state


class SpikingJelly(Loop):
    """The multi-step functions that its nodes wrap. On CUDA, a node would give the membrane the input's type, and any
    but float32 takes the Python loop. Its kernels there know only its own surrogates, so it gets its arctan.
    """

    def __init__(self, ours: Any, *arguments: Any) -> None:
        # Read at its import. With a kernel named, it raises where it would have fallen back to its loop.
        named = {kind: os.environ.setdefault(f"SJ_{kind}_CUDA_IMPLEMENTATION", "triton") for kind in ("LIF", "IF")}
        from spikingjelly.activation_based import functional, surrogate

        super().__init__(ours, *arguments)
        if (device := ours.threshold.device).type == "cuda":
            kind = "LIF" if self.leak < 1 else "IF"
            path = functional.neuron_implementation(kind.lower(), device)["implementation"]
            if path == "torch" or path != named[kind]:
                raise RuntimeError(f"SpikingJelly must be held to a fused kernel, but it chose {path!r} on {device}.")
        triangle = surrogate.ATan() if device.type == "cuda" else partial(self.fire, threshold=0.0)
        fire = {"ArcTan": surrogate.ATan(), "Sigmoid": surrogate.Sigmoid(), "Triangle": triangle}[self.surrogate]
        options = {"v_threshold": self.threshold, "v_reset": 0.0 if self.hard else None, "detach_reset": True}
        if self.leak < 1:
            options |= {"tau": 1 / (1 - self.leak), "decay_input": self.averages}
        function = functional.lif_multi_step if self.leak < 1 else functional.if_multi_step
        self.multi_step = partial(function, surrogate_function=fire, **options)

    def all_steps(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        u = torch.zeros_like(x[0], dtype=torch.float32 if x.is_cuda else x.dtype) if state is None else state[-1]
        spikes, u, _ = self.multi_step(x, u)
        return spikes, (u,)

    def step(self, x: Tensor, state: State | None) -> State:
        spikes, (u,) = self.all_steps(x[None], state)
        return spikes.squeeze(0), u

    def scan(self, x: Tensor, norms: Sequence[nn.Module], state: State | None) -> tuple[Tensor, State]:
        if self.feedback is not None:
            return super().scan(x, norms, state)
        return self.all_steps(torch.stack(list(map(normalized, norms, x.unbind()))) if norms else x, state)


class SnnTorch(Loop):
    """Its own reset comes a step late and skips the leak. Ours, applied here, takes one operation fewer."""

    def __init__(self, ours: Any, *arguments: Any) -> None:
        import snntorch

        super().__init__(ours, *arguments)
        fire = partial(self.fire, threshold=0.0)
        self.node = snntorch.Leaky(self.leak, self.threshold, fire, reset_mechanism="none").to(ours.threshold)

    def step(self, x: Tensor, state: State | None) -> State:
        s, h = self.node(x * (1 - self.leak) if self.averages else x, state[1] if state else torch.zeros_like(x))
        return s, self.discharge(h, s)

    def forward(self, x: Tensor) -> Tensor:
        spikes = super().forward(x)
        if spikes.requires_grad:
            self.node.mem = self.node.reset = torch.zeros(0)  # It would hold this step's graph during the next.
        return spikes


class Rates(Loop):
    """Rate-based backpropagation, for a soft reset. The pass without a graph leaves the sums for the one with it."""

    def sums(self, x: Tensor) -> tuple[Tensor, Tensor]:
        spikes, slopes, trace, h = [], 0, 0.0, None
        for current in self.currents(x):
            h = torch.add(current, self.discharge(h, spikes[-1]), alpha=self.leak) if spikes else current
            spikes.append(self.fire(h, self.threshold))
            trace = 1 + self.leak * trace
            slopes = slope(h, self.threshold, self.surrogate).mul_(trace / self.steps).add_(slopes)
        return torch.stack(spikes), slopes

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            (rates, slopes), self.state = self.state, None
            return torch.addcmul(rates, slopes, x - x.detach())
        spikes, slopes = self.sums(x)
        self.state = spikes.mean(0), slopes
        return spikes


class CompiledRates(Rates):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.sums = partial(compiled(Rates.sums), self)
