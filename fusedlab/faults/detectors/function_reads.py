"""What a custom Function's backward reads without `save_for_backward`, and so with no check.

1. Backward may reach any tensor that forward read, or that it kept on `ctx`. A change to one of
   those is a fault only if a call in backward does read it.
2. A reentrant checkpoint runs its whole forward again in backward. Its outputs must then be the
   same as before, up to rounding: with no graph to record, PyTorch picks other kernels.
3. Reads of a NumPy array on `ctx` cannot be seen, so a change to one is a blind spot.
"""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedlab.faults.causes import Cause
from fusedlab.faults.data import BlindSpot, FindingKind
from fusedlab.faults.detectors.base import CallEffects, Detector
from fusedlab.faults.detectors.hooks import report_other_rerun
from fusedlab.faults.trace import KeptBy, NodeRecord, SaveRecord, StorageRecord
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, tensors_in
from fusedlab.observe.fingerprints import (
    Region,
    Sketch,
    checksum_of_array,
    may_overlap,
    region_of,
    sketch_of,
)
from fusedlab.observe.internals import Node
from fusedlab.observe.places import Place
from fusedlab.observe.storages import EXPORTS, may_write_uncounted

_READS_NO_VALUES = re.compile(r"new_\w+|\w+_like|zero_|fill_|copy_|__setitem__|\.grad( =)?")


@dataclass
class _RunningForward:
    call: Call
    first_storage: int  # storages from this number on were made by this forward
    reads: dict[tuple[StorageRecord, Region | None], tuple[Tensor, str, Place | None]]
    read: set[StorageRecord] = field(default_factory=set)
    updated: set[StorageRecord] = field(default_factory=set)  # those that it wrote after reading


class _AfterForward(NamedTuple):
    outputs: list[tuple[Sketch, float]]  # of a checkpoint, each with its tolerance
    arrays: list[tuple[np.ndarray, int]]  # each with its checksum


class FunctionReads(Detector):
    def start(self) -> None:
        self._forwards: dict[int, _RunningForward] = {}  # the outermost one on each thread
        self._record: NodeRecord | None = None  # of the node that is running
        self._unread: dict[StorageRecord, list[SaveRecord]] = {}

    def before(self, call: Call) -> None:
        if call.kind == "backward":
            self._compare_outputs(tensors_in(call.args[0]))
        is_recorded = call.kind == "function" and torch.is_grad_enabled() and not call.is_compiled
        if is_recorded and any(each.requires_grad for each in call.tensors):
            forward = _RunningForward(call, next(self.trace.storage_numbers), {})
            self._forwards.setdefault(threading.get_ident(), forward)

    def note_writes(self, call: Call, effects: CallEffects) -> None:
        if forward := self._forwards.get(threading.get_ident()):
            self._note_forward_reads(forward, call, effects)
        if self._unread and self.trace.record_of(internals.running_node()) is self._record:
            self._check_backward_reads(call, effects)

    def after(self, call: Call, result: Any) -> None:
        if call.kind != "function":
            return
        forward = self._end_forward(call)
        node = min(call.notes.nodes, key=internals.node_number, default=None)
        if record := self.trace.record_of(node):
            arrays = [(array, checksum_of_array(array)) for array in graph.arrays_on(node)]
            outputs = call.notes.outputs if forward and "Checkpoint" in record.name else []
            sketches = [(sketch_of(t), _tolerance(t)) for t in filter(_is_rounded, outputs)]
            record.detector_state[self] = _AfterForward(sketches, arrays)
            if forward:
                self._keep_reads(forward, record)

    def failed(self, call: Call, error: BaseException) -> None:
        self._end_forward(call)

    def node_runs(self, node: Node, record: NodeRecord, gradients: Sequence[Tensor | None]) -> None:
        self._record, self._unread = record, {}
        on_ctx = (save for save in record.saves if save.kept_by is KeptBy.CTX and save.changed_by)
        for save in (*record.forward_reads, *on_ctx):
            self._unread.setdefault(save.storage, []).append(save)
        state = record.detector_state.get(self)
        if state and any(checksum_of_array(array) != total for array, total in state.arrays):
            self.interceptor.cannot_see(BlindSpot.CHANGED_ARRAY)

    def backward_ended(self) -> None:
        self._record, self._unread = None, {}

    def _note_forward_reads(
        self, forward: _RunningForward, call: Call, effects: CallEffects
    ) -> None:
        for tensor in self._read_by(call, effects):
            storage = self.trace.storage_of(tensor)
            if storage.number < forward.first_storage or storage.made_by is None:
                read = (tensor, call.name, effects.place)
                forward.reads.setdefault((storage, region_of(tensor)), read)
                forward.read.add(storage)
        forward.updated |= forward.read & set(map(self.trace.storage_of, effects.written))

    def _end_forward(self, call: Call) -> _RunningForward | None:
        forward = self._forwards.get(threading.get_ident())
        is_outermost = forward is not None and forward.call is call
        return self._forwards.pop(threading.get_ident()) if is_outermost else None

    def _keep_reads(self, forward: _RunningForward, record: NodeRecord) -> None:
        trace, call = self.trace, forward.call
        reads = {key: read for key, read in forward.reads.items() if key[0] not in forward.updated}
        for tensor in (*call.tensors, *call.notes.outputs):
            key = (trace.storage_of(tensor), region_of(tensor))
            reads.setdefault(key, (tensor, call.name, call.notes.place))
        for save in record.saves:
            reads.pop((save.storage, save.region), None)
        record.forward_reads = [
            trace.save(*read, record.name, kept_by=KeptBy.UNKNOWN) for read in reads.values()
        ]

    def _check_backward_reads(self, call: Call, effects: CallEffects) -> None:
        """Check each tensor from forward when a call in backward first reads it (rule 1)."""
        for tensor in self._read_by(call, effects):
            saves = self._unread.get(self.trace.storage_of(tensor), [])
            is_running_total = any(tensor is each for each in effects.written)
            for save in [each for each in saves if may_overlap(each.region, region_of(tensor))]:
                saves.remove(save)
                if save.kept_by is KeptBy.CTX and save.changed_by:
                    self.checker.report(FindingKind.SILENT, save, save.changed_by)
                elif not is_running_total:
                    self._check_read(save, call)
        for tensor in effects.written:
            self._unread.pop(self.trace.storage_of(tensor), None)

    def _check_read(self, save: SaveRecord, call: Call) -> None:
        if (write := self.trace.change_in(save)) is None:
            return
        if call.name in EXPORTS:  # a kernel may read it, or only use it as a workspace
            self.interceptor.cannot_see(BlindSpot.HIDDEN)
        else:
            is_checkpoint = bool(self._first_outputs(self._record))
            cause = Cause.CHECKPOINT_INPUT if is_checkpoint else Cause.READ_IN_BACKWARD
            self.checker.report(FindingKind.SILENT, save, write, cause)

    def _compare_outputs(self, outputs: list[Tensor]) -> None:
        """Compare a reentrant checkpoint's second outputs with its first (rule 2).

        They are the roots of the backward pass that the running node starts.
        """
        record = self.trace.record_of(internals.running_node())
        if record is None or not (first := self._first_outputs(record)):
            return
        if any(save.changed_by for save in (*record.saves, *record.forward_reads)):
            return  # that write has been reported
        for again in map(sketch_of, filter(_is_rounded, outputs)):
            if not any(sketch.is_close(again, tolerance) for sketch, tolerance in first):
                report_other_rerun(self.checker, record.name, record.origin and record.origin.place)
                return

    def _first_outputs(self, record: NodeRecord | None) -> list[tuple[Sketch, float]]:
        state = record.detector_state.get(self) if record else None
        return state.outputs if state else []

    def _read_by(self, call: Call, effects: CallEffects) -> list[Tensor]:
        """The arguments whose values went into the result. Making a view reads nothing."""
        tensors = call.tensors[1:] if _READS_NO_VALUES.fullmatch(call.name) else call.tensors
        if may_write_uncounted(call.name):  # running statistics are only kept up to date
            return [tensor for tensor in tensors if tensor.requires_grad]
        if effects.written:
            return [tensor for tensor in tensors if tensor is not call.kwargs.get("out")]
        viewed = set(map(self.trace.storage_of, effects.outputs))
        return [tensor for tensor in tensors if self.trace.storage_of(tensor) not in viewed]


def _is_rounded(tensor: Tensor) -> bool:
    return internals.has_values(tensor) and tensor.is_floating_point()


def _tolerance(tensor: Tensor) -> float:
    device = tensor.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
    return max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps) ** 0.6
