"""Judge each save at the moment when backward uses it. A spoiled save that it skips is harmless."""

import re
from collections import deque
from typing import Any, NamedTuple

from torch import Tensor

from fusedlab.faults.data import Cause, Event, Finding, Kind, Step
from fusedlab.faults.findings import Findings
from fusedlab.faults.record.accounts import Save, Write
from fusedlab.faults.record.fingerprint import checksum_of
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.nodes import NodeRecord
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Op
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


class Mismatch(NamedTuple):
    """What a version error says."""

    shape: tuple[int, ...]
    version: int
    expected: int


def mismatch_in(error: BaseException) -> Mismatch | None:
    if match := _VERSION_ERROR.search(str(error)):
        return Mismatch(tuple(map(int, re.findall(r"\d+", match[1]))), int(match[2]), int(match[3]))
    return None


class Judge:
    """Reads the ledger as backward runs, and adds the overwritten and the silent findings."""

    def __init__(self, ledger: Ledger, findings: Findings, interceptor: Interceptor) -> None:
        self._ledger, self._findings, self._interceptor = ledger, findings, interceptor
        self._latest: deque[NodeRecord] = deque(maxlen=4)  # several, as devices run side by side
        self.changed_on_ctx: list[Save] = []

    def node_runs(self, record: NodeRecord) -> None:
        self.changed_on_ctx.clear()
        self._latest.append(record)
        for stale in record.stale_inputs:
            self._findings.add_missing_mark_dirty(*stale)
        for save in filter(self._ledger.has_changed, record.saves):
            if save.kept_by == "ctx":
                self.changed_on_ctx.append(save)
            elif not save.has_moved():  # or PyTorch is about to raise
                self._add_if_it_matters(save, save.changed_by)

    def backward_ended(self) -> None:
        self.changed_on_ctx.clear()
        self._latest.clear()

    def call_reads(self, call: Call) -> None:
        """A changed attribute of ctx counts once backward reads its values."""
        skipped = 1 if _READS_NO_VALUES.fullmatch(call.name) else 0
        accounts = [self._ledger.accounts.of(tensor) for tensor in call.tensors]
        for save in [save for save in self.changed_on_ctx if save.account in accounts]:
            if save.account in accounts[skipped:] and call.kwargs.get("out") is None:
                self._add_silent(save, save.changed_by)
            if call.name.endswith("_") or save.account in accounts[skipped:]:
                self.changed_on_ctx.remove(save)

    def unpacked(self, save: Save, original: Save, tensor: Tensor) -> None:
        """`original` is the save itself, or the one that a checkpoint's second forward made."""
        is_suspect = save.saved_sum is not None and self._ledger.has_changed(original)
        if is_suspect and checksum_of(tensor) != save.saved_sum:
            self._add_if_it_matters(save, save.changed_by or original.changed_by)

    def explain(self, error: BaseException, mismatch: Mismatch) -> None:
        """Find the save that a version error speaks of."""
        if save := self._save_that_failed(*mismatch):
            write = self._write_that_bumped(save, mismatch.expected)
            finding, anchors = self._spoiled("overwritten", save, write)
        else:
            finding, anchors = self._unknown(mismatch), [p.event for p in self._ledger.passes]
        finding.saved_version, finding.version = mismatch.expected, mismatch.version
        self._findings.add(finding, *anchors, error=error)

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
        # It had moved already when we first saw the node.
        for write in save.account.writes:
            if write.event.kind is Step.WRITE and write.version_before == expected:
                is_same_call = save.event.place and write.event.place is save.event.place
                return Write(save.event) if is_same_call else write
        if save.event.place:
            return Write(save.event)
        return Write(save.event._replace(op=Op.UNSEEN), between=(None, self._place()))

    def _unknown(self, mismatch: Mismatch) -> Finding:
        return Finding(
            "overwritten",
            Cause.UNSEEN_WRITE,
            f"a tensor of shape {list(mismatch.shape)}",
            why="The node that failed does not show what it saved.",
            written_between=(None, self._place()),
            noticed_at=self._place(),
        )

    def _add_if_it_matters(self, save: Save, write: Write | None) -> None:
        if (node := internals.running_node()) is None:
            return
        name = graph.node_name(node)
        served = _SERVES.get(name, {}) if save.node == name else {}
        if save.slot not in served:
            self._add_silent(save, write, name)
        elif (position := served[save.slot]) is not None:

            def node_has_run(gradients: tuple[Any, ...], _: Any) -> None:
                hook.remove()
                if gradients[position] is not None:
                    self._interceptor.tell(self._add_silent, save, write)

            hook = node.register_hook(node_has_run)

    def _add_silent(self, save: Save, write: Write | None, node: str | None = None) -> None:
        assert write, "the ledger audits a save before it is judged"
        finding, anchors = self._spoiled("silent", save, write, node)
        self._findings.add(finding, *anchors)

    def _spoiled(
        self,
        kind: Kind,
        save: Save,
        write: Write,
        node: str | None = None,
    ) -> tuple[Finding, list[Event]]:
        anchors = [save.event, write.event, *(each.event for each in self._ledger.passes[:1])]
        return self._findings.spoiled(kind, save, write, save.node or node), anchors

    def _place(self) -> Place | None:
        return self._ledger.passes[0].event.place if self._ledger.passes else None
