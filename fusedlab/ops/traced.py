"""The paths for compilers, tracers and transforms, which cannot follow a kernel's write.

1. Under `torch.compile`, in place means an out-of-place call and then a `copy_`. A compiled
   `mark_dirty` on a graph input gives a wrong gradient.
2. Tracers and transforms get built-in ops alone, with the mask that the kernels would draw.
"""

import torch
from torch import Tensor

from fusedlab.ops import internals, launch, reference
from fusedlab.ops.function import FusedActDropout
from fusedlab.ops.layout import channel_strides, from_order, memory_order, part, splice, to_order
from fusedlab.ops.spec import Spec, make_spec

_COPY = make_spec("identity", 0.0)


def for_compiler(x: Tensor, spec: Spec, seed: Tensor | None) -> Tensor:
    if not spec.inplace:
        return FusedActDropout.apply(x, None, seed, spec)
    input_copy = None
    if spec.rule.saves == "input" and x.requires_grad and torch.is_grad_enabled():
        # Copy with our own operator. Inductor would optimise a clone away, and save x itself.
        input_copy, _ = launch.forward(part(x, spec.window).detach(), None, None, _COPY, None)
    return x.copy_(FusedActDropout.apply(x, input_copy, seed, spec.out_of_place()))


def in_builtin_ops(x: Tensor, spec: Spec, seed: Tensor | None) -> Tensor:
    inside = part(x, spec.window)
    # Inside vmap, a tensor does not show that it requires grad.
    records = torch.is_grad_enabled() and (x.requires_grad or internals.is_transformed())
    saves_output_anyway = spec.rule.saves == "output" and spec.window is None
    if spec.inplace and seed is None and (saves_output_anyway or not records):
        spec.stock_activation(inside, inplace=True)
        return x
    # Some stock activations save their input, which we overwrite below. Clone it even if nothing
    # is recorded now, since a trace may be trained later.
    y = spec.stock_activation(inside.clone() if spec.inplace else inside)
    if seed is not None:
        order = memory_order(y)
        channels = channel_strides(y.shape, order) if spec.channelwise else None
        y = to_order(y, order)
        keep = reference.keep_mask(y, seed, channels, spec)
        y = from_order(torch.where(keep, y * spec.scale, 0.0), order)
    elif records and spec.rule.saves == "bit" and not spec.inplace and spec.window is None:
        y = y.clone()  # the caller may overwrite our output, but stock ReLU has saved its own
    if not spec.inplace:
        return splice(x, y, spec.window)
    inside.copy_(y)
    return x
