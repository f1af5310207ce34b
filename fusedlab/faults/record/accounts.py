"""An account for each live storage: its names, its latest writes, and the saves that rely on it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, islice

from torch import Tensor, UntypedStorage, nn

from fusedlab.faults.data import Alias, Step
from fusedlab.faults.record.names import label_for
from fusedlab.faults.record.saves import Chain, Keeper, Save, Write
from fusedlab.observe import internals
from fusedlab.observe.places import Place

_MAX_ALIASES = 256
_MAX_CHAIN = 4
_MAX_WRITES = 8
_LATEST_SAVES = 16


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
    saves: dict[int, "weakref.ref[Save]"] = field(default_factory=dict)  # by id, oldest first
    uses: dict[int, "weakref.ref[Save]"] = field(default_factory=dict)  # compared only when read

    def storage(self) -> UntypedStorage | None:
        return self.weak_storage() if self.weak_storage else None

    def live_saves(self, limit: int | None = None) -> list[Save]:
        """The latest first."""
        references = list(islice(reversed(self.saves.values()), limit))
        return [save for reference in references if (save := reference())]

    def saves_where(self, test: Callable[[Save], bool]) -> list[Save]:
        """Go past the latest saves only if the oldest of them passes the test.

        A loop over the rows of one tensor would take quadratic time otherwise. A save that is
        skipped here is still audited when its node runs.
        """
        latest = self.live_saves(_LATEST_SAVES) if self.saves else []
        found = list(filter(test, latest))
        if len(latest) == _LATEST_SAVES and latest[-1] in found:
            found += filter(test, self.live_saves()[_LATEST_SAVES:])
        return found

    def saves_of(self, tensor: Tensor) -> list[Save]:
        """Those that hold this very tensor, and not just its memory."""
        saves = (reference() for reference in [*self.saves.values(), *self.uses.values()])
        held = (save for save in saves if save and save.kept_by is not Keeper.HOOK)
        return [save for save in held if save.identity == internals.identity(tensor)]

    def has_news(self) -> bool:
        """Whether one of the latest saves has changed since it was last compared."""
        latest = {(save.region, save.last_sum): save for save in self.live_saves(_LATEST_SAVES)}
        return any(save.checksum() not in (None, save.last_sum) for save in latest.values())

    def watch(self, save: Save) -> None:
        (self.uses if save.kept_by is Keeper.UNKNOWN else self.saves)[id(save)] = weakref.ref(save)

    def release(self, save: Save) -> None:
        self.saves.pop(id(save), None)
        self.uses.pop(id(save), None)

    def write_from(self, version: int | None) -> Write | None:
        """The write that moved the counter off this version, if it is among the latest."""
        counted = (write for write in self.writes if write.event.kind is Step.WRITE)
        return next((write for write in counted if write.version_before == version), None)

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
        # No variable can turn up while an optimizer steps, and the search for one is slow.
        if self.label is None or not (self.is_named or (place and place.in_optimizer)):
            base = internals.base_of(tensor)
            is_trained = base.requires_grad and base.is_leaf  # as by a hand-written descent
            self.is_parameter |= is_trained or isinstance(base, nn.Parameter)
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
