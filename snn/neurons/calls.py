"""Each call of a neuron module in one pass counts as a layer: ``lif``, ``lif#2``, ``lif#3``."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from snn.layers.introspection import Observer
from snn.layers.passes import is_recomputing
from snn.layers.state import Carry

See = Callable[[str, Any, dict[str, Any], Tensor], None]
"""A hook of the layer's name, the module, the call's keywords and its output."""


def layer_name(module: str, earlier: int) -> str:
    """That of a module's call after so many ``earlier`` ones."""
    return f"{module}#{earlier + 1}" if earlier else module


def module_name(layer: str) -> str:
    return layer.partition("#")[0]


class Calls:
    """Tells which layer a call belongs to.

    A call that goes on from the state that another one left, as in a user's loop over ``scan``, gives that layer's next
    steps. Between ``end`` and ``begin`` nothing tells where a pass starts, so there only the widths set layers apart.
    """

    def __init__(self) -> None:
        self.in_pass = False
        self._latest: dict[str, str] = {}
        self._layers: dict[str, list[Any]] = {}  # By module: each layer's carry, or else its width.

    def begin(self) -> None:
        self.in_pass, self._latest, self._layers = True, {}, {}

    def end(self) -> None:
        self.in_pass, self._layers = False, {}

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        self.begin()
        try:
            yield
        finally:
            self.end()

    def latest(self, module: str) -> str:
        """The layer of this module's latest call."""
        return self._latest.get(module, module)

    def hook(self, name: str, module: nn.Module, see: See, kind: type[partial[Any]] = partial) -> ExitStack:
        """Run ``see`` after each call, until the result is closed. As an ``Observer``, it may get a pooled output."""
        hooks, after = ExitStack(), kind(self._leave, name, see)
        hooks.enter_context(module.register_forward_pre_hook(Observer(self._enter, name), with_kwargs=True))
        hooks.enter_context(module.register_forward_hook(after, with_kwargs=True))
        return hooks

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if is_recomputing():
            return
        layers = self._layers.setdefault(name, [])
        if self.in_pass:
            mark = kwargs.get("carry")
            same = [_continues(mark, other) for other in layers]
        else:
            mark = [x.shape[2:3] for x in args[:1] if isinstance(x, Tensor)]
            same = [mark == other for other in layers]
        number = [*same, True].index(True)
        self._layers[name] = [*layers[:number], mark, *layers[number + 1 :]]
        self._latest[name] = layer_name(name, number)

    def _leave(self, name: str, see: See, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> None:
        see(self.latest(name), module, kwargs, output)


def _continues(carry: Carry | None, earlier: Carry | None) -> bool:
    return carry is not None and earlier is not None and carry.state is not None and carry.state is earlier.state
