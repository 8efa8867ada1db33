"""A model that was built with no config: checking it against the data, knowing it again, and saving its layers.

A checkpoint names a layer by its class, as ``snn.LIF`` or ``nn.Linear``, and can name only the classes listed here.
"""

import dataclasses
import hashlib
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from snn.activations import QCFS
from snn.config.options import default_arguments, parameters
from snn.config.schema import ARCHITECTURE
from snn.config.scratch import scratch_names
from snn.conversion.spiking import RateMaxPool
from snn.errors import InputError
from snn.graph.linear import Call
from snn.graph.nodes import ChannelAffine, Joint, Merge, Paths
from snn.interop.nir_layers import Delay, Late, Loop
from snn.interop.porting import Gain
from snn.layers.integrator import LeakyIntegrator
from snn.layers.introspection import evaluating, written_in
from snn.layers.over_time import BatchFirst, ChannelDropout, Dropout, EachStep, OverTime
from snn.layers.statistics import tensor_shapes
from snn.layers.synapses import DelayedLinear, Synapse
from snn.models.container import Residual, Sequential
from snn.models.network import Network, find_readout, output_of
from snn.models.spec import Targets
from snn.neurons.base import Activation, Neuron
from snn.neurons.competitive import Competitive
from snn.neurons.general import GeneralLIF, PixelLIF
from snn.neurons.integer import IntegerLIF
from snn.neurons.ported import SnnTorchLIF, UnscaledPLIF
from snn.neurons.recurrent import Recurrent
from snn.private import hook_tables
from snn.quantization.layers import IntegerInput, IntegerIntegrator, IntegerNetwork, IntegerNorm
from snn.quantization.weights import round_like
from snn.registry import PARTS, Recorded, is_plain, plain

_INCIDENTAL = ("training", "backend", "recompute", "gather")  # They say how a layer runs, and not what it computes.
_OF_PYTORCH = (
    *("linear", "conv", "pooling", "upsampling", "padding", "flatten", "pixelshuffle"),
    *("batchnorm", "instancenorm", "normalization", "activation", "dropout"),
)


class OneStep(nn.Module):
    """Behind a module that has averaged the steps itself, it makes ``[1, B, K]`` of ``[B, K]``."""

    def forward(self, x: Tensor) -> Tensor:
        return output_of(x)[None]


@dataclass(frozen=True, eq=False)
class GivenModel:
    """The factory of such a model. It checks the module against the data, and puts it in a ``Network``."""

    module: nn.Module

    def __call__(
        self, input_shape: Sequence[int], num_classes: int, timesteps: int, encoder: nn.Module, architecture: str = ""
    ) -> Network:
        module, name = self.module, type(self.module).__name__
        if isinstance(module, Network) and not module._takes(input_shape):
            raise InputError(f"model takes samples of {list(module.input_shape)}, but they are {list(input_shape)}.")
        batch = 3 if timesteps == 2 else 2
        shape = [timesteps, batch, *input_shape]
        outputs = probe(module, shape)
        found = list(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        stepwise = found[:2] == shape[:2]
        own: Any = found[1 + stepwise :] if stepwise or found[:1] == [batch] else []
        if not own or num_classes not in (own[0], math.prod(own)):  # Further axes are checked once the task is known.
            raise InputError(
                f"model, a {name}, turns the input {shape} into {found}. The data has {num_classes} classes or "
                f"targets, so return [T, B, {num_classes}], or [B, {num_classes}] for the whole sequence."
            )
        if isinstance(module, Network):
            module.input_shape = tuple(input_shape)  # One for any image size has this one in its checkpoints.
            module.timesteps = timesteps if "timesteps" in module.spec.unknown else module.timesteps
            return module
        layers = {"body": module} | ({} if stepwise else {"one_step": OneStep()})
        return Network(layers, input_shape, timesteps, encoder)


@dataclass(frozen=True, eq=False)
class SavedLayers:
    """The factory of the network in a checkpoint's ``layers``."""

    layers: dict[str, Any]
    outputs: int

    def __call__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        timesteps: int,
        encoder: nn.Module,
        architecture: str = "",
        **imported: Any,
    ) -> Network:
        """``imported`` are the keys under which a NIR graph became these layers."""
        model = build_layers(self.layers)
        model.timesteps = timesteps
        if num_classes == self.outputs:
            return GivenModel(model)(input_shape, num_classes, timesteps, encoder)
        readout = find_readout(model)
        try:  # The readout's last synapse may have several outputs for each class, which then vote.
            modules = model.get_submodule(readout).named_modules(prefix=readout)
            *_, (path, synapse) = ((path, layer) for path, layer in modules if isinstance(layer, Synapse))
            node = _node(synapse, path)
            size = "out_features" if "out_features" in node["keywords"] else "out_channels"
            node["keywords"][size] = node["keywords"][size] * num_classes // self.outputs
            model.set_submodule(path, _built(node))
            return GivenModel(model)(input_shape, num_classes, timesteps, encoder)
        except ValueError as error:
            raise InputError(
                f"The saved network has {self.outputs} outputs, and a new last synapse does not make them "
                f"{num_classes}: {error} Replace its last layers in Python, and give it to snn.fit."
            ) from None


def probe(module: nn.Module, shape: list[int]) -> Any:
    """Its outputs for zeros of this ``shape``."""
    like = next(module.parameters(), torch.empty(0))
    try:
        with evaluating(module):
            x = like.new_zeros(shape)
            return module(x, per_step=True) if isinstance(module, Network) else output_of(module(x))
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"model, a {type(module).__name__}, fails on a batch of the data, [T, B, ...] = {shape}: {error}. Check "
            "its sizes. A layer that knows no time axis goes in snn.OverTime."
        ) from error


def check_gives_targets(model: Network) -> None:
    """Refuse maps for a vector of targets, and the reverse. The other families give vectors, and need no trial."""
    spec, targets, node = model.spec, model.targets, model.spec.config.get("model", {})
    if not (targets.size or targets.shape or ARCHITECTURE in node or node.get("name") == "unet"):
        return
    model.targets, wanted = Targets(), [len(spec.classes or ()), *targets.size]
    try:
        found = list(probe(model, [model.timesteps, 2, *model.input_shape]).shape[2:])
    finally:
        model.spec = spec
    if found not in (wanted, list(targets.shape)):
        wanted = list(targets.shape) or wanted
        cure = "Give model=unet, or" if targets.size else "For maps, give task=segmentation or regression. Else give"
        raise InputError(
            f"The model gives {'a map' if found[1:] else 'a vector'} of {found} for each sample, but the targets of "
            f"task={targets.task} need {wanted}. {cure} a model that returns [T, B, {str(wanted)[1:]}."
        )


def check_gives_steps(model: Network) -> None:
    check_gives_targets(model)
    if isinstance(getattr(model, "one_step", None), OneStep) and (model.padded or model.targets.each_step):
        need = "a target for each step needs" if model.targets.each_step else "leaving out the padding needs"
        raise InputError(f"model returns [B, K], but {need} the outputs at every step: return [T, B, K].")


def architecture(module: nn.Module, *, with_scratch: bool = False) -> str:
    """A checksum that training does not change, so that a run resumes with the same module, trained or new.

    Runs have stored it and are named by it, so what it covers is part of the format.
    """
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise InputError("model has lazy layers, whose sizes are not known yet: call it on one batch first.")
    scratch = set() if with_scratch else scratch_names(module)
    layers = [(name, type(layer).__name__, _settings(layer, scratch)) for name, layer in module.named_modules()]
    shapes = tensor_shapes(module, state := module.state_dict(keep_vars=True))
    tensors = [(key, shapes[key], tensor.requires_grad) for key, tensor in state.items() if isinstance(tensor, Tensor)]
    return hashlib.sha256(ascii([layers, tensors]).encode()).hexdigest()[:8]


def has_architecture(module: nn.Module, checksum: object) -> bool:
    """A stored ``checksum`` may also cover what the forward pass writes."""
    return checksum in (architecture(module), architecture(module, with_scratch=True))


def _settings(layer: nn.Module, scratch: set[str]) -> dict[str, Any]:
    """The arguments that a layer keeps, a neuron's fixed and initial values, and all that a user's layer has set."""
    settings: dict[str, Any] = dict(layer._record.starts) if isinstance(layer, Recorded) else {}
    names = set(parameters(type(layer)))
    if not written_in(type(layer), "snn.", "torch."):
        names = (names | {name for name in vars(layer) if not name.startswith("_")}) - scratch
    for name in sorted(names - {"backend", "training"}):
        value = getattr(layer, name, ...)
        if is_plain(value):
            settings[name] = plain(value)
        elif dataclasses.is_dataclass(value):
            settings[name] = type(value).__name__, [plain(item) for item in vars(value).values() if is_plain(item)]
        elif isinstance(layer, Neuron) and name in layer._buffers and isinstance(value, Tensor):
            settings[name] = value.tolist()
    if isinstance(layer, Neuron):  # such as a fixed time constant, which has another name than its argument
        settings |= {name: value.item() for name, value in layer.named_buffers(recurse=False) if value.dim() == 0}
    return settings


def arguments(part: Any) -> dict[str, Any]:
    """What it was built with, by name: from its record, or else from its attributes, as PyTorch's layers have them."""
    names = [name for name, p in parameters(type(part)).items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    given: dict[str, Any] = dict.fromkeys((name for name in names if hasattr(part, name)), ...)
    if isinstance(part, Recorded):
        given = dict(zip(names, part._record.args, strict=False)) | part._record.keywords
    found = {name: getattr(part, name, ...) if value is ... else value for name, value in given.items()}
    if "bias" in names and written_in(type(part), "torch."):  # The attribute of that name is the tensor.
        found["bias"] = getattr(part, "bias", None) is not None
    return found


def describe_layers(model: Network) -> dict[str, Any]:
    """The classes and the arguments of its layers, as plain data. Refused unless that builds the like of it again."""
    for name, layer in model.named_modules(prefix="model"):
        if any(hook_tables(layer)[:2]):
            raise InputError(f"{name} has a forward hook, which may change its outputs")
    layers = _node(model, "model")
    with torch.random.fork_rng(devices=[]):
        check_same(model, build_layers(layers))
    return layers


def build_layers(layers: Mapping[str, Any]) -> Network:
    try:
        model = _built(layers)
        model._any_layout, model.dt = bool(layers["any_layout"]), layers.get("dt")
    except Exception as error:  # A constructor refuses a damaged file's arguments in many ways.
        raise InputError(f"The model's layers cannot be built from their recorded arguments: {error!r}.") from None
    return model


def _classes() -> dict[str, type]:
    own = [kind for group in ("neuron", "norm", "encoder", "surrogate") for kind in PARTS[group].values()]
    own += [Network, Sequential, Residual, OverTime, OneStep, Activation, Recurrent, Competitive, QCFS]
    own += [Dropout, DelayedLinear, LeakyIntegrator, Paths, RateMaxPool, Call, ChannelAffine, Merge, Joint]
    own += [BatchFirst, EachStep, ChannelDropout, Gain, SnnTorchLIF, UnscaledPLIF]
    own += [GeneralLIF, PixelLIF, Delay, Late, Loop]
    own += [IntegerNetwork, IntegerInput, IntegerNorm, IntegerLIF, IntegerIntegrator]
    theirs = [kind for kind in vars(nn).values() if written_in(kind, *(f"torch.nn.modules.{m}" for m in _OF_PYTORCH))]
    kinds: list[Any] = [*own, *theirs, nn.Sequential]
    return {f"{'nn' if written_in(kind, 'torch.') else 'snn'}.{kind.__name__}": kind for kind in kinds}


def _node(value: Any, path: str) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_node(item, path) for item in value)
    if isinstance(value, Mapping):
        return {"named": {name: _node(item, f"{path}.{name}") for name, item in value.items()}}
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if is_plain(value):
        return value.item() if isinstance(value, np.generic) else value
    own = type_before_parametrizations(value) if isinstance(value, nn.Module) else type(value)
    name = next((name for name, kind in _classes().items() if kind is own), None)
    if name is None:
        raise InputError(f"{path} is a {type(value).__name__}, which is no plain layer of snn's or PyTorch's")
    args: list[Any] = []
    usual, more = default_arguments(type(value)), {}
    keywords = usual | arguments(value)
    if "surrogate" in keywords and hasattr(value, "surrogate"):  # It is open to change.
        keywords["surrogate"] = value.surrogate
    if name.startswith("nn."):  # Our defaults may change. PyTorch's do not, but an older one has fewer arguments.
        keywords = {key: item for key, item in keywords.items() if usual.get(key, ...) != item}
    if isinstance(value, nn.Sequential):
        numbered = list(value._modules) == list(map(str, range(len(value))))
        args = [_node(layer, f"{path}.{index}") for index, layer in enumerate(value)]
        args = args if numbered else [{"named": dict(zip(value._modules, args, strict=True))}]
    elif isinstance(value, Paths):
        keywords["layers"] = dict(value._modules)
    elif isinstance(value, Network):  # Its attributes are open to change.
        keywords = {key: getattr(value, key, None) for key in parameters(Network)}
        keywords["layers"] = {key: getattr(value, key) for key in value._layer_names}
        more = {"any_layout": value._any_layout, "dt": value.dt}
    keywords = {key: item for key, item in keywords.items() if key not in (*_INCIDENTAL, "device", "dtype")}
    nodes = {key: _node(item, path if key == "layers" else f"{path}.{key}") for key, item in keywords.items()}
    return {"class": name, "args": args, "keywords": nodes} | more


def _built(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return type(node)(map(_built, node))
    if not isinstance(node, Mapping):
        return node
    if "named" in node:
        return OrderedDict((name, _built(item)) for name, item in node["named"].items())
    return _classes()[node["class"]](*_built(node["args"]), **_built({"named": node["keywords"]}))


def check_same(model: nn.Module, rebuilt: nn.Module) -> None:
    """Refuse, with the first difference, unless ``rebuilt`` would compute as ``model`` does, given its weights."""
    round_like(rebuilt, model.state_dict())
    ours, theirs = dict(_facts(model, rebuilt)), dict(_facts(rebuilt, rebuilt))
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            raise InputError(f"its {key} is {ours.get(key, 'absent')}, but would be {theirs.get(key, 'absent')}")


def _facts(model: nn.Module, rebuilt: nn.Module) -> Iterator[tuple[str, Any]]:
    """An attribute that a user has attached to a layer, and that a new one lacks, is none of them."""
    new = dict(rebuilt.named_modules(remove_duplicate=False))
    for name, layer in model.named_modules(remove_duplicate=False):
        yield name or "class", type_before_parametrizations(layer)
        if "forward" in vars(layer):
            yield f"{name}.forward".removeprefix("."), "replaced"
        for key, value in vars(layer).items() if name in new and name else ():
            if key in vars(new[name]) and key not in (*_INCIDENTAL, "_record", "spec"):
                yield f"{name}.{key}", _setting(key, value)
    first: dict[int, str] = {}
    shapes = tensor_shapes(model, state := model.state_dict(keep_vars=True))
    for key, tensor in state.items():
        if isinstance(tensor, Tensor):
            kind = f"a {'parameter' if isinstance(tensor, nn.Parameter) else 'buffer'} of {shapes[key]}"
            yield key, kind if first.setdefault(id(tensor), key) == key else f"shared with {first[id(tensor)]}"


def _setting(key: str, value: Any) -> Any:
    if is_plain(value):
        return plain(value)
    if key == "surrogate" or (dataclasses.is_dataclass(value) and not key.startswith("_")):
        return type(value), {name: plain(item) for name, item in vars(value).items() if is_plain(item)}
    return None
