"""What `lean` does with each kind of call. Noting one takes time, so it notes as few as it can."""

from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedlab.observe.calls import op_name
from fusedlab.recompute import dropout
from fusedlab.recompute.attention import attention
from fusedlab.recompute.rules import may_write_unseen

IdleTest = Callable[[tuple[Any, ...], dict[str, Any]], bool]

STAND_INS = dropout.STAND_INS | {functional.scaled_dot_product_attention: attention}
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# A mode would see each of these as one call, and not the dropout in it.
_LOOKED_INTO = frozenset(
    {functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d}
    | {functional.alpha_dropout, functional.feature_alpha_dropout}
    | {functional.multi_head_attention_forward}
)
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
_SLICING = frozenset({int, slice, type(None), type(...)})


class Treatment(Enum):
    PASS = auto()
    BACKWARD = auto()
    ASIDE = auto()  # run it as it is, and trust none of its tensors afterwards
    LOOK_INTO = auto()
    NOTE = auto()
    NOTE_IF_COPY = auto()


@lru_cache(maxsize=4096)
def treatment_of(func: Callable[..., Any]) -> tuple[str, Treatment, IdleTest | None]:
    """Its name, its treatment, and a test for the arguments with which it may just pass."""
    name = op_name(func)
    if may_write_unseen(name, func):
        treatment = Treatment.ASIDE
    elif name is None or name in _VIEWS:
        treatment = Treatment.PASS
    elif func in _BACKWARDS:
        treatment = Treatment.BACKWARD
    elif func in STAND_INS or func in _LOOKED_INTO:
        treatment = Treatment.LOOK_INTO
    elif func in _VIEW_OR_COPY:
        treatment = Treatment.NOTE_IF_COPY
    else:
        treatment = Treatment.NOTE
    return name or "", treatment, _IDLE_IF.get(func)


def _is_off(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Such a dropout returns its input, and many models are full of them."""
    p = kwargs.get("p")
    return kwargs.get("training") is False or (type(p) is float and p == 0.0)


def _only_slices(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    index = args[1]
    return _SLICING.issuperset(map(type, index if type(index) is tuple else (index,)))


def _only_counts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """As each batch norm counts its batches. If that is a write to a value, its counter tells."""
    return type(args[-1]) is int and len(args) == 2 and args[0].dim() == 0


_IDLE_IF: dict[Callable[..., Any], IdleTest] = {
    functional.dropout: _is_off,
    Tensor.__getitem__: _only_slices,
    Tensor.add_: _only_counts,
}
