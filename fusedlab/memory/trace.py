"""Record every storage that a run touches, and which nodes save it.

Time is counted in ticks. Each tick also goes into the log of allocations, so the two records join
with no clock to compare.
"""

import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fusedlab.memory.data import BudgetPart
from fusedlab.observe import internals
from fusedlab.observe.interrupts import holds_interrupts
from fusedlab.observe.places import Place
from fusedlab.observe.storages import StorageTable
from fusedlab.recompute.report import ReportRow

_OLDER = -1  # as an address, at which the run allocates nothing


class RunningNode(NamedTuple):
    name: str
    number: int


class CallStart(NamedTuple):
    tick: int
    next_node: int  # the number of the first node that the call makes
    name: str
    place: Place | None


class Allocation(NamedTuple):
    """With a negative size, a release."""

    address: int
    size: int
    in_backward: bool
    node: RunningNode | None = None


AllocationLog = list[Allocation | int]  # an int is a tick


@dataclass(slots=True, eq=False)
class SeenStorage:
    address: int | None
    bytes: int
    device: str
    first_seen: int
    freed: float = math.inf
    part: BudgetPart | None = None  # if it has one for life
    is_parameter: bool = False
    is_trained: bool = False
    stays: bool = False  # as the `.grad` of a tensor that outlives the run
    is_older_save: bool = False  # a graph from before the run holds it
    sharers: int = 1  # a copy-on-write clone is a second storage on the same memory


@dataclass(slots=True, eq=False)
class SaveRequest:
    """A node asks to keep a tensor. A hook may keep something else, or nothing."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    place: Place | None
    node: str = ""
    slot: str = "saved"
    forecast: ReportRow | None = None  # what `lean` would do with it


@dataclass(slots=True, eq=False)
class HeldSpan:
    """The time for which a storage is held for one save."""

    storage: SeenStorage
    save: SaveRequest
    start: int
    released: float = math.inf
    is_packed: bool = False  # it is a hook's, which may let go of the storage early

    @property
    def counts(self) -> bool:
        """What `lean` frees as soon as the program is done with it was only a temporary."""
        return not (self.is_packed and self.storage.freed < self.released)

    @property
    def end(self) -> float:
        return min(self.released, self.storage.freed)


def real_address(tensor: Tensor) -> int | None:
    with suppress(RuntimeError):  # a tensor subclass may only pretend to have memory
        return internals.address_of(tensor) or None
    return None


class MemoryTrace:
    """Keeps no tensor alive."""

    def __init__(self, mark: Callable[[int], None], address: Callable[[Tensor], int | None]):
        self.storages: list[SeenStorage] = []
        self.spans: list[HeldSpan] = []
        self.calls: list[CallStart] = []
        self.gradients_cleared = math.inf  # the tick at which that first happens
        self.has_stepped = False
        self.unseen: list[str] = []
        self.is_open = True
        self._mark, self._address = mark, address
        self._clock = count()
        self._living = StorageTable[SeenStorage](on_free=self._note_free)
        self._fakes = StorageTable[SeenStorage]()
        self._by_address: dict[int | None, weakref.ref[UntypedStorage]] = {}
        self._holders: dict[int, weakref.ref[Any]] = {}

    def tick(self) -> int:
        now = next(self._clock)
        self._mark(now)
        return now

    def storage_of(self, tensor: Tensor) -> SeenStorage | None:
        """None for a sparse tensor, which has no single storage."""
        if (storage := internals.storage_of(tensor)) is None:
            return None
        if (seen := self._living.get(storage) or self._fakes.get(storage)) is None:
            address = self._address(tensor)
            if seen := self._seen_at(address, storage):
                self._living[storage] = seen
                seen.sharers += 1
            else:
                seen = self._add(storage, address, self.tick())
            self._by_address[address] = weakref.ref(storage)
        return seen

    def _seen_at(self, address: int | None, storage: UntypedStorage) -> SeenStorage | None:
        """Another live storage on the same memory. One that was seen there may have moved."""
        other = self._by_address[address]() if address and address in self._by_address else None
        if other is None or (other.nbytes(), other.device) != (storage.nbytes(), storage.device):
            return None
        with internals.no_dispatch_modes(), internals.no_function_modes():
            view = torch.empty(0, dtype=torch.uint8, device=other.device).set_(other)
            return self._living.get(other) if real_address(view) == address else None

    def add_older(self, storage: UntypedStorage, is_saved: bool) -> None:
        """It is alive as the run starts, whether the run uses it or not."""
        if storage not in self._living:
            self._add(storage, _OLDER, -1).is_older_save = is_saved

    def _add(self, storage: UntypedStorage, address: int | None, now: int) -> SeenStorage:
        seen = self._living[storage] = SeenStorage(
            address, storage.nbytes(), str(storage.device), now
        )
        self.storages.append(seen)
        return seen

    def count_as_one(self, fake: Tensor, real: Tensor) -> None:
        if (seen := self.storage_of(real)) and (storage := internals.storage_of(fake)) is not None:
            self._fakes[storage] = seen

    def hold(self, span: HeldSpan, holder: object) -> None:
        """Until the holder or the storage is gone."""
        if span.storage.bytes and not span.storage.is_parameter:
            self.spans.append(span)
            reference = weakref.ref(holder, partial(self._note_release, span))
            self._holders[id(reference)] = reference

    def cannot_count(self, what: str) -> None:
        if what not in self.unseen:
            self.unseen.append(what)

    def close(self) -> None:
        """A graph may outlive the run, and must not tick into a later one."""
        self.is_open = False
        for table in (self._holders, self._living, self._fakes, self._by_address):
            table.clear()

    def _note_free(self, seen: SeenStorage) -> None:
        seen.sharers -= 1
        if not seen.sharers:
            seen.freed = self.tick()

    @internals.never_compiled(nor_callees=True)
    @holds_interrupts
    def _note_release(self, span: HeldSpan, reference: object) -> None:
        if self._holders.pop(id(reference), None):
            span.released = self.tick()
