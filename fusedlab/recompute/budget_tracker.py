"""What the tracker does beyond its own rules when there is a budget.

1. A result that got no step gets one if it can: from a costly call, or from any source. Only
   `budget.py` uses such steps, so the planner frees what it would with no budget.
2. A tensor from outside, such as a weight, gets a state when such a step reads it.
3. Every storage that is saved, or that a step keeps, counts towards the budget.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from fusedlab.observe import internals, storages
from fusedlab.observe.internals import address_of
from fusedlab.recompute.budget import Budget, plan_of
from fusedlab.recompute.costly import CostlyStep, describe_costly
from fusedlab.recompute.describe import SMALL, TrackedCall
from fusedlab.recompute.internals import is_plain
from fusedlab.recompute.planner import StorageState
from fusedlab.recompute.report import KeptBecause, ReportRow
from fusedlab.recompute.rules import CHEAP, FOR_BUDGET, OpKind, product_flops
from fusedlab.recompute.saved import FreeableTensor
from fusedlab.recompute.snapshots import marking
from fusedlab.recompute.steps import Placeholder, RecomputeStep, identity
from fusedlab.recompute.tracker import Tracker, stays_anyway

MAX_DISTANCE = 64  # steps since a tensor that was saved, or a running average would keep them all


class BudgetTracker(Tracker):
    _kinds = CHEAP | FOR_BUDGET

    def __init__(self, nbytes: int) -> None:
        super().__init__()
        self._nbytes, self._budget = nbytes, Budget(nbytes)

    def invalidate(self, tensors: list[Tensor]) -> None:
        for storage in map(internals.storage_of, tensors):
            if state := self._states.get(storage):
                self._take_mark_off(state)
            if storage is not None and not storage.nbytes():
                # FSDP has freed this weight, and will do so again. A snapshot would keep it.
                self._states[storage] = _state_of_nothing()
        super().invalidate(tensors)

    def end(self, call: TrackedCall, result: Any) -> None:
        super().end(call, result)
        for state, tensor in call.unwatched:
            # A kernel that took a writable pointer just to read has moved the original to a copy.
            is_read = state.is_valid and state.plan and state.plan.snapshot_readers
            if is_read and address_of(state.plan.snapshot) != address_of(tensor):
                self._budget.take_snapshot(state, tensor)
        for tensor, _ in call.saved:
            if is_plain(tensor) and not stays_anyway(tensor):
                self._budget.hold(tensor.untyped_storage(), is_saved=True)
        if call.saved:
            self._budget.meet()

    def finish(self) -> list[ReportRow]:
        self._planner.sweep()
        self._budget.finish(self._held_bytes)
        for state in self._states.values():
            _drop_needless_snapshot(state)
        rows = super().finish()
        self._budget.close()
        self._budget = Budget(self._nbytes)
        return rows

    def _is_weight(self, tensor: Tensor) -> bool:
        """A fake weight's snapshot is a view of it."""
        state = self._states.get(tensor.untyped_storage())
        return stays_anyway(tensor) or (state is not None and plan_of(state).is_weight)

    def _held_bytes(self) -> int:
        rows = self._report_rows()
        return sum(row.extra_bytes if row.kept_because is None else row.nbytes for row in rows)

    def _take_mark_off(self, state: StorageState) -> None:
        """Unseen code may need the pointer. The snapshot moves, so that the original need not."""
        if state.keeps_mark and state.is_valid:
            if (snapshot := plan_of(state).snapshot) is not None:
                storages.stop_watching(copy := snapshot.untyped_storage())
                self._budget.hold_apart(copy)
            state.keeps_mark = False

    def _note_step(
        self, state: StorageState, result: Tensor, call: TrackedCall, kind: OpKind, writes: bool
    ) -> None:
        if call.func in CHEAP:
            super()._note_step(state, result, call, kind, writes)
        if state.step is None:
            call.is_for_budget = True
            for tensor in call.tensors:
                self._adopt(call, tensor, result)
            if call.func in CHEAP:
                super()._note_step(state, result, call, kind, writes)
            elif all(map(call.is_input, call.tensors)) and not internals.in_forward_mode():
                self._note_costly(state, result, call, kind)
        self._note_sources(state, call)

    def _adopt(self, call: TrackedCall, tensor: Tensor, result: Tensor) -> None:
        """Rule 2. A step copies a small vector instead."""
        is_copied = tensor.dim() <= 1 and storages.span_of(tensor) * SMALL <= result.numel()
        if is_copied or id(tensor) in call.known or not call.is_input(tensor):
            return
        storage = tensor.untyped_storage()
        state = self._states.get(storage)
        if state is None or (state.is_outside and not state.is_valid):
            if storages.is_shared_with_outside(storage):
                return
            row = ReportRow("an input", storage.nbytes(), KeptBecause.OUTSIDE)
            state = StorageState(row, weakref.ref(storage), tensor.dtype, is_valid=True)
            state.is_outside = state.keeps_mark = True  # an earlier pass may have a snapshot
            plan_of(state).is_weight = stays_anyway(tensor)
            self._states[storage] = state
            if internals.has_values(result):
                with marking:
                    state.watch(tensor)
        if state.is_outside and state.is_valid and state.dtype is tensor.dtype:
            call.known[id(tensor)] = state

    def _note_costly(
        self, state: StorageState, result: Tensor, call: TrackedCall, kind: OpKind
    ) -> None:
        run, is_product = _state_of_nothing(), kind is OpKind.PRODUCT
        flops = product_flops(call.name, call.tensors, result) if is_product else 0
        describe_costly(call, run, result, flops, is_product)
        self._note_sources(run, call)
        if not isinstance(run.step, CostlyStep):
            return
        private = [each.untyped_storage() for each in run.sources if isinstance(each, Tensor)]
        if run.step.has_mask:  # whose own row counts the bits
            self._budget.hold(private[-1], is_saved=True)
        # A saved copy of an argument may stand for that argument, and so be a source of the run.
        held = [*call.storages, *private, *(copy.untyped_storage() for _, copy in call.copies)]
        outputs = {state: -1}
        for index, (tensor, _) in enumerate(call.saved):
            if is_plain(tensor) and tensor.untyped_storage() not in held and tensor.numel():
                outputs.setdefault(self._know(call, tensor, f"{call.name} (inside)"), index)
        pick = RecomputeStep(identity, [Placeholder(0, None, False)], {}, run.step.settings)
        pick.is_for_budget = True
        for output, index in outputs.items():
            if output.step is None:
                output.step, output.sources, plan_of(output).output = pick, [run], index
                run.row.nbytes = max(run.row.nbytes, output.row.nbytes)

    def _note_sources(self, state: StorageState, call: TrackedCall) -> None:
        distance = 0
        just_saved = [call.known.get(id(tensor)) for tensor, _ in call.saved]  # no users yet
        for source in state.sources:
            if isinstance(source, Tensor):
                self._budget.hold(source.untyped_storage())
            else:
                plan_of(source).reads += 1
                if not source.users and source not in just_saved:
                    distance = max(distance, source.plan.distance)
        if distance < MAX_DISTANCE:
            plan_of(state).distance = distance + 1
        elif state.step and state.step.is_for_budget:
            state.step, state.sources = None, ()

    def _add_user(self, state: StorageState, saved: FreeableTensor) -> None:
        super()._add_user(state, saved)
        for source in state.sources:  # as the bits of a mask, which is not a call's result
            if isinstance(source, Tensor):
                self._budget.hold(source.untyped_storage())
        self._budget.add(state, saved.tensor.untyped_storage())


def _drop_needless_snapshot(state: StorageState) -> None:
    """Once no write can reach the original, a second storage would only risk a copy in backward."""
    plan = state.plan
    if plan and plan.snapshot_readers and not state.is_in_use() and state.is_saved:
        original = state.users.alive()[0].tensor
        for reader in plan.snapshot_readers.alive():
            reader.tensor, reader.version = original.detach(), internals.plain_version(original)


def _state_of_nothing() -> StorageState:
    return StorageState(ReportRow("", 0, KeptBecause.WRITTEN), lambda: None, torch.uint8)
