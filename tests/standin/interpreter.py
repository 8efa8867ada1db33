"""Triton's kernels on the stand-in: checked, counted, and run in Triton's interpreter."""

import functools
import os
from typing import Any

import triton
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction

from tests.standin.card import Card
from tests.standin.driver import mock_driver
from tests.standin.kernels import map_tensors, tensors_in
from tests.standin.library import current_device, on_host
from tests.triton_interpreter import quicken_interpreter


def interpret_triton(card: Card, compiles: bool) -> None:
    """With ``compiles``, each launch goes through Triton's compiler and launcher first, in the tiles of a real card."""
    quicken_interpreter(compiles)
    original = InterpretedFunction.run

    def run(self: InterpretedFunction, *args: Any, **kwargs: Any) -> None:
        name, tensors = self.fn.__name__, tensors_in((*args, *kwargs.values()))
        for tensor in tensors:
            if not tensor.is_cuda or tensor.device.index != current_device():
                raise ValueError(f"{name} on cuda:{current_device()} got a pointer to {tensor.device}")
        card.launch(f"triton {name}")
        if not card.skips_triton:
            hosts, named = map_tensors(lambda tensor: on_host(tensor.detach()), (args, tuple(kwargs.values())))
            card.run(lambda: original(self, *hosts, **dict(zip(kwargs, named, strict=True))), tensors)

    InterpretedFunction.run = run
    triton.knobs.runtime.interpret = not compiles
    os.environ.pop("TRITON_INTERPRET", None)  # With it set, snn would give Triton the CPU's tensors too.
    if compiles:
        interpreted, patches = functools.cache(InterpretedFunction), interpreter._LangPatchScope()
        interpreter._LangPatchScope = lambda: patches  # It would undo only a launch's own, and break the compiler.
        triton.JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)
        mock_driver(lambda function, grid, args: interpreted(function)[grid](*args))
    else:
        from snn.ops.triton import launch

        launch.TUNING = launch.Tuning(tile=1 << 15, backward_warps=4)  # The interpreter pays for each program.
