"""What every benchmark suite returns."""

from dataclasses import dataclass

Cell = str | float | None  # None marks a variant that could not run


@dataclass(frozen=True)
class Table:
    """Measured rows. A column's name carries its unit."""

    title: str
    columns: tuple[str, ...]
    rows: tuple[tuple[Cell, ...], ...]
