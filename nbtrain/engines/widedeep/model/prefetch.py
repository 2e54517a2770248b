"""Ask the processor for a row before it is needed. A large table's loops otherwise spend their time waiting."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

AHEAD = 16
"""How many rows before its turn each one is asked for."""


@intrinsic
def prefetch(typing_context: Any, array: Any, row: Any) -> Any:
    """Only a hint, so a row that does not exist does no harm. In Python, each call would count references."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = context.make_array(array)(context, builder, arguments[0])
        stride = builder.extract_value(fields.strides, 0)
        start = builder.mul(arguments[1], stride)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        for_reading, into_every_cache, as_data = map(cgutils.int32_t, (0, 3, 1))
        last_byte = builder.add(start, builder.sub(stride, stride.type(1)))
        for offset in [start, last_byte][: array.ndim]:  # A table's row may lie across two cache lines.
            address = cgutils.pointer_add(builder, fields.data, offset, cgutils.voidptr_t)
            builder.call(function, [address, for_reading, into_every_cache, as_data])
        return context.get_dummy_value()

    return types.void(array, types.intp), generate
