"""Judge what a saved-tensor hook gives back, and what a checkpoint computes the second time."""

from torch import Tensor

from fusedlab.faults.data import Cause, Unchecked
from fusedlab.faults.findings import Findings
from fusedlab.faults.judge import Judge
from fusedlab.faults.record.fingerprint import checksum_of
from fusedlab.faults.record.forwards import can_sketch, is_like, sketch
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.nodes import NodeRecord
from fusedlab.faults.record.packing import Recomputed, Token
from fusedlab.faults.record.saves import Save, Write
from fusedlab.observe.calls import Interceptor
from fusedlab.observe.storages import parts_of


class Reruns:
    """Backward must get what forward saved, whichever way it comes by it."""

    def __init__(self, ledger: Ledger, findings: Findings, judge: Judge, interceptor: Interceptor):
        self._ledger, self._findings, self._judge = ledger, findings, judge
        self._interceptor = interceptor
        self._reported: object = None  # one run that differs does so in many tensors

    def is_as_packed(self, save: Save, tensor: Tensor) -> bool:
        saves, parts = save.parts or [save], parts_of(tensor)
        if not save.is_readable or parts is None:
            self._interceptor.cannot_see(Unchecked.UNREADABLE)
            return True
        return all(
            each.saved_sum in (None, checksum_of(part, each.strides))
            for each, part in zip(saves, parts, strict=False)
        )

    def noise_came_back(self, token: Token, tensor: Tensor, again: Recomputed | None) -> None:
        """RReLU saves its noise before it draws it, so a copy made at the save holds garbage."""
        is_drawn = self._ledger.accounts.of(tensor) is token.save.account or (
            again is not None and not again.token.is_cut_short
        )
        if token.save.region is None and not is_drawn:
            self._interceptor.cannot_see(Unchecked.EARLY_COPY)

    def came_back_changed(self, token: Token, tensor: Tensor, again: Recomputed | None) -> None:
        save, accounts = token.save, set(map(self._ledger.accounts.of, parts_of(tensor) or ()))
        holders = [each for each in (save, *save.parts) if each.account in accounts]
        holders += [*token.copies, again.token.save] if again else token.copies
        if write := next((each.changed_by for each in holders if each.changed_by), None):
            self._judge.add_if_it_matters(save, (again and save.changed_by) or write)
        elif again is None:
            if not token.copies:  # or they are intact, and the hook has only rounded
                self._interceptor.cannot_see(Unchecked.HOOK_CHANGES)
        elif again.sources is not self._reported:
            self._reported = again.sources
            if write := self._write_to_a_source(save, again):
                self._findings.add_spoiled(save, write, Cause.CHECKPOINT_INPUT)
            elif tensor.device.type == "cpu":
                self._findings.add_other_rerun(save.node, save.event.place)
            else:
                self._interceptor.cannot_see(Unchecked.OTHER_RERUN)

    def outputs_came_again(self, record: NodeRecord, outputs: list[Tensor]) -> None:
        """The node starts a backward of its own, as a reentrant checkpoint does."""
        if not record.sketches or any(save.changed_by for save in (*record.saves, *record.used)):
            return
        for again in map(sketch, filter(can_sketch, outputs)):
            if not any(is_like(first, again) for first in record.sketches):
                self._findings.add_other_rerun(record.name, record.origin and record.origin.place)
                return

    def _write_to_a_source(self, save: Save, again: Recomputed) -> Write | None:
        """What the second run writes as well, such as a counter, is not to blame."""
        began = self._ledger.passes[0].event.number if self._ledger.passes else 0
        writes = (
            write
            for account in again.sources
            if account.writes[-1].event.number < began
            for write in account.writes
        )
        return next((write for write in writes if write.event.number > save.event.number), None)
