"""An account for each live storage: its names, its latest writes, and the saves that rely on it."""

import weakref
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from torch import Tensor, UntypedStorage, nn

from fusedlab.faults.data import Alias, Event
from fusedlab.faults.record.fingerprint import Region, checksum
from fusedlab.faults.record.names import label_for
from fusedlab.observe import internals
from fusedlab.observe.interrupts import holds_interrupts
from fusedlab.observe.places import Place

_MAX_ALIASES = 256
_MAX_CHAIN = 4
_MAX_WRITES = 8

Chain = tuple[Alias, ...]


@dataclass(slots=True)
class Write:
    """A write, or where `between` is set, the interval in which an unseen one fell."""

    event: Event
    version_before: int | None = None
    aliases: Chain = ()
    backwards: int = 0  # how many backward passes had begun
    between: tuple[Place | None, Place | None] | None = None


@dataclass(eq=False, slots=True, weakref_slot=True)
class Save:
    """A tensor that backward will read. It lives as long as its node. Only the ledger edits it."""

    event: Event
    account: "Account"
    kept_by: Literal["node", "hook", "ctx"]  # only a node checks the version
    node: str | None
    slot: str | None
    tensor_id: int
    shape: tuple[int, ...]
    dtype: str
    aliases: Chain
    backwards: int
    counter: Tensor | None
    region: Region | None
    saved_sum: int | None
    last_sum: int | None
    bumped_by: Write | None = None
    changed_by: Write | None = None

    @holds_interrupts  # or Python would swallow it
    def __del__(self) -> None:
        self.account.release(self)

    def version(self, default: int | None = None) -> int | None:
        return default if self.counter is None else internals.version(self.counter)

    def is_released(self) -> bool:
        return self.event.number not in self.account.saves and self.bumped_by is None

    def has_moved(self) -> bool:
        return self.version(default=self.event.version) != self.event.version

    def checksum(self) -> int | None:
        return checksum(self.account.storage(), self.region)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Account:
    """One storage, which a tensor shares with its views."""

    number: int
    weak_storage: "weakref.ref[UntypedStorage] | None"
    made_by: tuple[str, Place | None] | None = None
    label: str | None = None
    is_named: bool = False  # or the label only stands in for a variable
    is_parameter: bool = False
    is_exported: bool = False  # NumPy or a raw pointer can reach it
    chains: dict[int, Chain] = field(default_factory=dict)  # by id: a weakref breaks swap_tensors
    writes: tuple[Write, ...] = ()
    saves: dict[int, "weakref.ref[Save]"] = field(default_factory=dict)  # by event number
    recomputed: Save | None = None  # a checkpoint drops the graph that held this save

    def storage(self) -> UntypedStorage | None:
        return self.weak_storage() if self.weak_storage else None

    def live_saves(self) -> list[Save]:
        return [save for reference in list(self.saves.values()) if (save := reference())]

    def watch(self, save: Save) -> None:
        self.saves[save.event.number] = weakref.ref(save)

    def release(self, save: Save) -> None:
        self.saves.pop(save.event.number, None)

    def add_write(self, write: Write) -> None:
        self.writes = (*self.writes, write)[-_MAX_WRITES:]

    def chain(self, tensor: Tensor) -> Chain:
        return self.chains.get(id(tensor), ())

    def add_alias(self, source: Tensor, alias: object, op: str, place: Place | None) -> None:
        step = Alias(op, place, alias is source)
        chain = self.chain(source)
        self.chains.pop(id(alias), None)
        self.chains[id(alias)] = (*(each for each in chain if each != step), step)[-_MAX_CHAIN:]
        if len(self.chains) > _MAX_ALIASES:
            del self.chains[next(iter(self.chains))]

    def name(self, tensor: Tensor, op: str, place: Place | None) -> str:
        if self.label is None or not self.is_named:
            self.is_parameter = isinstance(internals.base_of(tensor), nn.Parameter)
            self.label, self.is_named = label_for(tensor, op, place, self.made_by)
        return self.label


class Accounts:
    """Finds a tensor's account. An account goes when its storage does."""

    def __init__(self) -> None:
        self._numbers = count()
        self._by_storage: dict[int, Account] = {}
        self._without_storage = weakref.WeakValueDictionary[int, Account]()

    def of(self, tensor: Tensor) -> Account:
        storage = internals.storage_of(tensor)
        if storage is None:
            fresh = Account(next(self._numbers), None)
            return self._without_storage.setdefault(internals.identity(tensor), fresh)
        key, accounts = internals.identity(storage), self._by_storage
        if (account := accounts.get(key)) is None:
            reference = weakref.ref(storage, lambda _: accounts.pop(key, None))
            account = accounts[key] = Account(next(self._numbers), reference)
        return account

    def has(self, tensor: Tensor) -> bool:
        storage = internals.storage_of(tensor)
        return storage is None or internals.identity(storage) in self._by_storage

    def unused_number(self) -> int:
        return next(self._numbers)

    def clear(self) -> None:
        self._by_storage.clear()
