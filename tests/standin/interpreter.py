"""Triton's kernels on the stand-in: checked, counted, and run in Triton's interpreter."""

import os
from typing import Any

import triton
from triton.runtime.interpreter import InterpretedFunction

from tests.standin.card import Card
from tests.standin.kernels import map_tensors, tensors_in
from tests.standin.library import current_device, on_host
from tests.triton_interpreter import quicken_interpreter


def interpret_triton(card: Card) -> None:
    quicken_interpreter()
    original = InterpretedFunction.run

    def run(self: InterpretedFunction, *args: Any, **kwargs: Any) -> None:
        name, tensors = self.fn.__name__, tensors_in(args)
        for tensor in tensors:
            if not tensor.is_cuda or tensor.device.index != current_device():
                raise ValueError(f"{name} on cuda:{current_device()} got a pointer to {tensor.device}")
        card.launch(f"triton {name}")
        if not card.skips_triton:
            hosts = map_tensors(lambda tensor: on_host(tensor.detach()), args)
            card.run(lambda: original(self, *hosts, **kwargs), tensors)

    InterpretedFunction.run = run
    triton.knobs.runtime.interpret = True
    os.environ.pop("TRITON_INTERPRET", None)  # With it set, snn would give Triton the CPU's tensors too.

    from snn.ops.triton import launch

    launch.TUNING = launch.Tuning(tile=1 << 15)  # The interpreter pays for each program.
