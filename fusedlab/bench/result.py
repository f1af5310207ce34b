"""What every benchmark suite returns."""

from dataclasses import dataclass

from fusedlab.draw.tables import Cell


@dataclass(frozen=True)
class SuiteResult:
    """Measured rows. A column's name carries its unit."""

    title: str
    columns: tuple[str, ...]
    rows: tuple[tuple[Cell, ...], ...]
