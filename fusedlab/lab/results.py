"""From whatever a lesson's function returned to the blocks that show it."""

import re
import sys
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fusedlab.draw.drawing import Drawing
from fusedlab.draw.raster import from_figure
from fusedlab.faults.data import EventKind
from fusedlab.faults.display.graph import draw_graph
from fusedlab.faults.display.text import finding_html
from fusedlab.faults.display.timeline import draw_timeline
from fusedlab.faults.explain import Explanation
from fusedlab.lab.blocks import Block, Content, Verdict, code, error_line, folded, remark
from fusedlab.memory.measure import Comparison, MemoryReport
from fusedlab.observe.places import where
from fusedlab.observe.tracebacks import without_our_frames


def as_blocks(result: Any) -> list[Block]:
    """Nothing, a thing to show, or any nesting of those."""
    match result:
        case tuple() | list() | None:
            return [block for item in result or () for block in as_blocks(item)]
        case Verdict() | Content():
            return [result]
        case str():
            return [remark(result)]
        case Drawing():
            return [Content(result.svg(), result)]
        case Comparison():
            return as_blocks(result.drawing())
        case MemoryReport():
            return [Content(result._repr_html_(), Comparison({"this run": result}).drawing())]
        case Explanation():
            return [verdict_of(result), *pictures_of(result), *details_of(result)]
        case Figure() | Axes():
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                pyplot.close(result.figure)  # or Jupyter would show it a second time
            return as_blocks(from_figure(result.figure))
    text = code(repr(result))
    html = result._repr_html_() if hasattr(type(result), "_repr_html_") else None
    return [Content(html or text.html, text.picture)]


def verdict_of(report: Explanation) -> Verdict:
    """What PyTorch did with the run. Only a backward that was seen whole earns a tick."""
    finding = next(iter(report.findings), None)
    if report.error is not None and (finding is None or finding.kind == "silent"):
        return raised(report.error)
    if finding:
        return Verdict(report.verdict, False, (finding.saved_at, finding.written_at))
    if report.blind_spots:
        return Verdict(f"It ran, but the recorder could not see {report.blind_spots[0]}.", None)
    if not any(event.kind is EventKind.BACKWARD for event in report.timeline.events):
        return Verdict("It ran, but never called backward.", None)
    return Verdict("Works: nothing that backward needs was changed.", True)


def pictures_of(report: Explanation) -> list[Block]:
    finding = next(iter(report.findings), None)
    pictures = as_blocks(draw_timeline(report.timeline, finding)) if report.timeline.events else []
    if finding and finding.graph:
        pictures.append(folded("The graph around it", draw_graph(finding.graph).svg()))
    return pictures


def details_of(report: Explanation) -> list[Block]:
    details: list[Block] = []
    if report.findings:
        details.append(folded("Why, and how to fix it", finding_html(report.findings[0])))
    if report.error is not None:
        trace = code(without_our_frames(report.error))
        details.append(folded("The error as Python shows it", trace.html))
    return details


def raised(error: BaseException) -> Verdict:
    """With no class name, which differs between releases of PyTorch."""
    sentence = re.split(r"(?<=\.) |\n", str(error).strip())[0].rstrip(".") or type(error).__name__
    if (line := error_line(error)) is None:
        return Verdict(f"Error: {sentence}.", False)
    return Verdict(f"Error on {where(line)}: {sentence}.", False, (line,))
