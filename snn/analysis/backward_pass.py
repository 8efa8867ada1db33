"""One forward and backward pass on a copy of a module, which leaves no trace, with its custom Functions watched."""

import copy
import inspect
import pickle
import random
import re
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from numbers import Real
from types import CellType, FrameType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, Function
from torch.overrides import TorchFunctionMode

from snn.errors import InputError
from snn.layers.introspection import written_in
from snn.private import eagerly, members, tree_map_only
from snn.seeds import derive_seed, fork_rng, seeded_generator

_LEARNABLE = re.compile(
    r"(?<![a-z])(v?th|thr|thresh|threshold|theta|slope|leak|decay|alpha|beta|gamma|tau|gain|clip|temperature)s?(?![a-z])"
)
_BOUND = re.compile(r"(?<![a-z])(min|max|init|initial)(?![a-z])")
_COMPUTED = "computed from another tensor, as by .to() or * 2; do that inside nn.Parameter(...), or in forward"
# The methods of a node by which the autograd engine enters Python.
_ENTRIES = tuple(name for name in ("apply", "apply_boxed") if hasattr(BackwardCFunction, name))
_CHECKPOINT_STUB = "_NoopSaveInputs"  # PyTorch 2.9 holds a checkpoint's inputs in a node that never runs.


@dataclass(frozen=True)
class CustomBackward:
    """An autograd Function or a ``torch.library`` operator, with how often each half ran."""

    name: str
    forward_calls: int
    backward_calls: int
    threads: tuple[str, ...]
    """Where the backward ran."""
    needed: bool
    """Whether any of its inputs needed a gradient."""

    def __str__(self) -> str:
        outcome = f"on {', '.join(self.threads)}"
        if not self.backward_calls:
            outcome = f"(never ran: {'the result is detached or unused' if self.needed else 'no input needs it'})"
        return f"{self.name}: {self.forward_calls} forward, {self.backward_calls} backward {outcome}"


class Pass:
    """Making one runs it."""

    def __init__(self, module: nn.Module, arguments: Any, device: torch.device, seed: int) -> None:
        with _isolated(device, derive_seed(seed, "module")):
            module, arguments = _copy_to(device, module, arguments)
            sources: dict[str, Tensor] = {name: p for name, p in module.named_parameters() if p.requires_grad}
            for name, value in (*walk(arguments[0], "inputs"), *walk(arguments[1], "kwargs")):
                if _is_floating(value):
                    sources[name] = value.requires_grad_()
            args, kwargs = tree_map_only(Tensor, Tensor.clone, arguments)  # a leaf cannot be changed in place

            before, state, watcher = _unregistered_tensors(module), _random_state(device), FunctionWatcher()
            with watcher.watching():
                result = module(*args, **kwargs)
            self.drew, after = _random_state(device) != state, _unregistered_tensors(module)
            # What forward writes anew is state or a cache, and nothing to learn.
            self.replaced = {path for path, tensor in before.items() if after.get(path) is not tensor}

            outputs = [value for _, value in walk(result) if isinstance(value, Tensor) and value.requires_grad]
            # A cotangent of ones gives zero through batch norm or softmax, and so would one drawn like the input.
            generator = seeded_generator(seed, "cotangent")
            cotangents = [torch.randn(y.shape, generator=generator, device="cpu").to(y) for y in outputs]
            found = watcher.backward(outputs, cotangents)
        self.backwards, self.direct, self.differentiable = watcher.counts(), watcher.direct, bool(outputs)
        # What a reentrant checkpoint uses inside is no leaf of the outer graph.
        grads = {name: found.get(source, source.grad) for name, source in sources.items()}
        self.gradients = {name: None if g is None else g.detach().to_dense().cpu() for name, g in grads.items()}


def _random_state(device: torch.device) -> tuple[object, ...]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [state.tolist() for state in states], random.getstate(), pickle.dumps(np.random.get_state())


@contextmanager
def _isolated(device: torch.device, seed: int) -> Iterator[None]:
    """Seeded, eager, with gradients on and TF32 off; all put back afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(fork_rng(device))
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed every device
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        if device.type == "cuda":
            stack.enter_context(_without_tf32())
        with eagerly(), torch.inference_mode(False), torch.enable_grad():  # A compiled graph hides its Functions.
            yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    backends: Any = torch.backends
    with ExitStack() as stack:
        for flags in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            if flags.fp32_precision == "tf32":
                stack.callback(setattr, flags, "fp32_precision", "tf32")
                flags.fp32_precision = "ieee"
        yield


def walk(value: object, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """``value`` and all that it holds, through modules, containers and dataclasses, each with its path."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    yield path, value
    attributes, items = {}, {}
    if isinstance(value, nn.Module):
        attributes = members(value) | vars(value)
    elif isinstance(value, Mapping | list | tuple | set):
        items = dict(value if isinstance(value, Mapping) else enumerate(value))
    elif isinstance(value, SimpleNamespace):
        attributes = vars(value)
    elif is_dataclass(value) and not isinstance(value, type):
        attributes = {field.name: getattr(value, field.name, None) for field in fields(value)}
    for name, child in attributes.items():
        yield from walk(child, f"{path}.{name}".removeprefix("."), seen)
    for key, child in items.items():
        yield from walk(child, f"{path}[{key!r}]", seen)


def _is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _unregistered_tensors(module: nn.Module) -> dict[str, Tensor]:
    known = {id(tensor) for tensor in (*module.parameters(), *module.state_dict(keep_vars=True).values())}
    known |= {id(buffer) for buffer in module.buffers() if not buffer.requires_grad}  # left out on purpose
    return {path: value for path, value in walk(module) if _is_floating(value) and id(value) not in known}


def unregistered(module: nn.Module) -> dict[str, str]:
    """What the ``state_dict`` lacks, with the cure: floating tensors, and numbers named like something to learn."""
    found = {}
    for path, tensor in _unregistered_tensors(module).items():
        if isinstance(tensor, nn.Parameter):
            found[path] = "a parameter in a Python container; use nn.ParameterList, nn.ModuleList or their Dict forms"
        elif tensor.is_leaf:
            found[path] = "a plain tensor; make it an nn.Parameter, or a buffer if it is fixed"
        else:
            found[path] = _COMPUTED
    for path, part in walk(module):
        if not isinstance(part, nn.Module) or written_in(type(part), "torch.", "snn."):
            continue
        own = [cls for cls in reversed(type(part).__mro__) if not written_in(cls, "torch.", "snn.")]
        held = {name: value for holder in (*own, part) for name, value in vars(holder).items()}
        for name, value in held.items():
            named = _LEARNABLE.search(name.lower()) and not _BOUND.search(name.lower())
            if named and _is_numeric(value) and name not in getattr(part, "__constants__", ()):
                reason = f"{value!r} is plain Python; make it an nn.Parameter, or a buffer if fixed"
                found[f"{path}.{name}".removeprefix(".")] = reason
    return found


def _copy_to(device: torch.device, module: nn.Module, arguments: Any) -> tuple[nn.Module, Any]:
    """Deep copies with every tensor on ``device``, also those that ``Module.to`` would leave behind."""
    memo: dict[int, Any] = {}
    # deepcopy shares functions, so a lambda or hook that closes over a module would still reach the original.
    closures = [f for _, f in walk(module) if isinstance(f, FunctionType) and f.__closure__]
    cells: list[tuple[CellType, CellType]] = []
    for function in closures:
        originals = function.__closure__ or ()
        own = tuple(CellType() for _ in originals)
        twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, own)
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        memo[id(function)] = twin
        cells += zip(originals, own, strict=True)
    try:
        with _CutGraphs():
            module, arguments = copy.deepcopy((module, arguments), memo)
    except TypeError as error:
        raise InputError(f"module or its inputs cannot be copied ({error}): the check runs on a deep copy.") from error
    for original, cell in cells:
        if original != CellType():  # not empty
            cell.cell_contents = memo.get(id(original.cell_contents), original.cell_contents)
    module.to(device)
    for _, value in walk((module, arguments)):
        if isinstance(value, Tensor):
            value.grad = None
            if value.device != device:
                value.data = value.data.to(device)
    return module, arguments


class _CutGraphs(TorchFunctionMode):
    """Lets deepcopy take tensors that are not leaves, which it otherwise refuses."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone().requires_grad_()
        return func(*args, **(kwargs or {}))


def _is_numeric(value: object) -> bool:
    value = list(value.values()) if isinstance(value, dict) else value
    values = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, Real) and not isinstance(item, bool) for item in values)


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
        """The gradients of the graph's leaves, whose ``grad`` stays as it was. Afterwards the hooks are off."""
        nodes: set[Any] = set()
        pending: list[Any] = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs]
        while pending:
            node = pending.pop()
            if node is not None and node not in nodes:
                nodes.add(node)
                self._hook(node)
                pending += [child for child, _ in node.next_functions]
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
            for node in self._nodes:
                for entry in _ENTRIES:
                    delattr(node, entry)

    def counts(self) -> tuple[CustomBackward, ...]:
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
        name = type(node).__name__.removesuffix("Backward")
        if isinstance(node, BackwardCFunction) and node not in self._nodes and name != _CHECKPOINT_STUB:
            self._nodes[node] = name = name.replace("GeneratedBackwardFor_", "operator ").removesuffix("_default")
            # Hooks from register_hook miss a Function that works in place on a view.
            for entry in _ENTRIES:
                setattr(node, entry, partial(self._run, name, getattr(node, entry)))

    def _run(self, name: str, apply: Callable[..., Any], *grads: Any) -> Any:
        thread = threading.current_thread().name
        self._threads[name].append(f"autograd thread {threading.get_native_id()}" if "Dummy" in thread else thread)
        with self.watching():  # a checkpoint makes new nodes during backward
            return apply(*grads)


def _forward_codes(base: type[Function]) -> dict[int, str]:
    """The name of each Function, by the identity of its forward's code."""
    codes: dict[int, str] = {}
    for cls in base.__subclasses__():
        codes |= _forward_codes(cls)
        code = getattr(inspect.unwrap(cls.forward), "__code__", None)
        if code is not None and "forward" in vars(cls):
            codes[id(code)] = cls.__name__
    return codes
