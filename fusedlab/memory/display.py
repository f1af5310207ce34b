"""Memory reports as sentences and table rows."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from fusedlab.draw.tables import Cell, Rows, format_cell, size, unit_for
from fusedlab.memory.data import BudgetPart, Held, Usage
from fusedlab.observe.places import Place, where

_LARGEST = 6


def peak(usage: Usage) -> str:
    """The whole first, since that is what has to fit."""
    whole, new = size(usage.total_bytes), size(usage.peak_bytes)
    return f"peak {whole}" if whole == new else f"peak {whole}, of which {new} is new"


def summary(usage: Usage) -> str:
    how = f"Measured on {usage.device}"
    if usage.estimated:
        how = "Estimated for CUDA" if usage.device == "cuda" else "Estimated"
    text = f"{how}: {peak(usage)}; {size(usage.saved_bytes)} held for backward."
    return text + (f" Not counted: {'; '.join(usage.unseen)}." if usage.unseen else "")


def tables(usage: Usage) -> list[Rows]:
    unit, scale = unit_for(usage.total_bytes)
    budget = {**usage.budget, "in all, with what was there before": usage.total_bytes}
    found: list[Rows] = [(("at the peak", unit), [(k, n / scale) for k, n in budget.items()])]
    temporaries: Counter[str] = Counter()
    for each in usage.temporaries:
        temporaries[f"{line_text(each.place)}  ({each.made_by})"] += each.bytes
    groups: dict[str, dict[str, int]] = {
        "temporaries at the peak": dict(temporaries.most_common()),
        "held by node": usage.by_node,
        "held by module": usage.by(_module(usage)),
        "held by line": usage.by(lambda held: line_text(held.place)),
        "held tensor": usage.by(_tensor(usage)),
    }
    for title, totals in groups.items():
        entries = list(totals.items())
        unit, scale = unit_for(sum(totals.values()))
        if rest := entries[_LARGEST:]:
            entries[_LARGEST:] = [(f"{len(rest)} others", sum(count for _, count in rest))]
        if entries and list(totals) != ["no module"]:
            found.append(((title, unit), [(k, n / scale) for k, n in entries]))
    return found


def outlook(usage: Usage) -> list[str]:
    """What a real training run would add, and what would help."""
    sentences = []
    most = dict(zip(BudgetPart, map(max, zip(*usage.stacks, strict=True)), strict=True))
    if usage.trained_bytes and most[BudgetPart.GRADIENTS] and not most[BudgetPart.OPTIMIZER]:
        unit, scale = unit_for(usage.total_bytes)  # as in the budget's table
        state = format_cell(2 * usage.trained_bytes / scale)
        sentences.append(f"No optimizer state was seen. Adam's would add {state} {unit}.")
    if freed := usage.lean_would_free:
        sentences.append(
            f"`with fusedlab.lean():` would free an estimated {size(freed)} "
            f"({freed / usage.saved_bytes:.0%}) of what is held."
        )
    elif usage.saved_bytes:
        sentences.append("`with fusedlab.lean():` would free nothing more, by our estimate.")
    return sentences


def comparison_table(reports: Mapping[str, Usage]) -> Rows:
    unit, scale = unit_for(max(usage.peak_bytes for usage in reports.values()))
    first_name, first = next(iter(reports.items()))
    rows: list[tuple[Cell, ...]] = [
        (
            name,
            ("estimated" if usage.estimated else "measured") + ", in part" * bool(usage.unseen),
            usage.peak_bytes / scale,
            usage.saved_bytes / scale,
            first.peak_bytes / usage.peak_bytes if usage.peak_bytes else None,
        )
        for name, usage in reports.items()
    ]
    return ("variant", "how", f"peak {unit}", f"held {unit}", f"{first_name} peak ÷ this"), rows


def line_text(place: Place | None, innermost: bool = True) -> str:
    """In a table, an installed package's own line, cut short. Otherwise the user's, in full."""
    if place is None:
        return "unknown"
    line = place.innermost if innermost else place
    return f"{where(line)}  {line.source[: 60 if innermost else None]}"


def _module(usage: Usage) -> Callable[[Held], str]:
    """The like parts of numbered layers go together, as in "12 × GPT.blocks.*.mlp (MLP)"."""
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for name in usage.by_module:
        alike[re.sub(r"(?<=\.)\d+(?=[. ])", "*", name)].append(name)
    titles = {
        name: f"{len(names)} × {pattern}" if len(names) > 1 else name
        for pattern, names in alike.items()
        for name in names
    }
    return lambda held: titles[held.module]


def _tensor(usage: Usage) -> Callable[[Held], str]:
    """Such as "12 × result of ReluBackward0: float32 [4096, 256]"."""

    def name(held: Held) -> str:
        dtype = str(held.dtype).removeprefix("torch.")
        return f"{held.tensor} of {held.node}: {dtype} {list(held.shape)}"

    counts = Counter(map(name, usage.held))
    return lambda held: f"{counts[name(held)]} × {name(held)}"
