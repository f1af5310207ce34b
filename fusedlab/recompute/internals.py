"""The private PyTorch APIs that only `lean` needs."""

from collections.abc import Callable
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention import SDPBackend

from fusedlab.observe import internals

_C: Any = torch._C
_OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_plain_kinds: dict[tuple[type, int], bool] = {}
version: Callable[[Tensor], int] = attrgetter("_version")  # of a plain tensor, and quickly


def tensors_on(storage: UntypedStorage) -> int:
    """How many tensors there are on a storage, wherever they are held."""
    return _C._storage_Use_Count(storage._cdata) - 1  # one use is `storage` itself


def is_plain(tensor: Tensor) -> bool:
    """Whether a storage, a shape and strides say all about the tensor. `estimate`'s fakes count."""
    kind = (type(tensor), _C._dispatch_keys(tensor).raw_repr())
    if (answer := _plain_kinds.get(kind)) is None:
        if type(tensor) in (Tensor, torch.nn.Parameter):
            is_dense = internals.has_values(tensor)
        else:
            is_dense = type(tensor) is FakeTensor and tensor.layout is torch.strided
        is_odd = tensor.is_inference() or tensor.is_conj() or tensor.is_neg()
        answer = _plain_kinds[kind] = is_dense and not is_odd
    return answer


def libraries_enabled() -> tuple[bool, bool]:
    """What `torch.backends` says of oneDNN and cuDNN, in a tenth of the time."""
    return _C._get_mkldnn_enabled(), _C._get_cudnn_enabled()


def is_any_autocast_on() -> bool:
    return _C._is_any_autocast_enabled()


def may_run_again_elsewhere() -> bool:
    """Whether this may be either forward pass of a checkpoint, or is being traced.

    A checkpoint of one kind sets hooks. The other kind is a Function, whose forward runs with
    forward-mode gradients off, and it runs its code again during backward.
    """
    return (
        internals.has_saved_tensor_hooks()
        or not _C._is_fwd_grad_enabled()
        or _C._current_graph_task_id() != -1
        or _C._is_tracing()
    )


def body_of(function: Any) -> Callable[..., Any]:
    """A function of `torch.nn.functional` that does not hand itself to a mode, but its calls."""
    scope = function.__globals__ | dict.fromkeys(_OVERRIDE_CHECKS, lambda *_: False)
    body = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def attends_in_plain_ops(*args: Any, **kwargs: Any) -> bool:
    """Whether `scaled_dot_product_attention` has no fused kernel for these arguments."""
    return torch._fused_sdp_choice(*args, **kwargs) == SDPBackend.MATH.value


def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """The first half of PyTorch's own attention: given empty values, it has no second half."""
    no_values = key.new_empty((*key.shape[:-1], 0))
    return torch._scaled_dot_product_attention_math(query, key, no_values, mask, **options)[1]
