"""Triton's interpreter, without the work that it repeats."""

from typing import Any


def patch_once_a_launch() -> None:
    """At each call of an inlined function it would patch the whole language again, which is most of its time."""
    from triton.runtime import interpreter

    patch, run, patched = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, launch
