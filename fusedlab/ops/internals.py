"""The private PyTorch APIs that the ops need."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_VIEW_ORIGINS = {
    "MULTI_OUTPUT_NODE": "is one of several views that one function (split, chunk, unbind) made",
    "NO_GRAD_MODE": "is a view that was made under no_grad",
    "INFERENCE_MODE": "is a view that was made in inference mode",
    "IN_CUSTOM_FUNCTION": "is a view that a custom Function or a backward hook made",
}


def base_of(x: Tensor) -> Tensor:
    """The tensor that x is a view of, or x itself if it is no view."""
    return x if x._base is None else x._base


def unwritable_view(view: Tensor) -> str | None:
    """Why autograd could not follow a write through this view, if it could not."""
    return _VIEW_ORIGINS.get(torch._C._autograd._get_creation_meta(view).name)


def is_exporting() -> bool:
    """In PyTorch 2.11, `torch.compiler.is_exporting()` is true under `torch.compile` as well."""
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def apply_directly(function: Any, x: Tensor, *rest: object) -> Tensor:
    """`function.apply` with no torch.func at work. Its Python wrapper is slow for small tensors."""
    if torch.compiler.is_compiling():
        return function.apply(x, *rest)
    apply = super(torch.autograd.Function, function).apply
    return apply(torch._C._functorch.unwrap_if_dead(x), *rest)


def is_batched(x: Tensor) -> bool:
    """Whether x stands for many gradients at once, as in a vectorised Jacobian."""
    return not torch._C._has_storage(x)


def is_intercepted() -> bool:
    """Whether a dispatch mode, such as fake tensors or a tracer, has to see every op."""
    return torch._C._len_torch_dispatch_stack() > 0
