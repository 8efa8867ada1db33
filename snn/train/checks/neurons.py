"""Layers that never or always fire, and neuron parameters that get no gradient."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from snn.neurons.base import neuron_layers
from snn.neurons.firing import kind_of
from snn.neurons.step import StepNeuron
from snn.train.progress import Progress

_NEVER = " never fires. Try a lower neuron.threshold, a norm, or a larger model.init_gain."
_ALWAYS = " always fires. Try a higher neuron.threshold, a norm, or a lower optimizer.lr."
_NO_GRADIENT = "No gradient has reached "


def spike_range_advice(model: nn.Module) -> str:
    """A sentence to follow the report of a NaN, if a neuron of the user's is held to a range of spikes."""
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

    def warn_of_firing(self, shares: Mapping[str, float]) -> None:
        """``shares`` is, by layer, that of its outputs which were not 0."""
        for name, layer in self._layers.items():
            if kind_of(layer) != "activations" and shares.get(name) in (0, 1):
                self._progress.warn(name + (_ALWAYS if shares[name] else _NEVER))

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
