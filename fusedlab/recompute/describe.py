"""Turn a cheap call into a step, with a source for each of its tensors."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusedlab.recompute import norms, pooling
from fusedlab.recompute.call import Known, SavingCall
from fusedlab.recompute.release import MAX_STEPS
from fusedlab.recompute.report import Entry, Fate
from fusedlab.recompute.rules import Kind
from fusedlab.recompute.settings import Settings, autocast_dtype
from fusedlab.recompute.steps import Slot, Step, as_it_is, convert, snapshot, span_of, view_of
from fusedlab.recompute.values import Value

SMALL = 8  # an operand this many times smaller than the result is copied, and may then be written
_CONSTANTS = (int, float, str, type(None), torch.dtype, torch.device, torch.memory_format)


def describe_result(
    value: Value, result: Tensor, call: SavingCall, kind: Kind, writes: bool
) -> None:
    if kind is Kind.COPY:
        describe_copy(value, result, call.tensors[0], call.known)
    elif call.func in norms.WITH_STATISTICS:
        func, kwargs, constants = norms.to_repeat(call)
        _Operands(result, call.known, constants=constants).describe(value, func, (), kwargs)
    elif call.name == "prelu" and autocast_dtype(result.device.type):
        return  # it may have read an older weight, from autocast's cache
    elif call.kwargs.get("out") is None and (not writes or result is call.tensors[0]):
        _Operands(result, call.known, writes).describe(value, call.func, call.args, call.kwargs)


def describe_pooling(
    value: Value, result: Tensor, of_indices: Value, indices: Tensor, call: SavingCall
) -> None:
    x = call.tensors[0]
    narrow = indices.to(pooling.index_dtype(x, call.name))
    widening = (narrow, indices.stride(), indices.dtype)
    _Operands(indices, {}, constants=[narrow]).describe(of_indices, convert, widening, {})
    picking = (x, indices, pooling.pooled_dims(call.name), view_of(result), result.dtype)
    known = call.known | {id(indices): of_indices}
    _Operands(result, known).describe(value, pooling.picked, picking, {})


def can_repeat_inner(nbytes: int, result: Value, call: SavingCall) -> bool:
    """Whether something that a call saved on the way to its result is worth repeating the call."""
    if nbytes * SMALL <= result.entry.nbytes or call.func in norms.WITH_STATISTICS:
        return False
    return result.step is not None and not result.step.writes


def describe_inner(value: Value, index: int, result: Value) -> None:
    assert result.step is not None
    value.step, value.sources = replace(result.step, inner=index), result.sources


def describe_copy(value: Value, copy: Tensor, original: Tensor, known: Known) -> None:
    if _is_twin(copy, original):
        _Operands(copy, known, writes=True).describe(value, as_it_is, (original,), {})
    elif copy.shape == original.shape and copy.storage_offset() == 0:
        _Operands(copy, known).describe(value, convert, (original, copy.stride(), copy.dtype), {})


def read_back(original: Tensor, copy: Tensor, value: Value) -> Value | None:
    """The original as the value of a copy tells it, if the copy lost nothing."""
    if _is_twin(copy, original):
        return value
    is_wider = torch.promote_types(copy.dtype, original.dtype) == copy.dtype
    if not (is_wider and _fills_storage(original)):
        return None
    back = Value(Entry("", original.nbytes, Fate.COSTLY), lambda: None, original.dtype)
    describe_copy(back, original, copy, {id(copy): value})
    return back


def _is_twin(copy: Tensor, original: Tensor) -> bool:
    lie_alike = copy.dtype == original.dtype and view_of(copy) == view_of(original)
    return lie_alike and _fills_storage(original)


def _fills_storage(tensor: Tensor) -> bool:
    return span_of(tensor) == tensor.numel() and tensor.nbytes == tensor.untyped_storage().nbytes()


class _OutOfReach(Exception):
    """Backward could not get some argument as it is now."""


class _Operands:
    def __init__(
        self, result: Tensor, known: Known, writes: bool = False, constants: Iterable[Any] = ()
    ) -> None:
        self._result, self._known, self._writes = result, known, writes
        self._constants = set(map(id, constants))  # tensors that the program cannot reach
        self._sources: list[Value | Tensor] = []
        self._length = 0

    def describe(
        self, value: Value, func: Callable[..., Any], args: Iterable[Any], kwargs: dict[str, Any]
    ) -> None:
        try:
            args = self._slots(args)
            kwargs = dict(zip(kwargs, self._slots(kwargs.values()), strict=True)) if kwargs else {}
        except _OutOfReach:
            return
        value.step = Step(func, args, kwargs, Settings.now(self._result.device.type), self._writes)
        value.sources, value.length = self._sources, self._length + 1

    def _slots(self, items: Iterable[Any], may_copy: bool = True) -> list[Any]:
        slots: list[Any] = []
        for item in items:
            if isinstance(item, _CONSTANTS):
                slots.append(item)
            elif isinstance(item, Tensor):
                slots.append(self._slot(item, may_copy))
            elif isinstance(item, (list, tuple)):  # the small parts of a join add up
                parts = self._slots(item, may_copy=False)
                slots.append(parts if isinstance(item, list) else tuple(parts))  # as an index tells
            else:
                raise _OutOfReach
        return slots

    def _slot(self, tensor: Tensor, may_copy: bool) -> Slot:
        source: Value | Tensor | None = self._known.get(id(tensor))
        if id(tensor) in self._constants:
            source, view = tensor, None
        elif tensor.device != self._result.device and tensor.dim():
            raise _OutOfReach
        elif may_copy and self._is_small(tensor):
            source, view = snapshot(tensor)
        elif isinstance(source, Value):
            view = view_of(tensor)
            if not source.claims:
                self._length = max(self._length, source.length)
        if source is None or self._length >= MAX_STEPS:
            raise _OutOfReach
        self._sources.append(source)
        return Slot(len(self._sources) - 1, view, tensor.requires_grad)

    def _is_small(self, tensor: Tensor) -> bool:
        if self._writes and tensor.untyped_storage() is self._result.untyped_storage():
            return False  # it is too late for a copy
        return span_of(tensor) * SMALL <= self._result.numel()
