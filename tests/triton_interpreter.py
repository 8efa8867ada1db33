"""Triton's interpreter, without the work that it repeats or throws away."""

import dataclasses
from collections.abc import Callable
from typing import Any


def _remember(owner: Any, name: str, key: Callable[..., object]) -> None:
    function, results = getattr(owner, name), {}

    def remembered(*args: Any) -> Any:
        if (found := key(*args)) not in results:
            results[found] = function(*args)
        return results[found]

    setattr(owner, name, remembered)


def quicken_interpreter() -> None:
    from triton.language import block_type
    from triton.runtime import interpreter

    # It would repeat each integer operation in 64 bits, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It would make the types anew for each operation. They never change, and their names tell them apart.
    _remember(interpreter, "_get_np_dtype", lambda dtype: dtype.name)
    _remember(block_type, "with_element_ty", lambda block, element: (block.name, element.name))
    _remember(block_type, "to_ir", lambda block, builder: (block.name, builder))

    # It would patch the whole language again at each call of an inlined function.
    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch
