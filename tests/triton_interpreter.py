"""Triton's interpreter, without the work that it repeats or throws away."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

_BINARY = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"
_REPLAYED = {f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r")} | {"__neg__", "__getitem__"}
_REPLAYED |= {"to", "cast", "load", "store", "where", "full", "arange", "broadcast_to", "reshape", "minimum"}
"""The language's functions that depend on nothing but their arguments, and return one tensor at most."""


def _remember(owner: Any, name: str, key: Callable[..., object]) -> None:
    function, results = getattr(owner, name), {}

    def remembered(*args: Any) -> Any:
        if (found := key(*args)) not in results:
            results[found] = function(*args)
        return results[found]

    setattr(owner, name, remembered)


class _Recorder:
    """Stands in for the builder, and notes each call that depends on ``values``. Any other gives a constant."""

    def __init__(self, builder: Any, values: list[Any]) -> None:
        self.builder, self.values, self.calls = builder, values, []

    def place(self, value: Any) -> int | None:
        return next((n for n, known in enumerate(self.values) if known is value and value is not None), None)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.builder, name)

        def recorded(*args: Any) -> Any:
            result, places = found(*args), list(map(self.place, args))
            if any(place is not None for place in places):
                operands = [(n, arg if n is None else None) for n, arg in zip(places, args, strict=True)]
                self.calls.append((found, operands))
                self.values.append(result)
            return result

        return recorded if callable(found) else found


@functools.cache
def _replaying(function: Callable[..., Any]) -> Callable[..., Any]:
    """Checking types takes far longer than computing. So it is done once for each, and NumPy's part is replayed."""
    from triton.language import tensor

    plans = {}

    def record(semantic: Any, key: Any, args: list[Any], names: Any) -> Any:
        # Copies tell two arguments apart that happen to be one tensor this time.
        args = [tensor(copy.copy(arg.handle), arg.type) if type(arg) is tensor else arg for arg in args]
        recorder = _Recorder(semantic.builder, [arg.handle for arg in args if type(arg) is tensor])
        semantic.builder, count = recorder, len(args) - len(names)
        try:
            result = function(*args[:count], **dict(zip(names, args[count:], strict=True)), _semantic=semantic)
        finally:
            semantic.builder = recorder.builder
        plans[key] = recorder.calls, result, recorder.place(result.handle)
        return result

    def replayed(*args: Any, _semantic: Any, **kwargs: Any) -> Any:
        if type(_semantic.builder) is _Recorder:
            return function(*args, **kwargs, _semantic=_semantic)
        given = [*args, *kwargs.values()]
        key = (*kwargs, *[(arg.type.name,) if type(arg) is tensor else repr(arg) for arg in given])
        if key not in plans:
            return record(_semantic, key, given, kwargs)
        (calls, first, place), values = plans[key], [arg.handle for arg in given if type(arg) is tensor]
        for call, operands in calls:
            values.append(call(*[constant if n is None else values[n] for n, constant in operands]))
        result = object.__new__(tensor)
        result.__dict__ = vars(first) | {"handle": first.handle if place is None else values[place]}
        return result

    return replayed


def quicken_interpreter(compiles: bool = False) -> None:
    """If the process also ``compiles`` kernels, each launch must leave the language as it was."""
    from triton.language import block_type
    from triton.runtime import interpreter

    # It would repeat each integer operation in 64 bits, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It would make the types anew for each operation. They never change, and their names tell them apart.
    _remember(interpreter, "_get_np_dtype", lambda dtype: dtype.name)
    _remember(block_type, "with_element_ty", lambda block, element: (block.name, element.name))

    patch_one = interpreter._patch_attr
    interpreter._patch_attr = lambda owner, name, function, *rest: patch_one(
        owner, name, _replaying(function) if name in _REPLAYED else function, *rest
    )

    # It would parse and compile the same functions again in each neuron's copy of the kernels.
    _remember(interpreter.FunctionRewriter, "rewrite_ast", lambda rewriter: rewriter.fn.__code__)
    first_of = interpreter.FunctionRewriter.rewrite_ast

    def rewrite(rewriter: Any) -> Any:
        first, names = first_of(rewriter), rewriter.fn.__globals__
        names["interpreter_semantic"] = interpreter.interpreter_semantic
        function = FunctionType(first.__code__, names, argdefs=first.__defaults__)
        function.__annotations__ = first.__annotations__
        return function

    interpreter.FunctionRewriter.rewrite_ast = rewrite

    # It would patch the whole language again at each launch, and at each call of an inlined function.
    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()
    kept = SimpleNamespace(restore=lambda: None)

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched:
            return kept
        patched.add(function.__module__)
        scope = patch(function)
        return scope if compiles else kept

    def launch(*args: Any, **kwargs: Any) -> Any:
        if compiles:
            patched.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch
