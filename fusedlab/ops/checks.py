"""Refusals that come before anything is written. `mark_dirty` would object only afterwards."""

import torch
from torch import Tensor

from fusedlab.ops import internals
from fusedlab.ops.layout import may_overlap

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"input must be a tensor, but got {type(x).__name__}")
    if x.dtype not in DTYPES:
        raise TypeError(
            "input must be a floating point tensor (float16, bfloat16, float32 or float64), "
            f"but got {x.dtype}"
        )


def is_recorded(x: Tensor) -> bool:
    """Whether autograd follows an eager op on x. In inference mode, `enable_grad` is not enough."""
    return x.requires_grad and torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def write_refusal(x: Tensor) -> str | None:
    """Why x may not be overwritten, or None if it may."""
    if not x.is_contiguous() and may_overlap(x):
        return (
            "the input's elements overlap in memory (as after expand or unfold), "
            "so it cannot be written in place"
        )
    if torch.compiler.is_compiling():
        return None  # a compiled write is a copy_, which makes the other checks itself
    if x.is_inference() and not torch.is_inference_mode_enabled():
        return "Inplace update to inference tensor outside InferenceMode is not allowed"
    if not is_recorded(x):
        return None
    base = internals.base_of(x)
    if base is not x:
        if origin := internals.unwritable_view(x):
            return f"the input {origin}, and is being modified inplace, which autograd forbids"
        if base.is_leaf:
            return (
                "a view of a leaf Variable that requires grad "
                "is being used in an in-place operation"
            )
    if x.is_leaf:
        return "a leaf Variable that requires grad is being used in an in-place operation"
    return None
