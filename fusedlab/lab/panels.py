"""A panel: controls on top, and under them what the cell's function returns.

1. Every run starts from the same seed. All that it prints, displays or plots goes into the panel.
2. A result never stands under other settings than its own, nor does it outlast an error.
3. The kernel reads a click only after the run before it. So a click counts by when it was made.
   One from before a stop starts no run, nor does one from during a long run, as in a double click.
"""

import base64
import contextlib
import inspect
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from numbers import Real
from typing import Any

import torch
from IPython.utils.capture import capture_output

from fusedlab.draw.raster import from_png
from fusedlab.lab.blocks import Block, Content, Verdict, code
from fusedlab.lab.controls import UNDECIDED, Control
from fusedlab.lab.results import as_blocks, raised
from fusedlab.lab.screen import Screen, request, show_still
from fusedlab.observe.interrupts import interrupt_safe, libraries_survive_interrupts
from fusedlab.observe.tracebacks import without_our_frames

Function = Callable[..., Any]

_QUEUED_SECONDS = 0.25  # rule 3: more than a message takes, and less than a person does
_clock_offsets: dict[str, float] = {}


@interrupt_safe
def seeded() -> Iterator[None]:
    """The same random numbers in every run, and none taken from the notebook's own streams."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(0)
        if gpus:
            torch.cuda.manual_seed_all(0)
        yield


class Panel:
    """Runs `body` again when a control moves. A generator is long work, and waits for Run."""

    _stopped_at = -_QUEUED_SECONDS  # in any panel

    def __init__(self, body: Function, controls: Mapping[str, object], signed: Function) -> None:
        """`signed` is the cell's function, whose default arguments set the controls at first."""
        parameters = inspect.signature(signed).parameters
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        self._body, self._ended_at = body, -_QUEUED_SECONDS
        self._controls = {n: Control(n, kind, defaults.get(n)) for n, kind in controls.items()}
        self._starts = self._settings()
        self._blocks: list[Block] = []
        self._failure: str | None = None
        self._is_long = inspect.isgeneratorfunction(body)
        self._shown = [control for control in self._controls.values() if not control.is_fixed]
        self._screen = Screen([c.view for c in self._shown], self._is_long, self._redraw)
        for control in self._shown:
            control.widget.observe(self._mark_stale if self._is_long else self._redraw, "value")

    def case(self, label: str, /, **settings: Any) -> None:
        """Show just the verdict of one run, with these settings in place of the first ones."""
        if unknown := settings.keys() - self._controls.keys():
            raise TypeError(f"this panel has no control {min(unknown)}")
        show(labelled(label, self._run(self._starts | settings))[0])

    def open(self) -> "Panel":
        self._screen.open()
        try:
            self._run_and_draw()  # an interrupt goes on from here, and so stops Run All
        finally:
            self._screen.store_now()
        return self

    def _ipython_display_(self) -> None:
        """It is on the screen already."""

    def _settings(self) -> dict[str, Any]:
        return {name: control.setting for name, control in self._controls.items()}

    def _run(self, settings: Mapping[str, Any], is_shown: bool = False) -> list[Block]:
        arguments = {name: self._controls[name].argument(s) for name, s in settings.items()}
        with seeded(), libraries_survive_interrupts(), _captured() as outputs:
            result = self._body(**arguments)
            is_stepwise = inspect.isgenerator(result)
            blocks = self._follow(result, is_shown) if is_stepwise else as_blocks(result)
        return blocks + outputs

    def _follow(self, steps: Any, is_shown: bool) -> list[Block]:
        """Each step is the fraction done, what to show so far, or a tuple of both."""
        blocks: list[Block] = []
        with contextlib.closing(steps):
            while True:
                try:
                    step = next(steps)
                except StopIteration as stop:
                    return as_blocks(stop.value) or blocks
                parts = list(step) if isinstance(step, tuple) else [step]
                done = parts.pop(0) if parts and isinstance(parts[0], Real) else None
                blocks = (fresh := as_blocks(parts)) or blocks
                if is_shown and done is not None:
                    self._screen.progress.value = done
                if is_shown and fresh:
                    self._draw(fresh)

    def _redraw(self, _: object = None) -> None:
        is_click, made = request().get("msg_type") == "comm_msg", _when_made()
        if is_click and made < Panel._stopped_at + _QUEUED_SECONDS:
            self._say_interrupted()
        elif not (is_click and self._is_long and made < self._ended_at + _QUEUED_SECONDS):
            with contextlib.suppress(KeyboardInterrupt):  # the panel has said so
                self._run_and_draw()
            self._ended_at = time.monotonic()

    def _say_interrupted(self) -> None:
        self._draw([Verdict("Interrupted, so there is no result. Press Run.", None)])
        self._screen.offer_run()

    def _run_and_draw(self) -> None:
        self._failure = None
        try:
            with self._screen.busy():
                self._draw(self._run(self._settings(), is_shown=True))
        except KeyboardInterrupt:
            self._say_interrupted()
            Panel._stopped_at = time.monotonic()
            raise
        except Exception as error:  # Jupyter would hide it, and leave the last result standing
            self._failure = without_our_frames(error)
            headline = f"This panel's code raised {type(error).__name__}."
            self._draw([replace(raised(error), text=headline), code(self._failure)])

    def _draw(self, blocks: list[Block]) -> None:
        self._blocks = blocks or as_blocks("The function returned nothing to show.")
        chosen = [c for c in self._shown if c.widget.value != UNDECIDED]
        caption = ",   ".join(f"{c.widget.description} = {c.setting}" for c in chosen)
        self._screen.draw(self._blocks, caption)

    def _mark_stale(self, _: object) -> None:
        self._screen.progress.value, self._ended_at = 0.0, -_QUEUED_SECONDS
        self._draw([Verdict("The settings have changed: press Run.", None)])


def _when_made() -> float:
    """When the browser sent the present request, by the kernel's clock."""
    header, now = request(), time.monotonic()
    if not isinstance(header.get("date"), datetime):
        return now
    sent, page = header["date"].timestamp(), header.get("session", "")
    # The two clocks differ by about the least that any message of that page has seemed to take.
    offset = _clock_offsets[page] = min(now - sent, _clock_offsets.get(page, math.inf))
    return sent + offset


@contextlib.contextmanager
def _captured() -> Iterator[list[Block]]:
    """Rule 1. From a callback, output would go to JupyterLab's log, where nobody looks."""

    def figure_numbers() -> set[int]:
        pyplot = sys.modules.get("matplotlib.pyplot")
        return set(pyplot.get_fignums() if pyplot else ())

    blocks: list[Block] = []
    older = figure_numbers()
    try:
        with capture_output(stderr=False) as output:
            yield blocks
    finally:  # a figure that was never shown is still open
        new = sorted(figure_numbers() - older)
        figures = as_blocks([sys.modules["matplotlib.pyplot"].figure(number) for number in new])
    for data in (each.data for each in output.outputs):
        if png := data.get("image/png"):
            blocks += as_blocks(from_png(png if isinstance(png, bytes) else base64.b64decode(png)))
        else:
            text = code(data.get("text/plain", ""))
            blocks.append(Content(data.get("text/html", text.html), text.picture))
    blocks += figures + [code(text) for text in [output.stdout.rstrip()] if text]


def panel(**controls: object) -> Callable[[Function], Panel]:
    """Show what the function returns, prints and plots, under a control for each argument.

    For long work, make it a generator. Each `yield` gives the fraction done, what to show so far,
    or a tuple of both. The function's default arguments set the controls at first.

    Args:
        **controls: A bool is a checkbox, (low, high[, step]) a slider, and a list or dict a choice.

    Returns:
        A decorator. It gives the panel, whose `case(label, **settings)` shows one more verdict.

    Raises:
        TypeError, ValueError: If a control is of no such kind, or cannot take its default.

    Example:
        >>> @lab.panel(n=(1, 9))
        ... def square(n=3):
        ...     return lab.verdict(f"{n} squared is {n * n}.")
    """
    return lambda function: Panel(function, controls, function).open()


def show(*things: object) -> None:
    """Show verdicts, tables and charts with no controls.

    Args:
        *things: Anything that a panel's function may return.

    Example:
        >>> lab.show(lab.verdict("It ran."))
    """
    blocks = as_blocks(things)
    if all(isinstance(block, Verdict) for block in blocks):
        show_still(blocks)
    else:
        panel()(lambda: blocks)


def labelled(label: str, blocks: Sequence[Block]) -> list[Block]:
    """The blocks with the first verdict in front, under the label."""
    first = next((b for b in blocks if isinstance(b, Verdict)), Verdict("It ran.", None))
    return [replace(first, text=f"{label} · {first.text}"), *(b for b in blocks if b is not first)]
