"""`measure`, `estimate` and `compare`: where a function's memory goes."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from types import FrameType
from typing import TYPE_CHECKING, Any

from fusedlab.draw.drawing import Drawing
from fusedlab.draw.html import prose_html
from fusedlab.draw.tables import html_table, text_table
from fusedlab.memory import display as view
from fusedlab.memory import profiler
from fusedlab.memory.books import Books, real_address
from fusedlab.memory.data import Usage
from fusedlab.memory.holdings import Holdings
from fusedlab.memory.picture import draw_memory
from fusedlab.memory.run import keeping_books, sum_up
from fusedlab.observe.patches import observing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class MemoryReport(Usage):
    """The peak, the live bytes over time, and what was held for backward."""

    def plot(self) -> "Figure":
        return Comparison({"this run": self}).plot()

    def drawing(self) -> Drawing:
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
    """Several reports side by side, by name."""

    reports: Mapping[str, Usage]

    def plot(self) -> "Figure":
        if not find_spec("matplotlib"):
            raise ImportError("plotting needs matplotlib: pip install matplotlib")
        from fusedlab.draw.raster import as_figure

        return as_figure(self.drawing())

    def drawing(self) -> Drawing:
        return draw_memory(self.reports)

    def __repr__(self) -> str:
        return text_table(*view.comparison_table(self.reports))

    def _repr_html_(self) -> str:
        return html_table(*view.comparison_table(self.reports)) + self.drawing().svg()


def measure(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> MemoryReport:
    """Run `fn(*args, **kwargs)` once, and report the memory that it allocates and holds."""
    run = _bound(fn, args, kwargs)
    holdings = Holdings(sys._getframe(), Books(profiler.mark, real_address))
    with profiler.profiling() as events, observing(holdings.interceptor), keeping_books(holdings):
        run()
    device, stream = profiler.read(events)
    return MemoryReport(**vars(sum_up(holdings, stream, device, estimated=False)))


def estimate(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> MemoryReport:
    """`measure` on fake tensors: quick, at any size, and real tensors stay as they are."""
    return _estimate(_bound(fn, args, kwargs), sys._getframe(), like_cuda=False)


def estimate_for_cuda(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> MemoryReport:
    """`estimate` for CPU code, with dropout saving a bool mask as it does on CUDA."""
    return _estimate(_bound(fn, args, kwargs), sys._getframe(), like_cuda=True)


def compare(reports: Mapping[str, MemoryReport]) -> Comparison:
    """Put reports side by side, as in `compare({"stock": before, "fused": after})`."""
    is_named = isinstance(reports, Mapping) and len(reports) > 0
    if not is_named or not all(isinstance(report, MemoryReport) for report in reports.values()):
        raise TypeError("compare needs a dict from names to results of measure or estimate")
    return Comparison({str(name): report for name, report in reports.items()})


def _estimate(run: Callable[[], object], root: FrameType, like_cuda: bool) -> MemoryReport:
    from fusedlab.memory.fake import run_fake

    return MemoryReport(**vars(run_fake(run, root, like_cuda)))


def _bound(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], object]:
    if not callable(fn):
        raise TypeError(f"need a function to run, but got {type(fn).__name__}")
    return partial(fn, *args, **kwargs)
