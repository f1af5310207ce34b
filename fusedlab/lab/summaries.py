"""Ready-made results, so that a lesson's cell holds the experiment and no formatting."""

import re
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedlab.bench.timing import interleaved
from fusedlab.draw.charts import bars, curves
from fusedlab.draw.drawing import Drawing
from fusedlab.draw.tables import size
from fusedlab.lab.blocks import Block, Verdict, code, table
from fusedlab.lab.results import as_blocks
from fusedlab.memory.find_leaks import LeakReport
from fusedlab.memory.measure import MemoryReport, compare, measure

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
    """Show a version error's whole message, and what each part of it means.

    Args:
        error: What backward raised.

    Returns:
        Blocks, for a panel to return.

    Example:
        >>> blocks = lab.dissect(RuntimeError("is at version 1; expected version 0"))
    """
    message = str(error)
    rows = [(m[0], meaning) for part, meaning in _PARTS.items() if (m := re.search(part, message))]
    blocks: list[Block] = [
        Verdict(f"PyTorch raises a {type(error).__name__}.", False),
        code(textwrap.fill(f"{type(error).__name__}: {message}", 92)),
    ]
    return [*blocks, table(["It says", "It means"], rows)] if rows else blocks


def agree(results: Mapping[str, Tensor | Sequence[Tensor]], label: str = "") -> Verdict:
    """Say whether every variant gives the first one's tensors, by `torch.testing.assert_close`.

    Args:
        results: A tensor or a list of tensors, for each variant.
        label: Put in front of the sentence.

    Returns:
        A verdict.

    Example:
        >>> lab.agree({"sum": torch.ones(2) + 1, "product": torch.ones(2) * 2}).text
        'Both give the same results.'
    """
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
    """Draw timings as bars, in a unit that suits them.

    Args:
        seconds: By name, as `time_layers` gives them.

    Returns:
        A drawing, for a panel to return.

    Example:
        >>> chart = lab.times({"eager": 0.012, "fused": 0.004})
    """
    unit, scale = ("ms", 1e3) if max(seconds.values()) > 5e-3 else ("µs", 1e6)
    return bars({name: scale * each for name, each in seconds.items()}, unit)


def ranking(seconds: Mapping[str, float]) -> str:
    """Say which variant was fastest, and how many times as long each other one took.

    Args:
        seconds: By name, as `time_layers` gives them.

    Returns:
        A sentence, for a panel to return. nbval ignores it, as it is no verdict.

    Example:
        >>> lab.ranking({"eager": 0.012, "fused": 0.004})
        '`fused` is fastest here; `eager` takes 3.0 times as long.'
    """
    best, *others = sorted(seconds, key=seconds.__getitem__)
    slower = (f"`{n}` takes {seconds[n] / seconds[best]:.1f} times as long" for n in others)
    return "; ".join([f"`{best}` is fastest here", *slower]) + "."


def time_steps(steps: Mapping[str, Callable[[], object]], seconds: float = 1) -> dict[str, float]:
    """Time some functions on the CPU. They take turns, and each runs at least eight times.

    Args:
        steps: Functions of no arguments, by name.
        seconds: About how long to spend on all together.

    Returns:
        The median seconds of one call, by name.

    Example:
        >>> list(lab.time_steps({"exp": torch.ones(64).exp}, seconds=0.01))
        ['exp']
    """
    return interleaved(steps, seconds=seconds)


def memory(reports: Mapping[str, MemoryReport], holders: bool = False) -> list[Block]:
    """Say what each run holds for backward, and draw its memory.

    Args:
        reports: Results of `fusedlab.measure` or `fusedlab.estimate`, by name.
        holders: Add a table by node.

    Returns:
        Blocks, for a panel to return.

    Raises:
        TypeError: If `reports` is empty.

    Example:
        >>> x = torch.ones(1024, requires_grad=True)
        >>> lab.memory({"exp": fusedlab.measure(x.exp)})[0].text
        'Held for backward: exp 4.0 KiB.'
    """
    held = ", ".join(f"{name} {size(report.saved_bytes)}" for name, report in reports.items())
    how = " (estimated)" * any(report.estimated for report in reports.values())
    blocks = as_blocks([Verdict(f"Held for backward{how}: {held}.", None), compare(reports)])
    by_node = [report.by_node for report in reports.values()]
    nodes = dict.fromkeys(node for each in by_node for node in each)
    rows = [(node, *(size(each.get(node, 0)) for each in by_node)) for node in nodes]
    return [*blocks, table(["held by", *reports], rows)] if holders and rows else blocks


class Cost(NamedTuple):
    ms: float
    mib: float  # at the peak, with the weights and the optimizer's state


def growth(reports: Mapping[str, LeakReport]) -> object:
    """Show how memory grows in several runs: a verdict on the first, and a curve for each.

    Args:
        reports: Results of `fusedlab.find_leaks`, by name.

    Returns:
        What a panel may return. Each curve starts at zero.

    Raises:
        Exception: The error that ended one of the runs.

    Example:
        >>> shown = lab.growth({"nothing": fusedlab.find_leaks(lambda: None)})
    """
    for error in filter(None, (report.error for report in reports.values())):
        raise error
    totals = {k: [s.bytes.total() for s in each.over_steps] for k, each in reports.items()}
    lines = {k: [(count - line[0]) / 2**20 for count in line] for k, line in totals.items()}
    first, steps = (
        next(iter(reports.values())),
        max((r.over_steps for r in reports.values()), key=len),
    )
    is_clean = first.verdict.startswith("No leak found")
    return (
        Verdict(first.verdict, False if first.leaks else is_clean or None),
        curves([sample.step for sample in steps], lines, "step", "MiB more than after step 1"),
        *(f"{leak.cause} {leak.fix}" for leak in first.leaks),
    )


def cost(step: Callable[[], object]) -> Cost:
    """Run a training step four times, for its time and its memory.

    Args:
        step: A function of no arguments.

    Returns:
        `ms` of the quickest of three runs, and `mib` of the fourth, with an optimizer's state.

    Example:
        >>> lab.cost(lambda: torch.ones(2**18)).mib
        1.0
    """
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return Cost(1000 * min(seconds), measure(step).total_bytes / 2**20)
