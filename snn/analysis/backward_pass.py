"""One forward and backward pass on a copy of a module, which leaves no trace, with its custom Functions watched."""

import copy
import dataclasses
import inspect
import pickle
import random
import re
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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
from snn.seeds import derive_seed, seeded_generator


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


@dataclass(frozen=True)
class Pass:
    gradients: dict[str, Tensor | None]  # of parameters and floating inputs, on the CPU
    backwards: tuple[CustomBackward, ...]
    direct: set[str]
    replaced: set[str]  # unregistered tensors that forward writes anew: state or caches, nothing to learn
    random: bool
    differentiable: bool


def run_pass(module: nn.Module, arguments: Any, device: torch.device, seed: int) -> Pass:
    with _isolated(device, derive_seed(seed, "module")):
        module, arguments = copy_to(device, module, arguments)
        sources: dict[str, Tensor] = {name: p for name, p in module.named_parameters() if p.requires_grad}
        for name, value in (*walk(arguments[0], "inputs"), *walk(arguments[1], "kwargs")):
            if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
                sources[name] = value.requires_grad_()
        args, kwargs = tree_map_only(Tensor, Tensor.clone, arguments)  # a leaf cannot be changed in place

        before, state, trace = unregistered_tensors(module), _random_state(device), FunctionWatcher()
        with trace.watching():
            result = module(*args, **kwargs)
        drew, after = _random_state(device) != state, unregistered_tensors(module)

        outputs = [value for _, value in walk(result) if isinstance(value, Tensor) and value.requires_grad]
        # A cotangent of ones gives zero through batch norm or softmax, and so would one drawn like the input.
        generator = seeded_generator(seed, "cotangent")
        cotangents = [torch.randn(y.shape, generator=generator, device="cpu").to(y) for y in outputs]
        try:
            found = trace.backward(outputs, cotangents)
        finally:
            backwards = trace.finish()
    # What a reentrant checkpoint uses inside is no leaf of the outer graph.
    grads = {name: found.get(source, source.grad) for name, source in sources.items()}
    return Pass(
        gradients={name: None if grad is None else grad.detach().to_dense().cpu() for name, grad in grads.items()},
        backwards=backwards,
        direct=trace.direct,
        replaced={path for path, tensor in before.items() if after.get(path) is not tensor},
        random=drew,
        differentiable=bool(outputs),
    )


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
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed every device
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        if device.type == "cuda":
            stack.enter_context(_without_tf32())
        stack.enter_context(eagerly())  # a compiled graph hides the Functions inside it
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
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


_LEARNABLE = re.compile(
    r"(?<![a-z])(v?th|thr|thresh|threshold|theta|slope|leak|decay|alpha|beta|gamma|tau|gain|clip|temperature)s?(?![a-z])"
)
_BOUND = re.compile(r"(?<![a-z])(min|max|init|initial)(?![a-z])")


def walk(value: object, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """``value`` and all that it holds, through modules, containers and dataclasses, each with its path."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    yield path, value
    if isinstance(value, nn.Module):
        children = [(_join(path, name), child) for name, child in (members(value) | vars(value)).items()]
    elif isinstance(value, Mapping):
        children = [(f"{path}[{key!r}]", child) for key, child in value.items()]
    elif isinstance(value, list | tuple | set):
        children = [(f"{path}[{index}]", child) for index, child in enumerate(value)]
    elif isinstance(value, SimpleNamespace):
        children = [(_join(path, name), child) for name, child in vars(value).items()]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [(_join(path, f.name), getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    else:
        return
    for child_path, child in children:
        yield from walk(child, child_path, seen)


def unregistered_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Floating tensors that the module holds but its ``state_dict`` does not."""
    known = {id(tensor) for tensor in (*module.parameters(), *module.state_dict(keep_vars=True).values())}
    known |= {id(buffer) for buffer in module.buffers() if not buffer.requires_grad}  # left out on purpose
    return {
        path: value
        for path, value in walk(module)
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()) and id(value) not in known
    }


def why_unregistered(tensor: Tensor) -> str:
    if isinstance(tensor, nn.Parameter):
        return "a parameter in a Python container; use nn.ParameterList, nn.ModuleList or their Dict forms"
    if not tensor.is_leaf:
        return "computed from another tensor, as by .to() or * 2; do that inside nn.Parameter(...), or in forward"
    return "a plain tensor; make it an nn.Parameter, or a buffer if it is fixed"


def unregistered_numbers(module: nn.Module) -> dict[str, str]:
    """Python numbers on the user's own modules that are named like something to learn."""
    found = {}
    for path, part in walk(module):
        if not isinstance(part, nn.Module) or _from_library(type(part)):
            continue
        held = {k: v for cls in reversed(type(part).__mro__) if not _from_library(cls) for k, v in vars(cls).items()}
        for name, value in (held | vars(part)).items():
            if name in getattr(part, "__constants__", ()) or not _is_numeric(value):
                continue
            if _LEARNABLE.search(name.lower()) and not _BOUND.search(name.lower()):
                found[_join(path, name)] = f"{value!r} is plain Python; make it an nn.Parameter, or a buffer if fixed"
    return found


def copy_to(device: torch.device, module: nn.Module, arguments: Any) -> tuple[nn.Module, Any]:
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


def _from_library(cls: type) -> bool:
    return written_in(cls, "torch.", "snn.")


def _is_numeric(value: object) -> bool:
    value = list(value.values()) if isinstance(value, dict) else value
    values = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, Real) and not isinstance(item, bool) for item in values)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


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
    return (
        type(node)
        .__name__.removesuffix("Backward")
        .replace("GeneratedBackwardFor_", "operator ")
        .removesuffix("_default")
    )
