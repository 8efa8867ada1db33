"""What a step may read and do, when it is traced again, and what is said of one that cannot be fused."""

import collections
import copy
import enum
import functools
import itertools
import logging
import math
import os
import pickle
import random
import re
import sys
import types
import warnings
from dataclasses import dataclass
from typing import ClassVar, NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import snn
from snn import surrogate
from snn.errors import InputError
from snn.neurons import compiled
from snn.neurons.direct import Direct
from snn.ops.codegen import tracing
from snn.ops.cpu.emitter import Emitter
from snn.surrogate import Surrogate

X = torch.linspace(-1, 2, 24).view(2, 4, 3)
GAIN = 1.0
THIS = sys.modules[__name__]


class Does(snn.StepNeuron):
    """A LIF neuron whose input is ``action(self, x)``."""

    def __init__(self, action, **options):
        super().__init__(**options)
        self.action = action

    def step(self, x, state, threshold, leak):
        charge = leak * state[0] + self.action(self, x)
        spikes = self.fire(charge, threshold)
        return spikes, charge, (self.discharge(charge, spikes, threshold),)


def triangle(x, scale):
    """Of the shipped triangle's form, whose kernel it shares."""
    return scale * (1 - x.abs() / 1.0).clamp_min(0)


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(None) or original(*args, **options))
    return calls


def test_other_steps_batches_channels_and_numbers_compile_nothing(monkeypatch):
    def run(shape, gain, height):
        layer = Does(lambda _, x: gain * x, surrogate=surrogate.Triangle(height), backend="cpu")
        layer(torch.randn(shape, requires_grad=True)).sum().backward()
        with torch.no_grad():
            layer.eval()(torch.randn(shape))

    run((2, 3, 4), 0.5, 0.3)
    compilations = counted(monkeypatch, Emitter, "compile")
    for arguments in [((1, 1, 1), 1, 1), ((300, 7, 4), 0, 2.0), ((5, 2, 33, 2, 2), -1.5, 0.1)]:
        run(*arguments)
    assert not compilations


@pytest.mark.parametrize("name", sorted(set(surrogate.__all__) - {"Surrogate", "StraightThrough"}))
def test_no_number_of_a_surrogate_reaches_the_program(name):
    layers = (snn.LIF(surrogate=getattr(surrogate, name)(value)) for value in (0.37, 1, 2.0))
    assert len({layer._plan(X).traced.program for layer in layers}) == 1


@pytest.mark.parametrize("place", ["field", "slot", "class", "list", "closure", "tensor", "another surrogate"])
def test_a_surrogates_number_that_changes_after_use(kernels, place):
    @dataclass(slots=place == "slot")
    class Scheduled(Surrogate):
        scale: object
        shared = 1.0

        def derivative(self, x):
            kept = self.scale[0] if isinstance(self.scale, list) else self.scale
            return triangle(x, float(kept) * self.shared * outside)

    outside = 1.0
    shape = Scheduled({"list": [1.0], "tensor": torch.ones(1)}.get(place, 1.0))
    lif = kernels.lif(surrogate=shape)
    x = torch.ones(1, 1, device=kernels.device, requires_grad=True)
    assert torch.autograd.grad(lif(x), x)[0] == 1
    if place == "class":
        Scheduled.shared = 2.0
    elif place == "closure":
        outside = 2.0
    elif place == "list":
        shape.scale[0] = 2.0
    elif place == "tensor":
        shape.scale.fill_(2.0)
    elif place == "another surrogate":
        lif.surrogate = surrogate.Triangle(2.0)
    else:
        shape.scale = 2.0
    assert torch.autograd.grad(lif(x), x)[0] == 2


class Settings:
    gain = 1.0

    @property
    def derived(self):
        return self.gain


def times(x, gain=1.0):
    return gain * x


def imported():
    import math

    return math.fabs(GAIN)


class Pair(NamedTuple):
    gains: list


class Made:
    def __init__(self):
        self.gain = GAIN


class Mode(enum.Enum):
    PLAIN = 1

    def gain(self):
        return GAIN


class Rate(float):
    def gain(self):
        return GAIN * self


class Options(dict):
    """As EasyDict and its kin."""

    __getattr__ = dict.get


class Cached:
    @functools.cached_property
    def gain(self):
        return 1.0


def double_gain(_, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 2.0)


def cached():
    holder = Cached()
    assert holder.gain == 1
    return holder


# What the layer holds, how its step reads that, and what doubles it.
CHANGES = {
    "attribute": (1.0, lambda s, x: s.held * x, lambda s, m: setattr(s, "held", 2.0)),
    "training": (None, lambda s, x: (1 if s.training else 2) * x, lambda s, m: s.eval()),
    "branch": ("once", lambda s, x: x if s.held == "once" else x + x, lambda s, m: setattr(s, "held", "twice")),
    "nested": ({"a": [1.0]}, lambda s, x: s.held["a"][0] * x, lambda s, m: s.held["a"].insert(0, 2.0)),
    "namespace": (types.SimpleNamespace(a=1.0), lambda s, x: s.held.a * x, lambda s, m: setattr(s.held, "a", 2.0)),
    "class": (Settings(), lambda s, x: s.held.derived * x, lambda s, m: m.setattr(Settings, "gain", 2.0)),
    "array": (np.ones(1), lambda s, x: float(s.held[0]) * x, lambda s, m: s.held.fill(2)),
    "tensor": (torch.ones(()), lambda s, x: s.held * x, lambda s, m: s.held.fill_(2)),
    "tensor in a list": ([torch.ones(())], lambda s, x: s.held[0] * x, lambda s, m: s.held[0].fill_(2)),
    "submodule": (nn.LeakyReLU(1.0), lambda s, x: -s.held(-x), lambda s, m: setattr(s.held, "negative_slope", 2.0)),
    "partial": (
        functools.partial(times, gain=1.0),
        lambda s, x: s.held(x),
        lambda s, m: s.held.keywords.update(gain=2),
    ),
    "global": (None, lambda s, x: GAIN * x, double_gain),
    "module": (None, lambda s, x: THIS.GAIN * x, double_gain),
    "import": (None, lambda s, x: imported() * x, double_gain),
    "getattr": ([1.0], lambda s, x: getattr(s, "HELD".lower())[0] * x, lambda s, m: s.held.insert(0, 2.0)),
    "named tuple": (Pair([1.0]), lambda s, x: s.held.gains[0] * x, lambda s, m: s.held.gains.insert(0, 2.0)),
    "constructor": (None, lambda s, x: Made().gain * x, double_gain),
    "numpy": (
        None,
        lambda s, x: float(np.clip(np.abs(GAIN), 0, 9)) * x,
        double_gain,
    ),
    "in a list of modules": (
        [nn.Sequential(nn.LeakyReLU(1.0))],
        lambda s, x: -s.held[0](-x),
        lambda s, m: setattr(s.held[0][0], "negative_slope", 2.0),
    ),
    "method of an enum": (Mode.PLAIN, lambda s, x: s.held.gain() * x, double_gain),
    "method of a number": (Rate(1), lambda s, x: s.held.gain() * x, double_gain),
    "dict with attributes": (Options(a=1.0), lambda s, x: s.held.a * x, lambda s, m: s.held.update(a=2.0)),
    "defaultdict": (collections.defaultdict(int, a=1), lambda s, x: s.held["a"] * x, lambda s, m: s.held.update(a=2)),
    "UserDict": (collections.UserDict(a=1), lambda s, x: copy.copy(s.held)["a"] * x, lambda s, m: s.held.update(a=2)),
    "cached property": (cached(), lambda s, x: s.held.gain * x, lambda s, m: setattr(s.held, "gain", 2.0)),
    "default": (None, lambda s, x: times(x), lambda s, m: m.setattr(times, "__defaults__", (2.0,))),
    "function": (None, lambda s, x: x, lambda s, m: setattr(s, "action", lambda s, x: 2 * x)),
    "builtin": (math.floor, lambda s, x: s.held(1.5) * x, lambda s, m: setattr(s, "held", math.ceil)),
    "patched fire": (None, lambda s, x: x, lambda s, m: m.setattr(snn.StepNeuron, "fire", lambda s, h, t: h * 0 + 1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_step_reads_takes_effect_at_the_next_call(name, monkeypatch):
    held, action, double = CHANGES[name]
    layer, x = Does(action, backend="cpu"), torch.full((1, 1, 1), 0.75)
    layer.held = copy.deepcopy(held)
    assert [layer(x).item() for _ in range(2)] == [0, 0]
    double(layer, monkeypatch)
    assert layer(x).item() == 1


class Chooses(Does):
    """It keeps a method of its own as an attribute, as snnTorch's neurons do."""

    def __init__(self, **options):
        super().__init__(lambda s, x: s.chosen() * x, **options)
        self.register_buffer("gain", torch.ones(()))
        self.chosen = self.own_gain

    def own_gain(self):
        return self.gain


@pytest.mark.parametrize("way", ["method", "closure", "partial"])
def test_a_tensor_that_the_step_reaches_through_a_callable_is_not_frozen(way):
    layer, x = Chooses(backend="cpu"), torch.full((1, 1, 1), 0.75)
    ways = {"method": layer.chosen, "closure": lambda: layer.gain, "partial": functools.partial(layer.own_gain)}
    layer.chosen = ways[way]
    assert layer(x).item() == 0
    layer.load_state_dict(layer.state_dict() | {"gain": torch.tensor(2.0)})
    assert layer(x).item() == 1


def test_a_parameter_that_a_kept_method_reads_is_fused(kernels):
    layer = Chooses()
    layer.gain = nn.Parameter(layer.gain)
    kernels.assert_exact(layer, X)


def test_a_setting_of_the_norm_takes_effect_at_the_next_call():
    layer = Does(lambda s, x: s.norm.momentum * x, norm=snn.BNTT(1, 1, momentum=0.5), backend="cpu").eval()
    x = torch.full((1, 1, 1), 1.5)
    assert layer(x).item() == 0
    layer.norm.momentum = 1.0
    assert layer(x).item() == 1


@pytest.mark.parametrize("learns", [lambda w: isinstance(w, nn.Parameter), lambda w: w.requires_grad])
def test_a_step_can_tell_a_parameter_from_a_buffer(learns):
    layer, x = Does(lambda s, x: (2 if learns(s.gain) else 1) * s.gain * x, backend="cpu"), torch.full((1, 1, 1), 0.6)
    layer.register_buffer("gain", torch.ones(()))
    assert layer(x).item() == 0
    layer.gain = nn.Parameter(layer.gain)
    with torch.no_grad():
        assert layer(x).item() == 1
    fused, replayed = (torch.autograd.grad(layer(x), layer.gain, create_graph=again) for again in (False, True))
    torch.testing.assert_close(replayed, fused)


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        grad = grad.clone()
        grad[x.abs() > 1.5] = 0
        return grad


@dataclass
class Wide(Surrogate):
    width: float = 2.0

    def derivative(self, x):
        return torch.exp(-x.abs() / self.width) / math.pi


class Usual(snn.StepNeuron):
    """Much of what users write: a parameter of the module, a submodule, a Function and a surrogate of their own."""

    def __init__(self):
        super().__init__(surrogate=Wide())
        self.gain, self.gate, self.offset = nn.Parameter(torch.rand(3, 1, 1)), nn.Softplus(), 0.1

    def step(self, x, state, threshold, leak):
        (u,) = state
        u *= leak
        u += self.gate(self.gain) * Straight.apply(x) + self.offset
        spikes = self.fire(u, threshold)
        return spikes, u, (u - spikes,)


def test_what_users_usually_write(kernels):
    kernels.assert_exact(Usual(), torch.randn(4, 2, 3, 3, 3))


@torch.jit.ignore
def gain_in_python() -> float:
    return GAIN


def softened(x):
    return x / (1 + (math.pi * x).pow(2))


def calls_python(x):
    return gain_in_python() * x


def test_torchscript_is_fused_unless_it_calls_python():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated, but other libraries' surrogates use it.
        pure, impure = torch.jit.script(softened), torch.jit.script(calls_python)
    x, found = X.clone().requires_grad_(), []
    for backend in ("reference", "reference", "cpu"):  # By then TorchScript has optimised it.
        spikes = Does(lambda s, x: 9 * pure(x), backend=backend)(x)
        found.append((spikes, *torch.autograd.grad(spikes.sum(), x)))
    torch.testing.assert_close(found[-1], found[0])
    with pytest.raises(InputError, match="reads impure, of the type ScriptFunction"):
        Does(lambda s, x: impure(x), backend="cpu")(x)


def test_an_unchanged_step_is_not_traced_again(monkeypatch):
    x, traces = torch.randn(2, 2, 3, 2, 2), counted(monkeypatch, compiled, "trace")
    layer = Usual()
    for _ in range(3):
        layer.train()(x).sum().backward()
        layer.gain.data += 1
        with torch.no_grad():
            layer.eval()(x)
    assert len(traces) == 2
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))


def remembers(self, x):
    self.last = x
    return x


UNFUSABLE = {
    "uses lgamma": lambda s, x: torch.lgamma(x.abs() + 1),
    "uses mean": lambda s, x: x - x.mean(1, keepdim=True),
    "uses roll": lambda s, x: x + x.roll(1, 1),
    "uses mm": lambda s, x: x @ torch.ones(3, 3, device=x.device),
    "reads a tensor's value": lambda s, x: x if s.threshold > 0 else -x,
    "reads a tensor that is no attribute": lambda s, x: x * torch.tensor([1.0, 2.0, 3.0], device=x.device),
    "rearranges a tensor": lambda s, x: x + x[:1],
    "computes in torch.float16": lambda s, x: (x / 3).half(),
    "draws random numbers with poisson": lambda s, x: torch.poisson(x.abs()),
    "draws random numbers with randn in another shape": lambda s, x: x + torch.randn(len(x), 1, device=x.device),
    "changes its input": lambda s, x: s.scale.mul_(1) * x,
    "raises RuntimeError when traced": lambda s, x: x + float(x.detach().cpu().numpy()[0, 0]),
}
WITHOUT_A_LINE = {
    "changes self.last": remembers,
    "draws random numbers": lambda s, x: x + random.random(),
    "uses os, which is not known to be plain": lambda s, x: x * float(os.environ.get("GAIN", "1")),
}


@pytest.mark.usefixtures("undecided")
@pytest.mark.parametrize("reason", UNFUSABLE | WITHOUT_A_LINE)
def test_what_cannot_be_fused(kernels, reason, caplog):
    action, x = (UNFUSABLE | WITHOUT_A_LINE)[reason], X.to(kernels.device)

    def run(backend):
        torch.manual_seed(0)
        random.seed(0)
        layer = Does(action, backend=backend)
        layer.register_buffer("scale", torch.ones(()))
        return [layer.to(x)(x) for _ in range(2)]

    with pytest.raises(InputError, match=rf"^backend={kernels.backend} cannot serve: Does\.step .* it {reason}"):
        run(kernels.backend)
    with caplog.at_level(logging.WARNING):
        torch.testing.assert_close(run("auto"), run("reference"), rtol=0, atol=0)
    (message,) = caplog.messages
    assert f"reference back end: Does.step cannot be fused, since it {reason}" in message
    if reason in UNFUSABLE:
        assert re.search(rf"{re.escape(__file__)}, line {action.__code__.co_firstlineno}, .*lambda s, x: ", message)


def delayed(line, x):
    line.append(x)
    return line.pop(0) if len(line) > 2 else 0 * x


def shifted(s, x):
    s.held[:] = np.roll(s.held, 1)
    return float(s.held[0]) * x


def ticking(holder, x):
    holder.ticks += 1
    return holder.ticks % 3 * x


def fresh(table):
    table["a"]
    return table.pop("a")


def counting():
    count = 0

    def action(s, x):
        nonlocal count
        count += 1
        return (count > 3) * x

    return action


@dataclass(slots=True)
class Slotted:
    ticks: int = 0


# What the layer holds, and how its step uses that. Most give the same trace twice in a row.
STATEFUL = {
    "deque": (collections.deque, lambda s, x: s.held.append(x) or (s.held.popleft() if len(s.held) > 2 else 0 * x)),
    "counter": (itertools.count, lambda s, x: x if next(s.held) % 8 < 4 else 0 * x),
    "generator": (lambda: (n < 3 for n in range(99)), lambda s, x: next(s.held) * x),
    "numpy's generator": (lambda: np.random.default_rng(1), lambda s, x: x if s.held.random() > 0.2 else 0 * x),
    "python's generator": (lambda: random.Random(0).random, lambda s, x: x if s.held() > 0.3 else 0 * x),
    "numpy's global generator": (lambda: np.random.seed(0), lambda s, x: x if np.random.rand() > 0.5 else 0 * x),
    "list": (list, lambda s, x: delayed(s.held, x)),
    "nested list": (lambda: {"line": []}, lambda s, x: delayed(s.held["line"], x)),
    "list in a partial": (lambda: functools.partial(delayed, []), lambda s, x: s.held(x)),
    "method of a list": (lambda: [0, 1, 1, 0, 0, 1, 1, 1].pop, lambda s, x: s.held() * x),
    "set": (set, lambda s, x: s.held.add(len(s.held)) or len(s.held) % 3 * x),
    "dict": (dict, lambda s, x: s.held.setdefault(len(s.held), len(s.held) % 3) * x),
    "Counter": (collections.Counter, lambda s, x: s.held.update("a") or s.held["a"] % 3 * x),
    "attribute of a list": (lambda: type("Line", (list,), {"ticks": 0})(), lambda s, x: ticking(s.held, x)),
    "factory": (lambda: collections.defaultdict(itertools.count().__next__), lambda s, x: fresh(s.held) % 3 * x),
    "array": (lambda: np.array([1.0, 0, 1]), shifted),
    "namespace": (lambda: types.SimpleNamespace(ticks=0), lambda s, x: ticking(s.held, x)),
    "slot": (Slotted, lambda s, x: ticking(s.held, x)),
    "class": (lambda: type("Clock", (), {"ticks": 0}), lambda s, x: ticking(s.held, x)),
    "nonlocal": (counting, lambda s, x: s.held(s, x)),
}


TICKS, LINE = 0, []


def global_ticks(s, x):
    global TICKS
    TICKS += 1
    return TICKS % 3 * x


def closed_line():
    line = []
    return lambda x: delayed(line, x)


def with_default():
    return lambda x, line=[]: delayed(line, x)


def set_globals(**values):
    vars(THIS).update(values)


STATEFUL |= {
    "global": (lambda: set_globals(TICKS=0), global_ticks),
    "global list": (lambda: set_globals(LINE=[]), lambda s, x: delayed(LINE, x)),
    "attribute of a module": (lambda: set_globals(ticks=0), lambda s, x: ticking(THIS, x)),
    "the neuron's class": (lambda: setattr(Counted, "ticks", 0), lambda s, x: ticking(type(s), x)),
    "list of the neuron's class": (lambda: Counted.line.clear(), lambda s, x: delayed(s.line, x)),
    "attribute of a function": (lambda: setattr(fresh, "ticks", 0), lambda s, x: ticking(fresh, x)),
    "closure": (closed_line, lambda s, x: s.held(x)),
    "default": (with_default, lambda s, x: s.held(x)),
    "numpy's old generator": (lambda: np.random.RandomState(0), lambda s, x: s.held.randint(2) * x),
    "torch's generator": (lambda: torch.Generator().manual_seed(0), lambda s, x: torch.rand((), generator=s.held) * x),
    "tensor in a list": (lambda: [torch.zeros(())], lambda s, x: s.held[0].add_(1) % 3 * x),
    "cycle": (lambda: itertools.cycle([0, 1, 1]), lambda s, x: next(s.held) * x),
    "bytearray": (lambda: bytearray([0, 1]), lambda s, x: s.held.reverse() or s.held[0] * x),
    "OrderedDict": (
        lambda: collections.OrderedDict.fromkeys([0, 1]),
        lambda s, x: s.held.move_to_end(first := next(iter(s.held))) or first * x,
    ),
}


class Counted(Does):
    line: ClassVar = []


@pytest.mark.parametrize("name", STATEFUL)
def test_a_step_with_state_in_python_gives_the_references_result(name):
    (make, action), x = STATEFUL[name], torch.rand(4, 4, 3) + 0.6

    def run(backend):
        layer = Counted(action, backend=backend)
        layer.held = make()
        return torch.cat([layer(x), layer(x)])

    assert torch.equal(run("auto"), run("reference"))
    with pytest.raises(InputError, match="cannot be fused"):
        run("cpu")


class Busy(snn.LIF):
    """It holds and does much that its step never touches."""

    def __init__(self):
        super().__init__(backend="cpu")
        self.history, self.noise, self.shape = collections.deque(), np.random.default_rng(0), (1.0, 2.0)

    def forward(self, x, **options):
        self.history.append(x)
        return super().forward(x + self.noise.random(), **options)

    def plot(self):
        import matplotlib.pyplot

        matplotlib.pyplot.plot(self.history)

    def step(self, x, state, threshold, leak):
        return super().step(self.shape[0] * x, state, threshold, leak)


def test_what_a_step_never_reads_is_no_obstacle(monkeypatch):
    layer, traces = Busy(), counted(monkeypatch, compiled, "trace")
    layer(X), layer(X)
    assert len(traces) == 1


def test_a_tensor_that_a_step_kept_says_why_it_has_no_values():
    kept = []
    tracing.trace_function(lambda x, state, _: (kept.append(x) or x, x, state), "step", {}, X.dtype, 0)
    with pytest.raises(InputError, match=r"snn\.record"):
        kept[0].sum()


def test_the_users_own_error_comes_from_the_loop():
    with pytest.raises(AttributeError, match="missing"):
        Does(lambda s, x: s.missing * x)(X)


def test_padded_batches_of_many_lengths_are_each_planned_once():
    net, batches = snn.Sequential(snn.LIF()), [torch.ones(steps, 2, 3) for steps in range(1, 80)]
    with mock.patch("snn.neurons.direct.Direct", wraps=Direct) as planned:
        for x in batches * 2:
            net(x)
    assert planned.call_count == len(batches)
