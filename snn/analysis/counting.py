"""Counting a model's spikes and synaptic operations, while it runs for some other purpose."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snn.analysis.running import is_static
from snn.analysis.signals import magnitudes
from snn.analysis.spikes import SpikeFinder, following, is_users
from snn.conversion.binary import BinaryForm, most_spikes
from snn.graph.calls import OPERATORS, Place, Role, name_of, role_of, tensors_in
from snn.layers.synapses import Transposed
from snn.models.attention import ElementwiseProduct, MatrixProduct, Product
from snn.neurons.base import Neuron
from snn.neurons.competitive import Competitive
from snn.neurons.recording import kind_of
from snn.private import convolution_of, tree_flatten, tree_unflatten
from snn.quantization.layers import IntegerInput

WITH_BIAS = ("addmm", "addbmm", "baddbmm", "addmv", "addr")
CONTRACTIONS = (*OPERATORS[Role.CONTRACTION], *WITH_BIAS, "tensordot", "mv", "dot", "inner", "outer", "sparse_mm")


def sum_rows(spikes: Tensor) -> Tensor:
    """The float32 sum over the first axis. Exact for values up to 32: bfloat16 counts to 256, and float32 to 2**24."""
    if spikes.dim() > 2 and spikes.stride(1) < spikes.stride(-1):  # Channels-last: sum in the order of the memory.
        return sum_rows(spikes.movedim(1, -1)).movedim(-1, 0)
    # Widening is the slow part, so eight rows are first added in their own type.
    return spikes.unflatten(0, (math.gcd(len(spikes), 8), -1)).sum(0).sum(0, dtype=torch.float32)


def count_spikes(spikes: Tensor) -> Tensor:
    """The sum of the whole numbers ``[T, B, ...]``, as an int64 on the same device."""
    return sum_rows(spikes.flatten(0, 1)).round().long().sum()  # A learning rule may give rates.


def by_module(omissions: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name, work in sorted(set(omissions)):
        grouped.setdefault(name, []).append(work)
    return grouped


@dataclass
class _Work:
    """One synapse's, in one pass."""

    early: bool
    """Whether it has had nothing that comes from spikes, and so may get the same at every step."""
    rounding: float
    """By how much equal steps may differ, since a product's rounding depends on the row."""
    calls: int = 0
    rows: int = 0
    dense: int = 0
    """Its products, with any input."""
    accumulates: Tensor | int = 0
    real: bool = False
    """Whether any call got real values."""
    in_neuron: bool = False
    sums: list[Tensor] = field(default_factory=list)
    """While it is ``early``: of each call's input, over all axes but the first two."""

    def steps(self, steps: int, samples: int) -> int:
        """For how many of a static input's steps it ran: for one, if it comes before the loop or after a mean."""
        return steps if self.rows % (steps * samples) == 0 else min(self.calls, steps)

    def repeats_itself(self, steps: int, samples: int) -> bool:
        if not self.early or steps == 1 or len(sums := torch.cat(self.sums)) % (steps * samples):
            return self.early and steps == 1
        orders = (sums.view(steps, -1), sums.view(samples, steps, -1).transpose(0, 1))
        return any(
            torch.allclose(each, each[:1], rtol=self.rounding, atol=self.rounding * float(sums.mean()))
            for each in orders
        )


class Operations(SpikeFinder):
    """The counts so far. They add up over batches and over processes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.samples = 0
        self.omissions: set[tuple[str, str]] = set()  # A module's name, and what it did.
        self.updates = 0
        """The spiking neurons times their steps and samples, and in a binary form times their binary steps."""
        self._tallies: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(int))
        self._work: dict[str, _Work] = {}
        self._real: set[str] = set()  # After neurons the wiring settles that for good. The data may change.
        # Its whole numbers are quantised values, and no counts of spikes.
        self._quantized = any(isinstance(layer, IntegerInput) and layer.scale != 1 for layer in model.modules())
        self._fan_outs: dict[tuple[nn.Module, torch.Size, torch.device], Tensor] = {}
        self._counts: dict[nn.Module, Tensor] = {}  # In a binary form, a synapse's input before it is made binary.
        self._hidden: set[str] = set()  # The modules that are counted as a whole.
        self._neuron_steps = Counter[str]()
        self._activations: dict[str, int] = defaultdict(int)

    def by_layer(self) -> dict[str, Counter[str]]:
        """``dense`` is the multiply-accumulates without spikes: of one step for an image, of all for a sequence."""
        return {
            name: Counter({key: round(float(n)) for key, n in tally.items()} | {"samples": self.samples})
            for name, tally in self._tallies.items()
        }

    def totals(self) -> Counter[str]:
        totals = sum(self.by_layer().values(), Counter[str]())
        totals["samples"], totals["updates"], totals["omissions"] = self.samples, self.updates, len(self.omissions)
        return totals

    def begin_pass(self, inputs: Tensor) -> None:
        super().begin_pass(inputs)
        self.samples += self.batch
        self._work, self._neuron_steps, self._activations = {}, Counter(), defaultdict(int)

    def end_pass(self, inputs: Tensor) -> None:
        spiked, wrapped = self.spiked, {site.path for site, _ in self.signals.used.values()}
        super().end_pass(inputs)
        self.updates += sum(size for name, size in self._activations.items() if name in wrapped)
        for name, (spikes, neurons) in self.found.items():
            self.updates += neurons * spikes.shape[:2].numel()
            self._neuron_steps[name] = len(spikes)
        # A module that makes its own steps shows their number in its neurons, or in the calls that take their spikes.
        shown = self._neuron_steps.values() or [work.calls for work in self._work.values() if not work.real]
        steps = self.steps if self.steps > 1 else min((number for number in shown if number > 1), default=1)
        batch_first = self.samples_first and inputs.dim() in (3, 5) and steps in (inputs.shape[1], inputs.shape[-1])
        static = self.static and not batch_first and (steps > 1 or self.samples_first or is_static(self.model, inputs))
        # Without spikes nothing is driven by events, and an Activation has no state that would need a second step.
        stateless = not spiked and bool(self._activations)
        dense = stateless or (not spiked and any(work.real for work in self._work.values()))
        for name, work in self._work.items():
            tally, repeats = self._tallies[name], work.steps(steps, self.batch) if static else 1
            multiplies = work.real or dense
            tally["dense"] += 0 if work.in_neuron and multiplies else work.dense / repeats
            if static and (stateless or work.repeats_itself(repeats, self.batch)):
                tally["multiply_accumulates"] += work.dense / repeats
            elif multiplies:
                tally["multiply_accumulates"] += work.dense
            else:
                tally["accumulates"] += work.accumulates

    def enter(self, place: Place) -> None:
        if isinstance(layer := place.module, Neuron) and layer in self.neurons:
            with self.unseen():
                for x in tensors_in(place.inputs)[:1]:
                    if kind_of(layer) == "activations":
                        self._activations[place.path] += x.numel()
                    else:
                        binary = isinstance(self.model, BinaryForm)
                        size = x.shape[:2].numel() * len(layer.fired) if isinstance(layer, Competitive) else x.numel()
                        self.updates += size * (most_spikes(place.path, layer) if binary else 1)
                    before = self._neuron_steps[place.path]
                    self._neuron_steps[place.path] = before + 1 if len(x) == 1 else len(x)
        super().enter(place)

    def see_layer(self, layer: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        name, inputs = self.names[layer], tensors_in((args, kwargs))
        if is_users(layer) and name in self._work.keys() - self._hidden:
            return  # Its functions were counted. If it calls none that is known, it counts as its parent class.
        self._hidden.add(name)
        x, output = self._counts.pop(layer, inputs[0]), tensors_in(output)[0]
        if isinstance(layer, Product):
            self._product(name, layer, inputs, output)
        elif isinstance(layer, nn.MultiheadAttention):
            self._attention(name, layer, inputs, output)
        elif isinstance(layer, (nn.RNNBase, nn.RNNCellBase, nn.Bilinear)):
            for key, weight in layer.named_parameters():
                if re.fullmatch(r"weight_ih(_l0(_reverse)?)?", key):
                    self._synapse(f"{name}.{key}", x, fan_out(functional.linear, x.shape[-1:], weight))
                elif key.startswith("weight"):
                    self._add(f"{name}.{key}", output, x.shape[:-1].numel() * int(weight.count_nonzero()))
        else:
            shape = x.shape[1 - layer.weight.dim() :]
            if (case := (layer, shape, x.device)) not in self._fan_outs:
                transposed = isinstance(layer, Transposed)
                self._fan_outs[case] = fan_out(partial(_convolve, layer), shape, layer.weight, transposed).to(x.device)
            self._synapse(name, x, self._fan_outs[case])

    def see_products(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], output: Any) -> None:
        kind, role, tensors = name_of(func), role_of(func), tensors_in((args, kwargs))
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        if role is Role.SYNAPSE and isinstance(weight := given.get("weight"), Tensor):
            x, options = given["input"], {k: v for k, v in kwargs.items() if k not in ("input", "weight", "bias")}
            shape = x.shape[-max(1, weight.dim() - 1) :]
            targets = fan_out(lambda x, w: func(x, w, None, *args[3:], **options), shape, weight, "transpose" in kind)
            self._synapse(name, x, targets)
        elif role in Role.MULTIPLY | Role.AND:
            self._product(name, ElementwiseProduct(), tensors, output)
        elif kind in CONTRACTIONS and len(factors := factors_of(func, args, kwargs)) < 3:
            self._contraction(name, partial(total_with, func, args, kwargs), factors)
        elif kind == "scaled_dot_product_attention" and tensors[0].shape[:-2] == tensors[1].shape[:-2]:
            query, key = tensors[:2]
            scores = query[..., :1].expand(*query.shape[:-1], key.shape[-2])  # Only their number counts.
            self._product(name, MatrixProduct(), [query, key.mT], scores)
            self._add(f"{name}.values", output, output.numel() * key.shape[-2])
        else:
            self.omissions.add((self.places[-1].name, kind))

    def _add(
        self, name: str, x: Tensor, dense: int, count: Callable[[Tensor], Any] | None = None, axes: int = 1
    ) -> None:
        """A call that makes ``dense`` products of ``x``, or ``count`` accumulates. One input of it has so many axes."""
        rounding = 1e-3 if x.dtype in (torch.float16, torch.bfloat16) else 1e-5
        work = self._work.setdefault(name, _Work(self.static and not self._in_neuron, rounding))
        signal = self.signals.of.get(x)
        real = work.real or name in self._real or (self._quantized and signal is not None and not signal.spikes)
        counts = None if count is None or real else self.signals.counts(x)
        work.calls, work.rows, work.dense = work.calls + 1, work.rows + x.shape[:-axes].numel(), work.dense + dense
        work.in_neuron = self._in_neuron > 0 and name not in self._hidden
        if counts is not None and (signal is None or signal.source >= 0) and not self._activations:
            self._spiked = self.spiked or bool(counts.any())  # However they were made.
        work.early = work.early and signal is not None and not signal.late
        if work.early:
            work.sums.append(x.detach().abs().reshape(*x.shape[:2], -1).sum(-1, dtype=torch.float64).flatten())
        if count is not None and counts is not None:
            work.accumulates = work.accumulates + count(magnitudes(counts))
            return
        work.real = True
        if self.spiked:
            self._real.add(name)

    def _synapse(self, name: str, x: Tensor, targets: Tensor) -> None:
        def count(counts: Tensor) -> Tensor:
            return (sum_rows(counts.reshape(-1, *targets.shape)).round().long() * targets.to(x.device)).sum()

        self._add(name, x, int(targets.sum()) * (x.numel() // targets.numel()), count, targets.dim())

    def _product(self, name: str, layer: Product, factors: list[Tensor], output: Tensor) -> None:
        def count(counts: Tensor) -> Tensor:  # In float64, which autocast leaves alone, and past the hooks.
            others = (layer.cost_of_meeting(other.detach().double()).double() for other in factors[1:])
            return layer.forward(counts.double(), *others).sum().round().long()

        self._add(name, factors[0], output.numel() * layer.terms(factors[0]), count)

    def _contraction(self, name: str, total: Callable[[list[Tensor]], int], factors: list[Tensor]) -> None:
        """The first factor that is spikes drives it, and the other stands for weights."""
        signals = self.signals
        values = [x for x in factors if x in signals.of] or [x for x in factors if x not in signals.weights]
        if len(factors) < 2 or not values:  # An einsum may only sum or transpose.
            return
        x = next((x for x in values if signals.counts(x) is not None), values[0])
        place = 0 if x is factors[0] else 1
        other = factors[1 - place].detach().to_dense()

        def with_(first: Tensor, second: Tensor) -> int:
            return total([second, first] if place else [first, second])

        met = torch.ones_like(other) if factors[1 - place] in signals.of else other.ne(0)
        self._add(name, x, with_(x.new_ones(x.shape), met), lambda counts: with_(counts, other.ne(0)))
        if place and other.shape == (self.steps, len(x)) == (len(x), self.steps):  # It mixes steps, as a PSN does.
            self._work[name].in_neuron, self._work[name].early = True, False

    def _attention(self, name: str, layer: nn.MultiheadAttention, inputs: list[Tensor], output: Tensor) -> None:
        joined = layer.in_proj_weight
        weights = (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight) if joined is None else joined.chunk(3)
        for part, x, weight in zip("qkv", inputs, weights, strict=False):
            self._synapse(f"{name}.{part}", x, fan_out(functional.linear, x.shape[-1:], weight))
        keys = inputs[1].shape[-2 if layer.batch_first else 0]
        self._add(name, output, 2 * output.numel() * keys)
        self._add(f"{name}.out_proj", output, output.shape[:-1].numel() * int(layer.out_proj.weight.count_nonzero()))

    def _see_counts(self, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args:
            self._counts[layer] = args[0]


def _convolve(layer: Any, x: Tensor, kernel: Tensor) -> Tensor:
    if not isinstance(layer, Transposed):
        return convolution_of(layer)(x, kernel, None)
    function = getattr(functional, f"conv_transpose{x.dim() - 2}d")
    return function(x, kernel, None, layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation)


def _multiplies(script: torch.jit.ScriptModule) -> bool:
    names = {name.strip("_") for name in re.findall(r"::(\w+)", str(getattr(script, "inlined_graph", "")))}
    return any(name in names for role in Role.SUM_OF_PRODUCTS for name in OPERATORS[role])


@contextmanager
def count_operations(model: nn.Module) -> Iterator[Operations]:
    """Count every ``model(inputs)`` inside the ``with`` block. The weights must not change meanwhile."""
    operations, scripted = Operations(model), tuple[str, ...]()
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and not path.startswith(scripted) and _multiplies(module):
            operations.omissions.add((Place(path, module).name, "TorchScript"))
            scripted += (f"{path}." if path else "",)
    with ExitStack() as hooks:
        for layer in operations.names if isinstance(model, BinaryForm) else ():
            hooks.enter_context(layer.register_forward_pre_hook(operations._see_counts, prepend=True))
        yield hooks.enter_context(following(operations))


def fan_out(func: Callable[..., Tensor], shape: torch.Size, weight: Tensor, transposed: bool = False) -> Tensor:
    """For each position of one input of ``shape``, the weights that it meets in ``func(x, weight)``, on the CPU."""
    present = weight.detach().to_dense().ne(0)
    if weight.dim() < 3:
        return present.reshape(-1, shape[-1]).sum(0).cpu()
    # One output channel stands for all of its group.
    groups = present if transposed else present.unflatten(0, (shape[0] // weight.shape[1], -1))
    kernel = groups.sum(1, keepdim=transposed).cpu()
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(1, *shape, dtype=torch.float64, device="cpu", requires_grad=True)
        (uses,) = torch.autograd.grad(func(x, kernel.double()).sum(), x)  # The gradient counts each input's uses.
    return uses[0].round().long()


def factors_of(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Of one of the ``CONTRACTIONS``."""
    return tensors_in((args, kwargs))[name_of(func) in WITH_BIAS :]


def total_with(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], factors: list[Tensor]) -> int:
    """The sum of the call's result, with these ``factors`` in the places of its own and no bias.

    On ones it counts the multiplications, and on counts of spikes the accumulates, under any stride, padding, dilation
    or broadcasting. It is done in float64, which autocast leaves alone.
    """
    kwargs = {key: value for key, value in kwargs.items() if key not in ("alpha", "beta", "out")}
    leaves, structure = tree_flatten((args, kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    if name_of(func) in WITH_BIAS:
        factors = [torch.zeros_like(leaves[places[0]]), *factors]
    for place, factor in zip(places, factors, strict=True):
        leaves[place] = factor.double()
    args, kwargs = tree_unflatten(leaves, structure)
    return round(float(func(*args, **kwargs).sum()))
