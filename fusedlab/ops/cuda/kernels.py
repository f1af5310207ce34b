"""The Triton kernels. The activation's formulas arrive as compile-time arguments.

A block is ROWS rows of 8 elements: one Philox counter and one saved byte a row.
"""

import triton
import triton.language as tl

from fusedlab.ops.cuda.addressing import draws, kept, read, write


@triton.jit
def block(count: tl.tensor, INDEX: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """This program's rows and columns, and whether all of its elements exist."""
    first_row = tl.program_id(0).to(INDEX) * ROWS
    row = first_row + tl.arange(0, ROWS).to(INDEX)[:, None]
    return row, tl.arange(0, 8).to(INDEX)[None, :], (first_row + ROWS) * 8 <= count


@triton.jit(do_not_specialize=["threshold"])
def forward_kernel(
    source: tl.tensor,
    source_indexing: tl.tuple,
    target: tl.tensor,
    target_indexing: tl.tuple,
    bits: tl.tensor,
    noise: tl.tensor,
    channels: tl.tuple,
    count: tl.tensor,
    threshold: tl.tensor,
    scale: tl.float64,
    a: tl.float64,
    b: tl.float64,
    VALUE: tl.constexpr,
    BIT: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column, whole = block(count, INDEX, ROWS)
    x = read(source, source_indexing, row, column, count, whole)
    keep = tl.full((ROWS, 8), True, tl.int1)
    if noise is not None:
        keep = kept(noise, channels, threshold, row, column, count)
    if not source_indexing[0]:
        x = tl.where(keep, x, 0.0)  # so Triton converts x to the mask's layout only once
    a, b = tl.full((), a, x.dtype), tl.full((), b, x.dtype)
    y = tl.where(keep, VALUE(x, a, b) * tl.full((), scale, x.dtype), 0.0)
    if target is None:  # in place, so the addresses are computed only once
        write(source, source_indexing, row, column, count, whole, y)
    else:
        write(target, target_indexing, row, column, count, whole, y)
    if bits is not None:
        flags = tl.where(BIT(x, a, b) & keep, 1 << column.to(tl.int32), 0)
        tl.store(
            bits + row, tl.sum(flags, axis=1, keep_dims=True).to(tl.uint8), mask=row * 8 < count
        )


@triton.jit(do_not_specialize=["threshold"])
def backward_kernel(
    grad: tl.tensor,
    grad_indexing: tl.tuple,
    target: tl.tensor,
    target_indexing: tl.tuple,
    saved: tl.tensor,
    saved_indexing: tl.tuple,
    noise: tl.tensor,
    channels: tl.tuple,
    count: tl.tensor,
    threshold: tl.tensor,
    scale: tl.float64,
    unscale: tl.float64,
    a: tl.float64,
    b: tl.float64,
    GRADIENT: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column, whole = block(count, INDEX, ROWS)
    if saved_indexing is None:
        byte = tl.load(saved + row, mask=row * 8 < count, other=0)
        value = (byte.to(tl.int32) & (1 << column.to(tl.int32))) != 0
    else:
        value = read(saved, saved_indexing, row, column, count, whole)
        value *= tl.full((), unscale, value.dtype)
    g = read(grad, grad_indexing, row, column, count, whole)
    a, b = tl.full((), a, g.dtype), tl.full((), b, g.dtype)
    result = GRADIENT(g * tl.full((), scale, g.dtype), value, a, b)
    if noise is not None:
        result = tl.where(kept(noise, channels, threshold, row, column, count), result, 0.0)
    write(target, target_indexing, row, column, count, whole, result)


@triton.jit(do_not_specialize=["threshold"])
def channel_kernel(
    is_kept: tl.tensor,
    seed: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Draw once for each channel of each sample, so that its elements need only look it up."""
    row, column, _ = block(count, INDEX, ROWS)
    keep, index = draws(seed, row, column) >= threshold, row * 8 + column
    tl.store(is_kept + index, keep.to(tl.int8), mask=index < count)
