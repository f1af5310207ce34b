"""What a panel can show. A plain string is a remark, which tests do not compare."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from fusedlab.draw.drawing import Drawing
from fusedlab.draw.grids import ValueRow, value_rows
from fusedlab.draw.tables import Cell
from fusedlab.memory.measure import Comparison

MAX_VALUES = 8


@dataclass(frozen=True)
class Verdict:
    text: str
    good: bool | None


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Folded:
    """Detail that the reader opens. A still picture leaves it out."""

    title: str
    html: str


Block = Verdict | Table | Code | Folded | Drawing | str


def verdict(text: str, good: bool | None = None) -> Verdict:
    """One sentence. The notebooks' tests compare it, so it must be the same on every machine."""
    return Verdict(text, good if good is None else bool(good))


def table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Table:
    return Table(columns, list(rows))


def code(text: str) -> Code:
    return Code(text.rstrip())


def values(tensors: Mapping[str, Tensor]) -> Drawing:
    """The first few values of each tensor, one tensor a row."""
    return value_rows([ValueRow(name, first_values(tensor)) for name, tensor in tensors.items()])


def first_values(tensor: Tensor) -> list[float]:
    return tensor.detach().flatten()[:MAX_VALUES].double().tolist()


def as_blocks(result: object) -> list[Block]:
    """What a lesson's function returned: nothing, a block, or any nesting of blocks."""
    if isinstance(result, (tuple, list)):
        return [block for item in result for block in as_blocks(item)]
    if isinstance(result, Comparison):
        return [result.drawing()]
    if result is None:
        return []
    return [result if isinstance(result, Block) else Code(repr(result))]
