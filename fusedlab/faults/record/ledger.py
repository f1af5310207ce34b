"""The books of one recording: every save and write goes through here, onto the timeline."""

import weakref
from collections import deque
from typing import Any, Literal

from torch import Tensor

from fusedlab.faults.data import Event, Timeline
from fusedlab.faults.record.fingerprint import Region, checksum, region_of
from fusedlab.faults.record.storages import Lane, Lanes, Save, Write
from fusedlab.observe import internals
from fusedlab.observe.places import Place

MAX_EVENTS = 10_000


class Ledger:
    """Knows, for each live save, the first write that spoiled it."""

    def __init__(self) -> None:
        self.lanes = Lanes()
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.clock = 0
        self.backwards = 0
        self.saves: weakref.WeakSet[Save] = weakref.WeakSet()
        self.exported: weakref.WeakSet[Lane] = weakref.WeakSet()
        self.last_run: dict[Place | None, int] = {}  # when each place last saved or ran backward
        self._recent_sums: dict[tuple[int, Region | None], int | None] = {}

    def recent_checksum(self, lane: Lane, region: Region | None) -> int | None:
        """One layer's saved output is often the next one's saved input: read it once."""
        key, recent = (lane.number, region), self._recent_sums
        if key not in recent or lane.is_exported:
            recent[key] = checksum(lane.storage(), region)
        if len(recent) > 3:
            del recent[next(older for older in recent if older != key)]
        return recent[key]

    def timeline(self) -> Timeline:
        return Timeline(tuple(self.events), self.clock - len(self.events))

    def log(self, kind: Any, op: str, place: Place | None, *rest: Any) -> Event:
        event = Event(self.clock, kind, op, place, *rest)
        self.clock += 1
        if kind != "save":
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
        lane = self.lanes.of(tensor)
        label = lane.name(tensor, op, place)
        event = self.log("save", op, place, lane.number, label, internals.version(tensor), node)
        self.last_run[place] = event.number
        storage, region = lane.storage(), region_of(tensor) if compares_values else None
        if storage is not None and not storage.resizable():  # NumPy owns it, or shares it
            lane.is_exported = True
        total = self.recent_checksum(lane, region)
        save = Save(
            event=event,
            lane=lane,
            kept_by=kept_by,
            node=node,
            slot=slot,
            tensor_id=id(tensor) if known else 0,
            shape=() if tensor.is_nested else tuple(tensor.shape),
            dtype=str(tensor.dtype).removeprefix("torch."),
            aliases=lane.chain(tensor) if known else (),
            backwards=self.backwards,
            counter=internals.counter_of(tensor),
            region=region,
            saved_sum=total,
            last_sum=total,
        )
        lane.watch(save)
        self.saves.add(save)
        if region and lane.is_exported:
            self.exported.add(lane)
        return save

    def export(self, lane: Lane) -> None:
        lane.is_exported = True
        if lane.saves:
            self.exported.add(lane)

    def write(
        self, lane: Lane, tensor: Tensor, op: str, place: Place | None, before: int | None
    ) -> None:
        """A call wrote to the tensor, whose version was `before`."""
        after = internals.version(tensor)
        lane.name(tensor, op, place)
        chain = lane.chain(tensor)
        bumped = [
            save
            for save in lane.live_saves()
            if save.kept_by == "node" and save.version(default=after) != save.event.version
        ]
        counted = bool(bumped) or not any(alias.op == ".data" for alias in chain)
        kind = "write" if counted else "uncounted write"
        event = self.log(kind, op, place, lane.number, lane.label, after if counted else None)
        write = Write(event, before, chain, self.backwards)
        lane.add_write(write)
        for save in bumped:
            is_first = (before, after) == (save.event.version, save.version(default=after))
            save.bumped_by = write if is_first else self.unseen(save, place)
            lane.release(save)  # PyTorch's own check takes over from here
        self.compare(lane, write)

    def compare(self, lane: Lane, write: Write) -> None:
        """Blame the write for each save on the lane whose values it has changed."""
        sums: dict[object, int | None] = {}
        for save in lane.live_saves():
            if save.region not in sums:
                sums[save.region] = save.checksum()
            total = sums[save.region]
            if total is not None and total != save.last_sum:
                save.last_sum = total
                save.changed_by = None if total == save.saved_sum else save.changed_by or write

    def has_changed(self, save: Save) -> bool:
        if save.saved_sum is None:
            return False
        return self.recent_checksum(save.lane, save.region) not in (None, save.saved_sum)

    def has_news(self, lane: Lane) -> bool:
        latest = {(save.region, save.last_sum): save for save in lane.live_saves()}
        return any(save.checksum() not in (None, save.last_sum) for save in latest.values())

    def uncounted(
        self,
        lane: Lane,
        op: str,
        place: Place | None,
        between: tuple[Place | None, Place | None] | None = None,
    ) -> None:
        """Values have changed, and no version counter knows."""
        event = self.log("uncounted write", op, place, lane.number, lane.label)
        exports = [chain for chain in lane.chains.values() if chain[-1].op in EXPORTS]
        write = Write(event, None, exports[-1] if exports else (), self.backwards, between)
        lane.add_write(write)
        self.compare(lane, write)

    def rebind(self, tensor: Tensor, old: Lane, place: Place | None) -> None:
        """After `tensor.data = other`, a node that holds this very tensor reads the other."""
        for save in old.live_saves():
            if save.tensor_id == id(tensor) and save.kept_by != "hook":
                event = self.log("uncounted write", ".data =", place, old.number, old.label)
                old.release(save)
                save.lane, save.region = self.lanes.of(tensor), region_of(tensor)
                save.lane.watch(save)
                self.compare(save.lane, Write(event, backwards=self.backwards))

    def reset(self, tensor: Tensor, place: Place | None) -> None:
        """The counter was wound back, so PyTorch will accept the saves that it had spoiled."""
        lane = self.lanes.of(tensor)
        if not lane.writes:
            return
        self.log(
            "reset", "version reset", place, lane.number, lane.label, internals.version(tensor)
        )
        for save in self.saves:
            if save.lane is lane and save.bumped_by and save.version() == save.event.version:
                write, save.bumped_by = save.bumped_by, None
                lane.watch(save)
                self.compare(lane, write)

    def unseen(self, save: Save, until: Place | None) -> Write:
        lane, kind = (
            save.lane,
            "uncounted write" if save.version() == save.event.version else "write",
        )
        event = self.log(kind, "unseen write", None, lane.number, lane.label, save.version())
        return Write(event, backwards=self.backwards, between=(save.event.place, until))


EXPORTS = frozenset({"numpy", "__array__", "data_ptr", "untyped_storage", "storage", "__dlpack__"})
