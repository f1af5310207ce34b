"""The autograd Function: what is saved, what is marked as written, and how the gradient returns."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlab.ops import dispatch, internals, reference
from fusedlab.ops.layout import Order, channel_strides, from_order, in_order, memory_order
from fusedlab.ops.recipe import Recipe

Window = tuple[int, int, int] | None  # (dim, start, length) of the part to work on, or all of it


class Call(NamedTuple):
    """All that one call needs beside its tensors."""

    recipe: Recipe
    inplace: bool
    channelwise: bool = False
    window: Window = None


class ActDropout(torch.autograd.Function):
    """Activation and dropout in one pass. `spare` copies the part of x that backward needs."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, spare: Tensor | None, seed: Tensor | None, call: Call
    ) -> Tensor:
        rule = call.recipe.rule
        bits = None
        if rule.saves == "bit":
            bits = x.new_empty((part(x, call.window).numel() + 7) // 8, dtype=torch.uint8)
        ctx.call, ctx.via, ctx.has_spare = call, dispatch.route(x), spare is not None
        output, ctx.order = compute(x, bits, seed, call, ctx.via)
        if call.inplace:
            ctx.mark_dirty(x)
        if rule.saves == "input":
            saved = x if spare is None else spare
        else:
            saved = output if bits is None else bits
        ctx.save_for_backward(saved, seed if rule.redraws else None)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        saved, seed = ctx.saved_tensors
        call, order = ctx.call, ctx.order
        recipe, window = call.recipe, call.window
        if recipe.rule.saves != "bit":
            saved = in_order(saved if ctx.has_spare else part(saved, window), order)
        channels = channel_strides(grad.shape, order) if call.channelwise else None
        source = in_order(part(grad, window), order)

        if not torch.compiler.is_compiling() and (
            torch.is_grad_enabled() or internals.is_batched(grad)
        ):
            result = from_order(reference.gradient(source, saved, seed, channels, recipe), order)
            return splice(grad, result, window), None, None, None

        # Always a new tensor: another branch of the graph may hold this same `grad`.
        if order is None:
            result = torch.empty_like(grad, memory_format=torch.contiguous_format)
        else:
            result = torch.empty_permuted(grad.shape, order, dtype=grad.dtype, device=grad.device)
        _copy_outside(grad, result, window)
        target = in_order(part(result, window), order)
        dispatch.run("backward", ctx.via, source, target, saved, seed, channels, recipe)
        return result, None, None, None


def compute(
    x: Tensor, bits: Tensor | None, seed: Tensor | None, call: Call, via: str
) -> tuple[Tensor, Order]:
    """Run the forward kernel. Return the output, and the order in which it numbered elements."""
    output = x
    if not call.inplace:
        output = torch.empty_like(x)
        _copy_outside(x, output, call.window)
    order = memory_order(output)
    source = in_order(part(x, call.window), order)
    target = source if call.inplace else in_order(part(output, call.window), order)
    channels = channel_strides(x.shape, order) if call.channelwise else None
    dispatch.run("forward", via, source, target, bits, seed, channels, call.recipe)
    return output, order


def part(x: Tensor, window: Window) -> Tensor:
    return x if window is None else x.narrow(*window)


def splice(whole: Tensor, inside: Tensor, window: Window) -> Tensor:
    """A tensor like `whole`, with `inside` in the window."""
    if window is None:
        return inside
    dim, start, length = window
    return whole.slice_scatter(inside, dim, start, start + length)


def _copy_outside(source: Tensor, target: Tensor, window: Window) -> None:
    if window is not None:
        dim, start, length = window
        for side in ((dim, 0, start), (dim, start + length, source.size(dim) - start - length)):
            if side[2]:
                target.narrow(*side).copy_(source.narrow(*side))
