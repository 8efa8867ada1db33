"""What the model families are built from."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from snn.errors import InputError, check_count, check_positive
from snn.layers.integrator import LeakyIntegrator, check_leak
from snn.layers.norms import Norm
from snn.layers.over_time import Dropout, OverTime, check_dropout
from snn.layers.synapses import DelayedLinear, Synapse
from snn.models.container import Sequential
from snn.models.network import Network
from snn.neurons.base import LEAK, Activation, neuron_layers
from snn.neurons.lif import LIF, PrechargedIF

NeuronFactory = Callable[..., nn.Module]
"""Called as ``neuron(norm=norm)``. It also gets ``features`` and ``timesteps`` if it has no default for them."""

NormFactory = Callable[[int, int], nn.Module]
"""Called as ``norm(channels, timesteps)``."""

Layers = dict[str, nn.Module]


class Parts:
    """Builds one model: first its layers, whose neurons must be asked for in the order in which it holds them."""

    def __init__(
        self,
        shape: tuple[int, ...],
        num_classes: int,
        timesteps: int,
        neuron: NeuronFactory | Sequence[NeuronFactory],
        norm: NormFactory | None,
        encoder: nn.Module | None,
        init_gain: float | None,
        readout_leak: float,
    ) -> None:
        check_count("num_classes", num_classes)
        check_count("timesteps", timesteps)
        self.shape, self.num_classes, self.timesteps = shape, num_classes, timesteps
        self.encoder, self.init_gain, self.readout_leak = encoder, init_gain, readout_leak
        self._neuron, self._norm, self._count = neuron, Norm if norm is None else norm, 0
        neurons = neuron if isinstance(neuron, Sequence) else [neuron]
        for name, factory in (("norm", self._norm), *(("neuron", factory) for factory in neurons)):
            if isinstance(factory, nn.Module) or not callable(factory):
                raise InputError(
                    f"{name} must build a module for each layer: give a class, or a functools.partial of one."
                )

    def neuron(self, channels: int, normalized: bool = True) -> nn.Module:
        factory: Any = self._neuron
        if isinstance(factory, Sequence):  # One that is too short is refused at the end, when the count is known.
            factory = factory[self._count] if self._count < len(factory) else LIF
        self._count += 1
        required = {p.name for p in inspect.signature(factory).parameters.values() if p.default is p.empty}
        sizes = {name: n for name, n in (("features", channels), ("timesteps", self.timesteps)) if name in required}
        return factory(norm=self.norm(channels) if normalized else Norm(channels), **sizes)

    def norm(self, channels: int) -> nn.Module:
        return self._norm(channels, self.timesteps)

    def conv(self, before: int, channels: int, kernel: int = 3, stride: int = 1, bias: bool = False) -> OverTime:
        return OverTime(self.with_gain(nn.Conv2d(before, channels, kernel, stride, padding=kernel // 2, bias=bias)))

    def linear(self, before: int, features: int, bias: bool = False) -> OverTime:
        return OverTime(self.with_gain(nn.Linear(before, features, bias)))

    def with_gain(self, layer: nn.Conv2d | nn.Linear | DelayedLinear) -> nn.Module:
        """``layer`` with Xavier-uniform weights."""
        gain = 1.0 if self.init_gain is None else self.init_gain
        check_positive("init_gain", gain)
        nn.init.xavier_uniform_(layer.weight, gain)
        return layer

    def end(self, suffix: int | str, channels: int, spikes: bool) -> Layers:
        """What follows a path's last convolution: a norm, with neurons if it ends in ``spikes``."""
        return {f"neuron{suffix}": self.neuron(channels)} if spikes else {f"norm{suffix}": self.norm(channels)}

    def pair(
        self, before: int, hidden: int, after: int, spikes: bool, kernel: int = 3, stride: int = 1, bias: bool = False
    ) -> Layers:
        """Two convolutions with neurons between them, and their ``end``."""
        layers = {"conv1": self.conv(before, hidden, kernel, stride, bias), "neuron1": self.neuron(hidden)}
        return layers | {"conv2": self.conv(hidden, after, kernel, bias=bias)} | self.end(2, after, spikes)

    @torch.no_grad()
    def strengthen(self, layers: Layers) -> None:
        """Double the default gain where no norm follows. The spikes would die out within a few such layers."""
        if self.init_gain is not None:
            return
        model = nn.Sequential(*layers.values())
        spiking = [layer for layer in neuron_layers(model).values() if not isinstance(layer, Activation)]
        before: Synapse | None = None
        for module in model.modules():
            if isinstance(module, OverTime) and isinstance(module[0], Synapse):  # Not a neuron's own feedback.
                before = module[0]
            elif isinstance(module, DelayedLinear):
                before = module
            elif module in spiking:
                if before is not None and type(module.norm) is Norm:
                    before.weight.mul_(2 * module.threshold.mean() if type(module) is PrechargedIF else 2)
                before = None
            elif isinstance(module, Norm) and type(module) is not Norm:
                before = None

    def network(self, layers: Layers, readout: str, unit_gain: bool = False, **facts: Any) -> Network:
        """With a leaky integrator for the scores, unless it would keep nothing."""
        if isinstance(self._neuron, Sequence) and len(self._neuron) != self._count:
            raise InputError(f"neuron has {len(self._neuron)} entries, but the model has {self._count} neuron layers.")
        check_leak("readout_leak", self.readout_leak, False, unit_gain)
        self.strengthen(layers)
        if self.readout_leak:
            layers["integrator"] = LeakyIntegrator(self.readout_leak, unit_gain=unit_gain)
        return network(layers, self.shape, self.timesteps, self.encoder, readout, **facts)

    def classifier(self, layers: Layers, channels: int, **facts: Any) -> Network:
        """The network of ``layers``, a global pool unless they have it, and a linear readout."""
        layers.setdefault("pool", global_pool())
        return self.network(layers | {"fc": self.linear(channels, self.num_classes, bias=True)}, "fc", **facts)


def not_for_plain_lif(model: Network) -> Network:
    """For a model with its paper's LIF. A plain one's ``state_dict`` has the same keys, and tells only by its leak."""
    model.register_load_state_dict_pre_hook(_refuse_plain_lif)
    return model


def _refuse_plain_lif(model: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: object) -> None:
    for name in neuron_layers(model):
        leak = state_dict.get(f"{prefix}{name}.leak")
        if isinstance(leak, torch.Tensor) and not leak.is_meta and (leak == LEAK).all():
            raise InputError(
                f"These weights are for snn.LIF with its leak of {LEAK}, but the model has its paper's neuron, which "
                "resets otherwise. Build the model with neuron=snn.LIF."
            )


def sample_shape(in_channels: int, image_size: int | Sequence[int]) -> tuple[int, ...]:
    check_count("in_channels", in_channels)
    sides = tuple(image_size) if isinstance(image_size, Sequence) else (image_size, image_size)
    for side in sides:
        check_count("image_size", side)
    return in_channels, *sides


def image_shape(in_channels: int, image_size: int | Sequence[int]) -> tuple[int, ...]:
    shape = sample_shape(in_channels, image_size)
    if len(shape) != 3:
        raise InputError(
            f"image_size={image_size!r} is neither one side nor (height, width). A convolutional model needs images, "
            f"but the input has the shape {list(shape)}: for that, give model=mlp or model=rsnn."
        )
    return shape


def scaled(channels: int, width: float) -> int:
    check_positive("width", width)
    return max(1, round(channels * width))


def global_pool() -> OverTime:
    """From ``[T, B, C, H, W]`` to each channel's mean."""
    return OverTime(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def chain(**layers: nn.Module) -> Sequential:
    return Sequential(OrderedDict(layers))


def dropped(name: str, dropout: float) -> Layers:
    """A dropout layer, unless it would drop nothing."""
    check_dropout("dropout", dropout)
    return {name: Dropout(dropout)} if dropout else {}


def network(
    layers: Layers, shape: Sequence[int], timesteps: int, encoder: nn.Module | None, readout: str, **facts: Any
) -> Network:
    """``facts`` are further keywords of ``Network``."""
    model = Network(layers, shape, timesteps, encoder, readout_name=readout, **facts)
    model._any_layout = True  # Activations then stay channels-last throughout, whichever the neuron.
    return model
