"""What `lean` would free, worked out from a run without it.

This follows lean's table and limits, and simplifies the rest, so it is an estimate.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fusedlab.memory.books import Block, Books, Hold, Save
from fusedlab.observe import internals
from fusedlab.observe.calls import Call
from fusedlab.recompute.describe import SMALL
from fusedlab.recompute.release import MAX_DEPTH, MAX_STEPS, MAX_WORK
from fusedlab.recompute.rules import CHEAP, Kind

_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
# Where attention saves its dropout's noise, and then the scores that are left.
_NOISE, _DROPPED = ("MulBackward0", "other"), ("BmmBackward0", "self")


@dataclass(slots=True, eq=False)
class _Value:
    """The contents of a storage, from one write to the next."""

    bytes: int
    sources: list["_Value"] | None = None  # None if it is not cheap to compute again
    joins: int = 0  # how many joins it is a part of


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

    def before(self, call: Call) -> Before | None:
        """None where lean would step aside, or is at work already."""
        if call.kind != "op" or not torch.is_grad_enabled() or internals.has_saved_tensor_hooks():
            return None
        is_dropout = "dropout" in call.name and call.name != "native_dropout"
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
                made = self._begin(block, _sources(call, before, result))
        for at, hold in enumerate(holds):
            if hold.block not in self._now and hold.block not in arguments:
                self._begin(hold.block, self._inner_sources(call, before, holds[: at + 1], made))
            if value := self._now.get(hold.block):
                self._saved[hold.save] = value

    def freed_bytes(self, holds: list[Hold]) -> int:
        held = {self._saved.get(hold.save) for hold in holds}
        heights: dict[_Value, int] = {}  # of those that are freed
        parts: set[_Value] = set()  # of joins, and held in their place
        for value in self._made:
            if value in held and (needs := _needs(value, held, heights)) is not None:
                height = 1 + max((heights.get(each, 0) for each in needs), default=0)
                share = sum(each.bytes // each.joins for each in needs if each not in held)
                if height <= MAX_DEPTH and 2 * share <= value.bytes:
                    heights[value] = height
                    parts.update(needs - held)
        return max(sum(each.bytes for each in heights) - sum(each.bytes for each in parts), 0)

    def _begin(self, block: Block, sources: list[_Value] | None) -> _Value:
        value = self._now[block] = _Value(block.bytes, sources)
        self._made.append(value)
        return value

    def _inner_sources(
        self, call: Call, before: Before, holds: list[Hold], made: _Value | None
    ) -> list[_Value] | None:
        """For the last of these holds, which is on neither an argument nor the result."""
        hold = holds[-1]
        if before.kind is Kind.DROPOUT:
            return []  # a seed will do
        if call.name in _ATTENTION:
            slots = [(each.save.node, each.save.slot) for each in holds]
            return [] if _NOISE in slots and slots[-1] in (_NOISE, _DROPPED) else None
        if before.kind and made:
            return made.sources if hold.block.bytes * SMALL > made.bytes else None
        count = torch.Size(hold.save.shape).numel()  # autocast and matmul save copies of arguments
        pairs = zip(call.tensors, before.values, strict=True)
        return next(([value] for t, value in pairs if value and t.numel() == count), None)


def _sources(call: Call, before: Before, result: Tensor) -> list[_Value] | None:
    if before.kind is None:
        return None
    pairs = list(zip(call.tensors, before.values, strict=True))
    if before.kind is Kind.COPY:
        pairs = pairs[:1]
    elif before.kind is not Kind.JOIN:  # lean keeps a copy of a small operand
        pairs = [(t, value) for t, value in pairs if _span(t) * SMALL > result.numel()]
    sources = [value for _, value in pairs if value]
    if len(sources) < len(pairs):
        return None
    for source in sources * (before.kind is Kind.JOIN):
        source.joins += 1
    return sources


def _span(tensor: Tensor) -> int:
    """How many elements it has, counting those of an expanded dimension once."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.numel()
    return torch.Size(
        n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step
    ).numel()


def _needs(value: _Value, held: set[_Value | None], freed: dict[_Value, int]) -> set[_Value] | None:
    """The held values and the parts of joins from which it can be computed, within the limits."""
    needs, to_compute, work = set(), [value], 0
    for step in to_compute:
        work += step.bytes
        if step.sources is None or len(to_compute) > MAX_STEPS:
            return None
        for source in step.sources:
            if source in held or source.joins:
                needs.add(source)
                work += source.bytes * (source in freed)
            else:
                to_compute.append(source)
    return needs if work <= MAX_WORK * value.bytes else None
