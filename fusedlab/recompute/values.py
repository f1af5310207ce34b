"""What is known of each storage that a forward pass touches."""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from fusedlab.observe import internals
from fusedlab.recompute.internals import tensors_on, version
from fusedlab.recompute.report import Entry, Fate
from fusedlab.recompute.saves import Claims, Save
from fusedlab.recompute.steps import Step


@dataclass(slots=True, eq=False)
class Value:
    """The contents of one storage, from one write to the next. It keeps no memory alive."""

    entry: Entry
    storage: Callable[[], UntypedStorage | None]  # a weak reference
    dtype: torch.dtype
    is_intact: bool = False  # the storage was made in the block, and surely still holds this value
    counter: Tensor | None = None
    version: int | None = None
    claims: Claims = field(default_factory=Claims)

    step: Step | None = None
    sources: Sequence["Value | Tensor"] = ()
    length: int = 0  # the most steps since a value that was saved
    spares: Sequence[Save] = ()  # keep sources alive until its fate is known

    needs: Collection["Value"] = ()  # once freed, the saved values that its recipe reads
    depth: int = 0  # the longest chain of freed values that leads here

    @property
    def is_freed(self) -> bool:
        return self.entry.fate is Fate.FREED

    def check(self) -> bool:
        """Whether it is still intact. The counter tells of writes that the mode did not see."""
        if self.counter is not None and version(self.counter) != self.version:
            self.spoil()
        return self.is_intact

    def spoil(self) -> None:
        """The storage may hold something else now. The step still tells what it did hold."""
        if self.is_intact:
            self.is_intact = False
            self.entry.fate = Fate.WRITTEN

    def is_in_use(self) -> bool:
        """Whether more than our saves can reach it. If not, nothing can write to it ever again."""
        storage = self.storage()
        return self.is_intact and storage is not None and tensors_on(storage) > len(self.claims)

    def forget_step(self) -> None:
        self.step, self.sources, self.length = None, (), 0


class Values(dict[int, Value]):
    """The present value of each live storage, by its id."""

    def begin(self, tensor: Tensor, maker: str) -> Value:
        """A call has just filled the tensor, and no one has had the chance to write to it."""
        storage = tensor.untyped_storage()
        entry, key = Entry(maker, storage.nbytes(), Fate.COSTLY), id(storage)
        reference = weakref.ref(storage, partial(self.pop, key))
        value = self[key] = Value(entry, reference, tensor.dtype, True)
        if type(tensor) is Tensor:  # a fake one has no values to go wrong
            value.counter, value.version = internals.plain_counter_of(tensor), version(tensor)
        return value

    def spoil(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if value := self.get(id(internals.storage_of(tensor))):
                value.spoil()
