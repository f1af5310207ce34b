"""Raw memory in Numba: pointers, scratch space on the stack, and strided copies."""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fusedlab.ops.cpu.simd import I64


@intrinsic
def pointer(typing_context: Any, address: Any, kind: Any) -> Any:
    """An address as a pointer to a NumPy scalar or record type."""
    result = types.CPointer(kind.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, kind), generate


@intrinsic(prefer_literal=True)
def stack_words(typing_context: Any, count: Any) -> Any:
    """The address of `count` 64-bit words on the calling function's stack."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(I64, cgutils.intp_t(count.literal_value))
        space.align = 64
        return builder.ptrtoint(space, I64)

    return types.int64(count), generate


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def copy_items(to: Any, to_stride: int, origin: Any, origin_stride: int, count: int) -> None:
    # The first two cases are apart so that LLVM vectorises them.
    if to_stride == 1 and origin_stride == 1:
        for i in range(count):
            to[i] = origin[i]
    elif to_stride == 1 and origin_stride == 0:
        item = origin[0]
        for i in range(count):
            to[i] = item
    else:
        for i in range(count):
            to[i * to_stride] = origin[i * origin_stride]


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def copy(to: int, to_stride: int, origin: int, origin_stride: int, count: int, size: int) -> None:
    """Copy `count` items of `size` bytes. Strides count items."""
    if size == 2:
        copy_items(
            pointer(to, np.int16), to_stride, pointer(origin, np.int16), origin_stride, count
        )
    elif size == 4:
        copy_items(
            pointer(to, np.int32), to_stride, pointer(origin, np.int32), origin_stride, count
        )
    else:
        copy_items(
            pointer(to, np.int64), to_stride, pointer(origin, np.int64), origin_stride, count
        )
