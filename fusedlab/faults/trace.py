"""The trace of one recording: its storages, saved tensors, writes, nodes and backward passes.

1. A tensor and its views share one `StorageRecord`, which lives as long as their memory.
2. A `SaveRecord` lives as long as its node. It holds no memory: only the version at the save, a
   checksum of the values, and an empty tensor that shares the version counter.
3. A write that moves that counter sets `overwritten_by`. PyTorch will raise if the node runs.
4. A write that changes the checksum, and that PyTorch will not notice, sets `changed_by`.
5. Neither is a fault yet. `check.py` decides that, when the node runs.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count, islice
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage, nn

from fusedlab.faults.data import Alias, BlindSpot, Event, EventKind, Timeline
from fusedlab.faults.graph import TensorValues
from fusedlab.faults.names import label_for
from fusedlab.observe import internals
from fusedlab.observe.calls import Op
from fusedlab.observe.fingerprints import Region, checksum, may_overlap, region_of
from fusedlab.observe.internals import Node
from fusedlab.observe.interrupts import holds_interrupts
from fusedlab.observe.places import Place
from fusedlab.observe.storages import EXPORTS, StorageTable, is_shared_with_outside, parts_of

MAX_EVENTS = 10_000
_MAX_ALIASES, _MAX_CHAIN, _MAX_WRITES = 256, 4, 8  # how many are kept for one storage
_LATEST_SAVES = 16

Interval = tuple[Place | None, Place | None]


class KeptBy(Enum):
    """Who keeps a tensor for backward. Only a node checks its version."""

    NODE = auto()
    HOOK = auto()
    CTX = auto()
    UNKNOWN = auto()  # forward used it, in code that can keep whatever it likes


@dataclass(slots=True)
class Write:
    event: Event
    version_before: int | None = None
    aliases: tuple[Alias, ...] = ()  # the calls that made the tensor that was written
    backward_count: int = 0  # how many backward passes had begun
    between: Interval | None = None  # if the write itself was not seen
    region: Region | None = None
    in_backward: bool = False


@dataclass(eq=False, slots=True, weakref_slot=True)
class SaveRecord:
    """A tensor that backward may read (rule 2)."""

    event: Event
    storage: "StorageRecord"
    kept_by: KeptBy
    node: str | None
    slot: str | None
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    identity: int  # identifies the tensor itself, which `.data =` can move to another storage
    backward_count: int
    counter: Tensor | None
    region: Region | None
    saved_checksum: int | None  # None if its values are not compared
    last_checksum: int | None
    compared_at: int  # the last event after which `last_checksum` was known to hold
    aliases: tuple[Alias, ...] = ()
    parts: list["SaveRecord"] = field(default_factory=list)  # if it is sparse, jagged or wrapped
    is_readable: bool = True
    overwritten_by: Write | None = None
    changed_by: Write | None = None
    detached_by: Write | None = None

    @holds_interrupts  # or Python would swallow the interrupt
    def __del__(self) -> None:
        self.storage.remove(self)

    def version(self) -> int | None:
        return None if self.counter is None else internals.version(self.counter)

    def has_new_version(self) -> bool:
        return self.version() not in (None, self.event.version)

    def will_raise(self) -> bool:
        return self.kept_by is KeptBy.NODE and self.has_new_version()

    def checksum(self) -> int | None:
        return checksum(self.storage.memory(), self.region)

    def ignore_values(self) -> None:
        self.saved_checksum = self.region = None


@dataclass(eq=False, slots=True, weakref_slot=True)
class StorageRecord:
    """A storage's name, its latest writes, and the saved tensors that lie in it (rule 1)."""

    number: int
    memory: Callable[[], UntypedStorage | None]  # a weak reference
    made_by: tuple[str, Place | None] | None = None
    label: str | None = None
    is_named: bool = False  # if not, a variable's name may still replace the label
    is_parameter: bool = False
    is_gradient: bool = False
    is_exported: bool = False  # NumPy or a raw pointer can reach it
    writes: tuple[Write, ...] = ()
    # Keyed by id, oldest first. A weak reference to a tensor would break swap_tensors.
    aliases: dict[int, tuple[Alias, ...]] = field(default_factory=dict)
    saves: dict[int, "weakref.ref[SaveRecord]"] = field(default_factory=dict)
    possible_saves: dict[int, "weakref.ref[SaveRecord]"] = field(default_factory=dict)

    def add(self, save: SaveRecord) -> None:
        """Add a save. One that is only possible is compared when it is read, not at each write."""
        table = self.possible_saves if save.kept_by is KeptBy.UNKNOWN else self.saves
        table[id(save)] = weakref.ref(save)

    def remove(self, save: SaveRecord) -> None:
        self.saves.pop(id(save), None)
        self.possible_saves.pop(id(save), None)

    def live_saves(self, limit: int | None = None) -> list[SaveRecord]:
        """The saves in this storage that are still alive, the latest first."""
        references = list(islice(reversed(self.saves.values()), limit))
        return [save for reference in references if (save := reference())]

    def saves_where(self, test: Callable[[SaveRecord], bool]) -> list[SaveRecord]:
        """Test the latest saves, and the older ones only if the oldest of those passes.

        A loop over the rows of one tensor would take quadratic time otherwise. A save that is
        skipped here is still checked when its node runs.
        """
        latest = self.live_saves(_LATEST_SAVES) if self.saves else []
        found = list(filter(test, latest))
        if len(latest) == _LATEST_SAVES and latest[-1] in found:
            found += filter(test, self.live_saves()[_LATEST_SAVES:])
        return found

    def saves_of(self, tensor: Tensor) -> list[SaveRecord]:
        """The saves that hold this very tensor, and not just its memory."""
        saves = (reference() for reference in [*self.saves.values(), *self.possible_saves.values()])
        held = (save for save in saves if save and save.kept_by is not KeptBy.HOOK)
        return [save for save in held if save.identity == internals.identity(tensor)]

    def has_new_values(self) -> bool:
        """Whether one of the latest saves has changed since it was last compared."""
        latest = {(s.region, s.last_checksum): s for s in self.live_saves(_LATEST_SAVES)}
        return any(save.checksum() not in (None, save.last_checksum) for save in latest.values())

    def write_from(self, version: int | None) -> Write | None:
        """The write that moved the counter on from this version, if it is among the latest."""
        counted = (write for write in self.writes if write.event.kind is EventKind.WRITE)
        return next((write for write in counted if write.version_before == version), None)

    def aliases_of(self, tensor: Tensor) -> tuple[Alias, ...]:
        """The latest calls that led to this tensor without copying."""
        return self.aliases.get(id(tensor), ())

    def add_alias(self, source: Tensor, alias: object, op: str, place: Place | None) -> None:
        new = Alias(op, place, alias is source)
        earlier = (each for each in self.aliases_of(source) if each != new)
        self.aliases.pop(id(alias), None)
        self.aliases[id(alias)] = (*earlier, new)[-_MAX_CHAIN:]
        if len(self.aliases) > _MAX_ALIASES:
            del self.aliases[next(iter(self.aliases))]

    def name(self, tensor: Tensor, op: str, place: Place | None) -> str:
        # No variable can turn up while an optimizer steps, and the search for one is slow.
        if self.label is None or not (self.is_named or (place and place.in_optimizer)):
            base = internals.base_of(tensor)
            is_trained = base.requires_grad and base.is_leaf  # as by a hand-written descent
            self.is_parameter |= is_trained or isinstance(base, nn.Parameter)
            self.label, self.is_named = label_for(tensor, op, place, self.made_by)
        return self.label


class PrivateSave(NamedTuple):
    """A tensor that an op made for its own backward. Nobody can write it, so it is not followed."""

    slot: str
    version: int | None  # None for a Python number, such as the 2 in `x * 2`
    is_copy: bool  # it is a copy of an in-place op's target, from before the write
    values: TensorValues | None  # only if the node does not show them


class NodeOrigin(NamedTuple):
    """Where and when a node was made."""

    op: str
    place: Place | None
    clock: int
    backward_count: int


@dataclass(eq=False, slots=True, weakref_slot=True)
class NodeRecord:
    """What a node keeps for backward. It lives in the node's metadata, so as long as the node."""

    name: str
    origin: NodeOrigin | None  # None if the recording did not see it made
    saves: list[SaveRecord] = field(default_factory=list)
    packed: Sequence[SaveRecord] = ()  # what saved-tensor hooks have packed
    operands: Sequence[SaveRecord] = ()  # what it may have saved, if it does not show that
    forward_reads: Sequence[SaveRecord] = ()  # a custom Function's backward may read them again
    private: Sequence[PrivateSave] = ()
    detector_state: dict[object, Any] = field(default_factory=dict)
    blind_spot: BlindSpot | None = None  # to report if the node runs
    ran_in: Event | None = None  # the latest backward pass that ran it
    is_freed: bool = False

    def free(self) -> None:
        for save in (each for whole in self.saves for each in (whole, *whole.parts)):
            save.storage.remove(save)
            save.saved_checksum = None
            if save.region is None:  # the counter may be the tensor itself
                save.counter = None
        self.packed = self.operands = self.forward_reads = self.private = ()
        self.detector_state.clear()
        self.is_freed = True


class BackwardPass(NamedTuple):
    event: Event
    previous: int | None  # when the same line last ran backward
    roots: list[Node]
    frame: FrameType  # the frame that waits for the pass to end
    keeps_graph: bool
    makes_graph: bool


class Trace:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.clock = 0  # the number of the next event
        self.backward_count = 0
        self.step_count = 0  # the steps of all optimizers together
        self.passes: list[BackwardPass] = []  # the running passes, the outermost first
        self.last_run: dict[Place | None, int] = {}  # when each place last saved or ran backward
        self.saves: weakref.WeakSet[SaveRecord] = weakref.WeakSet()
        self.exported: weakref.WeakSet[StorageRecord] = weakref.WeakSet()  # exported and saved
        self.storage_numbers = count()
        self.origin_key, self.record_key = object(), object()  # keys in a node's metadata
        self._storages = StorageTable[StorageRecord]()
        self._without_storage = weakref.WeakValueDictionary[int, StorageRecord]()
        self._recent_checksums: dict[tuple[int, Region | None], int | None] = {}

    # Looking things up

    def storage_of(self, tensor: Tensor) -> StorageRecord:
        memory = internals.storage_of(tensor)
        if memory is None:
            fresh = StorageRecord(next(self.storage_numbers), lambda: None)
            return self._without_storage.setdefault(internals.identity(tensor), fresh)
        if (storage := self._storages.get(memory)) is None:
            storage = StorageRecord(next(self.storage_numbers), weakref.ref(memory))
            self._storages[memory] = storage
        return storage

    def has_seen(self, tensor: Tensor) -> bool:
        memory = internals.storage_of(tensor)
        return memory is None or memory in self._storages

    def origin_of(self, node: Node) -> NodeOrigin | None:
        return node.metadata.get(self.origin_key)

    def record_of(self, node: Node | None) -> NodeRecord | None:
        return None if node is None else node.metadata.get(self.record_key)

    def saves_of(self, node: Node) -> list[SaveRecord]:
        record = self.record_of(node)
        return [*record.saves, *record.packed] if record else []

    @property
    def backward_place(self) -> Place | None:
        return self.passes[0].event.place if self.passes else None

    def timeline(self) -> Timeline:
        return Timeline(tuple(self.events), self.clock - len(self.events))

    # Recording

    def log(self, kind: EventKind, op: str, place: Place | None, *rest: Any) -> Event:
        if kind is not EventKind.SAVE:
            self.forget_checksums()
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
        kept_by: KeptBy = KeptBy.NODE,
        version: int | None = None,
    ) -> SaveRecord:
        """Record a saved tensor. Pass `version` only if the same call went on to write to it."""
        storage = self.storage_of(tensor)
        version = internals.version(tensor) if version is None else version
        facts = (op, place, storage.number, storage.name(tensor, op, place), version, node)
        if kept_by is KeptBy.UNKNOWN:  # not on the timeline, as it may be no save at all
            event = Event(self.clock - 1, EventKind.SAVE, *facts)
        else:
            event = self.log(EventKind.SAVE, *facts)
            self.last_run[place] = event.number
        save = self._follow(tensor, event, slot, kept_by)
        if save.counter is None and not internals.has_values(tensor):
            parts = parts_of(tensor)
            save.is_readable = parts is not None
            save.parts = [self._follow(part, event, slot, kept_by) for part in parts or ()]
            if kept_by is KeptBy.NODE:  # no empty tensor can share its counter
                save.counter = tensor
        self.saves.add(save)
        return save

    def write(self, tensor: Tensor, op: str, place: Place | None, before: int | None) -> None:
        """Record a write that moved the tensor's version on from `before` (rule 3)."""
        storage, after = self.storage_of(tensor), internals.version(tensor)
        storage.name(tensor, op, place)
        self.write_to(storage, op, place, before, after, tensor)

    def write_to(
        self,
        storage: StorageRecord,
        op: str,
        place: Place | None,
        before: int | None,
        after: int | None,
        tensor: Tensor | None = None,
    ) -> None:
        aliases = () if tensor is None else storage.aliases_of(tensor)
        overwritten = storage.saves_where(SaveRecord.will_raise) if storage.saves else []
        if overwritten or not any(alias.op == Op.DATA for alias in aliases):
            event = self.log(EventKind.WRITE, op, place, storage.number, storage.label, after)
        else:  # `.data` has a counter of its own
            event = self.log(EventKind.UNCOUNTED_WRITE, op, place, storage.number, storage.label)
        region = None if tensor is None else region_of(tensor)
        write = Write(event, before, aliases, self.backward_count, None, region, bool(self.passes))
        for save in overwritten:
            is_first = (before, after) == (save.event.version, save.version())
            save.overwritten_by = write if is_first else self._unseen_write(save, place)
            storage.remove(save)  # from here on, PyTorch's own check covers it
        self._add_write(storage, write)

    def uncounted_write(
        self, storage: StorageRecord, op: str, place: Place | None, between: Interval | None = None
    ) -> None:
        """Record a write that changed values and moved no version counter (rule 4)."""
        event = self.log(EventKind.UNCOUNTED_WRITE, op, place, storage.number, storage.label)
        exports = [chain for chain in storage.aliases.values() if chain[-1].op in EXPORTS]
        aliases = exports[-1] if exports else ()
        self._add_write(storage, Write(event, None, aliases, self.backward_count, between))

    def export(self, storage: StorageRecord) -> None:
        storage.is_exported = True
        if storage.saves:
            self.exported.add(storage)

    def forget_storages(self) -> None:
        self._storages.clear()

    def _follow(
        self, tensor: Tensor, event: Event, slot: str | None, kept_by: KeptBy
    ) -> SaveRecord:
        storage, region = self.storage_of(tensor), region_of(tensor)
        memory = storage.memory()
        if region and memory is not None and is_shared_with_outside(memory):
            storage.is_exported = True
        total = self._checksum(storage, region)
        save = SaveRecord(
            event,
            storage,
            kept_by,
            event.node,
            slot,
            shape=() if tensor.is_nested else tuple(tensor.shape),
            strides=tensor.stride() if region else (),
            dtype=str(tensor.dtype).removeprefix("torch."),
            identity=internals.identity(tensor),
            backward_count=self.backward_count,
            counter=internals.counter_of(tensor),
            region=region,
            saved_checksum=total,
            last_checksum=total,
            compared_at=event.number,
            is_readable=region is None or total is not None,
        )
        storage.add(save)
        if region and storage.is_exported:
            self.export(storage)
        return save

    def _add_write(self, storage: StorageRecord, write: Write) -> None:
        storage.writes = (*storage.writes, write)[-_MAX_WRITES:]
        if storage.saves:
            self.compare_values(storage, write)

    # Comparing values (rule 4)

    def compare_values(self, storage: StorageRecord, write: Write) -> None:
        """Blame the write for each saved tensor in the storage whose values it has changed."""
        checksums: dict[Region | None, int | None] = {}

        def compare(save: SaveRecord) -> bool:
            if not may_overlap(write.region, save.region):
                return False
            if save.region not in checksums:
                checksums[save.region] = save.checksum()
            total, save.compared_at = checksums[save.region], write.event.number
            if total is None or total == save.last_checksum:
                return False
            save.last_checksum = total
            save.changed_by = None if total == save.saved_checksum else save.changed_by or write
            return True

        storage.saves_where(compare)

    def change_in(self, save: SaveRecord) -> Write | None:
        """The first write to a save's values, if they now differ from those that were saved."""
        self.update(save)
        parts = (save, *save.parts)
        writes = (part.changed_by for part in parts if part.changed_by)
        return next(writes, None) if any(map(self._has_changed, parts)) else None

    def update(self, save: SaveRecord) -> None:
        """Blame a write for any change that was skipped, or that no call has shown."""
        if save.will_raise():
            write = save.overwritten_by or save.storage.write_from(save.event.version)
            save.overwritten_by = write or self._unseen_write(save, self.backward_place)
            save.storage.remove(save)
            return
        for part in (save, *save.parts):
            if part.changed_by is None and self._has_changed(part):
                later = (w for w in part.storage.writes if w.event.number > part.compared_at)
                write = next((w for w in later if may_overlap(w.region, part.region)), None)
                part.changed_by = write or self._unseen_write(part, self.backward_place)

    def forget_checksums(self) -> None:
        """Drop the cached checksums, after code has run that may have written anywhere."""
        self._recent_checksums.clear()

    def _has_changed(self, save: SaveRecord) -> bool:
        saved = save.saved_checksum
        return saved is not None and self._checksum(save.storage, save.region) not in (None, saved)

    def _checksum(self, storage: StorageRecord, region: Region | None) -> int | None:
        """A region's checksum. The last few are cached, as two layers often save one tensor."""
        key, recent = (storage.number, region), self._recent_checksums
        if key not in recent or storage.is_exported:
            recent[key] = checksum(storage.memory(), region)
        if len(recent) > 3:
            del recent[next(older for older in recent if older != key)]
        return recent[key]

    def _unseen_write(self, save: SaveRecord, until: Place | None) -> Write:
        storage = save.storage
        kind = EventKind.WRITE if save.has_new_version() else EventKind.UNCOUNTED_WRITE
        event = self.log(kind, Op.UNSEEN, None, storage.number, storage.label, save.version())
        ended = self.backward_count - len(self.passes)  # it may be older than the running pass
        return Write(event, backward_count=ended, between=(save.event.place, until))
