"""The autograd Function: what it saves, and what it marks as written.

1. Save as little as gives the slope: one bit an element, or else the output, or else the input.
2. Never save the mask. If what is saved does not show it, backward draws it again from the seed.
3. Declare a write with `mark_dirty`. It moves the version counter and the input's `grad_fn`.
4. Never write into the incoming gradient. Another branch of the graph may hold the same tensor.
"""

from typing import Any

import torch
from torch import Tensor

from fusedlab.ops import launch
from fusedlab.ops.layout import part
from fusedlab.ops.spec import Spec


class FusedActDropout(torch.autograd.Function):
    """Activation and dropout in one pass.

    If backward needs an input that forward overwrites, the caller passes `input_copy` to be saved
    in its place. The copy is made outside, so that double backward can follow it to the input.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, input_copy: Tensor | None, seed: Tensor | None, spec: Spec
    ) -> Tensor:
        rule, backend = spec.rule, launch.direct_backend(x)
        bits = launch.empty_bits(part(x, spec.window)) if rule.saves == "bit" else None
        output, order = launch.forward(x, bits, seed, spec, backend)
        if spec.inplace:
            ctx.mark_dirty(x)

        if bits is not None:
            ctx.save_for_backward(bits)
        elif rule.saves == "output":
            ctx.save_for_backward(output)
        else:
            ctx.save_for_backward(x if input_copy is None else input_copy)
        # Not a saved tensor: a saved-tensor hook may round those, which would change the mask.
        ctx.seed = seed if rule.redraws else None
        ctx.spec, ctx.backend, ctx.order = spec, backend, order
        ctx.has_copy = input_copy is not None
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (saved,) = ctx.saved_tensors
        grad_input = launch.backward(
            grad, saved, ctx.seed, ctx.spec, ctx.backend, ctx.order, ctx.has_copy
        )
        if ctx.has_copy and ctx.needs_input_grad[1] and torch.compiler.is_compiling():
            # Compiled autograd adds the copy's gradient to the input's, and cannot add a None.
            return grad_input, torch.zeros_like(part(grad, ctx.spec.window)), None, None
        return grad_input, None, None, None
