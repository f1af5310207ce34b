"""`measure`, `estimate` and `compare`: where a function's memory goes."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from types import FrameType
from typing import TYPE_CHECKING, Any

from fusedlab.draw.drawing import Drawing
from fusedlab.draw.tables import html_table, text_table
from fusedlab.memory import display as view
from fusedlab.memory.data import Usage
from fusedlab.memory.holdings import Holdings
from fusedlab.memory.profiler import profile
from fusedlab.observe.patches import observing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class MemoryReport(Usage):
    """The peak, the live bytes over time, and what was held for backward."""

    def plot(self) -> "Figure":
        return Comparison({"this run": self}).plot()

    def __repr__(self) -> str:
        tables = (text_table(*table) for table in view.holder_tables(self))
        return "\n\n".join([view.summary(self), *tables])

    def _repr_html_(self) -> str:
        tables = "".join(html_table(*table) for table in view.holder_tables(self))
        picture = view.draw_memory({"this run": self}).svg()
        return f"<p><b>{view.summary(self)}</b></p>{picture}{tables}"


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
        return view.draw_memory(self.reports)

    def __repr__(self) -> str:
        return text_table(*view.comparison_table(self.reports))

    def _repr_html_(self) -> str:
        return html_table(*view.comparison_table(self.reports)) + self.drawing().svg()


def measure(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> MemoryReport:
    """Run `fn(*args, **kwargs)` once, and report the memory that it allocates and holds."""
    run, holdings = _bound(fn, args, kwargs), Holdings(sys._getframe())

    def observed() -> None:
        with observing(holdings.interceptor):
            run()

    device, samples = profile(observed)
    holdings.check_complete()
    return MemoryReport(device, False, samples, holdings.at_the_most())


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
