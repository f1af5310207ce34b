"""Where a tensor's elements lie in memory.

Kernels number elements in row-major order. Permuting a tensor into `memory_order` first makes that
a straight walk through memory, for channels_last and transposed tensors too.
"""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

Order = tuple[int, ...] | None  # None is row-major already


def memory_order(x: Tensor) -> Order:
    """The dimensions from the widest stride to the narrowest."""
    if x.is_contiguous():
        return None
    order: list[int] = []
    for dim in range(x.dim()):  # not sorted(), which torch.compile refuses on symbolic strides
        order.insert(len([d for d in order if x.stride(d) >= x.stride(dim)]), dim)
    return tuple(order)


def in_order(x: Tensor, order: Order) -> Tensor:
    return x if order is None else x.permute(order)


def from_order(x: Tensor, order: Order) -> Tensor:
    return x if order is None else x.permute([order.index(dim) for dim in range(len(order))])


def channel_strides(shape: Sequence[int], order: Order) -> list[int]:
    """Strides that lead from an element of an (N, C, ...) tensor to the number of its channel."""
    strides = [shape[1], 1] + [0] * (len(shape) - 2)
    return strides if order is None else [strides[dim] for dim in order]


def channel_count(shape: Sequence[int], channels: Sequence[int]) -> int:
    """N * C, from the strides above."""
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


def may_overlap(x: Tensor) -> bool:
    """False when every stride steps over all that the narrower ones reach."""
    order = memory_order(x)
    reach = 0
    for dim in reversed(order or ()):
        if x.size(dim) > 1 and x.stride(dim) <= reach:
            return True
        reach += (x.size(dim) - 1) * x.stride(dim)
    return False
