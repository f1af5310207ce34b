"""Which rows and lanes of a timeline are worth drawing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from torch import nn

from fusedlab.faults.data import Event, Finding, Step, Timeline

MAX_ROWS = 16
_MAX_LANES = 3
_INITIALISERS = {name for name in dir(nn.init) if name.endswith("_")} | {"fill_", "zero_"}
_FAULT, _WRITE, _NAMED = 10**6, 100, 10  # the weights of events; any other save counts 1


@dataclass
class Row:
    events: list[Event]
    follows_gap: bool


def choose(timeline: Timeline, finding: Finding | None) -> tuple[list[Row], dict[int, str], str]:
    """The rows, the lanes with their labels, and a note on what is left out."""
    anchors = (finding.save_event, finding.write_event) if finding else ()
    events = timeline.events[: 50 * MAX_ROWS]
    total = len(timeline.events) + timeline.dropped
    if finding and (len(events) < total or len(_rows(events)) > MAX_ROWS):
        events = finding.events
    rows = _rows(events)[: None if finding else MAX_ROWS]
    events = tuple(event for row in rows for event in row.events)

    telling = _without_initialisation(events, anchors)
    lanes, left_out = _lanes(telling, anchors)
    drawn = {e.number for e in telling if e.lane in lanes or e.kind is Step.BACKWARD}
    rows = [Row([e for e in row.events if e.number in drawn], row.follows_gap) for row in rows]
    notes = [f"{len(events)} of {total} events"] * (len(events) < total)
    notes += [f"{left_out} more tensor{'s' * (left_out > 1)} not drawn"] * bool(left_out)
    return [row for row in rows if row.events], lanes, ", ".join(notes)


def _rows(events: Sequence[Event]) -> list[Row]:
    def line_of(event: Event) -> object:
        place = event.place
        line = place and (place.file, place.line, place.module)
        return line, event.kind is Step.BACKWARD and event.number

    rows: list[Row] = []
    for _, group in groupby(events, line_of):
        members = list(group)
        previous = rows[-1].events[-1].number if rows else -1
        rows.append(Row(members, members[0].number > previous + 1))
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
                _WRITE if event.kind is not Step.SAVE else _NAMED if label.isidentifier() else 1
            )
            weight = 1 if label == "parameter" else weight  # an optimizer writes them all
            weights[event.lane] += _FAULT if event.number in anchors else weight
    named = sum(weight >= _NAMED for weight in weights.values())
    count = min(max(named, 1 if anchors else 2), _MAX_LANES)
    chosen = {lane for lane, _ in weights.most_common(count)}
    order = sorted((lane for lane in labels if lane in chosen), key=lambda at: weights[at] < _FAULT)
    return {lane: labels[lane] for lane in order}, len(labels) - len(chosen)
