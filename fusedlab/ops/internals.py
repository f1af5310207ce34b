"""The private PyTorch APIs that the ops need.

Any release may drop one. Each function then gives the answer that leads to a public, slower path.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_VIEW_ORIGINS = {
    "MULTI_OUTPUT_NODE": "is one of several views that one function (split, chunk, unbind) made",
    "NO_GRAD_MODE": "is a view that was made under no_grad",
    "INFERENCE_MODE": "is a view that was made in inference mode",
    "IN_CUSTOM_FUNCTION": "is a view that a custom Function or a backward hook made",
}
_engine = getattr(torch._C, "_autograd", None)
# Whether `base_of` and `unwritable_view` can tell. If not, PyTorch has to do every write itself.
SHOWS_VIEWS = hasattr(Tensor, "_base") and hasattr(_engine, "_get_creation_meta")


def base_of(x: Tensor) -> Tensor:
    """The tensor that x is a view of, or x itself if it is no view."""
    base = getattr(x, "_base", None)
    return x if base is None else base


def may_be_view(x: Tensor) -> bool:
    return getattr(x, "_base", x) is not None


def unwritable_view(view: Tensor) -> str | None:
    """Why autograd could not follow a write through this view, if it could not."""
    try:
        return _VIEW_ORIGINS.get(torch._C._autograd._get_creation_meta(view).name)
    except AttributeError:
        return None


def is_exporting() -> bool:
    """In PyTorch 2.11, the public function is true under `torch.compile` as well."""
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    try:
        in_forward_mode = torch.autograd.forward_ad._current_level >= 0
        return in_forward_mode or torch._C._are_functorch_transforms_active()
    except AttributeError:
        return True


def is_batched(x: Tensor) -> bool:
    """Whether x stands for many gradients at once, as in a vectorised Jacobian."""
    try:
        return not torch._C._has_storage(x)
    except AttributeError:
        return True


def is_intercepted() -> bool:
    """Whether a dispatch mode, such as fake tensors or a tracer, has to see every op."""
    try:
        return torch._C._len_torch_dispatch_stack() > 0
    except AttributeError:
        return True


def is_watched() -> bool:
    """Whether any transform, dispatch mode or trace is at work, in one quick call."""
    try:
        return (
            torch.autograd.forward_ad._current_level >= 0
            or torch._C._are_functorch_transforms_active()
            or torch._C._len_torch_dispatch_stack() > 0
            or torch._C._is_tracing()
        )
    except AttributeError:
        return True


def bare_apply(function: Any) -> Callable[..., Tensor]:
    """`function.apply` without its slow Python wrapper, which serves torch.func alone."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def apply_directly(function: Any, x: Tensor, *rest: object) -> Tensor:
    """`function.apply` with no torch.func at work, though x may be left over from it."""
    try:
        x = torch._C._functorch.unwrap_if_dead(x)
    except AttributeError:
        return function.apply(x, *rest)
    return bare_apply(function)(x, *rest)
