"""Models of SpikingJelly and snnTorch, on our layers. Their classes are known by name, so neither is imported."""

import copy
import inspect
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from snn import surrogate
from snn.errors import InputError
from snn.layers.introspection import Observer, copy_of, has_hooks, written_in
from snn.layers.over_time import ChannelDropout, Dropout, EachStep, OverTime
from snn.layers.state import parameter_or_buffer
from snn.models.container import Sequential
from snn.neurons.base import Neuron, neuron_layers
from snn.neurons.lif import IF, LIF, PLIF
from snn.neurons.ported import Borrowed, SnnTorchLIF, UnscaledPLIF
from snn.neurons.recurrent import Recurrent
from snn.neurons.step import StepNeuron
from snn.private import TorchNorm, hook_tables, in_func_transform, members
from snn.registry import Recorded

_JELLY, _SNNTORCH = ("IFNode", "LIFNode", "ParametricLIFNode"), ("Leaky", "Synaptic", "RLeaky", "RSynaptic")
_ON_SEQUENCES = (TorchNorm, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_DROPOUTS = {"Dropout": Dropout, "Dropout2d": ChannelDropout}
_SURROGATES: dict[str, Any] = {
    **dict.fromkeys(("Sigmoid", "sigmoid"), surrogate.Sigmoid),
    **dict.fromkeys(("ATan", "atan"), surrogate.ArcTan),
    **dict.fromkeys(("DeterministicPass", "straight_through_estimator"), surrogate.StraightThrough),
    "fast_sigmoid": surrogate.FastSigmoid,
    "PiecewiseExp": surrogate.PiecewiseExp,
    "PiecewiseQuadratic": lambda alpha: surrogate.Triangle(alpha, 1 / alpha),
    "Erf": lambda alpha: surrogate.Gaussian(0.5**0.5 / alpha),
    "Rect": lambda alpha: surrogate.Rectangle(1 / alpha),
}


def from_spikingjelly(model: nn.Module) -> nn.Module:
    """Port a SpikingJelly model to fused neurons: a copy with the same outputs and gradients, and nothing to reset.

    The model is in either step mode, with any ``forward`` that has no loop over time. The copy takes ``[T, B, ...]``.
    A layer with a state that has no counterpart raises an ``InputError``, which names it.

    Example:
        ```python
        theirs = nn.Sequential(layer.Linear(20, 16), neuron.LIFNode(tau=2.0, step_mode="m"))
        spikes = snn.from_spikingjelly(theirs)(torch.randn(4, 8, 20))
        ```
    """
    port = _Port(model)
    return _guarded((port.stepwise if _takes_one_step(model) else port.alike)(model, "model"))


def from_snntorch(model: nn.Module) -> nn.Module:
    """Port an ``nn.Sequential`` of snnTorch to fused neurons: a copy with the same spikes and gradients.

    It takes ``Leaky``, ``Synaptic``, ``RLeaky`` and ``RSynaptic``, with snnTorch's own timing of the reset. The copy
    maps ``[T, B, ...]`` to the outputs at every step: of a neuron, the spikes alone. There is nothing to reset.

    Example:
        ```python
        theirs = nn.Sequential(nn.Linear(20, 16), snntorch.Leaky(beta=0.9, init_hidden=True))
        spikes = snn.from_snntorch(theirs)(torch.randn(4, 8, 20))
        ```
    """
    return _guarded(_Port(model).stepwise(model, "model"))


def _guarded(ported: nn.Module) -> nn.Module:
    """Code of a user's may reset a layer, or call it twice."""
    parts = [part for _, part in ported.named_modules(remove_duplicate=False)]
    if not all(written_in(type(part), "snn.", "torch.") for part in parts):
        for part in (part for part in parts if isinstance(part, StepNeuron | Dropout)):
            vars(part)["reset"] = _Reset(getattr(part, "reset", ""))
    elif len(set(parts)) == len(parts):
        return ported
    _FirstPass(ported)
    return ported


class _Reset(str):
    def __call__(self) -> None:
        """Our neurons' ``reset`` names its kind, and SpikingJelly's clears the state, of which nothing is left here."""


def check_needs_no_reset(model: nn.Module) -> None:
    """An snnTorch neuron without ``init_hidden`` gets its state from the caller, unless that is a plain chain."""
    chained = {part for one in model.modules() if _is_chain(one) for part in one.children() if _kind(part) in _SNNTORCH}
    for name, layer in model.named_modules(prefix="model"):
        if (library := _keeper(layer)) and (layer in chained or getattr(layer, "init_hidden", True)):
            raise InputError(
                f"{name} is {library}'s {type(layer).__name__}, whose state would run on from one batch into the "
                f"next. Give snn.from_{library}(model), which has the same outputs and nothing to reset."
            )


def _keeper(layer: nn.Module) -> str:
    """The library, if the layer keeps a state between calls."""
    bases = {(str(kind.__module__).partition(".")[0], kind.__name__) for kind in type(layer).__mro__}
    return next((base[0] for base in bases & {("spikingjelly", "MemoryModule"), ("snntorch", "SpikingNeuron")}), "")


def _kind(layer: nn.Module) -> str:
    """The name of a library's class, also for a subclass that only has other arguments."""
    for kind in () if _is_patched(layer) else type(layer).__mro__:
        if written_in(kind, "spikingjelly.", "snntorch."):
            return kind.__name__
        if any(name == "__call__" or not name.startswith(("__", "extra_repr")) for name in vars(kind)):
            break
    return ""


def _is_patched(layer: nn.Module) -> bool:
    return any(inspect.isfunction(getattr(type(layer), name, None)) for name in vars(layer))


def _is_multi_step(layer: nn.Module) -> bool:
    return getattr(layer, "step_mode", "m" if _kind(layer).endswith("Container") else "s") == "m"


def _is_chain(layer: nn.Module) -> bool:
    single = _kind(layer) == "StepModeContainer" and not _is_multi_step(layer)
    return single or (type(layer).forward is nn.Sequential.forward and not _is_patched(layer))


def _takes_one_step(layer: Any) -> bool:
    sequences = _is_multi_step(layer) and _kind(layer)
    return not sequences and (_kind(layer) in _JELLY or any(map(_takes_one_step, layer.children())))


def _needs_each_step(layer: nn.Module) -> bool:
    """Whether it may mix samples or count its calls, so that the steps cannot pass it as one batch."""
    along_batch = 0 in (getattr(layer, "dim", 1), getattr(layer, "start_dim", 1))
    hooked = any(not isinstance(hook, BasePruningMethod) for table in hook_tables(layer) for hook in table.values())
    known = written_in(type(layer), "torch.nn.modules.") and not _is_patched(layer) and not hooked
    return not known or along_batch or isinstance(layer, TorchNorm | nn.RNNBase | nn.MultiheadAttention)


def _ported(port: Callable[[Any, str], nn.Module], layer: nn.Module, path: str) -> OrderedDict[str, nn.Module]:
    parts = ((name, part) for name, part in members(layer).items() if isinstance(part, nn.Module))
    return OrderedDict((name, port(part, f"{path}.{name}")) for name, part in parts)


def _refusal(layer: nn.Module, path: str, reason: object) -> InputError:
    return InputError(f"Cannot port {path} ({type(layer).__name__}): {reason}.")


def _learns(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class Gain(Recorded, nn.Module):
    def __init__(self, value: Tensor, learn: bool) -> None:
        super().__init__()
        parameter_or_buffer(self, "value", value.detach().clone(), learn)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        return x * self.value  # type: ignore[operator]


class _Wrapped(OverTime):
    """Around one layer, whose attributes a user's code may read and set."""

    def __getattr__(self, name: str) -> Any:
        if name[0] in "_0":
            return nn.Module.__getattr__(self, name)
        return getattr(_inner(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] in "_0" or name == "training" or hasattr(type(self), name):
            nn.Module.__setattr__(self, name, value)
        else:
            setattr(_inner(self), name, value)


def _inner(wrapper: nn.Sequential) -> nn.Module:
    return wrapper[0][0] if isinstance(wrapper[0], OverTime | EachStep) else wrapper[0]


class _WholeSequence(torch.autograd.Function):
    """Leaves ``vmap`` for one call, which autograd follows as it does any other."""

    @staticmethod
    def forward(x: Tensor, layer: nn.Module) -> Tensor:
        raise InputError(f"{layer} takes only what the ported model computes from its input: call that as a whole.")

    @staticmethod
    def setup_context(*_: Any, **__: Any) -> None: ...

    @staticmethod
    def vmap(_: Any, axes: Any, x: Tensor, layer: nn.Module) -> Any:
        return layer(x.movedim(axes[0], 0)), 0


class _InStep(nn.Sequential):
    """Inside ``_AllSteps``, a layer of sequences that seems to take one step."""

    __getattr__, __setattr__ = _Wrapped.__getattr__, _Wrapped.__setattr__

    def forward(self, input: Tensor) -> Tensor:
        return _WholeSequence.apply(input, self[0])

    def reset(self) -> None:
        if in_func_transform():
            raise InputError("forward resets a layer at each step. Drop that, and any loop over time.")


class _AllSteps(nn.Sequential):
    """Runs a ``forward`` of one step on all steps at once. Under ``vmap``, each of its operations sees only one."""

    def forward(self, input: Tensor) -> Any:
        if torch.compiler.is_exporting():
            raise InputError("A ported forward of one step has no export. Port an nn.Sequential, or multi-step mode.")
        before = [(m, dict(vars(m))) for m in self.modules() if not written_in(type(m), "snn.", "torch.")]
        try:
            output = torch.vmap(self[0], randomness="different")(input)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            cure = "Give [T, B, ...] to a forward that takes one step, has no loop over time and runs under torch.vmap"
            raise InputError(f"The ported model failed on {list(input.shape)}: {error}\n{cure}.") from error
        for layer, old in before:
            for name, value in vars(layer).items():
                if value is not old.get(name) and not hasattr(layer, f"{name}_orig"):  # as of a pruned weight
                    raise _refusal(layer, name, "forward sets it, so it may be a state. Drop it, or use snn.Stateful")
        return output


class _Port:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"Give a built model to port, an nn.Module, and not a {type(model).__name__}.")
        self.like, self.width = next(model.parameters(), torch.empty(0)), 0
        parts = (part for part in model.modules() if _kind(part) != "RecurrentOneToOne")  # It has its neuron's V.
        self.owners = Counter(id(value) for part in parts for value in members(part).values())
        self.copies: dict[int, Any] = {}  # The memo of deepcopy, which puts each new layer wherever the old one stood.

    def alike(self, layer: Any, path: str) -> nn.Module:
        """A layer that takes and gives what ``layer`` does."""
        if id(layer) in self.copies:
            return self.copies[id(layer)]
        kind, sequences = _kind(layer), _is_multi_step(layer)
        if kind in _DROPOUTS and not sequences:
            new = getattr(nn, kind)(layer.p)
        elif _keeper(layer):
            new = self.stateful(layer, path, sequences)
        elif sequences and (kind == "MultiStepContainer" or (kind == "StepModeContainer" and layer.stateful)):
            new = Sequential(_ported(self.stepwise, layer, path))
        else:
            parts, new = _ported(self.alike, layer, path), copy_of(layer, self.copies)
            new = new if has_hooks(layer) else _without_wrapper(new, kind, parts)
            for name, part in () if isinstance(layer, nn.Sequential) else parts.items():
                if type(part) is OverTime and not isinstance(members(layer)[name], nn.Sequential):
                    part.__class__ = _Wrapped
        return self.stand_in(new, layer)

    def stand_in(self, new: nn.Module, layer: nn.Module) -> nn.Module:
        for name in ("step_mode", "v_threshold", "v_reset", "tau"):  # A forward may read them.
            if hasattr(layer, name) and not hasattr(new, name) and not isinstance(getattr(layer, name), Tensor):
                vars(new)[name] = getattr(layer, name)
        new.training, self.copies[id(layer)] = layer.training, new
        return new

    def stepwise(self, layer: Any, path: str) -> nn.Module:
        """A layer that takes a sequence, of which ``layer`` takes one step."""
        if _is_multi_step(layer):
            raise _refusal(layer, path, "it is in multi-step mode, among layers that take one step. Give all one mode")
        if _is_chain(layer) and not has_hooks(layer):
            new: nn.Module = Sequential(_ported(self.stepwise, layer, path))
        elif _keeper(layer):
            if id(layer) in self.copies:
                raise _refusal(layer, path, "it stands at two places, which share its state. Give each its own")
            new = self.copies[id(layer)] = self.stateful(layer, path, True)
        elif any(map(_keeper, layer.modules())):
            for name, part in list(layer.named_modules(prefix=path))[1:]:
                if getattr(part, "output", False) is True or not getattr(part, "init_hidden", True):
                    self.stateful(part, name, False)  # Its caller handles the state, so this refuses.
                if _keeper(part) or _is_multi_step(part) or isinstance(part, _ON_SEQUENCES):
                    self.stand_in(_InStep(self.stepwise(part, name)), part)
            new = _AllSteps(copy_of(layer, self.copies))
        else:
            self.width = getattr(layer, "out_features", getattr(layer, "out_channels", self.width))
            same = self.alike(layer, path)
            new = (EachStep if any(map(_needs_each_step, same.modules())) else OverTime)(same)
        new.training = layer.training
        return new

    def stateful(self, layer: Any, path: str, sequences: bool) -> nn.Module:
        kind, known = _kind(layer), _SNNTORCH if _keeper(layer) == "snntorch" else (*_JELLY, *_DROPOUTS)
        if kind not in known:
            raise _refusal(layer, path, f"it has a state, and is no {', '.join(known)}. Write it as an snn.StepNeuron")
        if not sequences:
            raise _refusal(layer, path, "other code runs it one step at a time. List the layers in an nn.Sequential")
        if has_hooks(layer):
            raise _refusal(layer, path, "it has a hook, such as a monitor's. Remove that, and use snn.record")
        if any(_learns(value) and self.owners[id(value)] > 1 for value in members(layer).values()):
            raise _refusal(layer, path, "it shares a parameter with another layer. Tie the two after porting")
        try:
            build = self.jelly if kind in _JELLY else self.snntorch
            new = _DROPOUTS[kind](layer.p) if kind in _DROPOUTS else build(layer, kind)
        except InputError as error:
            raise _refusal(layer, path, str(error).rstrip(".")) from None
        if isinstance(new, Neuron):
            new._foreign = " ".join(name for name in dir(layer) if name[0] != "_" and not hasattr(new, name))
        return new.train(layer.training)

    def jelly(self, node: Any, kind: str) -> nn.Module:
        """Measured from ``v_reset``, where it starts and to which it decays, the membrane potential resets to 0."""
        fixed = node.v_reset, getattr(node, "tau", None)
        numbers = (node.v_threshold, getattr(node, "w", None), *fixed)
        if any(map(_learns, fixed)) or any(isinstance(value, Tensor) and value.numel() > 1 for value in numbers):
            raise InputError("it has a vector for a number, or learns v_reset or tau. Put an snn.PLIF in its place")
        if (torch.as_tensor(node._memories_rv["v"]) != (node.v_reset or 0)).any():
            raise InputError('it does not start at v_reset. Call node.set_reset_value("v", node.v_reset or 0.0)')
        options = _firing(node.surrogate_function, node.v_threshold) | {"detach_reset": node.detach_reset}
        options["reset"], threshold = "soft" if node.v_reset is None else "hard", node.v_threshold - (node.v_reset or 0)
        if kind == "IFNode":
            return self.filled(IF(**options), threshold=threshold)
        if kind == "LIFNode" and not node.decay_input:
            return self.filled(LIF(**options), threshold=threshold, leak=1 - 1 / node.tau)
        logit = math.log(node.tau - 1) if kind == "LIFNode" else -node.w
        neuron = (PLIF if node.decay_input else UnscaledPLIF)(learn_leak=_learns(getattr(node, "w", 0)), **options)
        return self.filled(neuron, threshold=threshold, leak_logit=logit)

    def snntorch(self, layer: Any, kind: str) -> nn.Module:
        if layer.inhibition or layer.state_quant:
            raise InputError(f"it has {'inhibition' if layer.inhibition else 'state_quant'}. Write an snn.StepNeuron")
        if not layer.reset_mechanism.startswith(layer.state_function.__name__[6:].replace("int", "none")):
            raise InputError("its reset_mechanism was changed later, which snnTorch ignores. Build it anew")
        values = {"threshold": layer.threshold, "leak": layer.beta} | ({"alpha": layer.alpha} if "Syn" in kind else {})
        axes = {v.dim() - axis for v in values.values() for axis, size in enumerate(v.shape) if size > 1}
        if len(axes) > 1:
            raise InputError("it has thresholds or decays along several axes. Give one value, or one for each channel")
        zeros = {name: torch.zeros(value.squeeze().shape) for name, value in values.items()}
        options: Any = _firing(layer.spike_grad, layer.threshold) | {"learn_leak": _learns(layer.beta)}
        options["reset"] = {"subtract": "soft", "zero": "hard", "none": "none"}[layer.reset_mechanism]
        options |= {"leak": zeros["leak"], "channels": min(zeros["threshold"].shape, default=None)}
        same = kind == "Leaky" and options["reset"] != "soft" and layer.reset_delay and not axes  # at either timing
        own = layer.reset_delay, kind != "Leaky", min(axes, default=0), zeros.get("alpha"), _learns(values.get("alpha"))
        neuron = self.filled(LIF(**options) if same else SnnTorchLIF(*own, detach_reset=False, **options), **values)
        if kind.startswith("R"):
            feedback = copy_of(layer.recurrent, self.copies) if layer.all_to_all else Gain(layer.V, _learns(layer.V))
            if not (width := layer.linear_features or layer.conv2d_channels or self.width):
                raise InputError("it follows no linear layer or convolution, which would tell its number of channels")
            return Recurrent(neuron, width, feedback)
        factor = layer.graded_spikes_factor
        return Sequential(neuron, Gain(factor, _learns(factor))) if _learns(factor) or (factor != 1).any() else neuron

    def filled(self, neuron: nn.Module, **values: Any) -> nn.Module:
        """Values go in afterwards, so that they keep all their digits, and training changes no argument."""
        tensors = members(neuron.to(self.like.device, surrogate.working_dtype(self.like)))
        for name, value in values.items():
            tensors[name].detach().copy_(value.detach().squeeze() if isinstance(value, Tensor) else value)
        return neuron


def _firing(function: Any, threshold: object) -> dict[str, Any]:
    """A neuron's arguments for firing as ``function`` does, at a threshold that has no bound."""
    fired = []
    with suppress(RuntimeError), torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        Borrowed("", function).derivative(x := torch.tensor([0, -0.5, 0.5, 2.5]))  # It may have no gradient.
        fired = function(x).round(decimals=4).tolist()
    if inspect.isfunction(function):  # snnTorch's are closures.
        name, settings = function.__qualname__.partition(".")[0], [*inspect.getclosurevars(function).nonlocals.values()]
    else:
        name, settings = type(function).__name__, [*getattr(function, "_sg_params", {}).values()]
    if fired[1:] != [0, 1, 1] or (isinstance(function, nn.Module) and list(function.parameters())):
        raise InputError("it fires by no step function with a fixed surrogate gradient. Give it one, such as ATan")
    numbers = [value for value in settings if isinstance(value, int | float)]
    known = name in _SURROGATES and written_in(function, "spikingjelly.", "snntorch.") and len(numbers) == len(settings)
    ours = _SURROGATES[name](*numbers) if known else Borrowed(f"{name}{numbers}", copy.deepcopy(function))
    bare = {"relative": False, "min_threshold": -1e30, "learn_threshold": _learns(threshold)}
    return bare | {"surrogate": ours, "inclusive": bool(fired[0])}


def _without_wrapper(layer: Any, kind: str, parts: OrderedDict[str, nn.Module]) -> nn.Module:
    """For a copy of a stateless layer. One that is not known works on as it is."""
    plain, sequences = getattr(nn, kind.removeprefix("ThresholdDependent"), None), _is_multi_step(layer)
    if sequences and kind in ("SeqToANNContainer", "StepModeContainer"):
        return OverTime(parts)
    if type(layer) is nn.Sequential and any(isinstance(part, OverTime | Neuron | Sequential) for part in layer):
        for name, following in zip(parts, list(layer)[1:], strict=False):
            if type(parts[name]) is nn.Linear and isinstance(following, Neuron):  # A static input then passes it once.
                parts[name] = OverTime(parts[name]).train(parts[name].training)
        return Sequential(parts)
    if kind == "VotingLayer":
        layer = nn.AvgPool1d(layer.voting_size).train(layer.training)
    elif plain and kind == type(layer).__name__ and "Unpool" not in kind and not vars(layer).get("return_indices"):
        layer.__class__ = plain
    else:
        return layer
    return OverTime(layer) if sequences and kind != "Linear" else layer  # That one takes any leading axes.


class _FirstPass:
    """Refuses a neuron that one pass calls twice on one shape. After a pass without that, its hooks are gone."""

    def __init__(self, model: nn.Module) -> None:
        self.calls: list[tuple[str, Any]] = []
        self.by_shape = not any(isinstance(part, _AllSteps) for part in model.modules())  # Else each step starts anew.
        self.hooks = [model.register_forward_pre_hook(self.begin), model.register_forward_hook(self.end)]
        self.hooks += [one.register_forward_pre_hook(Observer(self.see, n)) for n, one in neuron_layers(model).items()]

    def begin(self, *_: object) -> None:
        self.calls.clear()

    def see(self, name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        self.calls += [(name, self.by_shape and x.shape[1:]) for x in args]

    def end(self, *_: object) -> None:
        if twice := [call[0] for call in self.calls if self.calls.count(call) > 1]:
            raise InputError(
                f"The model calls {twice[0]} twice in one pass. The original neuron would go on from its state, and "
                "the ported one starts anew. Drop any loop over time from forward, and give each call its own neuron."
            )
        for hook in () if torch.compiler.is_compiling() else self.hooks:
            hook.remove()
