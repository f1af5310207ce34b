"""Turn a cheap call into a step, with a source for each of its tensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusedlab.recompute import norms
from fusedlab.recompute.call import SavingCall
from fusedlab.recompute.report import Entry, Fate
from fusedlab.recompute.rules import Kind
from fusedlab.recompute.saves import Save
from fusedlab.recompute.settings import Settings
from fusedlab.recompute.steps import Slot, Step, View, as_it_is, convert, snapshot, substitute
from fusedlab.recompute.values import Value

SMALL = 8  # an operand this many times smaller than the result is copied, and may then be written
_CONSTANTS = (int, float, str, type(None), torch.dtype, torch.device, torch.memory_format)

Known = dict[int, Value | None]  # by the id of each argument, its value before the call


def describe_result(
    value: Value, result: Tensor, call: SavingCall, kind: Kind, known: Known, writes: bool
) -> None:
    if kind is Kind.COPY:
        describe_copy(value, result, call.tensors[0], known)
    elif "out" not in call.kwargs or call.kwargs["out"] is None:
        _describe(value, result, *norms.to_repeat(call), known, writes)
    if kind is Kind.JOIN and value.step:
        # Joins that share their parts, as in a DenseNet, take more memory than the parts.
        for part in call.tensors:
            if source := known[id(part)]:
                value.spares.append(spare := Save(part))
                spare.is_spare = True
                source.claim(spare)


def describe_inner(value: Value, index: int, result: Value, call: SavingCall) -> None:
    """The value is something that the call saved on the way to its result."""
    step = result.step
    is_small = value.entry.nbytes * SMALL <= result.entry.nbytes
    if step and not (is_small or step.writes) and call.func not in norms.WITH_STATISTICS:
        value.step, value.sources = replace(step, inner=index), result.sources


def describe_copy(value: Value, copy: Tensor, original: Tensor, known: Known) -> None:
    if _is_twin(copy, original):
        _describe(value, copy, as_it_is, (original,), {}, known, writes=True)
    elif copy.shape == original.shape and copy.storage_offset() == 0:
        _describe(value, copy, convert, (original, copy.stride(), copy.dtype), {}, known)


def read_back(original: Tensor, copy: Tensor, value: Value) -> Value | None:
    """The original as the value of a copy tells it, if the copy lost nothing."""
    if _is_twin(copy, original):
        return value
    is_wider = torch.promote_types(copy.dtype, original.dtype) == copy.dtype
    if not (is_wider and _fills_storage(original)):
        return None
    back = Value(
        Entry(value.entry.maker, original.nbytes, Fate.COSTLY), lambda: None, original.dtype
    )
    describe_copy(back, original, copy, {id(copy): value})
    return back


def _is_twin(copy: Tensor, original: Tensor) -> bool:
    lie_alike = View.of(copy) == View.of(original) and _fills_storage(original)
    return lie_alike and copy.dtype == original.dtype


def _fills_storage(tensor: Tensor) -> bool:
    storage_bytes = tensor.untyped_storage().nbytes()
    return View.of(tensor).span == tensor.numel() and tensor.nbytes == storage_bytes


def _describe(
    value: Value,
    result: Tensor,
    func: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    known: Known,
    writes: bool = False,
) -> None:
    """Give the value its step, unless some operand could not be had in backward."""
    operands = list(_operands((*args, *kwargs.values())))
    for operand, may_copy in operands:
        if not isinstance(operand, Tensor):
            return
        is_here = operand.device == result.device or operand.dim() == 0
        if not is_here or not (known.get(id(operand)) or (may_copy and _is_small(operand, result))):
            return
    may_copy_each = (may_copy for _, may_copy in operands)
    sources: list[Value | Tensor] = []

    def slot(tensor: Tensor) -> Slot:
        # A call that writes may have changed any operand on the same storage.
        is_overwritten = writes and tensor.untyped_storage() is result.untyped_storage()
        if next(may_copy_each) and _is_small(tensor, result) and not is_overwritten:
            source, view = snapshot(tensor)
            sources.append(source)
        else:
            view = View.of(tensor)
            sources.append(known[id(tensor)])  # type: ignore[arg-type]
        return Slot(view, tensor.requires_grad)

    args, kwargs = substitute(Tensor, slot, args, kwargs)
    value.step = Step(func, args, kwargs, Settings.now(result.device.type), writes)
    value.sources = sources


def _operands(items: Any, may_copy: bool = True) -> Any:
    """All but the constants. The many small parts of a `cat` add up, so they are not copied."""
    for item in items:
        if isinstance(item, (list, tuple)):
            yield from _operands(item, may_copy=False)
        elif not isinstance(item, _CONSTANTS):
            yield item, may_copy


def _is_small(operand: Tensor, result: Tensor) -> bool:
    return operand.dim() == 0 or View.of(operand).span * SMALL <= result.numel()
