"""Which calls `lean` may recompute, and how closely it follows each kind of call.

To add a rule, put the call's name in `_NAMES`. It belongs there if it costs about one pass over its
tensors, and gives the same bits and strides each time, with or without gradients. A name stands for
the function, the method and their in-place forms. Then add a row to `LAYERS` in
`tests/recompute/test_rules.py`, which compares it with stock PyTorch.

A call in `_BUDGET_NAMES` is recomputed only to meet a budget. It may cost more, and its bits may
depend on which arguments need gradients. Its row goes in `tests/recompute/test_budget.py`.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedlab.observe.calls import BACKWARDS, op_name
from fusedlab.observe.storages import EXPORTS, may_write_uncounted


class OpKind(Enum):
    ACTIVATION = auto()
    NORM = auto()
    ARITHMETIC = auto()
    REARRANGEMENT = auto()
    MAX_POOLING = auto()
    JOIN = auto()
    COPY = auto()
    DROPOUT = auto()  # never run again: its mask is held as bits
    PRODUCT = auto()
    OTHER = auto()


_NAMES = {
    OpKind.ACTIVATION: "relu relu6 hardtanh leaky_relu prelu threshold elu selu celu gelu silu "
    "mish sigmoid tanh hardswish hardsigmoid logsigmoid softplus softsign glu softmax log_softmax",
    OpKind.NORM: "layer_norm rms_norm group_norm batch_norm instance_norm normalize",
    OpKind.ARITHMETIC: "add sub __rsub__ mul div neg addcmul pow __pow__ square sqrt rsqrt exp erf "
    "log log1p expm1 sin cos reciprocal abs clamp clamp_min clamp_max clip maximum minimum lerp "
    "where masked_fill",
    OpKind.REARRANGEMENT: "pad roll flip reshape flatten repeat repeat_interleave interpolate "
    "pixel_shuffle avg_pool1d avg_pool2d avg_pool3d "
    "__getitem__ index_select gather",
    OpKind.MAX_POOLING: "max_pool1d max_pool2d max_pool3d",
    OpKind.JOIN: "cat concat stack",
    OpKind.COPY: "clone contiguous to type_as float half bfloat16",
    OpKind.DROPOUT: "dropout dropout1d dropout2d dropout3d feature_dropout alpha_dropout "
    "feature_alpha_dropout",
}
_BUDGET_NAMES = {
    OpKind.PRODUCT: "linear matmul __matmul__ mm bmm addmm baddbmm einsum conv1d conv2d conv3d "
    "conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention _grouped_mm",
    OpKind.OTHER: "sum mean var std amax amin logsumexp adaptive_avg_pool1d adaptive_avg_pool2d "
    "adaptive_avg_pool3d unfold fold grid_sample pixel_unshuffle tril triu __rdiv__ "
    "embedding "
    "eq ne lt le gt ge __eq__ __invert__ __and__ __or__ logical_not bool double "
    "zeros ones full arange zeros_like ones_like full_like new_zeros new_ones new_full",
}


def _functions(table: dict[OpKind, str]) -> dict[Callable[..., Any], OpKind]:
    return {
        function: kind
        for kind, names in table.items()
        for name in names.split()
        for owner in ((functional, torch, Tensor) if kind is not OpKind.NORM else (functional,))
        for form in (name, f"{name}_")
        if callable(function := getattr(owner, form, None))
    }


CHEAP, FOR_BUDGET = _functions(_NAMES), _functions(_BUDGET_NAMES)
# These have a dropout inside.
ATTENTION = (functional.scaled_dot_product_attention, functional.multi_head_attention_forward)


def product_flops(name: str, tensors: list[Tensor], result: Tensor) -> float:
    """What a call of kind PRODUCT costs. It only orders the candidates, so it may be rough."""
    first, second = tensors[0], tensors[min(1, len(tensors) - 1)]
    if name == "scaled_dot_product_attention":
        terms: float = 2 * second.shape[-2]
    elif name.startswith("conv"):
        return 2 * (first if "transpose" in name else result).numel() * second.shape[1:].numel()
    elif name == "einsum":
        terms = (first.numel() * second.numel() / result.numel()) ** 0.5
    else:
        terms = (second if name in ("addmm", "baddbmm") else first).shape[-1:].numel()
    return 2 * terms * result.numel()


class CallKind(Enum):
    """Tracking a call takes time, so `lean` tracks as few as it can."""

    IGNORED = auto()
    BACKWARD = auto()
    UNSAFE = auto()  # it runs as it is, and none of its tensors is trusted afterwards
    COMPOSITE = auto()  # the calls that it makes are tracked
    TRACKED = auto()
    TRACKED_IF_COPY = auto()
    LOSS = auto()  # tracked, and `loss.py` may take its place


# These only ever make a view: they save nothing, and write nothing.
_VIEWS = frozenset(
    {"view", "view_as", "expand", "expand_as", "transpose", "permute", "t", ".T", ".mT", "detach"}
    | {"squeeze", "unsqueeze", "unflatten", "chunk", "split", "unbind", "select"}
)
# Nor do these, but now and then they make a copy.
_VIEW_OR_COPY = frozenset(
    {Tensor.reshape, Tensor.flatten, Tensor.contiguous}
    | {Tensor.to, Tensor.type_as, Tensor.float, Tensor.half, Tensor.bfloat16}
)
# Collectives and custom operators may write to any argument, with no version bump.
_OPAQUE_MODULES = ("torch.distributed", "torch._ops", "torch.ops", "torch._higher_order_ops")
_SLICING = frozenset({int, slice, type(None), type(...)})

Arguments = tuple[Any, ...]


def classify(
    func: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]
) -> tuple[str, CallKind]:
    """The call's name and kind."""
    name, kind, is_ignored = _classify(func)
    return name, CallKind.IGNORED if is_ignored and is_ignored(args, kwargs) else kind


@lru_cache(maxsize=4096)
def _classify(func: Callable[..., Any]) -> tuple[str, CallKind, Callable[..., bool] | None]:
    name = op_name(func) or ""
    is_opaque = (getattr(func, "__module__", None) or "").startswith(_OPAQUE_MODULES)
    if is_opaque or name in EXPORTS or (may_write_uncounted(name) and func not in CHEAP):
        kind = CallKind.UNSAFE
    elif not name or name in _VIEWS:
        kind = CallKind.IGNORED
    elif func in BACKWARDS:
        kind = CallKind.BACKWARD
    elif func is functional.multi_head_attention_forward:
        kind = CallKind.COMPOSITE
    elif func is functional.cross_entropy:
        kind = CallKind.LOSS
    elif func in _VIEW_OR_COPY:
        kind = CallKind.TRACKED_IF_COPY
    else:
        kind = CallKind.TRACKED
    return name, kind, _IGNORED_IF.get(func)


def _drops_nothing(args: Arguments, kwargs: dict[str, Any]) -> bool:
    """Such a dropout returns its input, and many models are full of them."""
    p = kwargs.get("p")
    return kwargs.get("training") is False or (type(p) is float and p == 0.0)


def _only_slices(args: Arguments, kwargs: dict[str, Any]) -> bool:
    index = args[1]
    return _SLICING.issuperset(map(type, index if type(index) is tuple else (index,)))


def _only_counts(args: Arguments, kwargs: dict[str, Any]) -> bool:
    """As each batch norm counts its batches. A write to a tracked storage is noticed anyway."""
    return type(args[-1]) is int and len(args) == 2 and args[0].dim() == 0


_IGNORED_IF: dict[Callable[..., Any], Callable[..., bool]] = {
    functional.dropout: _drops_nothing,
    Tensor.__getitem__: _only_slices,
    Tensor.add_: _only_counts,
}
