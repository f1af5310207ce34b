"""From an element's number to its place in memory, and to its random number."""

import triton
import triton.language as tl

from fusedlab.ops import philox

ROUNDS = tl.constexpr(philox.ROUNDS)


@triton.jit
def offsets(index: tl.tensor, runs: tl.tuple) -> tl.tensor:
    """`runs` holds size, stride, size, stride, ... from the innermost dimension outwards."""
    total = index * 0
    for at in tl.static_range(0, len(runs) - 2, 2):
        total += index % runs[at] * runs[at + 1]
        index //= runs[at]
    return total + index * runs[len(runs) - 1]


@triton.jit
def draws(seed: tl.tensor, row: tl.tensor, column: tl.tensor, channels: tl.tuple) -> tl.tensor:
    """16 random bits for each element 8 * row + column."""
    if channels is not None:
        channel = offsets(row * 8 + column, channels)
        row, column = channel // 8, (channel % 8).to(tl.int32)
    low, high = row.to(tl.uint32), (row >> 32).to(tl.uint32)
    w0, w1, w2, w3 = tl.philox(tl.load(seed), low, high, low * 0, low * 0, ROUNDS)
    word = tl.where(column < 4, tl.where(column < 2, w0, w1), tl.where(column < 6, w2, w3))
    return tl.where(column % 2 == 0, word & 0xFFFF, word >> 16).to(tl.int32)


@triton.jit
def read(
    pointer: tl.tensor, runs: tl.tuple, index: tl.tensor, count: tl.tensor, whole: tl.tensor
) -> tl.tensor:
    """Load, widened to float32 at least. A mask would split the 16-byte loads of a whole block."""
    if whole:
        x = tl.load(pointer + offsets(index, runs))
    else:
        x = tl.load(pointer + offsets(index, runs), mask=index < count, other=0.0)
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def write(
    pointer: tl.tensor,
    runs: tl.tuple,
    index: tl.tensor,
    count: tl.tensor,
    whole: tl.tensor,
    x: tl.tensor,
) -> None:
    x = x.to(pointer.dtype.element_ty)
    if whole:
        tl.store(pointer + offsets(index, runs), x)
    else:
        tl.store(pointer + offsets(index, runs), x, mask=index < count)
