"""The version timeline: a row for each source line, a lane for each storage."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from torch import nn

from fusedlab.draw.drawing import MONO_WIDTH, Box, Drawing, Line, Text
from fusedlab.draw.palette import BLUE, GREY, INK, ORANGE, RED
from fusedlab.faults.data import Event, EventKind, Finding, FindingKind, Timeline
from fusedlab.faults.display.text import as_typed, headline
from fusedlab.observe.calls import Op

_MAX_MARKS = 3  # in one cell
_CODE_CHARACTERS = 46
_CODE_SIZE = 11.5
_LANE_WIDTH = 158
_MARK_HEIGHT = 24
_TOP = 30
_SHORT_NAMES: dict[str, str] = {Op.SET_ITEM: "assignment", Op.OUTSIDE: "NumPy"}
_BADGES = {EventKind.REFUSED_WRITE: "✗", EventKind.UNCOUNTED_WRITE: "≠"}
_VERBS = {
    EventKind.WRITE: "writes",
    EventKind.UNCOUNTED_WRITE: "uncounted",
    EventKind.REFUSED_WRITE: "refused",
}
MAX_ROWS = 16
_MAX_LANES = 3
_INITIALISERS = {name for name in dir(nn.init) if name.endswith("_")} | {"fill_", "zero_"}
_FAULT, _WRITE, _NAMED = 10**6, 100, 10  # the weights of events; any other save counts 1


@dataclass
class _TimelineRow:
    events: list[Event]
    follows_gap: bool


def draw_timeline(timeline: Timeline, finding: Finding | None = None) -> Drawing:
    """The whole run if it is short. A long one is drawn around the finding, or from its start."""
    anchors = (finding.save_event, finding.write_event) if finding else ()
    rows, lanes, note = _excerpt(timeline, finding)

    longest = max((len(_source(row.events[0])) for row in rows), default=0)
    left = 62 + _CODE_SIZE * MONO_WIDTH * min(max(longest, 24), _CODE_CHARACTERS) + 12
    xs = {lane: left + 22 + _LANE_WIDTH * at for at, lane in enumerate(lanes)}
    width = max(left + _LANE_WIDTH * max(len(lanes), 1) + 30, 560)
    drawing = Drawing(width, 0, headline(finding) if finding else "Version timeline")
    for lane, label in lanes.items():
        drawing.add(Text(xs[lane] - 18, 13, _clip(label, 21), 12, bold=True))

    y = float(_TOP)
    spots: dict[Event, tuple[float, float]] = {}
    for at, row in enumerate(rows):
        if row.follows_gap:
            drawing.add(Text(40, y + 7, "⋮", 12, GREY))
            y += 16
        cells = {lane: _marks(row.events, lane, anchors) for lane in lanes}
        place = row.events[0].place
        height = _MARK_HEIGHT * max([1, *map(len, cells.values())]) + 4
        height = max(height, 38 if place and place.module else 0)
        is_marked = any(event.number in anchors for event in row.events)
        shade = (RED, 0.1) if is_marked else (GREY, 0.09 if at % 2 == 0 else 0.0)
        drawing.add(Box(0, y, width, height, shade[0], opacity=shade[1]))
        _draw_source(drawing, row.events[0], y + 14, is_marked)
        for lane, marks in cells.items():
            spots |= {e: (xs[lane], y + 14 + _MARK_HEIGHT * step) for step, e in enumerate(marks)}
        if finding and _is_where_noticed(row, finding):
            drawing.add(Text(left + 32, y + 14, _outcome(finding), 11.5, RED, bold=True))
        elif row.events[0].kind is EventKind.BACKWARD:
            drawing.add(Text(left + 32, y + 14, "backward starts", 11.5, GREY))
        y += height

    for lane, x in xs.items():
        _draw_lane(drawing, x, [spot[1] for e, spot in spots.items() if e.lane == lane], y)
    for event, (x, mark_y) in spots.items():
        _draw_mark(drawing, event, x, mark_y, event.number == (anchors[1] if anchors else None))
    ends = [spot for number in anchors for e, spot in spots.items() if e.number == number]
    if len(ends) == 2 and ends[0] != ends[1]:
        _draw_link(drawing, *ends)
    _draw_legend(drawing, y + 16, note)
    drawing.height = y + 30
    return drawing


def _excerpt(
    timeline: Timeline, finding: Finding | None
) -> tuple[list[_TimelineRow], dict[int, str], str]:
    """The rows, the lanes with their labels, and a note on what is left out."""
    anchors = (finding.save_event, finding.write_event) if finding else ()
    events = timeline.events[: 50 * MAX_ROWS]
    total = len(timeline.events) + timeline.dropped
    if finding and (len(events) < total or len(_rows(events)) > MAX_ROWS):
        events = finding.events
    rows = _rows(events)[: None if finding else MAX_ROWS]
    events = tuple(event for row in rows for event in row.events)

    relevant = _without_initialisation(events, anchors)
    lanes, left_out = _lanes(relevant, anchors)
    drawn = {e.number for e in relevant if e.lane in lanes or e.kind is EventKind.BACKWARD}
    rows = [
        _TimelineRow([e for e in row.events if e.number in drawn], row.follows_gap) for row in rows
    ]
    notes = [f"{len(events)} of {total} events"] * (len(events) < total)
    notes += [f"{left_out} more tensor{'s' * (left_out > 1)} not drawn"] * bool(left_out)
    return [row for row in rows if row.events], lanes, ", ".join(notes)


def _rows(events: Sequence[Event]) -> list[_TimelineRow]:
    def line_of(event: Event) -> object:
        place = event.place
        line = place and (place.file, place.line, place.module)
        return line, event.kind is EventKind.BACKWARD and event.number

    rows: list[_TimelineRow] = []
    for _, group in groupby(events, line_of):
        members = list(group)
        previous = rows[-1].events[-1].number if rows else -1
        rows.append(_TimelineRow(members, members[0].number > previous + 1))
    return rows


def _without_initialisation(events: Sequence[Event], anchors: Sequence[int | None]) -> list[Event]:
    """A new module fills its weights in place, before anything could have saved them."""
    used, kept = set(), []
    for event in events:
        if event.op not in _INITIALISERS or event.lane in used or event.number in anchors:
            used.add(event.lane)
            kept.append(event)
    return kept


def _lanes(events: Sequence[Event], anchors: Sequence[int | None]) -> tuple[dict[int, str], int]:
    """The finding's lane comes first, then lanes that are written, then those only saved."""
    weights: Counter[int] = Counter()
    labels = {}
    for event in events:
        if event.lane is not None:
            labels[event.lane] = label = event.tensor or ""
            weight = (
                _WRITE
                if event.kind is not EventKind.SAVE
                else _NAMED
                if label.isidentifier()
                else 1
            )
            weight = 1 if label == "parameter" else weight  # an optimizer writes them all
            weights[event.lane] += _FAULT if event.number in anchors else weight
    named = sum(weight >= _NAMED for weight in weights.values())
    count = min(max(named, 1 if anchors else 2), _MAX_LANES)
    chosen = {lane for lane, _ in weights.most_common(count)}
    order = sorted((lane for lane in labels if lane in chosen), key=lambda at: weights[at] < _FAULT)
    return {lane: labels[lane] for lane in order}, len(labels) - len(chosen)


def _marks(events: list[Event], lane: int, anchors: tuple[int | None, ...]) -> list[Event]:
    marks = [event for event in events if event.lane == lane]
    kept = sorted(marks, key=lambda event: (event.number not in anchors, -event.number))
    return sorted(kept[:_MAX_MARKS], key=lambda event: event.number)


def _is_where_noticed(row: _TimelineRow, finding: Finding) -> bool:
    if finding.node is None:
        return False
    passes = [
        event.number
        for event in finding.events
        if event.kind is EventKind.BACKWARD and event.place is finding.noticed_at
    ]
    return bool(passes) and row.events[0].number == passes[-1]


def _outcome(finding: Finding) -> str:
    if finding.kind == FindingKind.FREED:
        return "✗ finds it freed"
    if finding.kind == FindingKind.SILENT:
        return "✗ reads changed values"
    return f"✗ needs v{finding.saved_version}, finds v{finding.version}"


def _source(event: Event) -> str:
    return (event.place.source if event.place else "") or f"({event.op})"


def _draw_source(drawing: Drawing, event: Event, y: float, is_marked: bool) -> None:
    place, source = event.place, _clip(_source(event), _CODE_CHARACTERS + 3)
    drawing.add(
        Text(28, y, str(place.line) if place else "?", _CODE_SIZE, GREY, "end", mono=True),
        Text(38, y, source, _CODE_SIZE, bold=is_marked, mono=True),
    )
    if place and place.module:
        drawing.add(Text(38, y + 14, _clip(place.module[::-1], 52)[::-1], 10.5, GREY))


def _draw_lane(drawing: Drawing, x: float, marks: list[float], bottom: float) -> None:
    """In pieces between the marks: a drawing does not know the page's colour, to paint over it."""
    tops, ends = [_TOP - 6, *(y + 9 for y in marks)], [*(y - 9 for y in marks), bottom]
    drawing.add(*(Line(((x, a), (x, b)), GREY, 2) for a, b in zip(tops, ends, strict=True)))


def _draw_mark(drawing: Drawing, event: Event, x: float, y: float, is_culprit: bool) -> None:
    if event.kind is EventKind.SAVE:
        saver = _clip((event.node or "a hook").partition("Backward")[0], 13)
        drawing.add(_pin(x, y), Text(x + 12, y, f"{saver} saves v{event.version}", 11.5))
        return
    colour = RED if is_culprit else ORANGE
    badge = _BADGES.get(event.kind, f"v{event.version}")
    op = _SHORT_NAMES.get(event.op) or as_typed(event.op, event.place)
    verb = _VERBS.get(event.kind, "")
    label = f"{_clip(op.removesuffix('.apply'), 20 - len(verb))} {verb}"
    half = max(13, 3.6 * len(badge) + 3)
    drawing.add(
        Box(x - half, y - 9, 2 * half, 18, colour, radius=4, opacity=0.22),
        Box(x - half, y - 9, 2 * half, 18, outline=colour, radius=4),
        Text(x, y, badge, 11, INK, "middle", bold=True),
        Text(x + half + 5, y, label, 11.5, bold=is_culprit),
    )


def _pin(x: float, y: float) -> Line:
    return Line(((x, y - 7), (x + 6, y), (x, y + 7), (x - 6, y)), BLUE, 1, fill=BLUE)


def _draw_link(drawing: Drawing, start: tuple[float, float], end: tuple[float, float]) -> None:
    (x, top), (_, bottom) = start, end
    tip = x - 15
    drawing.add(
        Line(((x - 8, top), (x - 29, top), (x - 29, bottom), (tip - 5, bottom)), RED, 2.2),
        Line(((tip, bottom), (tip - 7, bottom - 4.5), (tip - 7, bottom + 4.5)), RED, 1, fill=RED),
    )


def _draw_legend(drawing: Drawing, y: float, note: str) -> None:
    drawing.add(
        _pin(12, y),
        Text(23, y, "saved for backward", 11, GREY),
        Box(146, y - 6, 18, 12, outline=ORANGE, radius=3),
        Text(170, y, "version after a write", 11, GREY),
        Text(drawing.width - 4, y, note, 11, GREY, "end"),
    )


def _clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
