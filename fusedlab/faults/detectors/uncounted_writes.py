"""PyTorch calls that change a saved tensor and leave its version as it was.

1. Fused optimizers, collectives and a few kernels write with no version bump, and so may a custom
   Function. After such a call, the checksums of its arguments are compared.
2. After `tensor.data = other`, a node that holds this very tensor reads the other's memory.
3. When a counter is set back, PyTorch accepts the overwritten saves again.
"""

from torch import Tensor

from fusedlab.faults.data import EventKind
from fusedlab.faults.detectors.base import CallEffects, Detector
from fusedlab.faults.trace import StorageRecord, Write
from fusedlab.observe import internals
from fusedlab.observe.calls import Call, Op
from fusedlab.observe.fingerprints import checksum_of, region_of
from fusedlab.observe.places import Place
from fusedlab.observe.storages import may_write_uncounted


class UncountedWrites(Detector):
    def before(self, call: Call) -> None:
        if call.name == Op.SET_DATA:
            call.notes.detector_state[self] = self.trace.storage_of(call.tensors[0])

    def note_writes(self, call: Call, effects: CallEffects) -> None:
        if call.name == Op.SET_DATA:
            self._move_saves(call.tensors[0], effects.detector_state[self], effects.place)
        elif call.name == Op.RESET:
            for tensor in call.tensors:
                self._reset(tensor, effects.place)
        elif call.kind == "function" or may_write_uncounted(call.name):
            self._compare_arguments(call, effects.place)

    def _compare_arguments(self, call: Call, place: Place | None) -> None:
        """Note a write to each argument whose saved values the call has changed (rule 1)."""
        is_step = bool(place and place.in_optimizer and call.name.startswith("_fused_"))
        for storage, tensor in {self.trace.storage_of(t): t for t in call.tensors}.items():
            if (is_step and tensor.requires_grad) or storage.has_new_values():
                storage.name(tensor, call.name, place)
                self.trace.uncounted_write(storage, call.name, place)

    def _move_saves(self, tensor: Tensor, old: StorageRecord, place: Place | None) -> None:
        """After `tensor.data = other`, move the tensor's saves to its new storage (rule 2)."""
        trace, new = self.trace, self.trace.storage_of(tensor)
        if not (saves := old.saves_of(tensor)):
            return
        event = trace.log(EventKind.UNCOUNTED_WRITE, Op.SET_DATA, place, old.number, old.label)
        write = Write(event, backward_count=trace.backward_count)
        for save in saves:
            is_same = checksum_of(tensor, save.strides) == save.saved_checksum
            old.remove(save)
            save.storage, save.region, save.strides = new, region_of(tensor), tensor.stride()
            new.add(save)
            save.last_checksum = save.checksum()
            if is_same and save.shape == tensor.shape:
                save.saved_checksum, save.changed_by = save.last_checksum, None
            elif save.saved_checksum is not None:
                save.changed_by = save.changed_by or write
                if save.saved_checksum == save.last_checksum:  # the same bytes, in another order
                    save.saved_checksum = -1

    def _reset(self, tensor: Tensor, place: Place | None) -> None:
        """After a counter is set back, compare the values of the saves that now pass (rule 3)."""
        trace, storage = self.trace, self.trace.storage_of(tensor)
        if not storage.writes:
            return
        version = internals.version(tensor)
        trace.log(EventKind.RESET, Op.RESET, place, storage.number, storage.label, version)
        for save in trace.saves:
            if save.storage is storage and save.overwritten_by and not save.has_new_version():
                write, save.overwritten_by = save.overwritten_by, None
                storage.add(save)
                trace.compare_values(storage, write)
