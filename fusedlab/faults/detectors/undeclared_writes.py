"""Custom Functions that overwrite an input and never call `mark_dirty`.

1. The input's checksum is compared around the Function's forward.
2. Such a write is harmless while only the Function's output is used. It is a fault once the input
   itself goes into a node, and that node runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedlab.faults.causes import Cause
from fusedlab.faults.data import Event, Finding, FindingKind
from fusedlab.faults.detectors.base import Detector
from fusedlab.faults.trace import NodeRecord, StorageRecord
from fusedlab.observe import graph
from fusedlab.observe.calls import Call
from fusedlab.observe.fingerprints import checksum_of
from fusedlab.observe.internals import Node


class UndeclaredWrites(Detector):
    def start(self) -> None:
        self._written: dict[int, tuple[str, Event]] = {}  # by the input's id: Function and write

    def before(self, call: Call) -> None:
        if call.kind != "function" or not torch.is_grad_enabled() or call.is_compiled:
            return
        # A Function that clips or quantises a parameter means its new values to be the weights.
        inputs = (t for t in call.tensors if t.requires_grad and not isinstance(t, nn.Parameter))
        states = [(t, graph.nodes_of([t]), checksum_of(t)) for t in inputs]
        call.notes.detector_state[self] = self.trace.clock, states

    def after(self, call: Call, result: Any) -> None:
        if self._written and call.notes.nodes:
            self._note_uses(call)
        clock, states = call.notes.detector_state.get(self, (0, ()))
        for tensor, history, checksum in states:
            is_returned = any(tensor is output for output in call.notes.outputs)
            is_declared = is_returned and graph.nodes_of([tensor]) != history
            if not is_declared and checksum_of(tensor) != checksum:
                write = self._first_write(self.trace.storage_of(tensor), clock, call)
                self._written[id(tensor)] = call.name.removesuffix(".apply"), write

    def node_runs(self, node: Node, record: NodeRecord, gradients: Sequence[Tensor | None]) -> None:
        for function, write, used_at in record.detector_state.get(self, ()):
            cause = Cause.MISSING_MARK_DIRTY
            finding = Finding(FindingKind.SILENT, cause, write.tensor or "its input")
            finding.why, finding.noticed_at = cause.row.why.format(function=function), used_at
            finding.blame(write)
            self.checker.add(finding, write)

    def backward_ended(self) -> None:
        self._written.clear()

    def unseen_function(self, ctx: Node) -> None:
        name = graph.node_name(ctx).removesuffix("Backward")
        self.interceptor.cannot_see(
            f"all that {name} does, because it runs through a name that was bound to {name}.apply "
            "earlier. Call it as written here, or run the script with `fusedlab explain`"
        )

    def _note_uses(self, call: Call) -> None:
        for tensor in call.tensors:
            function, write = self._written.get(id(tensor), ("", None))
            if write and write.lane == self.trace.storage_of(tensor).number:  # an id can be reused
                state = self.record_for(call.notes.nodes[0]).detector_state
                state.setdefault(self, []).append((function, write, call.notes.place))

    def _first_write(self, storage: StorageRecord, clock: int, call: Call) -> Event:
        if not any(write.event.number >= clock for write in storage.writes):
            self.trace.uncounted_write(storage, call.name, call.notes.place)
        return next(write.event for write in storage.writes if write.event.number >= clock)
