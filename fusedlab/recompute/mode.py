"""The function mode of `lean`. Its saved-tensor hooks are on only for the length of a call."""

from typing import Any

import torch
from torch import Tensor

from fusedlab.observe import internals, interrupts
from fusedlab.observe.calls import tensors_in
from fusedlab.observe.interceptor import Economiser, Interceptor, needs_plain_saves
from fusedlab.ops.internals import is_transformed
from fusedlab.recompute.call import Packer, SavingCall
from fusedlab.recompute.internals import body_of, is_plain, may_run_again_elsewhere
from fusedlab.recompute.notes import Notes
from fusedlab.recompute.report import LeanReport
from fusedlab.recompute.saves import unpack
from fusedlab.recompute.treatment import STAND_INS, Treatment, treatment_of

_OUR_MODES = (Economiser, Interceptor)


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
        name, treatment, is_idle = treatment_of(func)
        if treatment is Treatment.PASS or (is_idle and is_idle(args, kwargs)):
            return func(*args, **kwargs)
        if treatment is Treatment.NOTE:
            return self._run(name, func, args, kwargs)
        if treatment is Treatment.NOTE_IF_COPY:
            return self._view_or_copy(name, func, args, kwargs)
        if treatment is Treatment.BACKWARD:
            self.finish()
            return func(*args, **kwargs)
        with internals.no_function_modes():
            tensors = self._tensors_to_note(args, kwargs, treatment is Treatment.ASIDE)
        if tensors is None:
            return func(*args, **kwargs)
        with self:
            result = (STAND_INS.get(func) or body_of(func))(*args, **kwargs)
        return self._run(name, func, args, kwargs) if result is NotImplemented else result

    @interrupts.holds_interrupts
    def _run(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_watched = needs_plain_saves()  # `explain` gets the same masks, and PyTorch's own saves
        with internals.no_function_modes():
            if (tensors := self._tensors_to_note(args, kwargs, is_watched)) is not None:
                call = self._notes.before(SavingCall(name, func, args, kwargs, tensors))
        if tensors is None:
            return func(*args, **kwargs)
        self._packer.call = call
        is_hooked = internals.push_over_saved_tensor_hooks(self._packer, unpack)
        try:
            result = func(*args, **kwargs)
        except BaseException:
            with internals.no_function_modes():
                self._notes.values.spoil(tensors)  # it may have written half of something
            raise
        finally:
            self._packer.call = None
            if is_hooked:
                internals.pop_saved_tensor_hooks()
        with internals.no_function_modes():
            self._notes.after(call, result)
        interrupts.deliver()
        return result

    def _view_or_copy(
        self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """It neither saves nor writes, so there is time to note it once it has made a copy."""
        result = func(*args, **kwargs)
        with internals.no_function_modes():
            is_copy = result is not args[0] and internals.base_of(result) is result
            if is_copy and (tensors := self._tensors_to_note(args, kwargs, False)):
                call = self._notes.before(SavingCall(name, func, args, kwargs, tensors))
                self._notes.after(call, result)
        return result

    def _tensors_to_note(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], steps_aside: bool
    ) -> list[Tensor] | None:
        """None if the call has to run as it is. Then none of its tensors is trusted again.

        A checkpoint runs its code twice, once outside `lean`, and must get the same both times.
        A mode beneath ours may change what a call computes, and would not be there to do it again.
        """
        tensors = tensors_in((*args, *kwargs.values()))
        steps_aside = steps_aside or may_run_again_elsewhere() or is_transformed()
        steps_aside = steps_aside or internals.has_modes_other_than(_OUR_MODES)
        if steps_aside or not all(map(is_plain, tensors)):
            self._notes.values.spoil(tensors)
            return None
        return tensors

    @internals.never_compiled(nor_callees=True)
    def finish(self) -> None:
        """End a forward pass: free what can be freed, report on it, and forget it."""
        with internals.no_function_modes():
            if entries := self._notes.close():
                self._report.tally(entries)
