"""A layer of neurons that compete for their input, and learn from it with no gradient."""

import math

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count, check_positive, check_range
from snn.layers.checks import check_sequence, check_state
from snn.layers.introspection import has_hooks
from snn.layers.passes import is_recomputing, watchers_of
from snn.layers.state import Carry
from snn.neurons.base import Logged, Neuron
from snn.ops.backend import Backend, choose_backend, needs_plain_operations
from snn.ops.competitive import Constants, Tensors, reference
from snn.private import never_compiled
from snn.surrogate import working_dtype


class Competitive(Neuron):
    """A winner-take-all layer that learns by spike-timing-dependent plasticity (STDP), after Diehl and Cook (2015).

    It holds its weights ``W`` in ``synapse``. At each step, only the neuron ``j`` that lies furthest above its
    threshold fires, and lateral inhibition sets the others back:

    ```
    trace = trace_leak · trace + x[t]        h = leak · v + W · x[t]
    if j fires:  v = h - inhibition · h[j],  v[j] = 0        else:  v = h
    ```

    In training mode each spike changes the layer at once, and a batch's samples take turns. Eval mode changes nothing.

    ```
    p = anneal / (anneal + fired[j])         fired[j] += 1
    W[j] += p · rate · trace                 W[j] /= ‖W[j]‖₂
    θ[j] += p · adaptation                   θ -= p · adaptation / neurons
    ```

    ``thresholds`` and ``fired`` are in the ``state_dict``. No gradient passes the layer. Its kernel runs on the CPU,
    whatever the input's device.

    Args:
        in_features: The number of inputs.
        neurons: The number of neurons.
        threshold: The mean of the adaptive thresholds θ. A step with k input spikes adds up to √k to a potential.
            A layer that never fires never learns.
        leak: The share of its membrane potential that a neuron keeps from one step to the next.
        inhibition: The share of the winner's potential that the other neurons lose.
        trace_leak: The same as ``leak``, for the trace of each input's spikes.
        rate: The learning rate at a neuron's first spike.
        adaptation: The rise of a threshold at a neuron's first spike. This homeostasis keeps all neurons in use.
        anneal: The number of a neuron's spikes after which both have halved. A huge one keeps them constant.
        backend: ``"reference"`` runs plain PyTorch, on the input's device.

    Shape:
        The input spikes are ``[T, B, in_features]``, and the output spikes ``[T, B, neurons]``.

    Example:
        ```python
        layer = snn.Competitive(64, 10)
        spikes = layer(torch.rand(30, 8, 64) < 0.2)  # [30, 8, 10]
        assert layer.fired.sum() == spikes.sum() > 0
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
        *,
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
        for name, value in (("leak", leak), ("trace_leak", trace_leak)):
            check_range(name, value, 0, 1)
        for name, value in (("inhibition", inhibition), ("rate", rate), ("adaptation", adaptation)):
            check_range(name, value, 0)
        self.leak, self.inhibition, self.trace_leak = leak, inhibition, trace_leak
        self.rate, self.adaptation, self.anneal = rate, adaptation, anneal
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
        """Return each neuron's weights as a tile of ``shape``, ``(H, W)`` or ``(C, H, W)``, in one picture.

        The picture is ``[height, width, 3]`` on the CPU. White is 0, and black is a tile's largest weight.
        """
        if len(shape) not in (2, 3) or math.prod(shape) != self.synapse.in_features:
            raise InputError(f"{shape} is no image of {self.synapse.in_features} inputs: give H, W or C, H, W.")
        tiles = self.synapse.weight.detach().float().cpu().reshape(len(self.fired), -1, *shape[-2:])
        tiles = tiles if tiles.shape[1] == 3 else tiles.mean(1, keepdim=True).expand(-1, 3, -1, -1)
        tiles = nn.functional.normalize(tiles.clamp_min(0), math.inf, (1, 2, 3))
        across = math.ceil(math.sqrt(len(tiles)))
        grid = nn.functional.pad(tiles, (0, 0, 0, 0, 0, 0, 0, -len(tiles) % across)).unflatten(0, (-1, across))
        return 1 - grid.permute(0, 3, 1, 4, 2).reshape(-1, across * shape[-1], 3)

    def backend_for(self, x: Tensor) -> str:
        """Return the back end that runs this layer on ``x``: ``"cpu"`` or ``"reference"``."""
        plain = watchers_of(self) or needs_plain_operations(x)
        return choose_backend("reference" if plain else self.backend, x.new_empty(min(1, x.numel()), device="cpu"))

    @never_compiled
    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x, self.synapse.in_features)
        if x.dim() > 3:
            raise InputError(f"Competitive expects three axes, but got the shape {list(x.shape)}. Give x.flatten(2).")
        if self.training and (is_recomputing() or not isinstance(self.synapse.weight, nn.Parameter)):
            raise InputError("Competitive writes its weights, so it cannot train while it is recomputed or pruned.")
        x = x.detach() if x.is_floating_point() else x.to(self.thresholds.dtype)
        if has_hooks(self.synapse):  # An analysis counts what the kernel adds up.
            self.synapse(x.to(self.thresholds.dtype))
        kept = self.synapse.weight.detach().T, self.thresholds, self.fired
        fused, dtype = self.backend_for(x) == "cpu", working_dtype(self.thresholds)
        state = [x.new_zeros(x.shape[1], size, dtype=dtype) for size in kept[0].shape[::-1]]
        for start, old in zip(state, carry.state, strict=True) if carry and carry.state else ():
            check_state(old, start[None])
            start.copy_(old)
        inputs, *tensors = (t.to("cpu" if fused else x.device, dtype).contiguous() for t in (x, *kept, *state))
        given, constants = Tensors(*tensors), Constants(*(getattr(self, name) for name in Constants._fields))
        if fused:
            from snn.ops.cpu.competitive import compete

            spikes = compete(inputs, given, constants, self.training)
        else:
            with torch.autocast(x.device.type, enabled=False):
                spikes, charges = reference(inputs, given, constants, self.training)
            self._show_membranes(charges)
        for own, changed in zip(kept, given, strict=False) if self.training else ():
            own.copy_(changed)
        if carry is not None:
            carry.state = given.potentials.to(x.device), given.traces.to(x.device)
        return spikes.to(x)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in Constants._fields)
