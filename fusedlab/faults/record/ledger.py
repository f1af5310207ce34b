"""The books of one recording: every save and write goes through here, onto the timeline."""

import weakref
from collections import deque
from typing import Any, Literal, NamedTuple

from torch import Tensor

from fusedlab.faults.data import Event, Step, Timeline
from fusedlab.faults.record.accounts import Account, Accounts, Save, Write
from fusedlab.faults.record.fingerprint import Region, checksum, region_of
from fusedlab.observe import internals
from fusedlab.observe.calls import Op
from fusedlab.observe.places import Place

MAX_EVENTS = 10_000
EXPORTS = frozenset({"numpy", "__array__", "data_ptr", "untyped_storage", "storage", "__dlpack__"})


class Pass(NamedTuple):
    """A backward pass that is running."""

    event: Event
    keeps_graph: bool
    repeats_since: int | None  # when its place last ran one


class Ledger:
    """Knows, for each live save, the first write that spoiled it."""

    def __init__(self) -> None:
        self.accounts = Accounts()
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.clock = 0
        self.backwards = 0
        self.steps = 0  # of all optimizers
        self.passes: list[Pass] = []  # outermost first
        self.saves: weakref.WeakSet[Save] = weakref.WeakSet()
        self.exported: weakref.WeakSet[Account] = weakref.WeakSet()
        self.last_run: dict[Place | None, int] = {}  # when each place last saved or ran backward
        self._recent_sums: dict[tuple[int, Region | None], int | None] = {}

    def recent_checksum(self, account: Account, region: Region | None) -> int | None:
        """One layer's saved output is often the next one's saved input: read it once."""
        key, recent = (account.number, region), self._recent_sums
        if key not in recent or account.is_exported:
            recent[key] = checksum(account.storage(), region)
        if len(recent) > 3:
            del recent[next(older for older in recent if older != key)]
        return recent[key]

    def timeline(self) -> Timeline:
        return Timeline(tuple(self.events), self.clock - len(self.events))

    def log(self, kind: Step, op: str, place: Place | None, *rest: Any) -> Event:
        event = Event(self.clock, kind, op, place, *rest)
        self.clock += 1
        if kind is not Step.SAVE:
            self._recent_sums.clear()
        self.events.append(event)
        return event

    def save(
        self,
        tensor: Tensor,
        op: str,
        place: Place | None,
        node: str | None = None,
        slot: str | None = None,
        kept_by: Literal["node", "hook", "ctx"] = "node",
        known: bool = False,
        compares_values: bool = True,
    ) -> Save:
        """`known` says that the program has held this very tensor object, so its id means it."""
        account = self.accounts.of(tensor)
        label = account.name(tensor, op, place)
        event = self.log(
            Step.SAVE, op, place, account.number, label, internals.version(tensor), node
        )
        self.last_run[place] = event.number
        storage, region = account.storage(), region_of(tensor) if compares_values else None
        if storage is not None and not storage.resizable():  # NumPy owns it, or shares it
            account.is_exported = True
        total = self.recent_checksum(account, region)
        save = Save(
            event=event,
            account=account,
            kept_by=kept_by,
            node=node,
            slot=slot,
            tensor_id=id(tensor) if known else 0,
            shape=() if tensor.is_nested else tuple(tensor.shape),
            dtype=str(tensor.dtype).removeprefix("torch."),
            aliases=account.chain(tensor) if known else (),
            backwards=self.backwards,
            counter=internals.counter_of(tensor),
            region=region,
            saved_sum=total,
            last_sum=total,
        )
        account.watch(save)
        self.saves.add(save)
        if region and account.is_exported:
            self.exported.add(account)
        if kept_by == "hook" and self.passes and account.recomputed is None:
            account.recomputed = save
        return save

    def attribute(self, save: Save, node: str, slot: str, compares_values: bool) -> None:
        """A hook packs a tensor before its node shows."""
        save.node, save.slot = node, slot
        save.saved_sum = save.saved_sum if compares_values else None

    def release(self, saves: list[Save]) -> None:
        """Their node has run, and let go of the tensors."""
        for save in saves:
            save.account.release(save)
            save.saved_sum = None

    def begin_backward(self, place: Place | None, keeps_graph: bool) -> None:
        event = self.log(Step.BACKWARD, Op.BACKWARD, place)
        self.passes.append(Pass(event, keeps_graph, self.last_run.get(place)))
        self.last_run[place] = event.number
        self.backwards += 1

    def end_backward(self) -> None:
        self.passes.pop()

    def end_step(self) -> None:
        self.steps += 1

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
        bumped = [
            save
            for save in account.live_saves()
            if save.kept_by == "node" and save.version(default=after) != save.event.version
        ]
        counted = bool(bumped) or not any(alias.op == Op.DATA for alias in chain)
        kind = Step.WRITE if counted else Step.UNCOUNTED_WRITE
        event = self.log(kind, op, place, account.number, account.label, after if counted else None)
        write = Write(event, before, chain, self.backwards)
        account.add_write(write)
        for save in bumped:
            is_first = (before, after) == (save.event.version, save.version(default=after))
            save.bumped_by = write if is_first else self._unseen(save, place)
            account.release(save)  # PyTorch's own check takes over from here
        self.compare(account, write)

    def compare(self, account: Account, write: Write) -> None:
        """Blame the write for each save on the account whose values it has changed."""
        sums: dict[object, int | None] = {}
        for save in account.live_saves():
            if save.region not in sums:
                sums[save.region] = save.checksum()
            total = sums[save.region]
            if total is not None and total != save.last_sum:
                save.last_sum = total
                save.changed_by = None if total == save.saved_sum else save.changed_by or write

    def has_changed(self, save: Save) -> bool:
        if save.saved_sum is None:
            return False
        return self.recent_checksum(save.account, save.region) not in (None, save.saved_sum)

    def has_news(self, account: Account) -> bool:
        latest = {(save.region, save.last_sum): save for save in account.live_saves()}
        return any(save.checksum() not in (None, save.last_sum) for save in latest.values())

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
        for save in old.live_saves():
            if save.tensor_id == id(tensor) and save.kept_by != "hook":
                event = self.log(Step.UNCOUNTED_WRITE, Op.SET_DATA, place, old.number, old.label)
                old.release(save)
                save.account, save.region = self.accounts.of(tensor), region_of(tensor)
                save.account.watch(save)
                self.compare(save.account, Write(event, backwards=self.backwards))

    def reset(self, tensor: Tensor, place: Place | None) -> None:
        """The counter was wound back, so PyTorch will accept the saves that it had spoiled."""
        account = self.accounts.of(tensor)
        if not account.writes:
            return
        self.log(
            Step.RESET, Op.RESET, place, account.number, account.label, internals.version(tensor)
        )
        for save in self.saves:
            if save.account is account and save.bumped_by and save.version() == save.event.version:
                write, save.bumped_by = save.bumped_by, None
                account.watch(save)
                self.compare(account, write)

    def audit(self, save: Save) -> None:
        """Backward needs the save now. Book any change to it that no known write explains."""
        until = self.passes[0].event.place if self.passes else None
        if save.kept_by == "node" and save.has_moved():
            save.bumped_by = save.bumped_by or self._unseen(save, until)
        elif save.changed_by is None and self.has_changed(save):
            save.changed_by = self._unseen(save, until)

    def _unseen(self, save: Save, until: Place | None) -> Write:
        account, kind = save.account, Step.WRITE if save.has_moved() else Step.UNCOUNTED_WRITE
        event = self.log(kind, Op.UNSEEN, None, account.number, account.label, save.version())
        return Write(event, backwards=self.backwards, between=(save.event.place, until))
