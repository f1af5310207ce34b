"""The calls that `lean` may repeat in backward. None is a matmul or a convolution.

A call belongs here if it costs about one pass over its tensors, and gives the same bits and strides
each time, with or without gradients.
Each name stands for the function, the method and their in-place forms.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedlab.recompute import dropout


class Kind(Enum):
    ACTIVATION = auto()
    NORM = auto()
    ARITHMETIC = auto()
    REARRANGEMENT = auto()
    MAX_POOLING = auto()
    JOIN = auto()
    COPY = auto()
    DROPOUT = auto()


_NAMES = {
    Kind.ACTIVATION: "relu relu6 hardtanh leaky_relu prelu threshold elu selu celu gelu silu mish "
    "sigmoid tanh hardswish hardsigmoid logsigmoid softplus softsign glu softmax log_softmax",
    Kind.NORM: "layer_norm rms_norm group_norm batch_norm instance_norm normalize",
    Kind.ARITHMETIC: "add sub __rsub__ mul div neg addcmul pow __pow__ square sqrt rsqrt exp erf "
    "log log1p expm1 sin cos reciprocal abs clamp clamp_min clamp_max clip maximum minimum lerp "
    "where masked_fill",
    Kind.REARRANGEMENT: "pad roll flip reshape flatten repeat repeat_interleave interpolate "
    "pixel_shuffle avg_pool1d avg_pool2d avg_pool3d "
    "__getitem__ index_select gather",
    Kind.MAX_POOLING: "max_pool1d max_pool2d max_pool3d",
    Kind.JOIN: "cat concat stack",
    Kind.COPY: "clone contiguous to type_as float half bfloat16",
}

CHEAP: dict[Callable[..., Any], Kind] = {
    function: kind
    for kind, names in _NAMES.items()
    for name in names.split()
    for owner in ((functional, torch, Tensor) if kind is not Kind.NORM else (functional,))
    for form in (name, f"{name}_")
    if callable(function := getattr(owner, form, None))
} | dict.fromkeys((dropout.dropout_noise, dropout.dropped), Kind.DROPOUT)

# After one of these, a tensor's memory can be written with no change to its version.
_ESCAPES = frozenset(
    {".data", ".data =", "numpy", "__array__", "__dlpack__", "data_ptr", "__reduce_ex__", "set_"}
    | {"untyped_storage", "storage", "_typed_storage", "share_memory_", "apply_", "map_", "map2_"}
    | {"unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"}
)
# The kernels of optimizers and observers, and those that update running statistics, count no write.
_UNCOUNTED = ("_fused_", "fused_moving_avg", "batch_norm")
_CUDA_POINTER = Tensor.__cuda_array_interface__.__get__
# Collectives and custom operators need not count their writes either.
_OPAQUE_MODULES = ("torch.distributed", "torch._ops", "torch.ops", "torch._higher_order_ops")


def may_write_unseen(name: str | None, func: Callable[..., Any]) -> bool:
    module = getattr(func, "__module__", None) or ""
    if name in _ESCAPES or func == _CUDA_POINTER or module.startswith(_OPAQUE_MODULES):
        return True
    if func in CHEAP or name == "_fused_sdp_choice":  # it only asks which kernel attention takes
        return False
    return any(part in (name or "") for part in _UNCOUNTED)
