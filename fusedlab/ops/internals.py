"""The private PyTorch APIs that the ops need.

Any release may drop one. Each function then gives the answer that leads to a public, slower path.
"""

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


def unwritable_view(view: Tensor) -> str | None:
    """Why autograd could not follow a write through this view, if it could not."""
    try:
        return _VIEW_ORIGINS.get(torch._C._autograd._get_creation_meta(view).name)
    except AttributeError:
        return None


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. PyTorch 2.11's public check is true under compile too."""
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is active."""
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


def has_dispatch_mode() -> bool:
    """Whether a dispatch mode, such as fake tensors or a tracer, has to see every op."""
    try:
        return torch._C._len_torch_dispatch_stack() > 0
    except AttributeError:
        return True
