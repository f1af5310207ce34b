"""Around each call: which storages it filled, which it saved, and how to fill them again."""

import weakref
from typing import Any

import torch
from torch import Tensor

from fusedlab.observe import internals
from fusedlab.observe.calls import tensors_in
from fusedlab.recompute.call import SavingCall
from fusedlab.recompute.describe import (
    Known,
    describe_copy,
    describe_inner,
    describe_result,
    read_back,
)
from fusedlab.recompute.internals import is_plain
from fusedlab.recompute.release import Waiting
from fusedlab.recompute.report import Entry, Fate
from fusedlab.recompute.rules import CHEAP
from fusedlab.recompute.saves import Save
from fusedlab.recompute.values import Value, Values

Before = list[tuple[Value | None, int | None]]  # each argument's value and version


class Notes:
    def __init__(self) -> None:
        self.values = Values()
        self.waiting = Waiting()
        self._saves = weakref.WeakSet[Save]()

    def entries(self) -> set[Entry]:
        """One for each storage that autograd still claims."""
        return {save.entry for save in list(self._saves) if save.entry is not None}

    def before(self, call: SavingCall) -> Before:
        self.waiting.tick()
        return [(self.values.intact(tensor), internals.version(tensor)) for tensor in call.tensors]

    def after(self, call: SavingCall, before: Before, result: Any) -> None:
        known: Known = {}
        overwritten = []
        for tensor, (value, version) in zip(call.tensors, before, strict=True):
            known[id(tensor)] = value
            if internals.version(tensor) != version:
                self.values.spoil([tensor])
                overwritten += [tensor] if value else []
        self._note_copies(call, known)
        made = self._note_results(call, known, overwritten, result)
        for index, save in enumerate(call.saves):
            self._note_save(call, index, save, made)

    def _note_copies(self, call: SavingCall, known: Known) -> None:
        for original, copy in call.copies:
            if self._is_new(copy, call):
                value = self.values.begin(copy, f"{call.name} (a copy)")
                describe_copy(value, copy, original, known)
                self.waiting.add(value)
                # The copy is saved, which the original may never be.
                known[id(original)] = read_back(original, copy, value) or known[id(original)]

    def _note_results(
        self, call: SavingCall, known: Known, overwritten: list[Tensor], result: Any
    ) -> Value | None:
        """Return the result's value, if it is a single tensor that the call has filled."""
        made = None
        for tensor in tensors_in(result):
            writes = any(tensor is each for each in overwritten)
            if writes or self._is_new(tensor, call):
                value = self.values.begin(tensor, call.name)
                kind = CHEAP.get(call.func)
                if kind and tensor is result and torch.is_grad_enabled():
                    value.entry.fate = Fate.NO_SOURCE
                    describe_result(value, tensor, call, kind, known, writes)
                    self.waiting.add(made := value)
        return made

    def _note_save(self, call: SavingCall, index: int, save: Save, made: Value | None) -> None:
        tensor = save.tensor
        if save.is_of_a_weight or tensor.requires_grad or not is_plain(tensor):
            return  # a weight or another leaf is there anyway
        value = self.values.find(tensor)
        if value is None and self._is_new(tensor, call):
            value = self.values.begin(tensor, f"{call.name} (inside)")
            if made:
                describe_inner(value, index, made, call)
                self.waiting.add(value)
        elif value is None:
            value = self.values.add(tensor, "an input", Fate.OUTSIDE)
        if value.dtype != tensor.dtype:
            value.spoil()
        value.claim(save)
        self._saves.add(save)

    def _is_new(self, tensor: Tensor, call: SavingCall) -> bool:
        if not is_plain(tensor) or self.values.find(tensor) is not None or call.name == ".grad":
            return False
        storage = tensor.untyped_storage()
        if any(storage is argument.untyped_storage() for argument in call.tensors):
            return False
        return storage.resizable() and storage.nbytes() > 0  # NumPy's memory is not resizable
