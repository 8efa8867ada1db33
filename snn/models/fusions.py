"""The fusions: work that a container skips, or keeps in less space, between layers that it knows.

It knows a layer by its exact ``forward``, and only while no hook could tell. Any other layer is called as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.prune import BasePruningMethod

from snn.layers.checks import check_tensor
from snn.layers.folding import Folded, is_large, is_norm, may_replace
from snn.layers.image_layers import (
    convolve_one_row,
    crashes_channels_last,
    gives_much,
    pool_of,
    suits_max_pool,
    suits_one_row,
    suits_winograd,
)
from snn.layers.introspection import Counting, Observer, has_hooks
from snn.layers.over_time import OverTime, as_batch
from snn.layers.passes import this_pass
from snn.layers.rewiring import Rewiring
from snn.layers.state import Carry, Streaming, call
from snn.layers.synapses import Synapse, skips_zeros
from snn.neurons.direct import checked_plan
from snn.neurons.recurrent import Recurrent
from snn.neurons.step import StepNeuron
from snn.ops.backend import choose_backend
from snn.ops.compact import Compact, Recomputed, Spikes, as_spikes, is_huge, keep, may_save_less, saving, worth_it
from snn.ops.convolution import convolve
from snn.ops.images import in_planes, max_pool
from snn.ops.reference import avg_pool_2x2
from snn.ops.rows import Plan, is_planar
from snn.ops.sparse import sparse_linear
from snn.private import convolution_of, forward_hooks


@dataclass
class Flow:
    """Each layer replaces ``x`` in place, so that no frame of a nested container keeps an old activation alive."""

    x: Tensor
    any_layout: bool = False
    """Whether all layers take any strides, as the shipped models' do. Otherwise a user's may count on ``.view()``."""
    steps: int = 0
    """If not 0, the input is static: ``x`` is one step, and stands for this many."""
    compact: Compact | None = None
    """How backward can keep ``x`` in less space."""
    rearranged: bool = False
    """Whether a fusion has left ``x`` with other strides than the contiguous ones that a user's layer is owed."""
    pooled: bool = False
    """Whether the neuron's kernel has already done the work of the pool that comes next."""
    folded: Folded | None = None
    """A bias and a norm of PyTorch's that ``x`` still lacks. Only a layer that is known to take them comes next."""

    def put(self, x: Tensor) -> None:
        """Take a layer's output. If that is a view of its input, it can be kept in the same way."""
        self.x = x
        if self.compact is not None and not self.compact.holds(x):
            self.compact = None

    def expand(self) -> Tensor:
        """The whole sequence: that of a static input takes no memory."""
        if self.steps:
            # Backward sums the steps into a contiguous tensor, so expand in the order of the memory.
            axis = 2 if self.x.dim() == 5 and self.x.stride(2) == 1 else -1
            x = self.x.movedim(axis, -1)
            self.x, self.steps = x.expand(self.steps, *x.shape[1:]).movedim(-1, axis), 0
        return self.x

    def release(self) -> Tensor:
        """The whole sequence, for code that may do anything with it."""
        if self.compact is not None:
            self.compact.revoke()  # also for the other path of a residual block
        x = self.expand()
        self.x, self.compact, self.rearranged = x.contiguous() if self.rearranged else x, None, False
        return self.x

    def settle(self) -> None:
        """Apply what was left for a kernel that does not come."""
        if (folded := self.folded) is not None:
            x, self.folded = self.expand(), None
            planes = not (self.any_layout or self.rearranged) and (x.dim() < 3 or in_planes(x[0]))
            with saving(self.compact):
                self.put(folded.apply(as_batch(x), planes and x.dim() == 5).unflatten(0, x.shape[:2]))

    def fork(self) -> "Flow":
        return Flow(self.x, self.any_layout, self.steps, self.compact, self.rearranged)


# Each acts on every sample alone, draws nothing, takes any strides, and leaves its input as it is.
_PLAIN = (nn.Conv2d, nn.Linear, nn.AvgPool2d, nn.MaxPool1d, nn.MaxPool2d, nn.AdaptiveAvgPool2d, nn.Flatten, nn.Identity)
_IMAGE_CHANNELS = 3  # A convolution of so few is cheap to repeat.
_MOST_POOLED = 8  # Spikes at one step. The logs add up eight windows of four in bfloat16, which counts to 256.


def behaves_as(layer: nn.Module | None, kind: type[nn.Module], harmless: tuple[type, ...] = ()) -> bool:
    """Whether a call of ``layer``, whole or in a stream, runs ``kind``'s code and nobody else's."""
    if layer is None or type(layer).forward is not kind.forward:
        return False
    return getattr(type(layer), "scan", Streaming.scan) is Streaming.scan and not has_hooks(layer, harmless)


def is_neuron(layer: nn.Module | None) -> bool:
    return behaves_as(layer, StepNeuron, (Observer,))


def run_neuron(neuron: StepNeuron, flow: Flow, carry: Carry | None, following: nn.Module | None) -> None:
    """The kernel takes a static input as one step, and pools if ``following`` would. Its spikes can be packed."""
    plan = checked_plan(neuron, flow.x)
    if flow.folded is not None and not _takes_folded(neuron, flow, flow.folded):
        flow.settle()
    bounds = (0, 1) if plan.traced.binary else neuron.spike_range
    fused = plan.backend != "reference" and neuron._fuses_norm()
    pool = _pool_to_join(neuron, flow.x, plan.backend, bounds, following) if fused else ""
    if pool and plan.backend == "triton" and choose_backend(neuron.backend, flow.x, fused=pool) == "reference":
        plan, fused = Plan(), False
    if not fused:
        flow.settle()
    else:
        if pool and is_planar(flow.x, plan.backend):  # The kernel pools channels-last, and the norm shares that copy.
            flow.put(flow.x.movedim(2, -1).contiguous().movedim(-1, 2))
            flow.rearranged = not flow.any_layout
        plan = Plan(plan.backend, plan.traced, pool, static=flow.steps > 0 and not torch.compiler.is_compiling())
        if _drops_spikes(pool, flow.x) and has_hooks(neuron):
            plan = plan._replace(unpooled=[])
    x = flow.expand() if fused or (neuron._fuses_norm() and neuron._is_built_in()) else flow.release()
    with saving(flow.compact):
        flow.x, flow.folded = neuron(x, carry=carry, plan=plan, folded=flow.folded), None
    if plan.unpooled:
        plan.unpooled.clear()  # Backward keeps the plan, and must not keep the input through it.
    packed = bounds if this_pass().run_neuron is None else None  # A learning rule may give rates.
    flow.compact, flow.pooled = as_spikes(flow.x, plan.backend, packed, plan.window), bool(plan.pool)


def run_recurrent(layer: Recurrent, flow: Flow, carry: Carry | None) -> None:
    """On images. A fused layer takes them in any layout, and its spikes can be packed."""
    plan = layer._plan(flow.x) if flow.x.is_floating_point() and layer._fuses_norm() else Plan()
    flow.x = call(layer, flow.release() if plan.backend == "reference" else flow.expand(), carry)
    flow.compact = as_spikes(flow.x, plan.backend, (0, 1) if plan.traced.binary else None, 1)


def is_recurrent(layer: nn.Module | None) -> bool:
    return behaves_as(layer, Recurrent, (Observer,))


def _takes_folded(neuron: StepNeuron, flow: Flow, folded: Folded) -> bool:
    free = neuron.norm is None and this_pass().run_neuron is None
    return free and is_large(flow.x.numel() * (flow.steps or 1)) and folded.suits(flow.x)


def run_over_time(block: OverTime, flow: Flow, following: nn.Module | None) -> None:
    """``block``'s layers, on one step for as long as the input is static."""
    check_tensor(block, flow.x)
    if flow.pooled and len(block) == 1:  # The neuron's kernel has done all that there was to do.
        flow.pooled = False
        return
    layers, flow.pooled = list(block)[1 if flow.pooled else 0 :], False
    norm = layers.pop() if layers and _folds(layers[-1], block, flow.x) else None
    if flow.steps and not all(type(one) in _PLAIN and _keeps_samples(one) and not has_hooks(one) for one in layers):
        flow.expand()
    steps, flow.steps, leading = flow.steps, 0, flow.x.shape[:2]
    flow.put(as_batch(flow.x))
    if is_norm(following, flow.x):  # Outside OverTime it is called as it is, and would never add a bias left for it.
        following = None
    last = following if norm is None else norm
    if isinstance(last, OverTime) and len(last) > 0 and behaves_as(last, OverTime) and _folds(last[0], last, flow.x):
        last = last[0]
    for layer, after in zip(layers, [*layers, last][1:], strict=True):
        _run_layer(layer, block, flow, after, steps or 1)
    flow.x, flow.steps = flow.x.unflatten(0, leading), steps
    flow.rearranged = flow.rearranged or (steps > 0 and not flow.any_layout)
    if norm is not None:
        flow.folded = (flow.folded or Folded())._replace(norm=norm)
        if not is_neuron(following):
            flow.settle()


def _folds(layer: nn.Module | None, block: OverTime, x: Tensor) -> bool:
    return block.backend != "reference" and is_norm(layer, x)


def _run_layer(layer: nn.Module, block: OverTime, flow: Flow, after: nn.Module | None, repeats: int) -> None:
    """``after`` gets its output, which stands for so many ``repeats``."""
    if folds := _folds(layer, block, flow.x):
        flow.folded = (flow.folded or Folded())._replace(norm=layer)
    if flow.folded is not None:
        flow.x = flow.x[None]
        flow.settle()
        flow.x = flow.x.squeeze(0)
    if folds:
        return
    cpu_kernels = block.backend != "reference" and flow.x.is_cpu
    if cpu_kernels and suits_one_row(layer, flow.x) and (is_neuron(after) or is_norm(after, flow.x)):
        flow.put(_channels_last(flow.x.unsqueeze(2)))
        with saving(flow.compact):
            flow.put(convolve_one_row(layer, flow.x))
        flow.rearranged = not flow.any_layout
        return
    convolves = isinstance(layer, nn.Conv2d) and flow.x.dim() == 4
    known = type(layer) in _PLAIN or type_before_parametrizations(layer) in _PLAIN
    if not known or has_hooks(layer, (Observer, BasePruningMethod)):
        x = flow.release()
        flow.x = layer(x.contiguous() if convolves and crashes_channels_last(layer, x) else x)
        return
    # Ours has no forward-mode gradient and no TorchScript form, which only a user's network without spikes can use.
    if pool_of(layer, flow.x.shape[2:]) == "avg_pool2d" and (flow.any_layout or flow.compact):
        spikes, flow.x = flow.compact, avg_pool_2x2(flow.x)
        flow.compact = None
        if isinstance(spikes, Spikes) and spikes.window == 1 and spikes.intact:
            flow.compact = as_spikes(flow.x, spikes.backend, spikes.bounds, 4)
        return
    if cpu_kernels and suits_max_pool(layer, flow.x):
        spikes = flow.compact
        flow.put(max_pool(flow.x))
        if isinstance(spikes, Spikes) and spikes.intact:
            flow.compact = as_spikes(flow.x, spikes.backend, spikes.bounds, spikes.window)
        return
    whole = type(layer) is nn.AdaptiveAvgPool2d and layer.output_size == 1 and block.backend != "reference"
    if whole and flow.any_layout and may_replace(layer, flow.x):
        # PyTorch's gradient would be contiguous, and shortcuts would carry that layout to the norms, which slows them.
        flow.put(flow.x.movedim(-3, -1).mean((-3, -2), True).movedim(-1, -3))
        return
    feeds_neuron = is_neuron(after)
    feeds_norm = convolves and not feeds_neuron and _folds(after, block, flow.x) and gives_much(layer, flow.x, repeats)
    # The kernels work channels-last. Before any other layer of a user's, going there and back would only cost.
    stride = layer.stride[0] if type(layer) is nn.Conv2d and cpu_kernels else 0
    winograd = stride > 0 and suits_winograd(layer, flow.x, stride)
    gains = feeds_neuron or feeds_norm or winograd
    if convolves and (flow.any_layout or flow.rearranged or gains or is_recurrent(after)):
        given = flow.x.stride(1) == 1 and not flow.x.is_contiguous()  # The user has chosen channels-last.
        flow.rearranged = flow.rearranged or not (flow.any_layout or given)
        flow.put(flow.x.contiguous() if crashes_channels_last(layer, flow.x) else _channels_last(flow.x))
    if (type(layer) is nn.Conv2d or type(layer) is nn.Linear) and not has_hooks(layer, (Observer,)):
        # PyTorch's convolution adds a bias for nothing, but its gradient takes a pass.
        defers = (feeds_norm or (winograd and feeds_neuron)) and layer.bias is not None and may_replace(layer, flow.x)
        # cuDNN may round otherwise on backward's thread, so on a GPU nothing is repeated unasked.
        few_channels = convolves and flow.x.is_cpu and flow.x.shape[1] <= _IMAGE_CHANNELS
        unasked = few_channels and may_save_less(flow.x) and is_huge(flow.x[:, :1].numel() * layer.weight.shape[0])
        recompute = (feeds_neuron or feeds_norm) and (block.recompute or unasked)
        sparse = cpu_kernels and skips_zeros(layer, flow.x)
        faster = partial(convolve, stride=stride) if winograd else sparse_linear if sparse else None
        _run_synapse(layer, flow, faster, recompute, defers)
    else:
        with saving(flow.compact):
            flow.put(layer(flow.x))


def _run_synapse(
    layer: Synapse, flow: Flow, faster: Callable[..., Tensor] | None, recompute: bool, defers: bool
) -> None:
    """``faster`` stands for the layer's own function. If it ``defers`` its bias, the next layer adds it."""
    x, recompute = flow.x, recompute and may_save_less(flow.x)
    function, bias = faster or _function_of(layer), None if defers else layer.bias
    flow.folded = Folded(layer.bias) if defers else None
    if recompute and not (flow.compact and flow.compact.holds(x)) and not _keeps_input(layer, x):
        x = x.clone()  # It may be the user's buffer, which PyTorch would let them fill anew before backward.
    observers = [*forward_hooks(layer)]
    if rewiring := next((hook for hook in observers if isinstance(hook, Rewiring)), None):
        y = rewiring.run(layer, lambda given: function(given, layer.weight, bias), x, flow.compact)
    else:
        with saving(flow.compact):
            y = function(x, layer.weight, bias) if faster or defers else layer(x)
    for observer in observers if faster or rewiring else ():
        if observer is not rewiring:
            observer(layer, (x,), y)
    if recompute and worth_it(y):
        # Copies, since a user may put other weights back through .data, as BinaryConnect does.
        weights = [None if tensor is None else tensor.detach().clone() for tensor in (layer.weight, bias)]
        restore = keep(x, flow.compact)
        flow.x, flow.compact = y, Recomputed(y, lambda: function(restore(), *weights))
    else:
        flow.put(y)


def _keeps_input(layer: Synapse, x: Tensor) -> bool:
    """Whether autograd saves ``x`` itself, and not a cast of it or nothing."""
    return layer.weight.requires_grad and not torch.is_autocast_enabled(x.device.type)


def _function_of(layer: Synapse) -> Callable[..., Tensor]:
    """``layer`` as a function of its input, its weight and its bias."""
    return convolution_of(layer) if isinstance(layer, nn.Conv2d) else nn.functional.linear


def _channels_last(x: Tensor) -> Tensor:
    """The layout comes from the input, because ``torch.nn.utils.prune`` and its kin fail on a channels-last weight."""
    _, channels, height, width = x.shape
    if not torch.compiler.is_compiling() and x.stride() == (height * width * channels, 1, width * channels, channels):
        return x
    pixels = x.movedim(1, -1)
    # Going through one axis sets every stride, also that of a single channel, which .contiguous() leaves alone.
    return pixels.flatten().view(pixels.shape).movedim(-1, 1)


def _keeps_samples(layer: nn.Module) -> bool:
    return not isinstance(layer, nn.Flatten) or layer.start_dim > 0


def _pool_to_join(
    neuron: StepNeuron, x: Tensor, backend: str, bounds: tuple[int, int] | None, block: nn.Module | None
) -> str:
    """The pool with which ``block`` begins, if the neuron's kernel can do its work."""
    pool = pool_of(next(iter(block), block), x.shape[3:]) if isinstance(block, OverTime) else ""
    if not (pool and behaves_as(block, OverTime) and all(size > 1 for size in x.shape[3:])):
        return ""
    if pool.startswith("avg"):
        suits = bounds is not None and bounds[0] >= 0 and bounds[1] <= _MOST_POOLED  # A sum would cancel signed ones.
    else:  # The kernel compares the spikes before they are rounded to 16 bits, which could make ties.
        suits = x.element_size() >= 4 or (bounds is not None and max(-bounds[0], bounds[1]) <= 256)
        suits = suits and not is_planar(x, backend)  # The pool by itself costs less than going channels-last.
    if _drops_spikes(pool, x):
        recounts = not torch.compiler.is_compiling() and all(
            isinstance(hook, Counting) for hook in forward_hooks(neuron)
        )
        suits = suits and this_pass().run_neuron is None and (recounts or not has_hooks(neuron))
    return pool if suits else ""


def _drops_spikes(pool: str, x: Tensor) -> bool:
    """Whether its output does not tell how many there were."""
    return pool.startswith("max") or (pool != "" and any(size % 2 for size in x.shape[3:]))
