"""A panel's two outputs: the live widget, and a still picture that the saved notebook keeps.

1. A widget dies with its kernel. So the still is an ordinary output, which follows the controls,
   and which style sheets hide for as long as the widget lives.
2. A dead kernel cannot say that it is dead. Style sheets read that from JupyterLab's toolbar.
3. A page that was reloaded takes no update of an ordinary output. Then the panel says so.
"""

import asyncio
import base64
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from html import escape
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython
from IPython.display import display

from fusedlab.draw.drawing import Drawing
from fusedlab.draw.palette import MARKS, ORANGE
from fusedlab.draw.raster import as_png
from fusedlab.lab.blocks import Block, Content, Verdict, remark
from fusedlab.lab.results import as_blocks
from fusedlab.observe.interrupts import interrupt_safe

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_SETTLE_SECONDS = 0.7  # a still takes longer to make than a redraw, so it waits for a pause
_RUN_ALL = "Choose <b>Run ▸ Run All Cells</b> to bring it to life."
_RELOADED = "Since the page was reloaded, a save keeps the old picture. Run the cell to renew it."
_STILL_LIMIT = (1200, 2400)  # pixels
_DEAD = "--fusedlab-opacity: .4; --fusedlab-events: none; --fusedlab-note: block"
# An animation that has ended stays so. A kernel that starts later does not know this panel either.
_LIVE_STYLE = f"""
.fusedlab-panel .widget-toggle-buttons {{ display: flex; align-items: baseline; gap: 6px }}
.fusedlab-panel .widget-toggle-buttons .widget-label {{ flex: none; width: auto }}
.fusedlab-panel .widget-html-content {{ min-width: 0 }}
/* The widget scrolls, and not what is in it, so that a redraw keeps the position. */
.fusedlab-panel .fusedlab-result {{ overflow-x: auto }}
.fusedlab-result div {{ overflow-x: visible !important }}
.fusedlab-busy .fusedlab-result {{ opacity: .35; transition: opacity .1s .25s }}
.fusedlab-working {{ position: absolute; z-index: 1; right: 8px; visibility: hidden }}
.fusedlab-busy .fusedlab-working {{ visibility: visible; transition: visibility 0s .25s }}
@keyframes fusedlab-dead {{ to {{ {_DEAD} }} }}
.fusedlab-panel {{ animation: fusedlab-dead 1ms step-end paused forwards }}
.jp-NotebookPanel:has(.jp-Toolbar-kernelName[aria-label="No Kernel"], [data-status="dead"])
  .fusedlab-panel {{ animation-play-state: running }}
.jp-NotebookPanel:has(.jp-Notebook-ExecutionIndicator:is([data-status="unknown"],
  [data-status="connecting"], [data-status="disconnected"])) .fusedlab-panel,
.fusedlab-panel.jupyter-widgets-disconnected {{ {_DEAD} }}
.fusedlab-controls {{ opacity: var(--fusedlab-opacity); pointer-events: var(--fusedlab-events) }}
.fusedlab-ended {{ display: var(--fusedlab-note, none); border-left: 4px solid {ORANGE};
  padding: 2px 10px }}
.fusedlab-working {{ opacity: calc(10 * var(--fusedlab-opacity, 1) - 4) }}
.fusedlab-panel .jupyter-widgets-disconnected::before,
.fusedlab-panel.jupyter-widgets-disconnected::before {{ display: none }}
"""
# JupyterLab prints "model not found" for a widget whose kernel is gone.
_STILL_STYLE = """
.jp-OutputArea-child:has(> .jupyter-widgets):has(~ * .fusedlab-still):not(:has(.fusedlab-panel)) {
  display: none }
"""


def request() -> dict[str, Any]:
    """The header of the browser's message that the kernel is answering. Empty with no kernel."""
    return getattr(get_ipython(), "parent_header", {}).get("header", {})


class Screen:
    def __init__(self, controls: list[Any], is_long: bool, run: Callable[[Any], None]) -> None:
        self._id = f"fusedlab-{secrets.token_hex(6)}"
        self._is_long = is_long
        self._still: list[Block] = []
        self._is_stored, self._timer, self._page = False, None, request().get("session")
        self.output = widgets.HTML().add_class("fusedlab-result")
        self.progress = widgets.FloatProgress(max=1.0, layout={"height": "12px", "margin": "10px"})
        self.button = widgets.Button(description="Run", icon="play", button_style="primary")
        self.button.on_click(run)
        self._runner = widgets.HBox([self.button, *[self.progress] * is_long])
        self._runner.layout.display = None if is_long else "none"
        self.controls = widgets.HBox(
            controls, layout={"flex_flow": "row wrap", "align_items": "center"}
        )
        top = widgets.VBox([self.controls, self._runner]).add_class("fusedlab-controls")
        ended = f'<div class="fusedlab-ended">The kernel has stopped or restarted. {_RUN_ALL}</div>'
        notes = widgets.HTML(layout={"margin": "0"})
        notes.value = (
            f"<style>{_LIVE_STYLE} .{self._id}, .jp-OutputArea-child:has(.{self._id}) "
            '{ display: none !important }</style><b class="fusedlab-working">Running…</b>'
        ) + (ended if controls or is_long else "")
        self.box = widgets.VBox([top, notes, self.output]).add_class("fusedlab-panel")

    def open(self) -> None:
        view = {"model_id": self.box.model_id, "version_major": 2, "version_minor": 0}
        display({WIDGET_VIEW: view}, raw=True)

    @interrupt_safe
    def busy(self) -> Iterator[None]:
        self.box.add_class("fusedlab-busy")
        if self._is_long:
            self.button.disabled, self.progress.value = True, 0.0
        else:
            self._runner.layout.display = "none"
        try:
            yield
            if self._is_long:
                self.progress.value = 1.0
        finally:
            self.button.disabled = False
            self.box.remove_class("fusedlab-busy")

    def offer_run(self) -> None:
        self._runner.layout.display = None

    def draw(self, blocks: Sequence[Block], caption: str) -> None:
        is_reloaded = request().get("session") != self._page
        self.output.value = live_html([*blocks, remark(_RELOADED)] if is_reloaded else blocks)
        self._still = as_blocks([caption or None, blocks])
        if self._is_stored:
            self._store_after_a_pause()

    def store_now(self) -> None:
        data, metadata = still(self._still)
        if not self._is_stored:  # nbval compares this, and not the update with its picture in HTML
            display(dict(data), metadata=metadata, raw=True, display_id=self._id)
        data["text/html"] = (
            f'<div class="fusedlab-still {self._id}"><style>{_STILL_STYLE}</style>'
            f'<p style="opacity:.7">This is a still picture. {_RUN_ALL}</p>'
            f'<div style="overflow-x:auto"><img width="{metadata["image/png"]["width"]}" '
            f'style="max-width:none" alt="{escape(data["text/plain"])}" '
            f'src="data:image/png;base64,{data["image/png"]}"></div></div>'
        )
        display(data, metadata=metadata, raw=True, display_id=self._id, update=True)
        self._is_stored = True

    def _store_after_a_pause(self) -> None:
        if self._timer:
            self._timer.cancel()
        try:
            loop: Any = asyncio.get_running_loop()
        except RuntimeError:  # no kernel, and so no notebook to save
            return
        self._timer = loop.call_later(_SETTLE_SECONDS, self.store_now)


def show_still(verdicts: Sequence[Block]) -> None:
    display({"text/html": live_html(verdicts), "text/plain": verdict_text(verdicts)}, raw=True)


def live_html(blocks: Sequence[Block]) -> str:
    folded_last = sorted(blocks, key=lambda block: isinstance(block, Content) and not block.picture)
    body = "".join(f'<div style="overflow-x:auto">{block.html}</div>' for block in folded_last)
    return f'<div class="tex2jax_ignore" style="line-height:1.4">{body}</div>'


def verdict_text(blocks: Sequence[Block]) -> str:
    verdicts = (block for block in blocks if isinstance(block, Verdict))
    return "\n".join(f"{MARKS[each.good][1]} {each.text}" for each in verdicts)


def still(blocks: Sequence[Block]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A mime bundle with its metadata: a picture for the reader, and the verdicts for nbval."""
    pictures = [picture for block in blocks if (picture := block.picture)]
    page = reduce(Drawing.above, pictures, Drawing(1, 1, "")).cropped(*_STILL_LIMIT)
    data = {
        "image/png": base64.b64encode(as_png(page)).decode(),
        "text/plain": verdict_text(blocks),
    }
    return data, {"image/png": {"width": round(page.width)}}
