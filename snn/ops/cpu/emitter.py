"""Writing a kernel in LLVM's intermediate form, and compiling it.

Numba would take seconds for each neuron, and would leave it to chance whether a loop is vectorised. Its own code
generator, given explicit vectors, takes a fraction of a second. Every number here is a vector, if only of one lane.
"""

import functools
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from llvmlite import binding, ir

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_ELEMENTS = {torch.float64: ir.DoubleType(), torch.float32: ir.FloatType(), torch.bfloat16: I16, torch.int32: I32}
_FLUSH_SUBNORMALS = 0x8040  # in x86's control register, for results and for operands

Vector: TypeAlias = ir.Value


@dataclass(frozen=True)
class Kernel:
    """A compiled ``void(part, parts, arguments)``. Each argument is an integer or an address, of 64 bits."""

    address: int
    arguments: tuple[str, ...]
    engine: Any
    """It owns the machine code."""


class Emitter:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.real = dtype, _ELEMENTS[dtype]
        self.lanes = vector_lanes(dtype)
        self._module = ir.Module()
        self._function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), [I64] * 3), "body")
        self._entry = ir.IRBuilder(self._function.append_basic_block())
        self.builder = ir.IRBuilder(self._function.append_basic_block())
        self.part, self.parts = (Index(self, argument) for argument in self._function.args[:2])
        self._arguments: list[str] = []

    def integer(self, name: str) -> "Index":
        """The argument of this name."""
        block = self._entry.inttoptr(self._function.args[2], I64.as_pointer())
        self._arguments.append(name)
        return Index(self, self._entry.load(self._entry.gep(block, [I64(len(self._arguments) - 1)])))

    def array(self, name: str, dtype: torch.dtype | None = None) -> "Array":
        """The argument of this name, by default in the working type."""
        kind = _ELEMENTS[dtype or self.dtype]
        return Array(self, self._entry.inttoptr(self.integer(name).value, kind.as_pointer()), kind)

    def index(self, value: "Index | int") -> "Index":
        return value if isinstance(value, Index) else Index(self, I64(value))

    def variable(self, initial: ir.Value) -> ir.Value:
        """A place for a value that a loop carries. LLVM keeps it in a register."""
        place = self._entry.alloca(initial.type)
        self.builder.store(initial, place)
        return place

    def constant(self, value: float, lanes: int, kind: ir.Type | None = None) -> Vector:
        return ir.Constant(ir.VectorType(kind or self.real, lanes), [value] * lanes)

    def spread(self, value: Vector, lanes: int) -> Vector:
        """One lane's value in all."""
        return self.builder.shuffle_vector(value, value, self.constant(0, lanes, I32))

    def call(self, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        return self.builder.call(self._module.globals.get(name) or ir.Function(self._module, kind, name), operands)

    def intrinsic(self, name: str, *operands: Vector) -> Vector:
        kind = operands[0].type
        return self.call(f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *operands)

    @contextmanager
    def loop(self, start: "Index | int", stop: "Index | int", step: int = 1) -> Iterator["Index"]:
        builder, counter = self.builder, self.variable(self.index(start).value)
        test, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = Index(self, builder.load(counter))
        builder.cbranch(index < stop, body, end)
        builder.position_at_end(body)
        yield index
        builder.store((index + step).value, counter)
        builder.branch(test)
        builder.position_at_end(end)

    def spans(self, count: "Index", sizes: Sequence[int] = ()) -> Iterator[tuple["Index", int]]:
        """Loops that cover ``count`` with ever smaller ``sizes``. The caller's body is emitted once for each."""
        start = self.index(0)
        for size in sizes or (self.lanes, 1):
            stop = start + (count - start) // size * size
            with self.loop(start, stop, size) as index:
                yield index, size
            start = stop

    def compile(self) -> Kernel:
        self.builder.ret_void()
        self._entry.branch(self._function.blocks[1])
        self._wrap()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            cpu=binding.get_host_cpu_name(), features=_features(), opt=2, jit=True
        )
        module = binding.parse_assembly(str(self._module))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        tuning = binding.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        passes = binding.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return Kernel(engine.get_function_address("kernel"), tuple(self._arguments), engine)

    def _wrap(self) -> None:
        """States and gradients decay into subnormal numbers over long sequences, and x86 is slow with those."""
        self._function.attributes.add("noinline")
        kernel = ir.Function(self._module, self._function.ftype, "kernel")
        builder = self.builder = ir.IRBuilder(kernel.append_basic_block())
        if platform.machine().lower() in ("x86_64", "amd64"):
            before, during = builder.alloca(I32), builder.alloca(I32)
            self.call("llvm.x86.sse.stmxcsr", ir.VoidType(), before)
            builder.store(builder.or_(builder.load(before), I32(_FLUSH_SUBNORMALS)), during)
            self.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), during)
            builder.call(self._function, kernel.args)
            self.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), before)
        else:
            builder.call(self._function, kernel.args)
        builder.ret_void()


def _arithmetic(instruction: str) -> Callable[["Index", "Index | int"], "Index"]:
    def apply(index: "Index", other: "Index | int") -> "Index":
        return Index(index.code, getattr(index.code.builder, instruction)(index.value, index.code.index(other).value))

    return apply


@dataclass(frozen=True)
class Index:
    """An integer in the kernel. Division is for those that are not negative."""

    code: Emitter
    value: ir.Value

    __add__, __sub__, __mul__, __floordiv__, __mod__ = map(_arithmetic, ("add", "sub", "mul", "udiv", "urem"))

    def __lt__(self, other: "Index | int") -> ir.Value:
        return self.code.builder.icmp_signed("<", self.value, self.code.index(other).value)

    def __gt__(self, other: "Index | int") -> ir.Value:
        return self.code.index(other) < self

    def where(self, condition: ir.Value, other: "Index | int") -> "Index":
        return Index(self.code, self.code.builder.select(condition, self.value, self.code.index(other).value))

    def at_most(self, other: "Index | int") -> "Index":
        return self.where(self < other, other)

    def in_blocks_of(self, size: "Index | int") -> "Index":
        return (self + size - 1) // size


@dataclass(frozen=True)
class Array:
    """An address. One of 16-bit integers holds bfloat16, and is read and written as float32."""

    code: Emitter
    pointer: ir.Value
    kind: ir.Type

    def __add__(self, offset: Index | int) -> "Array":
        return Array(self.code, self.code.builder.gep(self.pointer, [self.code.index(offset).value]), self.kind)

    def load(self, lanes: int) -> Vector:
        code, builder = self.code, self.code.builder
        value = builder.load(self._of_vectors(lanes), align=1)
        if self.kind != I16:
            return value
        bits = builder.shl(builder.zext(value, ir.VectorType(I32, lanes)), code.constant(16, lanes, I32))
        return builder.bitcast(bits, ir.VectorType(code.real, lanes))

    def store(self, value: Vector) -> None:
        value = self._to_bfloat16(value) if self.kind == I16 else value
        self.code.builder.store(value, self._of_vectors(value.type.count), align=1)

    def add(self, value: Vector) -> None:
        self.store(self.code.builder.fadd(self.load(value.type.count), value))

    def prefetch(self) -> None:
        address = self.code.builder.bitcast(self.pointer, I32.as_pointer())
        self.code.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    def _of_vectors(self, lanes: int) -> ir.Value:
        return self.code.builder.bitcast(self.pointer, ir.VectorType(self.kind, lanes).as_pointer())

    def _to_bfloat16(self, value: Vector) -> Vector:
        """To the nearest even."""
        builder, lanes = self.code.builder, value.type.count
        words = functools.partial(self.code.constant, lanes=lanes, kind=I32)
        bits = builder.bitcast(value, ir.VectorType(I32, lanes))
        odd = builder.and_(builder.lshr(bits, words(16)), words(1))
        rounded = builder.lshr(builder.add(builder.add(bits, words(0x7FFF)), odd), words(16))
        rounded = builder.select(builder.fcmp_unordered("uno", value, value), words(0x7FC0), rounded)
        return builder.trunc(rounded, ir.VectorType(I16, lanes))


def vector_lanes(dtype: torch.dtype) -> int:
    return (64 if "+avx512f" in _features() else 32) // dtype.itemsize


@functools.cache
def _features() -> str:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.get_host_cpu_features().flatten()
