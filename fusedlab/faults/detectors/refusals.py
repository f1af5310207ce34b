"""Writes that PyTorch forbids.

1. It refuses most of them at once. The error's message picks the row in `causes.py`.
2. It allows `detach_` on a saved tensor, and raises only when backward needs that tensor.
"""

from torch import Tensor

from fusedlab.faults.causes import Cause, cause_of_refusal
from fusedlab.faults.check import described
from fusedlab.faults.data import Event, EventKind, Finding, FindingKind
from fusedlab.faults.detectors.base import CallEffects, Detector
from fusedlab.faults.trace import Write
from fusedlab.observe import internals
from fusedlab.observe.calls import Call, Op

_DETACHED_ERROR = "saved tensor that has been detached in-place"
_EARLIER_WRITE_ERROR = "another view of its base has been modified"
_SHAPE_ERROR = "doesn't match the broadcast shape"  # as vmap words it for add_


class Refusals(Detector):
    def failed(self, call: Call, error: BaseException) -> None:
        """Make a finding if the error is one with which PyTorch refuses a write (rule 1)."""
        is_new = isinstance(error, RuntimeError) and not self.checker.finding_for(error)
        if not (is_new and call.tensors and (cause := _cause(call, str(error)))):
            return
        tensor, place = _refused_tensor(cause, call), call.notes.place
        storage = self.trace.storage_of(tensor)
        label, aliases = storage.name(tensor, call.name, place), storage.aliases_of(tensor)
        facts = (call.name, place, storage.number, label, internals.version(tensor))
        refused = self.trace.log(EventKind.REFUSED_WRITE, *facts)
        finding = Finding(
            FindingKind.FORBIDDEN, cause, described(label, tensor.dtype, tensor.shape)
        )
        finding.noticed_at, finding.aliases, finding.write_event = place, aliases, refused.number
        if cause.row.blames_maker and storage.made_by:
            finding.made_at = storage.made_by[1]
        written: Event | None = refused
        if _EARLIER_WRITE_ERROR in str(error):  # PyTorch objects only now that the view is used
            events = (write.event for write in reversed(storage.writes))
            written = next((each for each in events if each.kind is EventKind.WRITE), None)
        if written:
            finding.blame(written)
        else:
            finding.written_between = (aliases[-1].place if aliases else None, place)
        self.checker.add(finding, written or refused, refused, error=error)

    def note_writes(self, call: Call, effects: CallEffects) -> None:
        """Mark the saves of a tensor that `detach_` was called on (rule 2)."""
        if call.name != Op.DETACH:
            return
        storage = self.trace.storage_of(call.tensors[0])
        if saves := [save for save in storage.saves_of(call.tensors[0]) if not save.detached_by]:
            facts = (Op.DETACH, effects.place, storage.number, storage.label)
            write = Write(self.trace.log(EventKind.UNCOUNTED_WRITE, *facts))
            for save in saves:
                save.detached_by = write

    def explain_error(self, error: RuntimeError) -> None:
        if _DETACHED_ERROR not in str(error):
            return
        saves = (save for each in self.checker.latest for save in (*each.saves, *each.operands))
        # A weight that was detached had no history to lose, so it comes last.
        detached = (save for save in saves if save.detached_by)
        save = min(detached, key=lambda save: save.storage.is_parameter, default=None)
        if save and save.detached_by:
            kind, cause = FindingKind.FORBIDDEN, Cause.DETACHED_SAVE
            self.checker.report(kind, save, save.detached_by, cause, error)


def _cause(call: Call, message: str) -> Cause | None:
    if _SHAPE_ERROR not in message:
        return cause_of_refusal(message)
    target, *operands = (len(internals.layers_of(tensor)) for tensor in call.tensors)
    return Cause.UNBATCHED_TARGET if target < max(operands, default=0) else None


def _refused_tensor(cause: Cause, call: Call) -> Tensor:
    if isinstance(out := call.kwargs.get("out"), Tensor):
        return out
    is_at_fault = (
        Tensor.is_inference if cause is Cause.INFERENCE_SAVED else internals.is_guarded_view
    )
    return next(filter(is_at_fault, call.tensors), call.tensors[0])
