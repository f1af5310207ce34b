"""A lane for each live storage: its names, its latest writes, and the saves that rely on it."""

import re
import weakref
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from torch import Tensor, UntypedStorage, nn

from fusedlab.faults.data import Alias, Event
from fusedlab.faults.record.fingerprint import Region, checksum
from fusedlab.observe import internals
from fusedlab.observe.places import Place, attribute_name

_MAX_ALIASES = 256
_MAX_CHAIN = 4
_MAX_WRITES = 8
_ASSIGNMENT = re.compile(r"([\w.]+)\s*=\s*")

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
    """A tensor that backward will read. It lives as long as the node that holds the tensor."""

    event: Event
    lane: "Lane"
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

    def __del__(self) -> None:
        self.lane.release(self)

    def version(self, default: int | None = None) -> int | None:
        return default if self.counter is None else internals.version(self.counter)

    def checksum(self) -> int | None:
        return checksum(self.lane.storage(), self.region)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Lane:
    """One storage, which a tensor shares with its views."""

    number: int
    weak_storage: "weakref.ref[UntypedStorage] | None"
    made_by: tuple[str, Place | None] | None = None
    label: str | None = None
    is_parameter: bool = False
    is_exported: bool = False  # NumPy or a raw pointer can reach it
    chains: dict[int, Chain] = field(default_factory=dict)  # by id: a weakref breaks swap_tensors
    writes: "deque[Write] | None" = None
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
        if self.writes is None:
            self.writes = deque(maxlen=_MAX_WRITES)
        self.writes.append(write)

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
        """What a reader would call this memory. The first event on the lane decides."""
        if self.label is None:
            base = internals.base_of(tensor)
            self.is_parameter = isinstance(base, nn.Parameter)
            may_be_member = place and place.module and (self.is_parameter or not base.requires_grad)
            if place and may_be_member and (attribute := attribute_name(base)):
                self.label = f"{_short_path(place)}.{attribute}"
            elif self.is_parameter:
                self.label = _variable(self.made_by[1] if self.made_by else None) or "parameter"
            elif self.made_by:
                self.label = _result_name(*self.made_by)
            else:
                self.label = f"tensor in {op}"
        return self.label


class Lanes:
    """Finds a tensor's lane. A lane goes when its storage does."""

    def __init__(self) -> None:
        self._numbers = count()
        self._by_storage: dict[int, Lane] = {}
        self._without_storage: weakref.WeakValueDictionary[int, Lane] = (
            weakref.WeakValueDictionary()
        )

    def of(self, tensor: Tensor) -> Lane:
        storage = internals.storage_of(tensor)
        if storage is None:
            fresh = Lane(next(self._numbers), None)
            return self._without_storage.setdefault(internals.identity(tensor), fresh)
        key, lanes = internals.identity(storage), self._by_storage
        if (lane := lanes.get(key)) is None:
            reference = weakref.ref(storage, lambda _: lanes.pop(key, None))
            lane = lanes[key] = Lane(next(self._numbers), reference)
        return lane

    def has(self, tensor: Tensor) -> bool:
        storage = internals.storage_of(tensor)
        return storage is None or internals.identity(storage) in self._by_storage

    def unused_number(self) -> int:
        return next(self._numbers)

    def clear(self) -> None:
        self._by_storage.clear()


def _result_name(op: str, place: Place | None) -> str:
    if place and place.module and (place.library or not _calls(op, place)) and "(" in place.module:
        return f"{_short_path(place)} output"
    return _variable(place) or f"{op.strip('_').removesuffix('.apply')} output"


def _calls(op: str, place: Place) -> bool:
    """Whether the user's line makes the call itself, and no stock module does it for them."""
    start, end = place.columns or (0, None)
    expression = place.source[start:end]
    return op in expression or not expression.endswith(")")


def _variable(place: Place | None) -> str | None:
    """The name that the line gives to the expression, if it is the whole right-hand side."""
    if place is None or place.columns is None:
        return None
    start, end = place.columns
    assignment = _ASSIGNMENT.fullmatch(place.source[:start])
    rest = place.source[end:].lstrip()
    return assignment[1] if assignment and rest[:1] in ("", "#") else None


def _short_path(place: Place) -> str:
    """Such as "features.2", or "Linear.0" where the inner path is only a number."""
    path = (place.module or "").partition(" ")[0]
    inner = path.partition(".")[2]
    return inner if inner[:1].isalpha() else path
