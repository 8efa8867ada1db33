"""Layers with state, their learnt or fixed values, and streaming: running a sequence in pieces."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_range
from snn.layers.checks import check_cut, cut_axis
from snn.layers.introspection import unwrapped, written_in
from snn.layers.resets import Flags, scan_with_reset
from snn.private import is_fake
from snn.registry import Recorded

State = Any
"""A tensor, or nested tuples of tensors. ``None`` is the state before the first step."""
Steps = slice | Tensor


@dataclass
class Carry:
    """Takes the state into a call of ``forward``, and the next state out. A call without one is no part of a stream.

    So a stream passes through hooks, ``DistributedDataParallel`` and ``torch.compile``, which all see a plain tensor.
    """

    state: State = None


class Stateful(Recorded, nn.Module):
    """The base class of a custom layer whose output depends on earlier time steps.

    Write ``scan``, which takes the state and returns the next one. ``forward`` and streaming follow from it, and no
    hidden state needs a reset between batches. For a neuron model, subclass ``snn.StepNeuron``, which is fused.

    Shape:
        The input and the output are sequences ``[T, B, ...]``. The state is a tensor, or nested tuples of tensors.

    Example:
        ```python
        class Delay(snn.Stateful):
            def scan(self, x, state=None):
                before = torch.zeros_like(x[:1]) if state is None else state
                return torch.cat([before, x[:-1]]), x[-1:].clone()

        delayed = Delay()(torch.randn(4, 8, 16))  # [4, 8, 16]
        ```
    """

    def scan(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        """Run the steps ``[T, B, ...]`` after those that gave ``state``. Returns the output and the next state.

        ``None`` is the state before the first step. Nothing is kept on ``self``.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method scan(x, state).")

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        if carry is None:
            return self.scan(x, None)[0]
        y, carry.state = self.scan(x, carry.state)
        return y

    def _replicate_for_data_parallel(self) -> nn.Module:
        check_cut(self, cut_axis(self))
        return super()._replicate_for_data_parallel()


class Streaming(Stateful):
    """The other way round: ``forward`` is written and ``scan`` follows, so a whole sequence makes no final state."""

    def scan(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        """Run the steps in ``x`` after those that gave ``state``. Returns the output and the next state."""
        return _through_forward(self, x, state)


def parameter_or_buffer(module: Stateful, name: str, value: Tensor, learn: bool) -> None:
    """A parameter, or else a buffer under the same key, so that checkpoints move between the two."""
    if learn:
        module.register_parameter(name, nn.Parameter(value))
        if _has_numbers(value) and len(distinct := value.unique()) == 1:  # Training will wipe out this setting.
            module._record.starts[name] = float(f"{distinct.item():.7g}")
    else:
        module.register_buffer(name, value)


def initial_value(name: str, value: float | Tensor, low: float, high: float) -> Tensor:
    """A tensor of the default type and device, from a number or from a tensor that may have one for each channel."""
    if not isinstance(value, Tensor):
        check_range(name, value, low, high)
        return torch.tensor(float(value))
    if value.requires_grad:
        raise InputError(
            f"{name} requires a gradient, but the layer keeps a copy, so it would get none. Give {name}.detach() with "
            f"learn_{name}=True, or assign your nn.Parameter to layer.{name}."
        )
    if value.dim() > 1 or value.numel() == 0:
        raise InputError(f"{name} has the shape {list(value.shape)}: give one value, or a vector along the channels.")
    for number in value.flatten().tolist() if _has_numbers(value) else ():
        check_range(name, number, low, high)
    return torch.empty(value.shape).copy_(value)


def _has_numbers(value: Tensor) -> bool:
    return not (value.is_meta or is_fake(value))


def has_state(module: nn.Module) -> bool:
    """The protocol is the method, with or without the base class. A ``scan`` that takes no state is something else."""
    method = getattr(module, "scan", None)
    return isinstance(module, Stateful) or (callable(method) and "state" in inspect.signature(method).parameters)


def scan(module: nn.Module, x: Tensor, state: State = None, *, reset: Flags | None = None) -> tuple[Tensor, State]:
    """Run a piece of a sequence from a given state, for streaming inference or truncated backpropagation through time.

    Args:
        module: A layer or a container. It may be an ``nn.Sequential``, or a model inside ``DistributedDataParallel``
            or ``torch.compile``.
        x: The next time steps, ``[T, B, ...]``.
        state: What the previous call returned, or ``None`` at the start of a sequence.
        reset: A bool for each sample, ``[B]``. Where it is true, ``x`` begins a new sequence, as with ``state=None``,
            while the other samples go on. Layers whose values depend on the step's number refuse it.

    Returns:
        The output ``[T, B, ...]``, and the state after the last step, such as the membrane potentials.

    Example:
        ```python
        net, x = nn.Sequential(nn.Linear(20, 16), snn.LIF()), torch.randn(10, 8, 20)
        first, state = snn.scan(net, x[:6])
        rest, state = snn.scan(net, x[6:], state)
        assert torch.equal(torch.cat([first, rest]), net(x))
        ```
    """
    if reset is not None:
        return scan_with_reset(scan, module, x, state, reset)
    if type(module) is nn.Linear:  # Finding that it has no state would take as long as a small one's product.
        return module(x), ()
    if _streams_by_forward(module):
        return _through_forward(module, x, state)
    if callable(own := getattr(module, "scan", None)):
        return own(x, state)
    scanning = [layer for layer in module.modules() if hasattr(layer, "scan")]
    if not scanning or type(module).forward is not nn.Sequential.forward:
        if any(has_state(layer) for layer in scanning):
            raise _cannot_stream(module)
        return module(x), ()
    assert isinstance(module, nn.Sequential)
    carry = Carry(state)
    parts = split(carry, len(module))
    for layer, part in zip(module, parts, strict=True):
        x = call(layer, x, part)
    join(carry, parts)
    return x, carry.state


def call(module: nn.Module, x: Tensor, carry: Carry | None) -> Tensor:
    """``module`` on a whole sequence, or with a ``carry`` on a piece of one."""
    if carry is None:
        return module(x)
    y, carry.state = scan(module, x, carry.state)
    return y


def split(carry: Carry | None, count: int) -> list[Carry | None]:
    """A carry for each of a layer's ``count`` parts."""
    if carry is None:
        return [None] * count
    return [Carry(state) for state in split_state(carry, count)]


def split_state(carry: Carry, count: int) -> list[State]:
    if carry.state is not None and not (isinstance(carry.state, (tuple, list)) and len(carry.state) in (0, count)):
        raise InputError("The state is not that of this model or layer. Start a new stream with state=None.")
    return list(carry.state or [None] * count)


def join(carry: Carry | None, parts: Sequence[Carry | None]) -> None:
    """Collect the next states of the parts that ``split`` gave."""
    if carry is not None:
        carry.state = tuple([part.state for part in parts if part is not None])


def count_steps(carry: Carry | None, steps: int) -> int | Tensor:
    """Add ``steps`` to the time index that ``carry`` holds. Returns the index of the first of them.

    The index stays on the host, where reading it costs a GPU no wait.
    """
    if carry is None:
        return 0
    start = carry.state
    carry.state = (torch.zeros((), dtype=torch.int64, device="cpu") if start is None else start) + steps
    return 0 if start is None else start


def step_rows(x: Tensor, start: int | Tensor, limit: int | None, owner: str, cure: str = "") -> Steps:
    """The rows for the steps of ``x``, which follow ``start`` earlier ones, in ``owner``'s table of ``limit`` rows."""
    if isinstance(start, Tensor) and torch.compiler.is_compiling():
        return start + torch.arange(len(x), device=x.device)
    start = int(start)
    if limit is not None and start + len(x) > limit:
        after = f" after {start} earlier steps" if start else ""
        raise InputError(
            f"{owner} has values for {limit} steps, but got the shape {list(x.shape)}{after}. "
            f"Use {limit} steps or fewer{cure}."
        )
    return slice(start, start + len(x))


def _inner(module: nn.Module) -> nn.Module:
    return module if isinstance(module, Stateful) else unwrapped(module, nn.parallel.DistributedDataParallel)


def _streams_by_forward(module: nn.Module) -> bool:
    """Whether a call with a carry does all that ``scan`` would. Only a call reaches hooks and wrappers."""
    kind = type(inner := _inner(module))
    if kind.forward is Stateful.forward:
        return True
    methods = (kind.forward, getattr(kind, "scan", None))
    return inner is not module and all(written_in(method, "snn.") for method in methods)


def _through_forward(module: nn.Module, x: Tensor, state: State) -> tuple[Tensor, State]:
    inner = _inner(module)
    if "forward" in inner.__dict__ or not written_in(type(inner).forward, "snn."):
        parameters = inspect.signature(inner.forward).parameters.values()
        if not any(p.name == "carry" or p.kind is p.VAR_KEYWORD for p in parameters):
            raise _cannot_stream(module)
    carry = Carry(state)
    return module(x, carry=carry), carry.state


def _cannot_stream(module: nn.Module) -> InputError:
    return InputError(f"{type(module).__name__} holds layers with state: give it a method scan(x, state).")
