"""Arrows, straight and curved."""

import math
from collections.abc import Sequence

from fusedlab.draw.drawing import Line

Point = tuple[float, float]
_SEGMENTS, _HEAD = 16, 7


def curve(start: Point, end: Point, leaving: float, arriving: float) -> list[Point]:
    """A Bézier curve that is level at both ends. The last two numbers pull it sideways there."""
    controls = (start, (start[0] + leaving, start[1]), (end[0] + arriving, end[1]), end)
    points = []
    for t in (step / _SEGMENTS for step in range(_SEGMENTS + 1)):
        weights = [math.comb(3, k) * t**k * (1 - t) ** (3 - k) for k in range(4)]
        x, y = (sum(w * p[axis] for w, p in zip(weights, controls, strict=True)) for axis in (0, 1))
        points.append((x, y))
    return points


def arrow(points: Sequence[Point], colour: str, dashed: bool = False) -> tuple[Line, Line]:
    (x0, y0), (x, y) = points[-2:]
    angle = math.atan2(y - y0, x - x0)
    barbs = [
        (x - _HEAD * math.cos(angle + side), y - _HEAD * math.sin(angle + side))
        for side in (-0.45, 0.45)
    ]
    return Line(tuple(points), colour, 1.5, dashed), Line(((x, y), *barbs), colour, 1, fill=colour)
