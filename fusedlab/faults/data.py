"""What a recording leaves behind. All of it is plain data, and none of it holds a tensor."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from fusedlab.faults.graph import Graph
from fusedlab.observe.places import Place


class FindingKind(StrEnum):
    OVERWRITTEN = "overwritten"
    FORBIDDEN = "forbidden"
    SILENT = "silent"
    FREED = "freed"


class BlindSpot(StrEnum):
    """Something that backward used and that could not be checked, worded for "Could not see"."""

    OLDER_GRAPH = (
        "part of the forward pass, which ran before the recording, on an older thread or in an "
        "extension. What it saved may have changed by then: record the forward pass too"
    )
    OLDER_HOOKS = "tensors under saved-tensor hooks that were set earlier"
    OLDER_THREAD = "a backward pass on a thread that is older than the recording"
    UNREADABLE = "the values of a saved tensor whose class or layout hides its memory"
    HIDDEN = "what a node in C++ or TorchScript, or a kernel, keeps for backward"
    CHANGED_ARRAY = "whether a backward reads the NumPy array on its ctx, which has changed"
    EARLY_COPY = "RReLU's noise, which a hook or a checkpoint took before it was drawn"
    HOOK_CHANGES = "why a saved-tensor hook gave back other values than it was given"
    OTHER_RERUN = "whether a checkpoint's second run differs from its first by more than rounding"
    PART_OF_A_GRADIENT = "whether another branch reads the gradient that a backward overwrote"


@dataclass(frozen=True, slots=True)
class Alias:
    """A call that gave a second name to the same memory."""

    op: str
    place: Place | None
    same_tensor: bool  # it returned its input, as `.float()` does with a float32 tensor


class EventKind(StrEnum):
    SAVE = "save"
    WRITE = "write"
    UNCOUNTED_WRITE = "uncounted write"  # no version counter knows of it
    REFUSED_WRITE = "refused write"
    RESET = "reset"
    BACKWARD = "backward"


class Event(NamedTuple):
    """One entry of the timeline."""

    number: int
    kind: EventKind
    op: str
    place: Place | None
    lane: int | None = None  # the number of the storage
    tensor: str | None = None
    version: int | None = None  # the version at the save, or after the write
    node: str | None = None  # the node that saves
    copy_of: int | None = None  # the storage whose old values an in-place op copied, to save them


@dataclass(frozen=True)
class Timeline:
    """The latest events in order, and how many earlier ones were dropped."""

    events: tuple[Event, ...]
    dropped: int = 0


@dataclass(frozen=True)
class Carrier:
    """A variable that brings a stale graph into a loss."""

    name: str | None
    made_at: Place | None
    used_at: Place | None


class Action(StrEnum):
    DETACH = "detach"
    DETACH_EARLIER = "detach earlier"
    FORWARD_AGAIN = "forward again"
    ONE_BACKWARD = "one backward"
    RETAIN_GRAPH = "retain graph"
    START_AFRESH = "start afresh"
    STEP_LAST = "step last"


@dataclass(frozen=True)
class Choice:
    """One way to repair a stale graph. Each way trains something else."""

    action: Action
    do: str
    trains: str
    diff: str | None = None  # the unified diff, if this repair was run


@dataclass
class Finding:
    """One in-place fault. A place that could not be known is None.

    Attributes:
        kind: "overwritten", "freed", "forbidden" or "silent".
        cause: A short name for what went wrong, such as "augmented assignment".
        tensor: The storage's name, with the dtype and shape of the saved view.
        why: Why backward needs the tensor, or why PyTorch refuses the write.
        fix: Advice, which nothing has checked.
        suggestion: The code that `fix` proposes for the write, if it proposes any.
        node: The node that saved the tensor, such as "TanhBackward0".
        slot: The node's name for the tensor, such as "result".
        saved_at: The place of the save, with its `file`, `line` and `source`.
        saved_by: The operation that saved.
        saved_version: The version at the save.
        written_at: The place of the write, or of the backward that freed the graph.
        written_by: The operation that wrote.
        written_between: Two places around the write, if its own is not known.
        version: The version when backward needed the tensor.
        noticed_at: The place where the fault showed, usually a call of `backward`.
        aliases: The calls that gave the memory a second name.
        made_at: Where a refused tensor was made, if that is the line to change.
        carriers: The variables that bring a stale graph into the loss.
        choices: The repairs for a stale graph. Only those that were run have a `diff`.
        earlier_iteration: Whether the save came from an earlier iteration of a loop.
        count: How often the fault occurred.
        step: One more than the number of optimizer steps before it first occurred.
        save_event: The number of the save in the timeline.
        write_event: The number of the write in the timeline.
        events: The timeline around the fault, kept even if the timeline drops it.
        graph: The nodes around the one that saved.

    Example:
        >>> import torch, fusedlab
        >>> x = torch.ones(2, requires_grad=True)
        >>> finding = fusedlab.explain(lambda: x.exp().add_(1).sum().backward()).findings[0]
        >>> print(finding.kind, finding.node, finding.written_by, finding.version)
        overwritten ExpBackward0 add_ 1
    """

    kind: FindingKind
    cause: str  # a member of `causes.Cause`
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
    made_at: Place | None = None
    carriers: tuple[Carrier, ...] = ()
    choices: tuple[Choice, ...] = ()
    earlier_iteration: bool = False
    count: int = 1
    step: int = 1
    save_event: int | None = None
    write_event: int | None = None
    suggestion: str | None = None
    events: tuple[Event, ...] = ()
    graph: Graph | None = None

    def blame(self, write: Event) -> None:
        self.written_at, self.written_by, self.write_event = write.place, write.op, write.number
