"""What `lean` would free, worked out from a run without it.

This follows lean's table and limits, and simplifies the rest, so it is an estimate.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fusedlab.memory.books import Block, Books, Hold, Save
from fusedlab.observe import internals
from fusedlab.observe.calls import Call
from fusedlab.recompute.describe import SMALL
from fusedlab.recompute.pooling import index_dtype
from fusedlab.recompute.release import MAX_DEPTH, MAX_STEPS, MAX_WORK, is_negligible
from fusedlab.recompute.rules import CHEAP, Kind

_DROPOUTS = ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
# Where attention saves its dropout's noise, and then the scores that are left.
_NOISE, _DROPPED = ("MulBackward0", "other"), ("BmmBackward0", "self")


@dataclass(slots=True, eq=False)
class _Value:
    """The contents of a storage, from one write to the next."""

    bytes: int
    sources: list["_Value"] | None = None  # None if it is not cheap to compute again
    wholes: int = 0  # how many joins and enlargements it is a part of
    copied: int = 0  # the bytes that lean would keep in its place


@dataclass(slots=True)
class Before:
    """What has to be known of a call before it writes."""

    kind: Kind | None
    version: int | None
    values: list[_Value | None] = field(default_factory=list)


class Forecast:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._now: dict[Block | None, _Value] = {}
        self._saved: dict[Save, _Value] = {}
        self._made: list[_Value] = []
        self._largest = 0

    def before(self, call: Call) -> Before | None:
        """None where lean would step aside, or is at work already."""
        if call.kind != "op" or not torch.is_grad_enabled() or internals.has_saved_tensor_hooks():
            return None
        is_dropout = call.name.rstrip("_123d") in _DROPOUTS
        kind = Kind.DROPOUT if is_dropout else CHEAP.get(call.func)
        version = internals.version(call.tensors[0]) if call.tensors else None
        return Before(kind, version, [self._now.get(self._books.block(t)) for t in call.tensors])

    def after(self, call: Call, before: Before, results: list[Tensor], holds: list[Hold]) -> None:
        arguments = list(map(self._books.block, call.tensors))
        is_written = call.tensors and internals.version(call.tensors[0]) != before.version
        made = None
        for result in results:
            block = self._books.block(result)
            if block and (block not in arguments or (is_written and block is arguments[0])):
                made = self._begin(block, None)
                if before.kind and not is_negligible(block.bytes, self._largest):
                    _describe(made, call, before, result)
        for at, hold in enumerate(holds):
            if hold.block not in self._now and hold.block not in arguments:
                self._note_inner(call, before, holds[: at + 1], made)
            if value := self._now.get(hold.block):
                self._saved[hold.save] = value
                self._largest = max(self._largest, value.bytes)

    def freed_bytes(self, holds: list[Hold]) -> int:
        held = {self._saved.get(hold.save) for hold in holds}
        heights: dict[_Value, int] = {}  # of those that are freed
        parts: set[_Value] = set()  # held in the place of their wholes
        freed = 0
        for value in self._made:
            if not (value in held or value.wholes) or not (plan := _plan(value, held, heights)):
                continue
            needs, copied = plan
            height = 1 + max((heights.get(each, 0) for each in needs), default=0)
            extra = {each for each in needs - held if each not in heights}
            share = copied + sum(each.bytes // each.wholes for each in extra)
            if height <= MAX_DEPTH and 2 * share <= value.bytes:
                heights[value] = height
                freed += value.bytes * (value in held) - copied
                parts.update(extra)
        return max(freed - _bytes(parts), 0)

    def _begin(self, block: Block, sources: list[_Value] | None) -> _Value:
        value = self._now[block] = _Value(block.bytes, sources)
        self._made.append(value)
        return value

    def _note_inner(
        self, call: Call, before: Before, holds: list[Hold], made: _Value | None
    ) -> None:
        """For the last of these holds, which is on neither an argument nor the result."""
        hold = holds[-1]
        is_written = made and made in map(self._now.get, map(self._books.block, call.tensors))
        if before.kind is Kind.ACTIVATION and is_written and (original := before.values[0]):
            self._now[hold.block] = original  # a copy of what it overwrote
            return
        value, count = self._begin(hold.block, None), torch.Size(hold.save.shape).numel()
        if before.kind is Kind.DROPOUT:
            value.sources = []  # a seed will do
        elif call.name in _ATTENTION:
            slots = [(each.save.node, each.save.slot) for each in holds]
            value.sources = [] if _NOISE in slots and slots[-1] in (_NOISE, _DROPPED) else None
        elif before.kind is Kind.MAX_POOLING and hold.save.dtype is torch.int64:
            if made and not is_negligible(made.bytes, self._largest):
                value.sources = []
                value.copied = count * index_dtype(call.tensors[0], call.name).itemsize
        elif before.kind and made:
            value.sources = made.sources if value.bytes * SMALL > made.bytes else None
        else:  # autocast and matmul save copies of arguments
            pairs = zip(call.tensors, before.values, strict=True)
            for tensor, source in pairs:
                may_copy = tensor.dtype != hold.save.dtype or call.name in ("matmul", "linear")
                if source and may_copy and tensor.numel() == count:
                    value.sources = [source]
                    break


def _describe(value: _Value, call: Call, before: Before, result: Tensor) -> None:
    pairs = list(zip(call.tensors, before.values, strict=True))
    sources = []
    for tensor, source in pairs[:1] if before.kind is Kind.COPY else pairs:
        if before.kind is not Kind.JOIN and _span(tensor) * SMALL <= result.numel():
            value.copied += _span(tensor) * tensor.itemsize
        elif source:
            sources.append(source)
        else:
            return
    value.sources = sources
    is_enlargement = before.kind is Kind.REARRANGEMENT and 2 * _bytes(sources) <= value.bytes
    if before.kind is Kind.JOIN or is_enlargement:
        for source in sources:
            source.wholes += 1


def _bytes(values: Iterable[_Value]) -> int:
    return sum(value.bytes for value in values)


def _span(tensor: Tensor) -> int:
    """How many elements it has, counting those of an expanded dimension once."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.numel()
    return torch.Size(
        n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step
    ).numel()


def _plan(
    value: _Value, held: set[_Value | None], freed: dict[_Value, int]
) -> tuple[set[_Value], int] | None:
    """The held values and parts from which it can be computed, and the bytes of copied operands."""
    needs, to_compute = set(), [value]
    for step in to_compute:
        if step.sources is None or len(to_compute) > MAX_STEPS:
            return None
        for source in step.sources:
            if source in held or source.wholes:
                needs.add(source)
            else:
                to_compute.append(source)
    if _bytes([*to_compute, *(each for each in needs if each in freed)]) > MAX_WORK * value.bytes:
        return None
    return needs, sum(step.copied for step in to_compute)
