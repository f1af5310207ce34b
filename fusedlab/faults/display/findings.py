"""Findings laid out like a compiler's errors, for a terminal and for a page."""

import textwrap
from html import escape

from fusedlab.draw.html import MONO, prose_html
from fusedlab.faults.data import Finding
from fusedlab.faults.display.wording import context, headline, parts
from fusedlab.observe.places import Place, where

_INDENT = " " * 15


def finding_text(finding: Finding) -> str:
    lines = [headline(finding), ""]
    for label, text, place in parts(finding):
        start = f"  {label}".ljust(len(_INDENT))
        lines += textwrap.wrap(
            text, 100, initial_indent=start, subsequent_indent=_INDENT, break_long_words=False
        )
        if place:
            lines += [_INDENT + line for line in _source_text(place)]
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
    return lines + context(place)


def finding_html(finding: Finding) -> str:
    cell = "padding:3px 10px 3px 0;text-align:left;vertical-align:top;background:none"
    rows = "".join(
        f'<tr style="background:none"><th style="{cell};white-space:nowrap">{label}</th>'
        f'<td style="{cell}">{prose_html(text)}{_source_html(place) if place else ""}</td></tr>'
        for label, text, place in parts(finding)
    )
    style = "margin:4px 0;font-size:13px;line-height:1.45;color:inherit;table-layout:auto"
    return f'<table style="{style}">{rows}</table>'


def _source_html(place: Place) -> str:
    line = place.innermost
    start, end = line.columns or (0, 0)
    before, focus, after = map(
        escape, (line.source[:start], line.source[start:end], line.source[end:])
    )
    more = "".join(f'<div style="opacity:.7">{escape(text)}</div>' for text in context(place))
    return (
        f'<div style="{MONO};overflow-wrap:anywhere;margin-top:2px">'
        f'<span style="opacity:.7">{escape(where(line))}</span>&ensp;'
        f"{before}<u>{focus}</u>{after}{more}</div>"
    )
