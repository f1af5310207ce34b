"""The private PyTorch APIs that only `lean` needs."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from fusedlab.observe import internals

_C: Any = torch._C
_OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_plain_kinds: dict[tuple[type, int], bool] = {}


def is_plain(tensor: Tensor) -> bool:
    """Whether a storage, a shape and strides say all about the tensor. `estimate`'s fakes count."""
    kind = (type(tensor), _C._dispatch_keys(tensor).raw_repr())
    if (answer := _plain_kinds.get(kind)) is None:
        if type(tensor) in (Tensor, torch.nn.Parameter):
            is_dense = internals.has_values(tensor)
        else:
            is_dense = type(tensor).__name__ == "FakeTensor" and tensor.layout is torch.strided
        is_odd = tensor.is_inference() or tensor.is_conj() or tensor.is_neg()
        answer = _plain_kinds[kind] = is_dense and not is_odd
    return answer


def detached(tensor: Tensor) -> Tensor:
    """An observer runs with Python dispatch off, where a fake tensor would become a meta tensor."""
    with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Python, False):
        return tensor.detach()


def as_fake(meta: Tensor, like: Any) -> Tensor:
    """A fake tensor on this one's storage. `set_` on a fake would leave the storage in a cache."""
    return type(like)(like.fake_mode, meta, like.fake_device)


def libraries_enabled() -> tuple[bool, bool]:
    """What `torch.backends` says of oneDNN and cuDNN, in a tenth of the time."""
    return _C._get_mkldnn_enabled(), _C._get_cudnn_enabled()


def kernel_choices() -> dict[Callable[[Any], object], Any]:
    """What picks the kernel of a matmul, a convolution or attention: each setter, and its value."""
    return {change: read() for read, change in _kernel_switches()}


def _switch(name: str, setter: str | None = None) -> tuple[Any, Any]:
    return getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{setter or name}")


@cache
def _kernel_switches() -> list[tuple[Any, Any]]:
    return [
        *(
            _switch(f"{kernel}_sdp_enabled", f"sdp_use_{kernel}")
            for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
        ),
        *map(
            _switch, ("sdp_priority_order", "math_sdp_allow_fp16_bf16_reduction", "nnpack_enabled")
        ),
        *map(_switch, ("cudnn_benchmark", "cudnn_deterministic", "mkldnn_deterministic")),
        _switch("cublas_allow_fp16_accumulation"),
        *(
            (
                partial(_C._get_fp32_precision_getter, *key),
                partial(_C._set_fp32_precision_setter, *key),
            )
            for key in product(("cuda", "mkldnn"), ("matmul", "conv"))
        ),
    ]


def dropout_probability(node: Any) -> float:
    """Of a NativeDropoutBackward0."""
    return node._saved_p


def may_be_in_checkpoint() -> bool:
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


def keeps_graph() -> bool:
    """Whether the backward pass that is running has `retain_graph`."""
    return _C._autograd._get_current_graph_task_keep_graph()


def body_of(function: Any) -> Callable[..., Any]:
    """A function of `torch.nn.functional` that does not hand itself to a mode, but its calls."""
    scope = function.__globals__ | dict.fromkeys(_OVERRIDE_CHECKS, lambda *_: False)
    body = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body
