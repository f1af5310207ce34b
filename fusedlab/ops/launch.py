"""Hand tensors to a back end's kernels, which follow raw pointers and can check nothing.

1. A kernel gets only tensors of the right shape, dtype and device, whose values are in memory.
   Saved tensors are checked too, since a saved-tensor hook may return anything.
2. PyTorch cannot see what a kernel does. When it has to (for a compiler, fake tensors or a tensor
   subclass), the call goes through a registered operator, and so through PyTorch's dispatcher.
3. So does a tensor whose values are not in memory yet, such as a ZeroTensor. The dispatcher
   materialises it.
4. A kernel returns plain numbers. So double backward and transforms get the reference's gradient,
   which is made of differentiable ops.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from fusedlab.ops import backends, internals, reference
from fusedlab.ops.layout import (
    Order,
    bytes_for_bits,
    channel_strides,
    copy_outside,
    from_order,
    kernel_view,
    memory_order,
    part,
    splice,
    to_order,
)
from fusedlab.ops.spec import Spec


def direct_backend(x: Tensor) -> str | None:
    """The back end for x, or None if the call must go through the operator (rule 2)."""
    return None if _needs_operator(x) else backends.backend_for(x)


def empty_bits(x: Tensor) -> Tensor:
    """Room for one bit for each element of x."""
    return x.new_empty(bytes_for_bits(x.numel()), dtype=torch.uint8)


def forward(
    x: Tensor, bits: Tensor | None, seed: Tensor | None, spec: Spec, backend: str | None
) -> tuple[Tensor, Order]:
    """Run the forward kernel. Return the output, and the order in which it numbered elements."""
    output = x if spec.inplace else torch.empty_like(x)
    if spec.window and not spec.inplace:
        copy_outside(x, output, spec.window)
    order = memory_order(output)
    source = kernel_view(x, spec.window, order)
    target = source if spec.inplace else kernel_view(output, spec.window, order)
    channels = channel_strides(x.shape, order) if spec.channelwise else None
    if backend and _is_in_memory(source, is_gradient=False):
        backends.run(backend, "forward", source, target, bits, seed, channels, spec)
    else:
        _call_operator("forward", source, target, bits, seed, channels, spec)
    return output, order


def backward(
    grad: Tensor,
    saved: Tensor,
    seed: Tensor | None,
    spec: Spec,
    backend: str | None,
    order: Order,
    saved_is_copy: bool,
) -> Tensor:
    """Return the input's gradient, as a new tensor. A saved copy covers only the window."""
    window = spec.window
    if grad.is_sparse:
        grad = grad.to_dense()
    source = kernel_view(grad, window, order)
    channels = channel_strides(grad.shape, order) if spec.channelwise else None
    if spec.rule.saves == "bit":
        _check_matches(saved, source, as_bits=True)
    else:
        if saved.is_floating_point():  # a hook may change the precision, as for stock ops
            saved = saved.to(grad.dtype)
        _check_matches(saved, part(grad, window) if saved_is_copy else grad)
        saved = kernel_view(saved, None if saved_is_copy else window, order)

    if not torch.compiler.is_compiling() and (  # rule 4
        torch.is_grad_enabled() or internals.is_transformed() or internals.is_batched(grad)
    ):
        inside = from_order(reference.gradient(source, saved, seed, channels, spec), order)
        return splice(grad, inside, window)

    grad_input = _empty_in_order(grad, order)
    if window:
        copy_outside(grad, grad_input, window)
    target = kernel_view(grad_input, window, order)
    if (
        backend
        and not _needs_operator(grad)
        and type(saved) is Tensor
        and _is_in_memory(source, is_gradient=True)
        and _is_in_memory(saved, is_gradient=False)
    ):
        backends.run(backend, "backward", source, target, saved, seed, channels, spec)
    else:
        _call_operator("backward", source, target, saved, seed, channels, spec)
    return grad_input


def _empty_in_order(like: Tensor, order: Order) -> Tensor:
    if order is None:
        return torch.empty_like(like, memory_format=torch.contiguous_format)
    if torch.compiler.is_compiling():  # Inductor 2.16 loses the strides of `empty_permuted`
        return from_order(like.new_empty(to_order(like, order).shape), order)
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)


def _check_matches(x: Tensor, like: Tensor, *, as_bits: bool = False) -> None:
    """Raise unless x has the shape, dtype and device of `like`, or of one bit for each element."""
    shape = (bytes_for_bits(like.numel()),) if as_bits else like.shape
    dtype = torch.uint8 if as_bits else like.dtype
    if x.shape != shape or x.dtype != dtype or x.device != like.device:
        raise RuntimeError(
            f"the fused op needs a {dtype} tensor of shape {tuple(shape)} on {like.device}, "
            f"but got {x.dtype} of shape {tuple(x.shape)} on {x.device}. Did a saved-tensor hook, "
            "or an assignment to .data, change what it saved for backward?"
        )


def _is_in_memory(x: Tensor, *, is_gradient: bool) -> bool:
    """Whether every element's value really lies where the pointer and the strides say."""
    try:
        offset = x.storage_offset() * x.itemsize
        # Asking for the storage is quicker, but leaves a reference to it, and autograd could then
        # no longer add to a gradient in place.
        if is_gradient or not x.is_contiguous():
            x.as_strided(x.shape, x.stride())  # raises if the storage is too small
        elif offset + x.nbytes > x.untyped_storage().nbytes():
            return False
        return x.data_ptr() != offset and not x.is_neg()  # a ZeroTensor's storage starts at 0
    except RuntimeError:  # it has no storage of its own, as when it is sparse or wraps another
        return False


def _needs_operator(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or type(x) is not Tensor or internals.has_dispatch_mode()


def _call_operator(
    direction: str,
    source: Tensor,
    target: Tensor,
    saved: Tensor | None,
    seed: Tensor | None,
    channels: list[int] | None,
    spec: Spec,
) -> None:
    # A list of one tensor or none, as `allow_mutation_on_saved_tensors` fails on a written None.
    saved_list = [] if saved is None else [saved]
    fields = (spec.activation, spec.rule_name, spec.a, spec.b, spec.p)
    getattr(torch.ops.fusedlab, direction)(source, target, saved_list, seed, channels, *fields)


def _operator(direction: str, source: Tensor, *rest: Any) -> None:
    """The operator's implementation. Anyone can call it, so it checks every tensor."""
    target, saved_list, seed, channels, *fields = rest
    is_backward, spec = direction == "backward", Spec(*fields)
    saved = saved_list[0] if saved_list or is_backward else None
    _check_matches(target, source)
    if saved is not None:
        _check_matches(saved, source, as_bits=spec.rule.saves == "bit")
    if seed is not None:
        _check_matches(seed, source.new_empty((), dtype=torch.int64))
    if not source.numel():
        return
    tensors = [x for x in (source, target, saved, seed) if x is not None]
    if not all(_is_in_memory(x, is_gradient=is_backward) for x in tensors):
        raise RuntimeError(
            "the fused op got a tensor with less memory than its shape needs. "
            "Was its storage freed or resized, or did a saved-tensor hook return a sparse tensor?"
        )
    backend = backends.backend_for(source)
    backends.run(backend, direction, source, target, saved, seed, channels, spec)


_library = torch.library.Library("fusedlab", "DEF")
_REST = "Tensor? seed, SymInt[]? channels, str activation, str rule, float a, float b, float p"
for _direction, _saved in (("forward", "Tensor(b!)[] bits"), ("backward", "Tensor[] saved")):
    _library.define(f"{_direction}(Tensor source, Tensor(a!) target, {_saved}, {_REST}) -> ()")
    _library.impl(_direction, partial(_operator, _direction), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedlab::{_direction}", lambda *_: None, lib=_library)

# The operator returns nothing, so a selective checkpoint that cached it would just skip its writes.
if hasattr(checkpoint, "SAC_IGNORED_OPS"):
    checkpoint.SAC_IGNORED_OPS.add(torch.ops.fusedlab.forward.default)
