"""`measure`, `estimate` and `compare`: where a function's memory goes.

1. `recorder.py` sees each call, and notes in a trace (`trace.py`) which nodes save which storages.
2. `profiler.py` logs each allocation and release. For `estimate`, `fake.py` does.
3. `history.py` joins the two by address, which gives the figures of `data.py`.
4. `display.py` and `picture.py` show them.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import UntypedStorage

from fusedlab.draw.drawing import Drawing
from fusedlab.draw.html import prose_html
from fusedlab.draw.tables import html_table, text_table
from fusedlab.memory import display as view
from fusedlab.memory import profiler
from fusedlab.memory.data import Usage
from fusedlab.memory.picture import draw_memory
from fusedlab.memory.reach import older_saves, within_reach
from fusedlab.memory.recorder import MemoryRecorder
from fusedlab.memory.trace import MemoryTrace, real_address
from fusedlab.observe.internals import naming_what_is_missing
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.patches import observing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class MemoryReport(Usage):
    """Where a run's memory went. `measure` and `estimate` make one, and it prints as tables.

    Attributes:
        peak_bytes: The most that was alive at once, of what the run allocated.
        total_bytes: What has to fit in every step: the peak, with the weights, older graphs, and
            the optimizer state and gradients that this step leaves for the next.
        budget: Who has the `total_bytes`: weights, gradients, held activations and so on.
        saved_bytes: The most that was held for backward at once, parameters apart.
        by_node, by_module, by_line: Those bytes, by whoever saved each storage first.
        held: The same storages, one by one.
        temporaries: Those at the peak, with their `bytes`, `place`, and the op or node `made_by`.
        over_time: `live_bytes` and `in_backward` after each allocation and release.
        device, estimated: Where it ran.
        unseen: What the figures leave out in this run.
        lean_would_free: An estimate of how many of the `saved_bytes` `lean` would free.

    Example:
        >>> import torch, fusedlab
        >>> x = torch.ones(1024, requires_grad=True)
        >>> fusedlab.measure(lambda: x.exp().sum().backward()).by_node
        {'ExpBackward0': 4096}
    """

    def plot(self) -> "Figure":
        """Memory over the step, stacked by the budget's parts. It needs matplotlib."""
        return Comparison({"this run": self}).plot()

    def drawing(self) -> Drawing:
        """The picture of `plot`, which needs no matplotlib."""
        return draw_memory({"this run": self})

    def __repr__(self) -> str:
        tables = (text_table(*table) for table in view.tables(self))
        return "\n\n".join([view.summary(self), *tables, *view.outlook(self)])

    def _repr_html_(self) -> str:
        tables = "".join(html_table(*table) for table in view.tables(self))
        outlook = "".join(f"<p>{prose_html(sentence)}</p>" for sentence in view.outlook(self))
        return (
            f"<p><b>{prose_html(view.summary(self))}</b></p>{self.drawing().svg()}{tables}{outlook}"
        )


@dataclass(frozen=True, repr=False)
class Comparison:
    """Several reports side by side. `compare` makes one, and it prints as a table.

    Attributes:
        reports: The reports by name. The first is the baseline.

    Example:
        >>> import torch, fusedlab
        >>> comparison = fusedlab.compare({"ones": fusedlab.measure(torch.ones, 1024)})
        >>> comparison.reports["ones"].peak_bytes
        4096
    """

    reports: Mapping[str, Usage]

    def plot(self) -> "Figure":
        """Each report's memory over the step, on one scale. It needs matplotlib."""
        if not find_spec("matplotlib"):
            raise ImportError("plotting needs matplotlib: pip install matplotlib")
        from fusedlab.draw.raster import as_figure

        return as_figure(self.drawing())

    def drawing(self) -> Drawing:
        """The picture of `plot`, which needs no matplotlib."""
        return draw_memory(self.reports)

    def __repr__(self) -> str:
        return text_table(*view.comparison_table(self.reports))

    def _repr_html_(self) -> str:
        return html_table(*view.comparison_table(self.reports)) + self.drawing().svg()


def measure(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> MemoryReport:
    """Run a function once, for real, and report the memory that it allocates and holds.

    Args:
        fn: Usually one training step, on the CPU or an accelerator.
        *args, **kwargs: Passed to `fn`.

    Returns:
        A `MemoryReport`.

    Raises:
        TypeError: If `fn` is not callable.
        RuntimeError: Inside another profiler, or if `fn` allocates nothing.

    Example:
        >>> import torch, fusedlab
        >>> fusedlab.measure(torch.ones, 1024).peak_bytes
        4096
    """
    run = _bound(fn, args, kwargs)
    with measuring(sys._getframe(), older_saves(within_reach(run))) as reports:
        run()
    return reports[0]


@interrupt_safe
def measuring(
    root: FrameType, older: list[tuple[UntypedStorage, bool]]
) -> Iterator[list[MemoryReport]]:
    """The list gets the block's report. `older` are live storages, and whether a node saved each.

    It empties `older`, so that the block can free them.
    """
    reports: list[MemoryReport] = []
    recorder = MemoryRecorder(root, MemoryTrace(profiler.mark, real_address))
    while older:
        recorder.trace.add_older(*older.pop())
    with naming_what_is_missing():
        with profiler.profiling() as events, observing(recorder.interceptor), recorder.recording():
            yield reports
        device, log = profiler.read(events)
    reports.append(MemoryReport(**vars(recorder.usage(log, device, estimated=False))))


def estimate(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> MemoryReport:
    """`measure` as a dry run on fake tensors: quick, at any size, and with no memory.

    Real tensors, modules, optimizers, random generators and files stay as they are.

    Args:
        fn: Usually one training step. It may not read values, as `.item()` does.
        *args, **kwargs: Passed to `fn`.

    Returns:
        A `MemoryReport`. It leaves out what a kernel allocates for itself.

    Raises:
        TypeError: If `fn` is not callable.
        ValueError: If a model has lazy layers that have not run yet.
        RuntimeError: If `fn` needs real values, or an op that fake tensors lack.
        PermissionError: If `fn` starts another program.

    Warns:
        RuntimeWarning: If `fn` stores a fake tensor where it cannot be taken back.

    Example:
        >>> import torch, fusedlab
        >>> fusedlab.estimate(torch.ones, 2**38).peak_bytes // 2**30
        1024
    """
    return estimate_from(sys._getframe(), _bound(fn, args, kwargs), like_cuda=False)


def estimate_for_cuda(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> MemoryReport:
    """`estimate` for CPU code, with the dropout, autocast and foreach optimizers of CUDA.

    Args:
        fn: Usually one training step, with its tensors on the CPU.
        *args, **kwargs: Passed to `fn`.

    Returns:
        A `MemoryReport`.

    Raises:
        TypeError, ValueError, RuntimeError, PermissionError: As `estimate` does.

    Example:
        >>> import torch, fusedlab
        >>> x = torch.ones(1024, requires_grad=True)
        >>> fusedlab.estimate_for_cuda(torch.nn.Dropout(), x).saved_bytes
        1024
    """
    return estimate_from(sys._getframe(), _bound(fn, args, kwargs), like_cuda=True)


def compare(reports: Mapping[str, MemoryReport]) -> Comparison:
    """Put memory reports side by side.

    Args:
        reports: Results of `measure` or `estimate`, by name. The first is the baseline.

    Returns:
        An object that prints as a table, draws itself in a notebook, and has `plot()`.

    Raises:
        TypeError: If `reports` is empty, or holds anything else.

    Example:
        >>> import torch, fusedlab
        >>> sizes = {"large": 4096, "small": 1024}
        >>> reports = {name: fusedlab.measure(torch.ones, n) for name, n in sizes.items()}
        >>> "large peak ÷ this" in str(fusedlab.compare(reports))
        True
    """
    is_named = isinstance(reports, Mapping) and len(reports) > 0
    if not is_named or not all(isinstance(report, MemoryReport) for report in reports.values()):
        raise TypeError("compare needs a dict from names to results of measure or estimate")
    return Comparison({str(name): report for name, report in reports.items()})


def estimate_from(root: FrameType, run: Callable[[], object], like_cuda: bool) -> MemoryReport:
    with naming_what_is_missing():
        from fusedlab.memory.fake import run_fake

        return MemoryReport(**vars(run_fake(run, root, like_cuda)))


def _bound(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], object]:
    if not callable(fn):
        raise TypeError(f"need a function to run, but got {type(fn).__name__}")
    return partial(fn, *args, **kwargs)
