"""What one pass through a model asks of its layers, wherever they lie. Nothing of it is kept on a module.

No argument can go through a user's own ``forward``, so a request holds for the calls inside a ``with`` block, on that
thread alone, as ``torch.no_grad`` does. The pass's graph then takes it along, since ``torch.utils.checkpoint`` runs
the layers again in backward, when the block has ended and other passes may have run.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn.private import never_compiled, next_node_number, node_number, running_node, tree_leaves

Watcher = Callable[[Tensor], None]


class Pass(NamedTuple):
    valid_steps: Tensor | None = None
    """``[T, B]``, false at the padding. Only what learns as it runs needs to know: no step sees a later one."""
    watchers: tuple[tuple[int, Watcher], ...] = ()
    """Each gets the membrane potentials of the layer of that ``id``, ``[T, B, ...]``, before the reset."""
    run_neuron: Callable[..., Tensor] | None = None
    """A learning rule's own way to run a ``StepNeuron``, from the layer, ``x``, ``carry`` and ``plan``."""
    run_norm: Callable[..., Any] | None = None
    """The same in the place of a batch norm's ``coefficients``."""
    run_stem: Callable[..., Any] | None = None
    """The same for the first of a ``Network``'s ``layers``, from the model, those and the flow. It returns the rest."""
    leaves_state: bool = False
    """Whether the caller will not write to a stream's state before backward, which then needs no copy of it."""
    run_steps: Callable[..., Any] | None = None
    """An export's own ``reference.scan``, which may give the outputs as one tensor."""
    eprop: str = ""
    """Under e-prop, how the error goes back. Spikes are then detached in resets and in ``Recurrent``'s feedback."""


class _Thread(threading.local):
    def __init__(self) -> None:
        # On the instance: had the compiler read a default of the class, it would miss the first request.
        self.asked = Pass()
        self.node: object = None
        """The node whose backward was running when that was asked."""


_THREAD = _Thread()
_KEY = "snn.pass"


def this_pass() -> Pass:
    """In backward, it is the pass that is being computed again."""
    if torch.compiler.is_compiling() or (node := running_node()) is None or node is _THREAD.node:
        return _THREAD.asked
    return node.metadata.get(_KEY, _THREAD.asked)


def is_recomputing() -> bool:
    """Whether a layer that is called now has run before, and ``torch.utils.checkpoint`` repeats it in backward."""
    return not torch.compiler.is_compiling() and running_node() is not None


@contextmanager
def asking(**requests: Any) -> Iterator[Callable[[Any], Any]]:
    """Add these fields of ``Pass`` for the calls inside. Put their outputs through the function that it yields."""
    asked, outer = Pass(**(this_pass()._asdict() | requests)), (_THREAD.asked, _THREAD.node)
    compiling = torch.compiler.is_compiling()  # The compiler puts what is computed again into its own graph.
    _THREAD.asked, _THREAD.node = asked, None if compiling else running_node()
    try:
        yield (lambda outputs: outputs) if compiling else partial(_write_into_graph, asked, next_node_number())
    finally:
        _THREAD.asked, _THREAD.node = outer


def watching(watchers: dict[nn.Module, Watcher]) -> dict[str, Any]:
    """The request for these layers' membrane potentials, beside those that are already wanted."""
    return {"watchers": (*this_pass().watchers, *((id(layer), watcher) for layer, watcher in watchers.items()))}


def watchers_of(layer: nn.Module) -> list[Watcher]:
    return [watcher for key, watcher in this_pass().watchers if key == id(layer)]


@never_compiled
def _write_into_graph(asked: Pass, first: int, outputs: Any) -> Any:
    """Into the nodes behind ``outputs``, from number ``first`` on. What a block further inside has written stays."""
    waiting: list[Any] = [leaf.grad_fn for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen or not node.next_functions or node_number(node) < first:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if node.metadata.setdefault(_KEY, asked) is asked and hasattr(node, "run_function"):
            node.run_function = partial(_again, asked, node.run_function)
    return outputs


def _again(asked: Pass, function: Callable[..., Any], *args: Any) -> Any:
    """A reentrant checkpoint makes its graph only in backward, and that graph may hold checkpoints too."""
    with asking(**asked._asdict()) as lasting:
        return lasting(function(*args))
