"""Watches custom autograd Functions while they run."""

import inspect
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function

from snn.analysis.backward_check.report import CustomBackward

# The methods of a node by which the autograd engine enters Python.
_ENTRIES = tuple(name for name in ("apply", "apply_boxed") if hasattr(BackwardCFunction, name))
_CHECKPOINT_STUB = "_NoopSaveInputs"  # PyTorch 2.9 holds a checkpoint's inputs in a node that never runs.


class FunctionWatcher:
    """Counts the forwards and backwards of custom Functions. It hooks graph nodes, and changes no class."""

    def __init__(self) -> None:
        self.direct: set[str] = set()  # Functions whose forward was called without apply
        self._forwards = _forward_codes(Function)
        self._nodes: dict[Any, str] = {}
        self._threads: defaultdict[str, list[str]] = defaultdict(list)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Find nodes as they are made, since a detached one cannot be reached from the output."""
        previous: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            if hasattr(previous, "enable"):  # cProfile cannot be put back with setprofile
                previous.enable()
            else:
                sys.setprofile(previous)

    def backward(self, outputs: list[Tensor], cotangents: list[Tensor]) -> dict[Tensor, Tensor | None]:
        """The gradients of the graph's leaves, whose ``grad`` stays as it was."""
        nodes = _graph(outputs)
        for node in nodes:
            self._hook(node)
        before = {node.variable: node.variable.grad for node in nodes if node.name().endswith("AccumulateGrad")}
        try:
            for leaf in before:
                leaf.grad = None
            # Reentrant checkpoints refuse autograd.grad. The graph may reach into one that the user still needs.
            torch.autograd.backward(outputs, cotangents, retain_graph=True)
            return {leaf: leaf.grad for leaf in before}
        finally:
            for leaf, grad in before.items():
                leaf.grad = grad

    def finish(self) -> tuple[CustomBackward, ...]:
        """Take the hooks off, and give the counts."""
        for node in self._nodes:
            for entry in _ENTRIES:
                delattr(node, entry)
        needed = {name for node, name in self._nodes.items() if any(node.needs_input_grad)}
        threads = self._threads
        return tuple(
            CustomBackward(name, count, len(threads[name]), tuple(dict.fromkeys(threads[name])), name in needed)
            for name, count in Counter(self._nodes.values()).items()
        )

    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        if event != "call":
            return
        code = frame.f_code
        name = self._forwards.get(id(code))
        if name and torch.is_grad_enabled():  # apply would have turned gradients off
            self.direct.add(name)
        elif name or code.co_name in ("forward", "setup_context"):
            self._hook(frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None)

    def _hook(self, node: Any) -> None:
        if isinstance(node, BackwardCFunction) and node not in self._nodes and _name(node) != _CHECKPOINT_STUB:
            self._nodes[node] = name = _name(node)
            # Hooks from register_hook miss a Function that works in place on a view.
            for entry in _ENTRIES:
                setattr(node, entry, partial(self._run, name, getattr(node, entry)))

    def _run(self, name: str, apply: Callable[..., Any], *grads: Any) -> Any:
        thread = threading.current_thread().name
        self._threads[name].append(f"autograd thread {threading.get_native_id()}" if "Dummy" in thread else thread)
        with self.watching():  # a checkpoint makes new nodes during backward
            return apply(*grads)


def _graph(outputs: Iterable[Tensor]) -> list[Any]:
    nodes: dict[Any, None] = {}
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes[node] = None
            pending += [child for child, _ in node.next_functions]
    return list(nodes)


def _forward_codes(base: type[Function]) -> dict[int, str]:
    """The name of each Function, by the identity of its forward's code."""
    codes: dict[int, str] = {}
    for cls in base.__subclasses__():
        codes |= _forward_codes(cls)
        code = getattr(inspect.unwrap(cls.forward), "__code__", None)
        if code is not None and "forward" in vars(cls):
            codes[id(code)] = cls.__name__
    return codes


def _name(node: Any) -> str:
    return node._forward_cls.__name__.replace("GeneratedBackwardFor_", "operator ").removesuffix("_default")
