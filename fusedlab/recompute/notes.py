"""Around each call: which storages it filled, which it saved, and how to fill them again."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedlab.observe.calls import tensors_in
from fusedlab.recompute import describe, pooling
from fusedlab.recompute.call import SavingCall
from fusedlab.recompute.internals import is_plain, version
from fusedlab.recompute.release import Waiting, is_negligible
from fusedlab.recompute.report import Entry, Fate
from fusedlab.recompute.rules import CHEAP, Kind
from fusedlab.recompute.saves import Claims, Save
from fusedlab.recompute.values import Value, Values


class Notes:
    """All that is known of one forward pass."""

    def __init__(self) -> None:
        self.values = Values()
        self._waiting = Waiting()
        self._entries = weakref.WeakSet[Entry]()
        self._loose = Claims()  # saves with no value: they stay, and only the report needs them
        self._largest = 0

    def before(self, call: SavingCall) -> SavingCall:
        for tensor, storage in zip(call.tensors, call.storages, strict=True):
            value = self.values.get(id(storage))
            if value and value.check() and value.dtype is tensor.dtype:
                call.known[id(tensor)] = value
        return call

    def after(self, call: SavingCall, result: Any) -> None:
        overwritten = self._note_writes(call)
        for original, copy in call.copies:
            self._note_copy(call, original, copy)
        made = None
        for tensor in (result,) if type(result) is Tensor else tensors_in(result):
            if (writes := id(tensor) in overwritten) or self._is_new(tensor, call):
                value = self.values.begin(tensor, call.name)
                if tensor is result and (kind := CHEAP.get(call.func)) and torch.is_grad_enabled():
                    self._note_step(made := value, tensor, call, kind, writes)
        for index, (tensor, save) in enumerate(call.saved):
            if save:
                self._note_save(call, index, save, tensor, made)
        if call.saved:
            self._waiting.tick()

    def close(self) -> list[Entry]:
        """Free what can be freed, and return an entry for each storage that is still claimed."""
        self._waiting.sweep()
        self._waiting = Waiting()
        self.values.clear()
        entries = [*self._entries, *_loose_entries(self._loose.saves())]
        self._entries.clear()
        self._loose.clear()
        self._largest = 0
        return entries

    def _note_writes(self, call: SavingCall) -> list[int]:
        """Return the ids of the known tensors that the call wrote to."""
        if call.func is functional.batch_norm:  # it updates its statistics, and counts no write
            for tensor, storage in zip(call.tensors[1:], call.storages[1:], strict=True):
                if id(storage) in self.values and not tensor.requires_grad:
                    self.values[id(storage)].spoil()
        if (versions := list(map(version, call.tensors))) == call.versions:
            return []
        changes = zip(call.tensors, versions, call.versions, strict=True)
        written = [tensor for tensor, new, old in changes if new != old]
        self.values.spoil(written)
        return [id(tensor) for tensor in written if id(tensor) in call.known]

    def _note_step(
        self, value: Value, result: Tensor, call: SavingCall, kind: Kind, writes: bool
    ) -> None:
        if is_negligible(value.entry.nbytes, self._largest):
            value.entry.fate = Fate.SMALL
            return
        value.entry.fate = Fate.NO_SOURCE
        if kind is not Kind.MAX_POOLING:
            describe.describe_result(value, result, call, kind, writes)
        elif call.saved and not pooling.is_dilated(call):
            indices, _ = call.saved[-1]
            of_indices = self.values.begin(indices, f"{call.name} (inside)")
            describe.describe_pooling(value, result, of_indices, indices, call)
        if value.step and (kind is Kind.JOIN or _is_enlargement(value, kind)):
            self._keep_parts(value, call)

    def _note_copy(self, call: SavingCall, original: Tensor, copy: Tensor) -> None:
        if self._is_new(copy, call):
            value = self.values.begin(copy, f"{call.name} (a copy)")
            value.entry.fate = Fate.NO_SOURCE
            describe.describe_copy(value, copy, original, call.known)
            # The copy is saved, which the original may never be.
            if told := describe.read_back(original, copy, value):
                call.known[id(original)] = told

    def _keep_parts(self, whole: Value, call: SavingCall) -> None:
        """The parts may take less memory: a DenseNet's joins share them, and a repeat has few."""
        whole.spares = spares = []
        sources = set(map(id, whole.sources))
        for part in call.tensors:
            if (value := call.known.get(id(part))) and id(value) in sources:
                spares.append(spare := Save(part.detach(), version(part)))
                self._claim(value, spare)
        self._waiting.add(whole)

    def _note_save(
        self, call: SavingCall, index: int, save: Save, tensor: Tensor, made: Value | None
    ) -> None:
        if id(tensor) not in call.known and not is_plain(tensor):
            return
        storage = tensor.untyped_storage()
        value = self.values.get(id(storage))
        if value is None and storage not in call.storages:
            save.inside = call.name
            if made and describe.can_repeat_inner(storage.nbytes(), made, call):
                value = self.values.begin(tensor, f"{call.name} (inside)")
                describe.describe_inner(value, index, made)
        if value is None:
            self._loose.join(save)
            return
        if value.dtype is not tensor.dtype:
            value.spoil()
        if value.is_intact and save.content is tensor:
            save.content = tensor.detach()  # no one else has this, so it counts as one user
        if not value.entry.is_needed:
            value.entry.is_needed = True
            self._entries.add(value.entry)
            self._largest = max(self._largest, value.entry.nbytes)
        self._claim(value, save)

    def _claim(self, value: Value, save: Save) -> None:
        save.entry = value.entry
        value.claims.join(save)
        if value.step and value.is_intact and value.entry.fate is not Fate.IN_USE:
            self._waiting.add(value)

    def _is_new(self, tensor: Tensor, call: SavingCall) -> bool:
        if id(tensor) in call.known or not is_plain(tensor) or call.name == ".grad":
            return False
        storage = tensor.untyped_storage()
        if storage in call.storages or id(storage) in self.values:
            return False
        return storage.resizable() and storage.nbytes() > 0  # NumPy's memory is not resizable


def _is_enlargement(value: Value, kind: Kind) -> bool:
    if kind is not Kind.REARRANGEMENT or not isinstance(source := value.sources[0], Value):
        return False
    return 2 * source.entry.nbytes <= value.entry.nbytes


def _loose_entries(saves: list[Save]) -> list[Entry]:
    """One for each maker, of the storages that have no value."""
    makers = {
        save.content.untyped_storage(): save.inside
        for save in saves
        if isinstance(save.content, Tensor)
    }
    sizes: Counter[str | None] = Counter()
    for storage, maker in makers.items():
        sizes[maker] += storage.nbytes()
    return [
        Entry(f"{maker} (inside)", size, Fate.COSTLY)
        if maker
        else Entry("an input", size, Fate.OUTSIDE)
        for maker, size in sizes.items()
    ]
