"""``snn doctor --neuron``: one neuron's fused kernels against the reference, and the time of both."""

import copy
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from snn.cli.arguments import read_override
from snn.config.build import build_neuron
from snn.config.defaults import current_defaults
from snn.config.options import TARGET
from snn.config.resolve import changed, resolve
from snn.errors import InputError, suggest
from snn.layers.batch_norms import BNTT
from snn.layers.norms import Norm
from snn.neurons.recurrent import Recurrent
from snn.neurons.step import StepNeuron
from snn.ops.backend import CannotServe
from snn.ops.comparison import Results, Verdict, compare, with_gradients
from snn.registry import PARTS
from snn.surrogate import Triangle

_VECTORS, _MAPS, _TIMED = (8, 8, 48), (4, 4, 24, 6, 6), (250, 64, 256)
_GAINS = (1, 4, 16, 64, 256, 1024)  # on the input, in turn, until the neuron fires
_TOLERANCE, _TURNS = 1e-10, 3

_Layer = StepNeuron | Recurrent


class NeuronUnderTest:
    """The neuron at an import path, or a built-in one, built as the trainer would from these ``KEY=VALUE``."""

    def __init__(self, name: str, keys: Sequence[str]) -> None:
        if "." not in name and name not in PARTS["neuron"]:
            raise InputError(
                f"--neuron {name} is neither a built-in neuron nor an import path such as my_file.Mine. "
                f"{suggest(name, PARTS['neuron'], list_all=False)}".strip()
            )
        overrides = [read_override(key, sweeping=False) for key in keys]
        node = {override.key_or_group.removeprefix("neuron."): override.value() for override in overrides}
        node |= {TARGET if "." in name else "name": name}
        try:
            self._part = resolve(changed(current_defaults().compose({}), {"neuron": node}, {}, trust=False)).neuron
        except InputError as error:
            raise InputError(str(error).replace(f"neuron.{TARGET}=", "--neuron ")) from None
        if "threshold" in self._part.shared:
            raise InputError("neuron.threshold is a list, but only one layer is checked: give one number.")
        self.unfused = False
        self._layer(_VECTORS, Norm, torch.device("cpu"))  # Bad keys are refused before any check.

    def checks(self, device: torch.device) -> dict[str, Callable[[], Verdict]]:
        backend = "triton" if device.type == "cuda" else "cpu"
        return {
            "vectors, fp64": partial(self._compare, backend, device, _VECTORS, Norm),
            "maps with BNTT, fp64": partial(self._compare, backend, device, _MAPS, BNTT),
            "time, fp32": partial(self._time, backend, device),
        }

    def _layer(self, shape: tuple[int, ...], norm: type[Norm], device: torch.device) -> _Layer:
        torch.manual_seed(0)
        layer = None
        if self._part.takes("norm"):
            layer = build_neuron(self._part, norm(shape[2], shape[0]), shape[0], Triangle(), "auto")
        if not isinstance(layer, _Layer):
            raise InputError(
                f"--neuron {self._part.name} has no kernels to check. Give a subclass of snn.StepNeuron that takes "
                "**options, and passes them to its parent."
            )
        layer.backend = "reference"
        return layer.to(device)

    def _fused(self, plain: _Layer, backend: str, x: Tensor) -> _Layer | str:
        """A copy on the kernels, or the reason why there is none."""
        fused = copy.deepcopy(plain)
        fused.backend = backend
        try:
            if fused.backend_for(x) == backend:
                return fused
            reason = "see the warning above"
        except CannotServe as error:
            reason = error.obstacle
        self.unfused = True
        return f"not fused, so it runs on the slower reference: {reason}"

    def _compare(self, backend: str, device: torch.device, shape: tuple[int, ...], norm: type[Norm]) -> Verdict:
        plain = self._layer(shape, norm, device).double()
        try:
            x, spikes = _excite(plain, torch.randn(shape, dtype=torch.float64).to(device))
        except (RuntimeError, ValueError) as error:
            if shape is _VECTORS:
                raise
            return Verdict(None, f"the reference cannot run on the shape {list(shape)}: {error}")
        if not spikes.isfinite().all():
            bounds = getattr(plain, "neuron", plain).spike_range
            cause = f", as any output does that is no whole number in spike_range={bounds}" if bounds else ""
            return Verdict(False, f"the reference itself gives values that are not finite{cause}")
        if isinstance(fused := self._fused(plain, backend, x), str):
            return Verdict(None, fused)
        if not spikes.any():
            return Verdict(
                False, f"it never fired on noise of up to {_GAINS[-1]} times the usual size, so nothing is proven"
            )
        passed, text = compare(_results(fused, x), _results(plain, x), _TOLERANCE)
        firing = f" on the {backend} back end, with {spikes.ne(0).double().mean():.0%} firing"
        return Verdict(passed, text + firing * bool(passed))

    def _time(self, backend: str, device: torch.device) -> Verdict:
        plain, x = self._layer(_TIMED, Norm, device), torch.randn(_TIMED).to(device)
        work = "for forward and backward at T={}, batch {}, {} channels".format(*_TIMED)
        if isinstance(fused := self._fused(plain, backend, x), str):
            return Verdict(
                None, f"not fused; reference {1000 * min(_seconds(plain, x) for _ in range(_TURNS)):.0f} ms {work}"
            )
        # In turns, so that both meet the same load. The first one compiles.
        turns = [(_seconds(fused, x), _seconds(plain, x)) for _ in range(1 + _TURNS)]
        fast, slow = (1000 * min(times) for times in zip(*turns, strict=True))
        return Verdict(
            True, f"{backend} {fast:.1f} ms, reference {slow:.1f} ms ({slow / fast:.1f} times as long) {work}"
        )


@torch.no_grad()
def _excite(layer: _Layer, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An input at which ``layer`` fires, and its spikes. A norm would undo a gain, so its scale takes that."""
    for gain in _GAINS:
        x = noise if isinstance(layer.norm, BNTT) else gain * noise
        if isinstance(layer.norm, BNTT):
            layer.norm.weight.fill_(gain)
        spikes = layer(x)
        if spikes.ne(0).double().mean() > 0.01:
            break
    return x, spikes


def _results(layer: _Layer, x: Tensor) -> Results:
    x = x.clone().requires_grad_()
    results = with_gradients({"the spikes": layer.train()(x)}, {"the input": x, **dict(layer.named_parameters())})
    with torch.no_grad():
        return results | {"the spikes in eval mode": layer.eval()(x)}


def _seconds(layer: _Layer, x: Tensor) -> float:
    x, ones = x.detach().requires_grad_(), torch.ones_like(x)
    ones.sum().item()  # Reading a value waits for the device.
    start = time.perf_counter()
    layer(x).backward(ones)
    ones[0, 0, 0].item()
    return time.perf_counter() - start
