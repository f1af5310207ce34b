"""The two entries in the books: a save, and a write that may spoil it."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING

from torch import Tensor

from fusedlab.faults.data import Alias, Event
from fusedlab.faults.record.fingerprint import Region, checksum, may_overlap
from fusedlab.observe import internals
from fusedlab.observe.interrupts import holds_interrupts
from fusedlab.observe.places import Place

if TYPE_CHECKING:
    from fusedlab.faults.record.accounts import Account

Chain = tuple[Alias, ...]


class Keeper(StrEnum):
    """Who keeps a tensor for backward. Only a node checks its version."""

    NODE = "node"
    HOOK = "hook"
    CTX = "ctx"
    UNKNOWN = "unknown"  # anyone may: forward used it, in code that can keep what it likes


@dataclass(slots=True)
class Write:
    """A write, or where `between` is set, the interval in which an unseen one fell."""

    event: Event
    version_before: int | None = None
    aliases: Chain = ()
    backwards: int = 0  # how many backward passes had begun
    between: tuple[Place | None, Place | None] | None = None
    region: Region | None = None

    def may_reach(self, save: "Save") -> bool:
        return may_overlap(self.region, save.region)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Save:
    """A tensor that backward will read. It lives as long as its node. Only the ledger edits it."""

    event: Event
    account: "Account"
    kept_by: Keeper
    node: str | None
    slot: str | None
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    backwards: int
    counter: Tensor | None
    region: Region | None
    saved_sum: int | None
    last_sum: int | None
    compared_at: int  # the last event after which `last_sum` was known to hold
    identity: int  # of the tensor, which `.data =` moves to other memory
    aliases: Chain = ()
    parts: list["Save"] = field(default_factory=list)  # if it is sparse, jagged or wrapped
    is_readable: bool = True
    is_freed: bool = False
    bumped_by: Write | None = None
    changed_by: Write | None = None
    detached_by: Write | None = None

    @classmethod
    def of(
        cls,
        tensor: Tensor,
        event: Event,
        account: "Account",
        kept_by: Keeper,
        slot: str | None,
        region: Region | None,
        total: int | None,
        backwards: int,
    ) -> "Save":
        return cls(
            event,
            account,
            kept_by,
            event.node,
            slot,
            shape=() if tensor.is_nested else tuple(tensor.shape),
            strides=tensor.stride() if region else (),
            dtype=str(tensor.dtype).removeprefix("torch."),
            backwards=backwards,
            counter=internals.counter_of(tensor),
            region=region,
            saved_sum=total,
            last_sum=total,
            compared_at=event.number,
            identity=internals.identity(tensor),
            is_readable=region is None or total is not None,
        )

    @holds_interrupts  # or Python would swallow it
    def __del__(self) -> None:
        self.account.release(self)

    def version(self) -> int | None:
        return None if self.counter is None else internals.version(self.counter)

    def has_moved(self) -> bool:
        return self.version() not in (None, self.event.version)

    def will_raise(self) -> bool:
        """Whether PyTorch will refuse to hand it to backward."""
        return self.kept_by is Keeper.NODE and self.has_moved()

    def checksum(self) -> int | None:
        return checksum(self.account.storage(), self.region)
