"""The books of one recording: every save and write goes through here, onto the timeline."""

import weakref
from typing import Any

from torch import Tensor

from fusedlab.faults.data import Event, Step
from fusedlab.faults.record.accounts import Account, Accounts
from fusedlab.faults.record.fingerprint import Region, checksum, checksum_of, region_of
from fusedlab.faults.record.journal import Journal
from fusedlab.faults.record.saves import Keeper, Save, Write
from fusedlab.observe import internals
from fusedlab.observe.calls import Op
from fusedlab.observe.places import Place
from fusedlab.observe.storages import parts_of

EXPORTS = frozenset({"numpy", "__array__", "data_ptr", "untyped_storage", "storage", "__dlpack__"})


class Ledger(Journal):
    """Knows, for each live save, the first write that spoiled it."""

    def __init__(self) -> None:
        super().__init__()
        self.accounts = Accounts()
        self.saves: weakref.WeakSet[Save] = weakref.WeakSet()
        self.exported: weakref.WeakSet[Account] = weakref.WeakSet()
        self._recent_sums: dict[tuple[int, Region | None], int | None] = {}

    def recent_checksum(self, account: Account, region: Region | None) -> int | None:
        """One layer's saved output is often the next one's saved input: read it once."""
        key, recent = (account.number, region), self._recent_sums
        if key not in recent or account.is_exported:
            recent[key] = checksum(account.storage(), region)
        if len(recent) > 3:
            del recent[next(older for older in recent if older != key)]
        return recent[key]

    def forget_sums(self) -> None:
        """Code has run that may have written anywhere."""
        self._recent_sums.clear()

    def log(self, kind: Step, op: str, place: Place | None, *rest: Any) -> Event:
        if kind is not Step.SAVE:
            self.forget_sums()
        return super().log(kind, op, place, *rest)

    def save(
        self,
        tensor: Tensor,
        op: str,
        place: Place | None,
        node: str | None = None,
        slot: str | None = None,
        kept_by: Keeper = Keeper.NODE,
        known: bool = False,
    ) -> Save:
        """`known` says that the program has held this very tensor object, so its id means it."""
        account = self.accounts.of(tensor)
        facts = (op, place, account.number, account.name(tensor, op, place))
        if kept_by is Keeper.UNKNOWN:  # not on the timeline, as it may be no save at all
            event = Event(self.clock - 1, Step.SAVE, *facts, internals.version(tensor), node)
        else:
            event = self.log(Step.SAVE, *facts, internals.version(tensor), node)
            self.last_run[place] = event.number
        save = self._open(tensor, account, event, slot, kept_by)
        if known:
            save.aliases = account.chain(tensor)
        if save.counter is None and not internals.has_values(tensor):
            parts = parts_of(tensor)
            save.is_readable = parts is not None
            save.parts = [
                self._open(p, self.accounts.of(p), event, slot, kept_by) for p in parts or ()
            ]
            if kept_by is Keeper.NODE:  # no empty tensor can share its counter
                save.counter = tensor
        self.saves.add(save)
        return save

    def _open(
        self, tensor: Tensor, account: Account, event: Event, slot: str | None, kept_by: Keeper
    ) -> Save:
        storage, region = account.storage(), region_of(tensor)
        if region and storage is not None and not storage.resizable():  # NumPy owns or shares it
            account.is_exported = True
        total = self.recent_checksum(account, region)
        save = Save.of(tensor, event, account, kept_by, slot, region, total, self.backwards)
        account.watch(save)
        if region and account.is_exported and account.saves:
            self.exported.add(account)
        return save

    def attribute(self, save: Save, node: str, slot: str, compares_values: bool) -> None:
        """A hook packs a tensor before its node shows."""
        save.node, save.slot = node, slot
        if not compares_values:
            save.saved_sum = save.region = None

    def release(self, saves: list[Save]) -> None:
        """Their node has run, and let go of the tensors."""
        for save in saves:
            save.account.release(save)
            save.saved_sum, save.is_freed = None, True
            if save.region is None:
                save.counter = None
            self.release(save.parts)

    def refuse(self, tensor: Tensor, op: str, place: Place | None) -> Event:
        account = self.accounts.of(tensor)
        label, version = account.name(tensor, op, place), internals.version(tensor)
        return self.log(Step.REFUSED_WRITE, op, place, account.number, label, version)

    def export(self, account: Account) -> None:
        account.is_exported = True
        if account.saves:
            self.exported.add(account)

    def write(
        self, account: Account, tensor: Tensor, op: str, place: Place | None, before: int | None
    ) -> None:
        """A call wrote to the tensor, whose version was `before`."""
        after = internals.version(tensor)
        account.name(tensor, op, place)
        chain = account.chain(tensor)
        bumped = account.saves_where(Save.will_raise) if account.saves else []
        counted = bool(bumped) or not any(alias.op == Op.DATA for alias in chain)
        kind = Step.WRITE if counted else Step.UNCOUNTED_WRITE
        event = self.log(kind, op, place, account.number, account.label, after if counted else None)
        write = Write(event, before, chain, self.backwards, region=region_of(tensor))
        account.add_write(write)
        for save in bumped:
            is_first = (before, after) == (save.event.version, save.version())
            save.bumped_by = write if is_first else self._unseen(save, place)
            account.release(save)  # PyTorch's own check takes over from here
        if account.saves:
            self.compare(account, write)

    def compare(self, account: Account, write: Write) -> None:
        """Blame the write for each save on the account whose values it has changed."""
        sums: dict[Region | None, int | None] = {}

        def book(save: Save) -> bool:
            if not write.may_reach(save):
                return False
            if save.region not in sums:
                sums[save.region] = save.checksum()
            total, save.compared_at = sums[save.region], write.event.number
            if total is None or total == save.last_sum:
                return False
            save.last_sum = total
            save.changed_by = None if total == save.saved_sum else save.changed_by or write
            return True

        account.saves_where(book)

    def has_changed(self, save: Save) -> bool:
        if save.saved_sum is None:
            return False
        return self.recent_checksum(save.account, save.region) not in (None, save.saved_sum)

    def uncounted(
        self,
        account: Account,
        op: str,
        place: Place | None,
        between: tuple[Place | None, Place | None] | None = None,
    ) -> None:
        """Values have changed, and no version counter knows."""
        event = self.log(Step.UNCOUNTED_WRITE, op, place, account.number, account.label)
        exports = [chain for chain in account.chains.values() if chain[-1].op in EXPORTS]
        write = Write(event, None, exports[-1] if exports else (), self.backwards, between)
        account.add_write(write)
        self.compare(account, write)

    def rebind(self, tensor: Tensor, old: Account, place: Place | None) -> None:
        """After `tensor.data = other`, a node that holds this very tensor reads the other."""
        new, write = self.accounts.of(tensor), None
        for save in old.saves_of(tensor):
            if write is None:
                event = self.log(Step.UNCOUNTED_WRITE, Op.SET_DATA, place, old.number, old.label)
                write = Write(event, backwards=self.backwards)
            is_same = checksum_of(tensor, save.strides) == save.saved_sum
            old.release(save)
            save.account, save.region, save.strides = new, region_of(tensor), tensor.stride()
            new.watch(save)
            save.last_sum = save.checksum()
            if is_same and save.shape == tensor.shape:
                save.saved_sum, save.changed_by = save.last_sum, None
            elif save.saved_sum is not None:
                save.changed_by = save.changed_by or write
                if save.saved_sum == save.last_sum:  # the same bytes, read in another order
                    save.saved_sum = -1

    def detach(self, tensor: Tensor, place: Place | None) -> None:
        """After `tensor.detach_()`, a node that holds this very tensor has lost its history."""
        account = self.accounts.of(tensor)
        if saves := [save for save in account.saves_of(tensor) if save.detached_by is None]:
            event = self.log(Step.UNCOUNTED_WRITE, Op.DETACH, place, account.number, account.label)
            for save in saves:
                save.detached_by = Write(event)

    def reset(self, tensor: Tensor, place: Place | None) -> None:
        """The counter was wound back, so PyTorch will accept the saves that it had spoiled."""
        account = self.accounts.of(tensor)
        if not account.writes:
            return
        self.log(
            Step.RESET, Op.RESET, place, account.number, account.label, internals.version(tensor)
        )
        for save in self.saves:
            if save.account is account and save.bumped_by and not save.has_moved():
                write, save.bumped_by = save.bumped_by, None
                account.watch(save)
                self.compare(account, write)

    def audit(self, save: Save) -> None:
        """Backward needs the save now. Book any change to it that is not booked yet."""
        if save.will_raise():
            write = save.bumped_by or save.account.write_from(save.event.version)
            save.bumped_by = write or self._unseen(save, self.backward_place)
            return
        for each in (save, *save.parts):
            if each.changed_by is None and self.has_changed(each):
                writes = (w for w in each.account.writes if w.event.number > each.compared_at)
                write = next((write for write in writes if write.may_reach(each)), None)
                each.changed_by = write or self._unseen(each, self.backward_place)

    def _unseen(self, save: Save, until: Place | None) -> Write:
        account, kind = save.account, Step.WRITE if save.has_moved() else Step.UNCOUNTED_WRITE
        event = self.log(kind, Op.UNSEEN, None, account.number, account.label, save.version())
        ended = self.backwards - len(self.passes)  # it may be older than the pass that finds it
        return Write(event, backwards=ended, between=(save.event.place, until))
