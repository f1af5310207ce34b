"""A picture as a list of shapes. As SVG it redraws in milliseconds and follows the page's theme."""

import base64
from dataclasses import dataclass, field, replace
from html import escape
from typing import Literal

from fusedlab.draw.palette import GREY, INK

MONO_WIDTH = 0.602  # of a monospace character, in font sizes
_OWN_COLOURS = (  # an image cannot inherit the page's
    "svg{color:#1f1f1f;background:#fff}"
    "@media(prefers-color-scheme:dark){svg{color:#eee;background:#111}}"
)


@dataclass(frozen=True)
class Text:
    """One line of text, centred vertically on y."""

    x: float
    y: float
    text: str
    size: float = 13
    colour: str = INK
    anchor: Literal["start", "middle", "end"] = "start"
    bold: bool = False
    mono: bool = False


@dataclass(frozen=True)
class Line:
    """Straight segments through the points; with `fill`, a polygon."""

    points: tuple[tuple[float, float], ...]
    colour: str = INK
    width: float = 1.5
    dashed: bool = False
    fill: str | None = None
    opacity: float = 1.0


@dataclass(frozen=True)
class Box:
    """A rectangle with round corners; a circle when `radius` is half its side."""

    x: float
    y: float
    width: float
    height: float
    fill: str | None = None
    outline: str | None = None
    radius: float = 0
    opacity: float = 1.0


@dataclass(frozen=True)
class Image:
    x: float
    y: float
    width: float
    height: float
    png: bytes


Shape = Text | Line | Box | Image


@dataclass
class Drawing:
    """Shapes in pixels, with y pointing down. `description` is what a screen reader says."""

    width: float
    height: float
    description: str
    shapes: list[Shape] = field(default_factory=list)

    def add(self, *shapes: Shape) -> None:
        self.shapes.extend(shapes)

    def above(self, other: "Drawing") -> "Drawing":
        shapes = [*self.shapes, *(_lowered(shape, self.height) for shape in other.shapes)]
        size = max(self.width, other.width), self.height + other.height
        return Drawing(*size, f"{self.description}. {other.description}", shapes)

    def cropped(self, width: float, height: float) -> "Drawing":
        """At most this large. A last line says so if the bottom was cut off."""
        if self.height <= height:
            return replace(self, width=min(self.width, width))
        cut = height - 24
        shapes = [shape for shape in self.shapes if _top(shape) < cut]
        shapes += [Box(0, cut, width, 24, "white"), Text(4, cut + 12, "… cut off here", 12, GREY)]
        return Drawing(min(self.width, width), height, self.description, shapes)

    def svg(self) -> str:
        """In a narrow window it scrolls, since its text would be too small if it shrank."""
        return (
            '<div style="overflow-x:auto">'
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{self.width:.0f}" '
            f'viewBox="0 0 {self.width:.0f} {self.height:.0f}" '
            f'aria-label="{escape(self.description)}" height="{self.height:.0f}" '
            f'style="max-width:{self.width:.0f}px;min-width:{0.88 * self.width:.0f}px;width:100%;'
            'height:auto">' + "".join(map(_element, self.shapes)) + "</svg></div>"
        )

    def img(self) -> str:
        """For a stored output, from which a notebook that is not trusted would strip an `<svg>`."""
        size = f'width="{self.width:.0f}" height="{self.height:.0f}"'
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} '
            f'viewBox="0 0 {self.width:.0f} {self.height:.0f}"><style>{_OWN_COLOURS}</style>'
            + "".join(map(_element, self.shapes))
            + "</svg>"
        )
        return (
            f'<div><img width="{self.width:.0f}" alt="{escape(self.description)}" '
            f'src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"></div>'
        )


def _top(shape: Shape) -> float:
    return min((y for _, y in shape.points), default=0) if isinstance(shape, Line) else shape.y


def _lowered(shape: Shape, by: float) -> Shape:
    if isinstance(shape, Line):
        return replace(shape, points=tuple((x, y + by) for x, y in shape.points))
    return replace(shape, y=shape.y + by)


def _element(shape: Shape) -> str:
    match shape:
        case Text():
            family = "DejaVu Sans Mono,Menlo,monospace" if shape.mono else "sans-serif"
            place = _attributes(x=shape.x, y=shape.y, text_anchor=shape.anchor, fill=shape.colour)
            weight = "bold" if shape.bold else None
            font = _attributes(font_size=shape.size, font_family=family, font_weight=weight)
            style = 'dominant-baseline="central" style="white-space:pre"'
            return f"<text {place} {font} {style}>{escape(shape.text)}</text>"
        case Line():
            points = " ".join(f"{round(x, 1):g},{round(y, 1):g}" for x, y in shape.points)
            paint = _attributes(
                fill=shape.fill or "none",
                stroke=shape.colour,
                stroke_width=shape.width,
                stroke_dasharray="5 4" if shape.dashed else None,
                opacity=shape.opacity,
            )
            return f'<{"polygon" if shape.fill else "polyline"} points="{points}" {paint}/>'
        case Box():
            place = _attributes(x=shape.x, y=shape.y, width=shape.width, height=shape.height)
            paint = _attributes(
                rx=shape.radius or None,
                fill=shape.fill or "none",
                stroke=shape.outline,
                stroke_width=1.5 if shape.outline else None,
                opacity=shape.opacity,
            )
            return f"<rect {place} {paint}/>"
        case Image():
            place = _attributes(x=shape.x, y=shape.y, width=shape.width, height=shape.height)
            png = base64.b64encode(shape.png).decode()
            return f'<image {place} href="data:image/png;base64,{png}"/>'


def _attributes(**values: str | float | None) -> str:
    """What SVG assumes anyway is left out, since a notebook stores each picture."""
    attributes = []
    for name, value in values.items():
        if value is not None and (name, value) not in (("opacity", 1), ("text_anchor", "start")):
            text = value if isinstance(value, str) else f"{round(value, 2):g}"
            attributes.append(f'{name.replace("_", "-")}="{text}"')
    return " ".join(attributes)
