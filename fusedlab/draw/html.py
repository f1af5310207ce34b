"""Sentences and code as HTML. Whatever a user wrote stays text."""

import re
from collections.abc import Sequence
from html import escape

from fusedlab.draw import palette

MONO = "font-family:DejaVu Sans Mono,Menlo,monospace;font-size:12px"


def prose_html(text: str) -> str:
    """Text with `code` in it. Everything else stays text."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def verdict_html(text: str, good: bool | None, quotes: Sequence[str] = ()) -> str:
    style = f"{MONO};opacity:.8;white-space:pre-wrap"
    quoted = "".join(f'<div style="{style}">{escape(quote)}</div>' for quote in quotes)
    colour, mark = palette.MARKS[good]
    return (
        f'<div class="fusedlab-verdict tex2jax_ignore" style="border-left:4px solid {colour};'
        f'background:{colour}1c;padding:6px 10px;margin:6px 0;font-size:14px;line-height:1.4">'
        f'<b style="color:{colour}">{mark}</b> {prose_html(text)}{quoted}</div>'
    )


def preformatted_html(text: str) -> str:
    return f'<pre style="{MONO};line-height:1.35;white-space:pre-wrap">{escape(text)}</pre>'


def page_html(title: str, body: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="color-scheme" content="light dark">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>{escape(title)}</title>"
        '<body style="font-family:sans-serif;max-width:960px;margin:24px auto;padding:0 16px">'
        f"<h2>{escape(title)}</h2>{body}</body></html>\n"
    )
