"""Memory over the step, stacked by who holds it, with layers and backward marked on the axis."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate, groupby, pairwise

from fusedlab.draw.charts import axis
from fusedlab.draw.drawing import Box, Drawing, Line, Text
from fusedlab.draw.palette import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, SLATE, TEAL
from fusedlab.draw.tables import format_cell, size, unit_for
from fusedlab.memory.data import BudgetPart, Usage
from fusedlab.memory.display import peak

_WIDTH, _LEFT, _RIGHT, _TOP = 640, 44, 450, 42
_COLUMNS = 200  # each shows the highest of the samples that it stands for
_MOST_LAYERS = 40
_LETTER = 6.2  # the width of one, in an axis label
# Without colour: neighbours differ in lightness, what is held has stripes, and the key is in order.
_PAINTS = {
    BudgetPart.WEIGHTS: (SLATE, 0.9),
    BudgetPart.OPTIMIZER: (PURPLE, 0.35),
    BudgetPart.GRADIENTS: (GREEN, 0.7),
    BudgetPart.INPUTS: (TEAL, 0.2),
    BudgetPart.HELD: (BLUE, 0.3),
    BudgetPart.TEMPORARIES: (ORANGE, 0.55),
}


def draw_memory(reports: Mapping[str, Usage]) -> Drawing:
    """One chart for each report, all on one scale."""
    highest = max(usage.total_bytes for usage in reports.values())
    height = 170 if len(reports) == 1 else 104
    first, *rest = (_Chart(usage, highest, height).draw(name) for name, usage in reports.items())
    for drawing in rest:
        first = first.above(drawing)
    return first


class _Chart:
    def __init__(self, usage: Usage, highest: int, height: int) -> None:
        self.usage, self.bottom = usage, _TOP + height
        self.unit, self.scale = unit_for(highest)
        self.ticks, self.down = axis([0, highest / self.scale], self.bottom, _TOP)
        self.drawing = Drawing(_WIDTH, self.bottom + 46, "")
        # A sample is as wide as the bytes that it moved, so that scalars take no room.
        live = [0, *(sample.live_bytes for sample in usage.over_time)]
        floor = usage.peak_bytes / 50 / len(live) + 1
        self.starts = [0, *accumulate(abs(b - a) + floor for a, b in pairwise(live))]

    def draw(self, name: str) -> Drawing:
        usage = self.usage
        title = f"{name}{' (estimated)' * usage.estimated}: {peak(usage)}"
        title += f"; {size(usage.saved_bytes)} held for backward"
        self.drawing.description = f"Memory over the step. {title}"
        self.drawing.add(Text(4, 10, title, 12.5, bold=True))
        self._grid()
        self._bands()
        self._key()
        self._layers()
        self._phases()
        return self.drawing

    def _x(self, sample: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * self.starts[sample] / self.starts[-1]

    def _y(self, count: int) -> float:
        return self.down(count / self.scale)

    def _grid(self) -> None:
        self.drawing.add(Text(_LEFT - 6, _TOP - 14, self.unit, 11, GREY, "end"))
        for tick in self.ticks:
            y = self.down(tick)
            self.drawing.add(
                Line(((_LEFT, y), (_RIGHT, y)), GREY, 1, opacity=0.25),
                Text(_LEFT - 6, y, f"{tick:g}", 11, GREY, "end"),
            )

    def _bands(self) -> None:
        stacks = self.usage.stacks
        cuts = (self.starts[-1] * at / _COLUMNS for at in range(_COLUMNS))
        edges = sorted({len(stacks), *(bisect_left(self.starts, cut) for cut in cuts)})
        columns = [
            (
                self._x(a),
                self._x(b),
                list(map(self._y, accumulate((0, *max(stacks[a:b], key=sum))))),
            )
            for a, b in pairwise(edges)
        ]

        def outline(level: int) -> tuple[tuple[float, float], ...]:
            runs = (list(run) for _, run in groupby(columns, key=lambda column: column[2][level]))
            return tuple((x, run[0][2][level]) for run in runs for x in (run[0][0], run[-1][1]))

        for level, part in enumerate(BudgetPart):
            if any(ys[level] != ys[level + 1] for *_, ys in columns):
                colour, opacity = _PAINTS[part]
                points = outline(level) + outline(level + 1)[::-1]
                self.drawing.add(Line(points, colour, 0, fill=colour, opacity=opacity))
        held = list(BudgetPart).index(BudgetPart.HELD)
        for x in range(_LEFT + 3, _RIGHT, 6):
            ys = next(ys for _, right, ys in columns if x < right)
            if ys[held] - ys[held + 1] > 1:
                self.drawing.add(Line(((x, ys[held]), (x, ys[held + 1])), BLUE, 1.2))
        self.drawing.add(Line(outline(len(BudgetPart)), INK, 1))

    def _key(self) -> None:
        """With each part's size at the peak, which a triangle marks."""
        usage, left = self.usage, _RIGHT + 14
        peak = max(usage.stacks, key=sum)
        at = usage.stacks.index(peak)
        x, y = (self._x(at) + self._x(at + 1)) / 2, self._y(sum(peak))
        for x_at, y_at in ((x, y - 2), (left + 8, _TOP - 8)):
            corners = ((x_at, y_at), (x_at - 5, y_at - 8), (x_at + 5, y_at - 8))
            self.drawing.add(Line(corners, INK, 0, fill=INK))
        self.drawing.add(
            Text(left + 22, _TOP - 12, "at the peak", 11.5, GREY),
            Text(_WIDTH - 4, _TOP - 12, self.unit, 11.5, GREY, "end"),
        )
        is_used = map(any, zip(*usage.stacks, strict=True))
        rows = [
            row
            for row, used in zip(zip(BudgetPart, peak, strict=True), is_used, strict=True)
            if used
        ]
        for row, (part, count) in enumerate(reversed(rows)):
            y, (colour, opacity) = _TOP + 6 + 17 * row, _PAINTS[part]
            self.drawing.add(
                Box(left, y - 6, 16, 12, colour, opacity=opacity),
                Text(left + 22, y, part, 11.5),
                Text(_WIDTH - 4, y, format_cell(count / self.scale), 11.5, anchor="end"),
            )
            for x in (left + 2, left + 8, left + 14) * (part is BudgetPart.HELD):
                self.drawing.add(Line(((x, y - 6), (x, y + 6)), BLUE, 1.2))

    def _layers(self) -> None:
        marks, y, free_from = _layer_marks(self.usage), self.bottom + 13, 0.0
        if marks:
            self.drawing.add(Text(_LEFT - 8, y, "layer", 10.5, GREY, "end"))
        for sample, name in marks:
            x = self._x(sample)
            has_room = x >= free_from and x + _LETTER * len(name) < _RIGHT + 10
            self.drawing.add(Line(((x, self.bottom), (x, self.bottom + 3 + 4 * has_room)), GREY, 1))
            if has_room:
                self.drawing.add(Text(x - 3, y, name, 10.5, GREY))
                free_from = x + _LETTER * len(name) + 6

    def _phases(self) -> None:
        start, y = 0, self.bottom + 28
        for in_backward, run in groupby(sample.in_backward for sample in self.usage.over_time):
            end = start + len(list(run))
            left, right = self._x(start), self._x(end)
            if in_backward:
                self.drawing.add(Box(left, y - 7, right - left, 14, GREY, opacity=0.3))
            if right - left > 56 and (in_backward or start == 0):
                name = "backward" if in_backward else "forward"
                self.drawing.add(Text((left + right) / 2, y, name, 11, anchor="middle"))
            start = end


def _layer_marks(usage: Usage) -> list[tuple[int, str]]:
    """Where each layer of the forward pass begins, as deep in the model as there is room for."""
    layers = [each for each in usage.layers if not usage.over_time[each[0]].in_backward]
    marks: list[tuple[int, str]] = []
    for depth in range(1, max((module.count(".") for _, module in layers), default=0) + 2):
        runs = groupby(layers, key=lambda each: _label(each[1], depth))
        deeper = [(next(run)[0], label) for label, run in runs if label]
        if len(marks) >= 4 or (marks and len(deeper) > _MOST_LAYERS):
            break
        marks = deeper
    return marks


def _label(module: str, depth: int) -> str:
    """For "Net.blocks.2.1 (ReLU)": "blocks", then "blocks.2", then "2.1"."""
    model, *names = module.partition(" ")[0].split(".")
    return ".".join(names[:depth][-2:]) or model
