"""A short cut for the usual call in training: a whole, contiguous CPU tensor that nobody watches.

On a small tensor, the questions that `eager.py` asks take far longer than the kernels. This path
only recognises the usual case. Every other case, and so every error, is left to that file.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedlab.ops import backends, eager, internals
from fusedlab.ops.checks import is_recorded
from fusedlab.ops.operands import bytes_for_bits, is_memory
from fusedlab.ops.request import Request

_BACKEND, _CPU = "numba", torch.device("cpu")


class Plan:
    """All that follows from a request and a dtype."""

    def __init__(self, request: Request, dtype: torch.dtype) -> None:
        self.request, self.rule = request, request.recipe.rule
        self.apply = internals.bare_apply(FusedActDropout)
        self._prepare = functools.partial(backends.load(_BACKEND).prepared, request.recipe, dtype)
        self.forward = self._prepare("forward", draws=True)

    @functools.cached_property
    def backward(self) -> Callable[..., None]:  # compiled only once it is needed
        return self._prepare("backward", draws=self.rule.redraws)


def plan_for(x: Tensor, request: Request) -> Plan | None:
    """None unless this is the usual call."""
    if (
        not torch.compiler.is_compiling()
        and is_recorded(x)
        and not internals.is_watched()
        and _is_plain(x, is_gradient=False)
        and not (request.inplace and (x.is_leaf or internals.may_be_view(x)))
    ):
        return _plan(request, x.dtype, backends.forced.get())
    return None


@functools.lru_cache(maxsize=256)
def _plan(request: Request, dtype: torch.dtype, forced: str | None) -> Plan | None:
    recipe, inplace, channelwise, window = request
    needs_spare = inplace and recipe.rule.saves == "input"
    stock_will_do = recipe.p == 0.0 and recipe.rule.saves != "bit"
    if channelwise or window or needs_spare or stock_will_do:
        return None
    return Plan(request, dtype) if backends.choose(_CPU, dtype, forced) == _BACKEND else None


class FusedActDropout(torch.autograd.Function):
    """It saves what its namesake in `eager.py` saves, so that backward can take either path."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, seed: Tensor | None, plan: Plan) -> Tensor:
        inplace, rule = plan.request.inplace, plan.rule
        output = x if inplace else torch.empty_like(x)
        if rule.saves == "bit":
            saved = x.new_empty(bytes_for_bits(x.numel()), dtype=torch.uint8)
            plan.forward(x, output, saved, seed)
        else:
            saved = x if rule.saves == "input" else output
            plan.forward(x, output, None, seed)
        if inplace:
            ctx.mark_dirty(x)
        ctx.save_for_backward(saved)
        expected = x.shape, x.dtype, saved.shape, saved.dtype
        ctx.notes = plan, seed if rule.redraws else None, expected
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        plan, seed, expected = ctx.notes
        (saved,) = ctx.saved_tensors
        if (
            not (torch.compiler.is_compiling() or torch.is_grad_enabled() or internals.is_watched())
            and _is_plain(grad, is_gradient=True)
            and _is_plain(saved, is_gradient=False)
            and (grad.shape, grad.dtype, saved.shape, saved.dtype) == expected
        ):
            result = torch.empty_like(grad, memory_format=torch.contiguous_format)
            plan.backward(grad, result, saved, seed)
        else:
            result = eager.gradient(grad, saved, plan.request, _BACKEND, seed)
        return result, None, None


def _is_plain(x: Tensor, *, is_gradient: bool) -> bool:
    is_dense = type(x) is Tensor and x.is_cpu and x.layout is torch.strided and not x.is_nested
    return is_dense and x.is_contiguous() and is_memory(x, is_gradient=is_gradient)
