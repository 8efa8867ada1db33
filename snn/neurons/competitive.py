"""A layer of neurons that compete for their input, and learn from it with no gradient."""

import math

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count, check_positive, check_range
from snn.layers.checks import check_sequence, check_state
from snn.layers.introspection import has_hooks
from snn.layers.padding import masked
from snn.layers.passes import is_recomputing, this_pass, watchers_of
from snn.layers.state import Carry
from snn.neurons.base import Logged, Neuron
from snn.ops.backend import Backend, choose_backend, needs_plain_operations
from snn.private import never_compiled
from snn.surrogate import working_dtype

_CONSTANTS = ("leak", "inhibition", "trace_leak", "rate", "adaptation", "anneal")  # in the kernel's order


class Competitive(Neuron):
    """A winner-take-all layer that learns by spike-timing-dependent plasticity (STDP), after Diehl and Cook (2015).

    Only the neuron ``j`` that lies furthest above its threshold ``θ`` fires at a step, and inhibits the others. In
    training mode each spike changes the layer at once, and a batch's samples take turns. No gradient passes.
    It maps spikes ``[T, B, in_features]`` to ``[T, B, neurons]``, and has ``thresholds`` in its ``state_dict``.

    ```
    each step:     trace = trace_leak · trace + x[t]      v = leak · v + W · x[t]
    each spike:    v -= inhibition · v[j]                 v[j] = 0
    in training:   p = anneal / (anneal + fired[j])       fired[j] += 1
                   W[j] += p · rate · trace               W[j] /= ‖W[j]‖₂
                   θ[j] += p · adaptation                 θ -= p · adaptation / neurons
    ```

    Args:
        threshold: The mean of the adaptive thresholds. A step with k input spikes adds up to √k to a potential.
        inhibition: The lateral inhibition, as the share of the winner's potential that the others lose.
        adaptation: The rise of a threshold at a neuron's first spike. Raise this homeostasis if some never fire.
        anneal: A neuron's spikes after which that and its learning ``rate`` have halved. A huge one keeps them.
        backend: The kernel runs on the CPU, for an input on any device. ``"reference"`` is plain PyTorch.

    Example:
        ```python
        spikes = snn.Competitive(64, 10)(torch.rand(30, 8, 64) < 0.2)  # [30, 8, 10]
        ```
    """

    spike_range = (0, 1)
    thresholds: Tensor
    fired: Tensor

    def __init__(
        self,
        in_features: int,
        neurons: int,
        threshold: float = 12.0,
        leak: float = 0.99,
        inhibition: float = 1.0,
        trace_leak: float = 0.9,
        rate: float = 0.025,
        adaptation: float = 0.35,
        anneal: float = 10.0,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(None)
        check_count("in_features", in_features)
        check_count("neurons", neurons)
        check_positive("threshold", threshold)
        check_positive("anneal", anneal)
        self.leak, self.inhibition, self.trace_leak = leak, inhibition, trace_leak
        self.rate, self.adaptation, self.anneal = rate, adaptation, anneal
        for name in _CONSTANTS:
            check_range(name, getattr(self, name), 0, 1 if "leak" in name else math.inf)
        self.synapse, self.backend = nn.Linear(in_features, neurons, bias=False), backend
        weight = torch.rand(in_features, neurons)  # The kernel reads an input's weights side by side.
        self.synapse.weight = nn.Parameter((weight / weight.norm(dim=0)).T, requires_grad=False)
        self.register_buffer("thresholds", torch.full((neurons,), float(threshold)))
        self.register_buffer("fired", torch.zeros(neurons, dtype=torch.int64))

    def effective_threshold(self) -> Tensor:
        return self.thresholds

    def _logged_parameters(self) -> dict[str, Logged]:
        return {}

    def receptive_fields(self, *shape: int) -> Tensor:
        """Return a picture ``[height, width, 3]`` with each neuron's weights as a tile of ``H, W`` or ``C, H, W``."""
        if len(shape) not in (2, 3) or math.prod(shape) != self.synapse.in_features:
            raise InputError(f"{shape} is no image of {self.synapse.in_features} inputs: give H, W or C, H, W.")
        tiles = self.synapse.weight.detach().float().cpu().reshape(len(self.fired), -1, *shape[-2:])
        tiles = tiles if tiles.shape[1] == 3 else tiles.mean(1, keepdim=True).expand(-1, 3, -1, -1)
        tiles = nn.functional.normalize(tiles.clamp_min(0).flatten(1), math.inf).view(tiles.shape)
        across = math.ceil(math.sqrt(len(tiles)))
        grid = nn.functional.pad(tiles, (0, 0, 0, 0, 0, 0, 0, -len(tiles) % across)).unflatten(0, (-1, across))
        return 1 - grid.permute(0, 3, 1, 4, 2).reshape(-1, across * shape[-1], 3)

    def backend_for(self, x: Tensor) -> str:
        plain = watchers_of(self) or needs_plain_operations(x)
        return choose_backend("reference" if plain else self.backend, x.new_empty(min(1, x.numel()), device="cpu"))

    @never_compiled
    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x, self.synapse.in_features)
        if x.dim() > 3:
            raise InputError(f"Competitive expects three axes, but got the shape {list(x.shape)}. Give x.flatten(2).")
        if self.training and (is_recomputing() or not isinstance(self.synapse.weight, nn.Parameter)):
            raise InputError("Competitive writes its weights, so it cannot train if recomputed, pruned or quantised.")
        if self.training and torch.distributed.is_available() and torch.distributed.is_initialized():
            raise InputError("Competitive takes its samples in turn, which processes cannot share. Drop torchrun.")
        x = x.detach() if x.is_floating_point() else x.to(self.thresholds.dtype)
        if has_hooks(self.synapse):  # An analysis counts what the kernel adds up.
            self.synapse(x.to(self.thresholds.dtype))
        kept = self.synapse.weight.detach().T, self.thresholds, self.fired
        if not (x.shape[2], *kept[1].shape) == (x.shape[2], *kept[2].shape) == kept[0].shape:  # The kernel trusts them.
            raise InputError("Competitive needs a weight [neurons, in_features], and thresholds and fired [neurons].")
        fused, dtype = self.backend_for(x) == "cpu", working_dtype(self.thresholds)
        state = [x.new_zeros(x.shape[1], size, dtype=dtype) for size in kept[0].shape[::-1]]
        for start, old in zip(state, carry.state, strict=True) if carry and carry.state else ():
            check_state(old, start[None])
            start.copy_(old)
        valid = x.new_ones(*x.shape[:2], 1)
        if self.training and (mask := this_pass().valid_steps) is not None:  # Padding teaches nothing.
            valid = masked(valid, mask)
        given = [t.to("cpu" if fused else x.device, dtype).contiguous() for t in (x, valid, *kept, *state)]
        if fused:
            from snn.ops.cpu.competitive import compete

            spikes = compete(given, [getattr(self, name) for name in _CONSTANTS], self.training)
        else:
            with torch.autocast(x.device.type, enabled=False):
                spikes, charges = self._reference(*given)
            self._show_membranes(charges)
        for own, changed in zip(kept, given[2:], strict=False) if self.training else ():
            own.copy_(changed)
        if carry is not None:
            carry.state = tuple(each.to(x.device) for each in given[-2:])
        return spikes.to(x)

    def _reference(self, x: Tensor, valid: Tensor, *tensors: Tensor) -> list[Tensor]:
        """The spikes, and the potentials before the reset. It changes the ``tensors`` in place, as the kernel does."""
        weight, thresholds, fired, v, trace = tensors
        if self.training and len(v) > 1:
            samples = zip(x.split(1, 1), valid.split(1, 1), v.split(1), trace.split(1), strict=True)
            turns = [self._reference(*sample[:2], *tensors[:3], *sample[2:]) for sample in samples]
            return [torch.cat(each, 1) for each in zip(*turns, strict=True)]
        outputs, charges = [], []
        for step, counts in zip(x, valid, strict=True):
            trace.copy_(self.trace_leak * trace + step)
            charges.append(charge := self.leak * v + step @ weight)
            excess, winner = (charge - thresholds).max(1, keepdim=True)
            spikes = ((torch.arange(len(fired), device=x.device) == winner) & (excess > 0)) * counts
            outputs.append(spikes + (charge - charge))  # A potential that is not finite shows in the spikes.
            v.copy_((1 - spikes) * (charge - self.inhibition * (spikes * charge).sum(1, keepdim=True)))
            if self.training and spikes.any():
                plasticity, own = self.anneal / (self.anneal + fired[int(winner)]), weight[:, int(winner)]
                own.copy_(nn.functional.normalize(own + plasticity * self.rate * trace[0], dim=0))
                thresholds += plasticity * self.adaptation * (spikes[0] - 1 / len(fired))
                fired += spikes[0]
        return [torch.stack(outputs), torch.stack(charges)]

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in _CONSTANTS)
