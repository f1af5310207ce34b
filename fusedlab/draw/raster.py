"""Drawings as one small PNG, for readers with no kernel and for sites that strip SVG."""

import io
from typing import Any

import PIL.Image
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Polygon
from PIL import ImageOps

from fusedlab.draw.drawing import Box, Drawing, Image, Line, Shape, Text
from fusedlab.draw.palette import INK

DPI = 100
SCALE = 1.25  # image pixels to one of the page's
_POINTS = 72 / DPI
_MARGIN = 8
_COLOURS = 64
_SIDES = {"start": "left", "middle": "center", "end": "right"}


def as_png(drawing: Drawing) -> bytes:
    canvas = FigureCanvasAgg(as_figure(drawing))
    canvas.figure.set_dpi(DPI * SCALE)
    canvas.draw()
    image = PIL.Image.frombuffer("RGBA", canvas.get_width_height(), bytes(canvas.buffer_rgba()))
    buffer = io.BytesIO()
    page = ImageOps.expand(image.convert("RGB"), _MARGIN, "white")
    page.quantize(_COLOURS, PIL.Image.Quantize.MAXCOVERAGE).save(buffer, "png", optimize=True)
    return buffer.getvalue()


def as_figure(drawing: Drawing) -> Figure:
    """It never goes through pyplot, so no global list keeps it alive."""
    figure = Figure(figsize=(drawing.width / DPI, drawing.height / DPI), dpi=DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, drawing.width), ylim=(drawing.height, 0))
    axes.set_axis_off()
    for shape in drawing.shapes:
        _draw(axes, shape)
    return figure


def from_figure(figure: Any) -> Drawing:
    """Somebody's own matplotlib figure, as a drawing of one image."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI * SCALE, bbox_inches="tight")
    return from_png(buffer.getvalue(), SCALE)


def from_png(png: bytes, scale: float = 1) -> Drawing:
    width, height = (side / scale for side in PIL.Image.open(io.BytesIO(png)).size)
    return Drawing(width, height, "A figure", [Image(0, 0, width, height, png)])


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
        case Image():
            edges = (shape.x, shape.x + shape.width, shape.y + shape.height, shape.y)
            axes.imshow(PIL.Image.open(io.BytesIO(shape.png)), extent=edges, aspect="auto")


def _colour(colour: str | None) -> str:
    return "#1f1f1f" if colour == INK else colour or "none"
