# mypy: allow-untyped-defs
"""Vectors of float32 for Numba, which by itself cannot keep a block of sums in registers.

Arrays are flat, and an offset counts elements. A uint16 array holds bfloat16. Nothing checks bounds.
"""

import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_F32, _I16, _I32 = ir.FloatType(), ir.IntType(16), ir.IntType(32)


class Vector(types.Type):
    def __init__(self, lanes):
        super().__init__(f"Vector({lanes})")
        self.lanes = lanes


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, kind):
        super().__init__(manager, kind, ir.VectorType(_F32, kind.lanes))


def _pointer(context, builder, kind, array, offset, element, lanes):
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), ir.VectorType(element, lanes).as_pointer())


def _spread(context, builder, value, kind, lanes):
    if isinstance(kind, Vector):
        return value
    empty = ir.Constant(ir.VectorType(_F32, lanes), None)
    first = builder.insert_element(empty, context.cast(builder, value, kind, types.float32), _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, lanes), None))


def _words(lanes, value):
    return ir.Constant(ir.VectorType(_I32, lanes), [value] * lanes)


@intrinsic(prefer_literal=True)
def zeros(_, lanes):
    kind = Vector(lanes.literal_value)
    return kind(lanes), lambda context, *_: ir.Constant(context.get_value_type(kind), None)


@intrinsic(prefer_literal=True)
def read(_, array, offset, lanes):
    count = lanes.literal_value

    def emit(context, builder, _, args):
        if array.dtype == types.float32:
            return builder.load(_pointer(context, builder, array, *args[:2], _F32, count), align=4)
        halves = builder.load(_pointer(context, builder, array, *args[:2], _I16, count), align=2)
        bits = builder.shl(builder.zext(halves, ir.VectorType(_I32, count)), _words(count, 16))
        return builder.bitcast(bits, ir.VectorType(_F32, count))

    return Vector(count)(array, types.intp, lanes), emit


@intrinsic
def item(_, array, offset):
    """``array[offset]`` of float32, without the test for a negative index."""

    def emit(context, builder, _, args):
        return builder.load(builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]]))

    return types.float32(array, types.intp), emit


@intrinsic
def prefetch(_, array, offset):
    """Ask for a line to be brought into the second-level cache. Any offset is safe."""

    def emit(context, builder, _, args):
        address = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        address = builder.bitcast(address, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(2), _I32(1)])
        return context.get_dummy_value()

    return types.none(array, types.intp), emit


@intrinsic
def write(_, array, offset, vector):
    count = vector.lanes

    def emit(context, builder, _, args):
        value, element = args[2], _F32
        if array.dtype == types.uint16:  # to the nearest even
            bits, sixteen = builder.bitcast(value, ir.VectorType(_I32, count)), _words(count, 16)
            odd = builder.and_(builder.lshr(bits, sixteen), _words(count, 1))
            rounded = builder.lshr(builder.add(builder.add(bits, _words(count, 0x7FFF)), odd), sixteen)
            rounded = builder.select(builder.fcmp_unordered("uno", value, value), _words(count, 0x7FC0), rounded)
            value, element = builder.trunc(rounded, ir.VectorType(_I16, count)), _I16
        builder.store(value, _pointer(context, builder, array, *args[:2], element, count), align=2)
        return context.get_dummy_value()

    return types.none(array, types.intp, vector), emit


@intrinsic
def fma(_, factor, vector, addend):
    """``factor * vector + addend`` for a number ``factor``, with one rounding."""

    def emit(context, builder, _, args):
        kind = args[1].type
        name = f"llvm.fma.v{vector.lanes}f32"
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 3), name)
        return builder.call(function, [_spread(context, builder, args[0], factor, vector.lanes), *args[1:]])

    return vector(factor, vector, addend), emit


def _define(operation, instruction):
    @intrinsic
    def apply(_, left, right):
        def emit(context, builder, _, args):
            return getattr(builder, instruction)(_spread(context, builder, args[0], left, right.lanes), args[1])

        return right(left, right), emit

    @overload(operation, jit_options={"forceinline": True})
    def _(left, right):
        return (lambda left, right: apply(left, right)) if isinstance(right, Vector) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
