"""The books of a run: each storage that it touches, and each hold on one.

Time is counted in ticks. Each tick also goes into the stream of allocations, which joins the two.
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

from fusedlab.memory.data import Part
from fusedlab.observe import internals
from fusedlab.observe.interrupts import holds_interrupts
from fusedlab.observe.places import Place


class Change(NamedTuple):
    """An allocation, or with a negative size a release."""

    address: int
    size: int
    in_backward: bool


Stream = list[Change | int]  # an int is a tick


@dataclass(slots=True, eq=False)
class Block:
    """One storage."""

    address: int | None
    bytes: int
    device: str
    first_seen: int
    freed: float = math.inf
    part: Part | None = None  # if it has one for life
    is_parameter: bool = False


@dataclass(slots=True, eq=False)
class Save:
    """A node's request to keep a tensor. A hook may keep something else, or nothing."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    place: Place | None
    node: str = ""
    slot: str = "saved"


@dataclass(slots=True, eq=False)
class Hold:
    block: Block
    save: Save
    start: int
    released: float = math.inf
    is_packed: bool = False  # it is a hook's, which may let go of the storage early

    @property
    def counts(self) -> bool:
        """What `lean` frees as soon as the program is done with it was only a temporary."""
        return not (self.is_packed and self.block.freed < self.released)

    @property
    def end(self) -> float:
        return min(self.released, self.block.freed)


def real_address(storage: UntypedStorage) -> int | None:
    with suppress(RuntimeError):  # a tensor subclass may only pretend to have memory
        return None if storage.device.type == "meta" else storage.data_ptr()
    return None


class Books:
    """Keeps no tensor alive."""

    def __init__(
        self, mark: Callable[[int], None], address: Callable[[UntypedStorage], int | None]
    ) -> None:
        self.blocks: list[Block] = []
        self.holds: list[Hold] = []
        self.unseen: list[str] = []
        self.is_open = True
        self._mark, self._address = mark, address
        self._clock = count()
        self._living: dict[int, Block] = {}
        self._watches: dict[int, weakref.ref[Any]] = {}

    def tick(self) -> int:
        now = next(self._clock)
        self._mark(now)
        return now

    def block(self, tensor: Tensor) -> Block | None:
        """None for a sparse tensor, which has no single storage."""
        if (storage := internals.storage_of(tensor)) is None:
            return None
        if (block := self._living.get(key := internals.identity(storage))) is None:
            block = Block(
                self._address(storage), storage.nbytes(), str(storage.device), self.tick()
            )
            self.blocks.append(block)
            self._living[key] = block
            self._when_gone(storage, partial(self._free, key))
        return block

    def count_as_one(self, twin: Tensor, original: Tensor) -> None:
        if (block := self.block(original)) and (storage := internals.storage_of(twin)) is not None:
            self._living[key := internals.identity(storage)] = block
            self._when_gone(storage, lambda: self._living.pop(key, None))

    def hold(self, hold: Hold, holder: object) -> None:
        """Until the holder or the storage is gone."""
        if hold.block.bytes and not hold.block.is_parameter:
            self.holds.append(hold)
            self._when_gone(holder, lambda: setattr(hold, "released", self.tick()))

    def cannot_count(self, what: str) -> None:
        if what not in self.unseen:
            self.unseen.append(what)

    def close(self) -> None:
        """A graph may outlive the run, and must not tick into a later one."""
        self.is_open = False
        self._watches.clear()

    def _free(self, key: int) -> None:
        if block := self._living.pop(key, None):
            block.freed = self.tick()

    def _when_gone(self, thing: object, then: Callable[[], object]) -> None:
        watch = weakref.ref(thing, partial(self._gone, then))
        self._watches[id(watch)] = watch

    @internals.never_compiled(nor_callees=True)
    @holds_interrupts
    def _gone(self, then: Callable[[], object], watch: object) -> None:
        if self._watches.pop(id(watch), None):
            then()
