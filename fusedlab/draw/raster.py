"""Drawings as one small PNG, for readers with no kernel and for sites that strip SVG."""

import io
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Polygon
from PIL import Image

from fusedlab.draw.drawing import Box, Drawing, Line, Shape, Text
from fusedlab.draw.palette import INK

DPI = 100
SCALE = 1.5  # image pixels to one of the page's
_POINTS = 72 / DPI
_MARGIN = 8
_SIDES = {"start": "left", "middle": "center", "end": "right"}


def stacked_png(parts: Sequence[Drawing | Figure]) -> tuple[bytes, int]:
    """The parts from top to bottom on white, and the width to show them at."""
    figures = [part if isinstance(part, Figure) else _figure(part) for part in parts]
    images = [Image.open(io.BytesIO(figure_png(figure, SCALE))) for figure in figures]
    width = max(image.width for image in images) + 2 * _MARGIN
    page = Image.new("RGB", (width, sum(i.height + _MARGIN for i in images) + _MARGIN), "white")
    top = _MARGIN
    for image in images:
        page.paste(image, (_MARGIN, top), image)
        top += image.height + _MARGIN
    buffer = io.BytesIO()
    page.quantize(128).save(buffer, "png", optimize=True)
    return buffer.getvalue(), round(width / SCALE)


def figure_png(figure: Figure, scale: float = 1.0) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(
        buffer, format="png", dpi=DPI * scale, transparent=True, metadata={"Software": None}
    )
    return buffer.getvalue()


def _figure(drawing: Drawing) -> Figure:
    figure = Figure(figsize=(drawing.width / DPI, drawing.height / DPI), dpi=DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, drawing.width), ylim=(drawing.height, 0))
    axes.set_axis_off()
    for shape in drawing.shapes:
        _draw(axes, shape)
    return figure


def _draw(axes: Axes, shape: Shape) -> None:
    match shape:
        case Text():
            axes.text(
                shape.x,
                shape.y + 0.35 * shape.size,
                shape.text,
                size=shape.size * _POINTS * (1 if shape.mono else 0.9),  # DejaVu Sans is wide
                family="DejaVu Sans Mono" if shape.mono else "DejaVu Sans",
                weight="bold" if shape.bold else "normal",
                color=_colour(shape.colour),
                ha=_SIDES[shape.anchor],
                parse_math=False,
            )
        case Line() if shape.points:
            line = Polygon(shape.points, closed=bool(shape.fill), alpha=shape.opacity)
            line.set(fc=_colour(shape.fill), ec=_colour(shape.colour), lw=shape.width * _POINTS)
            line.set_linestyle("--" if shape.dashed else "-")
            axes.add_artist(line)
        case Box():
            style = f"round,pad=0,rounding_size={min(shape.radius, shape.width / 2)}"
            box = FancyBboxPatch((shape.x, shape.y), shape.width, shape.height, style)
            box.set(fc=_colour(shape.fill), ec=_colour(shape.outline), alpha=shape.opacity)
            axes.add_artist(box)


def _colour(colour: str | None) -> str:
    return "#1f1f1f" if colour == INK else colour or "none"
