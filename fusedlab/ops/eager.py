"""The eager path: what is saved, what is marked as written, and how the gradient returns."""

from typing import Any

import torch
from torch import Tensor

from fusedlab.ops import dispatch, internals, reference
from fusedlab.ops.layout import Order, channel_strides, from_order, in_order, memory_order
from fusedlab.ops.request import Request, copy_outside, part, splice


def run(x: Tensor, request: Request, seed: Tensor | None) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()):
        output, _ = compute(x, None, seed, request, dispatch.route(x))
        if request.inplace:
            torch.autograd.graph.increment_version(x)
        return output
    if not request.inplace:
        return internals.apply_directly(FusedActDropout, x, None, seed, request)
    written = x if request.channelwise or request.window else _whole_base(x)
    spare = part(written, request.window).clone() if request.recipe.rule.saves == "input" else None
    internals.apply_directly(FusedActDropout, written, spare, seed, request)
    return x


class FusedActDropout(torch.autograd.Function):
    """Activation and dropout in one pass. `spare` copies the part of x that backward needs."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, spare: Tensor | None, seed: Tensor | None, request: Request
    ) -> Tensor:
        rule = request.recipe.rule
        bits = None
        if rule.saves == "bit":
            bits = x.new_empty((part(x, request.window).numel() + 7) // 8, dtype=torch.uint8)
        ctx.request, ctx.via, ctx.has_spare = request, dispatch.route(x), spare is not None
        output, ctx.order = compute(x, bits, seed, request, ctx.via)
        if request.inplace:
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
        request, order = ctx.request, ctx.order
        recipe, window = request.recipe, request.window
        if recipe.rule.saves != "bit":
            saved = in_order(saved if ctx.has_spare else part(saved, window), order)
        channels = channel_strides(grad.shape, order) if request.channelwise else None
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
        copy_outside(grad, result, window)
        target = in_order(part(result, window), order)
        dispatch.run("backward", ctx.via, source, target, saved, seed, channels, recipe)
        return result, None, None, None


def compute(
    x: Tensor, bits: Tensor | None, seed: Tensor | None, request: Request, via: str
) -> tuple[Tensor, Order]:
    """Run the forward kernel. Return the output, and the order in which it numbered elements."""
    output = x
    if not request.inplace:
        output = torch.empty_like(x)
        copy_outside(x, output, request.window)
    order = memory_order(output)
    source = in_order(part(x, request.window), order)
    target = source if request.inplace else in_order(part(output, request.window), order)
    channels = channel_strides(x.shape, order) if request.channelwise else None
    dispatch.run("forward", via, source, target, bits, seed, channels, request.recipe)
    return output, order


def _whole_base(x: Tensor) -> Tensor:
    """The base of a view that covers all of it, else x. A write through a view costs copies."""
    base = internals.base_of(x)
    covers = (
        base is not x
        and (base.dtype, base.numel()) == (x.dtype, x.numel())
        and base.storage_offset() == x.storage_offset()
        and all(in_order(t, memory_order(t)).is_contiguous() for t in (base, x))
    )
    return base if covers else x
