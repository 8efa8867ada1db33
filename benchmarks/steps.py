"""What is timed: a training step under some rule, a batch's evaluation, or a stream, in ``snn`` and in a peer."""

import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import snn
from benchmarks import neurons, peers
from benchmarks.cases import OTHER_PEERS, PEERS, RULES, Case
from benchmarks.networks import CLASSES, Problem, problem
from snn.hardware import autocast
from snn.neurons.base import backend_in_use

_RULES = {
    "truncated": "truncated:Truncated",
    "sltt": "truncated:SLTT",
    "ottt": "truncated:OTTT",
    "rate": "rate:RateBased",
}
WINDOW = 2  # the default of rule=truncated

Pass = Callable[[], Tensor]
"""It adds any gradients to the parameters, and returns the output at every step."""


class Learner:
    """What a learning rule asks of the trainer, without the logs and checks that no peer has."""

    lengths, unlogged = None, nullcontext

    def __init__(self, model: Any, case: Case, x: Tensor) -> None:
        self.model, self.labels = model, torch.arange(x.shape[1], device=x.device) % CLASSES
        self.autocast = nullcontext if case.precision == "fp32" else partial(autocast, x.device, case.precision)

    def forward(self, x: Tensor) -> Tensor:
        with self.autocast():
            return self.model(x, per_step=True) if isinstance(self.model, snn.models.Network) else self.model(x)

    def scan(self, x: Tensor, state: Any, last: bool = True) -> Any:
        with self.autocast():
            return self.model.scan(x, state)

    def loss(self, steps: Tensor, *_: object) -> Tensor:
        return F.cross_entropy(steps.mean(0, dtype=torch.promote_types(steps.dtype, torch.float32)), self.labels)

    def part_of_loss(self, steps: Tensor, targets: object, start: int, total: int) -> Tensor:
        return self.loss(steps) * (len(steps) / total)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def whole(self, x: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.model.training):
            steps = self.forward(x)
        if self.model.training:
            self.loss(steps).backward()
        return steps


def ours(case: Case, given: Problem, rule: str) -> Pass:
    model, x = given.model, given.x
    learner = Learner(model, case, x)
    if case.kind.startswith("vgg") and backend_in_use(model, x.device) == "reference":
        raise RuntimeError(f"snn has no kernels on {x.device}.")
    if rule in RULES:
        method = pkgutil.resolve_name(f"snn.learning.{_RULES[rule]}")()
        method.prepare(model)
        return partial(method, learner, x, learner.labels)

    @torch.no_grad()
    def stream() -> Tensor:
        state, outputs = None, []
        with learner.autocast():
            for piece in x.split(1):
                output, state = model.scan(piece, state)
                outputs.append(output)
        return torch.cat(outputs)

    return stream if case.kind == "stream" else partial(learner.whole, x)


class Traced(nn.Module):
    """A synapse under OTTT. Backward finds the trace where the input was saved, so the synapse runs only once."""

    def __init__(self, synapse: nn.Module, decay: float) -> None:
        super().__init__()
        self.synapse, self.decay, self.state = synapse, decay, None

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        trace = self.state = x.detach() if self.state is None else torch.add(x.detach(), self.state, alpha=self.decay)

        def pack(saved: Tensor) -> Tensor:
            return trace.as_strided(saved.shape, saved.stride()) if saved.data_ptr() == x.data_ptr() else saved

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            return self.synapse(x)


def peer_model(name: str, case: Case, model: nn.Module) -> nn.Sequential:
    classes = {"SpikingJelly": neurons.SpikingJelly, "memopt": neurons.SpikingJelly, "snnTorch": neurons.SnnTorch}
    whole = name == "compiled-whole" or (name == "compiled" and case.kind in ("small", "stream"))  # They cost calls.
    neuron = neurons.Compiled if name == "compiled" and not whole else classes.get(name, neurons.Loop)
    if case.kind == "rate":
        neuron = neurons.CompiledRates if name == "compiled" else neurons.Rates
    net = peers.translate(model, neuron)
    if case.kind == "ottt":
        for index in [index for index, layer in enumerate(net) if list(layer.parameters())][1:]:
            net[index] = Traced(net[index], net[1].leak)
    if whole:
        net.forward = neurons.compiled(partial(nn.Sequential.forward, net), dynamic=False)
    return peers.with_memopt(net) if name == "memopt" else net


def peer(case: Case, net: nn.Module, x: Tensor) -> Pass:
    total, static, learner = len(x), x.stride(0) == 0, Learner(net, case, x)
    window = {"truncated": WINDOW, "sltt": 1, "ottt": 1, "stream": 1}.get(case.kind, total)
    stateful = [layer for layer in net.modules() if isinstance(layer, neurons.Loop | Traced)]
    for layer in stateful:
        layer.steps, layer.streams = window, window < total

    def inputs() -> Tensor:
        return (x[:1] if static else x).movedim(2, -1).contiguous() if x.dim() > 3 else x

    def rates() -> Tensor:
        with torch.no_grad():
            steps = learner.forward(images := inputs())
        mean = learner.forward(images)
        learner.loss(steps + (mean - mean.detach())).backward()
        return steps

    def windows() -> Tensor:
        outputs = []
        with torch.set_grad_enabled(net.training):
            for piece in [inputs()] * (total // window) if static else x.split(window):
                steps = learner.forward(piece)
                if net.training:
                    learner.part_of_loss(steps, None, 0, total).backward()
                outputs.append(steps)
        for layer in stateful:
            layer.state = None
        return torch.cat(outputs)

    return rates if case.kind == "rate" else windows if window < total else lambda: learner.whole(inputs())


def placed(given: Problem, to: torch.device | torch.dtype) -> Problem:
    model, x, sizes = given
    x = x[0].to(to).expand(x.shape) if x.stride(0) == 0 else x.detach().to(to).requires_grad_(x.requires_grad)
    return Problem(model.to(to), x, f"{sizes}, T={len(x)}, batch {x.shape[1]}")


def prepare(name: str, case: Case) -> tuple[Callable[[], object], str]:
    """The step, with an update by SGD if it trains, and its sizes in words."""
    model, x, sizes = given = placed(problem(case, name), torch.device(case.device))
    if name == "JAX":
        from benchmarks.jax_scan import in_jax

        return in_jax(model, x), sizes
    if name in (*PEERS, *OTHER_PEERS):
        torch.set_flush_denormal(True)  # as our kernels and XLA do: decaying traces would slow a CPU down
        run = peer(case, model := peer_model(name, case, model), x)
    else:
        run = ours(case, given, name if name in RULES else case.kind)
    learnt = list(model.parameters()) if model.training else []
    # So low a rate that the spikes stay as dense as they were drawn, however many steps a contender takes.
    optimizer = torch.optim.SGD(learnt, lr=1e-7, momentum=0.9, fused=True) if learnt else None

    def step() -> None:
        run()
        x.grad = None
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step, sizes
