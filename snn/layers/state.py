"""Running a layer on one piece of a sequence, with its state passed in and out."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from snn.errors import InputError
from snn.ops.rule import Shortcuts

State = Any
"""An opaque pytree of tensors. ``None`` is the state before the first step."""


@dataclass
class Carry:
    """What passes in and out of one call besides the sequence.

    It rides along as a keyword, so that the module's hooks run, and see a plain tensor, when it streams too.
    """

    streaming: bool = False
    state: State = None
    wants_membranes: bool = False
    membranes: Tensor | None = None
    shortcuts: Shortcuts = Shortcuts()
    """Going in, those that the network allows. Coming out, those that the neuron took."""


class Stateful(nn.Module):
    """A layer whose output depends on earlier steps. Its ``forward`` takes a keyword ``carry``."""

    def scan(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        """Run the steps in ``x`` after those that gave ``state``. Returns the output and the next state."""
        carry = Carry(streaming=True, state=state)
        return self(x, carry=carry), carry.state


def scan(module: nn.Module, x: Tensor, state: State = None) -> tuple[Tensor, State]:
    """Stream through any layer, or through an ``nn.Sequential`` of them. Returns the output and the next state."""
    if callable(own := getattr(module, "scan", None)):
        return own(x, state)
    if not any(isinstance(layer, Stateful) for layer in module.modules()):
        return module(x), ()
    if type(module).forward is not nn.Sequential.forward:
        raise InputError(f"{type(module).__name__} holds layers with state: give it a method scan(x, state).")
    assert isinstance(module, nn.Sequential)
    states = []
    for layer, before in zip(module, [None] * len(module) if state is None else state, strict=True):
        x, after = scan(layer, x, before)
        states.append(after)
    return x, tuple(states)


class Observer(partial[None]):
    """A forward hook that changes nothing, and reads ``carry.shortcuts`` to know what it sees. Fast paths stay on."""


def has_hooks(module: nn.Module, harmless: tuple[type, ...] = ()) -> bool:
    """Whether someone watches or changes this module's calls, so that no fast path may go around it."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    watched = any(not isinstance(hook, (Observer, *harmless)) for table in hooks for hook in table.values())
    return watched or bool(_has_any_global_hook()) or "forward" in module.__dict__


def first_step() -> Tensor:
    """The time index of a new stream. It stays on the host, where reading it costs a GPU no wait."""
    return torch.zeros((), dtype=torch.int64, device="cpu")
