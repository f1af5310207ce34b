"""From a checked call to its result, by the cheapest way that is right in the present mode."""

import torch
from torch import Tensor

from fusedlab.ops import dispatch, internals, reference
from fusedlab.ops.checks import write_refusal
from fusedlab.ops.function import ActDropout, Call, compute, part, splice
from fusedlab.ops.layout import channel_strides, from_order, in_order, memory_order
from fusedlab.ops.recipe import make_recipe

_COPY = Call(make_recipe("identity", 0.0), inplace=False)


def apply(x: Tensor, call: Call, seed: Tensor | None = None) -> Tensor:
    """Activate and drop. Unless one is given, the seed comes from torch's generator."""
    recipe = call.recipe
    if x.layout != torch.strided or x.is_nested:
        return _not_dense(x, call)
    if call.inplace and (refusal := write_refusal(x)):
        raise RuntimeError(f"{refusal}. Nothing was written. Pass inplace=False, or a clone.")
    records = x.requires_grad and torch.is_grad_enabled()
    compiled_write = call.inplace and torch.compiler.is_compiling()

    if recipe.p == 0.0:
        # With nothing to drop and no bit to save, PyTorch's own op is exact to the last bit.
        if not (records and (recipe.rule.saves == "bit" or compiled_write)):
            return _in_plain_ops(x, call, None)
    elif seed is None:
        # A tensor, drawn out here: checkpoints and CUDA graphs replay that correctly, and the
        # compiler cannot merge two calls into one mask.
        seed = torch.randint(2**63 - 1, (), device=x.device)

    if internals.is_exporting() or torch.jit.is_tracing() or internals.is_transformed():
        return _in_plain_ops(x, call, seed)
    if compiled_write:
        # A compiled mark_dirty on a graph input gives a wrong gradient; a compiled copy_ does not.
        spare = _spare(x, call) if records else None
        unwritten = Call(recipe, False, call.channelwise, call.window)
        return x.copy_(ActDropout.apply(x, spare, seed, unwritten))
    if not records:
        output, _ = compute(x, None, seed, call, dispatch.route(x))
        if call.inplace:
            torch.autograd.graph.increment_version(x)
        return output
    if not call.inplace:
        return internals.apply_directly(ActDropout, x, None, seed, call)
    written = x if call.channelwise or call.window else _whole_base(x)
    internals.apply_directly(ActDropout, written, _spare(written, call), seed, call)
    return x


def _not_dense(x: Tensor, call: Call) -> Tensor:
    """nn.TransformerEncoder passes nested tensors in evaluation, where nothing is dropped."""
    if call.recipe.p > 0.0 or call.window:
        raise TypeError("input must be a dense tensor, but it is sparse or nested")
    return call.recipe.stock_activation(x, call.inplace)


def _spare(x: Tensor, call: Call) -> Tensor | None:
    """A copy of what is about to be overwritten, if backward needs it."""
    if call.recipe.rule.saves != "input":
        return None
    inside = part(x, call.window)
    if torch.compiler.is_compiling():  # Inductor would drop a clone, and save x itself
        return compute(inside.detach(), None, None, _COPY, dispatch.route(x))[0]
    return inside.clone()


def _whole_base(x: Tensor) -> Tensor:
    """The base of a view that covers all of it, else x. A write through a view costs copies."""
    base = internals.base_of(x)
    covers = (
        base is not None
        and (base.dtype, base.numel()) == (x.dtype, x.numel())
        and base.storage_offset() == x.storage_offset()
        and all(in_order(t, memory_order(t)).is_contiguous() for t in (base, x))
    )
    return base if base is not None and covers else x


def _in_plain_ops(x: Tensor, call: Call, seed: Tensor | None) -> Tensor:
    """The same result from built-in ops alone, which every tracer and transform understands."""
    recipe, inside = call.recipe, part(x, call.window)
    records = torch.is_grad_enabled() and x.requires_grad
    saves_output_anyway = recipe.rule.saves == "output" and call.window is None
    if call.inplace and seed is None and (saves_output_anyway or not records):
        recipe.stock_activation(inside, inplace=True)
        return x
    # Some stock activations save their input, which the write below would spoil.
    y = recipe.stock_activation(inside.clone() if call.inplace and records else inside)
    if seed is not None:
        order = memory_order(y)
        channels = channel_strides(y.shape, order) if call.channelwise else None
        y = in_order(y, order)
        keep = reference.keep_mask(y, seed, channels, recipe)
        y = from_order(torch.where(keep, y * recipe.scale, 0.0), order)
    if not call.inplace:
        return splice(x, y, call.window)
    inside.copy_(y)
    return x
