"""Check a request, draw its seed, and choose the path that is right in the present mode."""

import torch
from torch import Tensor

from fusedlab.ops import eager, internals, shortcut, traced
from fusedlab.ops.checks import write_refusal
from fusedlab.ops.request import Request


def apply(x: Tensor, request: Request, seed: Tensor | None = None) -> Tensor:
    """Activate and drop. Unless one is given, the seed comes from torch's generator."""
    if plan := shortcut.plan_for(x, request):
        return plan.apply(x, _seed_for(x, request, seed), plan)
    recipe = request.recipe
    if x.layout != torch.strided or x.is_nested:
        # nn.TransformerEncoder passes nested tensors in evaluation, where nothing is dropped.
        if recipe.p > 0.0 or request.window:
            raise TypeError("input must be a dense tensor, but it is sparse or nested")
        return recipe.stock_activation(x, request.inplace)
    if request.inplace and (refusal := write_refusal(x)):
        raise RuntimeError(f"{refusal}. Nothing was written. Pass inplace=False, or a clone.")
    seed = _seed_for(x, request, seed)

    compiling = torch.compiler.is_compiling()
    if (
        (seed is None and _stock_will_do(x, request, compiling))
        or torch.jit.is_tracing()
        or internals.is_transformed()
        or (internals.is_exporting() if compiling else x.is_neg() or not internals.SHOWS_VIEWS)
    ):
        return traced.in_plain_ops(x, request, seed)
    return (traced.for_compiler if compiling else eager.run)(x, request, seed)


def _seed_for(x: Tensor, request: Request, given: Tensor | None) -> Tensor | None:
    if given is not None or request.recipe.p == 0.0:
        return given
    # A tensor, drawn out here: checkpoints and CUDA graphs replay that correctly, and the
    # compiler cannot merge two calls into one mask.
    return torch.randint(2**63 - 1, (), device=x.device)


def _stock_will_do(x: Tensor, request: Request, compiling: bool) -> bool:
    """With nothing to drop and no bit to save, PyTorch's own op is exact to the last bit."""
    records = x.requires_grad and torch.is_grad_enabled()
    return not (records and (request.recipe.rule.saves == "bit" or (compiling and request.inplace)))
