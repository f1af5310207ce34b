"""From an element's number to its address, and to its random number.

1. A tensor's strides are merged into runs of (size, stride), innermost first.
2. Item i lies at i * stride, plus a carry for each time that it has passed the end of a run.
3. Counting those times is a division by the run's size. A GPU divides slowly, so we multiply and
   shift instead (Granlund and Montgomery, PLDI 1994).
"""

from itertools import pairwise

import triton
import triton.language as tl

from fusedlab.ops import philox
from fusedlab.ops.layout import runs

# Whether items are whole rows of 8 elements, the innermost stride, and then a multiplier, a shift
# and a carry for each run but the last.
Indexing = tuple[int, ...]

ROUNDS = tl.constexpr(philox.ROUNDS)


def indexing_for(shape: tuple[int, ...], strides: tuple[int, ...], width: int) -> Indexing:
    """The numbers that `offsets` needs. They are exact for indices below 2 ** (width - 1)."""
    (size, stride), *outer = runs(shape, strides)
    by_rows = stride == 1 and size % 8 == 0 and all(step % 8 == 0 for _, step in outer)
    if by_rows:
        inner = [(size // 8, 1)] if size > 8 or not outer else []
        found = inner + [(length, step // 8) for length, step in outer]
    else:
        found = [(size, stride), *outer]
    numbers = [by_rows, found[0][1]]
    for (size, stride), (_, next_stride) in pairwise(found):
        shift = (size - 1).bit_length() - 1
        multiplier = -(-(2 ** (width + shift)) // size)  # rounded up
        numbers += [multiplier, shift, next_stride - size * stride]
    return tuple(numbers)


@triton.jit
def offsets(indexing: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Where element 8 * row + column lies."""
    index = row if indexing[0] else row * 8 + column
    total = index * tl.cast(indexing[1], row.dtype)
    for at in tl.static_range(2, len(indexing), 3):
        index = tl.umulhi(index, tl.cast(indexing[at], row.dtype)) >> tl.cast(
            indexing[at + 1], row.dtype
        )
        total += index * tl.cast(indexing[at + 2], row.dtype)
    # In the first form the compiler sees that a row is aligned, and moves it as one piece.
    return total * 8 + column if indexing[0] else total


@triton.jit
def draws(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """16 random bits for each element 8 * row + column."""
    low, high = row.to(tl.uint32), (row.to(tl.uint64) >> 32).to(tl.uint32)
    # A load for each row ties Philox to one thread a row. Triton would otherwise repeat it for
    # each element, wherever a strided access spreads a row over eight threads.
    key = tl.load(seed + row * 0)
    w0, w1, w2, w3 = tl.philox(key, low, high, low * 0, low * 0, ROUNDS)
    word = tl.where(column < 4, tl.where(column < 2, w0, w1), tl.where(column < 6, w2, w3))
    return tl.where(column % 2 == 0, word & 0xFFFF, word >> 16).to(tl.int32)


@triton.jit
def kept(
    noise: tl.tensor,
    channels: tl.tuple,
    threshold: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    count: tl.tensor,
) -> tl.tensor:
    """Whether dropout keeps each element. `noise` is the seed, or whether each channel is kept."""
    if channels is None:
        keep = draws(noise, row, column) >= threshold
    else:
        flags = noise + offsets(channels, row, column)
        keep = tl.load(flags, mask=row * 8 + column < count, other=0) != 0
    return keep


@triton.jit
def read(
    pointer: tl.tensor,
    indexing: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    count: tl.tensor,
    whole: tl.tensor,
) -> tl.tensor:
    """Load, widened to float32 at least. A mask would split the 16-byte loads of a whole block."""
    pointer += offsets(indexing, row, column)
    if indexing[0] and whole:
        x = tl.load(pointer)
    else:
        x = tl.load(pointer, mask=row * 8 + column < count, other=0.0)
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def write(
    pointer: tl.tensor,
    indexing: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    count: tl.tensor,
    whole: tl.tensor,
    x: tl.tensor,
) -> None:
    x = x.to(pointer.dtype.element_ty)
    pointer += offsets(indexing, row, column)
    if indexing[0] and whole:
        tl.store(pointer, x)
    else:
        tl.store(pointer, x, mask=row * 8 + column < count)
