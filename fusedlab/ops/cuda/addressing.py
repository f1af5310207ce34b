"""From an element's number to its place in memory, and to its random number."""

import triton
import triton.language as tl

from fusedlab.ops import philox

ROUNDS = tl.constexpr(philox.ROUNDS)


@triton.jit
def offsets(place: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Where element 8 * row + column lies. `places.py` says what a place holds."""
    index = row if place[0] else row * 8 + column
    total = index * tl.cast(place[1], row.dtype)
    for at in tl.static_range(2, len(place), 3):
        index = tl.umulhi(index, tl.cast(place[at], row.dtype)) >> tl.cast(place[at + 1], row.dtype)
        total += index * tl.cast(place[at + 2], row.dtype)
    # In the first form the compiler sees that a row is aligned, and moves it as one piece.
    return total * 8 + column if place[0] else total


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
    """Whether dropout keeps each element. `noise` is the seed, or each channel's fate."""
    if channels is None:
        keep = draws(noise, row, column) >= threshold
    else:
        fates = noise + offsets(channels, row, column)
        keep = tl.load(fates, mask=row * 8 + column < count, other=0) != 0
    return keep


@triton.jit
def read(
    pointer: tl.tensor,
    place: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    count: tl.tensor,
    whole: tl.tensor,
) -> tl.tensor:
    """Load, widened to float32 at least. A mask would split the 16-byte loads of a whole block."""
    pointer += offsets(place, row, column)
    if place[0] and whole:
        x = tl.load(pointer)
    else:
        x = tl.load(pointer, mask=row * 8 + column < count, other=0.0)
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def write(
    pointer: tl.tensor,
    place: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    count: tl.tensor,
    whole: tl.tensor,
    x: tl.tensor,
) -> None:
    x = x.to(pointer.dtype.element_ty)
    pointer += offsets(place, row, column)
    if place[0] and whole:
        tl.store(pointer, x)
    else:
        tl.store(pointer, x, mask=row * 8 + column < count)
