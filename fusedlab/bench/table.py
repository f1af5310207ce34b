"""What every benchmark suite returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """Measured rows. A column's name carries its unit; None marks a variant that could not run."""

    title: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str | float | None, ...], ...]
