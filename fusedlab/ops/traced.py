"""The paths for compilers, tracers and transforms, which cannot follow a kernel's write."""

import torch
from torch import Tensor

from fusedlab.ops import dispatch, internals, reference
from fusedlab.ops.eager import FusedActDropout, compute
from fusedlab.ops.layout import channel_strides, from_order, in_order, memory_order
from fusedlab.ops.recipe import make_recipe
from fusedlab.ops.request import Request, part, splice

_COPY = Request(make_recipe("identity", 0.0), inplace=False)


def for_compiler(x: Tensor, request: Request, seed: Tensor | None) -> Tensor:
    """A compiled mark_dirty on a graph input gives a wrong gradient; a compiled copy_ does not."""
    if not request.inplace:
        return FusedActDropout.apply(x, None, seed, request)
    spare = None
    if request.recipe.rule.saves == "input" and x.requires_grad and torch.is_grad_enabled():
        # Inductor would drop a clone, and save x itself.
        spare, _ = compute(part(x, request.window).detach(), None, None, _COPY, dispatch.route(x))
    unwritten = Request(request.recipe, False, request.channelwise, request.window)
    return x.copy_(FusedActDropout.apply(x, spare, seed, unwritten))


def in_plain_ops(x: Tensor, request: Request, seed: Tensor | None) -> Tensor:
    """The same result from built-in ops alone, which every tracer and transform understands."""
    recipe, inside = request.recipe, part(x, request.window)
    # Inside vmap, a tensor does not show that it requires grad.
    records = torch.is_grad_enabled() and (x.requires_grad or internals.is_transformed())
    saves_output_anyway = recipe.rule.saves == "output" and request.window is None
    if request.inplace and seed is None and (saves_output_anyway or not records):
        recipe.stock_activation(inside, inplace=True)
        return x
    # Some stock activations save their input, which the write below would spoil. A trace that
    # records nothing now may be trained later.
    y = recipe.stock_activation(inside.clone() if request.inplace else inside)
    if seed is not None:
        order = memory_order(y)
        channels = channel_strides(y.shape, order) if request.channelwise else None
        y = in_order(y, order)
        keep = reference.keep_mask(y, seed, channels, recipe)
        y = from_order(torch.where(keep, y * recipe.scale, 0.0), order)
    elif records and recipe.rule.saves == "bit" and not (request.inplace or request.window):
        y = y.clone()  # the caller may overwrite our output, but stock ReLU has saved its own
    if not request.inplace:
        return splice(x, y, request.window)
    inside.copy_(y)
    return x
