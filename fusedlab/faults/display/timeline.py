"""The version timeline: a row for each source line, a lane for each storage."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from fusedlab.draw.drawing import MONO_WIDTH, Box, Drawing, Line, Text
from fusedlab.draw.palette import BLUE, GREY, INK, ORANGE, RED
from fusedlab.faults.data import Event, EventKind, Finding, FindingKind, Timeline
from fusedlab.faults.display.text import as_typed, headline
from fusedlab.observe.calls import Op
from fusedlab.observe.places import short_name

_MAX_MARKS = 5  # in one cell
_WIDTH = 630  # fits a notebook in a window of 1000 px, with the sidebar open
_CODE_LEFT, _CODE_LINES = 38, 3
_CODE_SIZE = 11.5
_LANE_WIDTH = 140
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
    """Draw a short run whole, and a long one around the finding or else from its start."""
    anchors = (finding.save_event, finding.write_event) if finding else ()
    rows, lanes, note = _excerpt(timeline, finding)

    letter, lanes_width = _CODE_SIZE * MONO_WIDTH, _LANE_WIDTH * max(len(lanes), 1) + 34
    longest = max((len(_source(row.events[0])) for row in rows), default=0)
    characters = min(max(longest, 24), int((_WIDTH - _CODE_LEFT - lanes_width) / letter))
    left = _CODE_LEFT + letter * characters + 14
    xs = {lane: left + 26 + _LANE_WIDTH * at for at, lane in enumerate(lanes)}
    width = max(left - 14 + lanes_width, 560)
    drawing = Drawing(width, 0, headline(finding) if finding else "Version timeline")
    for lane, label in lanes.items():
        drawing.add(Text(xs[lane] - 18, 13, _clip(label, 19), 12, bold=True))

    y, file = float(_TOP), None
    has_several_files = len({e.place.file for row in rows for e in row.events if e.place}) > 1
    spots: dict[Event, tuple[float, float]] = {}
    for at, row in enumerate(rows):
        place = row.events[0].place
        if row.follows_gap:
            drawing.add(Text(_CODE_LEFT + 2, y + 7, "⋮", 12, GREY))
            y += 16
        if has_several_files and place and place.file != file:
            drawing.add(Text(4, y + 9, _clip(short_name(place), characters + 8), 11, GREY))
            y, file = y + 18, place.file
        is_marked = any(event.number in anchors for event in row.events)
        texts = _source_texts(row.events[0], y + 14, characters, is_marked)
        for lane, x in xs.items():
            marks, more = _marks(row.events, lane, anchors)
            spots |= {e: (x, y + 14 + _MARK_HEIGHT * step) for step, e in enumerate(marks)}
            if more:
                below = y + 10 + _MARK_HEIGHT * len(marks)
                texts.append(Text(x + 12, below, f"and {more} more", 11, GREY))
        bottom = max([text.y for text in texts] + [spot[1] for spot in spots.values()]) + 14
        shade = (RED, 0.1) if is_marked else (GREY, 0.09 if at % 2 == 0 else 0.0)
        drawing.add(Box(0, y, width, bottom - y, shade[0], opacity=shade[1]), *texts)
        if finding and _is_where_noticed(row, finding):
            drawing.add(Text(left + 34, y + 14, _outcome(finding), 11.5, RED, bold=True))
        elif row.events[0].kind is EventKind.BACKWARD:
            drawing.add(Text(left + 34, y + 14, "backward starts", 11.5, GREY))
        y = bottom

    for x in xs.values():
        _draw_lane(drawing, x, [spot[1] for spot in spots.values() if spot[0] == x], y)
    for event, (x, mark_y) in spots.items():
        _draw_mark(drawing, event, x, mark_y, event.number == (anchors[1] if anchors else None))
    ends = [spot for number in anchors for e, spot in spots.items() if e.number == number]
    if len(ends) == 2 and ends[0] != ends[1]:
        _draw_link(drawing, *ends)
    _draw_legend(drawing, y + 16, note)
    drawing.height = y + (46 if note else 30)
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
    drawn = {e.number for e in relevant if _lane_of(e) in lanes or e.kind is EventKind.BACKWARD}
    rows = [
        _TimelineRow([e for e in row.events if e.number in drawn], row.follows_gap) for row in rows
    ]
    notes = [f"{len(events)} of {total} events"] * (len(events) < total)
    notes += [f"{left_out} more tensor{'s' * (left_out > 1)} not drawn"] * bool(left_out)
    return [row for row in rows if row.events], lanes, ", ".join(notes)


def _rows(events: Sequence[Event]) -> list[_TimelineRow]:
    rows: list[_TimelineRow] = []
    for event in events:
        if rows and _belongs_to(rows[-1].events, event):
            rows[-1].events.append(event)
        else:
            previous = rows[-1].events[-1].number if rows else -1
            rows.append(_TimelineRow([event], event.number > previous + 1))
    return rows


def _belongs_to(row: list[Event], event: Event) -> bool:
    """Whether the event is from the same run of the same line. A repeated call starts a new row."""
    last, place = row[-1], event.place
    lines = [p and (p.file, p.line, p.module) for p in (last.place, place)]
    if lines[0] != lines[1] or EventKind.BACKWARD in (last.kind, event.kind):
        return False
    if place and place.in_optimizer:
        return True
    same_call = [each for each in row if (each.place, each.op) == (place, event.op)]
    if same_call and same_call[-1] is not last:
        return False
    writes = (each.lane for each in same_call if each.kind is not EventKind.SAVE)
    return event.kind is EventKind.SAVE or event.lane not in writes


def _lane_of(event: Event) -> int | None:
    """The lane that an event is drawn in. A copy is drawn in the lane of its original."""
    return event.lane if event.copy_of is None else event.copy_of


def _without_initialisation(events: Sequence[Event], anchors: Sequence[int | None]) -> list[Event]:
    """The events, less the writes with which a new module fills its weights before any save."""
    used, kept = set(), []
    for event in events:
        if event.op not in _INITIALISERS or event.lane in used or event.number in anchors:
            used.add(event.lane)
            kept.append(event)
    return kept


def _lanes(events: Sequence[Event], anchors: Sequence[int | None]) -> tuple[dict[int, str], int]:
    """Choose the lanes to draw, with their labels, and count those that are left out.

    The finding's lane is preferred, then lanes that are written, then those that are only saved.
    """
    weights: Counter[int] = Counter()
    labels = {}
    for event in events:
        if event.lane is not None and event.copy_of is None:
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


def _marks(
    events: list[Event], lane: int, anchors: tuple[int | None, ...]
) -> tuple[list[Event], int]:
    """The events to draw in one lane of a row, in order, and how many more there are."""
    marks: list[Event] = []
    for event in (each for each in events if _lane_of(each) == lane):
        # A call's write is noted first, though it may have saved the old values before it wrote.
        writes = (at for at, each in enumerate(marks) if _is_saved_before(event, each))
        marks.insert(next(writes, len(marks)), event)
    kept = sorted(marks, key=lambda event: event.number not in anchors)[:_MAX_MARKS]
    return [event for event in marks if event in kept], len(marks) - len(kept)


def _is_saved_before(save: Event, write: Event) -> bool:
    if (save.kind, write.kind, save.place) != (EventKind.SAVE, EventKind.WRITE, write.place):
        return False
    return save.copy_of is not None or (save.version or 0) < (write.version or 0)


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


def _source_texts(event: Event, y: float, characters: int, is_marked: bool) -> list[Text]:
    place = event.place
    lines = textwrap.wrap(_source(event), characters, max_lines=_CODE_LINES, placeholder=" …")
    texts = [Text(28, y, str(place.line) if place else "?", _CODE_SIZE, GREY, "end", mono=True)]
    for at, line in enumerate(lines):
        texts.append(Text(_CODE_LEFT, y + 15 * at, line, _CODE_SIZE, bold=is_marked, mono=True))
    if place and place.module:
        module = _clip(place.module[::-1], characters * 5 // 4)[::-1]
        texts.append(Text(_CODE_LEFT, texts[-1].y + 14, module, 10.5, GREY))
    return texts


def _draw_lane(drawing: Drawing, x: float, marks: list[float], bottom: float) -> None:
    """Draw a lane's line in pieces between its marks, as the page's colour is not known."""
    tops, ends = [_TOP - 6, *(y + 9 for y in marks)], [*(y - 9 for y in marks), bottom]
    drawing.add(*(Line(((x, a), (x, b)), GREY, 2) for a, b in zip(tops, ends, strict=True)))


def _draw_mark(drawing: Drawing, event: Event, x: float, y: float, is_culprit: bool) -> None:
    if event.kind is EventKind.SAVE:
        what = f"v{event.version}" if event.copy_of is None else "a copy"
        saver = _clip((event.node or "a hook").partition("Backward")[0], 13 - len(what))
        pin = _pin(x, y, is_hollow=event.copy_of is not None)
        drawing.add(pin, Text(x + 12, y, f"{saver} saves {what}", 11.5))
        return
    colour = RED if is_culprit else ORANGE
    badge = _BADGES.get(event.kind, f"v{event.version}")
    op = _SHORT_NAMES.get(event.op) or as_typed(event.op, event.place)
    verb = _VERBS.get(event.kind, "")
    label = f"{_clip(op.removesuffix('.apply'), 17 - len(verb))} {verb}"
    half = max(13, 3.6 * len(badge) + 3)
    drawing.add(
        Box(x - half, y - 9, 2 * half, 18, colour, radius=4, opacity=0.22),
        Box(x - half, y - 9, 2 * half, 18, outline=colour, radius=4),
        Text(x, y, badge, 11, INK, "middle", bold=True),
        Text(x + half + 5, y, label, 11.5, bold=is_culprit),
    )


def _pin(x: float, y: float, is_hollow: bool = False) -> Line:
    corners = ((x, y - 7), (x + 6, y), (x, y + 7), (x - 6, y), (x, y - 7))
    return Line(corners, BLUE, 1.5, fill=None if is_hollow else BLUE)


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
        Text(6, y + 17, note, 11, GREY),
    )


def _clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
