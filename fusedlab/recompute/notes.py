"""Around each call: which storages it filled, which it saved, and how to fill them again."""

import weakref
from typing import Any

import torch
from torch import Tensor

from fusedlab.observe import internals
from fusedlab.observe.calls import tensors_in
from fusedlab.recompute import describe
from fusedlab.recompute.call import SavingCall
from fusedlab.recompute.describe import Known
from fusedlab.recompute.internals import is_plain
from fusedlab.recompute.release import Waiting
from fusedlab.recompute.report import Entry, Fate
from fusedlab.recompute.rules import CHEAP, Kind
from fusedlab.recompute.saves import Save
from fusedlab.recompute.values import Value, Values

Before = tuple[Known, list[int | None]]  # each argument's value, and its version


class Notes:
    """All that is known of one forward pass."""

    def __init__(self) -> None:
        self.values = Values()
        self._waiting = Waiting()
        self._entries = weakref.WeakSet[Entry]()

    def before(self, call: SavingCall) -> Before:
        known: Known = {}
        for tensor in call.tensors:
            value = self.values.find(tensor.untyped_storage())
            is_usable = value and value.check() and value.dtype is tensor.dtype
            known[id(tensor)] = value if is_usable else None
        return known, list(map(internals.version, call.tensors))

    def after(self, call: SavingCall, before: Before, result: Any) -> None:
        known, versions = before
        overwritten = []
        for tensor, version in zip(call.tensors, versions, strict=True):
            if internals.version(tensor) != version:
                self.values.spoil([tensor])
                overwritten += [id(tensor)] if known[id(tensor)] else []
        for original, copy in call.copies:
            self._note_copy(call, original, copy, known)
        made = None
        for tensor in tensors_in(result):
            if (writes := id(tensor) in overwritten) or self._is_new(tensor, call):
                value = self.values.begin(tensor, call.name)
                if tensor is result and (kind := CHEAP.get(call.func)) and torch.is_grad_enabled():
                    value.entry.fate, made = Fate.NO_SOURCE, value
                    describe.describe_result(value, tensor, call, kind, known, writes)
                    if kind is Kind.JOIN and value.step:
                        self._keep_parts(value, call, known)
        for index, (tensor, save) in enumerate(call.saved):
            if save and is_plain(tensor):
                self._note_save(call, index, save, tensor, made)

    def tick(self) -> None:
        self._waiting.tick()

    def close(self) -> list[Entry]:
        """Free what can be freed, and return an entry for each storage that is still claimed."""
        self._waiting.sweep()
        self._waiting = Waiting()
        self.values.clear()
        entries = list(self._entries)
        self._entries.clear()
        return entries

    def _note_copy(self, call: SavingCall, original: Tensor, copy: Tensor, known: Known) -> None:
        if self._is_new(copy, call):
            value = self.values.begin(copy, f"{call.name} (a copy)")
            value.entry.fate = Fate.NO_SOURCE
            describe.describe_copy(value, copy, original, known)
            # The copy is saved, which the original may never be.
            known[id(original)] = describe.read_back(original, copy, value) or known[id(original)]

    def _keep_parts(self, join: Value, call: SavingCall, known: Known) -> None:
        """Joins that share their parts, as in a DenseNet, take more memory than the parts."""
        join.spares = spares = []
        for part in call.tensors:
            if value := known[id(part)]:
                spares.append(spare := Save(part.detach(), internals.version(part)))
                self._claim(value, spare)
        self._waiting.add(join)

    def _note_save(
        self, call: SavingCall, index: int, save: Save, tensor: Tensor, made: Value | None
    ) -> None:
        value = self.values.find(tensor.untyped_storage())
        if value is None and self._is_new(tensor, call):
            value = self.values.begin(tensor, f"{call.name} (inside)")
            if made:
                describe.describe_inner(value, index, made, call)
        elif value is None:
            value = self.values.add(tensor, "an input", Fate.OUTSIDE)
        if value.dtype is not tensor.dtype:
            value.spoil()
        if value.is_intact and save.content is tensor:
            save.content = tensor.detach()  # no one else has this, so it counts as one user
        if not value.entry.is_needed:
            value.entry.is_needed = True
            self._entries.add(value.entry)
        self._claim(value, save)

    def _claim(self, value: Value, save: Save) -> None:
        save.entry = value.entry
        value.claims.join(save)
        if value.step and value.is_intact and value.entry.fate is not Fate.IN_USE:
            self._waiting.add(value)

    def _is_new(self, tensor: Tensor, call: SavingCall) -> bool:
        if not is_plain(tensor) or call.name == ".grad":
            return False
        storage = tensor.untyped_storage()
        if self.values.find(storage) or storage in map(Tensor.untyped_storage, call.tensors):
            return False
        return storage.resizable() and storage.nbytes() > 0  # NumPy's memory is not resizable
