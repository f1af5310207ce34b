"""Judge each save at the moment when backward uses it. A spoiled save that it skips is harmless."""

import re
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from fusedlab.faults import advice
from fusedlab.faults.data import Event, Finding
from fusedlab.faults.findings import Findings
from fusedlab.faults.record.fingerprint import checksum, region_of
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.nodes import Record
from fusedlab.faults.record.storages import Save, Write
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call
from fusedlab.observe.interceptor import Interceptor
from fusedlab.observe.places import Place

_VERSION_ERROR = re.compile(
    r"modified by an inplace operation: \[\S+ \[([\d, ]*)\]\].*?"
    r"is at version (\d+); expected version (\d+)",
    re.DOTALL,
)
# Some saves serve one input's gradient alone, or none: they do no harm unless that is computed.
_SERVES: dict[str, dict[str, int | None]] = {
    "MulBackward0": {"self": 1, "other": 0},
    "MmBackward0": {"self": 1, "mat2": 0},
    "BmmBackward0": {"self": 1, "mat2": 0},
    "MvBackward0": {"self": 1, "vec": 0},
    "DivBackward0": {"self": 1},
    "AddmmBackward0": {"mat1": 2, "mat2": 1},
    "ConvolutionBackward0": {"input": 1, "weight": 0},
    "NativeBatchNormBackward0": {"weight": 0},
    "NativeGroupNormBackward0": {"weight": 0},
    "NativeLayerNormBackward0": {"weight": 0, "bias": None},
}
_READS_NO_VALUES = re.compile(r"new_\w+|\w+_like|zero_|fill_|copy_")


@dataclass
class _Pass:
    event: Event
    keeps_graph: bool
    repeats_since: int | None


class Judge:
    """Follows the backward passes, and adds the overwritten and the silent findings."""

    def __init__(self, ledger: Ledger, findings: Findings, interceptor: Interceptor) -> None:
        self._ledger, self._findings, self._interceptor = ledger, findings, interceptor
        self._passes: list[_Pass] = []
        self._latest: deque[Record] = deque(maxlen=4)  # several, as devices run side by side
        self._used: list[Save] = []
        self.changed_on_ctx: list[Save] = []

    @property
    def in_backward(self) -> bool:
        return bool(self._passes)

    def begin(self, place: Place | None, keeps_graph: bool) -> None:
        ledger = self._ledger
        event = ledger.log("backward", "backward", place)
        self._passes.append(_Pass(event, keeps_graph, ledger.last_run.get(place)))
        ledger.last_run[place] = event.number
        ledger.backwards += 1

    def end(self) -> None:
        self._passes.pop()
        self._finish_node()
        self._latest.clear()

    def node_runs(self, record: Record) -> None:
        self._finish_node()
        self._latest.append(record)
        for report in record.when_run:
            report()
        for save in record.saves:
            if not self._ledger.has_changed(save):
                continue
            if save.kept_by == "ctx":
                self.changed_on_ctx.append(save)
            elif save.version(default=save.event.version) == save.event.version:
                self._add_if_it_matters(save)
        if self._passes and not self._passes[-1].keeps_graph:
            self._used, record.when_run = record.saves, []

    def call_reads(self, call: Call) -> None:
        """A changed attribute of ctx counts once backward reads its values."""
        skipped = 1 if _READS_NO_VALUES.fullmatch(call.name) else 0
        lanes = [self._ledger.lanes.of(tensor) for tensor in call.tensors]
        for save in [save for save in self.changed_on_ctx if save.lane in lanes]:
            if save.lane in lanes[skipped:] and call.kwargs.get("out") is None:
                self._add_silent(save)
            if call.name.endswith("_") or save.lane in lanes[skipped:]:
                self.changed_on_ctx.remove(save)

    def unpacked(self, save: Save, tensor: Tensor) -> None:
        """Hooks may round or recompute, so a difference counts only if a write explains it."""
        lane = self._ledger.lanes.of(tensor)
        spoiled = save if lane is save.lane else lane.recomputed
        if save.saved_sum is None or spoiled is None or not self._ledger.has_changed(spoiled):
            return
        if checksum(lane.storage(), region_of(tensor)) != save.saved_sum:
            if spoiled is not save and save.changed_by is None:
                save.changed_by = spoiled.changed_by
            self._add_if_it_matters(save)

    def explain(self, error: BaseException) -> None:
        """Find the save that a version error speaks of."""
        match = _VERSION_ERROR.search(str(error))
        if match is None or self._findings.of_error(error):
            return
        shape = tuple(map(int, re.findall(r"\d+", match[1])))
        version, expected = int(match[2]), int(match[3])
        found = self._save_that_failed(shape, version, expected)
        if found is None:
            self._add_unknown(error, shape, version, expected)
            return
        write = self._write_that_bumped(found, expected)
        finding = self._spoiled("overwritten", found, write)
        finding.saved_version, finding.version = expected, version
        self._findings.add(finding, *self._anchors(found, write), error=error)

    def _save_that_failed(self, shape: tuple[int, ...], version: int, expected: int) -> Save | None:
        def fits(save: Save) -> bool:
            return save.kept_by == "node" and save.version() in (version, None)

        for record in reversed(self._latest):
            ranks = {
                save: (save.event.version == expected, save.shape == shape)
                for save in record.saves
                if fits(save)
            }
            if any(map(any, ranks.values())):
                return max(ranks, key=ranks.__getitem__)
        # A checkpoint's input, or `ctx.saved_tensors` outside backward: no running node holds it.
        others = [
            save
            for save in self._ledger.saves
            if fits(save) and (save.shape, save.event.version) == (shape, expected)
        ]
        others = [save for save in others if save.node == "checkpoint"] or others
        culprits = {(s.event.place, s.bumped_by and s.bumped_by.event.place) for s in others}
        return others[0] if len(culprits) == 1 else None

    def _write_that_bumped(self, save: Save, expected: int) -> Write:
        if save.event.version == expected and save.bumped_by:
            return save.bumped_by
        if save.event.version != expected:  # it had moved already when we first saw the node
            for write in save.lane.writes or ():
                if write.event.kind == "write" and write.version_before == expected:
                    is_same_call = save.event.place and write.event.place is save.event.place
                    return Write(save.event) if is_same_call else write
            if save.event.place:
                return Write(save.event)
        return self._ledger.unseen(save, self._place())

    def _add_unknown(
        self, error: BaseException, shape: tuple[int, ...], version: int, expected: int
    ) -> None:
        finding = Finding(
            "overwritten",
            "unseen write",
            f"a tensor of shape {list(shape)}",
            why="The node that failed does not show what it saved.",
            saved_version=expected,
            version=version,
            written_between=(None, self._place()),
            noticed_at=self._place(),
        )
        finding.fix = advice.fix_for(finding)
        self._findings.add(finding, *(each.event for each in self._passes), error=error)

    def _add_if_it_matters(self, save: Save) -> None:
        node = internals.running_node()
        if node is None:
            return
        save.node = save.node or graph.node_name(node)
        served = _SERVES.get(save.node, {})
        if save.slot not in served or graph.node_name(node) != save.node:
            self._add_silent(save)
        elif (position := served[save.slot]) is not None:

            def node_has_run(gradients: tuple[Any, ...], _: Any) -> None:
                hook.remove()
                if gradients[position] is not None:
                    self._interceptor.tell(partial(self._add_silent, save))

            hook = node.register_hook(node_has_run)

    def _add_silent(self, save: Save) -> None:
        write = save.changed_by or self._ledger.unseen(save, self._place())
        self._findings.add(self._spoiled("silent", save, write), *self._anchors(save, write))

    def _spoiled(self, kind: Any, save: Save, write: Write) -> Finding:
        outer = self._passes[0] if self._passes else None
        event, repeats_since = (outer.event, outer.repeats_since) if outer else (None, None)
        return self._findings.spoiled(kind, save, write, event, repeats_since)

    def _anchors(self, save: Save, write: Write) -> tuple[Event, ...]:
        return (save.event, write.event, *(each.event for each in self._passes[:1]))

    def _place(self) -> Place | None:
        return self._passes[0].event.place if self._passes else None

    def _finish_node(self) -> None:
        for save in self._used:
            save.lane.release(save)
            save.saved_sum = None  # the node has let go of the tensor
        self._used = []
        self.changed_on_ctx.clear()
