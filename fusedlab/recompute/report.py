"""What `lean` freed, what is still held, and why."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from html import escape

from fusedlab.draw.tables import Cell, Rows, html_table, size, text_table, unit_for


class KeptBecause(StrEnum):
    COSTLY = "not cheap to recompute"
    NO_SOURCE = "what it came from is not held"
    TOO_FAR = "too many steps from what is held"
    SMALL = "too small to be worth the time"
    IN_USE = "your code still has it, or what it came from"
    WRITTEN = "it was written to, or could be unseen"
    OUTSIDE = "it was made where lean does not look"
    PEAK = "to free it would raise the peak in backward"
    EXTRA = "masks, small operands and parts, in place of what was freed"


@dataclass(slots=True, eq=False, weakref_slot=True)
class ReportRow:
    """One storage."""

    maker: str
    nbytes: int
    kept_because: KeptBecause | None  # None once it is freed
    is_needed: bool = False  # by a node or a recomputation, and not just kept in case
    extra_bytes: int = 0  # held in its place. The planner forecasts it, and the report counts it.

    @property
    def freed_bytes(self) -> int:
        return 0 if self.kept_because else self.nbytes - self.extra_bytes


class LeanReport:
    """The bytes saved for backward in a `lean` block's last forward pass, weights apart.

    It is filled when the block ends, or when a backward inside it begins. Printed, it also says
    why each tensor is still held.

    Attributes:
        freed, held: Bytes by the call that made them.
        freed_bytes, held_bytes: Their totals. Together they are what stock PyTorch holds.
        budget: In bytes, or None.
        meets_budget: False if `held_bytes` is above the budget.

    Example:
        >>> import torch, fusedlab
        >>> x = torch.ones(1024, requires_grad=True)
        >>> with fusedlab.lean() as report:
        ...     loss = x.exp().sin().cos().sum()
        >>> report.freed, report.held
        ({'sin': 4096}, {'exp': 4096})
    """

    def __init__(self, budget: int | None = None) -> None:
        self.budget = budget
        self._bytes: dict[tuple[KeptBecause | None, str], int] = {}  # the largest first

    def _fill(self, rows: Iterable[ReportRow]) -> None:
        totals: Counter[tuple[KeptBecause | None, str]] = Counter()
        for row in rows:
            totals[row.kept_because, row.maker] += row.nbytes - row.extra_bytes
            totals[KeptBecause.EXTRA, "lean"] += row.extra_bytes
        self._bytes = {key: count for key, count in totals.most_common() if count}

    @property
    def freed(self) -> dict[str, int]:
        """Bytes that are no longer held, by the call that made them."""
        return self._by_maker(freed=True)

    @property
    def held(self) -> dict[str, int]:
        """Bytes that are still held, by the call that made them."""
        return self._by_maker(freed=False)

    @property
    def freed_bytes(self) -> int:
        return sum(self.freed.values())

    @property
    def held_bytes(self) -> int:
        return sum(self.held.values())

    @property
    def meets_budget(self) -> bool:
        return self.budget is None or self.held_bytes <= self.budget

    def __repr__(self) -> str:
        return "\n\n".join([self._summary(), *(text_table(*table) for table in self._tables())])

    def _repr_html_(self) -> str:
        tables = "".join(html_table(*table) for table in self._tables())
        return f"<p><b>{escape(self._summary())}</b></p>{tables}"

    def _by_maker(self, freed: bool) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for (reason, maker), count in self._bytes.items():
            if (reason is None) == freed:
                totals[maker] += count
        return dict(totals.most_common())

    def _summary(self) -> str:
        freed, held = self.freed_bytes, self.held_bytes
        if not freed + held:
            return (
                "lean saw nothing saved for backward. The report is filled when the block ends, "
                "and leaves out what runs under no_grad, a checkpoint, torch.compile or explain."
            )
        return (
            f"lean freed {size(freed)} of the {size(freed + held)} saved for backward "
            f"({freed / (freed + held):.0%}), and {size(held)} is still held.{self._verdict()}"
        )

    def _verdict(self) -> str:
        if self.budget is None:
            return ""
        if self.meets_budget:
            return f" That is within the budget of {size(self.budget)}."
        if self.budget:  # freeing began only once it was passed, so 0 can give another plan
            return f" The budget of {size(self.budget)} was not met. budget=0 may hold less."
        return " This is the plan with the least peak that lean could find."

    def _tables(self) -> list[Rows]:
        unit, scale = unit_for(max(self._bytes.values(), default=0))
        freed: list[tuple[Cell, ...]] = [(name, n / scale) for name, n in self.freed.items()]
        held: list[tuple[Cell, ...]] = [
            (maker, count / scale, reason.value)
            for (reason, maker), count in self._bytes.items()
            if reason
        ]
        tables = [(("freed: made by", unit), freed), (("held: made by", unit, "because"), held)]
        return [(columns, rows) for columns, rows in tables if rows]
