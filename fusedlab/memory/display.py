"""Memory reports as sentences, table rows and a picture."""

from collections import Counter
from collections.abc import Mapping
from itertools import pairwise

from fusedlab.draw.charts import bars, curves
from fusedlab.draw.drawing import Drawing
from fusedlab.draw.tables import Cell, Rows, size, unit_for
from fusedlab.memory.data import Usage
from fusedlab.observe.places import where

_LARGEST = 6
_POINTS = 400  # of a curve; each is the highest of the samples that it stands for


def summary(usage: Usage) -> str:
    how = f"Measured on {usage.device}"
    if usage.estimated:
        how = "Estimated for CUDA" if usage.device == "cuda" else "Estimated"
    return f"{how}: peak {size(usage.peak_bytes)}; {size(usage.saved_bytes)} held for backward."


def holder_tables(usage: Usage) -> list[Rows]:
    lines: Counter[str] = Counter()
    for held in usage.held:
        line = f"{where(held.place)}  {held.place.source[:60]}" if held.place else "unknown"
        lines[line] += held.bytes
    unit, scale = unit_for(usage.saved_bytes)
    groups = {"node": usage.by_node, "module": usage.by_module, "line": dict(lines.most_common())}
    tables: list[Rows] = []
    for title, totals in groups.items():
        entries = list(totals.items())
        if rest := entries[_LARGEST:]:
            entries[_LARGEST:] = [(f"{len(rest)} others", sum(count for _, count in rest))]
        if entries and list(totals) != ["no module"]:
            tables.append(((f"held by {title}", unit), [(k, n / scale) for k, n in entries]))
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


def draw_memory(reports: Mapping[str, Usage]) -> Drawing:
    """Live memory over each run, above bars for its peak and for what backward holds."""
    unit, scale = unit_for(max(max(u.peak_bytes, u.saved_bytes) for u in reports.values()))
    lines, sizes = {}, {}
    for name, usage in reports.items():
        live = [sample.live_bytes / scale for sample in usage.over_time]
        edges = [len(live) * at // _POINTS for at in range(_POINTS + 1)]
        lines[name] = [max(live[a : max(b, a + 1)]) for a, b in pairwise(edges)]
        mark = " (est.)" * usage.estimated
        sizes[f"{name}: peak{mark}"] = usage.peak_bytes / scale
        sizes[f"{name}: held for backward{mark}"] = usage.saved_bytes / scale
    percent = [100 * at / (_POINTS - 1) for at in range(_POINTS)]
    over_time = curves(percent, lines, "allocations, % of the run", f"live {unit}")
    return over_time.above(bars(sizes, unit))
