"""The eager path: what is saved, what is marked as written, and how the gradient returns."""

from typing import Any

import torch
from torch import Tensor

from fusedlab.ops import dispatch, internals, reference
from fusedlab.ops.checks import is_recorded
from fusedlab.ops.layout import Order, channel_strides, from_order, in_order, memory_order
from fusedlab.ops.operands import bytes_for_bits, check_fit
from fusedlab.ops.request import Request, copy_outside, lay_out, part, splice


def run(x: Tensor, request: Request, seed: Tensor | None) -> Tensor:
    if not is_recorded(x):
        output, _ = compute(x, None, seed, request, dispatch.route(x))
        if request.inplace:
            torch.autograd.graph.increment_version(x)
        return output
    if not request.inplace:
        return internals.apply_directly(FusedActDropout, x, None, seed, request)
    # A write through a view costs copies in backward, so write to its base where that is the same.
    written = internals.base_of(x)
    if written is not x and (request.channelwise or request.window or not _reshapes(x, written)):
        written = x
    spare = part(written, request.window).clone() if request.recipe.rule.saves == "input" else None
    internals.apply_directly(FusedActDropout, written, spare, seed, request)
    return x


class FusedActDropout(torch.autograd.Function):
    """Activation and dropout in one pass. `spare` copies the part of x that backward needs."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, spare: Tensor | None, seed: Tensor | None, request: Request
    ) -> Tensor:
        rule, via = request.recipe.rule, dispatch.route(x)
        bits = None
        if rule.saves == "bit":
            bits = x.new_empty(bytes_for_bits(part(x, request.window).numel()), dtype=torch.uint8)
        output, order = compute(x, bits, seed, request, via)
        if request.inplace:
            ctx.mark_dirty(x)
        if rule.saves == "input":
            ctx.save_for_backward(x if spare is None else spare)
        else:
            ctx.save_for_backward(output if bits is None else bits)
        # The seed stays out of the reach of saved-tensor hooks: rounding it would change the mask.
        ctx.notes = request, via, order, seed if rule.redraws else None, spare is not None
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        request, via, order, seed, has_spare = ctx.notes
        (saved,) = ctx.saved_tensors
        result = gradient(grad, saved, request, via, seed, order, has_spare)
        if has_spare and ctx.needs_input_grad[1] and torch.compiler.is_compiling():
            # Compiled autograd adds the spare's gradient to x's, and cannot add a None.
            return result, torch.zeros_like(part(grad, request.window)), None, None
        return result, None, None, None


def gradient(
    grad: Tensor,
    saved: Tensor,
    request: Request,
    via: str,
    seed: Tensor | None,
    order: Order = None,
    has_spare: bool = False,
) -> Tensor:
    """The input's gradient, whatever form `grad` has and whatever a hook did to `saved`."""
    recipe, _, channelwise, window = request
    if grad.is_sparse:
        grad = grad.to_dense()
    source = lay_out(grad, window, order)
    channels = channel_strides(grad.shape, order) if channelwise else None
    has_bits = recipe.rule.saves == "bit"
    if not has_bits:
        if saved.is_floating_point():  # a hook may change the precision, as for stock ops
            saved = saved.to(grad.dtype)
        check_fit(saved, part(grad, window) if has_spare else grad, bits=False)
        saved = lay_out(saved, None if has_spare else window, order)

    # A kernel makes numbers alone: no graph for double backward, no tangent and no batch.
    if not torch.compiler.is_compiling() and (
        torch.is_grad_enabled() or internals.is_transformed() or internals.is_batched(grad)
    ):
        check_fit(saved, source, bits=has_bits)
        result = from_order(reference.gradient(source, saved, seed, channels, recipe), order)
        return splice(grad, result, window)

    # Always a new tensor: another branch of the graph may hold this same `grad`.
    if order is None:
        result = torch.empty_like(grad, memory_format=torch.contiguous_format)
    elif torch.compiler.is_compiling():  # Inductor 2.16 loses the strides of `empty_permuted`
        result = from_order(grad.new_empty(in_order(grad, order).shape), order)
    else:
        result = torch.empty_permuted(grad.shape, order, dtype=grad.dtype, device=grad.device)
    if window:
        copy_outside(grad, result, window)
    target, via = lay_out(result, window, order), dispatch.route(grad, via)
    dispatch.run("backward", via, source, target, saved, seed, channels, recipe)
    return result


def compute(
    x: Tensor, bits: Tensor | None, seed: Tensor | None, request: Request, via: str
) -> tuple[Tensor, Order]:
    """Run the forward kernel. Return the output, and the order in which it numbered elements."""
    recipe, inplace, channelwise, window = request
    output = x if inplace else torch.empty_like(x)
    if window and not inplace:
        copy_outside(x, output, window)
    order = memory_order(output)
    source = lay_out(x, window, order)
    target = source if inplace else lay_out(output, window, order)
    channels = channel_strides(x.shape, order) if channelwise else None
    dispatch.run("forward", via, source, target, bits, seed, channels, recipe)
    return output, order


def _reshapes(view: Tensor, base: Tensor) -> bool:
    """Whether a view differs from its base in shape alone."""
    ours, theirs = (
        (type(x), x.untyped_storage(), x.storage_offset(), x.numel(), x.dtype, x.is_neg())
        for x in (view, base)
    )
    return ours == theirs and all(
        in_order(x, memory_order(x)).is_contiguous() for x in (view, base)
    )
