"""What a recording leaves behind. All of it is plain data, and none of it holds a tensor."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from fusedlab.faults.graph import Graph
from fusedlab.observe.places import Place


class Kind(StrEnum):
    OVERWRITTEN = "overwritten"
    FORBIDDEN = "forbidden"
    SILENT = "silent"
    FREED = "freed"

    __repr__ = str.__repr__


class Unchecked(StrEnum):
    """Why backward used something that we could not check. Each follows "Could not see"."""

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

    __repr__ = str.__repr__


@dataclass(frozen=True, slots=True)
class Alias:
    """A call that gave a second name to the same memory."""

    op: str
    place: Place | None
    same_tensor: bool  # it returned its input, as `.float()` does with a float32 tensor


class Step(StrEnum):
    SAVE = "save"
    WRITE = "write"
    UNCOUNTED_WRITE = "uncounted write"  # no version counter knows of it
    REFUSED_WRITE = "refused write"
    RESET = "reset"
    BACKWARD = "backward"

    __repr__ = str.__repr__


class Event(NamedTuple):
    """One step of the timeline. A lane is a storage, which a tensor shares with its views."""

    number: int
    kind: Step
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


class Cause(StrEnum):
    """What picks a finding's advice. Stored reports hold these values, so they never change."""

    ACTIVATION_THEN_DROPOUT = "activation then dropout"
    AUGMENTED_ASSIGNMENT = "augmented assignment"
    BUFFER_BROADCAST = "buffer broadcast"
    CARRIED_STATE = "carried state"
    CHECKPOINT_DIFFERS = "checkpoint differs"
    CHECKPOINT_INPUT = "checkpoint reads it again"
    CTX_ATTRIBUTE = "ctx attribute"
    DATA = ".data"
    GRADIENT_ACCUMULATION = "gradient accumulation"
    INPLACE_FLAG = "inplace flag"
    INPLACE_METHOD = "in-place method"
    ITEM_ASSIGNMENT = "item assignment"
    MISSING_MARK_DIRTY = "missing mark_dirty"
    OPTIMIZER_STEP = "optimizer step"
    OUTSIDE_PYTORCH = "outside PyTorch"
    READ_IN_BACKWARD = "read in backward"
    RUNNING_STATISTICS = "running statistics"
    SAME_CALL = "same call"
    SECOND_BACKWARD = "second backward"
    SHARED_BY_CHECKPOINTS = "shared by checkpoints"
    SHARED_GRADIENT = "shared gradient"
    STALE_GRAPH = "stale graph"
    UNSEEN_WRITE = "unseen write"
    WRITE = "write"
    WRITE_IN_BACKWARD = "write in backward"
    # Writes that PyTorch refuses
    BACKWARD_HOOK = "backward hook"
    CAPTURED_TENSOR = "captured by a transform"
    DETACHED_SAVE = "saved tensor detached"
    FUNCTION_VIEW = "custom Function view"
    FUNCTION_WRITES_VIEW = "Function writes a view"
    INFERENCE_SAVED = "inference tensor saved"
    INFERENCE_TENSOR = "inference tensor"
    LEAF = "leaf"
    MULTI_OUTPUT_VIEW = "multi-output view"
    NO_GRAD_VIEW = "no_grad view"
    OUT_ARGUMENT = "out argument"
    OVERLAP = "overlap"
    RESIZE_OR_DETACH = "resize or detach"
    TRANSFORMED_WRITE = "write under a transform"
    TRANSFORMED_STATISTICS = "statistics under a transform"
    UNBATCHED_TARGET = "unbatched target"
    VIEW_OF_LEAF = "view of a leaf"

    __repr__ = str.__repr__


@dataclass(frozen=True)
class Carrier:
    """A variable that brings an old graph into a loss."""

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

    __repr__ = str.__repr__


@dataclass(frozen=True)
class Choice:
    """One way to mend a fault, where each way trains something else."""

    action: Action
    do: str
    trains: str


@dataclass
class Finding:
    """One fault. A place that could not be known is None."""

    kind: Kind
    cause: Cause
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
    made_at: Place | None = None  # of a tensor that PyTorch refused
    carriers: tuple[Carrier, ...] = ()
    choices: tuple[Choice, ...] = ()  # the likeliest first
    earlier_iteration: bool = False
    count: int = 1
    step: int = 1  # when it first came: one more than the optimizer steps before it
    save_event: int | None = None
    write_event: int | None = None
    events: tuple[Event, ...] = ()  # the timeline around it, which outlasts the timeline's cap
    graph: Graph | None = None  # the nodes around the one that saved
