"""What one call asks for, and the window of the tensor that it asks it of."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedlab.ops.layout import Order, from_order, in_order, may_overlap, memory_order
from fusedlab.ops.recipe import Recipe

Span = tuple[int, int, int]  # dim, start, length
Window = Span | None  # the part to work on, or all of it


class Request(NamedTuple):
    recipe: Recipe
    inplace: bool
    channelwise: bool = False
    window: Window = None


def part(x: Tensor, window: Window) -> Tensor:
    return x if window is None else x.narrow(*window)


def lay_out(x: Tensor, window: Window, order: Order) -> Tensor:
    """The part of x that a kernel works on, with its dimensions in the kernel's order."""
    return x if window is None and order is None else in_order(part(x, window), order)


def splice(whole: Tensor, inside: Tensor, window: Window) -> Tensor:
    """A new tensor, laid out as a kernel's result would be, with `inside` in the window.

    Not `slice_scatter`, which is wrong if the tensor or its gradient overlaps itself in memory.
    """
    if window is None:
        return inside
    order = memory_order(torch.empty_like(whole) if may_overlap(whole) else whole)
    before, after = (part(whole, side) for side in _sides(whole, window))
    pieces, dim = [in_order(x, order) for x in (before, inside, after)], window[0] % whole.dim()
    return from_order(torch.cat(pieces, dim if order is None else order.index(dim)), order)


def copy_outside(source: Tensor, target: Tensor, window: Span) -> None:
    for side in _sides(source, window):
        if side[2]:
            target.narrow(*side).copy_(source.narrow(*side))


def _sides(x: Tensor, window: Span) -> tuple[Span, Span]:
    dim, start, length = window
    return (dim, 0, start), (dim, start + length, x.size(dim) - start - length)
