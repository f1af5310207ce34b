import io

import pytest
from PIL import Image

from fusedlab.draw.charts import bars, curves, points, roofline
from fusedlab.draw.drawing import Box, Line
from fusedlab.draw.raster import as_png
from fusedlab.draw.tables import size
from tests.draw.reading import texts


def test_bars_are_as_long_as_their_values():
    short, long = (s for s in bars({"a": 1, "b": 4}, "MiB").shapes if isinstance(s, Box))
    assert long.width == pytest.approx(4 * short.width)


@pytest.mark.parametrize("top", [3e-7, 0.3, 1.0, 70, 4e9])
def test_a_curve_ends_at_the_height_of_its_value(top):
    chart = curves([-20, -10], {"line": [0, top]}, "x", "y")
    ticks = {float(text): t.y for text, t in texts(chart).items() if t.anchor == "end"}
    line = next(s for s in chart.shapes if isinstance(s, Line) and s.width > 2)
    assert 3 <= len(ticks) <= 8
    highest = max(ticks)
    assert highest >= top
    assert line.points[1][1] == pytest.approx(
        ticks[0] + (ticks[highest] - ticks[0]) * top / highest
    )


def test_a_stacked_drawing_keeps_both_parts_apart_in_its_picture():
    first, second = bars({"wrong": 1}, ""), bars({"right": 1}, "")
    both = first.above(second)
    assert texts(both)["right"].y == texts(second)["right"].y + first.height
    image = Image.open(io.BytesIO(as_png(both))).convert("RGB")
    upper, lower = (image.getpixel((image.width // 2, image.height * n // 10)) for n in (3, 7))
    assert upper[0] > upper[1]
    assert lower[0] < lower[1]


def test_a_negative_bar_goes_left_from_zero():
    chart = bars({"a": -1, "b": 2, "c": float("nan")}, "")
    left, right, _ = (shape for shape in chart.shapes if isinstance(shape, Box))
    assert left.x + left.width == pytest.approx(right.x)
    assert right.width == pytest.approx(2 * left.width)
    assert left.x > texts(chart)["a"].x


def test_one_far_point_does_not_squeeze_the_others():
    shown = texts(points({"a": (50, 1), "b": (70, 2), "slow": (3000, 3)}, "ms", "MiB"))
    first, second = (shown[key] for key in ("1  a: 50 ms, 1 MiB", "2  b: 70 ms, 2 MiB"))
    assert second.y > first.y
    assert shown["2"].x - shown["1"].x > 16


def test_a_size_shows_a_quarter():
    assert [size(int(n * 2**20)) for n in (7.25, 7.5, 7.31)] == ["7.25 MiB", "7.5 MiB", "7.3 MiB"]


def test_a_roofline_gives_each_operations_share_of_the_lower_limit():
    operations = {"relu": (1e6, 8e6, 8e-4), "matmul": (1e9, 1e7, 4e-2)}
    svg = roofline(1e11, 2e10, operations).svg()
    assert "relu: 0.125 FLOPs per byte, 1.25 GFLOP/s, 50% of the roof" in svg
    assert "matmul: 100 FLOPs per byte, 25 GFLOP/s, 25% of the roof" in svg
    with pytest.raises(ValueError, match="positive"):
        roofline(1e11, 2e10, {"copy": (0, 8e6, 1e-3)})
