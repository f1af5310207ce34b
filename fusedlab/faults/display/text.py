"""A finding in words: one headline, then labelled details, as text or as HTML."""

import ast
import textwrap
from html import escape
from typing import NamedTuple

from fusedlab.draw.html import MONO, preformatted_html, prose_html
from fusedlab.faults.causes import Cause, row_of
from fusedlab.faults.data import Alias, Finding, FindingKind
from fusedlab.observe.calls import Op
from fusedlab.observe.places import Place, short_name, where
from fusedlab.observe.syntax import node_at, operator_of

_ASSIGNMENTS: dict[str, str] = {Op.SET_ITEM: "an assignment", Op.SET_DATA: "an assignment to .data"}
_MESSAGES = {  # for a cause that has none of its own
    FindingKind.OVERWRITTEN: "Version error: {writer} overwrote {saved} ({versions})",
    FindingKind.SILENT: "Silently wrong: {writer} changed {saved}, and nothing was raised",
    FindingKind.FREED: "Second backward: {freed_by} freed {saved}, and this loss needs it again",
    FindingKind.FORBIDDEN: (
        "Forbidden write: {writer} writes to a tensor that autograd cannot follow"
    ),
}
_INDENT = " " * 15


class _Detail(NamedTuple):
    label: str
    text: str
    place: Place | None = None
    code: str | None = None


def headline(finding: Finding) -> str:
    """The finding in one sentence, which is the same on every machine and PyTorch release."""
    saved_at, written_at, made_at = finding.saved_at, finding.written_at, finding.made_at
    on_saving_line = f" on {_line(saved_at, written_at)}" if saved_at else ""
    message = (row_of(finding).message or _MESSAGES[finding.kind]).format(
        writer=_writer(finding),
        freed_by=_writer(finding) if written_at else "an earlier backward",
        saved=f"what {finding.node or 'a node'} saved{on_saving_line}",
        on_saving_line=on_saving_line,
        made=f", made on {_line(made_at, written_at)}" if made_at else "",
        versions=f"version {finding.version}, expected {finding.saved_version}",
    )
    return f"{message}, after step {finding.step - 1}." if finding.step > 1 else f"{message}."


def finding_text(finding: Finding) -> str:
    lines = [headline(finding), ""]
    for label, text, place, code in _details(finding):
        start = f"  {label}".ljust(len(_INDENT))
        lines += textwrap.wrap(
            text, 100, initial_indent=start, subsequent_indent=_INDENT, break_long_words=False
        )
        if place:
            lines += [_INDENT + line for line in _source_text(place)]
        lines += [_INDENT + line for line in (code or "").splitlines()]
    return "\n".join(lines)


def _source_text(place: Place) -> list[str]:
    line = place.innermost
    inside = "" if line.function == "<module>" else f" in {line.function}"
    lines = [where(line) + inside]
    if line.source:
        lines.append(f"  | {line.source}")
        if line.columns and line.columns != (0, len(line.source)):
            start, end = line.columns
            lines.append("  | " + " " * start + "^" * (end - start))
    return lines + _callers(place)


def finding_html(finding: Finding) -> str:
    cell = "padding:3px 10px 3px 0;text-align:left;vertical-align:top;background:none"
    rows = "".join(
        f'<tr style="background:none"><th style="{cell};white-space:nowrap">{label}</th>'
        f'<td style="{cell}">{prose_html(text)}{_source_html(place) if place else ""}'
        f"{preformatted_html(code) if code else ''}</td></tr>"
        for label, text, place, code in _details(finding)
    )
    style = "margin:4px 0;font-size:13px;line-height:1.45;color:inherit;table-layout:auto"
    return f'<table style="{style}">{rows}</table>'


def _source_html(place: Place) -> str:
    line = place.innermost
    start, end = line.columns or (0, 0)
    before, focus, after = map(
        escape, (line.source[:start], line.source[start:end], line.source[end:])
    )
    more = "".join(f'<div style="opacity:.7">{escape(text)}</div>' for text in _callers(place))
    return (
        f'<div style="{MONO};overflow-wrap:anywhere;margin-top:2px">'
        f'<span style="opacity:.7">{escape(where(line))}</span>&ensp;'
        f"{before}<u>{focus}</u>{after}{more}</div>"
    )


def _callers(place: Place) -> list[str]:
    """How the program came to this place's innermost line, from the inside out."""
    lines = [f"module {place.module}"] if place.module else []
    callers = (place, *place.callers) if place.library else place.callers
    # A comprehension has a frame of its own, on the same line.
    return [*lines, *{f"called from {where(each)}: {each.source}": None for each in callers}]


def _details(finding: Finding) -> list[_Detail]:
    found = [_Detail("tensor", finding.tensor)]
    if finding.node:
        slot = f" as `{finding.slot}`" if finding.slot else ""
        version = "" if finding.saved_version is None else f", at version {finding.saved_version}"
        when = ", in an earlier iteration" if finding.earlier_iteration else ""
        text = f"by {finding.node}{slot}{version}{when}"
        unknown = "" if finding.saved_at else ", at a line that was not recorded"
        found.append(_Detail("saved", text + unknown, finding.saved_at))
    found += [_Detail("made", "here", finding.made_at)] * bool(finding.made_at)
    found += [_Detail("same memory", _alias(alias), alias.place) for alias in finding.aliases]
    found.append(_write(finding))
    for carrier in finding.carriers:
        name = f"`{carrier.name}`" if carrier.name else "this result"
        text = f"{name} carries it into this loss" if carrier.used_at else f"{name} is the loss"
        found.append(_Detail("old graph", text, carrier.made_at))
    if finding.noticed_at and finding.noticed_at is not finding.written_at:
        label = "needed" if finding.kind == FindingKind.OVERWRITTEN or finding.node else "used"
        found.append(_Detail(label, "here", finding.noticed_at))
    if finding.count > 1:
        found.append(_Detail("seen", f"{finding.count} times"))
    found += [_Detail("why", finding.why), *(_choices(finding) or [_Detail("fix", finding.fix)])]
    return [*found, _Detail("lesson", f"{row_of(finding).lesson}.ipynb, in `fusedlab lab`")]


def _choices(finding: Finding) -> list[_Detail]:
    """A row for each choice. Only those that were run get a number, for `--choice`."""
    details = [
        _Detail(
            f"choice {at}" if each.diff else "may apply", f"{each.do} {each.trains}", code=each.diff
        )
        for at, each in enumerate(finding.choices, 1)
    ]
    if details and not any(each.diff for each in finding.choices):
        text = "These are in no order, and none was tried. `--diff` runs each, and shows its edit."
        details.append(_Detail("", text))
    return details


def _write(finding: Finding) -> _Detail:
    if finding.kind == FindingKind.FREED:
        text = "by this backward" if finding.written_at else "before the recording"
        return _Detail("freed", text, finding.written_at)
    if finding.cause == Cause.INFERENCE_SAVED:
        return _Detail("needed", f"by {_op(finding)}", finding.written_at)
    if finding.written_between:
        start, end = (where(place) if place else None for place in finding.written_between)
        interval = f"between {start or 'the start'} and {end or 'the end of the run'}"
        return _Detail("written", f"somewhere {interval}; the exact line is not known")
    text = f"by {_op(finding)}"
    if finding.kind == FindingKind.OVERWRITTEN:
        text += f"; backward found version {finding.version}"
    elif finding.kind == FindingKind.SILENT and finding.node:
        is_counted = finding.version != finding.saved_version
        text += (
            "; this save has no version check" if is_counted else "; the version does not show it"
        )
    return _Detail("written", text, finding.written_at)


def _alias(alias: Alias) -> str:
    if alias.same_tensor:
        return f"`{alias.op}` returned its input, not a copy"
    return f"`{'indexing' if alias.op == '__getitem__' else alias.op}` made no copy"


def _writer(finding: Finding) -> str:
    if finding.written_at is None:
        writer = "an unseen write" if finding.written_between else _op(finding)
        if finding.noticed_at and not finding.saved_at:
            return f"{writer} before {_line(finding.noticed_at)}"
        return writer
    return f"{_op(finding)} on {_line(finding.written_at)}"


def _op(finding: Finding) -> str:
    if finding.written_at and finding.written_at.in_optimizer:
        return "an optimizer step"
    op = as_typed(finding.written_by or "a write", finding.written_at)
    return _ASSIGNMENTS.get(op, op)


def as_typed(op: str, place: Place | None) -> str:
    """The op as the source spells it, such as `+=` where PyTorch says `add_`."""
    node = node_at(place and place.innermost)
    return operator_of(node) if isinstance(node, ast.AugAssign) and op.endswith("_") else op


def _line(place: Place, named_before: Place | None = None) -> str:
    line = place.innermost
    if named_before and named_before.innermost.file == line.file:
        return f"line {line.line}"
    return f"line {line.line} of {short_name(line)}"
