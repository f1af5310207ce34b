"""Bar and line charts as drawings, quick enough to follow a slider."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from fusedlab.draw.drawing import Box, Drawing, Line, Text
from fusedlab.draw.palette import BLUE, GREEN, GREY, RED, SLATE, colours, variant_colour

_WIDTH = 640
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 470, 10, 200  # of a line chart's plotting area

Numbers = Iterable[float]  # a list, an array or a 1-D tensor


def bars(values: Mapping[str, float], unit: str) -> Drawing:
    """One labelled bar for each name."""
    drawing = Drawing(_WIDTH, 24 * len(values) + 8, f"Bar chart in {unit}")
    left = 16 + 7.2 * max(map(len, values))
    scale = (_WIDTH - left - 60 - 7 * len(unit)) / (max(values.values()) or 1)
    for row, (name, value) in enumerate(values.items()):
        y, colour = 16 + 24 * row, variant_colour(name) or SLATE
        digits = 0 if value >= 1000 else 1 if value >= 10 else 2
        drawing.add(
            Text(left - 8, y, name, 12.5, anchor="end"),
            Box(left, y - 8, max(value * scale, 1), 16, colour, radius=2),
            Text(left + value * scale + 6, y, f"{value:.{digits}f} {unit}", 12),
        )
    return drawing


def curves(
    x: Numbers,
    lines: Mapping[str, Numbers],
    x_label: str,
    y_label: str,
    band: tuple[str, Numbers, Numbers] | None = None,
    y_range: tuple[float, float] | None = None,
) -> Drawing:
    """Lines over a common x, which they need not fill. `band` is a name, a bottom and a top.

    With a `y_range` that covers all the values, the axis stands still while a slider moves.
    """
    xs = _floats(x)
    series = {name: _floats(ys) for name, ys in lines.items()}
    edges = [_floats(edge) for edge in band[1:]] if band else []
    heights = [y for ys in (*series.values(), *edges, y_range or ()) for y in ys]
    drawing, across, down = _axes(xs, heights, x_label, y_label)
    drawing.description += f": {', '.join(series)}"

    def path(ys: Sequence[float]) -> tuple[tuple[float, float], ...]:
        pairs = zip(xs, ys, strict=False)
        return tuple((across(x), down(y)) for x, y in pairs if math.isfinite(y))

    key_x, key_ys = _RIGHT + 16, range(_TOP + 24, _BOTTOM, 20)
    if band:
        outline, y = path(edges[0]) + path(edges[1])[::-1], key_ys[len(series)]
        drawing.add(
            Line(outline, GREY, 1, fill=GREY, opacity=0.3),
            Box(key_x, y - 6, 26, 12, GREY, opacity=0.3),
            Text(key_x + 32, y, band[0], 12),
        )
    for at, (name, colour) in enumerate(zip(series, colours(list(series)), strict=True)):
        y, dashed = key_ys[at], at % 2 == 1  # so that a line under another still shows
        drawing.add(
            Line(path(series[name]), colour, 2.2, dashed),
            Line(((key_x, y), (key_x + 26, y)), colour, 2.2, dashed),
            Text(key_x + 32, y, name, 12),
        )
    return drawing


def points(
    spots: Mapping[str, tuple[float, float]], x_label: str, y_label: str, limit: float | None = None
) -> Drawing:
    """A numbered point for each name, on axes from 0. `limit` draws a level line."""
    xs, ys = ([0.0, *(spot[side] for spot in spots.values())] for side in (0, 1))
    drawing, across, down = _axes(xs, [*ys, limit or 0], x_label, y_label)
    if limit is not None:
        drawing.add(
            Line(((_LEFT, down(limit)), (_RIGHT, down(limit))), RED, 1.5, dashed=True),
            Text(_RIGHT, down(limit) + 10, f"limit: {limit:g}", 11, RED, "end"),
        )
    for number, (name, (x, y)) in enumerate(spots.items(), 1):
        colour = BLUE if limit is None or y > limit else GREEN
        drawing.add(
            Box(across(x) - 8, down(y) - 8, 16, 16, colour, radius=8, opacity=0.45),
            Text(across(x), down(y), str(number), 11, anchor="middle", bold=True),
            Text(_RIGHT + 16, _TOP + 18 * number, f"{number}  {name}: {y:.1f}", 12),
        )
        drawing.width = max(drawing.width, _RIGHT + 80 + 6.4 * len(name))
        drawing.height = max(drawing.height, _TOP + 18 * number + 12)
    return drawing


def _axes(
    xs: Sequence[float], ys: Sequence[float], x_label: str, y_label: str
) -> tuple[Drawing, Callable[[float], float], Callable[[float], float]]:
    """An empty chart that spans the values, and the maps from an x and from a y to a pixel."""
    drawing = Drawing(_WIDTH, _BOTTOM + 42, f"{y_label} against {x_label}")
    x_ticks, across = axis(xs, _LEFT, _RIGHT)
    y_ticks, down = axis(ys, _BOTTOM, _TOP + 16)
    for tick in y_ticks:
        drawing.add(
            Line(((_LEFT, down(tick)), (_RIGHT, down(tick))), GREY, 1, opacity=0.25),
            Text(_LEFT - 6, down(tick), f"{tick:g}", 11, GREY, "end"),
        )
    drawing.add(*(Text(across(t), _BOTTOM + 12, f"{t:g}", 11, GREY, "middle") for t in x_ticks))
    drawing.add(
        Text(4, _TOP, y_label, 12),
        Text((_LEFT + _RIGHT) / 2, _BOTTOM + 30, x_label, 12, anchor="middle"),
    )
    return drawing, across, down


def axis(
    values: Sequence[float], start: float, end: float
) -> tuple[list[float], Callable[[float], float]]:
    """Round ticks that span the values, and the map from a value to a pixel."""
    finite = [value for value in values if math.isfinite(value)] or [0.0]
    low, high = min(finite), max(finite)
    span = high - low or 1
    power = 10.0 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if span <= 6 * power * factor)
    first, last = math.floor(low / step + 1e-9), math.ceil((low + span) / step - 1e-9)
    ticks = [step * at for at in range(first, last + 1)]
    return ticks, lambda v: start + (end - start) * (v - ticks[0]) / (ticks[-1] - ticks[0])


def _floats(numbers: Numbers) -> list[float]:
    return [float(number) for number in getattr(numbers, "tolist", lambda: numbers)()]
