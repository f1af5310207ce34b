"""Saved-tensor hooks and checkpoints. PyTorch checks no version for what a hook has packed.

1. Backward must get the values that forward saved, so their checksums are compared at unpacking.
2. If they differ, the blame goes to a write to the tensor, or to a copy that the hook keeps.
3. A checkpoint gets the values by running its function again. The blame then goes to a write to
   something that the second run read, or else to the function itself.
4. A checkpoint's inputs, and the outputs that a selective one keeps, do have a version check.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from fusedlab.faults.causes import Cause
from fusedlab.faults.check import Checker
from fusedlab.faults.data import BlindSpot, Finding, FindingKind
from fusedlab.faults.detectors.base import Detector
from fusedlab.faults.saves import NodeSave
from fusedlab.faults.trace import KeptBy, NodeRecord, SaveRecord, StorageRecord, Write
from fusedlab.observe import internals
from fusedlab.observe.calls import Call, tensors_in
from fusedlab.observe.fingerprints import checksum_of
from fusedlab.observe.internals import Node
from fusedlab.observe.places import Place
from fusedlab.observe.saved_hooks import Packed
from fusedlab.observe.storages import parts_of

_OP = "a saved-tensor hook"


@dataclass(slots=True)
class HookedSave:
    """The record of a save, which is stored beside what the hook has packed."""

    save: SaveRecord
    copies: list[SaveRecord] = field(default_factory=list)  # the tensors that the hook made of it
    is_cut_short: bool = False  # a checkpoint ends its second run by raising from the hook


class _SecondSave(NamedTuple):
    """A save from a checkpoint's second run, and the written storages which that run has read."""

    hooked: HookedSave
    sources: list[StorageRecord]


class HooksAndCheckpoints(Detector):
    def start(self) -> None:
        self._checkpoint_inputs = weakref.WeakKeyDictionary[object, SaveRecord]()
        # A checkpoint drops the graph of its second run, so the saves of that run are kept here.
        self._second_saves: dict[int, _SecondSave] = {}  # by the storage's number
        self._sources: list[StorageRecord] = []
        self._latest: deque[HookedSave] = deque(maxlen=2)  # an op saves its inputs before it runs
        self._reported: object = None  # the last reported run's sources: each is reported once

    def before(self, call: Call) -> None:
        if self.trace.passes and internals.has_saved_tensor_hooks():
            self._sources += (s for s in map(self.trace.storage_of, call.tensors) if s.writes)

    def kept(self, tensor: Tensor, holder: object) -> None:
        if not internals.has_saved_tensor_hooks():
            save = self.trace.save(tensor, "checkpoint", self.locator.here(), "checkpoint", "input")
            save.aliases = save.storage.aliases_of(tensor)
            self._checkpoint_inputs[holder] = save

    def packed(self, tensor: Tensor) -> HookedSave:
        place = self.locator.here()
        hooked = HookedSave(self.trace.save(tensor, _OP, place, kept_by=KeptBy.HOOK))
        if self.trace.passes:
            second = _SecondSave(hooked, self._sources)
            self._second_saves.setdefault(hooked.save.storage.number, second)
            self._latest.append(hooked)
            for each in self._latest:
                each.is_cut_short = each.save.event.place is place
        return hooked

    def hook_returned(self, token: HookedSave, content: object) -> None:
        for each in self._latest:
            each.is_cut_short = False
        token.copies = [
            self.trace.save(copy, _OP, token.save.event.place, kept_by=KeptBy.UNKNOWN)
            for copy in tensors_in(content)
            if self.trace.storage_of(copy) is not token.save.storage
        ]

    def node_packed(self, record: NodeRecord, save: NodeSave, call: Call | None) -> None:
        tokens = save.data.tokens if isinstance(save.data, Packed) else {}
        if (hooked := tokens.get(self.interceptor)) is None:
            record.blind_spot = BlindSpot.OLDER_HOOKS
            return
        packed = hooked.save
        packed.node, packed.slot = save.node, save.slot
        record.packed = (*record.packed, packed)
        if save.may_change(packed.dtype) or (call and self._may_be_statistics(packed, call)):
            packed.ignore_values()

    def unpacked(self, token: HookedSave, tensor: Tensor) -> None:
        save, storage = token.save, self.trace.storage_of(tensor)
        second = self._second_saves.get(storage.number)
        if save.slot == "noise" and save.region is None and storage is not save.storage:
            # RReLU saves its noise before it draws it, so a copy made at the save holds garbage.
            if second is None or second.hooked.is_cut_short:
                self.interceptor.cannot_see(BlindSpot.EARLY_COPY)
        elif not self._is_as_packed(save, tensor):
            self._blame(token, tensor, second)

    def node_runs(self, node: Node, record: NodeRecord, gradients: Sequence[Tensor | None]) -> None:
        self._sources = []
        self._latest.clear()

    def backward_ended(self) -> None:
        self._second_saves, self._sources = {}, []
        self._latest.clear()

    def unseen_backward(self) -> None:
        self.interceptor.cannot_see(BlindSpot.OLDER_THREAD)

    def explain_error(self, error: RuntimeError) -> None:
        """Explain a selective checkpoint's version error (rule 4).

        It keeps an op's output from the moment that it is made, so that op counts as the save.
        """
        if (entry := internals.stale_checkpoint_entry(error)) is None:
            return
        tensor, version = entry
        op, place = self.trace.storage_of(tensor).made_by or ("an op", None)
        node = "selective checkpoint"
        save = self.trace.save(tensor, op, place, node, "output", KeptBy.UNKNOWN, version)
        write = self.checker.write_from(save, version)
        self.checker.report(FindingKind.OVERWRITTEN, save, write, error=error)

    def _is_as_packed(self, save: SaveRecord, tensor: Tensor) -> bool:
        """Whether the unpacked tensor has the checksum of the one that was packed (rule 1)."""
        parts = parts_of(tensor)
        if not save.is_readable or parts is None:
            self.interceptor.cannot_see(BlindSpot.UNREADABLE)
            return True
        return all(
            each.saved_checksum in (None, checksum_of(part, each.strides))
            for each, part in zip(save.parts or [save], parts, strict=False)
        )

    def _blame(self, hooked: HookedSave, tensor: Tensor, second: _SecondSave | None) -> None:
        """Find and report why backward got other values than forward saved (rules 2 and 3)."""
        save, others = hooked.save, [*hooked.copies, *([second.hooked.save] if second else [])]
        for each in (save, *others):
            self.trace.update(each)
        storages = set(map(self.trace.storage_of, parts_of(tensor) or ()))
        holders = [each for each in (save, *save.parts) if each.storage in storages] + others
        if write := next((each.changed_by for each in holders if each.changed_by), None):
            self.checker.report_if_used(save, (second and save.changed_by) or write)
        elif second is None:
            if not hooked.copies:  # if it has copies, they are intact, and it has only rounded
                self.interceptor.cannot_see(BlindSpot.HOOK_CHANGES)
        elif second.sources is not self._reported:
            self._reported = second.sources
            if write := self._write_to_a_source(save, second):
                self.checker.report(FindingKind.SILENT, save, write, Cause.CHECKPOINT_INPUT)
            elif tensor.device.type == "cpu":
                report_other_rerun(self.checker, save.node, save.event.place)
            else:
                self.interceptor.cannot_see(BlindSpot.OTHER_RERUN)

    def _write_to_a_source(self, save: SaveRecord, second: _SecondSave) -> Write | None:
        """A write since the save to something that the checkpoint's second run has read.

        A storage that the second run writes as well, such as a counter, is not to blame.
        """
        began = self.trace.passes[0].event.number if self.trace.passes else 0
        writes = (
            write
            for storage in second.sources
            if storage.writes[-1].event.number < began
            for write in storage.writes
        )
        return next((write for write in writes if write.event.number > save.event.number), None)

    def _may_be_statistics(self, save: SaveRecord, call: Call) -> bool:
        """Whether this may be BatchNorm's running statistics, as a compiled region saves them."""
        if not call.is_compiled or save.storage in map(self.trace.storage_of, call.tensors):
            return False
        return any(
            t.dim() == 1 and t.shape == save.shape and not t.requires_grad for t in call.tensors
        )


def report_other_rerun(checker: Checker, node: str | None, place: Place | None) -> None:
    """Report that a checkpoint's second run gave other values, and no write explains it."""
    tensor = "what the checkpoint computes again"
    finding = Finding(FindingKind.SILENT, Cause.CHECKPOINT_DIFFERS, tensor, node=node)
    finding.saved_at, finding.written_between = place, (place, checker.trace.backward_place)
    checker.add(finding)
