"""A panel: controls on top, and under them what the cell's function returns."""

import contextlib
import inspect
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ipywidgets as widgets
import torch
from IPython.display import display

from fusedlab.lab.blocks import Block, Verdict, as_blocks, code
from fusedlab.lab.controls import Control
from fusedlab.lab.render import live_html, still, verdict_text
from fusedlab.observe.tracebacks import without_our_frames

_VIEW = "application/vnd.jupyter.widget-view+json"
# ipywidgets puts the label of a row of buttons on a line of its own.
_STYLE = """<style>
.fusedlab-panel .widget-toggle-buttons { display: flex; align-items: baseline; gap: 6px }
.fusedlab-panel .widget-toggle-buttons .widget-label { flex: none; width: auto }
.fusedlab-panel .widget-html-content { min-width: 0 }
</style>"""

Function = Callable[..., Any]


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """The same random numbers in every run, and none taken from the notebook's own stream."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        yield


class Panel:
    """Runs `body` again when a control moves. A generator is long work, and waits for Run."""

    def __init__(self, body: Function, controls: Mapping[str, object], signed: Function) -> None:
        """`signed` is the cell's function, whose default arguments set the controls at first."""
        parameters = inspect.signature(signed).parameters
        starts = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        self._body = body
        self._controls = {n: Control(n, kind, starts.get(n)) for n, kind in controls.items()}
        self._starts = self._settings()
        self._blocks: list[Block] = []
        self._failure: str | None = None
        self._output = widgets.HTML()
        self._progress = widgets.FloatProgress(max=1.0, layout={"height": "12px", "margin": "10px"})
        self._button = widgets.Button(description="Run", icon="play", button_style="primary")
        self._is_long = inspect.isgeneratorfunction(body)

        top = [control.widget for control in self._controls.values() if not control.is_fixed]
        for widget in top:
            widget.observe(self._mark_stale if self._is_long else self._redraw, "value")
        self._button.on_click(self._redraw)
        row = widgets.HBox(top, layout={"flex_flow": "row wrap", "align_items": "center"})
        runner = [widgets.HBox([self._button, self._progress])] if self._is_long else []
        self._box = widgets.VBox([row, *runner, self._output])
        self._box.add_class("fusedlab-panel")

    def case(self, label: str, /, **settings: Any) -> None:
        """Show just the verdict of one run, with these settings in place of the first ones."""
        if unknown := settings.keys() - self._controls.keys():
            raise TypeError(f"this panel has no control {min(unknown)}")
        show(labelled(label, self._run(self._starts | settings))[0])

    def open(self) -> "Panel":
        if self._is_long:  # its first run needs the progress bar too
            waiting = widgets.VBox([self._progress, self._output])
            display({_VIEW: waiting._repr_mimebundle_()[_VIEW]}, raw=True)
        self._redraw()
        if self._is_long:
            waiting.close()
        shown = [c for c in self._controls.values() if not c.is_fixed]
        caption = ",   ".join(f"{c.widget.description} = {c.widget.value}" for c in shown)
        data, metadata = still(as_blocks([caption or None, self._blocks]))
        display(data | {_VIEW: self._box._repr_mimebundle_()[_VIEW]}, metadata=metadata, raw=True)
        return self

    def _settings(self) -> dict[str, Any]:
        return {name: control.widget.value for name, control in self._controls.items()}

    def _run(self, settings: Mapping[str, Any], draw: Function = lambda _: None) -> list[Block]:
        arguments = {name: self._controls[name].argument(s) for name, s in settings.items()}
        blocks: list[Block] = []
        # Or what a callback prints would go to JupyterLab's log, where nobody looks.
        with seeded(), contextlib.redirect_stdout(io.StringIO()) as printed:
            result = self._body(**arguments)
            for step in result if self._is_long else [(1.0, result)]:
                self._progress.value, *shown = step if isinstance(step, tuple) else (step,)
                blocks = as_blocks(shown) or blocks
                if shown and self._is_long:
                    draw(blocks)
        return blocks + [code(text) for text in [printed.getvalue().rstrip()] if text]

    def _redraw(self, _: object = None) -> None:
        self._button.disabled, self._progress.value, self._failure = True, 0.0, None
        try:
            self._draw(self._run(self._settings(), self._draw))
        except Exception as error:  # Jupyter would hide it, and leave the last result standing
            self._failure = without_our_frames(error)
            headline = f"This panel's code raised {type(error).__name__}."
            self._draw([Verdict(headline, False), code(self._failure)])
        finally:
            self._button.disabled = False

    def _draw(self, blocks: list[Block]) -> None:
        self._blocks = blocks or as_blocks("The function returned nothing to show.")
        self._output.value = live_html(self._blocks) + _STYLE

    def _mark_stale(self, _: object) -> None:
        self._progress.value = 0.0
        self._draw([Verdict("The settings have changed: press Run.", None)])


def panel(**controls: object) -> Callable[[Function], Panel]:
    """Show what the function returns, under a control for each of its arguments.

    For long work, make it a generator. Each `yield` gives the fraction done, or a tuple of that
    and what to show so far.
    """
    return lambda function: Panel(function, controls, function).open()


def show(*things: object) -> None:
    """Show verdicts, tables and charts with no controls."""
    blocks = as_blocks(things)
    if all(isinstance(block, Verdict) for block in blocks):
        display({"text/html": live_html(blocks), "text/plain": verdict_text(blocks)}, raw=True)
    else:
        panel()(lambda: blocks)


def labelled(label: str, blocks: Sequence[Block]) -> list[Block]:
    """The blocks with the first verdict in front, under the label."""
    first = next((b for b in blocks if isinstance(b, Verdict)), Verdict("It ran.", None))
    return [Verdict(f"{label} · {first.text}", first.good), *(b for b in blocks if b is not first)]
