"""A table's column sums and row sums in one pass over memory, where PyTorch needs two."""

import ctypes
import functools
from typing import Any

import numba
import numpy as np

from fusedlab.ops.cpu.build import cached
from fusedlab.ops.cpu.memory import pointer


def sums(address: int, rows: int, width: int) -> bytes:
    """Of the 64-bit words there. It starts no thread, which could disturb the user's program."""
    found = (ctypes.c_int64 * (width + rows))()
    _compiled()(address, rows, width, ctypes.addressof(found))
    return bytes(found)


def _add_up(address: int, height: int, width: int, result: int) -> None:
    table = numba.carray(pointer(address, np.int64), (height, width))
    columns = numba.carray(pointer(result, np.int64), width)
    rows = numba.carray(pointer(result + 8 * width, np.int64), height)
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


@functools.cache
def _compiled() -> Any:
    return cached(functools.partial(numba.njit, "void(i8, i8, i8, i8)"), _add_up, "add_up")
