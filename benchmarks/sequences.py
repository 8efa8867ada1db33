"""The cases over long sequences: forward and backward through adaptive neurons, from the same values for everyone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import adaptive
from benchmarks.cases import JAX, JAX_CHECKPOINT, Case

INPUTS, CLASSES, LAYERS = 4, 6, 2  # as in labelling each step of an ECG

Results = tuple[Tensor, dict[str, Tensor]]
"""The output, and the gradients by the names of ``Problem.learnt``."""


@dataclass(frozen=True)
class Problem:
    learnt: dict[str, Tensor]
    """All that gets a gradient."""
    upstream: Tensor
    """The gradient of the output. It stands for a loss at each step, whose cost is no library's."""
    spikes: Tensor | None = None
    """A net's input. That of a neuron alone is among ``learnt``, as it would be behind a synapse."""


def problem(case: Case, dtype: torch.dtype = torch.float32) -> Problem:
    """The scales make 5 to 15% of the neurons fire at a step. Our recurrent kernel's time depends on that."""
    generator, width, steps = torch.Generator().manual_seed(0), int(case.width), (case.timesteps, case.batch)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype).to(case.device)

    if case.kind == "adaptive":
        learnt = {"currents": 0.25 + 0.5 * normal(*steps, width), "gain": 0.1 + 0.02 * normal(width)}
        return Problem(learnt, normal(*steps, width))
    learnt = {"readout": normal(CLASSES, width) / width**0.5}
    for layer, before in enumerate((INPUTS, *[width] * (LAYERS - 1))):
        learnt[f"synapse{layer}"] = (normal(width, before) + 1.5 / before**0.5) / before**0.5
        learnt[f"gain{layer}"] = 0.1 + 0.02 * normal(width)
        learnt[f"feedback{layer}"] = 0.2 * normal(width, width) / width**0.5
    return Problem(learnt, normal(*steps, CLASSES), (normal(*steps, INPUTS) > 1.3).to(dtype))


def _layer(name: str, gain: Tensor, feedback: Tensor | None) -> tuple[nn.Module, Tensor, Tensor | None]:
    """The contender's layer, with its own gain and matrix."""
    if name in adaptive.PEERS:
        peer = adaptive.PEERS[name](gain, feedback)
        return peer, peer.gain, peer.feedback
    layer = adaptive.ours(gain, feedback).to(gain)
    if layer.backend_for(gain.expand(2, 2, -1)) == "reference":  # type: ignore[operator]
        raise RuntimeError(f"snn does not fuse this neuron on {gain.device}.")
    if feedback is None:
        return layer, layer.get_parameter("gain"), None
    return layer, layer.get_parameter("neuron.gain"), layer.get_parameter("feedback.weight")


def in_torch(name: str, given: Problem) -> Callable[[], Results]:
    learnt, layers = {key: value.clone().requires_grad_() for key, value in given.learnt.items()}, []
    for suffix in [""] if given.spikes is None else map(str, range(LAYERS)):
        gain, feedback = f"gain{suffix}", f"feedback{suffix}"
        layer, learnt[gain], matrix = _layer(name, given.learnt[gain], given.learnt.get(feedback))
        layers.append(layer)
        if matrix is not None:
            learnt[feedback] = matrix

    def forward() -> Tensor:
        if (x := given.spikes) is None:
            return layers[0](learnt["currents"])
        for index, layer in enumerate(layers):
            x = layer(F.linear(x, learnt[f"synapse{index}"]))
        return F.linear(x, learnt["readout"])

    def step() -> Results:
        output = forward()
        gradients = torch.autograd.grad(output, list(learnt.values()), given.upstream)
        return output.detach(), dict(zip(learnt, gradients, strict=True))

    return step


def prepare(name: str, case: Case) -> Callable[[], object]:
    if name in (JAX.name, JAX_CHECKPOINT.name):
        from benchmarks.jax_scan import in_jax

        given = problem(case)
        return in_jax(given.learnt, given.upstream, given.spikes, name == JAX_CHECKPOINT.name)
    if name in adaptive.PEERS:
        torch.set_flush_denormal(True)  # as our kernels and XLA do: decaying traces would slow a CPU down
    return in_torch(name, problem(case))
