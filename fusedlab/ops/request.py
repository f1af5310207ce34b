"""What one call asks for, and the window of the tensor that it asks it of."""

from typing import NamedTuple

from torch import Tensor

from fusedlab.ops.layout import Order, in_order
from fusedlab.ops.recipe import Recipe

Window = tuple[int, int, int] | None  # (dim, start, length) of the part to work on, or all of it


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
    """A tensor like `whole`, with `inside` in the window."""
    if window is None:
        return inside
    dim, start, length = window
    return whole.slice_scatter(inside, dim, start, start + length)


def copy_outside(source: Tensor, target: Tensor, window: tuple[int, int, int]) -> None:
    dim, start, length = window
    for side in ((dim, 0, start), (dim, start + length, source.size(dim) - start - length)):
        if side[2]:
            target.narrow(*side).copy_(source.narrow(*side))
