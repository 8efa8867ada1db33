"""What goes wrong in training without an error: dead neurons, and too little memory."""

import gc
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from snn.config.build import build_model, steps_in_memory
from snn.config.schema import Config
from snn.data.dataset import Dataset
from snn.errors import InputError
from snn.hardware import autocast, choose_precision
from snn.models import Network
from snn.neurons.base import neuron_layers
from snn.neurons.calls import module_name
from snn.neurons.competitive import Competitive
from snn.neurons.recording import kind_of
from snn.neurons.recurrent import Recurrent
from snn.neurons.step import StepNeuron
from snn.registry import NETWORK
from snn.train.monitor import Readings, watch
from snn.train.progress import Progress

_NEVER = " never fires. Try a lower neuron.threshold, a norm, or a larger model.init_gain."
_ALWAYS = " always fires. Try a higher neuron.threshold, a norm, or a lower optimizer.lr."
_NO_GRADIENT = "No gradient has reached "
_PROBED_STEPS, _MANY_STEPS = 32, 1000


def not_finite_advice(model: nn.Module, fault: str) -> str:
    """A sentence to follow the report of a NaN, if the model has a usual cause of one."""
    if "gradient" in fault and any(isinstance(layer, Recurrent) for layer in model.modules()):
        return (
            " A recurrent layer's gradient can overflow over many steps, before it is clipped: give its neuron "
            "detach_reset=false, or train with rule=truncated rule.window=100."
        )
    for layer in model.modules():
        if isinstance(layer, StepNeuron) and layer.spike_range is not None and not layer._is_built_in():
            return (
                f" {type(layer).__name__} declares spike_range={layer.spike_range}, and any output that is no whole "
                "number in that range becomes NaN: check its step, or set spike_range to None."
            )
    return ""


class NeuronCheck:
    """What it learns goes into ``progress``, and so outlasts a restart."""

    def __init__(self, model: nn.Module, progress: Progress) -> None:
        self._layers, self._progress = neuron_layers(model), progress
        self._activations = {name for name, layer in self._layers.items() if kind_of(layer) == "activations"}
        keys = {id(parameter): key for key, parameter in model.named_parameters()}
        known = progress.without_gradient
        self._waiting = {
            (name, place): keys[id(parameter)]
            for place, layer in self._layers.items()
            for name, (parameter, _) in layer._logged_parameters().items()
            if parameter.requires_grad and (known is None or place in known.get(name, ()))
        }
        """The key of each parameter that has had no gradient yet. As a rule the first step empties it."""
        self._norms: dict[str, list[Tensor]] = defaultdict(list)

    def telling(self, means: Mapping[str, float], rates: Mapping[str, float]) -> list[dict[str, float]]:
        """By layer: the thresholds that have left their initial values, and the firing rates but of activations."""
        first, tags = self._progress.initial_means, {name: f"threshold/{name}" for name in self._layers}
        moved = {name: means[tag] for name, tag in tags.items() if tag in means and means[tag] != first.get(tag)}
        return [moved, {name: rate for name, rate in rates.items() if module_name(name) not in self._activations}]

    def warn_of_firing(self, fired: Mapping[str, int], places: Mapping[str, int]) -> None:
        """By layer: its outputs that were not 0, and all of them."""
        for name, layer in self._layers.items():
            if name in places and name not in self._activations and fired[name] in (0, places[name]):
                never = " never fires. Try a lower model.threshold." if isinstance(layer, Competitive) else _NEVER
                self._progress.warn(name + (_ALWAYS if fired[name] else never))

    def see(self, norms: Mapping[str, Tensor]) -> None:
        """An update's gradient norms, which stay on the device."""
        for key in norms.keys() & self._waiting.values():
            self._norms[key].append(norms[key])

    def read(self) -> None:
        """Strike off the parameters that had a gradient. This waits for the device."""
        reached = {key for key, norms in self._norms.items() if torch.stack(norms).any()}
        self._norms.clear()
        self._waiting = {names: key for names, key in self._waiting.items() if key not in reached}
        self._progress.without_gradient = {}
        for name, place in self._waiting:
            self._progress.without_gradient.setdefault(name, []).append(place)

    def warn_of_gradients(self) -> None:
        """Once in a run, after an epoch's updates."""
        warnings = self._progress.warnings
        if any(text.startswith(_NO_GRADIENT) for text in warnings):
            return
        # A layer that never or always fires passes only zeros back, and its own warning has the cause.
        stuck = any(text.endswith((_NEVER, _ALWAYS)) for text in warnings)
        places = defaultdict(list)
        for name, place in self._waiting:
            if not stuck or self._layers[place]._logged_parameters()[name].parameter.grad is None:
                places[name].append(place)
        if places:
            listed = "; ".join(f"{name} of {', '.join(layers)}" for name, layers in places.items())
            self._progress.warn(
                f"{_NO_GRADIENT}{listed}. The logged values are not learnt: the neuron does not use them, or only "
                "through an operation without a derivative. Use them through self.fire, or make them fixed"
                f"{', as with neuron.learn_threshold=false' if 'threshold' in places else ''}."
            )


_GROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_SIGNS = ("out of memory", "defaultcpuallocator", "_alloc_failed", "_allocation_failed")  # The last two: cuBLAS, cuDNN.


@contextmanager
def explaining_out_of_memory(config: Config, *, training: bool = True) -> Iterator[None]:
    """Turn any device's failure to allocate into a message."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        text = str(error).lower()
        if isinstance(error, MemoryError) or any(sign in text for sign in _SIGNS):
            cause = ". ".join(str(error).partition("\n")[0].split(". ")[:2]).rpartition("] ")[2].rstrip(".")
            cures = _cures(config) if training else f"Try a data.batch_size under {config.data.batch_size}."
            message = f"Out of memory ({cause or 'in Python'}). {cures}"
            if training and config.run_dir and not config.sweep_dir:  # A run is saved before its first step.
                each = config.compile or config.recompute
                message += f" {'Each needs' if each else 'All but recompute=true need'} another run_dir."
            raise InputError(message) from None
        raise


def check_before_building(config: Config, dataset: Dataset, samples: int, device: torch.device, processes: int) -> None:
    """A norm may have weights for each step, which alone can fill the memory. A checkpoint's write doubles them."""
    if config.model.is_own or config.request.module is not None:
        return
    with torch.device("meta"):
        model = build_model(config, dataset.input_shape, len(dataset.classes))
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    _check_fits("the model", 2 * size, "Try fewer timesteps, or a narrower model.")
    if device.type == "cpu" and config.timesteps > _MANY_STEPS and _shortens(model, config):
        short = build_model(replace(config, timesteps=_PROBED_STEPS), dataset.input_shape, len(dataset.classes))
        check_memory(short, config, choose_precision(config.precision, device), samples, processes)


def _shortens(model: Network, config: Config) -> bool:
    """Whether it runs on fewer steps. A user's model, or a neuron that does not stream, may not."""
    own = any(part.group in NETWORK for part in config.own_parts)
    return not own and all(layer.streams for layer in neuron_layers(model).values())


def check_memory(model: Network, config: Config, precision: str, samples: int, processes: int) -> None:
    """Refuse a step that cannot fit the host's memory: Linux would grant it, and then kill the run without a word."""
    steps = min(config.timesteps, _PROBED_STEPS) if _shortens(model, config) else config.timesteps  # All may not fit.
    with torch.no_grad(), autocast(torch.device("cpu"), precision), watch(model.eval(), Readings()) as readings:
        model(torch.zeros(steps, 1, *model.input_shape))
    sizes = [int(places) * config.timesteps // steps for _, _, places, _ in readings.counts] or [0]
    # At the least, backward holds the largest layer's input or spikes, and their gradient. A first convolution may
    # give one step, and have its spikes pooled.
    first = any(isinstance(layer, nn.Conv2d) for layer in model.modules())
    largest, size = max(sizes[first:], default=0), config.data.batch_size
    step = max(2 * largest, 0 if config.recompute else sum(sizes[1:])) * (min(samples, size) // processes)
    step = step * min(steps_in_memory(config) or config.timesteps, config.timesteps) // config.timesteps
    calibration = largest * (min(samples, size * (config.trainer.calibration_batches or 0)) // processes)
    _check_fits("a step", max(step, calibration) * (4 if precision == "fp32" else 2), _cures(config))


def peak_tensors(step: Callable[[], object], device: torch.device) -> int:
    """The bytes that ``step`` adds at its peak, as PyTorch's allocator counts them."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would announce each start and stop.
    profile: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def _check_fits(what: str, need: int, cure: str) -> None:
    limits = []
    with suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf, and grants only what it has.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _GROUP_LIMITS:  # a container's
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    if limits and need > min(limits):
        sizes = f"at least {need / 1e9:,.1f} GB, and this machine has {min(limits) / 1e9:,.1f} GB"
        raise InputError(f"Out of memory: {what} needs {sizes}. {cure}")


def _cures(config: Config) -> str:
    size, count = config.data.batch_size, config.trainer.accumulate
    cures = [] if config.recompute else [f"recompute=true{' without compile' if config.compile else ''}"]
    if (config.trainer.calibration_batches or 0) > 1:  # They are joined into one batch.
        cures.insert(0, "fewer trainer.calibration_batches")
    if size > 1:
        cures.append(f"a smaller batch with accumulation (data.batch_size={size // 2} trainer.accumulate={2 * count})")
    return f"Try {', '.join([*cures, 'fewer timesteps'])}, or a narrower model."
