"""What each tensor of a pass is: a weight, real values, or spikes, and then which layer's and how many.

Spikes begin where values are compared or rounded. They stay spikes while they are moved, added, pooled or scaled by one
number. Not every comparison is a layer of neurons: a reset may repeat it. So one counts only once its result is used.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from snn.graph.calls import Role, name_of, role_of, tensors_in
from snn.private import is_foreign_operator

_THRESHOLDS = {"gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal", "eq", "heaviside", "sign"}
_THRESHOLDS |= {"sgn", "round", "floor", "ceil", "trunc", "floor_divide", "floordiv", "bernoulli", "poisson"}
AT_REST = -2
"""The source of a first step's spikes, where a neuron looks at its state before any input has reached that."""
_MOST_LEVELS = 16  # Rounded to more levels and scaled back, values are quantised numbers, and no counts of spikes.


class Site(NamedTuple):
    """Where spikes are made. One function, or one module without a state, may serve after several synapses."""

    path: str
    source: int


class Origin(NamedTuple):
    """One call's spikes. Every version of them has the same ``number``."""

    site: Site
    number: int
    values: Tensor


@dataclass(frozen=True)
class Signal:
    """Of a tensor that depends on the model's input."""

    source: int = -1
    """The number of the latest synapse that it comes from."""
    late: bool = False
    """Whether spikes came before it."""
    spikes: bool = False
    sites: frozenset[Site] = frozenset()
    origin: Origin | None = None
    """Spikes that may not have been used yet."""
    fresh: bool = False
    """Whether the values are the origin's, place for place, so that a neuron may still be shaping them."""
    counts: Tensor | None = None
    """The spikes in each value, unless that is its own magnitude."""
    scaled: bool = False
    offset: "tuple[Tensor, Signal] | None" = None
    """Real values, and the spikes that they were added to. A straight-through estimator takes them away again."""


def is_whole(x: Tensor) -> bool:
    if x.is_complex() or x.layout != torch.strided:
        return False
    if not x.is_floating_point() or not x.numel():
        return True
    # Real values show in the first row. The slack is for the rounding of a straight-through estimator.
    return all(bool((part - part.round()).abs().amax() <= 1e-6) for part in (x[(0,) * min(x.dim() - 1, 1)], x))


def magnitudes(counts: Tensor) -> Tensor:
    """In float32. Looking for a negative one is cheaper than a copy."""
    counts = counts.float()
    return counts.abs() if counts.numel() and counts.amin() < 0 else counts


class Signals:
    """By tensor, for as long as it lives. ``used`` has the spikes that went anywhere, as ``shrink`` leaves them."""

    def __init__(self, shrink: Callable[[Tensor], Any]) -> None:
        self.of, self.weights = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.used: dict[int, tuple[Site, Any]] = {}
        self._shrink, self._origins = shrink, 0

    def real_after(self, tensors: Sequence[Tensor]) -> Signal:
        """Of real values that are computed from these."""
        signals = [self.of[x] for x in tensors if x in self.of]
        return Signal(max((signal.source for signal in signals), default=-1), any(signal.late for signal in signals))

    def begin(self, x: Tensor, site: Site) -> None:
        self._origins += 1
        origin = Origin(site, self._origins, x.detach())
        self.of[x] = Signal(site.source, late=True, spikes=True, sites=frozenset([site]), origin=origin, fresh=True)

    def use(self, tensors: Sequence[Tensor]) -> None:
        for origin in (self.of[x].origin for x in tensors if x in self.of):
            if origin is not None and origin.number not in self.used:
                self.used[origin.number] = origin.site, self._shrink(origin.values)

    def adopt(self, x: Tensor, path: str) -> None:
        """If ``x`` is one call's spikes from inside the module ``path``, they are that module's, and of this shape."""
        signal = self.of.get(x, Signal())
        if (origin := signal.origin) is None or signal.counts is not None or origin.values.numel() != x.numel():
            return
        if f"{origin.site.path}.".startswith(f"{path}."):
            site = origin.site._replace(path=path)
            self.used[origin.number] = site, self._shrink(x.detach())
            self.of[x] = replace(signal, sites=frozenset([site]), origin=origin._replace(site=site))

    def counts(self, x: Tensor) -> Tensor | None:
        """The signed spikes in each value, or ``None`` for real values."""
        signal = self.of.get(x, Signal())
        if signal.counts is not None:
            return signal.counts.to(x.device)
        return x.detach() if signal.spikes or is_whole(x) else None

    def see(self, func: Any, args: Any, kwargs: Any, result: Any, path: str | None, alone: bool, quiet: bool) -> None:
        """Note what a call gave.

        Args:
            path: Of the user's module that made the call. Only there do spikes begin.
            alone: Whether that module has no weights, as a layer of neurons has none.
            quiet: Whether to look at no value, and so to take all for real.
        """
        name, role = name_of(func), role_of(func)
        if not (outputs := args[:1] if name == "setitem" else tensors_in(result)):
            return
        if name.endswith("_like") or name.startswith("new_"):
            return
        operands = tensors_in(args[:1] if role in Role.REARRANGE else (args, kwargs))
        if not (signals := [self.of[x] for x in operands if x in self.of]):
            if weights := [x for x in operands if x in self.weights]:
                weight = self.weights[max(weights, key=Tensor.dim)]
                self.weights.update({x: weight for x in outputs if x not in self.weights})
            elif (
                name in _THRESHOLDS and path is not None and not quiet and outputs[0].dim() > 1 and not outputs[0].any()
            ):
                self.begin(outputs[0], Site(path, AT_REST))
            return
        real = self.real_after(operands)
        all_spikes = all(signal.spikes for signal in signals)
        shaped = all_spikes and (not alone or any(signal.fresh for signal in signals))
        if quiet or any(x.layout != torch.strided or x.is_nested for x in outputs):
            self.of.update(dict.fromkeys(outputs, real))
        elif name in _THRESHOLDS and path is not None and not shaped:
            self.begin(outputs[0], Site(path, real.source))
        elif is_foreign_operator(func) and path is not None and not shaped and is_whole(outputs[0]):
            self.of.update(dict.fromkeys(outputs, real))
            self.begin(outputs[0], Site(path, real.source))
        elif "dropout" in name and outputs[0] is operands[0]:  # In eval mode.
            return
        elif role in Role.ADD | Role.SUBTRACT and not all_spikes:
            self._offset(operands, outputs[0], real, role)
        elif (name == "mean" or "avg_pool" in name) and (counts := self.counts(operands[0])) is not None:
            self.use(operands if outputs[0].dim() > 1 else ())
            counts = _pooled(func, magnitudes(counts), args[1:], kwargs)
            self.of[outputs[0]] = replace(signals[0], spikes=True, fresh=False, counts=counts, offset=None)
        elif all_spikes:
            found = self._of_spikes(func, args, kwargs, operands, outputs, signals)
            self.of.update({x: signal or real for x, signal in zip(outputs, found, strict=True)})
        else:
            keeps = role is Role.COPY and signals[0].offset is not None
            self.of.update(dict.fromkeys(outputs, signals[0] if keeps else real))

    def _offset(self, operands: list[Tensor], output: Tensor, real: Signal, role: Role) -> None:
        """A sum with real values, which gives spikes where those cancel: ``(s - y).detach() + y``."""
        if len(operands) == 2 and all(x in self.of for x in operands):
            first, second = operands
            if role is Role.SUBTRACT and first is not output and first.is_set_to(second):
                return  # A constant 0.
            for x, other in ((first, second), (second, first)):
                signal = self.of[x]
                if signal.spikes and signal.fresh:
                    real = replace(real, offset=(other.detach(), signal))
                elif signal.offset is not None and torch.equal(signal.offset[0], other):
                    spikes = signal.offset[1]
                    exact = spikes.origin.values if spikes.counts is None else spikes.counts
                    if output.shape == exact.shape and (spikes.scaled or (output - 1 * exact).abs().amax() < 0.1):
                        real = spikes
                        break
        self.of[output] = real

    def _of_spikes(
        self, func: Any, args: Any, kwargs: Any, operands: list[Tensor], outputs: Sequence[Tensor], signals: list[Any]
    ) -> list[Signal | None]:
        """What a function of spikes and constants gave. ``None`` stands for real values."""
        name, role, first, output = name_of(func), role_of(func), signals[0], outputs[0]
        if role is Role.COPY or name in ("to", "type", "type_as"):
            return [first]
        if role in Role.MULTIPLY | Role.DIVIDE and len(signals) == 1:
            x = next(x for x in operands if x in self.of)
            if all(other is x or other.numel() == 1 for other in operands) and (role is Role.MULTIPLY or x is args[0]):
                return [self._scaled(x, output, first)]

        sites = frozenset[Site]().union(*(signal.sites for signal in signals))
        origins = [signal.origin for signal in signals if signal.origin is not None]
        latest = max(origins, key=lambda origin: origin.number, default=None)
        joined = replace(self.real_after(operands), spikes=True, sites=sites, origin=latest)
        moves = role in Role.REARRANGE or (name == "interpolate" and "nearest" in kwargs.get("mode", "nearest"))
        gathers = role in Role.JOIN | Role.MAXIMUM or name == "sum"
        adds = role is Role.ADD and len(signals) == 2 and not any(signal.scaled for signal in signals)
        if moves or gathers or adds:
            self.use(operands if output.dim() > 1 and not moves else ())
            if all(signal.counts is None for signal in signals):
                return [joined] * len(outputs)
            joined = replace(joined, scaled=any(signal.scaled for signal in signals))
            again = (torch.add if adds else func)(*self._as_counts(args), **kwargs)
            return [replace(joined, counts=counts) for counts in tensors_in(again)]

        if latest and len(sites) == 1 and any(s.fresh for s in signals) and output.shape == latest.values.shape:
            joined = replace(joined, origin=latest._replace(values=output.detach()), fresh=True)  # A later version.
        elif len(signals) > 1 or name == "setitem":
            self.use(operands)
        return [joined if is_whole(x) else None for x in outputs]

    def _scaled(self, x: Tensor, output: Tensor, signal: Signal) -> Signal | None:
        """One factor for all spikes goes into the weights."""
        counts = x.detach() if signal.counts is None else signal.counts
        if x is output and signal.counts is None:  # In place, so only the origin may still know them.
            if is_whole(output) or not signal.fresh:
                return signal if is_whole(output) else None
            counts = output.detach().sign()
        if signal.fresh and signal.origin is not None and counts.is_floating_point() and counts.numel():
            most = counts.abs().amax()
            if most > _MOST_LEVELS:
                return None
            if 0 < output.abs().amax() < most and is_whole(output):  # As in (sign(v) + 1) / 2.
                return replace(signal, origin=signal.origin._replace(values=output.detach()), counts=None, scaled=False)
        return replace(signal, counts=counts, scaled=True) if signal.sites else None

    def _as_counts(self, args: Any) -> Any:
        if isinstance(args, Tensor) and args in self.of and (counts := self.of[args].counts) is not None:
            return counts.to(args.device, torch.float32)
        holds = type(args) in (tuple, list)
        return type(args)(map(self._as_counts, args)) if holds else args


def _pooled(func: Any, counts: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """The sums of the windows that an average pool or a mean takes."""
    name, kwargs = name_of(func), {key: value for key, value in kwargs.items() if key != "input"}
    if name.startswith("avg_pool"):
        given = dict(zip(("kernel_size", "stride", "padding", "ceil_mode"), args, strict=False)) | kwargs
        given = {key: value for key, value in given.items() if value} | {"divisor_override": 1}
        if name != "avg_pool1d":
            return func(counts, **given)
        for key, extra in (("kernel_size", 1), ("stride", 1), ("padding", 0)):  # It has no divisor of its own.
            if key in given:
                given[key] = (*given[key], extra) if isinstance(given[key], Sequence) else (given[key], extra)
        return functional.avg_pool2d(counts[..., None], **given)[..., 0]
    means = func(counts, *args, **kwargs)
    if name == "mean":
        return (means * (counts.numel() / max(1, means.numel()))).round()
    for axis in range(-int(name[-2]), 0):  # An adaptive pool's windows may differ in size.
        size, parts = counts.shape[axis], means.shape[axis]
        windows = [math.ceil((part + 1) * size / parts) - part * size // parts for part in range(parts)]
        means = means * means.new_tensor(windows).view(-1, *(1,) * (-1 - axis))
    return means.round()
