"""The books of one recording: every save and write goes through here, onto the timeline."""

import weakref
from collections import deque
from typing import Any, Literal

from torch import Tensor

from fusedlab.observe import internals
from fusedlab.observe.places import Place
from fusedlab.tracing.data import Event, Timeline
from fusedlab.tracing.fingerprint import checksum, region_of
from fusedlab.tracing.lanes import Lane, Lanes, Save, Write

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

    def timeline(self) -> Timeline:
        return Timeline(tuple(self.events), self.clock - len(self.events))

    def log(self, kind: Any, op: str, place: Place | None, *rest: Any) -> Event:
        event = Event(self.clock, kind, op, place, *rest)
        self.clock += 1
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
    ) -> Save:
        """`known` says that the program has held this very tensor object, so its id means it."""
        lane = self.lanes.of(tensor)
        label = lane.name(tensor, op, place)
        event = self.log("save", op, place, lane.number, label, internals.version(tensor), node)
        self.last_run[place] = event.number
        storage, region = lane.storage(), region_of(tensor)
        total = checksum(storage, region)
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
        if region and storage is not None and (lane.is_exported or not storage.resizable()):
            self.export(lane)
        return save

    def export(self, lane: Lane) -> None:
        lane.is_exported = True
        if lane.saves:
            self.exported.add(lane)

    def write(self, lane: Lane, tensor: Tensor, op: str, place: Place | None, before: int | None) -> None:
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

    def unseen(self, save: Save, until: Place | None) -> Write:
        lane, kind = save.lane, "uncounted write" if save.version() == save.event.version else "write"
        event = self.log(kind, "unseen write", None, lane.number, lane.label, save.version())
        return Write(event, backwards=self.backwards, between=(save.event.place, until))


EXPORTS = frozenset({"numpy", "__array__", "data_ptr", "untyped_storage", "storage", "__dlpack__"})
