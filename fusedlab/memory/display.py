"""Memory reports as sentences and table rows."""

from collections import Counter
from collections.abc import Mapping

from fusedlab.draw.tables import Cell, Rows, size, unit_for
from fusedlab.memory.data import Usage
from fusedlab.observe.places import where

_LARGEST = 6


def summary(usage: Usage) -> str:
    how = f"Measured on {usage.device}"
    if usage.estimated:
        how = "Estimated for CUDA" if usage.device == "cuda" else "Estimated"
    return f"{how}: peak {size(usage.peak_bytes)}; {size(usage.saved_bytes)} held for backward."


def holder_tables(usage: Usage) -> list[Rows]:
    lines: Counter[str] = Counter()
    for held in usage.held:
        lines[f"{where(held.place)}  {held.place.source[:60]}" if held.place else "unknown"] += (
            held.bytes
        )
    unit, scale = unit_for(usage.saved_bytes)
    groups = {"node": usage.by_node, "module": usage.by_module, "line": dict(lines.most_common())}
    tables: list[Rows] = []
    for title, totals in groups.items():
        entries = list(totals.items())
        if rest := entries[_LARGEST:]:
            entries[_LARGEST:] = [(f"{len(rest)} others", sum(count for _, count in rest))]
        if entries and list(totals) != ["no module"]:
            tables.append(
                ((f"held by {title}", unit), [(k, count / scale) for k, count in entries])
            )
    return tables


def comparison_table(reports: Mapping[str, Usage]) -> Rows:
    unit, scale = unit_for(max(usage.peak_bytes for usage in reports.values()))
    first_name, first = next(iter(reports.items()))
    rows: list[tuple[Cell, ...]] = [
        (
            name,
            "estimated" if usage.estimated else "measured",
            usage.peak_bytes / scale,
            usage.saved_bytes / scale,
            first.peak_bytes / usage.peak_bytes if usage.peak_bytes else None,
        )
        for name, usage in reports.items()
    ]
    return ("variant", "how", f"peak {unit}", f"held {unit}", f"{first_name} peak ÷ this"), rows
