"""What a recording leaves behind. All of it is plain data, and none of it holds a tensor."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from fusedlab.observe.places import Place


@dataclass(frozen=True, slots=True)
class Alias:
    """A call that gave a second name to the same memory."""

    op: str
    place: Place | None
    same_tensor: bool  # it returned its input, as `.float()` does with a float32 tensor


class Event(NamedTuple):
    """One step of the timeline. A lane is a storage, which a tensor shares with its views."""

    number: int
    kind: Literal["save", "write", "uncounted write", "refused write", "reset", "backward"]
    op: str
    place: Place | None
    lane: int | None = None
    tensor: str | None = None
    version: int | None = None  # after the step
    node: str | None = None  # that saves


@dataclass(frozen=True)
class Timeline:
    """The latest events in order, and how many earlier ones were let go."""

    events: tuple[Event, ...]
    dropped: int = 0


@dataclass
class Finding:
    """One fault. A place that could not be known is None."""

    kind: Literal["overwritten", "forbidden", "silent"]
    cause: str
    tensor: str
    why: str = ""
    fix: str = ""
    node: str | None = None
    slot: str | None = None
    saved_at: Place | None = None
    saved_by: str | None = None
    saved_version: int | None = None
    written_at: Place | None = None
    written_by: str | None = None
    written_between: tuple[Place | None, Place | None] | None = None
    version: int | None = None
    noticed_at: Place | None = None
    aliases: tuple[Alias, ...] = ()
    earlier_iteration: bool = False
    count: int = 1
    save_event: int | None = None
    write_event: int | None = None
    events: tuple[Event, ...] = ()  # the timeline around it, which outlasts the timeline's cap
