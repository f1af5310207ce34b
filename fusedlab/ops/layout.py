"""Where a tensor's elements lie in memory, and which of them an op works on.

1. Kernels number elements in row-major order. Permuting a tensor into `memory_order` first makes
   that a straight walk through memory, for channels_last and transposed tensors too.
2. An op with a window works on `x.narrow(*window)`, and passes the rest through.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

Order = tuple[int, ...] | None  # None is row-major already
Span = tuple[int, int, int]  # dim, start, length
Window = Span | None  # None is the whole tensor


def is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


def bytes_for_bits(count: int) -> int:
    return (count + 7) // 8


def memory_order(x: Tensor) -> Order:
    """The dimensions from the widest stride to the narrowest."""
    if x.is_contiguous():
        return None
    order: list[int] = []
    for dim in range(x.dim()):  # not sorted(), which torch.compile refuses on symbolic strides
        order.insert(len([d for d in order if x.stride(d) >= x.stride(dim)]), dim)
    return tuple(order)


def to_order(x: Tensor, order: Order) -> Tensor:
    """Permute x's dimensions into this order. `from_order` undoes it."""
    return x if order is None else x.permute(order)


def from_order(x: Tensor, order: Order) -> Tensor:
    return x if order is None else x.permute([order.index(dim) for dim in range(len(order))])


def channel_strides(shape: Sequence[int], order: Order) -> list[int]:
    """Strides that lead from an element of an (N, C, ...) tensor to the number of its channel."""
    strides = [shape[1], 1] + [0] * (len(shape) - 2)
    return strides if order is None else [strides[dim] for dim in order]


def channel_count(shape: Sequence[int], channels: Sequence[int]) -> int:
    """The number of channels in all samples, N * C, from the result of `channel_strides`."""
    return math.prod([size for size, stride in zip(shape, channels, strict=True) if stride])


@functools.lru_cache(maxsize=256)
def runs(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    """(size, stride) pairs, innermost first, with dimensions merged wherever memory allows."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size == 1:
            continue
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, stride))
    return tuple(merged) or ((1, 1),)


def may_overlap_itself(x: Tensor) -> bool:
    """Whether two elements of x may lie at one address, as after `expand`.

    They cannot if each stride is larger than the farthest offset that the smaller strides reach.
    """
    order = memory_order(x)
    reach = 0
    for dim in reversed(order or ()):
        if x.size(dim) > 1 and x.stride(dim) <= reach:
            return True
        reach += (x.size(dim) - 1) * x.stride(dim)
    return False


def part(x: Tensor, window: Window) -> Tensor:
    return x if window is None else x.narrow(*window)


def kernel_view(x: Tensor, window: Window, order: Order) -> Tensor:
    """The part of x that a kernel works on, with its dimensions in the kernel's order."""
    return x if window is None and order is None else to_order(part(x, window), order)


def splice(whole: Tensor, inside: Tensor, window: Window) -> Tensor:
    """A new tensor, laid out as a kernel's result would be, with `inside` in the window.

    Not `slice_scatter`, which is wrong if the tensor or its gradient overlaps itself in memory.
    """
    if window is None:
        return inside
    order = memory_order(torch.empty_like(whole) if may_overlap_itself(whole) else whole)
    before, after = (part(whole, side) for side in _sides(whole, window))
    pieces, dim = [to_order(x, order) for x in (before, inside, after)], window[0] % whole.dim()
    return from_order(torch.cat(pieces, dim if order is None else order.index(dim)), order)


def copy_outside(source: Tensor, target: Tensor, window: Span) -> None:
    for side in _sides(source, window):
        if side[2]:
            target.narrow(*side).copy_(source.narrow(*side))


def _sides(x: Tensor, window: Span) -> tuple[Span, Span]:
    dim, start, length = window
    return (dim, 0, start), (dim, start + length, x.size(dim) - start - length)
