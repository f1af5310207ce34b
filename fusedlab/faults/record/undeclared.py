"""Custom Functions that overwrite an input and never call `mark_dirty`."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusedlab.faults.findings import Findings
from fusedlab.faults.record.fingerprint import checksum, region_of
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.nodes import Nodes
from fusedlab.faults.record.storages import Lane, Write
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call
from fusedlab.observe.internals import Node
from fusedlab.observe.places import Place


class _Input(NamedTuple):
    tensor: Tensor
    history: list[Node]
    checksum: int | None
    clock: int


class UndeclaredWrites:
    """Such a write is harmless until the input itself, not the output, goes on into a loss."""

    def __init__(self, ledger: Ledger, findings: Findings, nodes: Nodes) -> None:
        self._ledger, self._findings, self._nodes = ledger, findings, nodes
        self._stale: dict[int, tuple[int, str, Write]] = {}  # by the tensor's id; lane number first

    def before_function(self, call: Call) -> list[_Input]:
        if not torch.is_grad_enabled() or call.name.startswith("CompiledFunction"):
            return []
        # A Function that clips or quantises a parameter means its new values to be the weights.
        inputs = (t for t in call.tensors if t.requires_grad and not isinstance(t, nn.Parameter))
        return [_Input(t, graph.nodes_of([t]), _checksum(t), self._ledger.clock) for t in inputs]

    def after_function(
        self, call: Call, inputs: list[_Input], outputs: list[Tensor], place: Place | None
    ) -> None:
        for tensor, history, total, clock in inputs:
            is_declared = any(tensor is output for output in outputs) and (
                graph.nodes_of([tensor]) != history
            )
            if not is_declared and _checksum(tensor) != total:
                lane = self._ledger.lanes.of(tensor)
                write = self._first_write(lane, clock, call, place)
                self._stale[id(tensor)] = (lane.number, call.name.removesuffix(".apply"), write)

    def check_use(self, call: Call, made: list[Node], place: Place | None) -> None:
        for tensor in call.tensors if self._stale and made else ():
            lane, function, write = self._stale.get(id(tensor), (None, "", None))
            if write and lane == self._ledger.lanes.of(tensor).number:
                report = partial(self._findings.add_missing_mark_dirty, function, write, place)
                self._nodes.ensure_record(made[0], place).when_run.append(report)

    def clear(self) -> None:
        self._stale.clear()

    def _first_write(self, lane: Lane, clock: int, call: Call, place: Place | None) -> Write:
        if not any(write.event.number >= clock for write in lane.writes or ()):
            self._ledger.uncounted(lane, call.name, place)
        return next(write for write in lane.writes or () if write.event.number >= clock)


def _checksum(tensor: Tensor) -> int | None:
    return checksum(internals.storage_of(tensor), region_of(tensor))
