"""Judge each save at the moment when backward uses it. A spoiled save that it skips is harmless."""

from typing import Any

from torch import Tensor

from fusedlab.faults.data import Cause, Unchecked
from fusedlab.faults.findings import Findings
from fusedlab.faults.record.accounts import Account
from fusedlab.faults.record.fingerprint import checksum_of_array, may_overlap, region_of
from fusedlab.faults.record.gradients import Lent
from fusedlab.faults.record.ledger import EXPORTS, Ledger
from fusedlab.faults.record.nodes import NodeRecord
from fusedlab.faults.record.saves import Keeper, Save, Write
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Interceptor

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


class Judge:
    """Reads the ledger as backward runs. A save is intact, or a finding, or a blind spot."""

    def __init__(self, ledger: Ledger, findings: Findings, interceptor: Interceptor) -> None:
        self._ledger, self._findings, self._interceptor = ledger, findings, interceptor
        self._record: NodeRecord | None = None
        self._unread: dict[Account, list[Save]] = {}  # these count only if its backward reads them

    def node_runs(self, record: NodeRecord) -> None:
        self._record, self._unread = record, {}
        if record.unchecked:
            self._interceptor.cannot_see(record.unchecked)
        if any(self._change_in(save) or not save.is_readable for save in record.guessed):
            self._interceptor.cannot_see(Unchecked.HIDDEN)
        if any(checksum_of_array(array) != total for array, total in record.arrays):
            self._interceptor.cannot_see(Unchecked.CHANGED_ARRAY)
        for stale in record.stale_inputs:
            self._findings.add_missing_mark_dirty(*stale)
        for save in record.used:
            self._unread.setdefault(save.account, []).append(save)
        for save in record.saves:
            if not save.is_readable:
                self._interceptor.cannot_see(Unchecked.UNREADABLE)
            elif save.will_raise() or (write := self._change_in(save)) is None:
                continue
            elif save.kept_by is Keeper.CTX:
                self._unread.setdefault(save.account, []).append(save)
            else:
                self.add_if_it_matters(save, write)

    def backward_ended(self) -> None:
        self._record, self._unread = None, {}

    def read_again(
        self, record: NodeRecord, read: list[Tensor], written: list[Tensor]
    ) -> list[Save]:
        """The unchecked saves that a call in the node's backward is the first to read."""
        if record is not self._record or not self._unread:
            return []
        found, of = [], self._ledger.accounts.of
        for tensor in read:
            saves, is_target = self._unread.get(of(tensor), []), any(tensor is t for t in written)
            for save in [each for each in saves if may_overlap(each.region, region_of(tensor))]:
                saves.remove(save)
                if save.kept_by is Keeper.CTX or not is_target:  # or it is a running total
                    found.append(save)
        for tensor in written:
            self._unread.pop(of(tensor), None)
        return found

    def judge_read(self, record: NodeRecord, save: Save, call: Call) -> None:
        if save.kept_by is Keeper.CTX:
            self._findings.add_spoiled(save, _first_write(save))
        elif (write := self._change_in(save)) is None:
            return
        elif call.name in EXPORTS:  # a kernel may read it, or use it as a workspace
            self._interceptor.cannot_see(Unchecked.HIDDEN)
        else:
            cause = Cause.CHECKPOINT_INPUT if record.sketches else Cause.READ_IN_BACKWARD
            self._findings.add_spoiled(save, write, cause)

    def gradient_came_back(self, lent: Lent) -> None:
        if (write := self._change_in(lent.save)) and lent.is_surely_shared:
            self._findings.add_shared_gradient(lent.save, write)
        elif write:
            self._interceptor.cannot_see(Unchecked.PART_OF_A_GRADIENT)

    def add_if_it_matters(self, save: Save, write: Write) -> None:
        if (node := internals.running_node()) is None:
            return
        name = graph.node_name(node)
        served = _SERVES.get(name, {}) if save.node == name else {}
        if save.slot not in served:
            self._findings.add_spoiled(save, write, node=name)
        elif (position := served[save.slot]) is not None:

            def node_has_run(gradients: tuple[Any, ...]) -> None:
                if gradients[position] is not None:
                    self._interceptor.tell(self._findings.add_spoiled, save, write)

            graph.after_next_run(node, node_has_run)

    def _change_in(self, save: Save) -> Write | None:
        is_changed = any(map(self._ledger.has_changed, (save, *save.parts)))
        return _first_write(save) if is_changed else None


def _first_write(save: Save) -> Write:
    """The ledger audits a save before it is judged, so a change has its write."""
    return next(each.changed_by for each in (save, *save.parts) if each.changed_by)
