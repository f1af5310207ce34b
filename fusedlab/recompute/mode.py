"""The function mode of `lean`. Its saved-tensor hooks are on only for the length of a call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedlab.observe import internals, interrupts
from fusedlab.observe.calls import op_name, tensors_in
from fusedlab.observe.interceptor import Economiser, watching
from fusedlab.ops.internals import is_transformed
from fusedlab.recompute import dropout
from fusedlab.recompute.attention import attention
from fusedlab.recompute.call import Packer, SavingCall
from fusedlab.recompute.internals import body_of, in_backward, in_custom_function, is_plain
from fusedlab.recompute.notes import Notes
from fusedlab.recompute.report import LeanReport
from fusedlab.recompute.rules import CUDA_POINTER, may_write_unseen
from fusedlab.recompute.saves import unpack

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_STAND_INS = dropout.STAND_INS | {functional.scaled_dot_product_attention: attention}
# A mode would see each of these as one call, and not the dropout in it.
_LOOKED_INTO = frozenset(
    {functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d}
    | {functional.alpha_dropout, functional.feature_alpha_dropout}
    | {functional.multi_head_attention_forward}
)


class LeanMode(Economiser):
    def __init__(self, report: LeanReport) -> None:
        super().__init__()
        self._report = report
        self._notes = Notes()
        self._packer = Packer()

    @internals.never_compiled(nor_callees=False)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        return self._handle(func, args, kwargs)

    @internals.never_compiled(nor_callees=True)
    def _handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = ".data" if func == CUDA_POINTER else op_name(func)
        if name is None:
            return func(*args, **kwargs)
        if func in _BACKWARDS:
            self.finish()
            return func(*args, **kwargs)
        call = SavingCall(name, func, args, kwargs, tensors_in((*args, *kwargs.values())))
        with internals.no_function_modes():
            steps_aside = _has_to_step_aside(call)
        if steps_aside:
            return self._pass_on(call)
        stand_in = body_of(func) if func in _LOOKED_INTO else _STAND_INS.get(func)
        result = NotImplemented if stand_in is None else self._look_into(stand_in, call)
        if result is not NotImplemented:
            return result
        if any(each.observer.needs_plain_saves for each in watching()):
            return self._pass_on(call)  # `explain` gets the same masks, and PyTorch's own saves
        return self._run(call)

    def _pass_on(self, call: SavingCall) -> Any:
        with internals.no_function_modes():
            self._notes.values.spoil(call.tensors)
        return call.func(*call.args, **call.kwargs)

    def _look_into(self, function: Callable[..., Any], call: SavingCall) -> Any:
        with self:
            return function(*call.args, **call.kwargs)

    @interrupts.holds_interrupts
    def _run(self, call: SavingCall) -> Any:
        with internals.no_function_modes():
            before = self._notes.before(call)
        self._packer.call = call
        is_hooked = internals.push_saved_tensor_hooks(self._packer, unpack)
        try:
            result = call.func(*call.args, **call.kwargs)
        except BaseException:
            with internals.no_function_modes():
                self._notes.values.spoil(call.tensors)  # it may have written half of something
            raise
        finally:
            self._packer.call = None
            if is_hooked:
                internals.pop_saved_tensor_hooks()
        with internals.no_function_modes():
            self._notes.after(call, before, result)
        interrupts.deliver()
        return result

    @internals.never_compiled(nor_callees=True)
    def finish(self) -> None:
        """End a forward pass: free what can be freed, report on it, and forget it."""
        notes, self._notes = self._notes, Notes()
        with internals.no_function_modes():
            notes.waiting.close()
        if entries := notes.entries():
            self._report.tally(entries)


def _has_to_step_aside(call: SavingCall) -> bool:
    """A checkpoint will run its forward again outside `lean`, and must get the same from it."""
    return (
        internals.has_saved_tensor_hooks()
        or in_custom_function()
        or in_backward()
        or is_transformed()
        or torch.jit.is_tracing()
        or may_write_unseen(call.name, call.func)
        or not all(map(is_plain, call.tensors))
    )
