"""PyTorch's dropouts, with a mask that our kernel draws from a seed.

The arithmetic stays PyTorch's own, so the values, strides and gradients are stock's for that mask.
The noise is saved as in stock, and then freed like any other result of a cheap call.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from fusedlab.ops.backends import backend_for
from fusedlab.ops.dispatch import apply
from fusedlab.ops.spec import DTYPES, make_spec
from fusedlab.recompute.steps import View, view_of

_SELU_LIMIT = 1.7580993408473766  # minus the value to which alpha dropout sets what it drops


def has_kernel(x: Tensor, p: object) -> bool:
    """Whether there is a mask to draw, and a fast kernel to draw it."""
    is_random = isinstance(p, float) and 0.0 < p < 1.0 and x.numel() > 0
    return is_random and x.dtype in DTYPES and backend_for(x) != "reference"


def dropped(x: Tensor, seed: Tensor, p: float, inplace: bool = False) -> Tensor:
    """Dropout on our kernel. The same seed and the same strides give the same mask."""
    if has_torch_function_unary(x):
        return handle_torch_function(dropped, (x,), x, seed, p, inplace)
    return apply(x, make_spec("identity", p, inplace=inplace), seed)


def dropout_noise(seed: Tensor, view: View, dtype: torch.dtype, p: float, scaled: bool) -> Tensor:
    """What `bernoulli_(1 - p)` would give, and if `scaled`, divided by 1 - p."""
    if has_torch_function_unary(seed):
        return handle_torch_function(dropout_noise, (seed,), seed, view, dtype, p, scaled)
    shape, strides, _ = view
    ones = seed.new_empty_strided(shape, strides, dtype=dtype).fill_(1.0)
    keep = dropped(ones, seed, p, inplace=True).clamp_max_(1.0)
    return keep.div_(1.0 - p) if scaled else keep


def _dropout(
    input: Tensor,
    p: float,
    train: bool,
    *,
    inplace: bool,
    channelwise: bool,
    alpha: bool,
) -> Tensor:
    if not (train and has_kernel(input, p)) or (channelwise and input.dim() < 2):
        return NotImplemented
    seed = torch.randint(2**63 - 1, (), device=input.device)
    if input.is_cuda and not (inplace or channelwise or alpha):
        return dropped(input, seed, p)  # stock is one kernel there too
    if channelwise:
        like = input.new_empty((*input.shape[:2], *[1] * (input.dim() - 2)))
    else:
        like = torch.empty_like(input)
    view = view_of(like)
    del like
    keep = dropout_noise(seed, view, input.dtype, p, scaled=not alpha)
    multiply = Tensor.mul_ if inplace else Tensor.mul
    if not alpha:
        return multiply(input, keep)
    a = 1.0 / math.sqrt((_SELU_LIMIT * _SELU_LIMIT * p + 1) * (1 - p))
    b = keep.add(-1).mul_(_SELU_LIMIT * a).add_(_SELU_LIMIT * a * p)
    return multiply(input, keep.mul_(a)).add_(b)


# Each returns NotImplemented where PyTorch's own function has to run.
STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    getattr(torch, f"{feature}{alpha}dropout{write}"): partial(
        _dropout, inplace=bool(write), channelwise=bool(feature), alpha=bool(alpha)
    )
    for feature in ("", "feature_")
    for alpha in ("", "alpha_")
    for write in ("", "_")
}
