"""Bar and line charts as drawings, quick enough to follow a slider."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from fusedlab.draw.drawing import Box, Drawing, Line, Text
from fusedlab.draw.numbers import number_text
from fusedlab.draw.palette import BLUE, GREEN, GREY, RED, SLATE, colours, variant_colour

_WIDTH = 640
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 470, 10, 200  # of a line chart's plotting area

Numbers = Iterable[float]  # a list, an array or a 1-D tensor


def bars(values: Mapping[str, float], unit: str) -> Drawing:
    """Draw a bar chart. Negative values go to the left of zero.

    Args:
        values: A number for each name.
        unit: Written after each number.

    Returns:
        A drawing, for a panel to return.

    Example:
        >>> chart = lab.bars({"stock": 12.0, "fused": 4.1}, "MiB")
    """
    drawing = Drawing(_WIDTH, 24 * len(values) + 8, f"Bar chart in {unit}")
    numbers = _floats(values.values())
    lengths = [value if math.isfinite(value) else 0.0 for value in numbers]
    left, low = 16 + 7.2 * max(map(len, map(str, values)), default=0), min([0, *lengths])
    scale = (_WIDTH - left - 70 - 7 * len(unit)) / (max([0, *lengths]) - low or 1)
    zero = left - low * scale
    if low < 0:
        drawing.add(Line(((zero, 4), (zero, drawing.height - 2)), GREY, 1))
    for row, (name, value, length) in enumerate(zip(values, numbers, lengths, strict=True)):
        y, colour = 16 + 24 * row, variant_colour(str(name)) or SLATE
        drawing.add(
            Text(left - 8, y, str(name), 12.5, anchor="end"),
            Box(zero + min(length, 0) * scale, y - 8, max(abs(length) * scale, 1), 16, colour),
            Text(zero + max(length, 0) * scale + 6, y, f"{number_text(value)} {unit}", 12),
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
    """Draw lines over a common x.

    Args:
        x: A list, an array or a 1-D tensor.
        lines: The y values of each line, by name. A line may be shorter than x.
        x_label, y_label: The axes' names.
        band: A shaded area, as its name, its bottom and its top.
        y_range: If it covers all the values, the axis stands still while a slider moves.

    Returns:
        A drawing, for a panel to return.

    Example:
        >>> chart = lab.curves([1, 2, 3], {"loss": [0.9, 0.5, 0.4]}, "epoch", "loss")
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
    spots: Mapping[str, tuple[float, float]],
    x_label: str,
    y_label: str,
    limit: float | None = None,
    curve: Sequence[str] = (),
) -> Drawing:
    """Draw a numbered point for each name, and list both its numbers in the key.

    If the largest x is over three times the smallest, the x axis is logarithmic.

    Args:
        spots: (x, y) for each name.
        x_label, y_label: The axes' names.
        limit: Draws a level line. Points under it are green.
        curve: Names whose points a line joins, in this order.

    Returns:
        A drawing, for a panel to return.

    Example:
        >>> chart = lab.points({"stock": (80, 52), "lean": (95, 21)}, "ms", "MiB", limit=24)
    """
    xs, ys = (_floats(spot[side] for spot in spots.values()) for side in (0, 1))
    is_log = 0 < 3 * min(xs, default=0) < max(xs, default=0)
    spanned = xs if is_log else [0, *xs]
    drawing, across, down = _axes(spanned, [0, *ys, limit or 0], x_label, y_label, "x" * is_log)
    if limit is not None:
        drawing.add(
            Line(((_LEFT, down(limit)), (_RIGHT, down(limit))), RED, 1.5, dashed=True),
            Text(_RIGHT, down(limit) + 10, f"limit: {limit:g}", 11, RED, "end"),
        )
    if curve:
        path = tuple((across(spots[name][0]), down(spots[name][1])) for name in curve)
        drawing.add(Line(path, BLUE, 2.2, opacity=0.6))
    for number, (name, x, y) in enumerate(zip(spots, xs, ys, strict=True), 1):
        key = f"{name}: {number_text(x)} {x_label}, {number_text(y)} {y_label}"
        colour = BLUE if limit is None or y > limit else GREEN
        _add_point(drawing, across(x), down(y), number, key, colour)
    return drawing


def roofline(
    speed: float, bandwidth: float, operations: Mapping[str, tuple[float, float, float]]
) -> Drawing:
    """Draw the most FLOPs per second that a machine allows, and what some operations reach.

    Args:
        speed: The machine's FLOPs per second.
        bandwidth: Its bytes per second.
        operations: FLOPs, bytes moved and measured seconds, by name.

    Returns:
        A drawing with two logarithmic axes, for a panel to return.

    Raises:
        ValueError: If a number is not positive.

    Example:
        >>> chart = lab.roofline(1e11, 2e10, {"relu": (1e6, 8e6, 5e-4)})
    """
    if not all(n > 0 for each in ((speed, bandwidth), *operations.values()) for n in each):
        raise ValueError("a roofline needs positive FLOPs, bytes and seconds")
    spots = {
        name: (f / moved, f / seconds / 1e9) for name, (f, moved, seconds) in operations.items()
    }
    ridge = speed / bandwidth
    xs = [ridge / 4, ridge * 4, *(x for x, _ in spots.values())]
    roof = [(x, min(speed, x * bandwidth) / 1e9) for x in (min(xs), ridge, max(xs))]
    ys = [y for _, y in (*roof, *spots.values())]
    drawing, across, down = _axes(xs, ys, "FLOPs per byte", "GFLOP/s", log="xy")
    drawing.add(Line(tuple((across(x), down(y)) for x, y in roof), RED, 2.2))
    for number, (name, (x, y)) in enumerate(spots.items(), 1):
        share = y * 1e9 / min(speed, x * bandwidth)
        key = f"{name}: {x:.3g} FLOPs per byte, {y:.3g} GFLOP/s, {share:.0%} of the roof"
        _add_point(drawing, across(x), down(y), number, key, BLUE)
    return drawing


def _add_point(drawing: Drawing, x: float, y: float, number: int, key: str, colour: str) -> None:
    """A numbered point, and its line in the key under the chart."""
    drawing.add(
        Box(x - 8, y - 8, 16, 16, colour, radius=8, opacity=0.45),
        Text(x, y, str(number), 11, anchor="middle", bold=True),
        Text(_LEFT, drawing.height + 6, f"{number}  {key}", 12),
    )
    drawing.width = max(drawing.width, _LEFT + 6.4 * len(f"{number}  {key}"))
    drawing.height += 18


def _axes(
    xs: Sequence[float], ys: Sequence[float], x_label: str, y_label: str, log: str = ""
) -> tuple[Drawing, Callable[[float], float], Callable[[float], float]]:
    """An empty chart that spans the values, and the maps from an x and from a y to a pixel."""
    drawing = Drawing(_WIDTH, _BOTTOM + 42, f"{y_label} against {x_label}")
    x_ticks, across = (_log_axis if "x" in log else axis)(xs, _LEFT, _RIGHT)
    y_ticks, down = (_log_axis if "y" in log else axis)(ys, _BOTTOM, _TOP + 16)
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


def _log_axis(
    values: Sequence[float], start: float, end: float
) -> tuple[list[float], Callable[[float], float]]:
    """`axis` for positive values, with ticks at 1, 2 and 5 times a power of ten."""
    low, high = min(values), max(values)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    ticks = [factor * 10.0**p for p in powers for factor in ((1, 2, 5) if len(powers) < 7 else [1])]
    first, last = max(t for t in ticks if t <= low), min(t for t in ticks if t >= high)
    ticks = [tick for tick in ticks if first <= tick <= last]
    return ticks, lambda v: start + (end - start) * math.log(v / first, last / first)


def _floats(numbers: Numbers) -> list[float]:
    return [float(number) for number in getattr(numbers, "tolist", lambda: numbers)()]
