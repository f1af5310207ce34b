"""What is known of each storage that a forward pass touches."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, UntypedStorage

from fusedlab.observe import internals
from fusedlab.recompute.internals import tensors_sharing
from fusedlab.recompute.report import Entry, Fate
from fusedlab.recompute.saves import Recipe, Save, living
from fusedlab.recompute.steps import Step


@dataclass(slots=True, eq=False)
class Value:
    """The contents of one storage, from one write to the next. It keeps no memory alive."""

    entry: Entry
    storage: Callable[[], UntypedStorage | None]  # a weak reference
    dtype: object
    counter: Tensor | None = None
    version: int | None = None
    is_intact: bool = False  # the storage was made in the block, and surely still holds this value
    claims: list[weakref.ref[Save]] = field(default_factory=list)
    step: Step | None = None
    sources: list["Value | Tensor"] = field(default_factory=list)
    spares: list[Save] = field(default_factory=list)  # keep sources alive until its fate is known
    recipe: Recipe | None = None  # once it has been freed
    needs: list["Value"] = field(default_factory=list)  # the saved values that the recipe reads
    depth: int = 0  # the longest chain of freed values that leads here

    def check(self) -> bool:
        """Whether it is still intact. The counter tells of writes that the mode did not see."""
        if self.counter is not None and internals.version(self.counter) != self.version:
            self.spoil()
        return self.is_intact

    def spoil(self) -> None:
        """The storage may hold something else now. The step still tells what it did hold."""
        if self.is_intact:
            self.is_intact = False
            self.entry.fate = Fate.WRITTEN

    def is_private(self) -> bool:
        """Whether only our saves can reach the storage. If so, nothing can write to it again."""
        saves = living(self.claims)
        if not saves:
            return self.storage() is None
        return tensors_sharing(saves[0].tensor) == len(saves)

    def claim(self, save: Save) -> None:
        save.entry = self.entry
        if self.is_intact:
            save.tensor = save.tensor.detach()  # no one else has this, so it counts as one user
            self.claims.append(weakref.ref(save))

    def forget_step(self) -> None:
        self.step, self.sources, self.spares = None, [], []


class Values:
    """The present value of each storage."""

    def __init__(self) -> None:
        self._by_storage = weakref.WeakKeyDictionary[UntypedStorage, Value]()

    def find(self, tensor: Tensor) -> Value | None:
        storage = internals.storage_of(tensor)
        return None if storage is None else self._by_storage.get(storage)

    def intact(self, tensor: Tensor) -> Value | None:
        value = self.find(tensor)
        return value if value and value.check() and value.dtype == tensor.dtype else None

    def begin(self, tensor: Tensor, maker: str) -> Value:
        """A call has just filled the tensor, and no one has had the chance to write to it."""
        value = self.add(tensor, maker, Fate.COSTLY)
        value.counter, value.version = internals.counter_of(tensor), internals.version(tensor)
        value.is_intact = True
        return value

    def add(self, tensor: Tensor, maker: str, fate: Fate) -> Value:
        storage = tensor.untyped_storage()
        value = Value(Entry(maker, storage.nbytes(), fate), weakref.ref(storage), tensor.dtype)
        self._by_storage[storage] = value
        return value

    def spoil(self, tensors: list[Tensor]) -> None:
        for value in filter(None, map(self.find, tensors)):
            value.spoil()

    def spoil_all(self) -> None:
        for value in list(self._by_storage.values()):
            value.spoil()
