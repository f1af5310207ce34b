"""A table's column sums and row sums in one pass over memory, where PyTorch needs two."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from fusedlab.ops.cpu.threads import compile_kernel, share
from fusedlab.ops.cpu.walk import pointer

_ROWS_A_THREAD = 32


def loaded() -> Callable[[int, int, int], bytes]:
    """Compile both kernels now, so that no later call can fail, and return `_sums`."""
    _alone(), _together()
    return _sums


def _sums(address: int, height: int, width: int) -> bytes:
    """The column sums and then the row sums of the table of 64-bit words at the address."""
    found = (ctypes.c_int64 * (width + height))()
    arguments = (address, height, width, ctypes.addressof(found))
    share(height // _ROWS_A_THREAD, _alone, _together, arguments)
    return bytes(found)


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _add_up(table: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> None:
    height, width = table.shape
    gap = height // 8
    for top in range(gap):  # eight rows at once, so that more reads are on their way from memory
        a, b, c, d = table[top], table[top + gap], table[top + 2 * gap], table[top + 3 * gap]
        low = top + 4 * gap
        e, f, g, h = table[low], table[low + gap], table[low + 2 * gap], table[low + 3 * gap]
        sa = sb = sc = sd = se = sf = sg = sh = 0
        for at in range(width):
            sa, sb, sc, sd = sa + a[at], sb + b[at], sc + c[at], sd + d[at]
            se, sf, sg, sh = se + e[at], sf + f[at], sg + g[at], sh + h[at]
            columns[at] += a[at] + b[at] + c[at] + d[at] + e[at] + f[at] + g[at] + h[at]
        for stream, total in enumerate((sa, sb, sc, sd, se, sf, sg, sh)):
            rows[top + stream * gap] = total
    for row in range(8 * gap, height):
        for at in range(width):
            rows[row] += table[row, at]
            columns[at] += table[row, at]


def _sum_in_parts(arguments: tuple[int, int, int, int], parts: int) -> None:
    address, height, width, result = arguments
    table = numba.carray(pointer(address, np.int64), (height, width))
    found = numba.carray(pointer(result, np.int64), width + height)
    columns = np.empty((parts, width), np.int64)
    for part in numba.prange(parts):
        top, end = height * numba.int64(part) // parts, height * (numba.int64(part) + 1) // parts
        for at in range(width):
            columns[part, at] = 0
        _add_up(table[top:end], columns[part], found[width + top : width + end])
    for part in range(parts):
        for at in range(width):
            found[at] += columns[part, at]


def _sum_whole(arguments: tuple[int, int, int, int]) -> None:
    address, height, width, result = arguments
    found = numba.carray(pointer(result, np.int64), width + height)
    _add_up(numba.carray(pointer(address, np.int64), (height, width)), found[:width], found[width:])


@functools.cache
def _alone() -> Any:
    return compile_kernel(_sum_whole, "void(UniTuple(i8, 4))")


@functools.cache
def _together() -> Any:
    return compile_kernel(_sum_in_parts, "void(UniTuple(i8, 4), i8)", parallel=True)
