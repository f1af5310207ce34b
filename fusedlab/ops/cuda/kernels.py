"""The two Triton kernels. A block is ROWS rows of 8 elements: one Philox counter and one saved byte
a row. The activation's formulas arrive as compile-time arguments.
"""

import triton
import triton.language as tl

from fusedlab.ops.cuda.addressing import draws, read, write


@triton.jit(do_not_specialize=["threshold"])
def forward_kernel(
    source: tl.tensor,
    source_runs: tl.tuple,
    target: tl.tensor,
    target_runs: tl.tuple,
    bits: tl.tensor,
    seed: tl.tensor,
    channels: tl.tuple,
    count: tl.tensor,
    threshold: tl.tensor,
    scale: tl.float64,
    a: tl.float64,
    b: tl.float64,
    VALUE: tl.constexpr,
    BIT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first_row = tl.program_id(0).to(tl.int64) * ROWS  # 64 bits, for more than 2**31 elements
    row, column = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, 8)[None, :]
    index, whole = row * 8 + column, (first_row + ROWS) * 8 <= count

    x = read(source, source_runs, index, count, whole)
    a, b = tl.full((), a, x.dtype), tl.full((), b, x.dtype)
    y = VALUE(x, a, b) * tl.full((), scale, x.dtype)
    keep = tl.full((ROWS, 8), True, tl.int1)
    if seed is not None:
        keep = draws(seed, row, column, channels) >= threshold
    write(target, target_runs, index, count, whole, tl.where(keep, y, 0.0))
    if bits is not None:
        byte = tl.sum(tl.where(BIT(x, a, b) & keep, 1 << column, 0), axis=1, keep_dims=True)
        tl.store(bits + row, byte.to(tl.uint8), mask=row * 8 < count)


@triton.jit(do_not_specialize=["threshold"])
def backward_kernel(
    grad: tl.tensor,
    grad_runs: tl.tuple,
    target: tl.tensor,
    target_runs: tl.tuple,
    saved: tl.tensor,
    saved_runs: tl.tuple,
    seed: tl.tensor,
    channels: tl.tuple,
    count: tl.tensor,
    threshold: tl.tensor,
    scale: tl.float64,
    unscale: tl.float64,
    a: tl.float64,
    b: tl.float64,
    GRADIENT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    row, column = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, 8)[None, :]
    index, whole = row * 8 + column, (first_row + ROWS) * 8 <= count

    if saved_runs is None:
        byte = tl.load(saved + row, mask=row * 8 < count, other=0)
        kept = (byte.to(tl.int32) & (1 << column)) != 0
    else:
        kept = read(saved, saved_runs, index, count, whole)
        kept *= tl.full((), unscale, kept.dtype)
    g = read(grad, grad_runs, index, count, whole)
    a, b = tl.full((), a, g.dtype), tl.full((), b, g.dtype)
    result = GRADIENT(g * tl.full((), scale, g.dtype), kept, a, b)
    if seed is not None:
        result = tl.where(draws(seed, row, column, channels) >= threshold, result, 0.0)
    write(target, target_runs, index, count, whole, result)
