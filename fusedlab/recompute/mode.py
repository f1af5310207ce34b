"""The function mode of `lean`. Its saved-tensor hooks are on only for the length of a call."""

from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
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
from fusedlab.recompute.internals import body_of, is_plain, may_run_again_elsewhere
from fusedlab.recompute.notes import Notes
from fusedlab.recompute.report import LeanReport
from fusedlab.recompute.rules import is_harmless, may_write_unseen
from fusedlab.recompute.saves import unpack

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_STAND_INS = dropout.STAND_INS | {functional.scaled_dot_product_attention: attention}
# A mode would see each of these as one call, and not the dropout in it.
_LOOKED_INTO = frozenset(
    {functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d}
    | {functional.alpha_dropout, functional.feature_alpha_dropout}
    | {functional.multi_head_attention_forward}
)


class _Treatment(Enum):
    PASS = auto()
    BACKWARD = auto()
    ASIDE = auto()  # run it as it is, and trust none of its tensors afterwards
    LOOK_INTO = auto()
    NOTE = auto()


@lru_cache(maxsize=4096)
def _treatment_of(func: Callable[..., Any]) -> tuple[str, _Treatment]:
    name = op_name(func)
    if may_write_unseen(name, func):
        treatment = _Treatment.ASIDE
    elif is_harmless(name):
        treatment = _Treatment.PASS
    elif func in _BACKWARDS:
        treatment = _Treatment.BACKWARD
    elif func in _STAND_INS or func in _LOOKED_INTO:
        treatment = _Treatment.LOOK_INTO
    else:
        treatment = _Treatment.NOTE
    return name or "", treatment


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
        name, treatment = _treatment_of(func)
        if treatment is _Treatment.PASS or (func is functional.dropout and _is_off(**kwargs)):
            return func(*args, **kwargs)
        if treatment is _Treatment.BACKWARD:
            self.finish()
            return func(*args, **kwargs)
        call = SavingCall(name, func, args, kwargs, tensors_in((*args, *kwargs.values())))
        with internals.no_function_modes():
            steps_aside = treatment is _Treatment.ASIDE or _has_to_step_aside(call)
        if steps_aside:
            return self._pass_on(call)
        if treatment is _Treatment.LOOK_INTO:
            with self:
                result = (_STAND_INS.get(func) or body_of(func))(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if any(each.observer.needs_plain_saves for each in watching()):
            return self._pass_on(call)  # `explain` gets the same masks, and PyTorch's own saves
        return self._run(call)

    def _pass_on(self, call: SavingCall) -> Any:
        with internals.no_function_modes():
            self._notes.values.spoil(call.tensors)
        return call.func(*call.args, **call.kwargs)

    @interrupts.holds_interrupts
    def _run(self, call: SavingCall) -> Any:
        with internals.no_function_modes():
            self._notes.before(call)
        self._packer.call = call
        is_hooked = internals.push_over_saved_tensor_hooks(self._packer, unpack)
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
            self._notes.after(call, result)
            if call.saved:
                self._notes.tick()
        interrupts.deliver()
        return result

    @internals.never_compiled(nor_callees=True)
    def finish(self) -> None:
        """End a forward pass: free what can be freed, report on it, and forget it."""
        with internals.no_function_modes():
            if entries := self._notes.close():
                self._report.tally(entries)


def _has_to_step_aside(call: SavingCall) -> bool:
    """A checkpoint runs its code twice, once outside `lean`, and must get the same both times."""
    return may_run_again_elsewhere() or is_transformed() or not all(map(is_plain, call.tensors))


def _is_off(p: object = None, training: object = None, **_: object) -> bool:
    """Such a dropout returns its input, and many models are full of them."""
    return training is False or (type(p) is float and p == 0.0)
