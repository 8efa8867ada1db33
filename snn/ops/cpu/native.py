"""From LLVM's intermediate form to machine code, which is kept on disk, and running that on PyTorch's threads.

An entry of the cache is named by a hash of all that the compiler is given, so none ever goes stale. It holds a
checksum and an object file. Whatever goes wrong with the cache only means that a kernel is compiled again.
"""

import ctypes
import functools
import hashlib
import logging
import os
import stat
import tempfile
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import torch
from llvmlite import binding
from torch import Tensor

from snn.files import cache_root

_log = logging.getLogger(__name__)

_LEVELS = (1, 2)  # of the optimiser and of the code generator
_FEW_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate")
_LINE = 64  # bytes in a line of the cache
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

Arguments = dict[str, Tensor | int]


class Kernel:
    """The function ``kernel(block)`` of ``source``, which any number of threads may call at once.

    The block holds integers of 64 bits: the next part that no thread has taken, the number of parts, and then the
    ``arguments``, of which a tensor is its address. ``quick`` halves the time to compile, and slows short loops.
    """

    def __init__(self, source: str, arguments: tuple[str, ...], quick: bool) -> None:
        passes = _FEW_PASSES if quick else ()
        compiler = (llvmlite.__version__, binding.llvm_version_info, _LEVELS, passes)
        key = hashlib.sha256(repr((source, processor(), compiler)).encode()).hexdigest()[:40]
        if (code := _read(key)) is None:
            _write(key, code := _compile(source, passes))
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())  # It owns the code.
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._entry, self._arguments = _ENTRY(self._engine.get_function_address("kernel")), arguments

    def __call__(self, parts: int, arguments: Arguments) -> None:
        """Results depend on the number of ``parts``, and never on which thread takes which."""
        given = [arguments[name] for name in self._arguments]
        values = [value.data_ptr() if isinstance(value, Tensor) else value for value in given]
        block = array("q", [0, parts, *values])
        self.run(block.buffer_info()[0], parts)

    def run(self, block: int, parts: int) -> None:
        if parts == 1:  # So it is in a forked data worker, which has one thread and would hang in OpenMP.
            self._entry(block)
        elif (parallel := _openmp()) is not None:
            # A smaller team would end the other threads.
            parallel(self._entry, ctypes.c_void_p(block), torch.get_num_threads(), 0)
        else:
            with ThreadPoolExecutor(parts - 1) as threads:
                for _ in range(parts - 1):
                    threads.submit(self._entry, block)
                self._entry(block)


class Prepared:
    """A launch to be repeated with other tensors under these ``names``. Any number of threads may."""

    def __init__(self, kernel: Kernel, parts: int, arguments: Arguments, names: Sequence[str]) -> None:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self._scratch = ctypes.c_char * (tensors["scratch"].nbytes + _LINE)
        self._kept = kernel, [tensor for name, tensor in tensors.items() if name not in (*names, "scratch")]
        given = (v.data_ptr() if isinstance(v, Tensor) else v for v in map(arguments.__getitem__, kernel._arguments))
        self._run, self._block = kernel.run, array("q", [0, parts, *given, 0])  # The last takes what is never read.
        slots = {name: 2 + number for number, name in enumerate(kernel._arguments)}
        self._scratch_slot, *self._slots = (slots.get(name, -1) for name in ("scratch", *names))

    def __call__(self, *tensors: Tensor | None) -> None:
        block = self._block[:]
        if block[1] == 1:
            scratch: Any = self._scratch()
            start = ctypes.addressof(scratch)
        else:  # ctypes would fill every worker's scratch with zeros, on one thread.
            start = (scratch := torch.empty(ctypes.sizeof(self._scratch), dtype=torch.uint8, device="cpu")).data_ptr()
        block[self._scratch_slot] = start + _LINE & -_LINE
        for slot, tensor in zip(self._slots, tensors, strict=True):
            block[slot] = 0 if tensor is None else tensor.data_ptr()
        self._run(block.buffer_info()[0], block[1])


def count_parts(work: int, least: int) -> int:
    """The number of workers for ``work``, if each is to have ``least`` of it."""
    return max(1, min(torch.get_num_threads(), work // least))


@functools.cache
def _openmp() -> "ctypes._NamedFuncPointer | None":
    """The way into the runtime that PyTorch loaded. Threads of our own would compete with its spinning ones."""
    return getattr(ctypes.CDLL(None), "GOMP_parallel", None) if os.name == "posix" else None


@functools.cache
def processor() -> tuple[str, str, str]:
    """Its triple, its name and its features."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def _machine() -> binding.TargetMachine:
    triple, name, features = processor()
    return binding.Target.from_triple(triple).create_target_machine(name, features, opt=_LEVELS[1], jit=True)


def _compile(source: str, passes: tuple[str, ...]) -> bytes:
    """Without ``passes``, by LLVM's own pipeline."""
    machine, module = _machine(), binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    tuning = binding.create_pipeline_tuning_options(speed_level=_LEVELS[0])
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = binding.create_pass_builder(machine, tuning)
    manager = binding.create_new_module_pass_manager() if passes else builder.getModulePassManager()
    for name in passes:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, builder)
    return machine.emit_object(module)


def _path(key: str) -> Path:
    return Path(os.environ.get("SNN_KERNEL_CACHE") or cache_root() / "kernels") / f"{key}.kernel"


def _checksum(key: str, code: bytes) -> bytes:
    """With the key, so that an entry under another's name fails it too."""
    return hashlib.sha256(key.encode() + code).digest()


def _read(key: str) -> bytes | None:
    """It is about to be run, so it counts only if it is whole, and if no other user could have written it."""
    with suppress(OSError, RuntimeError), _path(key).open("rb") as file:  # A user may have no home.
        status = os.fstat(file.fileno())
        shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if os.name != "posix" or (status.st_uid in (os.geteuid(), 0) and not shared):
            checksum, code = file.read(hashlib.sha256().digest_size), file.read()
            return code if checksum == _checksum(key, code) else None
    return None


def _write(key: str, code: bytes) -> None:
    """Not by ``atomic_write``: the mode must not follow the umask, and the checksum spares a wait for the disk."""
    try:
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", dir=path.parent) as private:
            partial = Path(private, path.name)
            partial.write_bytes(_checksum(key, code) + code)
            partial.chmod(0o644)
            partial.replace(path)
    except (OSError, RuntimeError) as error:
        _log.debug("A kernel is not kept on disk (%s). SNN_KERNEL_CACHE names another folder.", error)
