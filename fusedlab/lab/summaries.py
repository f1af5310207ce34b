"""Ready-made results, so that a lesson's cell holds the experiment and no formatting."""

import re
import textwrap
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fusedlab.draw.charts import bars
from fusedlab.draw.drawing import Drawing
from fusedlab.draw.tables import size
from fusedlab.lab.blocks import Block, Verdict, code, table
from fusedlab.lab.results import as_blocks
from fusedlab.memory.measure import MemoryReport, compare

_PARTS = {
    r"one of the variables needed for gradient computation": "a tensor that a node saved",
    r"has been modified by an inplace operation": "something wrote into its memory afterwards",
    r"\[\S+ \[[\d, ]*\]\]": "its type and its shape",
    r"which is output \d+ of \w+": "an op that made or wrote it; not always the culprit",
    r"is at version \d+": "the count of writes to it, now",
    r"expected version \d+": "that count when it was saved",
    r"Hint: .{20,30}?(?= to | further)": "this finds the line that saved, not the one that wrote",
}


def dissect(error: BaseException) -> list[Block]:
    """A version error's whole message, and what each part of it means."""
    message = str(error)
    rows = [(m[0], meaning) for part, meaning in _PARTS.items() if (m := re.search(part, message))]
    blocks: list[Block] = [
        Verdict(f"PyTorch raises a {type(error).__name__}.", False),
        code(textwrap.fill(f"{type(error).__name__}: {message}", 92)),
    ]
    return [*blocks, table(["It says", "It means"], rows)] if rows else blocks


def agree(results: Mapping[str, Tensor | Sequence[Tensor]], label: str = "") -> Verdict:
    """Whether every variant gives the first one's tensors."""
    (first, right), *others = results.items()
    prefix = f"{label} · " if label else ""
    for name, got in others:
        try:
            torch.testing.assert_close(got, right)
        except AssertionError:
            return Verdict(f"{prefix}{name} differs from {first}.", False)
    every = "Both" if len(results) == 2 else f"All {len(results)}"
    return Verdict(f"{prefix}{every} give the same results.", True)


def times(seconds: Mapping[str, float]) -> Drawing:
    """Timings as bars."""
    unit, scale = ("ms", 1e3) if max(seconds.values()) > 5e-3 else ("µs", 1e6)
    return bars({name: scale * time for name, time in seconds.items()}, unit)


def memory(reports: Mapping[str, MemoryReport], holders: bool = False) -> list[Block]:
    """What each run holds for backward, and its picture. `holders` adds a table by node."""
    held = ", ".join(f"{name} {size(report.saved_bytes)}" for name, report in reports.items())
    how = " (estimated)" * any(report.estimated for report in reports.values())
    blocks = as_blocks([Verdict(f"Held for backward{how}: {held}.", None), compare(reports)])
    by_node = [report.by_node for report in reports.values()]
    nodes = dict.fromkeys(node for each in by_node for node in each)
    rows = [(node, *(size(each.get(node, 0)) for each in by_node)) for node in nodes]
    return [*blocks, table(["held by", *reports], rows)] if holders and rows else blocks
