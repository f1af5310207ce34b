"""The plain data of one run's memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import torch

from fusedlab.observe.places import Place


class BudgetPart(StrEnum):
    """The parts of the budget, from the bottom of the picture up."""

    WEIGHTS = "weights"  # parameters and buffers
    OPTIMIZER = "optimizer state"
    GRADIENTS = "gradients"
    INPUTS = "inputs"  # any other tensor that the run used and did not allocate
    HELD = "held activations"
    TEMPORARIES = "temporaries"


class Sample(NamedTuple):
    """The state after one allocation or release."""

    live_bytes: int
    in_backward: bool


@dataclass(frozen=True)
class Held:
    """One storage held for backward. It counts for the first node that saved it.

    Attributes:
        bytes: The size of the whole storage.
        node, tensor: The node, and its name for the tensor, such as "result" or "mat1".
        place: The line and the module that were running, if any of the user's was.
        shape, dtype: Of the saved tensor, which may be a view of the storage.

    Example:
        >>> import torch, fusedlab
        >>> (held,) = fusedlab.measure(torch.exp, torch.ones(4, 8, requires_grad=True)).held
        >>> held.node, held.tensor, held.shape, held.bytes
        ('ExpBackward0', 'result', (4, 8), 128)
    """

    bytes: int
    node: str
    place: Place | None
    tensor: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def module(self) -> str:
        return (self.place and self.place.module) or "no module"


class Temporary(NamedTuple):
    """What one op allocated, or one node in backward, and no node holds."""

    bytes: int
    made_by: str
    place: Place | None  # for a node, the line that made the node


@dataclass(frozen=True, repr=False)
class Usage:
    """`held` is the moment when most was held for backward. Parameters are not in it."""

    device: str
    estimated: bool
    over_time: tuple[Sample, ...]
    held: tuple[Held, ...]
    stacks: tuple[tuple[int, ...], ...]  # for each sample, the bytes of each BudgetPart
    layers: tuple[tuple[int, str], ...]  # the sample at which each module, or "", begins to save
    unseen: tuple[str, ...]
    lean_would_free: int
    temporaries: tuple[Temporary, ...] = ()  # at the peak, the largest first
    trained_bytes: int = 0  # of the parameters that require grad

    @property
    def peak_bytes(self) -> int:
        """The most that was alive at once of what the run allocated."""
        return max((sample.live_bytes for sample in self.over_time), default=0)

    @property
    def total_bytes(self) -> int:
        """What has to fit in every step: the peak, with what was there before and will stay."""
        return max(map(sum, self.stacks))

    @property
    def budget(self) -> dict[str, int]:
        """Who has the `total_bytes`, at the moment of that peak."""
        return dict(zip(map(str, BudgetPart), max(self.stacks, key=sum), strict=True))

    @property
    def saved_bytes(self) -> int:
        return sum(each.bytes for each in self.held)

    @property
    def by_node(self) -> dict[str, int]:
        return self.by(lambda each: each.node)

    @property
    def by_module(self) -> dict[str, int]:
        return self.by(lambda each: each.module)

    @property
    def by_line(self) -> dict[str, int]:
        def line(each: Held) -> str:
            at = each.place.innermost if each.place else None
            return f"{at.file}:{at.line}" if at else "unknown"

        return self.by(line)

    def by(self, key: Callable[[Held], str]) -> dict[str, int]:
        """The held bytes in groups, the largest first."""
        totals: Counter[str] = Counter()
        for each in self.held:
            totals[key(each)] += each.bytes
        return dict(totals.most_common())
