"""``snn.Native``: an export in C, built with the system's compiler and called from Python."""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from snn.errors import InputError
from snn.files import reading
from snn.outputs import Record, checksum

# None of them changes a value.
_FLAGS: tuple[str, ...] = ("-std=c99", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno")
_FLAGS += ("-march=native",) * (platform.machine() == "x86_64")


class Native:
    """Run a network that ``snn.export`` wrote as C, one time step a call, for online use such as control.

    It is built with the C compiler in the environment variable ``CC``, or else ``cc``, and holds one stream's state.

    Args:
        path: The ``.c`` file. It and its header must be as ``snn.export`` wrote them into that folder.

    Example:
        ```python
        model = snn.models.rsnn(12, (), num_classes=3, hidden=[16]).eval()
        snn.export(model, "out/net.c", input="sequence")
        engine = snn.Native("out/net.c")
        scores = torch.stack([engine.step(frame) for frame in torch.randn(20, 12)])  # [20, 3]
        engine.reset()
        ```
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if (source := Path(path).expanduser()).suffix != ".c":
            raise InputError(f"{source} is no .c file: give one that snn export --format c wrote.")
        self._load(*(_as_written(file) for file in (source.with_suffix(".h"), source)))

    def _load(self, header: bytes, source: bytes) -> None:
        (self._name,) = re.findall(r"} (\w+)_state;", text := header.decode())
        shapes = re.findall(r"PUT_SHAPE {(.*)}", text)
        self._shape, outputs = (tuple(map(int, shape.split(","))) for shape in shapes)
        # One unit, so that no other file than those that were checked is read.
        size = f"const int64_t size_of_the_stream = sizeof({self._name}_state);\n".encode()
        self._library = _built(header + re.sub(rb'#include ".*', b"", source, count=1) + size)
        self._state = np.zeros(ctypes.c_int64.in_dll(self._library, "size_of_the_stream").value, np.uint8)
        self._address, self._step = self._state.ctypes.data, self._function("step", 3)
        like = torch.empty(outputs, dtype=torch.float32, device="cpu")
        self._outputs = {(1,) * n + self._shape: like[(None,) * n] for n in range(3)}
        self.reset()

    def step(self, x: Tensor) -> Tensor:
        """Return the model's output for the next time step, such as the scores whose mean over time is the logits.

        Args:
            x: One step of one sample, preprocessed as for the model. Axes of size 1 for the step or batch are kept.
        """
        if not isinstance(x, Tensor) or x.dtype is not torch.float32 or not x.is_cpu or not x.is_contiguous():
            if not isinstance(x, Tensor) or not x.is_floating_point():
                kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
                raise InputError(f"step takes a tensor of floats, but got {kind}: convert it.")
            x = x.to("cpu", torch.float32).contiguous()
        if (like := self._outputs.get(x.shape)) is None:
            raise InputError(f"step takes one sample's step, {list(self._shape)}, but got {list(x.shape)}.")
        y = torch.empty_like(like)
        if status := self._step(self._address, x.data_ptr(), y.data_ptr()):
            ended = "The model has no values for a further step: call reset() before each sample."
            raise InputError(ended if status == 1 else "An integer network cannot take NaN: replace it in the input.")
        return y

    def reset(self) -> None:
        """Go back to the state before the first step."""
        self._function("reset", 1)(self._address)

    def _function(self, name: str, pointers: int) -> "ctypes._NamedFuncPointer":
        function = getattr(self._library, f"{self._name}_{name}")
        function.argtypes = [ctypes.c_void_p] * pointers
        return function


def _as_written(path: Path) -> bytes:
    with reading(path):
        contents, path = path.read_bytes(), path.resolve()
    if not Record(path.parent, "c").has(path.name, checksum(contents)):
        raise InputError(f"{path} is edited, or not on record as what snn export wrote there. Export it again.")
    return contents


def _built(source: bytes) -> ctypes.CDLL:
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if shutil.which(command[0]) is None:
        raise InputError(f"The C compiler {command[0]} was not found. Install gcc or clang, or name yours in CC.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (file := Path(folder, "net.c")).write_bytes(source)
        command += [*_FLAGS, "-shared", "-fPIC", str(file), "-o", library := str(file.with_suffix(".so")), "-lm"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            reason = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip())
            raise RuntimeError(f"{command[0]} failed with the status {done.returncode}: {reason[:300]}")
        return ctypes.CDLL(library)
